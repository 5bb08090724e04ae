"""Convolutions, with their channels last inside, as windows.py lays them out."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from ..._graph import (
    Filtering,
    Taps,
    Tensor,
    constant,
    convolution,
    depthwise,
    full,
    matmul,
    multiply_add,
    roughly,
)
from ..._graph.composites import along
from ..._graph.convolutions import Way
from ..._runtime.checks import Array
from ..limits import SMALL, positions
from ..scope import Value
from .shortcuts import by_halves, has_tiles, mirror_of
from .table import Ints, define, plus
from .windows import (
    FUSED_TAPS,
    AutoPad,
    Axis,
    channels_last,
    each_tap,
    halves,
    live_taps,
    padded,
    placed,
    unplaced,
    windows_of,
)

# A depthwise convolution gets a step of its own from this many channels, and elements in a row.
_DEPTHWISE_CHANNELS, _DEPTHWISE_ELEMENTS = 16, 2048
_MOST_PHASES = 256  # of a transposed convolution that has both a stride and a dilation


def _convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, axes: Sequence[Axis], precision: str
) -> Value:
    """x is (N, *sizes, C), w (groups, filters, C / groups, *taps), and bias (groups, filters).

    The result is (N, *outputs, groups * filters).
    """
    is_computed = x.size and not (x.is_constant and w.is_constant)  # by each call
    if is_computed and len(axes) <= 2 and (way := _native_way(x, w, bias, axes, precision)):
        return _natively(x, w, bias, axes, way, precision)
    return _by_views(x, w, bias, axes, precision)


def _is_depthwise(w: Value) -> bool:
    return len(w) > 1 and w.shape[1:3] == (1, 1)


def _native_way(
    x: Tensor, w: Tensor, bias: Tensor | None, axes: Sequence[Axis], precision: str
) -> Way | None:
    """None leaves it to a product over a view of the windows, or to a vector program."""
    if any(max(axis.stride, axis.dilation, *axis.margins) > SMALL for axis in axes):
        return None  # the step's positions could overflow, and padding in memory has a limit
    if _is_depthwise(w):
        elements = len(w) * math.prod(roughly(axis.outputs) for axis in axes)
        is_small = math.prod(w.shape[3:]) <= FUSED_TAPS and elements < _DEPTHWISE_ELEMENTS
        return None if is_small or len(w) < _DEPTHWISE_CHANNELS else "depthwise"
    if len(w) > 1 or not (w.is_constant and w.size and (bias is None or bias.is_constant)):
        return None
    if precision == "f32" and has_tiles(x, w, axes):
        return "tiles"
    *outer, last = axes
    is_one_run = all(axis.taps == 1 for axis in outer) and last.span == last.taps
    return None if is_one_run or mirror_of(w) else "windows"


def _natively(
    x: Tensor, w: Tensor, bias: Tensor | None, axes: Sequence[Axis], way: Way, precision: str
) -> Value:
    """A signal is a picture of one line."""
    if way == "tiles":
        kept = [slice(0, axis.taps) for axis in axes]
    else:
        kept = [live_taps(axis, size) for axis, size in zip(axes, x.shape[1:-1], strict=True)]
    taps = [
        Taps(k.stop - k.start, a.stride, a.dilation, a.before - k.start * a.dilation)
        for a, k in zip(axes, kept, strict=True)
    ]
    w, outputs = w[(..., *kept)], [axis.outputs for axis in axes]
    if is_signal := len(axes) == 1:
        x, taps, outputs = x[:, None], [Taps(), *taps], [1, *outputs]
    bias = full(w.shape[:2], 0) if bias is None else bias
    if way == "depthwise":
        y = depthwise(x, np.concatenate([bias.T, w.reshape(len(w), -1).T]), taps, outputs)
    else:
        w = np.moveaxis(w[0], (1, 0), (-2, -1)).reshape(-1, w.shape[1])
        y = convolution(x, w, bias[0], Filtering(way, tuple(taps), precision), outputs)
    return y.reshape(y.shape[0], *y.shape[2:]) if is_signal else y


def _by_views(
    x: Tensor, w: Tensor, bias: Tensor | None, axes: Sequence[Axis], precision: str
) -> Value:
    rank, (groups, filters, channels) = len(axes), w.shape[:3]
    first_bias = None if bias is None else bias[0]
    folds = x.is_constant and w.is_constant  # which a loop would prevent
    fuses = _is_depthwise(w) and math.prod(w.shape[3:]) <= FUSED_TAPS
    x, kept = padded(x, axes, 0)
    w = w[(..., *kept)]
    taps = math.prod(w.shape[3:])
    x = windows_of(x, kept, axes)
    lead = x.shape[: 1 + rank]
    if not folds and (mirror := mirror_of(w)):
        return plus(by_halves(x[:, :, 0], mirror, precision), first_bias)
    if fuses:
        y = full((), 0) if bias is None else bias[:, 0]
        for values, weights in zip(each_tap(x, rank), each_tap(w[:, 0, 0], rank), strict=True):
            y = multiply_add(values, weights, y)
        return y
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
    bias: Value | None = None,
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
    axes = unplaced(x, w.shape[2:], strides, dilations, pads)
    axes = [placed(axis, size, auto_pad) for axis, size in zip(axes, x.shape[2:], strict=True)]
    for axis, size in zip(axes, x.shape[2:], strict=True):
        if size + axis.before + axis.after < axis.span:
            raise ValueError(f"a window of {axis.span} does not fit an axis of {size}")
    w = constant(w).reshape(group, len(w) // group, *w.shape[1:])
    bias = None if bias is None else constant(bias).reshape(w.shape[:2])
    return np.moveaxis(_convolve(channels_last(x), w, bias, axes, precision), -1, 1)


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
    x: Tensor, w: Value, bias: Value | None, todo: list[Axis], done: list[Axis], precision: str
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
        own_bias = None if bias is None else constant(bias).reshape(w.shape[:2])
        y = _convolve(x, constant(w), own_bias, done, precision)
    else:
        y = plus(full(lead + inner, 0), bias)
    own = range(2 + rank, 2 + 2 * rank)
    return np.moveaxis(y.reshape(lead + inner), own, range(2, 2 + 2 * rank, 2))


@define()
def ConvTranspose(
    x: Value,
    w: Value,
    bias: Value | None = None,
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
    axes, rank = unplaced(x, w.shape[2:], strides, dilations, pads), x.ndim - 2
    for index, (axis, size) in enumerate(zip(axes, x.shape[2:], strict=True)):
        overlap = axis.span + (output_padding or [0] * rank)[index] - axis.stride
        whole = size * axis.stride + overlap
        before, after = (axis.before, axis.after) if auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):  # as in ONNX Runtime, it never adds to the end
            before, after = halves(max(overlap, 0), auto_pad)
        outputs = whole - before - after
        if output_shape:
            outputs = output_shape[index - rank]
            before = halves(max(whole - outputs, 0), auto_pad)[0]
        if outputs < 1:
            raise ValueError(f"its padding leaves nothing of an axis of {whole}")
        axes[index] = axis._replace(before=before, outputs=outputs)
    w = constant(w).reshape(group, len(w) // group, *w.shape[1:]).swapaxes(1, 2)
    bias = None if bias is None else constant(bias)
    y = _spread(channels_last(x), w, bias, axes, [], precision)
    sizes = map(operator.mul, y.shape[1:-2:2], y.shape[2:-2:2])
    y = y.reshape(x.shape[0], *sizes, group * w.shape[1])
    for index, axis in enumerate(axes, 1):
        y = along(y, index, slice(start := axis.before % axis.stride, start + axis.outputs))
    return np.moveaxis(y, -1, 1)
