"""Convolutions that can do with fewer multiplications.

Which way one goes depends on its weights and on the sizes of one row, and never on the batch. As in
convolutions.py, x has its channels last, and w is (groups, filters, channels, *taps).
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._graph import each_row, is_careful, is_fixed, known, loop, matmul, roughly, sealed, trusted
from ..._graph.composites import along
from ..._graph.indexing import windows
from ..scope import Value
from .table import plus
from .windows import Axis

# With fewer, the additions cost what the multiplications save.
_FEWEST_TAPS = _FEWEST_FILTERS = 32
_FEWEST_CHANNELS = {1: 64, 2: 16}  # by the number of axes
_FEWEST_TILES = 12  # repay reading weights that are larger
# A band's transforms should stay in L2, yet have enough tiles to repay fetching the weights.
_BAND_FLOATS, _BAND_TILES, _FEWEST_BANDS = 1 << 16, 48, 4
_NEAR_FLOATS = 1 << 17  # windows up to this size leave their sums in L2
_ROUNDING = 2.0**-23  # of a filter's largest tap


class Mirror(NamedTuple):
    skipped: int  # taps before those that are mirrored
    even: Value  # (half of the taps, filters)
    odd: Value


def mirror_of(w: Value) -> Mirror | None:
    """The halves of a bank of filters over one signal, if it has even ones and then odd ones.

    Filters of linear phase are such, and so is a Fourier transform, after the zero with which a
    periodic window starts.
    """
    if not w.is_constant or w.ndim != 4 or w.size != w.shape[1] * w.shape[3]:
        return None
    if w.shape[1] < _FEWEST_FILTERS or w.shape[3] < _FEWEST_TAPS:
        return None
    if "mirror" not in w.kept:
        w.kept["mirror"] = _find_mirror(known(w)[0, :, 0])
    if w.kept["mirror"] is None:
        return None
    skipped, evens = w.kept["mirror"]
    half, middles = divmod(w.shape[3] - skipped, 2)
    shares = np.array([1] * half + [0.5] * middles, np.float32)  # the middle meets itself
    taps = w[0, :, 0, skipped:]
    head, tail = taps[:, : len(shares)], taps[:, ::-1][:, : len(shares)]
    halves: Value = np.where(tail == 0, 0, head * shares).T  # a tap of zero passes nothing
    return Mirror(skipped, sealed(halves[:, :evens]), sealed(halves[:, evens:]))


def _find_mirror(bank: Value) -> tuple[int, int] | None:
    """How many taps to skip, and how many filters are even."""
    if not np.isfinite(bank).all():
        return None
    slack = _ROUNDING * np.abs(bank).max(1, keepdims=True)
    for skipped in (0,) if bank[:, 0].any() else (0, 1):
        taps = bank[:, skipped:]
        is_even, is_odd = ((np.abs(taps - s * taps[:, ::-1]) <= slack).all(1) for s in (1, -1))
        evens = int(np.flatnonzero(~is_odd).max(initial=-1)) + 1
        if is_even[:evens].all():
            return skipped, evens
    return None


def by_halves(frames: Value, mirror: Mirror, precision: str) -> Value:
    """Mirrored taps share a multiplication: w a + w b = w (a + b), and w a - w b = w (a - b)."""
    half = len(mirror.even)

    def products(x: Value) -> list[Value]:
        head, tail = x[..., mirror.skipped :][..., :half], x[..., ::-1][..., :half]
        if mirror.skipped:  # a NaN still passes that tap of zero
            head = np.broadcast_to(x[..., :1], head.shape) * 0 + head
        pairs = (head + tail, mirror.even), (head - tail, mirror.odd)
        return [matmul(a, b, precision) for a, b in pairs if b.size]

    if roughly(frames.size) <= _NEAR_FLOATS:
        return np.concatenate(products(frames), -1)
    # A loop goes in chunks that stay in cache.
    axis = 1 if roughly(frames.shape[1]) > roughly(frames.shape[0]) else 0
    rows = frames.swapaxes(0, axis)
    parts = loop(lambda _, items: ([], products(*items), []), [], [rows], rows.shape[0])[1]
    return np.concatenate([np.swapaxes(part, 0, axis) for part in parts], -1)


def has_tiles(x: Value, w: Value, axes: Sequence[Axis]) -> bool:
    """Whether `by_tiles` applies, and gains.

    A tile's rounding depends on its place, which no stream may see. So each axis must pad its end:
    then it cannot be cut into calls. The roundings would also let an input through a tap of zero.
    """
    fewest = _FEWEST_CHANNELS.get(len(axes))
    if not (fewest and w.is_constant and x.size) or len(w) > 1 or min(w.shape[1:3]) < fewest:
        return False
    if not all(axis[:2] == (3, 1) and axis.margins[1] for axis in axes):
        return False
    if math.prod(a.outputs // (2 * a.dilation) * a.dilation for a in axes) < _FEWEST_TILES:
        return False
    if "is_masked" not in w.kept:
        zeros = (known(w) == 0).reshape(*w.shape[:3], -1)
        w.kept["is_masked"] = zeros.any() and (zeros.any(-1) & ~zeros.all(-1)).any()
    return not w.kept["is_masked"]


def by_tiles(x: Value, w: Value, bias: Value, axes: Sequence[Axis]) -> Value:
    """Winograd's F(2, 3) along each axis: four multiplications give two outputs, in place of six.

    With m = (d0 - d2, d1 + d2, d2 - d1, d1 - d3) (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2),
    they are m0 + m1 + m2 and m1 - m2 - m3, so each reads only its own window. Larger tiles do not.

    An infinite input meets itself with both signs, and gives NaN. So a careful plan has to mend the
    outputs that are not finite.
    """
    rank, w = len(axes), np.moveaxis(w[0], (1, 0), (-2, -1))
    for _ in axes:  # each round puts its four in front
        g0, g1, g2 = (along(w, rank - 1, k) for k in range(3))
        w = np.stack([g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2])
    # A count is of runs of as many tiles as the dilation. The first axis goes in bands of runs.
    counts = [(axis.outputs - 1) // (2 * axis.dilation) + 1 for axis in axes]
    across = x.shape[0] * math.prod(counts[1:]) * math.prod(axis.dilation for axis in axes)
    wanted = max(_BAND_FLOATS // (4**rank * sum(w.shape[-2:])), _BAND_TILES)
    bands = 1
    if roughly(across * counts[0]) > _FEWEST_BANDS * wanted:
        most = (counts[0] - 1) // ((wanted - 1) // across + 1) + 1
        band = (counts[0] - 1) // most + 1
        bands, counts[0] = (counts[0] - 1) // band + 1, band
    spans = [2 * (count + 1) * axis.dilation for count, axis in zip(counts, axes, strict=True)]
    hop = 2 * counts[0] * axes[0].dilation
    ends = [spans[0] + (bands - 1) * hop, *spans[1:]]
    for index, (axis, end) in enumerate(zip(axes, ends, strict=True), 1):
        widths, short = [(0, 0)] * x.ndim, end - axis.margins[0] - x.shape[index]
        widths[index] = axis.margins[0], short
        x = np.pad(x, widths)

    def convolve(x: Value) -> tuple[Value, Value]:
        parted = [(2 * n + 2, axis.dilation) for n, axis in zip(counts, axes, strict=True)]
        x = x.reshape(x.shape[0], *itertools.chain(*parted), x.shape[-1])
        for back, count in enumerate(reversed(counts)):
            axis = x.ndim - 3 - 2 * back
            d0, d1, d2, d3 = (along(x, axis, slice(k, k + 2 * count - 1, 2)) for k in range(4))
            x = np.stack([d0 - d2, d1 + d2, d2 - d1, d1 - d3])
        y = matmul(x.reshape(*x.shape[:rank], -1, x.shape[-1]), w).reshape(*x.shape[:-1], -1)
        for axis in range(-1 - 2 * rank, -1, 2):  # each pair of outputs follows its run
            middle = plus(y[1], bias if axis == -3 else None)
            y = np.stack([y[0] + middle + y[2], middle - y[2] - y[3]], axis)
        sizes = (2 * count * axis.dilation for count, axis in zip(counts, axes, strict=True))
        y = y.reshape(y.shape[0], *sizes, -1)
        return y, np.sum(y.reshape(-1))

    if is_fixed([bands]) and bands == 1:
        y, total = convolve(x)
    else:
        x = windows(x, 1, bands, spans[0], (hop, 1))
        x = np.moveaxis(x, (1, -1), (0, 2))
        y, totals = each_row(lambda items: convolve(*items), [x])
        y, total = y.swapaxes(0, 1).reshape(x.shape[1], bands * hop, *y.shape[3:]), np.sum(totals)
    y = y if is_careful() else trusted(y, total)
    return y[(slice(None), *(slice(axis.outputs) for axis in axes))]
