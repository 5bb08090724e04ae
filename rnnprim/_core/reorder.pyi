from typing import Any

from numpy.typing import NDArray

def convert(
    to: NDArray[Any], source: NDArray[Any], multiplier: float = 1, shift: float = 0
) -> None: ...
