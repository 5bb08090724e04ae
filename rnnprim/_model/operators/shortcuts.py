"""Convolutions that can do with fewer multiplications.

Which way one goes depends on its weights and on the sizes of one row, and never on the batch. As in
convolutions.py, x has its channels last, and w is (groups, filters, channels, *taps).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._graph import Tensor, constant, known, loop, matmul, roughly, sealed
from ..._runtime.checks import Array
from ..scope import Value
from .windows import Axis

# With fewer, the additions cost what the multiplications save.
_FEWEST_TAPS = _FEWEST_FILTERS = 32
_FEWEST_CHANNELS = {1: 64, 2: 16}  # by the number of axes
_FEWEST_TILES = 12  # repay reading weights that are larger
_NEAR_FLOATS = 1 << 17  # windows up to this size leave their sums in L2
_ROUNDING = 2.0**-23  # of a filter's largest tap


class Mirror(NamedTuple):
    skipped: int  # taps before those that are mirrored
    even: Value  # (half of the taps, filters)
    odd: Value


def mirror_of(w: Tensor) -> Mirror | None:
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
    halves = constant(np.where(tail == 0, 0, head * shares)).T  # a tap of zero passes nothing
    return Mirror(skipped, sealed(halves[:, :evens]), sealed(halves[:, evens:]))


def _find_mirror(bank: Array) -> tuple[int, int] | None:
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


def has_tiles(x: Tensor, w: Tensor, axes: Sequence[Axis]) -> bool:
    """Whether Winograd's tiles apply, and gain.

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
