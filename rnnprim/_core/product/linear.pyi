from typing import Any

from numpy.typing import ArrayLike, NDArray

from .matrix import Matrix

class PackedLinear:
    _matrix: Matrix
    _bias: NDArray[Any] | None
    def _set(self, matrix: Matrix, bias: NDArray[Any] | None) -> None: ...
    def __call__(self, x: ArrayLike, *, out: NDArray[Any] | None = None) -> NDArray[Any]: ...
