"""Does the first product of a model of characters or phonemes once, for each symbol."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from . import views
from .folding import is_zero
from .layout import LINE
from .primitives import checked, elementwise, full, product, take
from .sizes import Shape, same, same_shape
from .tensor import F32, INT64, Tensor, node

_MOST_HOPS = 16  # from a product to the table that its rows come from
# Tables are worth this many times the room of their weights, up to this many floats.
_MOST_GROWTH, _MOST_FLOATS = 8, 1 << 20


def by_tables(a: Tensor, b: Tensor) -> Tensor | None:
    """a · b for a constant matrix b, if a consists of rows from a small table.

    table[indices] · b = (table · b)[indices]. Where each row of a joins several, as the windows of
    a convolution do, each has a table of its own, and the result is the sum of their rows.
    """
    found = _looked_up(a, a.ndim - 1, _MOST_HOPS)
    if found and len(found[0]) <= len(b):
        return take(product(found[0], b), found[1][..., 0])
    if not found and a.kind == "reshape":
        found = _looked_up(a.args[0], a.args[0].ndim - 1, _MOST_HOPS)
    if not found:
        return None
    (symbols, width), (depth, columns) = found[0].shape, b.shape
    count, spare = divmod(depth, width)
    is_small = symbols <= _MOST_GROWTH * width and count * symbols * columns <= _MOST_FLOATS
    if spare or min(width, columns) < LINE or not is_small:
        return None
    tables = product(found[0], views.reshape(b, (count, width, columns)))
    indices = views.reshape(found[1], (*a.shape[:-1], count))
    return node("lookup", None, [tables, indices], (*a.shape[:-1], columns), F32)


def _without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _looked_up(x: Tensor, axis: int, hops: int) -> tuple[Tensor, Tensor] | None:
    """A constant matrix whose rows x has along the axis, and their indices, which are in range."""
    if not (hops and x.ndim and x.args) or x.dtype is not F32 or type(x.shape[axis]) is not int:
        return None
    source, shape = x.args[0], _without(x.shape, axis)
    if x.kind in ("map", "concat"):
        return _with_constants(x, axis, hops)
    if x.kind == "take" and source.is_constant and source.ndim == 2 and axis == x.ndim - 1:
        numbers: Any = checked(x.args[1], -len(source), len(source) - 1, "an index")
        return source, np.where(numbers < 0, numbers + len(source), numbers).reshape(shape)
    earlier = _axis_before(x, axis)
    if earlier is None or not (found := _looked_up(source, earlier, hops - 1)):
        return None
    table, indices = found
    if x.kind == "take":
        return table, take(indices, x.args[1])
    if x.kind == "select":
        cut, first, steps = x.params
        return table, views.select(indices, cut, first, steps, shape[cut : cut + len(steps)])
    if x.kind == "permute":
        return table, views.permute(indices, x.params)
    return table, views.reshape(indices, shape)


def _axis_before(x: Tensor, axis: int) -> int | None:
    """The axis of its source that x shows whole as this one, if x only moves elements."""
    source = x.args[0]
    if x.kind == "permute":
        return int(x.params[axis])
    if x.kind in ("select", "take"):
        cut, made = x.params[0] if x.kind == "select" else 0, x.ndim - source.ndim + 1
        return axis if axis < cut else axis - made + 1 if axis >= cut + made else None
    for earlier in range(source.ndim) if x.kind == "reshape" else ():
        inner = (math.prod(each.shape[at + 1 :]) for each, at in ((x, axis), (source, earlier)))
        if same(source.shape[earlier], x.shape[axis]) and same(*inner):
            return earlier
    return None


def _with_constants(x: Tensor, axis: int, hops: int) -> tuple[Tensor, Tensor] | None:
    """Through a padding with zeros, or elementwise work that is the same for every row."""
    varying = [arg for arg in x.args if not views.source(arg).is_constant]
    if len(varying) != 1 or (rows := varying[0]).ndim != x.ndim:
        return None
    if not (found := _looked_up(rows, axis, hops - 1)):
        return None
    (table, indices), others = found, [arg for arg in x.args if arg is not rows]
    if x.kind == "concat":
        if x.params == axis or not all(map(is_zero, others)):
            return None
        parts = {arg: full(_without(arg.shape, axis), len(table), INT64) for arg in others}
        indices = views.concat([parts.get(arg, indices) for arg in x.args], x.params)
        return views.concat([table, full((1, table.shape[1]), 0)], 0), indices
    small = {arg: views.source(arg) if views.source(arg).size == 1 else arg for arg in others}
    shapes = (_without(views.with_rank(arg, x.ndim).shape, axis) for arg in small.values())
    if not (same_shape(rows.shape, x.shape) and all(same(math.prod(each), 1) for each in shapes)):
        return None
    args = [
        views.reshape(small[arg], (small[arg].size,)) if arg in small else table for arg in x.args
    ]
    return elementwise(x.params, F32, *args), indices
