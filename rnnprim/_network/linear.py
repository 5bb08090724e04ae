"""A dense layer whose weights are packed once."""

from __future__ import annotations

import copyreg
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core.base import targets
from .._core.base.arrays import BF16, as_array
from .._core.product.linear import PackedLinear
from .._runtime.checks import Array, choice, floats
from .._runtime.isas import target_named
from .packing import STORED_TYPES, pack_parts, unpack_parts
from .settings import PRECISIONS


class Linear(PackedLinear):
    """`x @ weight.T + bias`, with PyTorch's (O, I) weight, of which it takes a snapshot."""

    __slots__ = ("__weakref__", "_precision")

    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = None) -> None:
        weight = as_array(weight, "weight")
        if weight.ndim != 2 or not weight.size:
            raise ValueError(
                f"weight has shape {weight.shape}; expected (outputs, inputs), both 1 or more"
            )
        if bias is not None:
            bias = floats("bias", bias)
            if bias.shape != weight.shape[:1]:
                raise ValueError(
                    f"bias has shape {bias.shape}; expected (outputs,) = {weight.shape[:1]}"
                )
        self._pack(weight.T[:, None], None, bias, "f32", targets.active())

    def _pack(
        self,
        values: Array,
        scales: Array | None,
        bias: Array | None,
        precision: str,
        target: targets.Target,
    ) -> Linear:
        """`values` is (inputs, 1, outputs), and is integer already if it has `scales`."""
        (matrix,) = pack_parts("weight", values, [1], precision, target, scales=scales)
        self._set(matrix, bias)
        self._precision = precision
        return self

    def _unpack(self, precision: str) -> tuple[Array, Array | None]:
        values = np.empty((self.input_size, 1, self.output_size), STORED_TYPES[precision])
        return values, unpack_parts([self._matrix], values)

    def _widened(self) -> Array:
        values, scales = self._unpack("f32")
        return values if scales is None else values * scales

    def _blank(self) -> Linear:
        return type(self).__new__(type(self))

    @property
    def input_size(self) -> int:
        return self._matrix.rows

    @property
    def output_size(self) -> int:
        return self._matrix.columns

    @property
    def precision(self) -> str:
        return self._precision

    @property
    def isa(self) -> str:
        """The ISA that packed the weights, and runs them."""
        return self._matrix.target.name

    @property
    def nbytes(self) -> int:
        """The memory of the packed weights."""
        return self._matrix.nbytes

    @property
    def weight(self) -> Array:
        """A copy in f32, (O, I); rounded, if the precision is lower."""
        return floats("weight", self._widened()[:, 0].T)

    @property
    def bias(self) -> Array | None:
        """A copy in f32, (O,), or None."""
        return None if self._bias is None else self._bias.copy()

    def astype(self, precision: str) -> Linear:
        """A layer in "f32", "bf16", "f16", "int16" or dynamic "int8", as for RNN."""
        precision = choice("precision", precision, PRECISIONS)
        if precision == self._precision:
            return self
        values = self._widened()
        return self._blank()._pack(values, None, self._bias, precision, self._matrix.target)

    def to_isa(self, name: str) -> Linear:
        """A layer with the same stored weights, packed for another ISA."""
        stored = self._unpack(self._precision)
        return self._blank()._pack(*stored, self._bias, self._precision, target_named(name))

    def __repr__(self) -> str:
        return (
            f"Linear(input_size={self.input_size}, output_size={self.output_size}, "
            f"bias={self._bias is not None}, precision={self.precision!r}, isa={self.isa!r})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        values, scales = self._unpack(self._precision)
        values = values.view(np.uint16) if values.dtype == BF16 else values
        state = values, scales, self._bias, self._precision
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[Array, Array | None, Array | None, str]) -> None:
        """The arrays may have either byte order. They are packed for the active ISA."""
        values, scales, bias, precision = state
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        values = values.view(BF16) if values.dtype == np.uint16 else values
        bias = None if bias is None else floats("bias", bias)
        self._pack(values, scales, bias, precision, targets.active())

    def __copy__(self) -> Linear:
        return self

    def __deepcopy__(self, memo: object) -> Linear:
        return self


Linear.__module__ = "rnnprim"  # so that pickles hold only the public name
