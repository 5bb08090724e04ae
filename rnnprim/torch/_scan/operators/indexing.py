"""The operators that read or write at the places that a tensor names."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .... import _graph as graph
from .. import variables as v
from ..variables import RowSlopes, Variable

INT64 = np.dtype(np.int64)


def _checked(index: Variable, size: Any, wraps: bool = False) -> Variable:
    """From 0 to size - 1. With `wraps`, a negative index counts from the end."""

    def check(index: Any) -> Any:
        index = graph.checked(index.astype(INT64), -size if wraps else 0, size - 1, "an index")
        return np.where(index < 0, index + size, index) if wraps else index

    return v.apply(check, [], index)


def _flat_places(shape: Sequence[Any], dim: int, index: Variable) -> Variable:
    """Where `gather` would read in a tensor of this shape, counted through all of its elements."""
    dim %= len(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    rest: Any = 0
    for axis, count in enumerate(index.shape):
        if axis != dim and count != 1:
            places = graph.positions(count) * strides[axis]
            rest = rest + places.reshape(count, *[1] * (len(shape) - axis - 1))
    return v.apply(lambda at: at * strides[dim] + rest, [], _checked(index, shape[dim]))


def gather(x: Variable, dim: int, index: Variable, sparse_grad: bool = False) -> Variable:
    return v.take(v.reshape(x, [-1]), _flat_places(x.shape or (1,), dim, index))


def _scatter(
    x: Variable, dim: int, index: Variable, new: Variable, reduce: str | None = None
) -> Variable:
    if reduce not in (None, "add"):
        raise ValueError(f"scatter reduces by {reduce}")
    for axis in range(new.ndim):
        new = v.part(new, axis, 0, index.shape[axis])
    new = v.reshape(v.broadcast_to(v.cast(new, x.dtype), index.shape), [-1])
    places = v.reshape(_flat_places(x.shape or (1,), dim, index), [-1])
    return v.reshape(v.scatter(v.reshape(x, [-1]), places, new, reduce == "add"), x.shape)


def _embedding(
    table: Variable, index: Variable, padding: Any = -1, by_counts: Any = False, sparse: Any = False
) -> Variable:
    if table.wants and (by_counts or sparse):
        raise ValueError("an embedding has a sparse gradient, or scales it by counts")
    index = _checked(index, table.shape[0])
    rows = v.take(table, index)
    if rows.wants and padding >= 0:

        def rule(g: Any) -> RowSlopes:
            return RowSlopes(
                index.value, np.where((index.value == padding)[..., None], np.float32(0), g)
            )

        rows.sources = [(table, rule)]
    return rows


def _index_select(x: Variable, dim: int, index: Variable) -> Variable:
    table = v.moveaxis(x, dim, 0) if dim % x.ndim else x
    return v.moveaxis(v.take(table, _checked(v.reshape(index, [-1]), x.shape[dim])), 0, dim)


def _pick(x: Variable, dim: int, index: Variable) -> Variable:
    """`select`, by a tensor of no axes."""
    return v.take(v.moveaxis(x, dim, 0), _checked(index, x.shape[dim], wraps=True))


def put_rows(x: Variable, dim: int, index: Variable, new: Variable, adds: bool) -> Variable:
    index = _checked(v.reshape(index, [-1]), x.shape[dim], not adds)
    shape = [*x.shape]
    shape[dim] = index.shape[0]
    new = v.moveaxis(v.broadcast_to(v.cast(new, x.dtype), shape), dim, 0)
    return v.moveaxis(v.scatter(v.moveaxis(x, dim, 0), index, new, adds), 0, dim)


class _Indexed:
    """x as a table, with the indexed axes merged into its first, and the row of each index."""

    def __init__(self, x: Variable, indices: Sequence[Variable | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (bool, np.uint8) for index in given.values()):
            raise ValueError("an index is a mask, so the shape depends on data; use where")
        self.axes, self.front = tuple(given), tuple(range(len(given)))
        self.moved = v.moveaxis(x, self.axes, self.front)
        sizes, rest = self.moved.shape[: len(given)], self.moved.shape[len(given) :]
        self.table = v.reshape(self.moved, [math.prod(sizes), *rest])
        rows, *others = (_checked(index, x.shape[axis], True) for axis, index in given.items())
        for index, size in zip(others, sizes[1:], strict=True):
            rows = v.apply(lambda rows, index, size=size: rows * size + index, [], rows, index)
        self.rows = rows
        # The axes of the indices take the place of the indexed ones, if those are neighbours.
        first = self.axes[0] if self.axes[-1] - self.axes[0] < len(given) else 0
        self.places = tuple(range(rows.ndim)), tuple(range(first, first + rows.ndim))

    def read(self) -> Variable:
        return v.moveaxis(v.take(self.table, self.rows), *self.places)

    def write(self, new: Variable, adds: bool) -> Variable:
        shape = self.read().shape
        new = v.reshape(new, new.shape[max(new.ndim - len(shape), 0) :])
        new = v.moveaxis(v.broadcast_to(new, shape), *self.places[::-1])
        rows = v.reshape(self.rows, [-1])
        new = v.reshape(new, [*rows.shape, *self.table.shape[1:]])
        table = v.scatter(self.table, rows, new, adds)
        return v.moveaxis(v.reshape(table, self.moved.shape), self.front, self.axes)


def _index_put(x: Variable, indices: Any, new: Variable, accumulate: bool = False) -> Variable:
    *skipped, mask = indices
    new, is_alone = v.cast(new, x.dtype), all(each is None for each in skipped)
    if mask is not None and mask.dtype == bool and is_alone and new.value.size == 1:
        mask = v.reshape(mask, mask.shape + (1,) * (x.ndim - len(skipped) - mask.ndim))
        new = v.reshape(new, [])
        return v.where(mask, v.add(x, new) if accumulate else new, x)
    return _Indexed(x, indices).write(new, accumulate)


TABLE: dict[str, Callable[..., Any]] = {
    "gather": gather,
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, new: _scatter(x, dim, index, new, "add"),
    "embedding": _embedding,
    "index_select": _index_select,
    "pick": _pick,
    "index_add": lambda x, dim, at, new, alpha=1: put_rows(x, dim, at, v.scaled(new, alpha), True),
    "index_copy index_fill": lambda x, dim, index, new: put_rows(x, dim, index, new, False),
    "index _unsafe_index": lambda x, indices: _Indexed(x, indices).read(),
    "index_put _unsafe_index_put": _index_put,
}
