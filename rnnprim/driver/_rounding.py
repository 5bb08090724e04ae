"""Where the reference rounds: nowhere, to a 16-bit type, or to a static 8-bit grid."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ._autodiff import Array


def round_to(precision: str, values: ArrayLike) -> Array:
    """The nearest "f32", "bf16" or "f16" numbers, ties to even, as float64."""
    single = np.asarray(values).astype(np.float32)
    if precision == "f16":
        return single.astype(np.float16).astype(np.float64)
    if precision == "bf16":
        exponent = np.maximum(np.frexp(single)[1], -125) - 8  # Eight significant bits.
        single = np.ldexp(np.rint(np.ldexp(single, -exponent)), exponent)
    return single.astype(np.float64)


class Exact:
    """Float64 throughout. The other roundings override the places where they differ."""

    def weights(self, name: str, values: Array) -> Array:
        """One layer's weights_layer, weights_iter or weights_projection, as stored."""
        return values

    def operand(self, values: Array) -> Array:
        """The data side of a product."""
        return values

    def state(self, values: Array) -> Array:
        """h, on entry and after every step."""
        return values


@dataclass(frozen=True)
class Floating(Exact):
    """Weights are rounded to `precision`; "bf16" also rounds the data side of a product."""

    precision: str

    def weights(self, name: str, values: Array) -> Array:
        return round_to(self.precision, values)

    def operand(self, values: Array) -> Array:
        return round_to("bf16", values) if self.precision == "bf16" else values


@dataclass(frozen=True)
class Quantization(Exact):
    """Static 8-bit arithmetic: one grid for all data, and s8 weights."""

    data_multiplier: float
    data_shift: float
    weights_multipliers: ArrayLike
    projection_multipliers: ArrayLike | None
    data: str

    def encode(self, values: ArrayLike) -> Array:
        """Q(v) = rne(clamp(v*S + Z)), with an f32 multiply and an f32 add; NaN becomes 0."""
        limits = np.iinfo({"u8": np.uint8, "s8": np.int8}[self.data])
        scaled = np.asarray(values, np.float32) * np.float32(self.data_multiplier)
        shifted = np.nan_to_num(scaled + np.float32(self.data_shift))
        return np.asarray(np.rint(np.clip(shifted, limits.min, limits.max)), limits.dtype)

    def decode(self, codes: ArrayLike) -> Array:
        """DQ(q) = (q - Z) / S."""
        shift, multiplier = round_to("f32", [self.data_shift, self.data_multiplier])
        return np.asarray((np.asarray(codes, np.float64) - shift) / multiplier)

    def weights(self, name: str, values: Array) -> Array:
        projection = name == "weights_projection"
        given = self.projection_multipliers if projection else self.weights_multipliers
        if given is None:
            raise ValueError("a projected LSTM needs projection_multipliers")
        scales = np.asarray(given, np.float32)
        scales = scales.reshape(values.shape[2:] if scales.size > 1 else ())
        codes = np.rint(np.clip(values.astype(np.float32) * scales, -128, 127))
        return np.asarray(codes.astype(np.float64) / scales)

    def operand(self, values: Array) -> Array:
        return self.decode(self.encode(values))

    def state(self, values: Array) -> Array:
        return self.operand(values)
