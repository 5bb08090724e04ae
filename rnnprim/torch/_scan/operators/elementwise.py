"""The operators that work element by element.

A rule takes the slope g, the result z and the arguments. At a kink it does as PyTorch's does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .... import _graph as graph
from ...._graph import composites, erf, logistic
from .. import variables as v
from ..variables import F32, Variable

_ZERO = F32.type(0)


def _with(function: Callable[..., Any], *rules: Any) -> Callable[..., Variable]:
    return lambda *args, **named: v.apply(function, rules, *args, *named.values())


def _only(condition: Any, slope: Any) -> Any:
    return np.where(condition, slope, _ZERO)


def _flat(g: Any, *_: Any) -> Any:
    """A slope of zero, which to an optimizer is not the same as none."""
    return graph.full(g.shape, 0)


def _sign(x: Any) -> Any:
    """PyTorch's gives 0 for NaN."""
    return x if x.dtype == bool else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Variable:
    if rounding_mode is None:
        return v.divide(x, y)
    if rounding_mode == "floor":
        return v.apply(np.floor_divide, [_flat, _flat], x, y)
    if x.dtype == F32:
        return v.apply(lambda x, y: np.trunc(x / y), [_flat, _flat], x, y)
    return v.apply(lambda x, y: (x - np.fmod(x, y)) // y, [], x, y)


def _slope_of_base(g: Any, _: Any, x: Any, y: Any) -> Any:
    if isinstance(y, graph.Tensor):
        return _only(y != 0, g * y * x ** (y - 1))
    return _flat(g) if y == 0 else g if y == 1 else g * (y * (x if y == 2 else x ** (y - 1)))


def _slope_of_exponent(g: Any, z: Any, x: Any, y: Any) -> Any:
    return _only((x != 0) | (y < 0), g * z * np.log(x))


def _lerp(start: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that it reaches both."""
    is_near = np.abs(weight) < 0.5
    return np.where(is_near, start, end) + np.where(is_near, weight, weight - 1) * (end - start)


def _extreme(function: Any, wins: Any) -> Callable[..., Variable]:
    def share(g: Any, mine: Any, other: Any) -> Any:
        return np.where(wins(other, mine), _ZERO, np.where(mine == other, g * 0.5, g))

    return _with(function, lambda g, _, x, y: share(g, x, y), lambda g, _, x, y: share(g, y, x))


def _clamp(x: Variable, low: Any = None, high: Any = None) -> Variable:
    if low is not None:
        rules = lambda g, _, x, low: _only(x >= low, g), lambda g, _, x, low: _only(x < low, g)
        x = v.apply(np.maximum, rules, x, low)
    if high is not None:
        rules = lambda g, _, x, high: _only(x <= high, g), lambda g, _, x, high: _only(x > high, g)
        x = v.apply(np.minimum, rules, x, high)
    return x


def _hardtanh(x: Variable, low: float = -1, high: float = 1) -> Variable:
    def rule(g: Any, _: Any, x: Any) -> Any:
        return np.where((x <= low) | (x >= high), _ZERO, g)

    return v.apply(lambda x: np.clip(x, low, high), [rule], x)


def _leaky_relu(x: Variable, slope: Any = 0.01) -> Variable:
    rules = (
        lambda g, _, x, slope: np.where(x > 0, g, g * slope),
        lambda g, _, x, slope: np.where(x > 0, _ZERO, g * x),
    )
    return v.apply(composites.leaky_relu, rules, x, slope)


def _elu(x: Variable, alpha: float = 1, scale: float = 1, inner: float = 1) -> Variable:
    def function(x: Any) -> Any:
        below = np.expm1(x if inner == 1 else x * inner)
        return np.where(x > 0, x, below if alpha == 1 else alpha * below)

    def rule(g: Any, z: Any, x: Any) -> Any:
        return np.where(x > 0, g, g * (alpha * inner) * np.exp(x if inner == 1 else x * inner))

    return v.scaled(v.apply(function, [rule], x), scale)  # type: ignore[no-any-return]


def _softplus(x: Variable, beta: float = 1, threshold: float = 20) -> Variable:
    def function(x: Any) -> Any:
        return np.where(x > threshold, x, composites.softplus(x))

    y = v.apply(function, [lambda g, _, x: g * logistic(x)], v.scaled(x, beta))
    return v.scaled(y, 1 / beta)  # type: ignore[no-any-return]


def _gelu_slope(g: Any, _: Any, x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        density = np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        return g * (0.5 * (1 + erf(x * math.sqrt(0.5))) + x * density)
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    t = np.tanh(scale * (x + cubic * x * x * x))
    return g * 0.5 * (1 + t + x * (1 - t * t) * scale * (1 + 3 * cubic * x * x))


def _mish_slope(g: Any, _: Any, x: Any) -> Any:
    t = np.tanh(composites.softplus(x))
    return g * (t + x * logistic(x) * (1 - t * t))


def _hardswish_slope(g: Any, _: Any, x: Any) -> Any:
    return np.where(x <= -3, _ZERO, np.where(x < 3, g * (x / 3 + 0.5), g))


def _log_add_exp(x: Any, y: Any) -> Any:
    return np.maximum(x, y) + np.log1p(np.exp(-np.where(x == y, _ZERO, np.abs(x - y))))


@functools.cache
def _powers(base: int, most: int) -> Any:
    return (float(base) ** np.arange(-most, most + 1)).astype(F32)


def _nearest_power(base: int, most: int, exponent: Any) -> tuple[Any, Any]:
    """The nearest whole exponent within float32's range, and that power."""
    whole = np.rint(np.clip(np.where(np.isnan(exponent), _ZERO, exponent), -most, most))
    return whole, np.take(graph.constant(_powers(base, most)), whole.astype(np.int32) + most, 0)


def _logarithm(base: int, most: int) -> Callable[..., Variable]:
    def function(x: Any) -> Any:
        """It is exact at the base's powers, where a `floor` or a `ceil` would show any error."""
        found = np.log(x) / math.log(base)
        whole, power = _nearest_power(base, most, found)
        return np.where(np.abs(found) < np.inf, whole + np.log(x / power) / math.log(base), found)

    return _with(function, lambda g, _, x: g / (x * math.log(base)))


def _exp2(x: Any) -> Any:
    whole, power = _nearest_power(2, 126, x)
    return power * np.exp((x - whole) * math.log(2))


def _round(x: Variable, decimals: int = 0) -> Variable:
    def function(x: Any) -> Any:
        scale = 10 ** abs(decimals)
        return np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale

    return v.apply(function if decimals else np.rint, [_flat], x) if x.dtype == F32 else x


def _whole(function: Any) -> Callable[..., Variable]:
    return lambda x: v.apply(function, [_flat], x) if x.dtype == F32 else x


def _sinh(x: Any) -> Any:
    """By halves, since exp(x) overflows before sinh(x) does."""
    half = np.exp(0.5 * np.abs(x))
    large = np.where(x < 0, F32.type(-0.5), F32.type(0.5)) * half * half
    return np.where(np.abs(x) > 20, large, 0.5 * (np.expm1(x) - np.expm1(-x)))


def _cosh(x: Any) -> Any:
    half = np.exp(0.5 * np.abs(x))
    return 0.5 * half * half + 0.5 / (half * half)


def _atan2(y: Any, x: Any) -> Any:
    is_level = np.abs(y) == np.abs(x)  # which covers two infinities and two zeros
    angle = np.arctan(np.where(is_level, (y != 0).astype(F32), np.abs(y / x)))
    angle = np.where((x < 0) | (1 / x < 0), math.pi - angle, angle)
    return np.where((y < 0) | (1 / y < 0), -angle, angle)


def _other_leg(x: Any) -> Any:
    """sqrt(1 - x²), in a form that does not cancel near 1."""
    return np.sqrt((1 - x) * (1 + x))


def _nan_to_num(x: Variable, nan: Any = None, high: Any = None, low: Any = None) -> Variable:
    def function(x: Any) -> Any:
        most = np.finfo(F32).max
        x = np.where(x == np.inf, F32.type(most if high is None else high), x)
        x = np.where(x == -np.inf, F32.type(-most if low is None else low), x)
        return np.where(np.isnan(x), F32.type(nan or 0), x)

    return (
        v.apply(function, [lambda g, _, x: _only(np.abs(x) < np.inf, g)], x)
        if x.dtype == F32
        else x
    )


def _glu(x: Variable, dim: int = -1) -> Variable:
    half = x.shape[dim] // 2
    return v.multiply(v.part(x, dim, 0, half), sigmoid(v.part(x, dim, half, half)))


def _compare(function: Any) -> Callable[..., Variable]:
    def compare(x: Any, y: Any) -> Variable:
        if F32 in (x.dtype, y.dtype):
            x, y = v.cast(x, F32), v.cast(y, F32)
        return v.apply(function, [], x, y)

    return compare


sigmoid = _with(logistic, lambda g, z, _: g * (1 - z) * z)
tanh = _with(np.tanh, lambda g, z, _: g * (1 - z * z))
exp = _with(np.exp, lambda g, z, _: g * z)
sqrt = _with(np.sqrt, lambda g, z, _: g / (2 * z))
rsqrt = _with(lambda x: 1 / np.sqrt(x), lambda g, z, _: -0.5 * g * z * z * z)

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: v.add(x, v.scaled(y, alpha)),
    "sub": lambda x, y, alpha=1: v.subtract(x, v.scaled(y, alpha)),
    "rsub": lambda x, y, alpha=1: v.subtract(y, v.scaled(x, alpha)),
    "mul": v.multiply,
    "div": _divide,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "fmod": _with(np.fmod, lambda g, *_: g, lambda g, _, x, y: -g * np.trunc(x / y)),
    "remainder": _with(np.remainder, lambda g, *_: g, lambda g, _, x, y: -g * (x // y)),
    "addcmul": lambda x, a, b, value=1: v.add(x, v.multiply(v.scaled(a, value), b)),
    "addcdiv": lambda x, a, b, value=1: v.add(x, v.divide(v.scaled(a, value), b)),
    "lerp": _with(
        _lerp,
        lambda g, _, a, b, weight: g * (1 - weight),
        lambda g, _, a, b, weight: g * weight,
        lambda g, _, a, b, weight: g * (b - a),
    ),
    "neg": _with(np.negative, lambda g, *_: -g),
    "abs": _with(np.abs, lambda g, _, x: g * _sign(x)),
    "sign sgn": _with(_sign, _flat),
    "floor": _whole(np.floor),
    "ceil": _whole(np.ceil),
    "trunc": _whole(np.trunc),
    "round": _round,
    "frac": _with(lambda x: x - np.trunc(x), lambda g, *_: g),
    "pow": _with(np.power, _slope_of_base, _slope_of_exponent),
    "reciprocal": _with(lambda x: 1 / x, lambda g, z, _: -g * z * z),
    "sqrt": sqrt,
    "rsqrt": rsqrt,
    "exp": exp,
    "exp2": _with(_exp2, lambda g, z, _: g * z * math.log(2)),
    "expm1": _with(np.expm1, lambda g, z, _: g * (z + 1)),
    "log": _with(np.log, lambda g, _, x: g / x),
    "log1p": _with(np.log1p, lambda g, _, x: g / (x + 1)),
    "log2": _logarithm(2, 126),
    "log10": _logarithm(10, 37),
    "logaddexp": _with(
        _log_add_exp, lambda g, _, x, y: g * logistic(x - y), lambda g, _, x, y: g * logistic(y - x)
    ),
    "erf": _with(erf, lambda g, _, x: g * (2 / math.sqrt(math.pi)) * np.exp(-x * x)),
    "sin": _with(np.sin, lambda g, _, x: g * np.cos(x)),
    "cos": _with(np.cos, lambda g, _, x: -g * np.sin(x)),
    "tan": _with(lambda x: np.sin(x) / np.cos(x), lambda g, z, _: g * (1 + z * z)),
    "atan": _with(np.arctan, lambda g, _, x: g / (1 + x * x)),
    "atan2": _with(
        _atan2,
        lambda g, _, y, x: g * x / (x * x + y * y),
        lambda g, _, y, x: -g * y / (x * x + y * y),
    ),
    "asin": _with(lambda x: _atan2(x, _other_leg(x)), lambda g, _, x: g / _other_leg(x)),
    "acos": _with(lambda x: _atan2(_other_leg(x), x), lambda g, _, x: -g / _other_leg(x)),
    "sinh": _with(_sinh, lambda g, _, x: g * _cosh(x)),
    "cosh": _with(_cosh, lambda g, _, x: g * _sinh(x)),
    "tanh": tanh,
    "atanh": _with(lambda x: 0.5 * (np.log1p(x) - np.log1p(-x)), lambda g, _, x: g / (1 - x * x)),
    "maximum": _extreme(np.maximum, np.greater),
    "minimum": _extreme(np.minimum, np.less),
    "clamp clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "nan_to_num": _nan_to_num,
    "sigmoid": sigmoid,
    "relu": _with(lambda x: np.maximum(x, 0), lambda g, z, _: np.where(z <= 0, _ZERO, g)),
    "threshold": lambda x, limit, value: v.where(v.apply(np.less_equal, [], x, limit), value, x),
    "leaky_relu _prelu_kernel": _leaky_relu,
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _with(composites.gelu, _gelu_slope),
    "silu": _with(lambda x: x * logistic(x), lambda g, z, x: g * (z + logistic(x) * (1 - z))),
    "mish": _with(lambda x: x * np.tanh(composites.softplus(x)), _mish_slope),
    "glu": _glu,
    "softplus": _softplus,
    "hardtanh": _hardtanh,
    "hardsigmoid": _with(
        lambda x: np.clip(x + 3, 0, 6) / 6, lambda g, _, x: _only((x > -3) & (x < 3), g / 6)
    ),
    "hardswish": _with(lambda x: x * np.clip(x + 3, 0, 6) / 6, _hardswish_slope),
    "bitwise_and": _with(np.bitwise_and),
    "bitwise_or": _with(np.bitwise_or),
    "bitwise_xor": _with(np.bitwise_xor),
    "bitwise_not": _with(np.invert),
}
_log_sigmoid = _with(lambda x: -composites.softplus(-x), lambda g, _, x: g * logistic(-x))

TABLE: dict[str, Callable[..., Any]] = {
    **ARITHMETIC,
    "eq": _compare(np.equal),
    "ne": _compare(np.not_equal),
    "lt": _compare(np.less),
    "le": _compare(np.less_equal),
    "gt": _compare(np.greater),
    "ge": _compare(np.greater_equal),
    "isnan": _with(np.isnan),
    "isinf": _with(np.isinf),
    "logical_and": _with(np.logical_and),
    "logical_or": _with(np.logical_or),
    "logical_xor": _with(np.logical_xor),
    "logical_not": _with(np.logical_not),
    "flat": _with(lambda x: x, _flat),
    "where": v.where,
    "masked_fill": lambda x, mask, value: v.where(mask, v.cast(value, x.dtype), x),
    "log_sigmoid_forward": lambda x: (_log_sigmoid(x), None),
}
