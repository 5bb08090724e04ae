"""Operators that change the resolution of a picture or a signal.

Resize works on one axis at a time. Its coordinates are rounded as ONNX Runtime's are, since their
last bit can decide which neighbour is the nearest.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..._graph import Integer, Tensor, constant, full, known, positions, present, sizes_of
from ..._graph.sizes import same
from ..scope import Value
from .table import Flag, Ints, as_float, axis_of, define, integers, total

Coordinates = Literal[
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Order = Literal["DCR", "CRD"]
_TIE = 1e-6  # a coordinate this near to a half counts as one
_SHORT = 2**12  # a scale with a numerator below this gives exact products for most lengths
_REPEATING = {  # with these, a whole scale repeats each element
    ("asymmetric", "floor"),
    ("asymmetric", "by_scale"),
    ("tf_half_pixel_for_nn", "floor"),
    *(
        (coordinates, f"round_prefer_{side}")
        for coordinates in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
        for side in ("floor", "ceil")
    ),
}


class _Stretch(NamedTuple):
    number: int
    before: Any  # its length
    after: Any
    scale: Tensor
    region: tuple[Value, Value]  # its start and its end, from 0 to 1

    def sources(self, coordinates: str) -> Value:
        """Where each output lies among the inputs."""
        place, last = positions(self.after).astype(np.float32), as_float(self.before - 1)
        if coordinates == "asymmetric":
            return place / self.scale
        if coordinates == "tf_crop_and_resize":
            start, end = self.region
            if self.after == 1:
                return place + 0.5 * (start + end) * last
            return start * last + place * (end - start) * last / as_float(self.after - 1)
        if coordinates in ("align_corners", "pytorch_half_pixel") and self.after == 1:
            return place
        if coordinates == "align_corners":
            return place * last / as_float(self.after - 1)
        centres = (place + 0.5) / self.scale
        if coordinates == "half_pixel_symmetric":
            length = as_float(self.before)
            centres = centres + length / 2 * (1 - as_float(self.after) / (self.scale * length))
        return centres if coordinates == "tf_half_pixel_for_nn" else centres - 0.5

    def clamped(self, places: Value) -> Value:
        return np.clip(places.astype(np.int64), 0, self.before - 1)


class _Filter(NamedTuple):
    mode: str
    coordinates: str
    rounding: str
    cubic_factor: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0
    outside: float = 0.0

    def apply(self, x: Value, axis: _Stretch) -> Value:
        if self.mode == "nearest" and (times := self._repeats(axis)):
            outer, inner = x.shape[: axis.number + 1], x.shape[axis.number + 1 :]
            repeated = np.broadcast_to(np.expand_dims(x, axis.number + 1), (*outer, times, *inner))
            return repeated.reshape(*outer[:-1], axis.after, *inner)
        sources, spread = axis.sources(self.coordinates), (-1, *[1] * (x.ndim - axis.number - 1))
        if self.mode == "nearest":
            return np.take(x, axis.clamped(self._nearest(sources, axis.scale)), axis.number)
        if self.antialias:
            places, weights = self._taps(sources, axis)
            taps = np.take(x, axis.clamped(places), axis.number)
            return np.sum(taps * weights.reshape(*weights.shape, *spread[1:]), axis.number)
        if self.mode == "linear":
            sources = np.clip(sources, 0, as_float(axis.before - 1))
        places, weights = self._taps(sources, axis)
        return total(
            np.take(x, axis.clamped(place), axis.number) * weight.reshape(spread)
            for place, weight in zip(places, weights, strict=True)
        )

    def _keeps(self, axis: _Stretch) -> bool:
        """Whether the axis stays as it is. As in ONNX Runtime, its region does not matter."""
        return bool(axis.before == axis.after and (self.antialias or known(axis.scale == 1)))

    def _repeats(self, axis: _Stretch) -> int:
        """How often each element comes, if that is all that happens. Else 0."""
        times = present(axis.after) // present(axis.before)
        if (self.coordinates, self.rounding) not in _REPEATING:
            return 0
        is_whole = not axis.scale.is_constant or known(axis.scale) == times
        return times if is_whole and same(axis.after, times * axis.before) else 0

    def _nearest(self, sources: Value, scale: Value) -> Value:
        below, above = np.floor(sources), np.ceil(sources)
        if self.rounding == "by_scale":
            return np.where(scale < 1, above, below)
        if self.rounding in ("floor", "ceil"):
            return below if self.rounding == "floor" else above
        past_half = sources - below - 0.5
        is_above = past_half >= -_TIE if self.rounding == "round_prefer_ceil" else past_half > _TIE
        return np.where(is_above, above, below)

    def _taps(self, sources: Value, axis: _Stretch) -> tuple[Value, Value]:
        """The inputs that each output reads, and their weights. Both are (taps, outputs)."""
        reach: Any = 1 if self.mode == "linear" else 2
        narrowing = np.minimum(axis.scale, 1) if self.antialias else 1.0
        if self.antialias:
            (reach,) = sizes_of(np.ceil(reach / narrowing).astype(np.int64))
        places = np.floor(sources) + (positions(2 * reach)[:, None] + (1 - reach)).astype(
            np.float32
        )
        d, a = np.abs(places - sources) * narrowing, self.cubic_factor
        if self.mode == "linear":
            weights = np.maximum(1 - d, 0)
        else:
            far = np.where(d < 2, a * (d - 1) * (d - 2) * (d - 2), 0)
            weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, far)
        if self.exclude_outside:
            weights = np.where((places < 0) | (places >= as_float(axis.before)), 0, weights)
        if self.exclude_outside or self.antialias:
            weights = weights / np.sum(weights, 0)
        return places, weights

    def resized(self, x: Value, axes: Sequence[_Stretch]) -> Value:
        shape, is_crop = list(x.shape), self.coordinates == "tf_crop_and_resize"
        for axis in axes:
            if axis.after < 0 or (axis.after and not axis.before):
                raise ValueError(f"an axis of {axis.before} cannot be resized to {axis.after}")
            shape[axis.number] = axis.after
        if not all(shape):
            return full(shape, 0, x.dtype)
        y: Value = constant(x)
        if all(axis.before == axis.after for axis in axes):
            return y
        axes = [axis for axis in axes if not self._keeps(axis)]
        # The last axis is the slowest to gather, so it goes when y is smallest.
        inwards = sorted(axes, key=lambda axis: axis.number)
        shrinking = [axis for axis in inwards if axis.after < axis.before]
        growing = [axis for axis in inwards if axis.after >= axis.before]
        for axis in shrinking + growing[::-1]:
            y = self.apply(y, axis)
        for axis in axes if is_crop else ():
            sources = axis.sources(self.coordinates).reshape(-1, *[1] * (x.ndim - axis.number - 1))
            is_outside = (sources < 0) | (sources > as_float(axis.before - 1))
            y = np.where(is_outside, np.array(self.outside).astype(y.dtype), y)
        if self.antialias and x.dtype.kind != "f":
            ends = np.iinfo(x.dtype)
            y = np.clip(np.floor(y + 0.5), float(ends.min), float(ends.max))
        return y.astype(x.dtype)


def _scaled(length: Integer, scale: Tensor) -> Any:
    """The whole part of length * scale, as f32 rounds that product."""
    if not known((scale > 0) & (scale < 2**31)):
        raise ValueError(f"a scale is {known(scale)}; expected a positive number")
    if scale.is_constant:
        top, bottom = known(scale).item().as_integer_ratio()
        if top == bottom or (top < _SHORT and length * top <= 2**24):  # so nothing is rounded
            return length * top // bottom
    return sizes_of((as_float(length) * scale).astype(np.int64))[0]


def _axes(
    x: Value,
    numbers: Ints,
    region: Value | None,
    scales: Value | None,
    sizes: Value | None,
    policy: str = "stretch",
) -> list[_Stretch]:
    numbers = [axis_of(number, x.ndim) for number in numbers or range(x.ndim)]
    given = [each for each in (scales, sizes) if each is not None and each.size]
    if len(given) != 1 or given[0].shape != (len(numbers),) or len({*numbers}) < len(numbers):
        raise ValueError(
            f"it takes either scales or sizes, with one for each of the axes {numbers}"
        )
    before = [x.shape[number] for number in numbers]
    if given[0] is scales:
        factors = list(constant(scales).astype(np.float32))
        after = [*map(_scaled, before, factors)]
    else:
        after = integers(sizes)
        factors = [
            as_float(1) if same(new, old) else constant(as_float(new) / as_float(old))
            for new, old in zip(after, before, strict=True)
        ]
        if policy != "stretch":
            common = (np.min if policy == "not_larger" else np.max)(np.stack(factors))
            lengths = np.floor(common * np.stack([*map(as_float, before)]) + 0.5)
            factors, after = [common] * len(numbers), sizes_of(lengths.astype(np.int64))
    if region is None or not region.size:
        region = np.repeat(np.array([0, 1], np.float32), len(numbers))
    starts, ends = constant(region).reshape(2, len(numbers))
    regions = zip(starts, ends, strict=True)
    return [_Stretch(*each) for each in zip(numbers, before, after, factors, regions, strict=True)]


@define(since=10)
def Resize(
    x: Value,
    region: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    /,
    *,
    antialias: Flag = 0,
    axes: Ints = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    opset: int,
) -> Value:
    if opset < 11:  # its second input was the scales
        return _Filter(mode, "asymmetric", "by_scale").resized(x, _axes(x, (), None, region, None))
    region = region if coordinate_transformation_mode == "tf_crop_and_resize" else None
    options = cubic_coeff_a, antialias, exclude_outside, extrapolation_value
    how = _Filter(mode, coordinate_transformation_mode, nearest_mode, *options)
    return how.resized(x, _axes(x, axes, region, scales, sizes, keep_aspect_ratio_policy))


@define(since=7)
def Upsample(
    x: Value,
    /,
    scales: Value | Sequence[float] | None = None,
    *,
    mode: Literal["nearest", "linear"] = "nearest",
) -> Value:
    factors = np.array(scales, np.float32) if isinstance(scales, Sequence) else scales
    return Resize(x, factors, mode=mode, opset=10)


@define()
def DepthToSpace(x: Value, /, *, blocksize: int, mode: Order = "DCR") -> Value:
    if x.ndim != 4 or blocksize < 1 or x.shape[1] % blocksize**2:
        raise ValueError(f"an array of shape {x.shape} has no channels for blocks of {blocksize}")
    (batch, depth, height, width), block = x.shape, (blocksize, blocksize)
    channels = depth // blocksize**2
    if mode == "DCR":
        y = x.reshape(batch, *block, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        y = x.reshape(batch, channels, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return y.reshape(batch, channels, height * blocksize, width * blocksize)


@define()
def SpaceToDepth(x: Value, /, *, blocksize: int, mode: Order = "DCR") -> Value:
    if x.ndim != 4 or blocksize < 1 or x.shape[2] % blocksize or x.shape[3] % blocksize:
        raise ValueError(f"an array of shape {x.shape} does not divide into blocks of {blocksize}")
    batch, channels = x.shape[:2]
    height, width = x.shape[2] // blocksize, x.shape[3] // blocksize
    y = x.reshape(batch, channels, height, blocksize, width, blocksize)
    y = y.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return y.reshape(batch, channels * blocksize**2, height, width)
