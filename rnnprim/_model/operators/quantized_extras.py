"""The operators on quantized values that ONNX Runtime has added, in its own domain."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from ..._graph import logistic, matmul
from ..._graph.composites import leaky_relu
from ..scope import Value
from .quantized import (
    F32,
    DequantizeLinear,
    QuantizeLinear,
    centred,
    column_zeros,
    requantized,
    row_zeros,
    scaled,
)
from .table import OPERATORS, Flag, Ints, define, plus
from .windows import AutoPad

define("com.microsoft.QuantizeLinear", attributes=["precision"])(QuantizeLinear)
define("com.microsoft.DequantizeLinear")(DequantizeLinear)


@define("com.microsoft.DynamicQuantizeMatMul", precision="int8")
def _dynamic_product(
    a: Value,
    b: Value,
    scale: Value,
    zero: Value | None = None,
    bias: Value | None = None,
    /,
    *,
    precision: str,
) -> Value:
    return plus(matmul(a, column_zeros(b, zero) * scale, precision), bias)


@define("com.microsoft.MatMulIntegerToFloat", precision="int16")
def _product_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
    /,
    *,
    precision: str,
) -> Value:
    sums = matmul(row_zeros(a, a_zero), column_zeros(b, b_zero) * b_scale, precision)
    return plus(scaled(sums, a_scale), bias)


@define("com.microsoft.QGemm", precision="int16", weights=3)
def _gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    /,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    precision: str,
) -> Value:
    a, b = centred(a.T if transA else a, a_zero, 0), centred(b.T if transB else b, b_zero, 1)
    sums = plus(matmul(a, b, precision), None if c is None else c.astype(F32))
    factor = alpha * a_scale * b_scale
    if scale is None:
        return sums * factor
    if zero is None:
        raise ValueError("it has y_scale, but no y_zero_point")
    return requantized(sums, factor / scale, zero)


@define("com.microsoft.DynamicQuantizeLSTM", outputs=3, precision="int8")
def _lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    h: Value | None,
    c: Value | None,
    peephole: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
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
        matrices.append(((centred(codes, None, 0) - zero) * scale).swapaxes(1, 2))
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


def _like(y: Value, scale: Value, zero: Value | None, x: Value) -> Value:
    """y in the quantized type of x, which a zero point that is left out does not give."""
    return QuantizeLinear(y, scale, np.zeros((), x.dtype) if zero is None else zero)


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
        /,
    ) -> Value:
        operands = DequantizeLinear(a, a_scale, a_zero), DequantizeLinear(b, b_scale, b_zero)
        return _like(function(*operands), scale, zero, a)

    return apply


define("com.microsoft.QLinearAdd")(_binary(np.add))
define("com.microsoft.QLinearMul")(_binary(np.multiply))


@define("com.microsoft.QLinearSigmoid")
def _sigmoid(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    /,
) -> Value:
    return _like(logistic(DequantizeLinear(x, x_scale, x_zero)), scale, zero, x)


@define("com.microsoft.QLinearLeakyRelu")
def _leaky_relu(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    /,
    *,
    alpha: float = 0.01,
) -> Value:
    return _like(leaky_relu(DequantizeLinear(x, x_scale, x_zero), alpha), scale, zero, x)


@define("com.microsoft.QLinearSoftmax", attributes=["opset"])
def _softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    /,
    *,
    axis: int = -1,
    opset: int,
) -> Value:
    y = OPERATORS["Softmax"].function(DequantizeLinear(x, x_scale, x_zero), axis=axis, opset=opset)
    return _like(y, scale, zero, x)


def _pooled(name: str, given: Sequence[Any], channels_last: int, **attributes: Any) -> Value:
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
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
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
    form: dict[str, Any] = {
        "auto_pad": auto_pad,
        "kernel_shape": kernel_shape,
        "pads": pads,
        "strides": strides,
    }
    form |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _pooled("AveragePool", [x, x_scale, x_zero, scale, zero], channels_last, **form)


@define("com.microsoft.QLinearConcat")
def _concat(scale: Value, zero: Value, /, *parts: Value, axis: int) -> Value:
    return QuantizeLinear(np.concatenate(_dequantized(parts), axis), scale, zero)


@define("com.microsoft.QLinearWhere", inputs=9)
def _where(condition: Value, /, *rest: Value) -> Value:
    *operands, scale, zero = rest
    return QuantizeLinear(np.where(condition, *_dequantized(operands)), scale, zero)
