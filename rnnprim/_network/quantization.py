"""The parameters of static int8, and the scales that weights are quantized with."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._runtime.checks import Array, choice, floats, real

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

# Reciprocals and products of two multipliers stay normal f32 numbers.
SMALLEST_MULTIPLIER, LARGEST_MULTIPLIER = 1e-18, 1e18


class Quantization(NamedTuple):
    data: str
    data_multiplier: float
    data_shift: float
    weights_multipliers: Array  # (gates, units)
    projection_multipliers: Array | None  # (1, outputs)

    def checked(self, shapes: Mapping[str, tuple[int, ...]]) -> Quantization:
        """In plain form, for a layer whose weight arguments have these shapes."""
        data, shift = choice("data", self.data, ("u8", "s8")), real("data_shift", self.data_shift)
        if data == "s8" and shift:
            raise ValueError(f"data_shift must be 0 for s8 data; got {shift:g}")
        projection = self.projection_multipliers
        if "weights_projection" in shapes:
            if projection is None:
                raise ValueError("projection_multipliers is missing; the network has a projection")
            outputs = shapes["weights_projection"][-1]
            projection = multipliers("projection_multipliers", projection, 1, outputs)
        elif projection is not None:
            raise ValueError("projection_multipliers was given, but there is no projection")
        gates, units = shapes["weights_layer"][2:]
        return Quantization(
            data,
            multipliers("data_multiplier", self.data_multiplier, 1, 1).item(),
            shift,
            multipliers("weights_multipliers", self.weights_multipliers, gates, units),
            projection,
        )


def multipliers(name: str, value: ArrayLike, gates: int, units: int) -> Array:
    """One multiplier, or one for each output channel, as (gates, units)."""
    array = floats(name, value)
    if array.shape not in ((), (1,), (gates * units,), (gates, units)):
        expected = "one number"
        if gates * units > 1:
            expected += f" or one for each output channel, {gates * units} or ({gates}, {units})"
        raise ValueError(f"{name} has shape {array.shape}; expected {expected}")
    if (bad := array[~((array >= SMALLEST_MULTIPLIER) & (array <= LARGEST_MULTIPLIER))]).size:
        raise ValueError(
            f"{name} must be positive and finite, from {SMALLEST_MULTIPLIER:g} to "
            f"{LARGEST_MULTIPLIER:g}; got {bad[0]:g}"
        )
    return np.full((gates, units), array) if array.size == 1 else array.reshape(gates, units)


def multiplier(name: str, value: float) -> float:
    """A single one, without the cost of an array in the usual case."""
    if type(value) is float and SMALLEST_MULTIPLIER <= value <= LARGEST_MULTIPLIER:
        return value
    return float(multipliers(name, value, 1, 1).item())


def dynamic_multipliers(largest: Array) -> Array:
    """Takes each channel's largest magnitude to 127. The floor serves channels of zeros."""
    return np.float32(127) / np.maximum(largest, np.float32(2**-100))


def norm_multipliers(weights: Array, largest: Array, max_norm: int) -> Array:
    """For int16: the most that keeps each channel within its range and, once rounded, `max_norm`.

    Rounding adds at most half a step to each of the inputs, and at most doubles a value. The 340
    steps that are kept back leave room for the first up to 460,000 inputs.
    """
    target = max(min(max_norm - 340, max_norm - 1 - len(weights) ** 0.5 / 2), max_norm / 2 - 1)
    steps = np.maximum(channel_norms(weights) / target, largest / 32766)
    multipliers: Array = (1 / np.maximum(steps, 2.0**-115)).astype(np.float32)
    return multipliers


def channel_norms(weights: Array) -> Array:
    """The L2 norms over the inputs. No square of an f32 overflows or vanishes in float64."""
    norms: Array = np.sqrt(np.einsum("i...,i...->...", weights, weights, dtype=np.float64))
    return norms
