"""The values of small tensors, for a reader that makes shapes or choices from them.

Arithmetic on shapes is traced like any other. When a reader needs the result, it is done again on
sizes, and leaves no step in the plan. Whatever cannot be followed in that way is reported by a run.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._runtime.checks import Array
from . import views
from .folding import KINDS, value_of
from .primitives import F16, outputs_of
from .sizes import Integer, is_fixed, largest, smallest
from .tensor import BOOL, F32, INT64, VIEWS, Tensor, ancestors, constant, node
from .tracing import current

MOST_SIZES = 64  # elements of a tensor that is followed
_INTEGERS = [np.dtype(code) for code in np.typecodes["AllInteger"]]
_RANGES: dict[Any, tuple[int, int]] = {F32: (-(2**24), 2**24), F16: (-(2**11), 2**11), BOOL: (0, 1)}
_RANGES |= {dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in _INTEGERS}
_MOST_STEPS = 8  # of arithmetic that are followed back to values which a run reports


def _truncate_divide(a: Any, b: Any) -> Any:
    quotient = (a if a >= 0 else -a) // (b if b > 0 else -b)
    return quotient if (a >= 0) == (b > 0) else -quotient


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": largest,
    "minimum": smallest,
    "convert": lambda a: a,
}
_OPERATIONS: dict[str, Callable[..., Any]] = _ARITHMETIC | {
    "absolute": abs,
    "floor": lambda a: a,
    "rint": lambda a: a,
    "truncate_divide": _truncate_divide,
    "fmod": lambda a, b: a - _truncate_divide(a, b) * b,
    "less": lambda a, b: int(a < b),
    "less_equal": lambda a, b: int(a <= b),
    "equal": lambda a, b: int(a == b),
    "not_equal": lambda a, b: int(a != b),
    "where": lambda condition, yes, no: yes if condition else no,
    "bitwise_and": lambda a, b: int(a) & int(b),
    "bitwise_or": lambda a, b: int(a) | int(b),
    "bitwise_xor": lambda a, b: int(a) ^ int(b),
}
_MOVES = VIEWS | {"concat"}


def _is_small(x: Tensor) -> bool:
    return x.is_fixed and x.size <= MOST_SIZES


def _is_followed(x: Tensor) -> bool:
    if x.kind == "select" and not is_fixed((x.params[1], *x.params[2])):
        return False
    if x.kind in ("map", "reduce"):
        return x.params in _OPERATIONS and _is_small(x)
    return (x.kind in _MOVES or x.kind == "check") and _is_small(x)


def exact(values: list[Any], dtype: Any) -> list[Integer] | None:
    """The values, unless their type would round or wrap them."""
    low, high = _RANGES[dtype]
    return values if all(low <= value <= high for value in values) else None


def _of_constant(x: Tensor) -> list[Integer] | None:
    values = value_of(x).ravel().tolist()
    if x.dtype.kind == "f" and not all(value.is_integer() for value in values):
        return None
    return [*map(int, values)]


def _apply(x: Tensor, args: Sequence[list[Any]]) -> list[Integer] | None:
    """The elements of x, from those of its arguments."""
    if x.kind == "reshape":
        return args[0]
    if x.kind == "check":
        low, high, *_ = x.params
        return args[0] if all(low <= value <= high for value in args[1]) else None
    if x.kind == "reduce":
        width, function = x.args[0].shape[-1], _OPERATIONS[x.params]
        values = args[0][::width]
        for first in range(1, width):
            values = [*map(function, values, args[0][first::width])]
        return exact(values, x.dtype) if x.dtype != F32 or x.params != "add" else None
    if x.kind == "map":
        if x.params == "fmod" and not all(args[1]):
            return None
        columns = [_repeated(*pair, x) for pair in zip(args, x.args, strict=True)]
        return exact([*map(_OPERATIONS[x.params], *columns)], x.dtype)
    ends = np.cumsum([arg.size for arg in x.args])
    places = [np.arange(e - a.size, e).reshape(a.shape) for a, e in zip(x.args, ends, strict=True)]
    flat = [value for each in args for value in each]
    return [flat[place] for place in KINDS[x.kind](x, *places).ravel().tolist()]


def _repeated(values: list[Any], x: Tensor, like: Tensor) -> list[Any]:
    if x.size == like.size:
        return values
    places = np.broadcast_to(np.arange(x.size).reshape(x.shape), like.shape)
    return [values[place] for place in places.ravel().tolist()]


def from_sizes(x: Any) -> list[Integer] | None:
    """The elements of a small array of whole numbers, if they follow from sizes alone."""
    x = constant(x)

    def is_end(tensor: Tensor) -> bool:
        return "sizes" in tensor.kept or tensor.is_constant or not _is_followed(tensor)

    for tensor in ancestors([x], is_end):
        if "sizes" in tensor.kept:
            continue
        found = None
        if tensor.kind == "sizes":
            found = list(tensor.params)
        elif tensor.is_constant:
            found = _of_constant(tensor) if _is_small(tensor) else None
        elif _is_followed(tensor):
            args = [arg.kept["sizes"] for arg in tensor.args]
            found = None if any(each is None for each in args) else _apply(tensor, args)
        tensor.kept["sizes"] = found
    answer: list[Integer] | None = x.kept["sizes"]
    return answer


def sizes_of(x: Any, steps: int = _MOST_STEPS) -> list[Any]:
    """The elements of an array of integers, as sizes. Other values need no other plan."""
    x = constant(x)
    if not x.size:
        return []
    if x.is_constant:
        return [*map(int, value_of(x).ravel().tolist())]
    found = from_sizes(x)
    is_linear = x.kind in _MOVES or (x.kind == "map" and x.params in _ARITHMETIC)
    has_parts = all(_is_small(arg) and arg.dtype.kind == "i" for arg in x.args)
    if found is None and steps and is_linear and has_parts and _is_followed(x):
        found = _apply(x, [sizes_of(arg, steps - 1) for arg in x.args])
    return current.get().integers(x) if found is None else list(found)


def uniform(x: Any) -> Integer | None:
    """The one whole number that fills x, if it follows from sizes alone."""
    x = views.source(constant(x))
    is_cast = x.kind == "map" and x.params == "convert"
    values = from_sizes(views.source(x.args[0]) if is_cast else x)
    values = values and exact(values, x.dtype)
    return values[0] if values and all(value == values[0] for value in values) else None


def known(x: Any) -> Array:
    """The value of x for the arrays that are being planned for. Another value gets another plan."""
    if not isinstance(x, Tensor):
        return np.asarray(x)
    if x.is_constant:
        return value_of(x)
    if not x.size:
        return np.zeros([*map(int, x.shape)], x.dtype)
    if x.dtype != F32 and (values := from_sizes(x)) is not None:
        return np.array([*map(int, values)], x.dtype).reshape(x.shape)
    return current.get().value(x)


def nonzero(mask: Any) -> Tensor:
    """The places of the true elements in the flattened array."""
    mask = constant(mask).astype(BOOL).reshape(size := mask.size)
    if mask.is_constant or not size:
        return constant(np.flatnonzero(known(mask)).astype(INT64))
    step = node("nonzero", None, [mask], (), F32)
    places, count = outputs_of(step, [((size,), INT64), ((), INT64)])
    return node("reached", None, [places], tuple(sizes_of(count)), INT64)
