"""NumPy's functions that rearrange and index, stated in the primitives."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .._runtime.checks import Array
from . import primitives, views
from .folding import value_of
from .sizes import Integer, Shape, Size, present
from .tensor import F32, INT64, Tensor, constant

_MOST_RUNS = 8  # constant indices that form up to this many even runs become slices
_FOLDED_POSITIONS = 1 << 16
_Function = TypeVar("_Function", bound=Callable[..., Any])


def offers(*functions: Any) -> Callable[[_Function], _Function]:
    """Makes a function what these of NumPy do on tensors."""

    def register(function: _Function) -> _Function:
        Tensor.functions |= dict.fromkeys(functions, function)
        return function

    return register


def _integer(value: Any) -> Any:
    return value if type(value) is Size else operator.index(value)


def _integers(values: Any) -> Shape:
    if type(values) is int:
        return (values,)
    if not isinstance(values, tuple | list | range):
        many = hasattr(values, "__iter__") and getattr(values, "shape", None) != ()
        values = values if many else [values]
    return tuple([value if type(value) is int else _integer(value) for value in values])


def positions(count: Integer) -> Tensor:
    """0, 1, ... count - 1. A few of them are a constant, so that arithmetic on them folds."""
    if isinstance(count, int) and count <= _FOLDED_POSITIONS:
        return constant(np.arange(count, dtype=INT64))
    return primitives.arange(count)


def axes_of(given: Any, rank: int) -> tuple[int, ...]:
    axes: list[int] = []
    for axis in (integers := [*map(int, _integers(given))]):
        if not -rank <= axis < rank or axis % rank in axes:
            raise ValueError(f"axes {integers} do not fit an array of {rank} axes")
        axes.append(axis % rank)
    return tuple(axes)


@offers(np.reshape)
def _reshape(x: Tensor, given: Any) -> Tensor:
    shape = _integers(given)
    if unknown := [axis for axis, size in enumerate(shape) if size < 0]:
        before, (mark, *after) = shape[: unknown[0]], shape[unknown[0] :]
        if len(unknown) > 1 or mark != -1 or not (rest := math.prod([*before, *after])):
            raise ValueError(f"an array of shape {x.shape} cannot take the shape {shape}")
        if x.size % rest:
            raise ValueError(f"an array of shape {x.shape} cannot take the shape {shape}")
        shape = *before, x.size // rest, *after
    return views.reshape(x, shape)


@offers(np.transpose)
def _transpose(x: Tensor, axes: Any = None) -> Tensor:
    order = axes_of(reversed(range(x.ndim)) if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"axes {list(order)} do not fit an array of {x.ndim} axes")
    return views.permute(x, order)


@offers(np.swapaxes)
def _swapaxes(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.ndim))
    (first,), (second,) = axes_of(first, x.ndim), axes_of(second, x.ndim)
    order[first], order[second] = second, first
    return views.permute(x, order)


@offers(np.moveaxis)
def _moveaxis(x: Tensor, source: Any, destination: Any) -> Tensor:
    sources, order = axes_of(source, x.ndim), list(range(x.ndim))
    for axis in sources:
        order.remove(axis)
    for place, axis in sorted(zip(axes_of(destination, x.ndim), sources, strict=True)):
        order.insert(place, axis)
    return views.permute(x, order)


def with_ones(shape: Shape, axis: Any) -> Shape:
    """The shape with axes of one element at these places of the result."""
    rank, sizes = len(shape) + len(_integers(axis)), iter(shape)
    axes = axes_of(axis, rank)
    return tuple([1 if index in axes else next(sizes) for index in range(rank)])


@offers(np.expand_dims)
def _expand_dims(x: Tensor, axis: Any) -> Tensor:
    return views.reshape(x, with_ones(x.shape, axis))


@offers(np.squeeze)
def _squeeze(x: Tensor, axis: Any = None) -> Tensor:
    if axis is None:
        return views.reshape(x, views.solid(x.shape))
    axes = axes_of(axis, x.ndim)
    if any(x.shape[index] != 1 for index in axes):
        raise ValueError(f"axes {list(axes)} of shape {x.shape} do not each have one element")
    return views.reshape(x, tuple([size for i, size in enumerate(x.shape) if i not in axes]))


@offers(np.broadcast_to)
def _broadcast_to(x: Tensor, given: Any) -> Tensor:
    shape = _integers(given)
    if any(size < 0 for size in shape) or views.broadcast(x.shape, shape) != shape:
        raise ValueError(f"an array of shape {x.shape} cannot be broadcast to {shape}")
    return views.expand(x, shape)


def _span(item: slice, length: Integer) -> tuple[Integer, Integer, Integer]:
    """The first index, the step and the count of a slice, as Python cuts it."""
    step = 1 if item.step is None else _integer(item.step)
    if not step:
        raise ValueError("a slice's step is 0")
    forwards = step > 0
    low, high = (0, length) if forwards else (-1, length - 1)

    def clamped(bound: Any, default: Integer) -> Any:
        if bound is None:
            return default
        if (bound := _integer(bound)) < 0:
            return low if -bound > length - low else bound + length
        return bound if bound <= high else high

    start = clamped(item.start, low if forwards else high)
    stop = clamped(item.stop, high if forwards else low)
    distance, stride = (stop - start, step) if forwards else (start - stop, -step)
    if distance <= 0:
        return 0, 1, 0
    return (start, 1, 1) if distance <= stride else (start, step, (distance - 1) // stride + 1)


@offers("getitem")
def _getitem(x: Tensor, index: Any) -> Tensor:
    """Integers, slices, None and an ellipsis. Arrays of indices go through `np.take`."""
    items, axis = index if type(index) is tuple else (index,), 0
    spare = x.ndim - len([item for item in items if item is not None and item is not ...])
    if spare < 0:
        raise ValueError(f"an array of shape {x.shape} has too few axes for {index}")
    for item in items:
        if item is None:
            x = _expand_dims(x, axis)
        elif type(item) is slice:
            if not (item.start is item.stop is item.step is None):
                start, step, count = _span(item, x.shape[axis])
                x = views.select(x, axis, start, (step,), (count,))
        elif item is not ...:
            x, axis = _pick(x, axis, _integer(item)), axis - 1
        axis += spare if item is ... else 1
    return x


def _pick(x: Tensor, axis: int, index: Integer) -> Tensor:
    size = x.shape[axis]
    if not -size <= index < size:
        raise ValueError(f"an index is {index}; expected {-size} to {size - 1}")
    return views.select(x, axis, index + size if index < 0 else index, (), ())


@offers(np.flip)
def _flip(x: Tensor, axis: Any) -> Tensor:
    axes = axes_of(axis, x.ndim)
    return x[tuple([slice(None, None, -1 if index in axes else None) for index in range(x.ndim)])]


def windows(x: Tensor, axis: int, count: Integer, taps: Integer, steps: Shape = (1, 1)) -> Tensor:
    """`count` windows along an axis, whose taps are a new last axis.

    `steps` has the distance from one window to the next, and from one tap to the next.
    """
    x = views.select(x, axis, 0, steps, (count, taps))
    return views.permute(x, [*range(axis + 1), *range(axis + 2, x.ndim), axis + 1])


@offers(sliding_window_view)
def _sliding(x: Tensor, window_shape: Any, axis: Any) -> Tensor:
    for size, index in zip(_integers(window_shape), axes_of(axis, x.ndim), strict=True):
        if not 0 < size <= x.shape[index]:
            raise ValueError(f"a window of {size} does not fit an axis of {x.shape[index]}")
        x = windows(x, index, x.shape[index] - size + 1, size)
    return x


@offers(np.concatenate)
def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    parts = [constant(array) for array in arrays]
    (axis,) = axes_of(axis, parts[0].ndim)
    forms = [(each.ndim, each.shape[:axis], each.shape[axis + 1 :]) for each in parts]
    if forms.count(forms[0]) < len(forms):
        shapes = ", ".join([str(each.shape) for each in parts[:8]])
        raise ValueError(f"arrays of shapes {shapes} cannot be joined along axis {axis}")
    if len(dtypes := {each.dtype for each in parts}) > 1:
        parts = [each.astype(np.result_type(*dtypes)) for each in parts]
    return views.concat(parts, axis)


@offers(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    return _concatenate([_expand_dims(constant(array), axis) for array in arrays], axis)


@offers(np.take)
def _take(x: Any, indices: Any, axis: int) -> Tensor:
    x = constant(x)
    (axis,) = axes_of(axis, x.ndim)
    if type(indices) is Size:
        return _pick(x, axis, indices)
    if isinstance(indices, Tensor) and indices.is_constant:
        indices = value_of(indices)
    if not isinstance(indices, Tensor):
        size = x.shape[axis]
        indices = primitives.checked(np.asarray(indices, INT64), -size, size - 1, "an index")
        if not indices.ndim:
            return _pick(x, axis, int(indices))
        if indices.size and (sliced := _take_by_slices(x, indices, axis)) is not None:
            return sliced
    taken = primitives.take(_moveaxis(x, axis, 0), indices := constant(indices))
    return _moveaxis(taken, range(indices.ndim), range(axis, axis + indices.ndim))


def _take_by_slices(x: Tensor, indices: Array, axis: int) -> Tensor | None:
    origin = 0
    if type(size := x.shape[axis]) is int:
        indices = np.where(indices < 0, indices + size, indices)
    elif indices.max() < 0:
        origin = size
    elif indices.min() < 0:
        return None
    differences = [np.diff(indices, axis=index) for index in range(indices.ndim)]
    steps = tuple([int(each.flat[0]) if each.size else 1 for each in differences])
    if all((each == step).all() for each, step in zip(differences, steps, strict=True)):
        return views.select(x, axis, origin + int(indices.flat[0]), steps, indices.shape)
    if indices.ndim > 1:
        return None
    parts: list[Tensor] = []
    first = 0
    while first < len(indices):
        if len(parts) == _MOST_RUNS:
            return None
        rest = differences[0][first:]
        step = int(rest[0]) if len(rest) else 1
        count = 1 + int(np.argmax(np.append(rest != step, True)))
        parts.append(views.select(x, axis, origin + int(indices[first]), (step,), (count,)))
        first += count
    return views.concat(parts, axis)


@offers(np.pad)
def _pad(x: Tensor, widths: Any, mode: str = "constant", constant_values: Any = 0) -> Tensor:
    """`widths` has a pair for each axis. The constant is one value, which may be a tensor."""
    if type(constant_values) in (int, float) and x.dtype is F32:
        constant_values = np.array(constant_values, F32)  # which spares the graph a conversion
    filler = views.reshape(constant(constant_values), ()).astype(x.dtype)
    for axis, (before, after) in enumerate([_integers(pair) for pair in widths]):
        if before < 0 or after < 0:
            raise ValueError(f"a padding of {min(present(before), present(after))} is negative")
        if before or after:
            size = x.shape[axis]
            ends = (
                _beyond(x, axis, *run, mode, filler) for run in [(-before, before), (size, after)]
            )
            x = views.concat([next(ends), x, next(ends)], axis)
    return x


def _beyond(x: Tensor, axis: int, first: Any, count: Any, mode: str, filler: Tensor) -> Tensor:
    """The padding at these places, which all lie before the axis or all after it."""
    size, shape = x.shape[axis], (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if mode == "constant" or not count:
        return views.expand(filler, shape)
    if not size:
        raise ValueError(f"an empty axis cannot be padded in the mode {mode!r}")
    if mode == "edge" or size == 1:
        edge = 0 if first < 0 else size - 1
        return views.expand(views.part(x, axis, edge, edge + 1), shape)
    if mode == "reflect" and count < size:
        return views.select(x, axis, count if first < 0 else size - 2, (-1,), (count,))
    if mode == "wrap" and count <= size:
        return views.select(x, axis, size - count if first < 0 else 0, (1,), (count,))
    places: Any = positions(count) + first
    if mode == "wrap":
        return _take(x, places % size, axis)
    return _take(x, size - 1 - np.abs(places % (2 * size - 2) - (size - 1)), axis)


Tensor.functions |= {np.shape: lambda x: x.shape, np.ndim: lambda x: x.ndim}
