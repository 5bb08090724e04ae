"""PyTorch's primitive operators, in NumPy's functions. PyTorch decomposes the others into these.

Each takes the shape of its result, and then the operator's own arguments. The caller broadcasts
the result to that shape and gives it its type.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._graph import checked, composites, constant, erf, full, logistic

Shape = tuple[int, ...]
OPERATORS: dict[str, Callable[..., Any]] = {}


def _offer(names: str, function: Callable[..., Any], shaped: bool = False) -> None:
    """`function` gets the result's shape only if it is `shaped`."""
    for name in names.split():
        OPERATORS[name] = function if shaped else lambda _, *args, **more: function(*args, **more)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _add(x: Any, y: Any, alpha: Any = 1) -> Any:
    return x | y if x.dtype == constant(y).dtype == bool else x + _scaled(y, alpha)


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return np.floor_divide(x, y)
    return np.trunc(x / y) if rounding_mode else x / y


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = _scaled(x, beta)
    return np.where(scaled > threshold, x, _scaled(composites.softplus(scaled), 1 / beta))


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return _scaled(np.where(x > 0, x, alpha * np.expm1(_scaled(x, input_scale))), scale)


def _log_add_exp(x: Any, y: Any) -> Any:
    return np.maximum(x, y) + np.log1p(np.exp(-np.where(x == y, 0.0, np.abs(x - y))))


for _name in "abs", "sign", "ceil", "floor", "trunc", "fmod", "remainder", "floor_divide":
    _offer(_name, getattr(np, _name))
for _name in "exp", "expm1", "log", "log1p", "sqrt", "reciprocal", "tanh":
    _offer(_name, getattr(np, _name))
for _name in "isinf", "isnan", "maximum", "minimum", "where":
    _offer(_name, getattr(np, _name))
for _name in "and", "or", "xor", "not":
    _offer(f"logical_{_name}", getattr(np, f"logical_{_name}"))
    _offer(f"bitwise_{_name}", getattr(np, "invert" if _name == "not" else f"bitwise_{_name}"))
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "mul": np.multiply,
    "div": _divide,
    "neg": np.negative,
    "sgn": np.sign,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": lambda x, decimals=0: _scaled(np.rint(_scaled(x, 10**decimals)), 10**-decimals),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "clamp": lambda x, low=None, high=None: np.clip(x, low, high),
    "hardtanh": lambda x, low=-1, high=1: np.clip(x, low, high),
    "clamp_min": np.maximum,
    "clamp_max": np.minimum,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addcmul": lambda x, a, b, value=1: x + _scaled(a * b, value),
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a / b, value),
    "sigmoid": logistic,
    "erf": erf,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope=0.01: composites.leaky_relu(x, slope),
    "silu": lambda x: x * logistic(x),
    "gelu": composites.gelu,
    "elu": _elu,
    "softplus": _softplus,
    "logaddexp": _log_add_exp,
    "exp2": lambda x: np.exp(x * math.log(2)),
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "sinh": lambda x: 0.5 * (np.expm1(x) - np.expm1(-x)),
    "cosh": lambda x: 0.5 * (np.exp(x) + np.exp(-x)),
}
for _names, _function in _ELEMENTWISE.items():
    _offer(_names, _function)


def _add_product(start: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _scaled(a @ b, alpha)
    return product + _scaled(start, beta) if beta else product


_offer("mm bmm mv dot", np.matmul)
_offer("addmm baddbmm addmv", _add_product)


def _axes(x: Any, dim: Any) -> Shape:
    """No axis at all means every one. An array of no axes takes 0 and -1."""
    return tuple(range(x.ndim)) if dim is None or dim == () or not x.ndim else dim


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(
        shape: Shape, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None
    ) -> Any:
        return function(x, _axes(x, dim), keepdims=True).reshape(shape)

    return apply


def _extreme(value: Callable[..., Any], place: Callable[..., Any]) -> Callable[..., Any]:
    def apply(shape: Shape, x: Any, dim: int, keepdim: bool = False) -> Any:
        return value(x, dim).reshape(shape), place(x, dim).reshape(shape)

    return apply


def _variance(shape: Shape, x: Any, dim: Any = None, correction: Any = None, **_: Any) -> Any:
    centred = x - np.mean(x, _axes(x, dim), keepdims=True)
    count = x.size // math.prod(shape) - (1 if correction is None else correction)
    return np.sum(centred * centred, _axes(x, dim)).reshape(shape) / max(count, 0)


def _norm(shape: Shape, x: Any, order: float = 2, dim: Any = None, *_: Any, **__: Any) -> Any:
    axes = _axes(x, dim)
    if math.isinf(order):
        return (np.max if order > 0 else np.min)(np.abs(x), axes).reshape(shape)
    powers = x * x if order == 2 else np.abs(x) ** order if order else (x != 0) * 1.0
    return np.sum(powers, axes).reshape(shape) ** (1 / (order or 1))


def _affine(x: Any, weight: Any, bias: Any, shape: Shape) -> Any:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _layer_norm(x: Any, sizes: Shape, weight: Any, bias: Any, epsilon: float) -> Any:
    y, mean, scale = composites.normalize(x, tuple(range(-len(sizes), 0)), epsilon)
    return _affine(y, weight, bias, sizes), mean, scale


def _group_norm(
    x: Any, weight: Any, bias: Any, rows: int, channels: int, _: int, groups: int, epsilon: float
) -> Any:
    y, mean, scale = composites.normalize(x.reshape(rows, groups, -1), -1, epsilon)
    y = _affine(y.reshape(x.shape), weight, bias, (channels, *[1] * (x.ndim - 2)))
    return y, mean[..., 0], scale[..., 0]


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    """Only by its running statistics, which leaves the other two results empty."""
    shape, nothing = (-1, *[1] * (x.ndim - 2)), full((0,), 0)
    y = (x - mean.reshape(shape)) * (1 / np.sqrt(variance + options[-1])).reshape(shape)
    return _affine(y, weight, bias, shape), nothing, nothing


def _cumulative_sum(x: Any, dim: int, dtype: Any = None) -> Any:
    """Each round doubles the span that every element has summed."""
    x, span = np.moveaxis(x + 0, dim, -1), 1
    while span < x.shape[-1]:
        x, span = np.concatenate([x[..., :span], x[..., span:] + x[..., :-span]], -1), 2 * span
    return np.moveaxis(x, -1, dim)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _reduction(np.sum),
    "mean": _reduction(np.mean),
    "amax max.default": _reduction(np.max),
    "amin min.default": _reduction(np.min),
    "any": _reduction(lambda x, *args, **more: np.any(x != 0, *args, **more)),
    "all": _reduction(lambda x, *args, **more: np.all(x != 0, *args, **more)),
    "logsumexp": _reduction(composites.log_sum_exp),
    "max.dim": _extreme(np.max, np.argmax),
    "min.dim": _extreme(np.min, np.argmin),
    "argmax": _reduction(np.argmax),
    "argmin": _reduction(np.argmin),
    "var.correction": _variance,
    "std.correction": lambda *args, **more: np.sqrt(_variance(*args, **more)),
    "linalg_vector_norm": _norm,
}
for _names, _function in _REDUCTIONS.items():
    _offer(_names, _function, shaped=True)
_offer("_softmax", lambda x, dim, _: composites.softmax(x, dim))
_offer("_log_softmax", lambda x, dim, _: composites.log_softmax(x, dim))
_offer("native_layer_norm", _layer_norm)
_offer("native_group_norm", _group_norm)
_offer("native_batch_norm", _batch_norm)
_offer("cumsum", _cumulative_sum)


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


def _split(x: Any, sizes: Any, dim: int = 0) -> list[Any]:
    size = x.shape[dim]
    starts = [*range(0, size, sizes)] if isinstance(sizes, int) else np.cumsum([0, *sizes[:-1]])
    return [_slice(x, dim, a, b) for a, b in zip(starts, [*starts[1:], size], strict=True)]


def _join(shape: Shape, parts: Sequence[Any], dim: int = 0) -> Any:
    return np.concatenate([part for part in parts if part.size] or [full(shape, 0)], dim)


def _put_slice(
    x: Any, new: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """x, with `new` in place of a slice."""
    dim %= x.ndim
    span = range(x.shape[dim])[start:end:step]
    if not span:
        return x
    last = span[-1] + 1
    if step > 1 and len(span) > 1:  # each new element but the last is followed by old ones
        groups = (*x.shape[:dim], len(span) - 1, step, *x.shape[dim + 1 :])
        old = _slice(_slice(x, dim, span[0], span[-1]).reshape(groups), dim + 1, 1)
        head = np.concatenate([np.expand_dims(_slice(new, dim, 0, -1), dim + 1), old], dim + 1)
        head = head.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])
        new = np.concatenate([head, _slice(new, dim, -1)], dim)
    return np.concatenate([_slice(x, dim, 0, span[0]), new, _slice(x, dim, last)], dim)


def _put_index(x: Any, new: Any, dim: int, index: int) -> Any:
    index %= x.shape[dim]
    return _put_slice(x, np.expand_dims(new, dim), dim, index, index + 1)


def _repeat(shape: Shape, x: Any, counts: Shape) -> Any:
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    x = x.reshape([each for size in sizes for each in (1, size)])
    pairs = [each for pair in zip(counts, sizes, strict=True) for each in pair]
    return np.broadcast_to(x, pairs).reshape(shape)


def _roll(x: Any, shifts: Shape, dims: Shape = ()) -> Any:
    if not dims:
        return _roll(x.reshape(-1), shifts, (0,)).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = np.concatenate([_slice(x, dim, cut), _slice(x, dim, 0, cut)], dim)
    return x


def _pad(x: Any, widths: Shape, value: Any = 0) -> Any:
    """The pairs of widths start from the last axis. A negative width cuts."""
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * (x.ndim - len(widths) // 2)]
    x = np.pad(x, np.maximum(pairs[::-1], 0), constant_values=value)
    return x[tuple(slice(-min(a, 0), min(b, 0) or None) for a, b in pairs[::-1])]


def _scatter_one(x: Any, dim: int, index: Any, new: Any) -> Any:
    """One element in each line along `dim`, as in the gradient of `max`."""
    if (*x.shape[: dim % x.ndim], 1, *x.shape[dim % x.ndim + 1 :]) != index.shape:
        raise ValueError("scatter puts more or less than one element in each line")
    places = np.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - dim % x.ndim - 1))
    new = new[tuple(map(slice, index.shape))] if np.ndim(new) else new
    return np.where(checked(index, 0, x.shape[dim] - 1, "an index") == places, new, x)


def _look_up(table: Any, indices: Any, *_: Any) -> Any:
    return np.take(table, checked(indices, 0, len(table) - 1, "an index"), 0)


_offer(
    "view _unsafe_view _reshape_alias squeeze unsqueeze",
    lambda shape, x, *_: x.reshape(shape),
    True,
)
_offer("alias detach clone _to_copy expand", lambda x, *_, **__: x)
_offer("copy fill", lambda _, new, *__: new)
_offer("permute", np.transpose)
_offer("t", np.transpose)
_offer("transpose", lambda x, a, b: np.swapaxes(x, a, b) if x.ndim else x)
_offer("flip", np.flip)
_offer("slice", _slice)
_offer("select", lambda x, dim, index: np.take(x, index, dim))
_offer("unbind", lambda x, dim=0: list(np.moveaxis(x, dim, 0)))
_offer("split split_with_sizes unsafe_split unsafe_split_with_sizes", _split)
_offer("cat", _join, shaped=True)
_offer("stack", np.stack)
_offer("slice_scatter", _put_slice)
_offer("select_scatter", _put_index)
_offer("repeat", _repeat, shaped=True)
_offer("roll", _roll)
_offer("constant_pad_nd", _pad)
_offer("scatter.src scatter.value", _scatter_one)
_offer("embedding", _look_up)

_offer("zero zeros zeros_like new_zeros _efficientzerotensor", lambda *_, **__: 0)
_offer("empty empty_like new_empty empty_strided new_empty_strided", lambda *_, **__: 0)
_offer("ones ones_like new_ones", lambda *_, **__: 1)
_offer("full full_like", lambda _, value, **__: value)
_offer("new_full", lambda _, __, value, **___: value)
_offer("scalar_tensor", lambda value, **_: value)
_offer("constant", np.array)


def _digits(size: int, shape: Shape, strides: Shape, offset: int) -> tuple[list[int], Shape, Any]:
    """A strided view as slices of `size` elements, once those have been given some shape.

    Gives the view's axes from the outermost in, that shape, and a slice for each of its axes.
    """
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] != 1, -strides[axis]))
    spans = [(strides[axis], shape[axis]) for axis in order if shape[axis] != 1]
    sizes, slices = [], []
    for stride, count in [*spans, (1, 1)]:
        if not stride or size % stride or offset // stride + count > size // stride or offset < 0:
            raise ValueError(f"a view of shape {shape} and strides {strides} is not a block")
        sizes.append(size // stride)
        slices.append(slice(offset // stride, offset // stride + count))
        size, offset = stride, offset % stride
    return order, tuple(sizes), tuple(slices)


def _memory_order(strides: Shape) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _read(shape: Shape, base: Any, layout: Shape, strides: Shape, offset: int) -> Any:
    """A view of the memory that `base` fills, with the strides `layout`."""
    shape = tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))
    order, sizes, slices = _digits(base.size, shape, strides, offset)
    block = base.transpose(_memory_order(layout)).reshape(sizes)[slices]
    return block.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _write(base: Any, layout: Shape, new: Any, strides: Shape, offset: int) -> Any:
    """`base`, after a write to a view of its memory."""
    order, sizes, slices = _digits(base.size, new.shape, strides, offset)
    memory = base.transpose(_memory_order(layout))
    old = memory.reshape(sizes)
    block = new.transpose(order).reshape(old[slices].shape)
    for axis in reversed(range(len(sizes))):
        block = _put_slice(old[slices[:axis]], block, axis, slices[axis].start, slices[axis].stop)
    return block.reshape(memory.shape).transpose(np.argsort(_memory_order(layout)))


_offer("read", _read, shaped=True)
_offer("write", _write)
