"""Pools, with their channels last inside, as windows.py lays them out."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from ..._graph import (
    FOR_EVER,
    Tensor,
    constant,
    follows_convolution,
    full,
    pool,
)
from ..._graph.primitives import elementwise
from ..._graph.sizes import same, same_shape
from ..limits import positions
from ..scope import Value
from .table import Flag, Ints, define, lowest
from .windows import (
    FUSED_TAPS,
    AutoPad,
    Axis,
    channels_last,
    each_tap,
    padded,
    placed,
    same_padding,
    unplaced,
    windows_of,
)

_FEW_TAPS, _FEW_OPERATIONS = 4, 3  # that are worth stating once for each tap


def _pool_axis(axis: Axis, size: Any, auto_pad: AutoPad, ceil_mode: int) -> Axis:
    """ONNX Runtime pads a pool as if it had no dilation."""
    if not auto_pad.startswith("SAME"):
        return placed(axis, size, auto_pad, ceil_mode)
    plain = same_padding(axis._replace(dilation=1), size, auto_pad, slack=0)
    if axis.span == plain.span:
        return plain
    axis = axis._replace(before=int(plain.before), after=int(plain.after))
    return placed(axis, size, "NOTSET", ceil_mode)


def _is_tiling(axis: Axis, size: Any) -> bool:
    """Whether its windows meet neither padding nor each other."""
    is_plain = axis.margins == (0, 0) and same(axis.before, 0)
    return is_plain and axis.span <= axis.stride and axis.span <= size


def _taps_of(x: Tensor, axes: list[Axis], depth: int = _FEW_OPERATIONS) -> list[Value]:
    """Each tap of all windows. An activation before the pool goes tap by tap, in the same pass."""
    scalars = {arg for arg in x.args if not same_shape(arg.shape, x.shape)}
    if x.kind != "map" or not depth or not all(same(arg.size, 1) for arg in scalars):
        kept = [slice(0, axis.taps) for axis in axes]
        return each_tap(windows_of(channels_last(x), kept, axes), len(axes))
    count = math.prod(axis.taps for axis in axes)
    taps = [
        [arg.reshape(())] * count if arg in scalars else _taps_of(arg, axes, depth - 1)
        for arg in x.args
    ]
    return [elementwise(x.params, x.dtype, *each) for each in zip(*taps, strict=True)]


def _pool(x: Value, axes: list[Axis], operation: Literal["add", "maximum"]) -> Value:
    """As in ONNX Runtime, a maximum is never below its type's lowest finite value."""
    if not all(axis.outputs for axis in axes):
        return full((x.shape[0], *(axis.outputs for axis in axes), x.shape[1]), 0, x.dtype)
    x, window = constant(x), [axis.taps for axis in axes]
    is_tiling = math.prod(window) <= FUSED_TAPS and all(map(_is_tiling, axes, x.shape[2:]))
    if is_tiling and _shares_a_step(x, axes):
        x = channels_last(x)
        if len(axes) == 2:
            return pool(x, operation, window)
        y = pool(x[:, None], operation, [1, *window])
        return y.reshape(y.shape[0], *y.shape[2:])
    join, filler = getattr(np, operation), 0 if operation == "add" else lowest(x.dtype)
    if is_tiling and math.prod(window) <= _FEW_TAPS:
        x = functools.reduce(join, _taps_of(x, axes))
    else:
        x = windows_of(*padded(channels_last(x), axes, filler), axes)
        if math.prod(x.shape[-len(axes) :]) <= FUSED_TAPS:
            x = functools.reduce(join, each_tap(x, len(axes)))
        else:
            for _ in axes:
                x = np.sum(x, -1) if operation == "add" else np.max(x, -1)
    return x if operation == "add" else np.maximum(x, filler)


def _shares_a_step(x: Tensor, axes: list[Axis]) -> bool:
    """Whether the step of a convolution before it can take it along."""
    sizes = zip(axes, x.shape[2:], strict=True)
    is_gapless = all(a.taps == a.stride and same(a.outputs, size // a.taps) for a, size in sizes)
    return is_gapless and len(axes) <= 2 and x.dtype == np.float32 and follows_convolution(x)


def _places_of(maxima: Value, x: Value, axes: list[Axis], storage_order: int) -> Value:
    """The first place of each in the flattened x. With `storage_order`, planes are transposed."""
    sizes, taps = x.shape[2:], tuple(range(-len(axes), 0))
    if not maxima.size:
        return full(maxima.shape, 0, np.int64)
    area = math.prod(sizes)
    own = constant(positions(area)).reshape(1, *sizes, 1)
    values = windows_of(*padded(channels_last(x), axes, lowest(x.dtype)), axes)
    places = windows_of(*padded(own, axes, FOR_EVER), axes)
    is_less = np.maximum(values, lowest(x.dtype)) < np.expand_dims(maxima, taps)
    first = np.minimum(np.min(np.where(is_less, FOR_EVER, places), taps), area - 1)
    if storage_order:
        first = np.take(own.reshape(sizes[::-1]).transpose().reshape(area), first, 0)
    planes = positions(x.shape[0] * x.shape[1]).reshape(x.shape[0], *[1] * len(axes), x.shape[1])
    return planes * area + first


@define(outputs=2)
def MaxPool(
    x: Value,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    storage_order: Flag = 0,
    strides: Ints = (),
    outputs: int,
) -> list[Value]:
    axes = unplaced(x, kernel_shape, strides, dilations, pads)
    axes = [_pool_axis(a, n, auto_pad, ceil_mode) for a, n in zip(axes, x.shape[2:], strict=True)]
    maxima = _pool(x, axes, "maximum")
    results = [maxima, _places_of(maxima, x, axes, storage_order)] if outputs > 1 else [maxima]
    return [np.moveaxis(each, -1, 1) for each in results]


def _tap_counts(axis: Axis, low: int, high: int) -> Value:
    """For each output, the taps that read a position from `low` to before `high`, or 1."""
    last = (axis.outputs - 1) * axis.stride - axis.before + axis.span
    if low <= -axis.before and last <= high:
        return np.array([axis.taps], np.float32)
    starts = positions(axis.outputs) * axis.stride - axis.before
    first, end = (
        np.clip(-((starts - edge) // axis.dilation), 0, axis.taps) for edge in (low, high)
    )
    return np.maximum(end - first, 1).astype(np.float32)


def _is_unambiguous(attributes: Mapping[str, Any]) -> None:
    """For these, ONNX's own tests and ONNX Runtime give different results."""
    is_dilated = max(attributes.get("dilations", ()), default=1) > 1
    if is_dilated and attributes.get("ceil_mode") and attributes.get("count_include_pad"):
        raise ValueError("dilations together with ceil_mode and count_include_pad")
    if is_dilated and attributes.get("auto_pad", "").startswith("SAME"):
        raise ValueError("dilations together with SAME padding")


@define(check=_is_unambiguous)
def AveragePool(
    x: Value,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    axes, counts = unplaced(x, kernel_shape, strides, dilations, pads), full((), 1)
    for index, size in enumerate(x.shape[2:]):
        axis = axes[index] = _pool_axis(axes[index], size, auto_pad, ceil_mode)
        edges = (-axis.before, size + axis.after) if count_include_pad else (0, size)
        counts = counts[..., None] * _tap_counts(axis, *edges)
    return np.moveaxis(_pool(x, axes, "add") / counts[..., None], -1, 1)


@define(since=2)
def LpPool(
    x: Value,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    axes = unplaced(x, kernel_shape, strides, dilations, pads)
    axes = [_pool_axis(a, n, auto_pad, ceil_mode) for a, n in zip(axes, x.shape[2:], strict=True)]
    return np.moveaxis(_pool(np.abs(constant(x)) ** p, axes, "add"), -1, 1) ** (1 / p)
