from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, NDArray

class MatmulLayout(NamedTuple):
    m: int
    n: int
    k: int
    batch: int
    trans_a: bool
    trans_b: bool
    lda: int
    ldb: int
    ldc: int
    single_gemm: bool

def matmul_layout(a: ArrayLike, b: ArrayLike, out: NDArray[Any] | None = None) -> MatmulLayout: ...
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    a_scale: ArrayLike | None = None,
    a_zero_point: ArrayLike | None = None,
    b_scale: ArrayLike | None = None,
    b_zero_point: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    post_ops: Sequence[str | tuple[str, ArrayLike]] = (),
    out: NDArray[Any] | None = None,
) -> NDArray[Any]: ...
