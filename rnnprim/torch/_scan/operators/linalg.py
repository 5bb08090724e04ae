"""Products of matrices, and small systems of equations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .... import _graph as graph
from .. import variables as v
from ..variables import Variable
from .context import keep, require
from .moves import swap
from .products import matmul

MOST_UNKNOWNS = 32  # the elimination is written out, with a few steps for each


def _product(a: Variable, b: Variable) -> Variable:
    """A vector is a matrix of one row on the left, and of one column on the right."""
    left = a if a.ndim > 1 else v.expand_dims(a, 0)
    right = b if b.ndim > 1 else v.expand_dims(b, 1)
    made = matmul(left, right)
    return made if b.ndim > 1 else v.reshape(made, a.shape[:-1])


def _add_product(start: Variable, a: Variable, b: Variable, beta: Any = 1, alpha: Any = 1) -> Any:
    product = v.scaled(_product(a, b), alpha)
    return v.add(product, v.scaled(start, beta)) if beta else product


def _trilinear(a: Variable, weight: Variable, b: Variable, *axes: Any) -> Variable:
    """As `Bilinear` calls it."""
    if axes[:4] != ((1, 3), (0,), (1, 2), (2, 3)):
        raise ValueError("_trilinear is not that of a bilinear layer")
    outputs, first, second = weight.shape
    halves = matmul(b, swap(v.reshape(weight, [outputs * first, second])))
    terms = v.multiply(v.reshape(keep(halves), [-1, outputs, first]), v.expand_dims(a, 1))
    return v.reshape(v.total(terms, [2]), [-1, outputs])


class _Elimination(NamedTuple):
    solution: Any
    pivots: list[Any]  # with the signs that make their product the determinant

    def is_singular(self) -> Any:
        return functools.reduce(np.logical_or, [pivot == 0 for pivot in self.pivots], np.False_)


def _eliminated(a: Any, b: Any) -> _Elimination:
    """x with a x = b, by Gauss and Jordan with partial pivoting."""
    if (count := int(a.shape[-1])) > MOST_UNKNOWNS:
        raise ValueError(f"a system has more than {MOST_UNKNOWNS} unknowns")
    rest, zero = np.concatenate([a, b], -1), np.float32(0)
    rows, pivots = np.arange(count)[:, None], []
    for done in range(count):
        is_next = rows == done
        if done < count - 1:  # the row with the largest first element changes places with the next
            sizes = np.where(rows < done, np.float32(-1), np.abs(rest[..., :1]))
            best = np.argmax(sizes, -2, keepdims=True)
            is_best = rows == best
            pivot = np.sum(np.where(is_best, rest, zero), -2, keepdims=True)
            rest = np.where(is_best, rest[..., done : done + 1, :], rest)
            pivots.append(np.where(best == done, pivot[..., :1], -pivot[..., :1])[..., 0, 0])
        else:
            pivot = rest[..., done:, :]
            pivots.append(pivot[..., 0, 0])
        pivot = pivot[..., 1:] / pivot[..., :1]
        rest = np.where(is_next, pivot, rest[..., 1:] - rest[..., :1] * pivot)
    return _Elimination(rest, pivots)


def _identity(a: Variable) -> Any:
    return np.broadcast_to(graph.constant(np.eye(int(a.shape[-1]), dtype=np.float32)), a.shape)


def _inverse(a: Variable, check_errors: bool = False) -> Any:
    def rule(g: Any) -> Any:
        turned = made.value.swapaxes(-1, -2)
        return -(turned @ g @ turned)

    found = _eliminated(a.value, _identity(a))
    made: Variable = v.derive(found.solution, (a, rule))
    is_singular = found.is_singular()
    if check_errors:
        require(~is_singular)
    return made, v.derive(is_singular, (a, None))


def _solved(a: Variable, b: Variable, left: bool) -> tuple[Variable, Any]:
    a, b = (a, b) if left else (swap(a, -1, -2), swap(b, -1, -2))
    outer = (a.value[..., 0, 0] + b.value[..., 0, 0]).shape
    a, b = (v.broadcast_to(each, outer + each.shape[-2:]) for each in (a, b))
    columns, trains = b.shape[-1], a.wants or b.wants
    sides = np.concatenate([b.value, _identity(a)], -1) if trains else b.value
    found = _eliminated(a.value, sides)
    solved, is_singular = found.solution, found.is_singular()
    inverse = keep(v.derive(solved[..., columns:], (a, None), (b, None)))

    def of_b(g: Any) -> Any:
        return inverse.value.swapaxes(-1, -2) @ g

    def of_a(g: Any) -> Any:
        return -(of_b(g) @ x.value.swapaxes(-1, -2))

    x = keep(v.derive(solved[..., :columns], (a, of_a), (b, of_b)))
    return x if left else swap(x, -1, -2), is_singular


def _solve(a: Variable, b: Variable, left: bool = True, check_errors: bool = False) -> Any:
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    result, is_singular = _solved(a, v.expand_dims(b, -1) if is_vector else b, left)
    if check_errors:
        require(~is_singular)
    result = v.reshape(result, result.shape[:-1]) if is_vector else result
    return result, None, None, v.derive(is_singular, (a, None))


def _cholesky(a: Variable, upper: bool = False, check_errors: bool = False) -> Any:
    """Column by column. As in PyTorch, it reads one triangle, and its slope is symmetric."""
    count, zero = int(a.shape[-1]), np.float32(0)
    if count > MOST_UNKNOWNS:
        raise ValueError(f"a matrix has more than {MOST_UNKNOWNS} rows")
    rest, columns, has_failed = a.value.swapaxes(-1, -2) if upper else a.value, [], np.False_
    for done in range(count):
        has_failed = has_failed | ~(rest[..., done, 0] > 0)
        column = rest[..., :1] / np.sqrt(rest[..., done : done + 1, :1])
        columns.append(column := np.where(np.arange(count)[:, None] >= done, column, zero))
        rest = rest[..., 1:] - column * column[..., done + 1 :, :].swapaxes(-1, -2)

    def rule(g: Any) -> Any:
        inverse = _eliminated(lower.value, _identity(a)).solution
        inner = np.where(np.tri(count, dtype=bool), lower.value.swapaxes(-1, -2) @ g, zero)
        inner = 0.5 * (inner + np.where(np.eye(count, dtype=bool), zero, inner.swapaxes(-1, -2)))
        return inverse.swapaxes(-1, -2) @ inner @ inverse

    lower: Variable = v.derive(np.concatenate(columns, -1), (a, rule))
    if check_errors:
        require(~has_failed)
    return swap(lower, -1, -2) if upper else lower, v.derive(has_failed, (a, None))


def _solve_triangular(
    a: Variable, b: Variable, upper: bool, left: bool = True, unitriangular: bool = False
) -> Variable:
    count = int(a.shape[-1])
    is_read = np.tri(count, k=-1 if unitriangular else 0, dtype=bool)
    others = np.eye(count, dtype=np.float32) if unitriangular else np.float32(0)
    a = v.where(graph.constant(is_read.T if upper else is_read), a, graph.constant(others))
    return _solved(a, b, left)[0]


def _cholesky_solve(b: Variable, factor: Variable, upper: bool = False) -> Variable:
    """As in PyTorch, it reads one triangle, and both get a slope."""
    below = np.tri(int(factor.shape[-1]), dtype=bool)
    is_read = graph.constant(below.T if upper else below)
    factor = v.derive(np.where(is_read, factor.value, np.float32(0)), (factor, lambda g: g))
    lower = swap(factor, -1, -2) if upper else factor
    return _solved(swap(lower, -1, -2), _solved(lower, b, True)[0], True)[0]


def _log_determinant(a: Variable) -> Any:
    """The sign, and the logarithm of the size."""
    found, zero = _eliminated(a.value, _identity(a)), np.float32(0)
    inverse = keep(v.derive(found.solution, (a, None)))
    sign = functools.reduce(np.multiply, map(np.sign, found.pivots))
    size = functools.reduce(np.add, [np.log(np.abs(pivot)) for pivot in found.pivots])
    is_singular = found.is_singular()
    rule = lambda g: g[..., None, None] * inverse.value.swapaxes(-1, -2)  # noqa: E731
    return (
        v.derive(np.where(is_singular, zero, sign), (a, lambda _: graph.full(a.shape, 0))),
        v.derive(np.where(is_singular, np.float32(-np.inf), size), (a, rule)),
        None,
        None,
    )


def _determinant(a: Variable) -> Any:
    def rule(g: Any) -> Any:
        return (g * made.value)[..., None, None] * inverse.value.swapaxes(-1, -2)

    found = _eliminated(a.value, _identity(a))
    inverse = keep(v.derive(found.solution, (a, None)))
    if a.wants:  # the slope of a singular matrix needs another formula, which the loop has
        require(~found.is_singular())
    product = functools.reduce(np.multiply, found.pivots)
    made: Variable = v.derive(np.where(found.is_singular(), np.float32(0), product), (a, rule))
    return made, None, None


ELIMINATIONS: dict[str, Callable[..., Any]] = {
    "linalg_inv_ex": _inverse,
    "_linalg_solve_ex": _solve,
    "cholesky_solve": _cholesky_solve,
    "_linalg_det": _determinant,
    "_linalg_slogdet": _log_determinant,
    "linalg_cholesky_ex": _cholesky,
    "linalg_solve_triangular": _solve_triangular,
}
TABLE: dict[str, Callable[..., Any]] = {
    **ELIMINATIONS,
    "mm bmm mv dot": _product,
    "addmm baddbmm addmv": _add_product,
    "_trilinear": _trilinear,
    "_linalg_check_errors": lambda info, *_, **__: require(info.value == 0),
}
