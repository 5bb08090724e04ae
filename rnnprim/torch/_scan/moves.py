"""The operators that only move elements: views, joins and indexing. See operators.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._graph import checked, full, scatter
from ..._graph.composites import along

Shape = tuple[int, ...]


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return along(x, dim % x.ndim, slice(start, end, step))


def _split(x: Any, sizes: Any, dim: int = 0) -> list[Any]:
    size = x.shape[dim]
    starts = [*range(0, size, sizes)] if isinstance(sizes, int) else np.cumsum([0, *sizes[:-1]])
    return [_slice(x, dim, a, b) for a, b in zip(starts, [*starts[1:], size], strict=True)]


def _join(shape: Shape, parts: Sequence[Any], dim: int = 0) -> Any:
    return np.concatenate([part for part in parts if part.size] or [full(shape, 0)], dim)


def _put_slice(
    x: Any, new: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """x, with `new` in place of a slice."""
    dim %= x.ndim
    span = range(x.shape[dim])[start:end:step]
    if not span:
        return x
    last = span[-1] + 1
    if step > 1 and len(span) > 1:  # each new element but the last is followed by old ones
        groups = (*x.shape[:dim], len(span) - 1, step, *x.shape[dim + 1 :])
        old = _slice(_slice(x, dim, span[0], span[-1]).reshape(groups), dim + 1, 1)
        head = np.concatenate([np.expand_dims(_slice(new, dim, 0, -1), dim + 1), old], dim + 1)
        head = head.reshape(*x.shape[:dim], -1, *x.shape[dim + 1 :])
        new = np.concatenate([head, _slice(new, dim, -1)], dim)
    return np.concatenate([_slice(x, dim, 0, span[0]), new, _slice(x, dim, last)], dim)


def _put_index(x: Any, new: Any, dim: int, index: int) -> Any:
    index %= x.shape[dim]
    return _put_slice(x, np.expand_dims(new, dim), dim, index, index + 1)


def _repeat(shape: Shape, x: Any, counts: Shape) -> Any:
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    x = x.reshape([each for size in sizes for each in (1, size)])
    pairs = [each for pair in zip(counts, sizes, strict=True) for each in pair]
    return np.broadcast_to(x, pairs).reshape(shape)


def _roll(x: Any, shifts: Shape, dims: Shape = ()) -> Any:
    if not dims:
        return _roll(x.reshape(-1), shifts, (0,)).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = np.concatenate([_slice(x, dim, cut), _slice(x, dim, 0, cut)], dim)
    return x


def _pad(x: Any, widths: Shape, value: Any = 0) -> Any:
    """The pairs of widths start from the last axis. A negative width cuts."""
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * (x.ndim - len(widths) // 2)]
    x = np.pad(x, np.maximum(pairs[::-1], 0), constant_values=value)
    return x[tuple(slice(-min(a, 0), min(b, 0) or None) for a, b in pairs[::-1])]


def _is_place(x: Any, dim: int, index: Any) -> Any:
    """Whether each index names each place of x along `dim`. The places are a new last axis."""
    if index.shape[:dim] + index.shape[dim:][1:] != x.shape[:dim] + x.shape[dim:][1:]:
        raise ValueError(f"indices of shape {index.shape} leave out some lines of {x.shape}")
    places = np.arange(x.shape[dim])
    return checked(index, 0, len(places) - 1, "an index")[..., None] == places


def _gather(x: Any, dim: int, index: Any, **_: Any) -> Any:
    lines = np.expand_dims(np.moveaxis(x, dim, -1), dim % x.ndim)
    return np.sum(np.where(_is_place(x, dim % x.ndim, index), lines, 0), -1)


def _scatter_add(x: Any, dim: int, index: Any, new: Any) -> Any:
    dim, new = dim % x.ndim, new[tuple(map(slice, index.shape))]
    spread = np.where(_is_place(x, dim, index), new[..., None], 0)
    return x + np.moveaxis(np.sum(spread, dim), -1, dim)


def _scatter_one(x: Any, dim: int, index: Any, new: Any) -> Any:
    """One element in each line along `dim`, as in the gradient of `max`."""
    if index.shape[dim := dim % x.ndim] != 1:
        raise ValueError("scatter puts several elements in a line")
    new = new[tuple(map(slice, index.shape))] if np.ndim(new) else new
    return np.where(np.swapaxes(_is_place(x, dim, index), dim, -1)[..., 0], new, x)


def _take(x: Any, dim: int, indices: Any) -> Any:
    return np.take(x, checked(indices, 0, x.shape[dim] - 1, "an index"), dim)


def _only_index(indices: Sequence[Any]) -> tuple[int, Any]:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype.kind != "i":
        raise ValueError("an index is a mask or has tensors for several axes; use where or gather")
    return given[0]


def _index(x: Any, indices: Sequence[Any]) -> Any:
    axis, index = _only_index(indices)
    return np.take(x, index, axis)


def _index_put(x: Any, indices: Sequence[Any], new: Any, accumulate: bool = False) -> Any:
    *skipped, mask = indices
    if mask.dtype == bool and new.size == 1 and all(each is None for each in skipped):
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - len(skipped) - mask.ndim))
        return np.where(mask, x + new.reshape(()) if accumulate else new.reshape(()), x)
    axis, index = _only_index(indices)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    new = np.broadcast_to(new, before + index.shape + after).reshape(*before, -1, *after)
    table, new = np.moveaxis(x, axis, 0), np.moveaxis(new, axis, 0)
    result = scatter(table, index.reshape(-1), new, "add" if accumulate else "copy")
    return np.moveaxis(result, 0, axis)


def _block(size: int, shape: Shape, strides: Shape, offset: int) -> Any:
    """A strided view as slices of `size` elements, once those have been given some shape.

    Gives the view's axes from the outermost in, that shape, and a slice for each of its axes. None
    if there are no such slices, as for a diagonal.
    """
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] != 1, -strides[axis]))
    spans = [(strides[axis], shape[axis]) for axis in order if shape[axis] != 1]
    sizes, slices = [], []
    for stride, count in [*spans, (1, 1)]:
        if not stride or size % stride or offset // stride + count > size // stride or offset < 0:
            return None
        sizes.append(size // stride)
        slices.append(slice(offset // stride, offset // stride + count))
        size, offset = stride, offset % stride
    return order, tuple(sizes), tuple(slices)


def _places(size: int, shape: Shape, strides: Shape, offset: int) -> Any:
    places = offset + np.tensordot(strides, np.indices(shape), 1).astype(np.int64)
    return checked(places, 0, size - 1, "a place in a tensor's memory")


def _in_memory_order(base: Any, layout: Shape) -> tuple[Any, Any]:
    """`base` with its axes from the outermost in, and the order that puts them back."""
    order = sorted(range(base.ndim), key=lambda axis: -layout[axis])
    memory, stride = base.transpose(order), 1
    for axis in reversed(order):
        if base.shape[axis] != 1 and layout[axis] != stride:
            raise ValueError("a tensor with gaps is read or changed through its memory")
        stride *= base.shape[axis]
    return memory, np.argsort(order)


def _read(base: Any, layout: Shape, shape: Shape, strides: Shape, offset: int) -> Any:
    """A view of the memory that `base` fills, with the strides `layout`."""
    memory, _ = _in_memory_order(base, layout)
    shape = tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))
    if (found := _block(base.size, shape, strides, offset)) is None:
        return np.take(memory.reshape(-1), _places(base.size, shape, strides, offset), 0)
    order, sizes, slices = found
    block = memory.reshape(sizes)[slices].reshape([shape[axis] for axis in order])
    return block.transpose(np.argsort(order))


def _write(base: Any, layout: Shape, new: Any, strides: Shape, offset: int) -> Any:
    """`base`, after a write to a view of its memory."""
    memory, back = _in_memory_order(base, layout)
    if (found := _block(base.size, new.shape, strides, offset)) is None:
        places = _places(base.size, new.shape, strides, offset)
        block = scatter(memory.reshape(-1), places.reshape(-1), new.reshape(-1))
    else:
        order, sizes, slices = found
        old = memory.reshape(sizes)
        block = new.transpose(order).reshape(old[slices].shape)
        for axis, span in reversed([*enumerate(slices)]):
            block = _put_slice(old[slices[:axis]], block, axis, span.start, span.stop)
    return block.reshape(memory.shape).transpose(back)


# These take the shape of their result first.
SHAPED_MOVES: dict[str, Callable[..., Any]] = {
    "view _unsafe_view _reshape_alias squeeze unsqueeze": lambda shape, x, *_: x.reshape(shape),
    "cat": _join,
    "repeat": _repeat,
}
MOVES: dict[str, Callable[..., Any]] = {
    "alias detach clone _to_copy expand": lambda x, *_, **__: x,
    "copy fill": lambda _, new, *__: new,
    "permute t": np.transpose,
    "transpose": lambda x, a, b: np.swapaxes(x, a, b) if x.ndim else x,
    "flip": np.flip,
    "slice": _slice,
    "select": lambda x, dim, index: np.take(x, index, dim),
    "unbind": lambda x, dim=0: list(np.moveaxis(x, dim, 0)),
    "split split_with_sizes unsafe_split unsafe_split_with_sizes": _split,
    "stack": np.stack,
    "slice_scatter": _put_slice,
    "select_scatter": _put_index,
    "roll": _roll,
    "constant_pad_nd": _pad,
    "gather": _gather,
    "scatter_add": _scatter_add,
    "scatter.src scatter.value": _scatter_one,
    "embedding": lambda table, indices, *_: _take(table, 0, indices),
    "index_select": lambda x, dim, indices: _take(x, dim, indices.reshape(-1)),
    "index _unsafe_index": _index,
    "index_put _unsafe_index_put": _index_put,
    "read": _read,
    "write": _write,
}
