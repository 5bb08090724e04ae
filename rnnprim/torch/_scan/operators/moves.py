"""The operators that make tensors, or only move elements: views, joins and padding."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .... import _graph as graph
from .. import variables as v
from ..variables import Variable
from .indexing import put_rows

Shape = Sequence[Any]


def _view(x: Variable, shape: Any, *_: Any) -> Variable:
    if not isinstance(shape, tuple):
        raise ValueError("the bits of a tensor are viewed as another type")
    return v.reshape(x, shape)


def _squeeze(x: Variable, dims: Any = None) -> Variable:
    if not x.ndim:
        return x
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = [axis % x.ndim for axis in dims]
    return v.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in axes or n != 1])


def _expand(x: Variable, shape: Shape, **_: Any) -> Variable:
    own = [1] * (len(shape) - x.ndim) + [*x.shape]
    return v.broadcast_to(x, [old if new < 0 else new for old, new in zip(own, shape, strict=True)])


def swap(x: Variable, first: int = 0, second: int = -1) -> Variable:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return v.transpose(x, order)


def _span(length: Any, start: Any, end: Any, step: Any) -> tuple[Any, Any]:
    """The first index of a slice, and how many it has."""

    def clamped(bound: Any) -> Any:
        bound = bound + length if bound < 0 else bound
        return 0 if bound < 0 else length if bound >= length else bound

    start, end = clamped(start or 0), length if end is None else clamped(end)
    return (start, (end - start + step - 1) // step) if end > start else (0, 0)


def cut(x: Variable, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Variable:
    return v.part(x, dim, *_span(x.shape[dim], start, end, step), step)


def select(x: Variable, dim: int, index: Any) -> Variable:
    return _squeeze(v.part(x, dim, index + x.shape[dim] if index < 0 else index, 1), dim)


def _pieces(length: Any, sizes: Any) -> list[tuple[Any, Any]]:
    """The start and the size of each part of a split."""
    if not isinstance(sizes, tuple):
        count = max(int((length + sizes - 1) // sizes), 1)
        sizes = *[sizes] * (count - 1), length - sizes * (count - 1)
    return list(zip([0, *itertools.accumulate(sizes)], sizes, strict=False))


def _split(x: Variable, sizes: Any, dim: int = 0) -> list[Variable]:
    return [v.part(x, dim, *piece) for piece in _pieces(x.shape[dim], sizes)]


def _cat(parts: Sequence[Variable], dim: int = 0) -> Variable:
    """PyTorch lets a tensor of shape (0,) join any."""
    return v.concatenate([each for each in parts if each.shape != (0,)] or parts[:1], dim)


def stack(parts: Sequence[Variable], dim: int = 0) -> Variable:
    return v.concatenate([v.expand_dims(each, dim) for each in parts], dim)


def _positions(x: Variable) -> Variable:
    return Variable(graph.positions(x.value.size).reshape(x.shape))


def put_back(x: Variable, new: Variable, view: Callable[[Variable], Variable]) -> Variable:
    """x after a write of `new` to any view of it."""
    places, flat = v.reshape(view(_positions(x)), [-1]), v.reshape(x, [-1])
    return v.reshape(v.scatter(flat, places, v.reshape(new, [-1]), False), x.shape)


def put_slice(
    x: Variable, new: Variable, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Variable:
    start, count = _span(x.shape[dim], start, end, step)
    if step != 1:
        return put_back(x, new, lambda whole: v.part(whole, dim, start, count, step))
    return v.concatenate([cut(x, dim, 0, start), new, cut(x, dim, start + count)], dim)


def _put_index(x: Variable, new: Variable, dim: int, index: Any) -> Variable:
    index = index + x.shape[dim] if index < 0 else index
    return put_slice(x, v.expand_dims(new, dim % x.ndim), dim, index, index + 1)


def _put_piece(x: Variable, new: Variable, which: int, sizes: Any, dim: int = 0) -> Variable:
    start, count = _pieces(x.shape[dim], sizes)[which]
    return put_slice(x, new, dim, start, start + count)


def _repeat(x: Variable, counts: Shape) -> Variable:
    sizes = [1] * (len(counts) - x.ndim) + [*x.shape]
    x = v.reshape(x, [each for size in sizes for each in (1, size)])
    x = v.broadcast_to(x, [each for pair in zip(counts, sizes, strict=True) for each in pair])
    return v.reshape(x, [count * size for count, size in zip(counts, sizes, strict=True)])


def _roll(x: Variable, shifts: Shape, dims: Shape = ()) -> Variable:
    if not dims:
        return v.reshape(_roll(v.reshape(x, [-1]), shifts, (0,)), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        at = -shift % x.shape[dim]
        x = v.concatenate([cut(x, dim, at), cut(x, dim, 0, at)], dim)
    return x


def pad(x: Variable, widths: Shape, value: Any = None) -> Variable:
    """The pairs of widths start from the last axis. A negative width cuts."""
    filler = v.full((), 0, x.dtype) if value is None else v.cast(value, x.dtype)
    for axis, before, after in zip(range(x.ndim)[::-1], widths[::2], widths[1::2], strict=False):
        parts = [cut(x, axis, -before if before < 0 else 0, after if after < 0 else None)]
        for place, count in (1, after), (0, before):
            if count > 0:
                shape = *x.shape[:axis], count, *x.shape[axis + 1 :]
                parts.insert(place, v.broadcast_to(filler, shape))
        x = v.concatenate(parts, axis)
    return x


def _pad_by(ends: Callable[[Variable, int, Any, bool], Variable]) -> Callable[..., Variable]:
    def apply(x: Variable, widths: Shape) -> Variable:
        if any(width < 0 for width in widths):
            raise ValueError("a padding is negative")
        for axis, left, right in zip(range(x.ndim)[::-1], widths[::2], widths[1::2], strict=False):
            x = v.concatenate([ends(x, axis, left, True), x, ends(x, axis, right, False)], axis)
        return x

    return apply


def _mirrored(x: Variable, axis: int, count: Any, is_first: bool) -> Variable:
    return v.flip(v.part(x, axis, 1 if is_first else x.shape[axis] - 1 - count, count), [axis])


def _repeated(x: Variable, axis: int, count: Any, is_first: bool) -> Variable:
    edge = v.part(x, axis, 0 if is_first else x.shape[axis] - 1, 1)
    return v.broadcast_to(edge, (*x.shape[:axis], count, *x.shape[axis + 1 :]))


def _offsets(rows: Any, columns: Any) -> Any:
    """How far above the diagonal each element of a matrix lies."""
    return graph.positions(columns) - graph.positions(rows)[:, None]


def _triangle(keeps: Any) -> Callable[..., Variable]:
    def apply(x: Variable, diagonal: Any = 0) -> Variable:
        return v.where(keeps(_offsets(*x.shape[-2:]), diagonal), x, x.dtype.type(0))

    return apply


def _diagonal(x: Variable, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Variable:
    x = v.moveaxis(x, (dim1, dim2), (-2, -1))
    *outer, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    count = graph.largest(graph.smallest(rows - row, columns - column), 0)
    flat = v.reshape(x, [*outer, rows * columns])
    return v.part(flat, -1, row * columns + column if count else 0, count, columns + 1)


def _diag_embed(x: Variable, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Variable:
    x = pad(x, (max(offset, 0), max(-offset, 0)))
    is_on = _offsets(x.shape[-1], x.shape[-1]) == offset
    return v.moveaxis(v.where(is_on, v.expand_dims(x, -2), x.dtype.type(0)), (-2, -1), (dim1, dim2))


def _filled(shape: Shape, value: Any) -> Variable:
    return v.broadcast_to(value if isinstance(value, Variable) else v.full((), value), shape)


def _copy(x: Variable, new: Variable, *_: Any) -> Variable:
    if new.ndim > x.ndim:
        new = v.reshape(new, new.shape[new.ndim - x.ndim :])
    return v.broadcast_to(new, x.shape)


def _regrouped(x: Variable, new: Variable, *_: Any) -> Variable:
    return v.reshape(new, x.shape)


def _unpermute(x: Variable, new: Variable, _: int, order: Shape) -> Variable:
    return v.moveaxis(new, tuple(range(x.ndim)), order)


# For the usual views, the base after a write to one: from the base, the new value, which of the
# view's results it replaces, and the view's own arguments. `put_back` serves any other.
INVERSES: dict[str, Callable[..., Variable]] = {
    **dict.fromkeys(["view", "_reshape_alias", "squeeze", "unsqueeze", "alias"], _regrouped),
    "detach": lambda x, new, _: v.detached(new),
    "t": lambda x, new, _: swap(new),
    "transpose": lambda x, new, _, first, second: swap(new, first, second),
    "permute": _unpermute,
    "slice": lambda x, new, _, *where: put_slice(x, new, *where),
    "select": lambda x, new, _, dim, index: _put_index(x, new, dim, index),
    "pick": lambda x, new, _, dim, at: put_rows(x, dim, at, v.expand_dims(new, dim), adds=False),
    "unbind": lambda x, new, which, dim=0: _put_index(x, new, dim, which),
    "split": _put_piece,
    "split_with_sizes": _put_piece,
}
TABLE: dict[str, Callable[..., Any]] = {
    "view _unsafe_view _reshape_alias": _view,
    "squeeze": _squeeze,
    "unsqueeze": v.expand_dims,
    "expand": _expand,
    "alias clone _to_copy": lambda x, *_, **__: x,
    "detach": v.detached,
    "permute": v.transpose,
    "t transpose": swap,
    "flip": v.flip,
    "slice": cut,
    "select": select,
    "unbind": lambda x, dim=0: [select(x, dim, index) for index in range(x.shape[dim])],
    "split split_with_sizes unsafe_split unsafe_split_with_sizes": _split,
    "diagonal": _diagonal,
    "unfold": v.windows,
    "cat": _cat,
    "stack": stack,
    "slice_scatter": put_slice,
    "select_scatter": _put_index,
    "repeat": _repeat,
    "roll": _roll,
    "constant_pad_nd": pad,
    "reflection_pad1d reflection_pad2d": _pad_by(_mirrored),
    "replication_pad1d replication_pad2d": _pad_by(_repeated),
    "tril": _triangle(np.less_equal),
    "triu": _triangle(np.greater_equal),
    "diag_embed": _diag_embed,
    "copy fill": _copy,
    "zeros empty empty_strided _efficientzerotensor": lambda shape, *_, **__: _filled(shape, 0),
    "ones": lambda shape, **_: _filled(shape, 1),
    "full": lambda shape, value, **_: _filled(shape, value),
    "zero zeros_like empty_like": lambda x, **_: _filled(x.shape, 0),
    "ones_like": lambda x, **_: _filled(x.shape, 1),
    "full_like": lambda x, value, **_: _filled(x.shape, value),
    "new_zeros new_empty new_empty_strided": lambda _, shape, *__, **___: _filled(shape, 0),
    "new_ones": lambda _, shape, **__: _filled(shape, 1),
    "new_full": lambda _, shape, value, **__: _filled(shape, value),
    "scalar_tensor": lambda value, **_: value,
}
