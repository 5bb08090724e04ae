"""Operators that make constants, or rearrange elements in a way that the shapes decide."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..._graph import (
    Tensor,
    constant,
    from_sizes,
    is_fixed,
    known,
    largest,
    listed,
    sizes_of,
    smallest,
)
from ..._graph.composites import along
from ..._graph.indexing import with_ones
from ..graph import DTYPES, type_name
from ..limits import MAX_NODES, extent, growing, positions
from ..scope import Value
from .table import ANY_NUMBER, Flag, Given, Ints, axis_of, define, integer, integers

_TO_THE_END = 2**31 - 1, 2**63 - 1  # in ONNX Runtime, also for a slice that goes backwards


def _lazy_beside(x: Value, numbers: Sequence[Any]) -> Value:
    """x as a tensor if any of these may vary, since NumPy would pin it."""
    return x if is_fixed(numbers) else constant(x)


def _has_one_value(attributes: Mapping[str, Any]) -> None:
    if len(attributes) != 1:
        raise ValueError(f"it has {len(attributes)} values")


@define(check=_has_one_value)
def Constant(
    *,
    value: np.ndarray[Any, Any] | None = None,
    sparse_value: np.ndarray[Any, Any] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    for dtype, given in ("f4", value_float), ("f4", value_floats), ("i8", value_int):
        if given is not None:
            return np.array(given, dtype)
    value = sparse_value if value is None else value
    return np.array(value_ints, np.int64) if value is None else value


@define()
def ConstantOfShape(shape: Value, /, *, value: np.ndarray[Any, Any] | None = None) -> Value:
    return Expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


def _exact_count(start: Value, limit: Value, delta: Value) -> Value:
    """ceil((limit - start) / delta), in which no rounding loses or adds an element."""
    span = limit - start
    back = span - limit
    lost = (limit - (span - back)) - (start + back)  # Knuth's sum of two
    return span // delta + np.ceil((span % delta + lost) / delta)


@define()
def Range(start: Value, limit: Value, delta: Value, /, *, stash_type: int = 1) -> Value:
    """Floats come from adding delta again and again, as in ONNX Runtime."""
    given = start, limit, delta = [x.reshape(()) for x in (start, limit, delta)]
    if start.dtype.kind != "f" or all(from_sizes(x) for x in given):
        first, end, step = (sizes_of(x)[0] for x in given)
        if not step:
            raise ValueError("its delta is 0")
        return (positions(largest(-((first - end) // step), 0)) * step + first).astype(start.dtype)
    if any(type(x) is Tensor for x in given):
        count = integer(_exact_count(constant(start), limit, delta).astype(np.int64))
    else:
        count = math.ceil((known(limit).item() - known(start).item()) / known(delta).item())
    terms = np.where(positions(largest(count, 0)) == 0, start, constant(delta))
    return np.cumsum(terms, 0)


@define()
def Shape(x: Value, /, *, start: int = 0, end: int | None = None) -> Value:
    return listed(sizes := x.shape[start:end], (len(sizes),))


@define()
def Size(x: Value, /) -> Value:
    return listed((x.size,), ())


@define(since=5)
def Reshape(x: Value, shape: Value, /, *, allowzero: Flag = 0) -> Value:
    sizes = [size if size or allowzero else x.shape[i] for i, size in enumerate(integers(shape))]
    if any(size < -1 for size in sizes):
        raise ValueError(f"the shape {sizes} has a negative size")
    if allowzero and not x.size and 0 in sizes and -1 in sizes:  # as if each 0 were a 1
        sizes[sizes.index(-1)] = extent(x.shape) // -extent(sizes)
    return _lazy_beside(x, sizes).reshape(sizes)


@define()
def Flatten(x: Value, /, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@define()
def Squeeze(x: Value, /, axes: Given = None) -> Value:
    return np.squeeze(x, tuple({axis_of(axis, x.ndim) for axis in integers(axes)}) or None)


@define()
def Unsqueeze(x: Value, /, axes: Given) -> Value:
    return x.reshape(with_ones(x.shape, integers(axes)))


@define()
def Transpose(x: Value, /, *, perm: Ints | None = None) -> Value:
    return np.transpose(x, perm)


@define()
def Expand(x: Value, shape: Value, /) -> Value:
    return _expanded(x, integers(shape))


def _expanded(x: Value, shape: Sequence[Any]) -> Value:
    pairs = itertools.zip_longest(x.shape[::-1], shape[::-1], fillvalue=1)
    sizes = [old if new == 1 else new for old, new in pairs][::-1]
    return np.broadcast_to(growing(x, sizes), sizes)


@define()
def Tile(x: Value, repeats: Value, /) -> Value:
    for axis, count in zip(range(x.ndim), integers(repeats), strict=True):
        before, (size, *after) = x.shape[:axis], x.shape[axis:]
        copies = _expanded(np.expand_dims(x, axis), [*before, count, size, *after])
        x = copies.reshape(*before, count * size, *after)
    return x


@define()
def Concat(first: Value, /, *rest: Value, axis: int) -> Value:
    """As in ONNX Runtime, a part that adds nothing need not fit the others."""
    parts, axis = [first, *rest], axis_of(axis, first.ndim)
    beside = [x.shape[:axis] + x.shape[axis + 1 :] for x in parts]
    if beside.count(beside[0]) < len(parts):
        parts = [x for x in parts if x.ndim != first.ndim or x.shape[axis]] or [first]
    return np.concatenate(parts, axis)


@define(outputs=ANY_NUMBER)
def Split(
    x: Value, /, split: Given = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Value]:
    axis, count = axis_of(axis, x.ndim), num_outputs or outputs
    length, sizes = x.shape[axis], integers(split, MAX_NODES)
    if not sizes and 0 < count <= MAX_NODES:  # equal parts, of which the last may be shorter
        size = -(-length // count)
        sizes = [size] * (count - 1) + [length - size * (count - 1)]
    if sum(sizes) != length or any(size < 0 for size in sizes):
        raise ValueError(f"an axis of {length} cannot be split into parts of {sizes!s:.80}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [along(_lazy_beside(x, sizes), axis, slice(*pair)) for pair in bounds]


def _axes(given: Given, count: int, rank: int) -> list[int]:
    axes = [axis_of(axis, rank) for axis in (range(count) if given is None else integers(given))]
    if len(set(axes)) != count or len(axes) != count:
        raise ValueError(f"it has the axes {axes}; expected {count} distinct ones")
    return axes


@define()
def Slice(
    x: Value, /, starts: Given, ends: Given, axes: Given = None, steps: Given = None
) -> Value:
    firsts, pasts, index = integers(starts), integers(ends), [slice(None)] * x.ndim
    strides, numbers = integers(steps) or [1] * len(firsts), _axes(axes, len(firsts), x.ndim)
    for axis, start, end, step in zip(numbers, firsts, pasts, strides, strict=True):
        if step < 0:  # a start before the first element is that element
            start, end = max(start, -x.shape[axis]), None if end in _TO_THE_END else end
        index[axis] = slice(start, end, step)
    return _lazy_beside(x, [*firsts, *pasts, *strides])[tuple(index)]


@define(since=2)
def Pad(
    x: Value,
    /,
    pads: Given,
    value: Given = None,
    axes: Given = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    counts, widths = integers(pads), [(0, 0)] * x.ndim
    x, rank = _lazy_beside(x, counts), x.ndim if axes is None else len(integers(axes))
    numbers = _axes(axes, rank, x.ndim)
    for axis, before, after in zip(numbers, counts[:rank], counts[rank:], strict=True):
        size = x.shape[axis]
        if size + before + after < 0:
            raise ValueError(f"an axis of {size} cannot be padded by {before} and {after}")
        if before >= 0 and after >= 0:
            widths[axis] = before, after
            continue
        x = along(x, axis, slice(max(-before, 0), max(size + min(after, 0), 0)))
        ahead = min(max(before, 0), size + before + after)
        widths[axis] = ahead, size + before + after - ahead - x.shape[axis]
    x = growing(x, [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)])
    if mode != "constant":
        return np.pad(x, widths, mode)
    if type(value) is Tensor:
        return np.pad(constant(x), widths, constant_values=value if value.size else 0)
    filler = np.ravel(value)[0] if value is not None and np.size(value) else 0
    return np.pad(x, widths, constant_values=filler) if x.ndim else x


@define()
def Trilu(x: Value, k: Value | None = None, /, *, upper: Flag = 1) -> Value:
    rows, columns = x.shape[-2:]
    diagonal = smallest(largest(0 if k is None else integer(k), -rows), columns)
    edge = growing(positions(rows)[:, None] + diagonal, x.shape)
    kept = edge <= positions(columns) if upper else edge >= positions(columns)
    return np.where(kept, x, np.zeros((), x.dtype))


@define()
def EyeLike(x: Value, /, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    if dtype is not None and f"tensor({type_name(dtype)})" not in DTYPES:
        raise ValueError(f"it cannot give the type {type_name(dtype)}")
    is_one: Any = constant(positions(columns)) - positions(rows)[:, None] == k
    return is_one.astype(x.dtype if dtype is None else DTYPES[f"tensor({type_name(dtype)})"])
