"""NumPy's elementwise functions, reductions and products, stated in the primitives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from . import primitives, views
from .folding import OPERATIONS, value_of
from .indexing import axes_of, offers
from .primitives import elementwise, exact, full
from .tensor import BOOL, F32, INT64, Tensor, constant, engine_type

_SCALARS = int, float, np.generic


def _common_type(*values: Any) -> Any:
    """As in NumPy, a Python number takes the type of the arrays beside it."""
    for value in values:
        if type(value) is float or getattr(value, "dtype", INT64).kind not in "biu":
            return F32
    types = [value.dtype for value in values if hasattr(value, "dtype")]
    dtype = engine_type(np.result_type(*types)) if types else INT64
    return INT64 if dtype == BOOL and any(type(value) is int for value in values) else dtype


def _float_operand(x: Any) -> Tensor:
    return constant(np.array(x, F32) if isinstance(x, _SCALARS) else x)


def _operation(name: str, gives: Any = None, grows: bool = False) -> Callable[..., Any]:
    """`gives` is the result's type, if not that of the arguments; an integer one may be `grows`."""

    def apply(*args: Any) -> Any:
        if Tensor not in map(type, args):
            with np.errstate(all="ignore"):
                return np.asarray(OPERATIONS[name](*args), gives)
        if (common := _common_type(*args)) is F32:
            return elementwise(name, F32 if gives is None else gives, *map(_float_operand, args))
        dtype = common if gives is None else gives
        operation = "maximum" if name == "add" and dtype == BOOL else name  # NumPy's is "or"
        result = elementwise(operation, dtype, *map(constant, args))
        return exact(result) if grows else result

    return apply


logistic, erf = _operation("logistic", F32), _operation("erf", F32)
for _name in "add", "subtract", "multiply":
    offers(getattr(np, _name))(_operation(_name, grows=True))
for _name in "maximum", "minimum", "absolute", "floor", "rint":
    offers(getattr(np, _name))(_operation(_name))
for _name in "divide", "sqrt", "exp", "expm1", "log", "tanh":
    offers(getattr(np, _name))(_operation(_name, F32))
for _name in "less", "less_equal", "equal":
    offers(getattr(np, _name))(_operation(_name, BOOL))


@offers(np.where)
def _where(condition: Any, yes: Any, no: Any) -> Tensor:
    return elementwise("where", _common_type(yes, no), *map(constant, (condition, yes, no)))


@offers("astype")
def _astype(x: Any, dtype: Any) -> Any:
    if x.dtype == (dtype := engine_type(dtype)):
        return x
    if dtype == BOOL:
        return np.not_equal(x, 0)
    if dtype == F32 and x.dtype.kind == "i":  # an integer 0 may be held as -0.0
        return elementwise("add", F32, x, constant(np.float32(0)))
    result = elementwise("copy", dtype, np.trunc(x) if x.dtype == F32 else x)
    return result if x.dtype == BOOL or np.can_cast(x.dtype, dtype) else exact(result)


def _truth(x: Any) -> Any:
    return _astype(constant(x), BOOL)


def _scalar(x: Any) -> float | None:
    x = constant(x)
    while x.kind == "expand":
        x = x.args[0]
    return float(value_of(x).item()) if x.is_constant and x.size == 1 else None


@offers(np.power)
def _power(x: Any, y: Any) -> Any:
    dtype, exponent = _common_type(x, y), _scalar(y)
    x, y = _astype(constant(x), F32), constant(y)
    if exponent in (0.5, -0.5):
        result = np.sqrt(x) if exponent > 0 else 1 / np.sqrt(x)
    elif exponent is not None and exponent.is_integer() and 0 < abs(exponent) <= 8:
        result = functools.reduce(np.multiply, [x] * int(abs(exponent)))
        result = result if exponent > 0 else 1 / result
    elif dtype != F32:  # by squaring, which is exact; 2 to the 32nd is out of range anyway
        result, left = np.where(y < 0, np.trunc(1 / x) * x, np.float32(1)), np.abs(y)
        left = np.where(left < 32, left, 30 + left % 2)
        for _ in range(5):
            result, x, left = np.where(left % 2, result * x, result), x * x, left // 2
    else:
        size = np.where((y == 0) | (np.abs(x) == 1), 1.0, np.exp(y * np.log(np.abs(x))))
        signed = np.where(np.floor(y) == y, np.where(np.floor(y / 2) * 2 == y, size, -size), np.nan)
        result = np.where(x < 0, signed, size)
    return _astype(views.expand(result, views.broadcast(x.shape, y.shape)), dtype)


@offers(np.fmod)
def _fmod(x: Any, y: Any) -> Any:
    """Exact for integers. A quotient that was rounded up leaves a rest of the wrong sign."""
    size, unit = np.abs(x), np.abs(y)
    rest = size - np.floor(size / unit) * unit
    rest = np.where(size < unit, size, np.where(rest < 0, rest + unit, rest))
    return _astype(np.where(np.less(x, 0), -rest, rest), _common_type(x, y))


@offers(np.remainder)
def _remainder(x: Any, y: Any) -> Any:
    rest = np.fmod(x, y)
    return rest + np.where((rest != 0) & ((rest < 0) != np.less(y, 0)), y, 0)


@offers(np.log1p)
def _log1p(x: Any) -> Any:
    """The quotient undoes the rounding of 1 + x."""
    above = 1 + x
    return np.where((above == 1) | (above == np.inf), x, np.log(above) * (x / (above - 1)))


@offers(np.clip)
def _clip(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


Tensor.functions |= {
    np.positive: lambda x: x,
    np.negative: lambda x: x * -1,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.ceil: lambda x: -np.floor(-x),
    np.trunc: lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    np.sign: lambda x: np.where(x < 0, -1, np.where(x > 0, 1, x)),
    # No quotient of integers within the limit is near enough to a whole number to round to it.
    np.floor_divide: lambda x, y: _astype(np.floor(x / y), _common_type(x, y)),
    np.greater: lambda x, y: np.less(y, x),
    np.greater_equal: lambda x, y: np.less_equal(y, x),
    np.not_equal: lambda x, y: np.equal(np.equal(x, y), False),
    np.isnan: lambda x: np.not_equal(x, x),
    np.isinf: lambda x: np.abs(x) == np.inf,
    np.logical_not: lambda x: np.equal(x, 0),
    np.logical_and: lambda x, y: np.minimum(_truth(x), _truth(y)),
    np.logical_or: lambda x, y: np.maximum(_truth(x), _truth(y)),
    np.logical_xor: lambda x, y: np.not_equal(_truth(x), _truth(y)),
}


def _on_booleans(logical: Any) -> Callable[..., Any]:
    def apply(*args: Any) -> Any:
        if _common_type(*args) != BOOL:
            raise TypeError("the graph engine has bitwise operators for booleans only")
        return logical(*args)

    return apply


for _bitwise, _logical in [
    (np.invert, np.logical_not),
    (np.bitwise_and, np.logical_and),
    (np.bitwise_or, np.logical_or),
    (np.bitwise_xor, np.logical_xor),
]:
    offers(_bitwise)(_on_booleans(_logical))


def _reduction(operation: str, identity: float) -> Callable[..., Any]:
    grows = operation in ("add", "multiply")

    def apply(x: Tensor, axis: Any = None, keepdims: bool = False, initial: Any = None) -> Any:
        axes = sorted(axes_of(range(x.ndim) if axis is None else axis, x.ndim))
        others = [index for index in range(x.ndim) if index not in axes]
        shape = tuple(x.shape[index] for index in others)
        x = _astype(x, INT64) if x.dtype == BOOL and grows else x
        if count := math.prod(x.shape[index] for index in axes):
            rows: Any = views.reshape(views.permute(x, others + axes), (*shape, count))
            if operation == "add" and x.dtype != F32:  # then no partial sum was rounded
                rows = np.where(exact(primitives.reduce("add", np.abs(rows)))[..., None], rows, 0)
            result = primitives.reduce(operation, rows)
            result = exact(result) if operation == "multiply" else result
        else:
            result = full(shape, identity if initial is None else initial, x.dtype)
        if count and initial is not None:
            result = getattr(np, operation)(result, initial)
        return np.expand_dims(result, axes) if keepdims else result

    return apply


offers(np.sum)(_reduction("add", 0))
offers(np.prod)(_reduction("multiply", 1))
offers(np.max, np.amax)(_reduction("maximum", -np.inf))
offers(np.min, np.amin)(_reduction("minimum", np.inf))
offers(np.any)(lambda x, *args, **named: _reduction("maximum", 0)(_truth(x), *args, **named))
offers(np.all)(lambda x, *args, **named: _reduction("minimum", 1)(_truth(x), *args, **named))


@offers(np.mean)
def _mean(x: Tensor, axis: Any = None, keepdims: bool = False) -> Any:
    total = np.sum(_astype(x, F32), axis, keepdims=keepdims)
    return total / (x.size // max(total.size, 1))


def _position(extreme: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: Any, axis: int, keepdims: bool = False) -> Any:
        (axis,) = axes_of(axis, x.ndim)
        if not (size := x.shape[axis]):
            raise ValueError(f"axis {axis} is empty, so no element of it is the extreme")
        places = np.arange(size).reshape(-1, *[1] * (x.ndim - axis - 1))
        found = (x == extreme(x, axis, keepdims=True)) | np.isnan(x)
        return np.min(np.where(found, places, size), axis, keepdims=keepdims)

    return apply


offers(np.argmax)(_position(np.max))
offers(np.argmin)(_position(np.min))


@offers(np.argsort)
def _argsort(x: Any, axis: int = -1, kind: str = "stable") -> Any:
    order: Any = primitives.argsort(np.moveaxis(x, axis, -1))
    return np.moveaxis(order, -1, axis)


@offers(np.matmul)
def matmul(a: Any, b: Any, precision: str = "f32") -> Any:
    """`a @ b` as a tensor. If one operand is constant, the product runs in that precision."""
    a, b = constant(a), constant(b)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    if a.ndim == 1:
        return np.squeeze(matmul(a[None], b, precision), -1 if b.ndim == 1 else -2)
    if b.ndim == 1:
        return np.squeeze(matmul(a, b[:, None], precision), -1)
    if (dtype := _common_type(a, b)) != F32:
        return np.sum(a[..., None] * b[..., None, :, :], -2).astype(dtype)
    if a.is_constant and not b.is_constant:
        return matmul(b.swapaxes(-1, -2), a.swapaxes(-1, -2), precision).swapaxes(-1, -2)
    return primitives.product(a, b, None, precision)
