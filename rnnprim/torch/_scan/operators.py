"""PyTorch's primitive operators, in NumPy's functions. PyTorch decomposes the others into these.

Each entry of `OPERATORS` takes the shape of its result, and then the operator's own arguments. The
caller broadcasts the result to that shape and gives it its type. No derivative is written here:
autograd's backward step is made of the same operators.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._graph import composites, constant, erf, full, logistic
from .moves import MOVES, SHAPED_MOVES, Shape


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


def _sine(x: Any, shift: float = 0) -> Any:
    """sin(x + shift π), from Taylor's series at the nearest multiple of π.

    π is taken off in parts of few bits, whose multiples are exact while |x| is under 100,000.
    """
    turns = np.rint(x / math.pi + shift)
    for part in _PARTS_OF_PI:
        x = x - (turns - shift) * part
    x = np.clip(x, -2, 2)
    series: Any = 1
    for power in range(13, 1, -2):
        series = 1 - x * x * (1 / (power * (power - 1))) * series
    return x * series * (1 - 2 * (turns - 2 * np.floor(turns / 2)))


_PARTS_OF_PI = 201 / 2**6, 127 / 2**17, -21 / 2**24, math.pi - 201 / 2**6 - 127 / 2**17 + 21 / 2**24
_AS_IN_NUMPY = (
    "abs sign ceil floor trunc fmod remainder floor_divide exp expm1 log log1p sqrt reciprocal "
    "tanh isinf isnan maximum minimum where logical_and logical_or logical_xor logical_not "
    "bitwise_and bitwise_or bitwise_xor bitwise_not"
)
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
    "sin": _sine,
    "cos": lambda x: _sine(x, 0.5),
    "atanh": lambda x: 0.5 * (np.log1p(x) - np.log1p(-x)),
    "sinh": lambda x: 0.5 * (np.expm1(x) - np.expm1(-x)),
    "cosh": lambda x: 0.5 * (np.exp(x) + np.exp(-x)),
}


def _add_product(start: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    product = _scaled(a @ b, alpha)
    return product + _scaled(start, beta) if beta else product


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


def _top(x: Any, count: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    if count != 1:
        raise ValueError("topk takes several elements")
    ways = (np.max, np.argmax) if largest else (np.min, np.argmin)
    return [way(x, dim, keepdims=True) for way in ways]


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
    """Instance normalization comes here too, with each row's channels as channels of their own."""
    (trains, _, epsilon), shape = options, (-1, *[1] * (x.ndim - 2))
    if trains:
        y, mean, scale = composites.normalize(x, (0, *range(2, x.ndim)), epsilon)
        return _affine(y, weight, bias, shape), mean.reshape(-1), scale.reshape(-1)
    y = (x - mean.reshape(shape)) * (1 / np.sqrt(variance + epsilon)).reshape(shape)
    return _affine(y, weight, bias, shape), full((0,), 0), full((0,), 0)


def _cumulative_sum(x: Any, dim: int, dtype: Any = None) -> Any:
    return np.cumsum(x + 0, dim % x.ndim)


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
_OTHERS: dict[str, Callable[..., Any]] = {
    "mm bmm mv dot": np.matmul,
    "addmm baddbmm addmv": _add_product,
    "_softmax": lambda x, dim, _: composites.softmax(x, dim),
    "_log_softmax": lambda x, dim, _: composites.log_softmax(x, dim),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "cumsum": _cumulative_sum,
    "topk": _top,
    "zero zeros zeros_like new_zeros _efficientzerotensor": lambda *_, **__: 0,
    "empty empty_like new_empty empty_strided new_empty_strided": lambda *_, **__: 0,
    "ones ones_like new_ones": lambda *_, **__: 1,
    "full full_like": lambda _, value, **__: value,
    "new_full": lambda _, __, value, **___: value,
    "scalar_tensor constant": lambda value, **_: np.array(value),
}


def _shapeless(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *args, **keywords: function(*args, **keywords)


_PLAIN = {name: getattr(np, name) for name in _AS_IN_NUMPY.split()} | _ELEMENTWISE | _OTHERS | MOVES
_ALL = {names: _shapeless(each) for names, each in _PLAIN.items()} | _REDUCTIONS | SHAPED_MOVES
OPERATORS = {name: function for names, function in _ALL.items() for name in names.split()}
