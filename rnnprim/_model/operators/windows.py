"""Convolutions and pools. Inside them the channels come last, so that one can feed the next."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..._graph import (
    FOR_EVER,
    constant,
    depthwise,
    full,
    is_careful,
    is_fixed,
    largest,
    matmul,
    roughly,
    smallest,
)
from ..._graph.composites import along
from ..._graph.indexing import windows
from ..._runtime.checks import Array
from ..limits import SMALL, positions
from ..scope import Value
from .shortcuts import by_halves, by_tiles, has_tiles, mirror_of
from .table import Flag, Ints, define, lowest, plus, total

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
_FUSED_TAPS = 32  # up to this many shifted slices make one pass; more become a product or reduction
# A depthwise convolution gets a step of its own from this many channels, and elements in a row.
_DEPTHWISE_CHANNELS, _DEPTHWISE_ELEMENTS = 16, 2048
_MOST_PHASES = 256  # of a transposed convolution that has both a stride and a dilation


class Axis(NamedTuple):
    """Tap k of output i reads position i * stride + k * dilation - before.

    `margins` bound the padding that the windows meet at each end, whatever the axis's length.
    """

    taps: int
    stride: int
    dilation: int
    before: Any = 0
    after: Any = 0
    outputs: Any = 0
    margins: tuple[int, int] = (0, 0)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def _channels_last(x: Value) -> Value:
    return constant(x).transpose(0, *range(2, x.ndim), 1)


def _unplaced(x: Value, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints) -> list[Axis]:
    rank = x.ndim - 2
    given = [*map(int, kernel)], strides or [1] * rank, dilations or [1] * rank
    pads = pads or [0] * (2 * rank)
    fits = [*map(len, given), len(pads)] == [rank, rank, rank, 2 * rank]
    if rank < 1 or not fits or min(map(min, given)) < 1 or min(pads) < 0:
        raise ValueError(
            f"an array of shape {x.shape} does not fit a kernel of {list(kernel)}, with strides "
            f"{given[1]}, dilations {given[2]} and pads {pads}"
        )
    return list(map(Axis, *given, pads[:rank], pads[rank:]))


def _halves(padding: int, auto_pad: AutoPad) -> tuple[int, int]:
    before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
    return before, padding - before


def _same(axis: Axis, size: Any, auto_pad: AutoPad, slack: int) -> Axis:
    """The axis with an output for each stride.

    Windows that are shorter than their stride may leave elements over. ONNX Runtime then skips
    half of those at the start, beyond a `slack` that depends on the operator.
    """
    outputs = (size - 1) // axis.stride + 1
    missing = (outputs - 1) * axis.stride + axis.span - size
    before, after = _halves(largest(missing, 0), auto_pad)
    slack += auto_pad == "SAME_LOWER"
    if axis.stride - axis.span > slack + 1:
        before -= largest(-missing - slack, 0) // 2
    margins = _halves(axis.span - 1, auto_pad)
    return axis._replace(before=before, after=after, outputs=outputs, margins=margins)


def _placed(axis: Axis, size: Any, auto_pad: AutoPad, ceil_mode: int = 0) -> Axis:
    """The axis with its padding and its number of outputs, which may be none."""
    if auto_pad.startswith("SAME"):
        return _same(axis, size, auto_pad, slack=1)
    margins = before, after = (axis.before, axis.after) if auto_pad == "NOTSET" else (0, 0)
    if (spare := size + before + after - axis.span) < 0 and not ceil_mode:
        outputs = 1 - -spare // axis.stride  # ONNX Runtime rounds towards zero
    elif ceil_mode:  # a last window may reach past the end, but starts before it
        reach = smallest(spare + axis.stride - 1, largest(spare, size + before - 1))
        outputs, margins = reach // axis.stride + 1, (before, after + axis.stride - 1)
    else:
        outputs = spare // axis.stride + 1
    if outputs < 0:
        raise ValueError(f"a window of {axis.span} does not fit an axis of {size}")
    return axis._replace(before=before, after=after, outputs=outputs, margins=margins)


def _padded(x: Value, axes: Sequence[Axis], filler: float) -> tuple[Value, list[slice]]:
    """The part of an x (N, *sizes, C) that the windows cover, and which of their taps are kept.

    Taps at either end that meet only padding, at every output, are left out. An end whose padding
    depends on the axis's length gets its margin, so that one plan serves all lengths.
    """
    kept, widths, spans = [], [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    for index, (taps, stride, dilation, before, _, outputs, margins) in enumerate(axes, 1):
        size, travel = x.shape[index], (outputs - 1) * stride
        first = int(min(max(0, -((travel - before) // dilation)), taps - 1))
        last = int(max(first, min(taps - 1, (size - 1 + before) // dilation)))
        low, high = first * dilation - before, last * dilation - before + travel + 1
        if is_fixed([low, high - size]):
            x = along(x, index, slice(max(low, 0), max(high, 0)))
            ahead = min(max(-low, 0), high - low)
            widths[index] = ahead, high - low - ahead - x.shape[index]
        else:
            ahead = max(0, margins[0], -low)
            widths[index] = ahead, max(margins[1], high - size)
            spans[index] = slice(ahead + low, ahead + high)
        kept.append(slice(first, last + 1))
    return np.pad(x, widths, constant_values=filler)[tuple(spans)], kept


def _windows(x: Value, kept: Sequence[slice], axes: Sequence[Axis]) -> Value:
    """(N, *outputs, C, *taps) of what `_padded` gave."""
    for index, (axis, live) in enumerate(zip(axes, kept, strict=True), 1):
        x = windows(x, index, axis.outputs, live.stop - live.start, (axis.stride, axis.dilation))
    return x


def _each_tap(x: Value, rank: int) -> list[Value]:
    return [x[(..., *tap)] for tap in itertools.product(*map(range, x.shape[-rank:]))]


def _convolve(x: Value, w: Value, bias: Value, axes: Sequence[Axis], precision: str) -> Value:
    """x is (N, *sizes, C), w (groups, filters, C / groups, *taps), and bias (groups, filters).

    The result is (N, *outputs, groups * filters).
    """
    if precision != "f32" or not has_tiles(x, w, axes):
        return _directly(x, w, bias, axes, precision)
    y = by_tiles(x, w, None if bias is None else bias[0], axes)
    return (
        np.where(np.abs(y) < np.inf, y, _directly(x, w, bias, axes, "f32")) if is_careful() else y
    )


def _directly(x: Value, w: Value, bias: Value, axes: Sequence[Axis], precision: str) -> Value:
    rank, (groups, filters, channels) = len(axes), w.shape[:3]
    first_bias = None if bias is None else bias[0]
    folds = x.is_constant and w.is_constant  # which a loop or the depthwise step would prevent
    x, kept = _padded(x, axes, 0)
    w = w[(..., *kept)]
    is_depthwise, taps = groups > 1 and channels == filters == 1, math.prod(w.shape[3:])
    is_small = groups * math.prod(roughly(axis.outputs) for axis in axes) < _DEPTHWISE_ELEMENTS
    fuses = is_depthwise and taps <= _FUSED_TAPS
    has_step = is_depthwise and groups >= _DEPTHWISE_CHANNELS and not (fuses and is_small)
    if has_step and x.size and not folds:
        rows = full((1, groups), -0.0) if bias is None else bias.T, w.reshape(groups, taps).T
        _, strides, dilations, *_ = zip(*axes, strict=True)
        return depthwise(x, np.concatenate(rows), w.shape[3:], strides, dilations)
    x = _windows(x, kept, axes)
    lead = x.shape[: 1 + rank]
    if not folds and (mirror := mirror_of(w)):
        return plus(by_halves(x[:, :, 0], mirror, precision), first_bias)
    if fuses:
        terms = map(np.multiply, _each_tap(x, rank), _each_tap(w[:, 0, 0], rank))
        return total(terms) if bias is None else total(terms, bias[:, 0])
    # The depth of the product runs over (taps, channels), which in one dimension is a plain view.
    x = np.moveaxis(x.reshape(*lead, groups, channels, *w.shape[3:]), rank + 2, -1)
    w = np.moveaxis(w, (2, 1), (-2, -1)).reshape(groups, taps * channels, filters)
    if groups == 1:
        return plus(matmul(x.reshape(*lead, taps * channels), w[0], precision), first_bias)
    y = matmul(x.reshape(*lead, groups, taps * channels).swapaxes(-2, -3), w, precision)
    y = y if bias is None else y + bias[:, None]
    return y.swapaxes(-2, -3).reshape(*lead, groups * filters)


def _check_weights(x: Value, w: Value, channels: int, group: int, kernel_shape: Ints) -> None:
    fits = w.ndim == x.ndim and group > 0 and len(w) % group == 0 and x.shape[1] == channels
    if not fits or tuple(kernel_shape) not in ((), w.shape[2:]):
        raise ValueError(
            f"weights of shape {w.shape} do not fit an array of shape {x.shape}, with "
            f"group={group} and kernel_shape={kernel_shape or None}"
        )


@define()
def Conv(
    x: Value,
    w: Value,
    bias: Value = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    precision: str,
) -> Value:
    _check_weights(x, w, w.shape[1] * group, group, kernel_shape)
    axes = _unplaced(x, w.shape[2:], strides, dilations, pads)
    axes = [_placed(axis, size, auto_pad) for axis, size in zip(axes, x.shape[2:], strict=True)]
    for axis, size in zip(axes, x.shape[2:], strict=True):
        if size + axis.before + axis.after < axis.span:
            raise ValueError(f"a window of {axis.span} does not fit an axis of {size}")
    w = constant(w).reshape(group, len(w) // group, *w.shape[1:])
    bias = None if bias is None else constant(bias).reshape(w.shape[:2])
    return np.moveaxis(_convolve(_channels_last(x), w, bias, axes, precision), -1, 1)


def _phases(axis: Axis) -> Iterator[tuple[Array, Axis]]:
    """Splits an axis of a transposed convolution into plain convolutions.

    Input i and tap k add to position i * stride + k * dilation, whose phase is its remainder by the
    stride. Neighbouring phases that read the same inputs make one convolution. For each, this gives
    the taps (for each input, for each phase), and its axis over the whole strides that are kept.
    """
    taps, stride, dilation, before, _, outputs, _ = axis
    if stride > (SMALL if dilation == 1 else _MOST_PHASES):
        raise ValueError(f"a stride of {stride} with a dilation of {dilation} is past the limit")
    bounds = sorted({0, taps % stride, stride}) if dilation == 1 else range(stride + 1)
    common, skipped = math.gcd(stride, dilation), int(before // stride)
    count = -(-(before + outputs) // stride) - skipped
    for phase, end in itertools.pairwise(bounds):
        first = next((k for k in range(min(taps, stride)) if k * dilation % stride == phase), taps)
        own = positions(taps)[first :: stride // common][::-1]
        lag = int(own[0]) * dilation // stride if own.size else 0
        table = own[:, None] + positions(end - phase)
        yield table, Axis(len(own), 1, dilation // common, lag - skipped, 0, count)


def _spread(
    x: Value, w: Value, bias: Value, todo: list[Axis], done: list[Axis], precision: str
) -> Value:
    """(N, strides, phases, strides, phases, ..., groups, filters) of a transposed convolution.

    w is (groups, filters, channels, taps, phases, ...) as far as it is done, and then taps alone.
    """
    rank = len(done)
    if todo:
        parts = [
            _spread(x, np.take(w, table, 3 + 2 * rank), bias, todo[1:], [*done, axis], precision)
            for table, axis in _phases(todo[0])
        ]
        return np.concatenate(parts, 2 + 2 * rank)
    (groups, filters), phases = w.shape[:2], w.shape[4::2]
    lead, inner = (x.shape[0], *(axis.outputs for axis in done)), (groups, *phases, filters)
    if bias is not None:
        bias = np.broadcast_to(bias.reshape(groups, *[1] * rank, filters), inner)
    if all(axis.taps for axis in done):
        w = np.moveaxis(w, range(4, w.ndim, 2), range(1, 1 + rank))
        w = w.reshape(groups, math.prod(phases) * filters, *w.shape[2 + rank :])
        y = _convolve(x, w, None if bias is None else bias.reshape(w.shape[:2]), done, precision)
    else:
        y = plus(full(lead + inner, 0), bias)
    own = range(2 + rank, 2 + 2 * rank)
    return np.moveaxis(y.reshape(lead + inner), own, range(2, 2 + 2 * rank, 2))


@define()
def ConvTranspose(
    x: Value,
    w: Value,
    bias: Value = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    precision: str,
) -> Value:
    _check_weights(x, w, len(w), group, kernel_shape)
    axes, rank = _unplaced(x, w.shape[2:], strides, dilations, pads), x.ndim - 2
    for index, (axis, size) in enumerate(zip(axes, x.shape[2:], strict=True)):
        overlap = axis.span + (output_padding or [0] * rank)[index] - axis.stride
        whole = size * axis.stride + overlap
        before, after = (axis.before, axis.after) if auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):  # as in ONNX Runtime, it never adds to the end
            before, after = _halves(max(overlap, 0), auto_pad)
        outputs = whole - before - after
        if output_shape:
            outputs = output_shape[index - rank]
            before = _halves(max(whole - outputs, 0), auto_pad)[0]
        if outputs < 1:
            raise ValueError(f"its padding leaves nothing of an axis of {whole}")
        axes[index] = axis._replace(before=before, outputs=outputs)
    w = constant(w).reshape(group, len(w) // group, *w.shape[1:]).swapaxes(1, 2)
    bias = None if bias is None else constant(bias)
    y = _spread(_channels_last(x), w, bias, axes, [], precision)
    sizes = map(operator.mul, y.shape[1:-2:2], y.shape[2:-2:2])
    y = y.reshape(x.shape[0], *sizes, group * w.shape[1])
    for index, axis in enumerate(axes, 1):
        y = along(y, index, slice(start := axis.before % axis.stride, start + axis.outputs))
    return np.moveaxis(y, -1, 1)


def _pool_axis(axis: Axis, size: Any, auto_pad: AutoPad, ceil_mode: int) -> Axis:
    """ONNX Runtime pads a pool as if it had no dilation."""
    if not auto_pad.startswith("SAME"):
        return _placed(axis, size, auto_pad, ceil_mode)
    plain = _same(axis._replace(dilation=1), size, auto_pad, slack=0)
    if axis.span == plain.span:
        return plain
    axis = axis._replace(before=int(plain.before), after=int(plain.after))
    return _placed(axis, size, "NOTSET", ceil_mode)


def _pool(
    x: Value, axes: list[Axis], filler: float, join: Callable[..., Any], fold: Callable[..., Any]
) -> Value:
    if not all(axis.outputs for axis in axes):
        return full((x.shape[0], *(axis.outputs for axis in axes), x.shape[1]), 0, x.dtype)
    x, rank = _windows(*_padded(_channels_last(x), axes, filler), axes), len(axes)
    if math.prod(x.shape[-rank:]) <= _FUSED_TAPS:
        return functools.reduce(join, _each_tap(x, rank))
    for _ in axes:
        x = fold(x, -1)
    return x


def _places_of(maxima: Value, x: Value, axes: list[Axis], storage_order: int) -> Value:
    """The first place of each in the flattened x. With `storage_order`, planes are transposed."""
    sizes, taps = x.shape[2:], tuple(range(-len(axes), 0))
    if not maxima.size:
        return full(maxima.shape, 0, np.int64)
    area = math.prod(sizes)
    own = constant(positions(area)).reshape(1, *sizes, 1)
    values = _windows(*_padded(_channels_last(x), axes, lowest(x.dtype)), axes)
    places = _windows(*_padded(own, axes, FOR_EVER), axes)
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
    axes = _unplaced(x, kernel_shape, strides, dilations, pads)
    axes = [_pool_axis(a, n, auto_pad, ceil_mode) for a, n in zip(axes, x.shape[2:], strict=True)]
    maxima = np.maximum(_pool(x, axes, lowest(x.dtype), np.maximum, np.max), lowest(x.dtype))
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
    axes, counts = _unplaced(x, kernel_shape, strides, dilations, pads), full((), 1)
    for index, size in enumerate(x.shape[2:]):
        axis = axes[index] = _pool_axis(axes[index], size, auto_pad, ceil_mode)
        edges = (-axis.before, size + axis.after) if count_include_pad else (0, size)
        counts = counts[..., None] * _tap_counts(axis, *edges)
    return np.moveaxis(_pool(x, axes, 0, np.add, np.sum) / counts[..., None], -1, 1)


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
    axes = _unplaced(x, kernel_shape, strides, dilations, pads)
    axes = [_placed(a, n, auto_pad, ceil_mode) for a, n in zip(axes, x.shape[2:], strict=True)]
    return np.moveaxis(_pool(np.abs(constant(x)) ** p, axes, 0, np.add, np.sum), -1, 1) ** (1 / p)
