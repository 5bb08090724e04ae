# cython: boundscheck=True, cdivision=False, nonecheck=True, wraparound=True
"""NumPy's functions that rearrange and index, stated in the primitives."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from . import primitives
from .folding import value_of
from .tensor import F32, Tensor
from .views import broadcast

from cpython.number cimport PyNumber_Index
from cpython.slice cimport PySlice_GetIndicesEx

from rnnprim._graph cimport views
from rnnprim._graph.tensor cimport Node, constant, size_of

cdef enum:
    MOST_RUNS = 8  # constant indices that form up to this many even runs become slices


def offers(*functions):
    """Makes a function what these of NumPy do on tensors."""

    def register(function):
        Tensor.functions |= dict.fromkeys(functions, function)
        return function

    return register


cdef tuple _integers(values):
    if type(values) is int:
        return (values,)
    if not isinstance(values, (tuple, list, range)):
        many = hasattr(values, "__iter__") and getattr(values, "shape", None) != ()
        values = values if many else [values]
    return tuple([PyNumber_Index(value) for value in values])


cpdef tuple axes_of(given, Py_ssize_t rank):
    cdef list axes = []
    for axis in (integers := _integers(given)):
        if not -rank <= axis < rank or <Py_ssize_t>axis % rank in axes:
            raise ValueError(f"axes {list(integers)} do not fit an array of {rank} axes")
        axes.append(<Py_ssize_t>axis % rank)
    return tuple(axes)


@offers(np.reshape)
def _reshape(Node x, given):
    shape = _integers(given)
    if shape.count(-1) == 1 and (rest := -size_of(shape)) > 0:
        shape = tuple([x.size // rest if size == -1 else size for size in shape])
    if size_of(shape) != x.size or shape and min(shape) < 0:
        raise ValueError(f"an array of shape {x.shape} cannot take the shape {_integers(given)}")
    return views.reshape(x, shape)


@offers(np.transpose)
def _transpose(Node x, axes=None):
    order = axes_of(reversed(range(x.ndim)) if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"axes {list(order)} do not fit an array of {x.ndim} axes")
    return views.permute(x, order)


@offers(np.swapaxes)
def _swapaxes(Node x, first, second):
    order = list(range(x.ndim))
    (first,), (second,) = axes_of(first, x.ndim), axes_of(second, x.ndim)
    order[first], order[second] = second, first
    return views.permute(x, order)


@offers(np.moveaxis)
def _moveaxis(Node x, source, destination):
    sources, order = axes_of(source, x.ndim), list(range(x.ndim))
    for axis in sources:
        order.remove(axis)
    for place, axis in sorted(zip(axes_of(destination, x.ndim), sources, strict=True)):
        order.insert(place, axis)
    return views.permute(x, order)


cpdef tuple with_ones(tuple shape, axis):
    """The shape with axes of one element at these places of the result."""
    rank, sizes = len(shape) + len(_integers(axis)), iter(shape)
    axes = axes_of(axis, rank)
    return tuple([1 if index in axes else next(sizes) for index in range(rank)])


@offers(np.expand_dims)
def _expand_dims(Node x, axis):
    return views.reshape(x, with_ones(x.shape, axis))


@offers(np.squeeze)
def _squeeze(Node x, axis=None):
    if axis is None:
        return views.reshape(x, views.solid(x.shape))
    axes = axes_of(axis, x.ndim)
    if any([x.shape[index] != 1 for index in axes]):
        raise ValueError(f"axes {list(axes)} of shape {x.shape} do not each have one element")
    return views.reshape(x, tuple([size for i, size in enumerate(x.shape) if i not in axes]))


@offers(np.broadcast_to)
def _broadcast_to(Node x, given):
    if broadcast(x.shape, shape := _integers(given)) != shape or shape and min(shape) < 0:
        raise ValueError(f"an array of shape {x.shape} cannot be broadcast to {shape}")
    return views.expand(x, shape)


@offers("getitem")
def _getitem(Node x, index):
    """Integers, slices, None and an ellipsis. Arrays of indices go through `np.take`."""
    cdef tuple items = index if type(index) is tuple else (index,)
    cdef Py_ssize_t start, stop, step, count, axis = 0, spare = x.ndim
    for item in items:
        spare -= item is not None and item is not ...
    if spare < 0:
        raise ValueError(f"an array of shape {x.shape} has too few axes for {index}")
    for item in items:
        if item is None:
            x = _expand_dims(x, axis)
        elif type(item) is slice:
            PySlice_GetIndicesEx(item, x.shape[axis], &start, &stop, &step, &count)
            if count != x.shape[axis] or step != 1:
                x = views.select(x, axis, start if count else 0, (step,), (count,))
        elif item is not ...:
            if not -(size := x.shape[axis]) <= (item := PyNumber_Index(item)) < size:
                raise ValueError(f"an index is {item}; expected {-size} to {size - 1}")
            x, axis = views.select(x, axis, item % size, (), ()), axis - 1
        axis += spare if item is ... else 1
    return x


@offers(np.flip)
def _flip(Node x, axis):
    axes = axes_of(axis, x.ndim)
    return x[tuple([slice(None, None, -1 if index in axes else 1) for index in range(x.ndim)])]


@offers(sliding_window_view)
def _windows(Node x, window_shape, axis):
    for size, index in zip(_integers(window_shape), axes_of(axis, x.ndim), strict=True):
        if not 0 < size <= x.shape[index]:
            raise ValueError(f"a window of {size} does not fit an axis of {x.shape[index]}")
        x = views.select(x, index, 0, (1, 1), (x.shape[index] - size + 1, size))
        x = views.permute(x, [*range(index + 1), *range(index + 2, x.ndim), index + 1])
    return x


@offers(np.concatenate)
def _concatenate(arrays, axis=0):
    parts = [constant(array) for array in arrays]
    (axis,) = axes_of(axis, parts[0].ndim)
    if len({(each.ndim, each.shape[:axis], each.shape[axis + 1 :]) for each in parts}) > 1:
        shapes = ", ".join([str(each.shape) for each in parts[:8]])
        raise ValueError(f"arrays of shapes {shapes} cannot be joined along axis {axis}")
    if len(dtypes := {each.dtype for each in parts}) > 1:
        parts = [each.astype(np.result_type(*dtypes)) for each in parts]
    return views.concat(parts, axis)


@offers(np.stack)
def _stack(arrays, axis=0):
    return _concatenate([_expand_dims(constant(array), axis) for array in arrays], axis)


@offers(np.take)
def _take(x, indices, axis):
    x = constant(x)
    (axis,) = axes_of(axis, x.ndim)
    size = x.shape[axis]
    if isinstance(indices, Tensor) and indices.is_constant:
        indices = value_of(indices)
    if not isinstance(indices, Tensor):
        indices = primitives.checked(np.asarray(indices, np.int64), -size, size - 1, "an index")
        if not indices.ndim:
            return views.select(x, axis, int(indices) % size, (), ())
        indices = np.where(indices < 0, indices + size, indices)
        if indices.size and (sliced := _take_by_slices(x, indices, axis)) is not None:
            return sliced
    taken = primitives.take(_moveaxis(x, axis, 0), indices := constant(indices))
    return _moveaxis(taken, range(indices.ndim), range(axis, axis + indices.ndim))


cdef Node _take_by_slices(Node x, indices, axis):
    differences = [np.diff(indices, axis=index) for index in range(indices.ndim)]
    steps = tuple([int(each.flat[0]) if each.size else 1 for each in differences])
    if all([(each == step).all() for each, step in zip(differences, steps, strict=True)]):
        return views.select(x, axis, int(indices.flat[0]), steps, indices.shape)
    if indices.ndim > 1:
        return None
    parts, first = [], 0
    while first < len(indices):
        if len(parts) == MOST_RUNS:
            return None
        rest = differences[0][first:]
        step = int(rest[0]) if len(rest) else 1
        count = 1 + int(np.argmax(np.append(rest != step, True)))
        parts.append(views.select(x, axis, int(indices[first]), (step,), (count,)))
        first += count
    return views.concat(parts, axis)


@offers(np.pad)
def _pad(Node x, widths, mode="constant", constant_values=0):
    """`widths` has a pair for each axis. The constant is one value, which may be a tensor."""
    if type(constant_values) in (int, float) and x.dtype is F32:
        constant_values = np.array(constant_values, F32)  # which spares the graph a conversion
    filler = views.reshape(constant(constant_values), ()).astype(x.dtype)
    for axis, (before, after) in enumerate([_integers(pair) for pair in widths]):
        if min(before, after) < 0:
            raise ValueError(f"a padding of {min(before, after)} is negative")
        if not (before or after):
            continue
        if mode == "constant":
            shapes = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (before, after)]
            ends = [views.expand(filler, shape) for shape in shapes]
        elif mode == "reflect" and max(before, after) < (size := x.shape[axis]):
            runs = (before, before), (size - 2, after)
            ends = [views.select(x, axis, first if n else 0, (-1,), (n,)) for first, n in runs]
        else:
            places = np.pad(np.arange(x.shape[axis]), (before, after), mode)
            ends = [_take(x, at, axis) for at in (places[:before], places[len(places) - after :])]
        x = views.concat([ends[0], x, ends[1]], axis)
    return x


Tensor.functions |= {np.shape: lambda x: x.shape, np.ndim: lambda x: x.ndim}
