from typing import Any

import numpy as np
from numpy.typing import NDArray

BF16: np.dtype[Any]
DTYPES: tuple[np.dtype[Any], ...]

def as_array(value: object, name: str) -> NDArray[Any]: ...
def check_output(
    out: object, name: str, shape: tuple[int, ...], inputs: dict[str, Any]
) -> None: ...
