"""The values of constant tensors, computed by NumPy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._runtime.checks import Array
from .tensor import F32, VIEWS, Tensor, ancestors
from .views import source

MAX_FOLDED = 2**28  # elements of one folded array
_KEPT_EVERY = 32  # of a long computation's values, so that no later one starts from its beginning

# The interpreter's operations that NumPy does not have under the same name.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "logistic": lambda x: np.exp(-np.logaddexp(0, -x)),
    "erf": np.vectorize(math.erf, [np.float32]),
}


def _select(tensor: Tensor, x: Array) -> Any:
    axis, start, steps = tensor.params
    if len(steps) == 1 and steps[0] > 0:
        span = slice(start, start + steps[0] * tensor.shape[axis], steps[0])
        return x[(slice(None),) * axis + (span,)]
    strides = *x.strides[:axis], *(step * x.strides[axis] for step in steps), *x.strides[axis + 1 :]
    return as_strided(x[(slice(None),) * axis + (slice(start, None),)], tensor.shape, strides)


def _map(tensor: Tensor, *args: Array) -> Any:
    function = OPERATIONS.get(tensor.params) or getattr(np, tensor.params)
    if tensor.dtype == F32:  # NumPy would add integers in their own type, or take float16 for them
        args = tuple(np.asarray(arg, F32) for arg in args)
    return function(*args)


_KINDS: dict[str, Callable[..., Any]] = {
    "constant": lambda tensor: tensor.params,
    "reshape": lambda tensor, x: x.reshape(tensor.shape),
    "permute": lambda tensor, x: x.transpose(tensor.params),
    "expand": lambda tensor, x: np.broadcast_to(x, tensor.shape),
    "select": _select,
    "concat": lambda tensor, *parts: np.concatenate(parts, tensor.params),
    "map": _map,
    "reduce": lambda tensor, x: getattr(np, tensor.params).reduce(x, -1),
    "product": lambda _, a, b, start=0: a @ b + start,
}


def value_of(result: Tensor) -> Array:
    if result.kind == "constant":
        return np.asarray(result.params, result.dtype)
    values: dict[Tensor, Array] = {}
    computed = itertools.count(1)
    with np.errstate(all="ignore"):
        for tensor in ancestors([result], lambda each: "value" in each.kept):
            if "value" in tensor.kept:
                values[tensor] = tensor.kept["value"]
                continue
            if tensor.size > MAX_FOLDED and tensor.kind not in {"constant", *VIEWS} - {"reshape"}:
                raise ValueError(
                    f"a constant of shape {tensor.shape} is past the limit of {MAX_FOLDED} elements"
                )
            value = _KINDS[tensor.kind](tensor, *map(values.__getitem__, tensor.args))
            values[tensor] = np.asarray(value, tensor.dtype)
            if tensor.args and next(computed) % _KEPT_EVERY == 0:
                tensor.kept["value"] = values[tensor]
    return values[result]


def is_zero(tensor: Tensor) -> bool:
    """Whether it is a view of the constant 0."""
    tensor = source(tensor)
    return tensor.is_constant and tensor.size == 1 and not value_of(tensor).any()
