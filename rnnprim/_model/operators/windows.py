"""The windows of convolutions and pools. The channels come last, so that one can feed the next."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..._graph import (
    Tensor,
    constant,
    is_fixed,
    largest,
    smallest,
)
from ..._graph.composites import along
from ..._graph.indexing import windows
from ..scope import Value
from .table import Ints

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
FUSED_TAPS = 32  # up to this many shifted slices make one pass; more become a product or reduction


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


def channels_last(x: Value) -> Tensor:
    return constant(x).transpose(0, *range(2, x.ndim), 1)


def unplaced(x: Value, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints) -> list[Axis]:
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


def halves(padding: int, auto_pad: AutoPad) -> tuple[int, int]:
    before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
    return before, padding - before


def same_padding(axis: Axis, size: Any, auto_pad: AutoPad, slack: int) -> Axis:
    """The axis with an output for each stride.

    Windows that are shorter than their stride may leave elements over. ONNX Runtime then skips
    half of those at the start, beyond a `slack` that depends on the operator.
    """
    outputs = (size - 1) // axis.stride + 1
    missing = (outputs - 1) * axis.stride + axis.span - size
    before, after = halves(largest(missing, 0), auto_pad)
    if auto_pad == "SAME_LOWER":
        slack += 1
    if axis.stride - axis.span > slack + 1:
        before -= largest(-missing - slack, 0) // 2
    margins = halves(axis.span - 1, auto_pad)
    return axis._replace(before=before, after=after, outputs=outputs, margins=margins)


def placed(axis: Axis, size: Any, auto_pad: AutoPad, ceil_mode: int = 0) -> Axis:
    """The axis with its padding and its number of outputs, which may be none."""
    if auto_pad.startswith("SAME"):
        return same_padding(axis, size, auto_pad, slack=1)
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


def live_taps(axis: Axis, size: Any) -> slice:
    """Without those at either end that meet only padding, at every output."""
    taps, stride, dilation, before, _, outputs, _ = axis
    first = int(min(max(0, -(((outputs - 1) * stride - before) // dilation)), taps - 1))
    return slice(first, 1 + int(max(first, min(taps - 1, (size - 1 + before) // dilation))))


def padded(x: Value, axes: Sequence[Axis], filler: float) -> tuple[Tensor, list[slice]]:
    """The part of an x (N, *sizes, C) that the windows cover, and which of their taps are kept.

    An end whose padding depends on the axis's length gets its margin, so that one plan serves all
    lengths.
    """
    kept, widths, spans = [], [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    for index, axis in enumerate(axes, 1):
        _, stride, dilation, before, _, outputs, margins = axis
        kept.append(live := live_taps(axis, size := x.shape[index]))
        low = live.start * dilation - before
        high = (live.stop - 1) * dilation - before + (outputs - 1) * stride + 1
        if is_fixed([low, high - size]):
            x = along(x, index, slice(max(low, 0), max(high, 0)))
            ahead = min(max(-low, 0), high - low)
            widths[index] = ahead, high - low - ahead - x.shape[index]
        else:
            ahead = max(0, margins[0], -low)
            widths[index] = ahead, max(margins[1], high - size)
            spans[index] = slice(ahead + low, ahead + high)
    return constant(np.pad(x, widths, constant_values=filler))[tuple(spans)], kept


def windows_of(x: Tensor, kept: Sequence[slice], axes: Sequence[Axis]) -> Tensor:
    """(N, *outputs, C, *taps) of what `padded` gave."""
    for index, (axis, live) in enumerate(zip(axes, kept, strict=True), 1):
        x = windows(x, index, axis.outputs, live.stop - live.start, (axis.stride, axis.dilation))
    return x


def each_tap(x: Tensor, rank: int) -> list[Value]:
    return [x[(..., *tap)] for tap in itertools.product(*map(range, x.shape[-rank:]))]
