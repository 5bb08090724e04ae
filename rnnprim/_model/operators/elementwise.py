"""Operators that work on each element by itself, with broadcasting."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ..._graph import (
    Tensor,
    as_half,
    constant,
    erf,
    full,
    integer_power,
    known,
    logistic,
    truncate_divide,
)
from ..._graph.composites import elu, gelu, leaky_relu, softplus
from ..floats import Doubles
from ..graph import type_name
from ..scope import Value
from .table import Flag, Given, define, integer


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, /: function(x)


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b, /: function(a, b)


def _variadic(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(first: Value, /, *rest: Value) -> Value:
        is_lazy = any(type(x) is Tensor for x in rest[1:])  # NumPy must not broadcast those before
        return functools.reduce(function, rest, constant(first) if is_lazy else first)

    return apply


_UNARY: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Atan": np.arctan,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Erf": erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Identity": lambda x: x,
    "IsNaN": np.isnan,
    "Log": np.log,
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Sigmoid": logistic,
    "Sign": np.sign,
    "Sin": np.sin,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}
_BINARY: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}
_VARIADIC: dict[str, Callable[..., Any]] = {"Max": np.maximum, "Min": np.minimum, "Sum": np.add}
for _form, _table in (_unary, _UNARY), (_binary, _BINARY), (_variadic, _VARIADIC):
    for _name, _function in _table.items():
        define(_name)(_form(_function))


@define()
def Mean(first: Value, /, *rest: Value) -> Value:
    return _variadic(np.add)(first, *rest) / (1 + len(rest))


def _divisor(b: Value) -> Value:
    if type(b) is not Tensor and b.dtype.kind != "f" and not b.all():
        raise ValueError("an integer is divided by zero")
    return b


@define()
def Div(a: Value, b: Value, /) -> Value:
    """A quotient of integers is rounded towards zero."""
    return a / b if a.dtype.kind == "f" else truncate_divide(a, b)


@define()
def Mod(a: Value, b: Value, /, *, fmod: Flag = 0) -> Value:
    return (np.fmod if fmod else np.remainder)(a, _divisor(b))


@define()
def Pow(x: Value, y: Value, /) -> Value:
    return np.power(constant(x), y) if x.dtype.kind == "f" else integer_power(x, y)


@define()
def Where(condition: Value, yes: Value, no: Value, /) -> Value:
    return np.where(condition, yes, no)


@define()
def Clip(x: Value, /, min: Given = None, max: Given = None) -> Value:
    """A bound that is left out is the type's last finite number, so it stops an infinity."""
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    for function, bound, default in (np.maximum, min, limits.min), (np.minimum, max, limits.max):
        if isinstance(bound, Tensor | np.ndarray) and bound.size == 1:
            x = function(x, bound.reshape(()))
        elif bound is not None or x.dtype.kind == "f":
            x = function(x, default if bound is None else bound)
    return x


@define()
def IsInf(x: Value, /, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Value:
    return ((x == -np.inf) & bool(detect_negative)) | ((x == np.inf) & bool(detect_positive))


def _cast(x: Value, dtype: Any) -> Value | Doubles:
    """A run has no other floats than f32. What is cast to double follows from shapes."""
    if dtype == np.float16:
        return (as_half(x) if type(x) is Tensor else x.astype(dtype)).astype(np.float32)
    if dtype == np.float64 and type(x) is Tensor:
        return known(x).astype(dtype) if x.is_constant else Doubles(np.float64, [x])
    return x.astype(dtype)


@define()
def Cast(x: Value, /, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value | Doubles:
    """The last two attributes are for floats of 8 bits, which are refused."""
    return _cast(x, np.dtype("float32" if to == 1 else type_name(to)))


@define()
def CastLike(
    x: Value, like: Value, /, *, saturate: int = 1, round_mode: str = "up"
) -> Value | Doubles:
    return _cast(x, like.dtype)


@define(outputs=2, since=7)
def Dropout(
    x: Value,
    /,
    ratio: Given = 0.5,
    training_mode: Given = None,
    *,
    seed: int = 0,
    opset: int,
) -> list[Value]:
    """Before opset 12 the mask is not specified, and ONNX Runtime gives zeros."""
    if training_mode is not None and integer(training_mode) and np.any(known(ratio)):
        raise ValueError("training_mode is true, but a model only infers")
    return [x, full(x.shape, opset >= 12, np.bool_ if opset >= 10 else x.dtype)]


# Activations with parameters


@define()
def LeakyRelu(x: Value, /, *, alpha: float = 0.01) -> Value:
    return leaky_relu(x, alpha)


@define(since=7)
def PRelu(x: Value, slope: Value, /) -> Value:
    return leaky_relu(x, slope)


@define()
def ThresholdedRelu(x: Value, /, *, alpha: float = 1.0) -> Value:
    return np.where(x <= alpha, 0, x)


@define()
def Elu(x: Value, /, *, alpha: float = 1.0) -> Value:
    return elu(x, alpha)


@define(since=6)
def Selu(x: Value, /, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return gamma * elu(x, alpha)


@define()
def Celu(x: Value, /, *, alpha: float = 1.0) -> Value:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@define()
def HardSigmoid(x: Value, /, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return np.clip(alpha * x + beta, 0, 1)


@define()
def Swish(x: Value, /, *, alpha: float = 1.0) -> Value:
    return x * logistic(alpha * x)


@define()
def Gelu(x: Value, /, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return gelu(x, approximate)
