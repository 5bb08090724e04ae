"""Convolutions and pools of pictures as primitives. A picture is (N, lines, columns, channels)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from .layout import LINE, spread
from .sizes import Integer, round_up
from .tensor import F32, VIEWS, Tensor, constant, node

Way = Literal["rows", "windows", "tiles", "depthwise"]  # convolution.pyx has their meanings
_NEAR_HOPS = 12  # from a convolution to its pool


class Taps(NamedTuple):
    """Tap k of output i reads position i * stride + k * dilation - before, or else zero."""

    number: int = 1
    stride: int = 1
    dilation: int = 1
    before: Integer = 0


class Filtering(NamedTuple):
    way: Way
    axes: tuple[Taps, ...]
    precision: str = "f32"


def convolution(x: Any, w: Any, bias: Any, how: Filtering, outputs: Sequence[Integer]) -> Tensor:
    """w is a constant (taps * channels, filters), and the bias a constant (filters,)."""
    x, w, bias = map(constant, (x, w, bias))
    if w.shape != (math.prod(axis.number for axis in how.axes) * x.shape[3], bias.size):
        raise ValueError(f"weights of shape {w.shape} do not fit an array of shape {x.shape}")
    return node("convolution", how, [x, w, bias], (x.shape[0], *outputs, bias.size), F32)


def depthwise(x: Any, rows: Any, axes: Sequence[Taps], outputs: Sequence[Integer]) -> Tensor:
    """Each channel has its own filter. The rows of channels are the bias, and then each tap."""
    x, channels = constant(x), x.shape[3]
    if rows.shape != (1 + math.prod(axis.number for axis in axes), channels):
        raise ValueError(f"weights of shape {rows.shape} do not fit an array of shape {x.shape}")
    rows = np.pad(constant(rows), [(0, 0), (0, spread(round_up(channels, LINE)) - channels)])
    how = Filtering("depthwise", tuple(axes))
    return node("depthwise", how, [x, rows], (x.shape[0], *outputs, channels), F32)


def follows_convolution(x: Tensor) -> bool:
    """Whether it comes from one by a few elementwise operations, so that a pool could share it."""
    for _ in range(_NEAR_HOPS):
        if x.kind not in VIEWS and x.kind != "map":
            break
        x = next((arg for arg in x.args if not arg.is_constant), x.args[0])
    return x.kind in ("convolution", "depthwise")


def pool(x: Tensor, operation: Literal["add", "maximum"], window: Sequence[int]) -> Tensor:
    """Folds windows that lie side by side. A maximum is never below the lowest finite float."""
    pictures, lines, columns, channels = x.shape
    start = constant(np.float32(-0.0) if operation == "add" else np.finfo(F32).min)
    shape = pictures, lines // window[0], columns // window[1], channels
    return node("pool", (operation, start, tuple(window)), [x], shape, F32)
