from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ..base.targets import Target
from .steps import Step

class Program:
    input_shapes: list[tuple[int, ...]]
    outputs: list[tuple[tuple[int, ...], Any]]
    arena_bytes: int
    plan: Any
    def __init__(
        self,
        target: Target,
        steps: Sequence[Step],
        input_shapes: list[tuple[int, ...]],
        outputs: list[tuple[tuple[int, ...], Any]],
        arena_bytes: int,
        plan: Any,
    ) -> None: ...
    def run(
        self, arrays: list[Any], settled: int = 0, times: NDArray[Any] | None = None
    ) -> Any: ...

def dense_floats(value: Any, name: str, dtype: Any) -> NDArray[Any]: ...

class Runner:
    def __init__(self, names: list[str], dtypes: list[Any]) -> None: ...
    def __call__(self, arrays: Sequence[Any]) -> list[NDArray[Any]]: ...
    def _read(self, arrays: Sequence[Any]) -> list[NDArray[Any]]: ...
    def _run(self, arrays: list[NDArray[Any]]) -> tuple[list[NDArray[Any]], Program]: ...
