"""Operators on quantized values, stated as they are specified.

Those with constant weights are products of floats with dequantized weights, whose integers the
engine finds again and packs. lifting.py gives the usual chains of integer operators that form too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from ..._graph import constant, logistic, matmul
from ..._graph.composites import leaky_relu
from ..graph import type_name
from ..limits import positions
from ..scope import Value
from .table import OPERATORS, Flag, Ints, axis_of, define, plus
from .windows import AutoPad, Conv

F32 = np.float32
_EXACT_IN_F32 = 2**24
_Codes = Literal[0, 2, 3, 4, 5]  # ONNX's numbers of uint8, int8, uint16 and int16; 0 for none


def _spread(values: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Scales or zero points as floats that broadcast to x: one for all, each line, or each block."""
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


def _centred(x: Value, zero: Value, axis: int, block_size: int = 0) -> Value:
    if x.dtype.kind not in "iu":
        raise ValueError(f"it is given {x.dtype} where it takes integers")
    x = (constant(x) if x.ndim > 1 else x).astype(F32)  # so that a product can find the integers
    return x if zero is None else x - _spread(zero, x, axis, block_size)


@define(since=10)
def DequantizeLinear(
    x: Value,
    scale: Value,
    zero: Value = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10] = 0,
) -> Value:
    return _centred(x, zero, axis, block_size) * _spread(scale, x, axis, block_size)


def _saturated(values: Value, dtype: Any) -> Value:
    return np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@define(since=10, attributes=["precision"])
def QuantizeLinear(
    x: Value,
    scale: Value,
    zero: Value = None,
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
    total, rest = 0, weights
    for shift in range(0, 8, bits):
        higher = np.floor(rest / 2**bits)
        digits, rest = (rest - higher * 2**bits if shift + bits < 8 else rest), higher
        total = multiply(digits).astype(np.int32) * 2**shift + total
    return total


def _row_zeros(a: Value, zero: Value) -> Value:
    """A left operand less its zero point, which may be one for each row."""
    if zero is not None and zero.ndim > 1:
        return _centred(a, None, 0) - zero.astype(F32)
    return _centred(a, zero, -min(a.ndim, 2))


def _column_zeros(b: Value, zero: Value) -> Value:
    if zero is not None and zero.ndim > 1:
        return _centred(b, None, 0) - zero.astype(F32)
    return _centred(b, zero, -1)


@define(since=10)
def MatMulInteger(a: Value, b: Value, a_zero: Value = None, b_zero: Value = None, /) -> Value:
    a, b = _row_zeros(a, a_zero), _column_zeros(b, b_zero)
    return _exactly(lambda digits: matmul(a, digits), b, a.shape[-1])


@define(since=10)
def ConvInteger(
    x: Value,
    w: Value,
    x_zero: Value = None,
    w_zero: Value = None,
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
    x, form = (
        _centred(x, x_zero, 1),
        _window(auto_pad, dilations, group, kernel_shape, pads, strides),
    )
    depth = math.prod(w.shape[1:])
    return _exactly(lambda d: Conv(x, d, **form, precision="f16"), _centred(w, w_zero, 0), depth)


def _window(*values: Any) -> dict[str, Any]:
    names = "auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"
    return dict(zip(names, values, strict=True))


def _requantized(sums: Value, factor: Value, zero: Value) -> Value:
    return _saturated(np.rint(sums * factor) + zero.astype(F32).reshape(()), zero.dtype)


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
    sums = matmul(_row_zeros(a, a_zero), _column_zeros(b, b_zero), precision)
    a_scale = a_scale[:, None] if a_scale.ndim == 1 and a_scale.size > 1 else a_scale
    return _requantized(sums, a_scale.astype(F32) * b_scale.astype(F32) / scale.astype(F32), zero)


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
    bias: Value = None,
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
    sums = Conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), bias, **form, precision=precision)
    return _requantized(sums, _spread(x_scale * w_scale / scale, sums, 1), zero)


# ONNX Runtime's own operators


define("com.microsoft.QuantizeLinear", attributes=["precision"])(QuantizeLinear)
define("com.microsoft.DequantizeLinear")(DequantizeLinear)


@define("com.microsoft.DynamicQuantizeMatMul", precision="int8")
def _dynamic_product(
    a: Value, b: Value, scale: Value, zero: Value = None, bias: Value = None, /, *, precision: str
) -> Value:
    return plus(matmul(a, _column_zeros(b, zero) * scale, precision), bias)


@define("com.microsoft.MatMulIntegerToFloat", precision="int16")
def _product_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value = None,
    b_zero: Value = None,
    bias: Value = None,
    /,
    *,
    precision: str,
) -> Value:
    sums = matmul(_row_zeros(a, a_zero), _column_zeros(b, b_zero) * b_scale, precision)
    return plus(sums * a_scale, bias)


@define("com.microsoft.QGemm", precision="int16", weights=3)
def _gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value = None,
    scale: Value = None,
    zero: Value = None,
    /,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    precision: str,
) -> Value:
    a, b = _centred(a.T if transA else a, a_zero, 0), _centred(b.T if transB else b, b_zero, 1)
    sums = plus(matmul(a, b, precision), None if c is None else c.astype(F32))
    factor = alpha * a_scale * b_scale
    return sums * factor if scale is None else _requantized(sums, factor / scale, zero)


@define("com.microsoft.DynamicQuantizeLSTM", outputs=3, precision="int8")
def _lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    h: Value = None,
    c: Value = None,
    peephole: Value = None,
    w_scale: Value = None,
    w_zero: Value = None,
    r_scale: Value = None,
    r_zero: Value = None,
    /,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int = 0,
    input_forget: Flag = 0,
    cache: dict[Any, Any],
    precision: str | tuple[str, str],
) -> list[Value]:
    """Its matrices are (directions, inputs, gates), with a scale for each direction or column."""
    matrices = []
    for codes, scale, zero in (w, w_scale, w_zero), (r, r_scale, r_zero):
        scale, zero = (each.astype(F32).reshape(len(codes), 1, -1) for each in (scale, zero))
        matrices.append(((_centred(codes, None, 0) - zero) * scale).swapaxes(1, 2))
    attributes = {
        "activation_alpha": activation_alpha,
        "activation_beta": activation_beta,
        "activations": activations,
        "direction": direction,
        "hidden_size": hidden_size,
        "input_forget": input_forget,
        **({} if clip is None else {"clip": clip}),
    }
    rest = bias, lengths, h, c, peephole
    results: list[Value] = OPERATORS["LSTM"].function(
        x, *matrices, *rest, **attributes, cache=cache, precision=precision
    )
    return results


def _dequantized(values: Sequence[Value]) -> list[Value]:
    """From a value, its scale and its zero point, again and again."""
    return [DequantizeLinear(*values[first : first + 3]) for first in range(0, len(values), 3)]


def _like(y: Value, scale: Value, zero: Value, x: Value) -> Value:
    """y in the quantized type of x, which a zero point that is left out does not give."""
    return QuantizeLinear(y, scale, np.zeros((), x.dtype) if zero is None else zero)


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(
        a: Value,
        a_scale: Value,
        a_zero: Value = None,
        b: Value = None,
        b_scale: Value = None,
        b_zero: Value = None,
        scale: Value = None,
        zero: Value = None,
        /,
    ) -> Value:
        operands = _dequantized([a, a_scale, a_zero, b, b_scale, b_zero])
        return _like(function(*operands), scale, zero, a)

    return apply


define("com.microsoft.QLinearAdd")(_binary(np.add))
define("com.microsoft.QLinearMul")(_binary(np.multiply))


@define("com.microsoft.QLinearSigmoid")
def _sigmoid(
    x: Value, x_scale: Value, x_zero: Value = None, scale: Value = None, zero: Value = None, /
) -> Value:
    return _like(logistic(DequantizeLinear(x, x_scale, x_zero)), scale, zero, x)


@define("com.microsoft.QLinearLeakyRelu")
def _leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value = None,
    scale: Value = None,
    zero: Value = None,
    /,
    *,
    alpha: float = 0.01,
) -> Value:
    return _like(leaky_relu(DequantizeLinear(x, x_scale, x_zero), alpha), scale, zero, x)


@define("com.microsoft.QLinearSoftmax", attributes=["opset"])
def _softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value = None,
    scale: Value = None,
    zero: Value = None,
    /,
    *,
    axis: int = -1,
    opset: int,
) -> Value:
    y = OPERATORS["Softmax"].function(DequantizeLinear(x, x_scale, x_zero), axis=axis, opset=opset)
    return _like(y, scale, zero, x)


def _pooled(name: str, given: Sequence[Value], channels_last: int, **attributes: Any) -> Value:
    x, x_scale, x_zero, scale, zero = given
    values = DequantizeLinear(x, x_scale, x_zero)
    y = OPERATORS[name].function(np.moveaxis(values, -1 if channels_last else 1, 1), **attributes)
    return _like(np.moveaxis(y, 1, -1 if channels_last else 1), scale, zero, x)


@define("com.microsoft.QLinearGlobalAveragePool")
def _global_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value,
    /,
    *,
    channels_last: Flag = 0,
) -> Value:
    return _pooled("GlobalAveragePool", [x, x_scale, x_zero, scale, zero], channels_last)


@define("com.microsoft.QLinearAveragePool")
def _average_pool(
    x: Value,
    x_scale: Value,
    x_zero: Value = None,
    scale: Value = None,
    zero: Value = None,
    /,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    channels_last: Flag = 0,
    count_include_pad: Flag = 0,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    form = {"auto_pad": auto_pad, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    form |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _pooled("AveragePool", [x, x_scale, x_zero, scale, zero], channels_last, **form)


@define("com.microsoft.QLinearConcat")
def _concat(scale: Value, zero: Value, /, *parts: Value, axis: int) -> Value:
    return QuantizeLinear(np.concatenate(_dequantized(parts), axis), scale, zero)


@define("com.microsoft.QLinearWhere", inputs=9)
def _where(condition: Value, /, *rest: Value) -> Value:
    *operands, scale, zero = rest
    return QuantizeLinear(np.where(condition, *_dequantized(operands)), scale, zero)
