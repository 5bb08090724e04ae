from enum import IntEnum
from typing import Any

from numpy.typing import NDArray

from ..._network.settings import Settings

class Slot(IntEnum):
    Z = 0
    ZH = 1
    H = 2
    C = 3
    OUT = 4
    SAVED = 5
    DH = 6
    DOUT = 7
    ATTENTION = 8
    DATTENTION = 9

class Kind(IntEnum):
    FLOATS = 0
    SUMS = 1
    DATA = 2
    EXACT = 3
    KEPT = 4

class Stages:
    def __init__(
        self,
        settings: Settings | None,
        units: int,
        scales: NDArray[Any] | None,
        bias: NDArray[Any] | None,
        peephole: NDArray[Any] | None,
        data: tuple[str, float, float] | None,
    ) -> None: ...
    def run(
        self, backward: bool, index: int, inputs: list[Any], outputs: list[Any]
    ) -> list[NDArray[Any]]: ...
