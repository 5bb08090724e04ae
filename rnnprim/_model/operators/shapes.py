"""Operators that make constants, or rearrange elements in a way that the shapes decide."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..._graph import MAX_INTEGER, Tensor, constant, known
from ..._graph.composites import along
from ..._graph.indexing import with_ones
from ..limits import MAX_NODES, growing, positions
from ..scope import Value
from .table import ANY_NUMBER, Flag, Ints, axis_of, define, integer, integers, is_wide


def _has_one_value(attributes: Mapping[str, Any]) -> None:
    if len(attributes) != 1:
        raise ValueError(f"it has {len(attributes)} values")


@define(check=_has_one_value)
def Constant(
    *,
    value: np.ndarray[Any, Any] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    for dtype, given in ("f4", value_float), ("f4", value_floats), ("i8", value_int):
        if given is not None:
            return np.array(given, dtype)
    return np.array(value_ints, np.int64) if value is None else value


@define()
def ConstantOfShape(shape: Value, /, *, value: np.ndarray[Any, Any] | None = None) -> Value:
    return Expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@define()
def Range(start: Value, limit: Value, delta: Value, /, *, stash_type: int = 1) -> Value:
    first, end, step = (known(x.reshape(())).item() for x in (start, limit, delta))
    count = math.ceil((end - first) / step) if type(step) is float else -((first - end) // step)
    return (first + positions(max(count, 0)) * step).astype(start.dtype)


@define()
def Shape(x: Value, /, *, start: int = 0, end: int | None = None) -> Value:
    return np.array(x.shape[start:end], np.int64)


@define()
def Size(x: Value, /) -> Value:
    return np.array(x.size, np.int64)


@define(since=5)
def Reshape(x: Value, shape: Value, /, *, allowzero: Flag = 0) -> Value:
    sizes = [size if size or allowzero else x.shape[i] for i, size in enumerate(integers(shape))]
    if min(sizes, default=0) < -1:
        raise ValueError(f"the shape {sizes} has a negative size")
    return x.reshape(sizes)


@define()
def Flatten(x: Value, /, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@define()
def Squeeze(x: Value, /, axes: Value = None) -> Value:
    return np.squeeze(x, tuple(integers(axes)) or None)


@define()
def Unsqueeze(x: Value, /, axes: Value) -> Value:
    return x.reshape(with_ones(x.shape, integers(axes)))


@define()
def Transpose(x: Value, /, *, perm: Ints | None = None) -> Value:
    return np.transpose(x, perm)


@define()
def Expand(x: Value, shape: Value, /) -> Value:
    pairs = itertools.zip_longest(x.shape[::-1], integers(shape)[::-1], fillvalue=1)
    sizes = [old if new == 1 else new for old, new in pairs][::-1]
    return np.broadcast_to(growing(x, sizes), sizes)


@define()
def Tile(x: Value, repeats: Value, /) -> Value:
    for axis, count in zip(range(x.ndim), integers(repeats), strict=True):
        before, (size, *after) = x.shape[:axis], x.shape[axis:]
        copies = np.array([*before, count, size, *after])
        x = Expand(np.expand_dims(x, axis), copies).reshape(*before, count * size, *after)
    return x


@define()
def Concat(first: Value, /, *rest: Value, axis: int) -> Value:
    parts = [first, *rest]
    if any(type(x) is Tensor for x in parts) and any(map(is_wide, parts)):
        parts = [np.array(integers(x), x.dtype).reshape(x.shape) for x in parts]
    return np.concatenate(parts, axis)


@define(outputs=ANY_NUMBER)
def Split(
    x: Value, /, split: Value = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Value]:
    axis, count = axis_of(axis, x.ndim), num_outputs or outputs
    length, sizes = x.shape[axis], integers(split, MAX_NODES)
    if not sizes and 0 < count <= MAX_NODES:  # equal parts, of which the last may be shorter
        size = -(-length // count)
        sizes = [size] * (count - 1) + [length - size * (count - 1)]
    if sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"an axis of {length} cannot be split into parts of {sizes!s:.80}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [along(x, axis, slice(*pair)) for pair in bounds]


def _axes(given: Value, count: int, rank: int) -> list[int]:
    axes = [axis_of(axis, rank) for axis in (range(count) if given is None else integers(given))]
    if len(set(axes)) != count or len(axes) != count:
        raise ValueError(f"it has the axes {axes}; expected {count} distinct ones")
    return axes


@define()
def Slice(
    x: Value, /, starts: Value, ends: Value, axes: Value = None, steps: Value = None
) -> Value:
    starts, ends, index = integers(starts), integers(ends), [slice(None)] * x.ndim
    steps, axes = integers(steps) or [1] * len(starts), _axes(axes, len(starts), x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # A start before the first element is that element, also when going backwards.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


@define(since=2)
def Pad(
    x: Value,
    /,
    pads: Value,
    value: Value = None,
    axes: Value = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    pads, widths = integers(pads), [(0, 0)] * x.ndim
    axes = _axes(axes, x.ndim if axes is None else axes.size, x.ndim)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        size = x.shape[axis]
        if size + before + after < 0 or max(before, after) > MAX_INTEGER:
            raise ValueError(f"an axis of {size} cannot be padded by {before} and {after}")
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
def Trilu(x: Value, k: Value = None, /, *, upper: Flag = 1) -> Value:
    rows, columns = x.shape[-2:]
    diagonal = min(max(0 if k is None else integer(k), -rows), columns)
    edge = growing(positions(rows)[:, None] + diagonal, x.shape)
    kept = edge <= positions(columns) if upper else edge >= positions(columns)
    return np.where(kept, x, np.zeros((), x.dtype))


# Sequences are tuples, so a loop that changes one is unrolled.


@define()
def SequenceEmpty(*, dtype: int = 1) -> Value:
    return ()


@define()
def SequenceConstruct(first: Value, /, *rest: Value) -> Value:
    return first, *rest


@define()
def SequenceLength(sequence: Value, /) -> Value:
    return np.array(len(sequence), np.int64)


@define()
def SequenceAt(sequence: Value, position: Value, /) -> Value:
    return sequence[integer(position)]


@define()
def SequenceInsert(sequence: Value, x: Value, position: Value = None, /) -> Value:
    place = len(sequence) if position is None else integer(position)
    if not isinstance(sequence, tuple) or abs(place) > len(sequence):
        raise ValueError(f"position {place} is not in a sequence of {len(sequence)}")
    return *sequence[:place], x, *sequence[place:]


@define()
def SplitToSequence(
    x: Value, split: Value = None, /, *, axis: int = 0, keepdims: Flag = 1
) -> Value:
    if split is not None and split.ndim:
        return tuple(Split(x, split, axis=axis, outputs=0))
    axis, size = axis_of(axis, x.ndim), 1 if split is None else integer(split)
    if size < 1 or x.shape[axis] > size * MAX_NODES:
        raise ValueError(f"an axis of {x.shape[axis]} cannot be split into parts of {size}")
    keeps = keepdims or split is not None
    starts = range(0, x.shape[axis], size)
    return tuple(along(x, axis, slice(i, i + size) if keeps else i) for i in starts)


@define()
def ConcatFromSequence(sequence: Value, /, *, axis: int, new_axis: Flag = 0) -> Value:
    if not isinstance(sequence, tuple):
        raise ValueError("its input is not a sequence")
    first = growing(sequence[0], [sum(x.size for x in sequence)])
    return (np.stack if new_axis else np.concatenate)([first, *sequence[1:]], axis)
