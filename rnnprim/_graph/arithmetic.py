"""NumPy's elementwise functions, reductions and products, stated in the primitives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from . import primitives, views
from .folding import OPERATIONS, value_of
from .indexing import axes_of, offers, positions
from .primitives import elementwise, full
from .sizes import Size
from .tensor import BOOL, F32, INT64, Tensor, constant, engine_type

_INT32 = np.dtype(np.int32)
_EXACT_IN_F32 = 2**24  # and so is every integer below it
_MOST_FACTORS = 8  # of a power that is multiplied out, each of which adds a rounding
_ON_BOOLEANS = {  # NumPy's sum of booleans is "or"
    **dict.fromkeys(["add", "maximum"], "bitwise_or"),
    **dict.fromkeys(["multiply", "minimum"], "bitwise_and"),
    "not_equal": "bitwise_xor",
}


def _common_type(*values: Any) -> Any:
    """As in NumPy, a Python number takes the type of the arrays beside it. So does a Size."""
    for value in values:
        if type(value) is float or getattr(value, "dtype", INT64).kind not in "biu":
            return F32
    types = [value.dtype for value in values if hasattr(value, "dtype")]
    dtype = engine_type(np.result_type(*types)) if types else INT64
    return INT64 if dtype == BOOL and any(type(value) in (int, Size) for value in values) else dtype


def _operand(x: Any, dtype: Any) -> Tensor:
    if isinstance(x, int | float | np.generic):
        x = np.array(x, F32) if dtype is F32 else np.array(x).astype(dtype)
    return _astype(constant(x), dtype)


def _fits(x: Any, dtype: Any) -> bool:
    if dtype.kind not in "iu" or type(x) not in (int, Size):
        return True
    return bool(np.iinfo(dtype).min <= x <= np.iinfo(dtype).max)


def _operation(name: str, gives: Any = None) -> Callable[..., Any]:
    """`gives` is the result's type, if not that of the arguments: F32, or BOOL for a comparison."""

    def apply(*args: Any) -> Any:
        if name in OPERATIONS and Tensor not in map(type, args):
            with np.errstate(all="ignore"):
                return np.asarray(OPERATIONS[name](*args), gives)
        dtype = F32 if gives is F32 else _common_type(*args)
        if gives is BOOL and not all(_fits(arg, dtype) for arg in args):
            dtype = INT64
        operation = _ON_BOOLEANS.get(name, name) if dtype is BOOL else name
        operands = [_operand(arg, dtype) for arg in args]
        return elementwise(operation, dtype if gives is None else gives, *operands)

    return apply


def _rounding(name: str) -> Callable[..., Any]:
    return lambda x: elementwise(name, F32, x) if x.dtype is F32 else x


def _bitwise(name: str) -> Callable[..., Any]:
    def apply(x: Any, y: Any) -> Any:
        if (dtype := _common_type(x, y)) is F32:
            raise TypeError("floats have no bitwise operators")
        return elementwise(name, dtype, _operand(x, dtype), _operand(y, dtype))

    return apply


logistic, erf = _operation("logistic", F32), _operation("erf", F32)
float_leaky_relu = _operation("leaky_relu", F32)
for _name in "add", "subtract", "multiply", "maximum", "minimum", "absolute":
    offers(getattr(np, _name))(_operation(_name))
for _name in "floor", "rint":
    offers(getattr(np, _name))(_rounding(_name))
for _name in "divide", "sqrt", "exp", "expm1", "log", "tanh", "sin", "cos", "arctan":
    offers(getattr(np, _name))(_operation(_name, F32))
for _name in "less", "less_equal", "equal", "not_equal":
    offers(getattr(np, _name))(_operation(_name, BOOL))
for _name in "bitwise_and", "bitwise_or", "bitwise_xor":
    offers(getattr(np, _name))(_bitwise(_name))


def _size_beside_an_array(_: Size, ufunc: Any, __: str, *args: Any, **___: Any) -> Any:
    """It is a scalar tensor there. NumPy would make an array of objects."""
    return Tensor.functions[ufunc](*args)


Size.__array_ufunc__ = _size_beside_an_array


@offers(np.where)
def _where(condition: Any, yes: Any, no: Any) -> Tensor:
    dtype = _common_type(yes, no)
    return elementwise("where", dtype, _truth(condition), _operand(yes, dtype), _operand(no, dtype))


@offers("astype")
def _astype(x: Tensor, dtype: Any) -> Tensor:
    """Integers wrap. A float past int32 or int64 gives that type's lowest value, as on x86."""
    if x.dtype is dtype or x.dtype == (dtype := engine_type(dtype)):
        return x
    if dtype == BOOL:
        return elementwise("not_equal", BOOL, x, _operand(0, x.dtype))
    if x.dtype == F32 and dtype.itemsize < 4:
        x = _astype(x, _INT32)
    return elementwise("convert", dtype, x)


def _truth(x: Any) -> Any:
    return _astype(constant(x), BOOL)


def _scalar(x: Any) -> float | None:
    x = constant(x)
    while x.kind == "expand":
        x = x.args[0]
    return float(value_of(x).item()) if x.is_constant and x.size == 1 else None


@offers(np.power)
def _power(x: Any, y: Any) -> Any:
    if (dtype := _common_type(x, y)) is not F32:
        return integer_power(_operand(x, dtype), y)
    x, y, exponent = _operand(x, F32), _operand(y, F32), _scalar(y)
    result: Any
    if exponent in (0.5, -0.5):  # unlike a root, a power of -0 or -inf is positive
        result = np.sqrt(np.where(x == -np.inf, np.inf, x + 0))
        result = result if exponent > 0 else 1 / result
    elif exponent == -1:
        result = 1 / x
    elif exponent is not None and exponent.is_integer() and 0 < exponent <= _MOST_FACTORS:
        result = functools.reduce(np.multiply, [x] * int(exponent))
    else:
        result = elementwise("float_power", F32, x, y)
    return views.expand(result, views.broadcast(x.shape, y.shape))


def integer_power(x: Any, y: Any) -> Any:
    """x ** y in the type of the integers x, rounded towards zero. A whole power is exact."""
    x, y = constant(x), constant(y)
    whole = elementwise("power", INT64, _astype(x, INT64), _astype(y, INT64))
    if y.dtype is F32:
        real = elementwise("real_power", INT64, _astype(x, INT64), y)
        whole = _where(np.floor(y) == y, whole, real)
    return _astype(whole, x.dtype)


def _dividing(name: str, x: Any, y: Any) -> Any:
    dtype = _common_type(x, y)
    x, y = _operand(x, dtype), _operand(y, dtype)
    if dtype is not F32 and not y.is_constant:
        y = primitives.divisor(y)
    elif dtype is not F32 and not value_of(y).all():
        raise ValueError("an integer is divided by zero")
    return elementwise(name, dtype, x, y)


def truncate_divide(x: Any, y: Any) -> Any:
    """The quotient of integers, rounded towards zero."""
    return _dividing("truncate_divide", x, y)


offers(np.fmod)(functools.partial(_dividing, "fmod"))


def _has_wrong_sign(rest: Any, y: Any) -> Any:
    return (rest != 0) & ((rest < 0) != np.less(y, 0))


@offers(np.remainder)
def _remainder(x: Any, y: Any) -> Any:
    rest = _dividing("fmod", x, y)
    if rest.dtype is F32:  # a zero takes the divisor's sign too
        rest = np.where(rest == 0, np.sign(y) * np.float32(0), rest)
    return np.where(_has_wrong_sign(rest, y), rest + y, rest)


@offers(np.floor_divide)
def _floor_divide(x: Any, y: Any) -> Any:
    rest = _dividing("fmod", x, y)
    if rest.dtype is not F32:
        return truncate_divide(x, y) - _has_wrong_sign(rest, y).astype(rest.dtype)
    quotient = np.rint((x - rest) / y) - _has_wrong_sign(rest, y).astype(F32)
    return np.where(np.equal(y, 0), np.divide(x, y), quotient)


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
    np.ceil: lambda x: -np.floor(-x) if x.dtype is F32 else x,
    np.trunc: lambda x: np.where(x < 0, np.ceil(x), np.floor(x)) if x.dtype is F32 else x,
    np.sign: lambda x: np.where(x < 0, -1, np.where(x > 0, 1, x)),
    np.greater: lambda x, y: np.less(y, x),
    np.greater_equal: lambda x, y: np.less_equal(y, x),
    np.isnan: lambda x: np.not_equal(x, x),
    np.isinf: lambda x: np.abs(x) == np.inf,
    np.invert: lambda x: x ^ (True if x.dtype is BOOL else -1),
    np.logical_not: lambda x: ~_truth(x),
    np.logical_and: lambda x, y: _truth(x) & _truth(y),
    np.logical_or: lambda x, y: _truth(x) | _truth(y),
    np.logical_xor: lambda x, y: _truth(x) ^ _truth(y),
}


def _fold(operation: str, rows: Tensor) -> Tensor:
    """In the narrowest type that the kernels have for it."""
    dtype = rows.dtype
    if dtype is F32 or np.can_cast(dtype, _INT32):
        rows = rows if dtype is F32 else rows.astype(_INT32)
        return _astype(primitives.reduce(operation, rows), dtype)
    if operation in ("add", "multiply"):
        return _astype(primitives.reduce(operation, primitives.widened(rows)), dtype)
    result: Tensor = primitives.from_order(
        primitives.reduce(operation, primitives.in_order(rows)), dtype
    )
    return result


def _reduction(operation: str, identity: float) -> Callable[..., Any]:
    """Integers keep their type, and wrap. Booleans are counted."""

    def apply(x: Tensor, axis: Any = None, keepdims: bool = False, initial: Any = None) -> Any:
        axes = sorted(axes_of(range(x.ndim) if axis is None else axis, x.ndim))
        others = [index for index in range(x.ndim) if index not in axes]
        shape = tuple(x.shape[index] for index in others)
        x = _astype(x, INT64) if x.dtype == BOOL and operation in ("add", "multiply") else x
        result: Any
        if count := math.prod(x.shape[index] for index in axes):
            rows = views.reshape(views.permute(x, others + axes), (*shape, count))
            result = _fold(operation, rows)
            result = result if initial is None else getattr(np, operation)(result, initial)
        else:
            result = full(shape, identity if initial is None else initial, x.dtype)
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
    axes = axes_of(range(x.ndim) if axis is None else axis, x.ndim)
    return np.sum(_astype(x, F32), axes, keepdims=keepdims) / math.prod(x.shape[a] for a in axes)


def first_true(found: Any, axis: int, keepdims: bool = False) -> Any:
    """Its place along an axis, or else that axis's length."""
    (axis,) = axes_of(axis, found.ndim)
    size = found.shape[axis]
    places: Any = positions(size).astype(F32 if size < _EXACT_IN_F32 else INT64)  # for speed
    places = _where(found, places.reshape(-1, *[1] * (found.ndim - axis - 1)), size)
    return np.min(places, axis, keepdims=keepdims).astype(INT64)


def _position(extreme: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: Any, axis: int, keepdims: bool = False) -> Any:
        (axis,) = axes_of(axis, x.ndim)
        if not x.shape[axis]:
            raise ValueError(f"axis {axis} is empty, so no element of it is the extreme")
        return first_true((x == extreme(x, axis, keepdims=True)) | np.isnan(x), axis, keepdims)

    return apply


offers(np.argmax)(_position(np.max))
offers(np.argmin)(_position(np.min))


@offers(np.cumsum)
def _cumulative_sum(x: Any, axis: int) -> Any:
    """As in a sum, integers keep their type and booleans are counted."""
    x = _astype(x, INT64) if x.dtype == BOOL else x
    sums: Any = np.moveaxis(x, axis, -1)
    sums = primitives.cumulative_sum(sums) if x.size else sums
    return np.moveaxis(sums, -1, axis)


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
        return np.squeeze(matmul(a, b[:, None], "dots" if precision == "f32" else precision), -1)
    if (dtype := _common_type(a, b)) != F32:
        return np.sum(a[..., None] * b[..., None, :, :], -2).astype(dtype)
    a, b = _astype(a, F32), _astype(b, F32)
    if a.is_constant and not b.is_constant:
        precision = "f32" if precision == "dots" else precision
        return matmul(b.swapaxes(-1, -2), a.swapaxes(-1, -2), precision).swapaxes(-1, -2)
    return primitives.product(a, b, None, precision)
