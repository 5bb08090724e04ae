"""Operators whose indices may come at run time. Every index is checked."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ..._graph import (
    Tensor,
    checked,
    constant,
    from_sizes,
    full,
    is_fixed,
    known,
    nonzero,
    scatter,
    uniform,
)
from ..._graph.composites import along
from ..._runtime.checks import Array
from ..limits import growing, positions
from ..scope import Value
from .table import Flag, Given, axis_of, define, integer, total

Reduction = Literal["none", "add", "mul", "max", "min"]
_OPERATIONS = {"none": "copy", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _indices(given: Value) -> Value:
    if given.dtype.kind not in "iu":
        raise ValueError(f"its indices are {given.dtype}; expected integers")
    return known(given) if type(given) is Tensor and given.is_constant else given


def _from_start(indices: Value, size: int) -> Value:
    indices = checked(indices, -size, size - 1, "an index").astype(np.int64)
    return np.where(indices < 0, indices + size, indices)


def _counting(size: int, axis: int, rank: int) -> Value:
    """Each element's own place along an axis."""
    return positions(size).reshape(size, *[1] * (rank - axis - 1))


def _flat(coordinates: Sequence[Value], shape: Sequence[int]) -> Value:
    """The places, in a flattened array of this shape, of elements with these coordinates."""
    terms = [each * math.prod(shape[axis + 1 :]) for axis, each in enumerate(coordinates)]
    return total(sorted(terms, key=lambda term: type(term) is not Tensor))


def _places(x: Value, indices: Value, axis: int) -> Value:
    """Those in the flattened x of the elements that `indices` picks along an axis."""
    axis, pairs = axis_of(axis, x.ndim), list(zip(indices.shape, x.shape, strict=False))
    if indices.ndim != x.ndim or any(a > b for i, (a, b) in enumerate(pairs) if i != axis):
        raise ValueError(f"indices of shape {indices.shape} do not fit an array of shape {x.shape}")
    coordinates = [_counting(size, index, x.ndim) for index, size in enumerate(indices.shape)]
    coordinates[axis] = _from_start(_indices(indices), x.shape[axis])
    return _flat(coordinates, x.shape)


def _rows(x: Value, indices: Value, batch: int) -> tuple[Value, Value]:
    """x as a table, and the rows of it that the last axis of `indices` names."""
    depth = batch + indices.shape[-1]
    fits = 0 <= batch < indices.ndim and depth <= x.ndim
    if not fits or indices.shape[:batch] != x.shape[:batch]:
        raise ValueError(f"indices of shape {indices.shape} do not fit an array of shape {x.shape}")
    coordinates = [_counting(x.shape[axis], axis, indices.ndim - 1) for axis in range(batch)]
    coordinates += [_from_start(indices[..., i], n) for i, n in enumerate(x.shape[batch:depth])]
    table = x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])
    if depth == batch:  # no index at all picks a whole part
        first = _flat(coordinates, x.shape[:depth]) if batch else 0
        return table, full(indices.shape[:-1], 0, np.int64) + first
    return table, _flat(coordinates, x.shape[:depth])


@define()
def Gather(x: Value, indices: Value, /, *, axis: int = 0) -> Value:
    is_lazy = type(indices) is Tensor
    if is_lazy and not indices.ndim and indices.dtype.kind == "i" and (size := from_sizes(indices)):
        return along(constant(x), axis_of(axis, x.ndim), size[0])
    return np.take(constant(x) if is_lazy else x, _indices(indices), axis_of(axis, x.ndim))


@define()
def GatherElements(x: Value, indices: Value, /, *, axis: int = 0) -> Value:
    return Gather(x.reshape(x.size), _places(x, indices, axis))


@define()
def GatherND(x: Value, indices: Value, /, *, batch_dims: int = 0) -> Value:
    x = constant(x) if type(indices) is Tensor else x
    return Gather(*_rows(x, _indices(indices), batch_dims))


@define()
def ScatterElements(
    x: Value, indices: Value, updates: Value, /, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    if updates.shape != indices.shape:
        raise ValueError(f"updates have shape {updates.shape}, but indices {indices.shape}")
    table, rows, updates = (a.reshape(a.size) for a in (x, _places(x, indices, axis), updates))
    return scatter(table, rows, updates, _OPERATIONS[reduction]).reshape(x.shape)


@define()
def ScatterND(
    x: Value, indices: Value, updates: Value, /, *, reduction: Reduction = "none"
) -> Value:
    indices = _indices(indices)
    table, rows = _rows(x, indices, 0)
    if updates.shape != rows.shape + table.shape[1:]:
        raise ValueError(f"updates have shape {updates.shape}, but indices {indices.shape}")
    lead = x.shape[: indices.shape[-1]]
    is_plain = reduction == "none" and rows.size and is_fixed(lead)
    if is_plain and type(rows) is not Tensor and (box := _box(rows.ravel(), lead)):
        sizes = [span.stop - span.start for span in box]
        return _paste(x, box, updates.reshape(*sizes, *table.shape[1:]), 0)
    updates = updates.reshape(rows.size, *table.shape[1:])
    return scatter(table, rows.reshape(rows.size), updates, _OPERATIONS[reduction]).reshape(x.shape)


def _box(rows: Array, shape: Sequence[int]) -> list[slice] | None:
    """The slices that pick these places of a flattened array in order, if there are any."""
    first, last = np.unravel_index(rows[0], shape), np.unravel_index(rows[-1], shape)
    box = [slice(int(low), int(high) + 1) for low, high in zip(first, last, strict=True)]
    if math.prod(max(span.stop - span.start, 0) for span in box) != rows.size:
        return None
    return box if np.array_equal(np.ravel(_flat(np.ogrid[tuple(box)], shape)), rows) else None


def _paste(x: Value, box: list[slice], patch: Value, axis: int) -> Value:
    if axis == len(box):
        return patch
    span = box[axis]
    before, after = along(x, axis, slice(span.start)), along(x, axis, slice(span.stop, None))
    return np.concatenate([before, _paste(along(x, axis, span), box, patch, axis + 1), after], axis)


@define(outputs=2)
def TopK(
    x: Value, /, k: Given, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1
) -> list[Value]:
    axis, count = axis_of(axis, x.ndim), integer(k)
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, but the axis has {x.shape[axis]} elements")
    if count == 1 and largest:
        return [way(x, axis, keepdims=True) for way in (np.max, np.argmax)]
    x = constant(x)
    if largest:  # NaN is the largest of all, and of equal values the first comes first
        order = np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
        order = x.shape[axis] - 1 - along(order, axis, slice(count))
    else:
        order = along(np.argsort(x, axis, kind="stable"), axis, slice(count))
    return [GatherElements(x, order, axis=axis), order]


@define()
def OneHot(indices: Value, depth: Value, values: Value, /, *, axis: int = -1) -> Value:
    axis, size = axis_of(axis, indices.ndim + 1), integer(depth.astype(np.int64))
    indices = np.expand_dims(growing(indices, [*indices.shape, size]).astype(np.int64), axis)
    off, on = values
    is_hot = np.where(indices < 0, indices + size, indices) == _counting(size, axis, indices.ndim)
    return np.where(is_hot, on, off)


@define()
def ReverseSequence(
    x: Value, lengths: Value, /, *, batch_axis: Flag = 1, time_axis: Flag = 0
) -> Value:
    x = np.moveaxis(x, (time_axis, batch_axis), (0, 1))
    steps, rows, *rest = x.shape
    if lengths.shape == (rows,) and (length := uniform(lengths)) is not None and length == steps:
        return np.moveaxis(x[::-1], 0, time_axis)
    lengths = checked(lengths.reshape(rows), 0, steps, "a sequence's length")
    times = growing(positions(steps)[:, None], [steps, rows])
    places = np.where(times < lengths, lengths - 1 - times, times) * rows + positions(rows)
    return np.moveaxis(Gather(x.reshape(steps * rows, *rest), places), 0, time_axis)


@define()
def NonZero(x: Value, /) -> Value:
    """As in ONNX Runtime, a scalar counts as a vector."""
    places: Value = nonzero(x)
    coordinates = []
    for size in x.shape[:0:-1]:
        whole = places // (size or 1)
        coordinates.append(places - whole * size)
        places = whole
    return np.stack([places, *coordinates[::-1]])


@define()
def Compress(x: Value, condition: Value, /, *, axis: int | None = None) -> Value:
    if condition.ndim != 1:
        raise ValueError(f"its condition has shape {condition.shape}; expected one axis")
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, axis_of(axis, x.ndim))
    return np.take(constant(x), nonzero(constant(condition)[: x.shape[axis]]), axis)
