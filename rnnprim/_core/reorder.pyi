from typing import Any

from numpy.typing import NDArray

def convert(
    to: NDArray[Any], source: NDArray[Any], multiplier: float = 1, shift: float = 0
) -> None: ...
def find_largest(weights: NDArray[Any]) -> NDArray[Any]: ...
def write_s8(
    to: NDArray[Any], weights: NDArray[Any], multipliers: NDArray[Any] | None, block: int
) -> tuple[NDArray[Any], float]: ...
