import numpy as np
from numpy.typing import ArrayLike, NDArray

def gemm_int8(
    a: ArrayLike,
    b: ArrayLike,
    c: NDArray[np.int32] | None = None,
    *,
    a_offset: int = 0,
    b_offset: int = 0,
    c_offset: ArrayLike | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> NDArray[np.int32]: ...
