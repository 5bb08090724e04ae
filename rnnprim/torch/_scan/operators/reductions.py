"""The operators that fold, accumulate or order the elements along some axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .... import _graph as graph
from ...._graph import composites
from .. import variables as v
from ..variables import F32, Variable
from .context import keep, require
from .indexing import gather
from .moves import cut, pad
from .products import weighted_sum

Axes = tuple[int, ...]
_ZERO = F32.type(0)
_MOST_PICKED = 4  # up to so many of the largest are picked one by one, and more come from a sort


def _axes(x: Variable, dim: Any) -> Axes:
    """No axis at all means every one. A tensor of no axes takes 0 and -1."""
    if dim is None or dim == () or not x.ndim:
        return tuple(range(x.ndim))
    return tuple(axis % x.ndim for axis in (dim if isinstance(dim, tuple) else [dim]))


def _dropped(x: Variable, axes: Axes, keepdim: bool) -> Variable:
    return x if keepdim else v.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes])


def _reduction(function: Callable[[Variable, Axes], Variable]) -> Callable[..., Variable]:
    """`function` keeps the axes."""

    def apply(x: Variable, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Variable:
        return _dropped(keep(function(x, _axes(x, dim))), _axes(x, dim), keepdim)

    return apply


def _plain(function: Any) -> Callable[..., Variable]:
    return _reduction(lambda x, axes: v.derive(function(x.value, axes, keepdims=True), (x, None)))


def _sum(x: Variable, axes: Axes) -> Variable:
    return (len(axes) == 1 and weighted_sum(x, axes[0])) or v.total(x, axes)


def _count(x: Variable, axes: Axes) -> Any:
    return math.prod(x.shape[axis] for axis in axes)


def _over(x: Variable, count: Any) -> Variable:
    return v.apply(lambda x: x / count, [lambda g, *_: g / count], x)


def mean(x: Variable, axes: Axes) -> Variable:
    return _over(v.total(x, axes), _count(x, axes))


def _extreme(function: Any) -> Callable[[Variable, Axes], Variable]:
    """Equal extremes share the slope."""

    def apply(x: Variable, axes: Axes) -> Variable:
        def rule(g: Any) -> Any:
            is_it = (x.value == made.value) | np.isnan(x.value)
            return np.where(is_it, g / np.sum(is_it.astype(F32), axes, keepdims=True), _ZERO)

        made: Variable = v.derive(function(x.value, axes, keepdims=True), (x, rule))
        return made

    return apply


def _place(function: Any) -> Callable[..., Variable]:
    def apply(x: Variable, dim: int | None = None, keepdim: bool = False) -> Variable:
        if dim is None or not x.ndim:
            place = function(x.value.reshape(-1), 0).reshape([1] * x.ndim if keepdim else [])
        else:
            place = function(x.value, dim, keepdims=keepdim)
        return v.derive(place, (x, None))

    return apply


def _positions(x: Variable, dim: int) -> Any:
    return graph.positions(x.shape[dim]).reshape(-1, *[1] * (x.ndim - dim % x.ndim - 1))


def _first_extreme(function: Any, where: Any) -> Callable[..., list[Variable]]:
    def apply(x: Variable, dim: int, keepdim: bool = False) -> list[Variable]:
        if not x.ndim:
            return [x, v.full((), 0)]
        place = keep(_place(where)(x, dim, True))
        value = v.derive(
            function(x.value, dim, keepdims=True),
            (x, lambda g: np.where(_positions(x, dim) == place.value, g, _ZERO)),
        )
        return [_dropped(each, _axes(x, dim), keepdim) for each in (value, place)]

    return apply


def _order(x: Any, dim: int, descending: bool) -> Any:
    """Stable, with NaN as the largest."""
    if not descending:
        return np.argsort(x, dim, kind="stable")
    return np.flip(x.shape[dim] - 1 - np.argsort(np.flip(x, dim), dim, kind="stable"), dim)


def _sort(x: Variable, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    order = keep(v.derive(_order(x.value, dim, descending), (x, None)))
    return gather(x, dim, order), order


def _picked(x: Variable, count: int, dim: int, largest: bool) -> Any:
    """The places of the few largest or smallest elements."""
    positions, size = _positions(x, dim), x.shape[dim]
    values = x.value if largest else -x.value
    is_nan, is_left, places = np.isnan(values), np.True_, []
    for _ in range(count):
        top = np.max(np.where(is_left & ~is_nan, values, F32.type(-np.inf)), dim, keepdims=True)
        ranks = np.where(values == top, positions, 3 * size)
        ranks = np.where(is_nan, positions + (-size if largest else size), ranks)
        place = np.min(np.where(is_left, ranks, 3 * size), dim, keepdims=True)
        places.append(
            np.where(place < 0, place + size, np.where(place < size, place, place - size))
        )
        is_left = is_left & (positions != places[-1])
    return np.concatenate(places, dim)


def _top(x: Variable, count: Any, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    if x.dtype == F32 and 0 < count <= _MOST_PICKED:
        places = _picked(x, int(count), dim, largest)
    else:
        places = composites.along(_order(x.value, dim, largest), dim % x.ndim, slice(count))
    order = keep(v.derive(places, (x, None)))
    return gather(x, dim, order), order


def _multinomial(weights: Variable, noise: Variable, count: Any) -> Any:
    """The first to arrive in a race whose times are exponential, as PyTorch draws it."""
    values = weights.value
    require((values >= 0) & (values < np.inf))
    require(np.max(values, -1) > 0)
    speeds = v.detached(v.divide(weights, noise))
    return _place(np.argmax)(speeds, -1, True) if count == 1 else _top(speeds, count)[1]


def _variance(x: Variable, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    axes = _axes(x, dim)
    centred = v.subtract(x, keep(mean(x, axes)))
    count = _count(x, axes) - (1 if correction is None else correction)
    squares = v.total(v.multiply(centred, centred), axes)
    return _dropped(keep(_over(squares, count if count > 0 else 0)), axes, keepdim)


def _deviation(*args: Any, **named: Any) -> Variable:
    """Unlike a square root's, its slope at 0 is 0."""
    rule = lambda g, z, _: np.where(z == 0, _ZERO, g / (2 * z))  # noqa: E731
    return v.apply(np.sqrt, [rule], _variance(*args, **named))


def _with_mean(function: Any) -> Callable[..., Any]:
    def apply(x: Variable, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
        return function(x, dim, correction, keepdim), _reduction(mean)(x, dim, keepdim)

    return apply


def norm(x: Variable, order: float, axes: Axes) -> Variable:
    if math.isinf(order):
        sizes = v.apply(np.abs, [lambda g, _, x: g * np.sign(x)], x)
        return _extreme(np.max if order > 0 else np.min)(sizes, axes)
    if order == 0:
        return v.derive(np.sum((x.value != 0).astype(F32), axes, keepdims=True), (x, None))

    def rule(g: Any) -> Any:
        if order == 1:
            return g * np.sign(x.value)
        if order == 2:
            return x.value * np.where(made.value == 0, _ZERO, g / made.value)
        share = np.sign(x.value) * (np.abs(x.value) / made.value) ** (order - 1)
        return np.where((x.value == 0) | (made.value == 0), _ZERO, g * share)

    powers = x.value * x.value if order == 2 else np.abs(x.value) ** order
    made: Variable = v.derive(np.sum(powers, axes, keepdims=True) ** (1 / order), (x, rule))
    return made


def _vector_norm(x: Variable, order: float = 2, *args: Any, **named: Any) -> Variable:
    return _reduction(lambda x, axes: norm(x, order, axes))(x, *args, **named)


def _log_sum_exp(x: Variable, axes: Axes) -> Variable:
    value = composites.log_sum_exp(x.value, axes, True)
    made: Variable = v.derive(value, (x, lambda g: g * np.exp(x.value - made.value)))
    return made


def softmax(x: Variable, dim: int, *_: Any) -> Variable:
    def rule(g: Any) -> Any:
        return made.value * (g - np.sum(g * made.value, axes, keepdims=True))

    axes = _axes(x, dim)
    made: Variable = v.derive(composites.softmax(x.value, axes), (x, rule))
    return made


def safe_softmax(x: Variable, dim: int, *_: Any) -> Variable:
    """Zeros for a row in which all is masked."""
    is_masked = v.derive(np.max(x.value, dim, keepdims=True) == -np.inf, (x, None))
    return v.where(is_masked, _ZERO, keep(softmax(v.where(is_masked, _ZERO, x), dim)))


def _log_softmax(x: Variable, dim: int, *_: Any) -> Variable:
    def rule(g: Any) -> Any:
        return g - np.exp(made.value) * np.sum(g, axes, keepdims=True)

    axes = _axes(x, dim)
    made: Variable = v.derive(composites.log_softmax(x.value, axes), (x, rule))
    return made


def _cumulative_sum(x: Variable, dim: int, dtype: Any = None) -> Variable:
    def rule(g: Any) -> Any:
        return np.flip(np.cumsum(np.flip(g, dim), dim), dim)

    return v.derive(np.cumsum(x.value, dim), (x, rule)) if x.ndim else x


def _cumulative_product(x: Variable, dim: int, dtype: Any = None) -> Variable:
    """Each pass doubles how far back an element reaches. Nothing is divided, so zeros are fine."""
    reach, one = 1, v.full((), 1, x.dtype)
    while x.ndim and reach < x.shape[dim]:
        widths = (0, 0) * (x.ndim - dim % x.ndim - 1) + (reach, 0)
        x, reach = v.multiply(x, pad(cut(x, dim, 0, -reach), widths, one)), 2 * reach
    return x


def _product(x: Variable, axes: Axes) -> Variable:
    def rule(g: Any) -> Any:
        is_zero = x.value == 0
        others = np.where(is_zero, F32.type(1), x.value)
        zeros = np.sum(is_zero.astype(F32), axes, keepdims=True) - is_zero.astype(F32)
        return np.where(zeros > 0, _ZERO, g * np.prod(others, axes, keepdims=True) / others)

    return v.derive(np.prod(x.value, axes, keepdims=True), (x, rule))


def _all(x: Any, *args: Any, **named: Any) -> Any:
    return np.all(x.astype(bool), *args, **named)


def _any(x: Any, *args: Any, **named: Any) -> Any:
    return np.any(x.astype(bool), *args, **named)


TABLE: dict[str, Callable[..., Any]] = {
    "sum": _reduction(_sum),
    "mean": _reduction(mean),
    "prod": _reduction(_product),
    "amax max.default": _reduction(_extreme(np.max)),
    "amin min.default": _reduction(_extreme(np.min)),
    "any _is_any_true": _plain(_any),
    "all _is_all_true": _plain(_all),
    "logsumexp": _reduction(_log_sum_exp),
    "max.dim": _first_extreme(np.max, np.argmax),
    "min.dim": _first_extreme(np.min, np.argmin),
    "argmax": _place(np.argmax),
    "argmin": _place(np.argmin),
    "var.correction": _variance,
    "std.correction": _deviation,
    "var_mean.correction": _with_mean(_variance),
    "std_mean.correction": _with_mean(_deviation),
    "linalg_vector_norm": _vector_norm,
    "_softmax": softmax,
    "_safe_softmax": safe_softmax,
    "_log_softmax": _log_softmax,
    "cumsum": _cumulative_sum,
    "cumprod": _cumulative_product,
    "sort": _sort,
    "topk": _top,
    "race": _multinomial,
    "check": lambda condition: require(condition.value),
}
