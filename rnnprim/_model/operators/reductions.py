"""Operators that sum or compare along axes, and the normalizations that are built on them."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ..._graph import constant, first_true, full, positions, truncate_divide
from ..._graph.composites import along, log_softmax, log_sum_exp, normalize, softmax
from ..scope import Value
from .table import Flag, Given, Ints, axis_of, define, integer, integers, lowest, per_channel, plus

Axes = tuple[int, ...]


def _extreme(function: Callable[..., Any], end: int) -> Callable[..., Any]:
    """Of no elements it is that end of the type's range."""

    def apply(x: Value, axes: Axes, keepdims: bool) -> Value:
        if x.size:
            return function(x, axes, keepdims=keepdims)
        ends: Any = {"f": (-np.inf, np.inf), "b": (False, True)}.get(x.dtype.kind)
        ends = ends or (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return function(x, axes, keepdims=keepdims, initial=ends[end])

    return apply


def _from(axis: int, x: Value) -> Axes:
    return tuple(range(axis_of(axis, x.ndim), x.ndim))


def _sum(x: Value, axes: Axes, keepdims: bool = True) -> Value:
    return np.sum(x, axes, keepdims=keepdims)


def _product(x: Value, axes: Axes, keepdims: bool) -> Value:
    return np.prod(x, axes, keepdims=keepdims)


def _mean(x: Value, axes: Axes, keepdims: bool = True) -> Value:
    """As in ONNX Runtime, that of no elements is 0."""
    count = math.prod(x.shape[axis] for axis in axes) or 1
    if x.dtype.kind == "f":
        return _sum(x, axes, keepdims) / count
    wide = x if x.dtype.itemsize == 8 else x.astype(np.int64)
    return truncate_divide(_sum(constant(wide), axes, keepdims), count)


def _real(x: Value) -> Value:
    """Integers as floats, so that they do not wrap on the way to a root or a logarithm."""
    return x if x.dtype.kind == "f" else x.astype(np.float32)


_max, _min = _extreme(np.max, 0), _extreme(np.min, 1)


def _log_sum_exp(x: Value, axes: Axes, keepdims: bool) -> Value:
    return log_sum_exp(_real(x), axes, keepdims) if x.size else _max(x, axes, keepdims)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(
        x: Value,
        /,
        axes: Given = None,
        *,
        keepdims: Flag = 1,
        noop_with_empty_axes: Flag = 0,
    ) -> Value:
        chosen = integers(axes) or range(0 if noop_with_empty_axes else x.ndim)
        distinct = tuple({axis_of(axis, x.ndim or 1) for axis in chosen})
        # PyTorch exports reductions of a scalar along axis 0, which leave it as it is.
        return function(x, distinct if x.ndim else (), bool(keepdims)).astype(x.dtype)

    return apply


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "L1": lambda x, *how: _sum(np.abs(x), *how),
    "L2": lambda x, *how: np.sqrt(_sum(np.square(_real(x)), *how)),
    "LogSum": lambda x, *how: np.log(_sum(_real(x), *how)),
    "LogSumExp": _log_sum_exp,
    "Max": _max,
    "Mean": _mean,
    "Min": _min,
    "Prod": _product,
    "Sum": _sum,
    "SumSquare": lambda x, *how: _sum(x * x, *how),
}
for _name, _function in _REDUCTIONS.items():
    define(f"Reduce{_name}")(_reduction(_function))


def _position(extreme: Callable[..., Any], worst: float) -> Callable[..., Any]:
    """As in ONNX Runtime, a NaN is passed over unless it is the first element."""

    def apply(
        x: Value, /, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0
    ) -> Value:
        x, axis, is_float = constant(x), axis_of(axis, x.ndim), x.dtype.kind == "f"
        if not (size := x.shape[axis]):
            raise ValueError(f"axis {axis} is empty, so no element of it is the extreme")
        found = x == extreme(np.where(x == x, x, worst) if is_float else x, axis, keepdims=True)
        place = first_true(np.flip(found, axis) if select_last_index else found, axis, True)
        place = size - 1 - place if select_last_index else place
        if is_float:
            place = np.where(np.isnan(along(x, axis, slice(1))), 0, place)
        return place if keepdims else np.squeeze(place, axis)

    return apply


define("ArgMax")(_position(np.max, -np.inf))
define("ArgMin")(_position(np.min, np.inf))


@define()
def GlobalAveragePool(x: Value, /) -> Value:
    return _mean(x, tuple(range(2, x.ndim)))


@define()
def GlobalMaxPool(x: Value, /) -> Value:
    return np.maximum(_max(x, tuple(range(2, x.ndim)), True), lowest(x.dtype))


@define()
def CumSum(x: Value, given_axis: Value, /, *, exclusive: Flag = 0, reverse: Flag = 0) -> Value:
    axis = axis_of(integer(given_axis), x.ndim)
    x = np.flip(constant(x), axis) if reverse else constant(x)
    if exclusive:
        zeros = full(along(x, axis, slice(1)).shape, 0, x.dtype)
        x = np.concatenate([zeros, along(x, axis, slice(-1))], axis)
    x = np.cumsum(x, axis)
    return np.flip(x, axis) if reverse else x


def _softmax(function: Callable[..., Any]) -> Callable[..., Any]:
    """Before opset 13 it spans all axes from the given one, which is 1 by default."""

    def apply(x: Value, /, *, axis: int | None = None, opset: int) -> Value:
        axis = (-1 if opset >= 13 else 1) if axis is None else axis
        return function(x, axis if opset >= 13 else _from(axis, x)) if x.size else x

    return apply


define("Softmax")(_softmax(softmax))
define("LogSoftmax")(_softmax(log_softmax))


@define(since=7)
def BatchNormalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Flag = 1,
    training_mode: Literal[0] = 0,
) -> Value:
    """Unless it is `spatial`, each element of a row has statistics of its own."""
    if spatial:
        scale, bias, mean, variance = (
            per_channel(v, x.ndim) for v in (scale, bias, mean, variance)
        )
    factor = scale / np.sqrt(variance + epsilon)
    return x * factor + (bias - mean * factor)


@define()
def InstanceNormalization(
    x: Value, scale: Value, bias: Value, /, *, epsilon: float = 1e-5
) -> Value:
    normal = normalize(constant(x), _from(2, x), epsilon)[0]
    return normal * per_channel(scale, x.ndim) + per_channel(bias, x.ndim)


@define(since=18)
def GroupNormalization(
    x: Value,
    scale: Value,
    bias: Value,
    /,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Flag = 1,
    opset: int,
) -> Value:
    """Before opset 21 the scale and the bias are for each group, and not for each channel."""
    groups = constant(x).reshape(x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    normal = normalize(groups, _from(2, groups), epsilon)[0]
    normal = normal if opset < 21 else normal.reshape(x.shape)
    y = normal * per_channel(scale, normal.ndim) + per_channel(bias, normal.ndim)
    return y.reshape(x.shape)


@define(outputs=3)
def LayerNormalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Flag = 1,
) -> list[Value]:
    normal, mean, factor = normalize(constant(x), _from(axis, x), epsilon)
    return [plus(normal * scale, bias), mean, factor]


@define()
def RMSNormalization(
    x: Value, scale: Value, /, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Flag = 1
) -> Value:
    return x * (1 / np.sqrt(_mean(x * x, _from(axis, x)) + epsilon)) * scale


@define()
def LpNormalization(x: Value, /, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    norm = _REDUCTIONS[f"L{p}"](x, (axis,))
    return np.where(norm == 0, 0, x / norm)


@define()
def LRN(
    x: Value, /, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int
) -> Value:
    widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    squares = np.pad(constant(x * x), widths)
    sums = np.sum(np.lib.stride_tricks.sliding_window_view(squares, size, 1), -1)
    return x * (bias + alpha / size * sums) ** -beta


@define()
def MeanVarianceNormalization(
    x: Value, /, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    centred = x - np.mean(constant(x), tuple(axes), keepdims=True)
    return centred / (np.sqrt(np.mean(centred * centred, tuple(axes), keepdims=True)) + epsilon)


@define(since=2)
def GlobalLpPool(x: Value, /, *, p: int = 2) -> Value:
    return np.sum(np.abs(constant(x)) ** p, tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)


@define()
def Hardmax(x: Value, /, *, axis: int | None = None, opset: int) -> Value:
    """Before opset 13 it spans all axes from the given one, which is 1 by default."""
    axis = axis_of((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
    if not x.size:
        return x
    rows = constant(x) if opset >= 13 else constant(x).reshape(*x.shape[:axis], -1)
    places = positions(rows.shape[axis]).reshape(-1, *[1] * (rows.ndim - axis - 1))
    return (places == np.argmax(rows, axis, keepdims=True)).astype(x.dtype).reshape(x.shape)


@define()
def CumProd(x: Value, given_axis: Value, /, *, exclusive: Flag = 0, reverse: Flag = 0) -> Value:
    """Each pass doubles how far back a product reaches."""
    axis, reach = axis_of(integer(given_axis), x.ndim), 1

    def behind_ones(y: Value, count: int) -> Value:
        ones = full(along(y, axis, slice(count)).shape, 1, y.dtype)
        return np.concatenate([ones, along(y, axis, slice(-count))], axis)

    x = np.flip(constant(x), axis) if reverse else constant(x)
    x = behind_ones(x, 1) if exclusive else x
    while reach < x.shape[axis]:
        x, reach = x * behind_ones(x, reach), 2 * reach
    return np.flip(x, axis) if reverse else x
