"""Elementwise functions that have no instruction, each stated so that nothing cancels."""

import math
from typing import Literal

import numpy as np

from ..._graph import constant, integer_power, logistic
from ..._graph.composites import gelu
from ..scope import Value
from .table import define

_LARGE = 2.0**14  # beside its square, 1 is lost


def _odd(x: Value, size: Value) -> Value:
    """An odd function of x, from its value at |x|."""
    return np.where(x == 0, x, np.where(x < 0, -size, size))


@define()
def Tan(x: Value, /) -> Value:
    return np.sin(x) / np.cos(x)


@define()
def Asin(x: Value, /) -> Value:
    return np.arctan(x / np.sqrt((1 - x) * (1 + x)))


@define()
def Acos(x: Value, /) -> Value:
    return 2 * np.arctan(np.sqrt((1 - x) / (1 + x)))


@define()
def Sinh(x: Value, /) -> Value:
    """From e^(|x| / 2), which is finite wherever the result is."""
    less_one = np.expm1(np.abs(x) / 2)
    inverse = 1 / (less_one + 1)
    return _odd(x, less_one * (1 + inverse) / 2 * (less_one + 1 + inverse))


@define()
def Cosh(x: Value, /) -> Value:
    root = np.exp(np.abs(x) / 2)
    return root / 2 * root + 0.5 / root / root


@define()
def Asinh(x: Value, /) -> Value:
    size = np.abs(x)
    near = np.log1p(size + size * size / (1 + np.sqrt(1 + size * size)))
    return _odd(x, np.where(size < _LARGE, near, np.log(size) + math.log(2)))


@define()
def Acosh(x: Value, /) -> Value:
    near = np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1))
    return np.where(x < _LARGE, near, np.log(x) + math.log(2))


@define()
def Atanh(x: Value, /) -> Value:
    size = np.abs(x)
    return _odd(x, np.where(size > 1, np.nan, np.log1p(2 * size / (1 - size)) / 2))


@define()
def Expm1(x: Value, /) -> Value:
    return np.expm1(x)


@define()
def Log1p(x: Value, /) -> Value:
    return np.log1p(x)


@define()
def Shrink(x: Value, /, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return np.where(np.abs(x) <= lambd, 0, np.where(x < 0, x + bias, x - bias)).astype(x.dtype)


@define()
def GeGLU(gate: Value, x: Value, /, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return gelu(gate, approximate) * x


@define()
def SwiGLU(gate: Value, x: Value, /, *, alpha: float = 1.0) -> Value:
    return gate * logistic(alpha * gate) * x


@define()
def BitwiseAnd(a: Value, b: Value, /) -> Value:
    return a & b


@define()
def BitwiseOr(a: Value, b: Value, /) -> Value:
    return a | b


@define()
def BitwiseXor(a: Value, b: Value, /) -> Value:
    return a ^ b


@define()
def BitwiseNot(x: Value, /) -> Value:
    return ~x


@define()
def BitShift(x: Value, count: Value, /, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    """A count that is negative, or as large as the type, shifts every bit out."""
    bits, is_signed = 8 * x.dtype.itemsize, x.dtype.kind == "i"
    x, count = constant(x), constant(count)
    if direction == "RIGHT" and is_signed:
        bits -= 1  # by then only copies of the sign are left
    fits = (count >= 0) & (count < bits)
    factor = integer_power(np.array(2, x.dtype), np.where(fits, count, 0))
    if direction == "LEFT":
        return np.where(fits, x * factor, 0)
    return np.where(fits, x // factor, -(x < 0).astype(x.dtype) if is_signed else 0)
