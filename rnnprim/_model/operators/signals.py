"""Spectra of signals, their windows, and mel filters."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ..._graph import Integer, constant, known, positions
from ..._graph.indexing import windows
from ..graph import DTYPES, type_name
from ..limits import SMALL
from ..scope import Value
from .fourier import transform, turned
from .table import Flag, Given, axis_of, define, integer, total

NumberType = Literal[1, 2, 3, 4, 5, 6, 7, 10, 12, 13]


def _check_parts(x: Value) -> None:
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"its signal has shape {x.shape}; expected a last axis of 1 or 2")


def _positive(what: str, count: Integer) -> Any:
    if count < 1:
        raise ValueError(f"{what} is {count}; expected 1 or more")
    return count


def _with_points(x: Value, points: Integer) -> Value:
    """Cut, or padded with zeros."""
    if x.shape[-2] >= points:
        return x[..., :points, :]
    return np.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, points - x.shape[-2]), (0, 0)])


@define(since=17)
def DFT(
    x: Value,
    length: Value | None = None,
    /,
    axis: Given = None,
    *,
    inverse: Flag = 0,
    onesided: Flag = 0,
    opset: int,
) -> Value:
    _check_parts(x)
    along = axis_of((1 if opset < 20 else -2) if axis is None else integer(axis), x.ndim)
    if along == x.ndim - 1:
        raise ValueError(f"axis {along} holds the real and imaginary parts, and not a signal")
    x, gives_real = constant(np.moveaxis(x, along, -2)), inverse and onesided
    usual = 2 * (x.shape[-2] - 1) if gives_real else x.shape[-2]
    points = _positive("its length", usual if length is None else integer(length))
    if gives_real:  # the bins that are left out mirror the others
        x = _with_points(x, points // 2 + 1)
        conjugates = x[..., 1 : (points + 1) // 2, :] * np.array([1, -1], np.float32)[: x.shape[-1]]
        x = np.concatenate([x, np.flip(conjugates, -2)], -2)
    bins = points // 2 + 1 if onesided and not inverse else points
    # With a given length the axis is fixed, even if the signal's was open and just as long.
    x = _with_points(x, points).reshape(*x.shape[:-2], points, x.shape[-1])
    y = transform(x, bins, is_inverse=bool(inverse))
    return np.moveaxis(y[..., :1] if gives_real else y, -2, along)


@define(since=17)
def STFT(
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    /,
    *,
    onesided: Flag = 1,
) -> Value:
    x = constant(x)[..., None] if x.ndim == 2 else constant(x)
    _check_parts(x)
    _, samples, _ = x.shape
    usual = samples if window is None else window.shape[0]
    points = _positive("frame_length", usual if length is None else integer(length))
    if window is not None and window.shape != (points,):
        raise ValueError(f"its window has shape {window.shape}; expected ({points},)")
    if points > samples:
        raise ValueError(f"a frame of {points} does not fit a signal of {samples}")
    hop = _positive("frame_step", integer(step))
    frames: Any = windows(x, 1, (samples - points) // hop + 1, points, (hop, 1))
    return transform(frames.swapaxes(2, 3), points // 2 + 1 if onesided else points, window)


def _typed(x: Value, code: int) -> Value:
    return x.astype(DTYPES[f"tensor({type_name(code)})"])


def _cosine_sum(size: Value, periodic: int, factors: Sequence[float]) -> Value:
    if (count := integer(size)) < 0:
        raise ValueError(f"its size is {count}; expected 0 or more")
    places: Any = positions(count)
    if not (period := count if periodic else count - 1):
        return places * math.nan  # as its formula has it
    return total(factor * turned(k * places, period)[0] for k, factor in enumerate(factors))


@define(since=17)
def HannWindow(size: Value, /, *, output_datatype: NumberType = 1, periodic: Flag = 1) -> Value:
    return _typed(_cosine_sum(size, periodic, [0.5, -0.5]), output_datatype)


@define(since=17)
def HammingWindow(
    size: Value,
    /,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: NumberType = 1,
    periodic: Flag = 1,
    opset: int,
) -> Value:
    factors = [alpha, -beta] if opset >= 29 else [25 / 46, -21 / 46]
    return _typed(_cosine_sum(size, periodic, factors), output_datatype)


@define(since=17)
def BlackmanWindow(size: Value, /, *, output_datatype: NumberType = 1, periodic: Flag = 1) -> Value:
    return _typed(_cosine_sum(size, periodic, [0.42, -0.5, 0.08]), output_datatype)


@define(since=17)
def MelWeightMatrix(
    bands: Value,
    length: Value,
    rate: Value,
    lowest: Value,
    highest: Value,
    /,
    *,
    output_datatype: NumberType = 1,
) -> Value:
    """Triangles whose corners are whole bins, evenly spaced in mels."""
    count, points, rate, *hertz = (known(x).item() for x in (bands, length, rate, lowest, highest))
    if not 0 <= count <= SMALL:
        raise ValueError(f"num_mel_bins is {count}; expected 0 to {SMALL}")
    bins = _positive("dft_length", points) // 2 + 1
    for edge in hertz:
        if not 0 <= (points + 1) * edge / _positive("sample_rate", rate) < bins:
            raise ValueError(f"an edge of {edge} Hz is not in a spectrum sampled at {rate} Hz")
    if hertz[0] > hertz[1]:
        raise ValueError(f"its lower edge, {hertz[0]} Hz, lies above its upper, {hertz[1]} Hz")
    low, high = (2595 * math.log10(1 + edge / 700) for edge in hertz)
    mels = low + np.arange(count + 2) * ((high - low) / (count + 2))
    corners: Any = constant(np.floor((points + 1) * (700 * (10 ** (mels / 2595) - 1)) / rate))
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    place = positions(bins)[:, None].astype(np.float32)
    rising = (place - left) / np.maximum(centre - left, 1)
    falling = (right - place) / np.maximum(right - centre, 1)
    weights = np.where(place == centre, 1, np.maximum(np.minimum(rising, falling), 0))
    return _typed(weights, output_datatype)
