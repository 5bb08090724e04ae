"""The values of constant tensors, computed by NumPy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._runtime.checks import Array
from .sizes import Shape, present
from .tensor import VIEWS, Tensor, ancestors
from .views import source

MAX_FOLDED = 2**28  # elements of one folded array
_KEPT_EVERY = 32  # of a long computation's values, so that no later one starts from its beginning


def _whole_power(x: Array, y: Array) -> Any:
    """NumPy refuses a negative power of an integer. It is 0, unless the integer is 1 or -1."""
    return np.where((y < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(y < 0, y % 2, y)))


def _real_power(x: Array, y: Array) -> Any:
    """By C's pow. `np.power` may take a square root, whose special cases differ."""
    return np.float_power(x, y, dtype=np.float64)


# The interpreter's operations that NumPy does not have under the same name.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "logistic": lambda x: np.exp(-np.logaddexp(0, -x)),
    "erf": np.vectorize(math.erf, [np.float32]),
    "convert": lambda x: x,
    "fused_multiply_add": lambda a, b, c: np.multiply(a, b, dtype=np.float64) + c,
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "hard_swish": lambda x, slope, offset: x * np.clip(x * slope + offset, 0, 1),
    "truncate_divide": lambda x, y: (x - np.fmod(x, y)) // y,
    "power": _whole_power,
    "real_power": _real_power,
    "float_power": _real_power,
}


def _now(sizes: Shape) -> tuple[int, ...]:
    return tuple(map(present, sizes))


def _select(tensor: Tensor, x: Array) -> Any:
    axis, start, steps = tensor.params
    start, steps, shape = present(start), _now(steps), _now(tensor.shape)
    if len(steps) == 1 and steps[0] > 0:
        return x[(slice(None),) * axis + (slice(start, start + steps[0] * shape[axis], steps[0]),)]
    strides = *x.strides[:axis], *(step * x.strides[axis] for step in steps), *x.strides[axis + 1 :]
    return as_strided(x[(slice(None),) * axis + (slice(start, None),)], shape, strides)


def _map(tensor: Tensor, *args: Array) -> Any:
    return (OPERATIONS.get(tensor.params) or getattr(np, tensor.params))(*args)


KINDS: dict[str, Callable[..., Any]] = {
    "constant": lambda tensor: tensor.params,
    "sizes": lambda tensor: np.reshape(_now(tensor.params), tensor.shape),
    "range": lambda tensor: np.arange(present(tensor.size)),
    "reshape": lambda tensor, x: x.reshape(_now(tensor.shape)),
    "permute": lambda tensor, x: x.transpose(tensor.params),
    "expand": lambda tensor, x: np.broadcast_to(x, _now(tensor.shape)),
    "select": _select,
    "concat": lambda tensor, *parts: np.concatenate(parts, tensor.params),
    "map": _map,
    "reduce": lambda tensor, x: getattr(np, tensor.params).reduce(x, -1),
    "cumsum": lambda _, x: np.cumsum(x, -1),
    "product": lambda _, a, b, start=0: a @ b + start,
}


def value_of(result: Tensor, given: Mapping[Tensor, Array] | None = None) -> Array:
    """That of a constant; or, with the inputs `given`, that of any tensor of KINDS in this call."""
    if result.kind == "constant":
        return np.asarray(result.params, result.dtype)
    values = dict(given or {})
    computed = itertools.count(1)
    with np.errstate(all="ignore"):
        for tensor in ancestors([result], lambda each: "value" in each.kept):
            if "value" in tensor.kept:
                values[tensor] = tensor.kept["value"]
            elif tensor not in values:
                values[tensor] = _compute(tensor, [values[arg] for arg in tensor.args])
                if tensor.is_constant and tensor.args and next(computed) % _KEPT_EVERY == 0:
                    tensor.kept["value"] = values[tensor]
    return values[result]


def _compute(tensor: Tensor, args: list[Array]) -> Array:
    if present(tensor.size) > MAX_FOLDED and tensor.kind not in {"constant", *VIEWS} - {"reshape"}:
        raise ValueError(
            f"a constant of shape {tensor.shape} is past the limit of {MAX_FOLDED} elements"
        )
    return np.asarray(KINDS[tensor.kind](tensor, *args)).astype(tensor.dtype, copy=False)


def is_zero(tensor: Tensor) -> bool:
    """Whether it is a view of the constant 0."""
    tensor = source(tensor)
    return tensor.is_constant and tensor.size == 1 and not value_of(tensor).any()
