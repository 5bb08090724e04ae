"""Functions that more than one reader needs, stated in NumPy's. They take arrays or tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .arithmetic import erf, float_leaky_relu
from .sizes import Integer


def along(x: Any, axis: int, index: slice | Integer) -> Any:
    """x[index] on an axis, which is counted from the first."""
    return x[(slice(None),) * axis + (index,)]


def softmax(x: Any, axis: Any) -> Any:
    weights = np.exp(x - np.max(x, axis, keepdims=True))
    return weights / np.sum(weights, axis, keepdims=True)


def log_softmax(x: Any, axis: Any) -> Any:
    shifted = x - np.max(x, axis, keepdims=True)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def log_sum_exp(x: Any, axis: Any, keepdims: bool) -> Any:
    top = np.max(x, axis, keepdims=True)
    top = np.where(np.isinf(top), np.float32(0), top)
    result = top + np.log(np.sum(np.exp(x - top), axis, keepdims=True))
    return result if keepdims else np.squeeze(result, axis)


def normalize(x: Any, axis: Any, epsilon: float) -> tuple[Any, Any, Any]:
    """(x - mean) * scale, the mean, and scale = 1 / sqrt(variance + epsilon). Axes are kept."""
    mean = np.mean(x, axis, keepdims=True)
    centred = x - mean
    scale = 1 / np.sqrt(np.mean(centred * centred, axis, keepdims=True) + epsilon)
    return centred * scale, mean, scale


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    if approximate != "none":
        raise ValueError(f"approximate is {approximate!r}; expected 'none' or 'tanh'")
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def softplus(x: Any) -> Any:
    """log(1 + exp(x)), which never overflows."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def elu(x: Any, alpha: float = 1.0) -> Any:
    return np.where(x < 0, np.expm1(x) if alpha == 1 else alpha * np.expm1(x), x)


def leaky_relu(x: Any, slope: Any) -> Any:
    if x.dtype == np.float32:
        return float_leaky_relu(x, slope)
    return np.where(x < 0, slope * x, x)
