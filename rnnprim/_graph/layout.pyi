from collections.abc import Sequence

from .._runtime.checks import Array
from .tensor import Shape, Tensor

ABSOLUTE: int
ARENA: int
PORTS: int
LINE: int

class Buffer:
    base: int
    start: int
    roomy: bool
    size: int
    def __init__(
        self, base: int, start: int = 0, roomy: bool = False, parent: Buffer | None = None
    ) -> None: ...

class Place:
    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    packed: bool
    size: int
    inner_axis: int
    has_dense_rows: bool
    repeats: int
    def __init__(
        self, buffer: Buffer, offset: int, shape: Shape, strides: Shape, packed: bool = False
    ) -> None: ...
    def laid(self, shape: Shape, strides: Shape, shift: int = 0) -> Place: ...
    def permuted(self, order: Sequence[int]) -> Place: ...
    def expanded(self, shape: Shape) -> Place: ...
    def selected(self, axis: int, start: int, steps: Shape, shape: Shape) -> Place: ...
    def reshaped(self, shape: Shape) -> Place | None: ...
    def viewed(self, view: Tensor) -> Place | None: ...

def merged(
    shape: Sequence[int], strides: Sequence[Sequence[int]], order: Sequence[int] | None = None
) -> tuple[list[int], list[list[int]]]: ...
def order_of(place: Place) -> list[int]: ...
def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Place: ...
def round_up(count: int, unit: int) -> int: ...
def touch(places: Sequence[Place], time: int) -> None: ...
def assign_addresses(buffers: Sequence[Buffer], floor: int) -> int: ...
def table_of(
    shape: Sequence[int], places: Sequence[Place], strides: Sequence[Sequence[int]]
) -> Array: ...
