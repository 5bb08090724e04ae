"""The operators that are whole layers: normalization, convolution, attention and an LSTM."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .... import _graph as graph
from ...._graph import composites
from .. import variables as v
from ..variables import F32, Variable
from .context import keep
from .elementwise import rsqrt, sigmoid, tanh
from .moves import pad, select, stack, swap
from .products import filtered, matmul
from .reductions import norm, safe_softmax

Shape = Sequence[Any]
_FEW_CHANNELS = 16  # fewer do not fill a vector


def _normalize(x: Variable, axes: tuple[int, ...], epsilon: float) -> list[Variable]:
    """(x - mean) * scale, the mean, and the scale."""

    def rule(g: Any) -> Any:
        means = [np.mean(each, axes, keepdims=True) for each in (g, g * y.value)]
        return (g - means[0] - y.value * means[1]) * scale.value

    statistics = composites.normalize(x.value, axes, epsilon)[1:]
    mean, scale = (keep(v.derive(each, (x, None))) for each in statistics)
    y: Variable = v.derive((x.value - mean.value) * scale.value, (x, rule))
    return [y, mean, scale]


def _affine(x: Variable, weight: Any, bias: Any, shape: Shape) -> Variable:
    x = x if weight is None else v.multiply(x, v.reshape(weight, shape))
    return x if bias is None else v.add(x, v.reshape(bias, shape))


def _layer_norm(x: Variable, sizes: Shape, weight: Any, bias: Any, epsilon: float) -> Any:
    y, mean, scale = _normalize(x, tuple(range(-len(sizes), 0)), epsilon)
    return _affine(y, weight, bias, x.shape[-len(sizes) :]), mean, scale


def _group_norm(x: Variable, weight: Any, bias: Any, *sizes: Any) -> Any:
    groups, epsilon = sizes[3:]
    y, *statistics = _normalize(v.reshape(x, [x.shape[0], groups, -1]), (2,), epsilon)
    y = _affine(v.reshape(y, x.shape), weight, bias, (-1, *[1] * (x.ndim - 2)))
    return y, *[v.reshape(each, each.shape[:2]) for each in statistics]


def _batch_norm(x: Variable, weight: Any, bias: Any, mean: Any, variance: Any, *more: Any) -> Any:
    """Instance normalization comes here too, with each row's channels as channels of their own."""
    (trains, _, epsilon), shape = more, (-1, *[1] * (x.ndim - 2))
    if trains:
        y = _normalize(x, (0, *range(2, x.ndim)), epsilon)[0]
    else:
        scale = v.reshape(rsqrt(v.add(variance, epsilon)), shape)
        y = v.multiply(v.subtract(x, v.reshape(mean, shape)), scale)
    return _affine(y, weight, bias, shape), None, None


def _weight_norm(direction: Variable, length: Variable, dim: int = 0) -> Any:
    others = tuple(axis for axis in range(direction.ndim) if axis != dim % direction.ndim)
    return v.multiply(direction, v.divide(length, norm(direction, 2, others))), None


def _for_each_axis(values: Shape, count: int) -> list[Any]:
    return [*values] * count if len(values) == 1 else [*values]


def _by_planes(x: Variable, weight: Variable, groups: int, axes: list[Any]) -> Variable:
    """With few channels, the places go in the lanes. `axes` has the taps, stride and dilation."""
    for axis, each in enumerate(axes):
        x = v.moveaxis(v.windows(x, 2 + 2 * axis, *each), -1, 2 + axis)
    rows, sizes, depth = x.shape[0], x.shape[-len(axes) :], math.prod(weight.shape[1:])
    planes, filters = (
        v.reshape(x, [rows, groups, depth, -1]),
        v.reshape(weight, [groups, -1, depth]),
    )
    y = filtered(v.broadcast_to(filters, [rows, *filters.shape]), planes)
    return v.reshape(y, [rows, weight.shape[0], *sizes])


def _by_channels(x: Variable, weight: Variable, groups: int, axes: list[Any]) -> Variable:
    x, (outputs, inputs) = v.moveaxis(x, 1, -1), weight.shape[:2]
    for axis, each in enumerate(axes, 1):
        x = v.moveaxis(v.windows(x, axis, *each), -1, -2)
    sizes, taps = x.shape[: len(axes) + 1], math.prod(weight.shape[2:])
    if inputs == 1 and outputs == groups:  # a product for each channel would be too small to pay
        filters = swap(v.reshape(weight, [groups, taps]))
        y = v.total(v.multiply(v.reshape(x, [-1, taps, groups]), filters), [1])
    else:
        lines = v.moveaxis(v.reshape(x, [-1, taps, groups, inputs]), 2, 0)
        filters = swap(v.reshape(v.moveaxis(weight, 1, -1), [groups, -1, taps * inputs]), 1, 2)
        y = swap(matmul(v.reshape(lines, [groups, -1, taps * inputs]), filters), 0, 1)
    return v.moveaxis(v.reshape(y, [*sizes, outputs]), -1, 1)


def _mirrored(weight: Variable, groups: int) -> Variable:
    """Filters that are turned round, and whose inputs and outputs have changed places."""
    inputs, outputs, *taps = weight.shape
    grouped = swap(v.reshape(weight, [groups, inputs // groups, outputs, *taps]), 1, 2)
    return v.flip(v.reshape(grouped, [groups * outputs, -1, *taps]), range(2, weight.ndim))


def _convolution(x: Variable, weight: Variable, bias: Any, *options: Any) -> Variable:
    """A product of the windows by the filters."""
    stride, padding, dilation, is_transposed, extra, groups = options
    groups, count = int(groups), x.ndim - 2
    stride, padding, dilation = (_for_each_axis(e, count) for e in (stride, padding, dilation))
    widths = [(width, width) for width in padding]
    if is_transposed:  # the plain one by mirrored filters, over x with zeros between its elements
        for axis, step in enumerate(stride, 2):
            x = v.spaced(x, axis, step)
        axes = zip(weight.shape[2:], dilation, padding, strict=True)
        margins = [gap * (taps - 1) - width for taps, gap, width in axes]
        widths = [(m, m + e) for m, e in zip(margins, _for_each_axis(extra, count), strict=True)]
        weight, stride = _mirrored(weight, groups), [1] * count
    x = pad(x, [*itertools.chain(*widths[::-1])])
    way = _by_planes if weight.shape[1] * groups < _FEW_CHANNELS else _by_channels
    y = way(x, weight, groups, [*zip(weight.shape[2:], stride, dilation, strict=True)])
    return y if bias is None else v.add(y, v.reshape(bias, [-1, *[1] * count]))


def _average_pool(
    x: Variable,
    taps: Shape,
    stride: Shape = (),
    padding: Shape = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Variable:
    """Over the last two axes."""
    if ceil_mode:
        raise ValueError("a pool has ceil_mode")
    taps, stride, (top, left) = (_for_each_axis(e, 2) for e in (taps, stride or taps, padding))

    def sums(x: Variable) -> Variable:
        x = pad(x, (left, left, top, top))
        for axis, count, step in zip((-2, -1), taps, stride, strict=True):
            windows = v.windows(x, axis, count, step)
            x = v.reshape(v.total(windows, [x.ndim]), windows.shape[:-1])
        return x

    counts = F32.type(math.prod(taps)) if counts_padding else sums(v.full(x.shape[-2:], 1))
    return v.divide(sums(x), divisor or counts)


def _distances(a: Variable, b: Variable, order: float, *_: Any) -> Variable:
    """Between each row of a and each row of b."""
    differences = v.subtract(v.expand_dims(a, -2), v.expand_dims(b, -3))
    lengths = keep(norm(differences, order, (differences.ndim - 1,)))
    return v.reshape(lengths, differences.shape[:-1])


def _attention(
    query: Variable,
    key: Variable,
    value: Variable,
    dropout: float = 0,
    is_causal: bool = False,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Any:
    """The axes are (rows, heads, places, channels). The kernel that this is for has no dropout."""
    rows, heads, places, channels = query.shape
    shared = key.shape[1]  # each head of the keys serves a run of the query's
    grouped = v.reshape(query, [rows, shared, heads // shared * places, channels])
    scores = v.reshape(matmul(grouped, swap(key, 2, 3)), [rows, heads, places, -1])
    scores = v.multiply(scores, 1 / math.sqrt(channels) if scale is None else scale)
    if is_causal:
        is_seen = graph.positions(key.shape[2]) <= graph.positions(places)[:, None]
        scores = v.where(is_seen, scores, F32.type(-np.inf))
    scores = scores if attn_mask is None else v.add(scores, attn_mask)
    weights = v.reshape(safe_softmax(scores, -1), [*grouped.shape[:3], -1])
    return v.reshape(matmul(weights, value), [rows, heads, places, -1]), None


def _lstm(x: Variable, from_x: Variable, from_h: Variable, *more: Any) -> Any:
    """One layer in one direction, written out. PyTorch's LSTM calls this where it has oneDNN."""
    *biases, h, c, reverse = more[:5]
    gates, has_biases = matmul(v.reshape(x, [-1, x.shape[2]]), swap(from_x)), more[9]
    gates = v.add(gates, v.add(*biases)) if has_biases else gates
    gates, units, ys = v.reshape(gates, [*x.shape[:2], -1]), from_h.shape[1], {}
    shape = h.shape
    h, c = (v.reshape(each, [-1, units]) for each in (h, c))
    for t in range(x.shape[0])[:: -1 if reverse else 1]:
        z = v.add(select(gates, 0, t), matmul(h, swap(from_h)))
        i, f, g, o = (v.part(z, 1, gate * units, units) for gate in range(4))
        c = v.add(v.multiply(sigmoid(f), c), v.multiply(sigmoid(i), tanh(g)))
        ys[t] = h = v.multiply(sigmoid(o), tanh(c))
    return stack([ys[t] for t in sorted(ys)]), v.reshape(h, shape), v.reshape(c, shape), None


TABLE: dict[str, Callable[..., Any]] = {
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_weight_norm_interface": _weight_norm,
    "convolution": _convolution,
    "avg_pool2d": _average_pool,
    "_cdist_forward": _distances,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "mkldnn_rnn_layer": _lstm,
}
