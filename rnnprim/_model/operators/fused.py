"""The operators that ONNX Runtime's optimizer writes. They are taken apart again, since the engine
does its own fusing."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..._graph import constant, full, logistic, matmul, positions
from ..._graph.composites import gelu, normalize
from ..scope import Value
from .activations import FUSED_ACTIVATIONS, Activation
from .convolutions import Conv
from .indexing import Gather
from .products import Gemm
from .table import Flag, Ints, axis_of, define, plus
from .windows import AutoPad


def _activation(name: str, given: Sequence[float] = ()) -> Activation:
    if (found := FUSED_ACTIVATIONS.get(name.lower())) is None:
        raise ValueError(f"activation={name!r:.60} is not supported")
    parameters = *given, *found.parameters[len(given) :]
    return found._replace(parameters=parameters[: len(found.parameters)])


def _check(attributes: Mapping[str, Any]) -> None:
    _activation(attributes.get("activation", ""))


@define("com.microsoft.FusedConv", check=_check)
def FusedConv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    summand: Value | None = None,
    /,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    precision: str,
) -> Value:
    window: dict[str, Any] = {"dilations": dilations, "pads": pads, "strides": strides}
    window |= {"auto_pad": auto_pad, "kernel_shape": kernel_shape}
    y = Conv(x, w, bias, group=group, precision=precision, **window)
    return _activation(activation, activation_params)(plus(y, summand))


@define("com.microsoft.FusedGemm", check=_check)
def FusedGemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    /,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    precision: str,
) -> Value:
    y = Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, precision=precision)
    given = activation_alpha, activation_gamma if activation == "Selu" else activation_beta
    pairs = zip(given, _activation(activation).parameters, strict=False)
    return _activation(activation, [usual if own is None else own for own, usual in pairs])(y)


@define("com.microsoft.TransposeMatMul")
@define("com.microsoft.FusedMatMul")
def FusedMatMul(
    a: Value,
    b: Value,
    /,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    transBatchA: Flag = 0,
    transBatchB: Flag = 0,
    precision: str,
) -> Value:
    def arranged(x: Value, has_rows_first: int, is_transposed: int) -> Value:
        x = np.moveaxis(x, 0, -2) if has_rows_first else x
        return x.swapaxes(-1, -2) if is_transposed and x.ndim > 1 else x

    a, b = arranged(constant(a), transBatchA, transA), arranged(constant(b), transBatchB, transB)
    y = matmul(a, b, precision)
    return y if alpha == 1 else y * alpha


@define("com.microsoft.Gelu")
def Gelu(x: Value, /) -> Value:
    return gelu(x)


@define("com.microsoft.BiasGelu")
def BiasGelu(x: Value, bias: Value, /) -> Value:
    return gelu(x + bias)


@define("com.microsoft.FastGelu")
def FastGelu(x: Value, bias: Value | None = None, /) -> Value:
    return gelu(plus(x, bias), "tanh")


@define("com.microsoft.QuickGelu")
def QuickGelu(x: Value, /, *, alpha: float = 1.702) -> Value:
    return x * logistic(x if alpha == 1 else alpha * x)


@define(outputs=2)
def SimplifiedLayerNormalization(
    x: Value, scale: Value, /, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> list[Value]:
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    factor = 1 / np.sqrt(np.mean(constant(x * x), axes, keepdims=True) + epsilon)
    return [x * factor * scale, factor]


@define("com.microsoft.SkipLayerNormalization", outputs=4)
def SkipLayerNormalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    /,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = plus(constant(x), bias) + skip
    normal, mean, factor = normalize(total, -1, epsilon)
    return [plus(normal * scale, shift), mean, factor, total]


@define("com.microsoft.SkipSimplifiedLayerNormalization", outputs=4)
def SkipSimplifiedLayerNormalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, /, *, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(constant(x), bias) + skip
    y, factor = SimplifiedLayerNormalization(total, scale, epsilon=epsilon)
    return [y, full(factor.shape, 0), factor, total]


@define("com.microsoft.EmbedLayerNormalization", outputs=3)
def EmbedLayerNormalization(
    words: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    places: Value | None = None,
    /,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Flag = 1,
) -> list[Value]:
    """The second output counts the words of each row that the mask keeps."""
    places = positions(words.shape[1]) if places is None else places
    total = Gather(word_table, words) + Gather(position_table, places)
    if segments is not None:
        if segment_table is None:
            raise ValueError("it has segment_ids, but no segment_embedding")
        total = total + Gather(segment_table, segments)
    kept = full(words.shape, False, bool) if mask is None else mask == 1
    y = normalize(constant(total), -1, epsilon)[0] * scale + shift
    return [y, np.sum(kept, 1).astype(np.int32), total]
