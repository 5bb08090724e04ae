"""Operators on quantized values, stated as they are specified.

Those with constant weights are products of floats with dequantized weights, whose integers the
engine finds again and packs. lifting.py gives the usual chains of integer operators that form too.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ..._graph import Tensor, constant, matmul
from ..graph import type_name
from ..limits import positions
from ..scope import Value
from .convolutions import Conv
from .table import Ints, axis_of, define, total
from .windows import AutoPad

F32 = np.float32
_EXACT_IN_F32 = 2**24
_Codes = Literal[0, 2, 3, 4, 5]  # ONNX's numbers of uint8, int8, uint16 and int16; 0 for none


def _spread(values: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Scales or zero points as floats that broadcast to x: for all, each line, or each block."""
    values = values.astype(F32)
    if values.size == 1:
        return values.reshape(())
    axis = axis_of(axis, x.ndim)
    if block_size > 0:
        return np.take(constant(values), positions(x.shape[axis]) // block_size, axis)
    if values.shape != (x.shape[axis],):
        raise ValueError(
            f"{values.shape} scales or zero points do not fit axis {axis} of {x.shape}"
        )
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis))


def _saturated(values: Value, dtype: Any) -> Value:
    """Of whole numbers. The integers of an activation remember them, for `_as_floats`."""
    floats: Value = np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max)
    codes = floats.astype(dtype)
    if type(codes) is Tensor and not codes.is_constant:
        codes.kept["floats"] = floats
    return codes


def _as_floats(codes: Value) -> Value:
    """Integers that are only read back are never computed, which saves three conversions."""
    if type(codes) is Tensor and "floats" in codes.kept:
        return codes.kept["floats"]
    return codes.astype(F32)


def centred(x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Value:
    if x.dtype.kind not in "iu":
        raise ValueError(f"it is given {x.dtype} where it takes integers")
    x = _as_floats(constant(x) if x.ndim > 1 else x)  # so that a product can find the integers
    return x if zero is None else x - _spread(zero, x, axis, block_size)


@define(since=10)
def DequantizeLinear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10] = 0,
) -> Value:
    return centred(x, zero, axis, block_size) * _spread(scale, x, axis, block_size)


@define(since=10, attributes=["precision"])
def QuantizeLinear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: _Codes = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,
) -> Value:
    """`saturate` is for floats of 8 bits, which are refused."""
    dtype = np.dtype(type_name(output_dtype or 2)) if zero is None else zero.dtype
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        raise ValueError(f"its zero point is {dtype}; expected integers of 8 or 16 bits")
    steps = np.rint(x.astype(F32) / _spread(scale, x, axis, block_size))
    return _saturated(steps if zero is None else steps + _spread(zero, x, axis, block_size), dtype)


@define(outputs=3, since=11)
def DynamicQuantizeLinear(x: Value, /) -> list[Value]:
    """As in ONNX Runtime, an x of zeros gets a scale of 1."""
    x = constant(x)
    low, high = (extreme(x, initial=F32(0)) for extreme in (np.min, np.max))
    scale = np.where(low == high, F32(1), (high - low) / 255)
    zero = _saturated(np.rint(-low / scale), np.uint8)
    return [QuantizeLinear(x, scale, zero), scale, zero]


def _exactly(multiply: Callable[[Value], Value], weights: Value, depth: Any) -> Value:
    """A product of integers up to 255 in size, as int32, by the f32 kernels.

    The weights go digit by digit, in a base that keeps every sum within f32's whole numbers.
    """
    fitting = (bits for bits in (8, 4, 1) if depth * 255 * 2**bits <= _EXACT_IN_F32)
    if (bits := next(fitting, None)) is None:
        raise ValueError(f"its sums have {depth} terms; the limit is {_EXACT_IN_F32 // 510}")
    terms, rest = [], weights
    for shift in range(0, 8, bits):
        higher = np.floor(rest / 2**bits)
        digits, rest = (rest - higher * 2**bits if shift + bits < 8 else rest), higher
        terms.append(multiply(digits).astype(np.int32) * 2**shift)
    return total(terms)


def row_zeros(a: Value, zero: Value | None) -> Value:
    """A left operand less its zero point, which may be one for each row."""
    if zero is not None and zero.ndim > 1:
        return centred(a, None, 0) - zero.astype(F32)
    return centred(a, zero, -min(a.ndim, 2))


def column_zeros(b: Value, zero: Value | None) -> Value:
    if zero is not None and zero.ndim > 1:
        return centred(b, None, 0) - zero.astype(F32)
    return centred(b, zero, -1)


@define(since=10)
def MatMulInteger(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None, /
) -> Value:
    a, b = row_zeros(a, a_zero), column_zeros(b, b_zero)
    return _exactly(lambda digits: matmul(a, digits), b, a.shape[-1])


@define(since=10)
def ConvInteger(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """f16 holds such weights exactly, and takes no shortcut that would round."""
    x, depth = centred(x, x_zero, 1), math.prod(w.shape[1:])
    form = _window(auto_pad, dilations, group, kernel_shape, pads, strides)
    return _exactly(lambda d: Conv(x, d, **form, precision="f16"), centred(w, w_zero, 0), depth)


def _window(*values: Any) -> dict[str, Any]:
    names = "auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"
    return dict(zip(names, values, strict=True))


def scaled(values: Value, factor: Value) -> Value:
    """A single factor adds no axis, whatever its rank."""
    return values * (factor.reshape(()) if factor.size == 1 else factor)


def requantized(sums: Value, factor: Value, zero: Value) -> Value:
    return _saturated(np.rint(scaled(sums, factor)) + zero.astype(F32).reshape(()), zero.dtype)


@define(since=10, precision="int16", weights=3)
def QLinearMatMul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
    /,
    *,
    precision: str,
) -> Value:
    sums = matmul(row_zeros(a, a_zero), column_zeros(b, b_zero), precision)
    a_scale = a_scale[:, None] if a_scale.ndim == 1 and a_scale.size > 1 else a_scale
    return requantized(sums, a_scale.astype(F32) * b_scale.astype(F32) / scale.astype(F32), zero)


@define(since=10, precision="int16", weights=3)
def QLinearConv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    precision: str,
) -> Value:
    form = _window(auto_pad, dilations, group, kernel_shape, pads, strides)
    bias = None if bias is None else bias.astype(F32)
    sums = Conv(centred(x, x_zero, 1), centred(w, w_zero, 0), bias, **form, precision=precision)
    return requantized(sums, _spread(x_scale * w_scale / scale, sums, 1), zero)
