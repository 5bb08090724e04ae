# cython: boundscheck=True, cdivision=False, nonecheck=True, wraparound=True
"""Where tensors lie: buffers, strided places in them, and the buffers' addresses in one arena."""

import bisect
import heapq
import math
import operator

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, fabs

from rnnprim._graph.tensor cimport Node, size_of

cnp.import_array()

# The first bases of a run's table. The inputs, the outputs and the loops' cursors follow.
ABSOLUTE, ARENA, PORTS = 0, 1, 2
LINE = 16  # floats of a cache line, which is also the widest vector

cdef enum:
    MOST_GAPS = 256  # that are tried for one buffer, before it goes to the arena's end


@cython.final
@cython.no_gc
cdef class Buffer:
    """Memory that starts `start` bytes past one of the run's bases.

    A buffer of the arena holds `size` floats, from step `first` to step `last`. A loop's cursor has
    a base of its own, and moves within its `parent`.
    """

    cdef readonly object base, start, roomy
    cdef readonly Py_ssize_t first, last
    cdef public object size
    cdef Buffer parent

    def __cinit__(self, base, start=0, roomy=False, Buffer parent=None):
        self.base, self.start, self.roomy, self.parent = base, start, roomy, parent
        self.size, self.first, self.last = 0, -1, -1


@cython.final
@cython.no_gc
cdef class Place:
    """An array in a buffer. The offset and strides count floats. An axis of 1 has any stride."""

    cdef readonly Buffer buffer
    cdef readonly object offset
    cdef readonly tuple shape, strides
    cdef readonly bint packed  # for the GEMM, so that the last two strides mean nothing

    def __cinit__(self, Buffer buffer, offset, tuple shape, tuple strides, bint packed=False):
        self.buffer, self.offset, self.shape, self.strides = buffer, offset, shape, strides
        self.packed = packed

    @property
    def size(self):
        return size_of(self.shape)

    @property
    def inner_axis(self):
        """The axis along which elements are adjacent, or -1."""
        for axis in reversed(range(len(self.shape))):
            if self.strides[axis] == 1 and self.shape[axis] > 1:
                return axis
        return -1

    @property
    def has_dense_rows(self):
        return self.strides[-1] == 1 or self.shape[-1] == 1

    @property
    def repeats(self):
        """The number of axes along which an element is repeated."""
        axes = range(len(self.shape))
        return len([axis for axis in axes if not self.strides[axis] and self.shape[axis] > 1])

    cpdef Place laid(self, tuple shape, tuple strides, shift=0):
        return Place(self.buffer, self.offset + shift, shape, strides)

    cpdef Place permuted(self, order):
        shape = tuple([self.shape[axis] for axis in order])
        return self.laid(shape, tuple([self.strides[axis] for axis in order]))

    cpdef Place expanded(self, tuple shape):
        if shape == self.shape:
            return self
        own = [0 if self.shape[axis] == 1 else self.strides[axis]
               for axis in range(len(self.shape))]
        return self.laid(shape, (0,) * (len(shape) - len(own)) + tuple(own))

    cpdef Place selected(self, Py_ssize_t axis, start, tuple steps, tuple shape):
        stride = self.strides[axis]
        strides = list(self.strides)
        strides[axis : axis + 1] = [step * stride for step in steps]
        return self.laid(shape, tuple(strides), start * stride)

    cpdef Place reshaped(self, tuple shape):
        """None if no strides give the elements in that shape."""
        runs, (run_strides,) = merged(self.shape, (self.strides,))
        strides, stride, left = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, stride = runs.pop(), run_strides.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        strides.reverse()
        return self.laid(shape, tuple(strides))

    def viewed(self, Node view):
        if view.kind == "select":
            axis, start, steps = view.params
            return self.selected(axis, start, steps, view.shape)
        if view.kind == "permute":
            return self.permuted(view.params)
        return self.expanded(view.shape) if view.kind == "expand" else self.reshaped(view.shape)


cpdef tuple merged(shape, strides, order=None):
    """Without the axes of 1, and with those joined that continue each other in every array.

    With an `order`, it takes those axes alone, in that order.
    """
    cdef list sizes = [], kept = []
    cdef Py_ssize_t axis
    for axis in range(len(shape)) if order is None else order:
        size = shape[axis]
        if size == 1:
            continue
        if kept and continues(strides, kept[-1], axis, size):
            sizes[-1], kept[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            kept.append(axis)
    return sizes, [[each[axis] for axis in kept] for each in strides]


cdef bint continues(strides, Py_ssize_t outer, Py_ssize_t inner, size) except -1:
    for each in strides:
        if each[outer] != each[inner] * size:
            return False
    return True


def order_of(Place place):
    """The axes from the outermost in memory to the innermost. Those that repeat come first."""
    cdef list order = []
    cdef Py_ssize_t axis, index
    for axis in range(len(place.shape)):
        index = axis
        while index and reach(place, order[index - 1]) < reach(place, axis):
            index -= 1
        order.insert(index, axis)
    return order


cdef double reach(Place place, Py_ssize_t axis) except -1:
    cdef double stride = place.strides[axis]
    return fabs(stride) if stride and place.shape[axis] > 1 else INFINITY


def dense(Buffer buffer, tuple shape, order=None):
    strides, stride = [0] * len(shape), 1
    for index in reversed(range(len(shape if order is None else order))):
        axis = index if order is None else order[index]
        strides[axis] = stride
        stride *= shape[axis]
    return Place(buffer, 0, shape, tuple(strides))


def round_up(count, unit):
    return -(-count // unit) * unit


def touch(places, Py_ssize_t time):
    """Notes that the buffers of these places are in use at this step."""
    cdef Place place
    cdef Buffer buffer
    for place in places:
        buffer = place.buffer
        while buffer.parent is not None:
            buffer = buffer.parent
        if buffer.size:
            buffer.first, buffer.last = time if buffer.first < 0 else buffer.first, time


def assign_addresses(buffers, floor):
    """Gives each buffer the lowest free room from byte `floor` on, and returns the arena's size."""
    cdef list live = []  # a heap of each buffer's last step, start and end
    cdef list gaps = [(floor, math.inf)]  # in order, and never adjacent
    cdef Buffer buffer
    cdef Py_ssize_t index
    size, used = floor, [buffer for buffer in buffers if buffer.first >= 0]
    for buffer in sorted(used, key=operator.attrgetter("first")):
        while live and live[0][0] < buffer.first:
            _, start, end = heapq.heappop(live)
            release(gaps, start, end)
        index = first_fit(gaps, 4 * buffer.size)
        buffer.start, end = gaps[index]
        past = buffer.start + 4 * buffer.size
        gaps[index : index + 1] = [(past, end)] if past < end else []
        heapq.heappush(live, (buffer.last, buffer.start, past))
        size = max(size, past)
    return size + 4 * LINE  # so that the last buffer is roomy too


cdef Py_ssize_t first_fit(list gaps, wanted) except -1:
    for index in range(min(len(gaps), <Py_ssize_t>MOST_GAPS)):
        start, end = gaps[index]
        if end - start >= wanted:
            return index
    return len(gaps) - 1


cdef release(list gaps, start, end):
    cdef Py_ssize_t index = bisect.bisect(gaps, (start, end))
    if gaps[index][0] == end:
        end = gaps.pop(index)[1]
    if index and gaps[index - 1][1] == start:
        index -= 1
        start = gaps.pop(index)[0]
    gaps.insert(index, (start, end))


def table_of(shape, places, strides):
    """A step's walk, in bytes, as graph/steps.h lays it out. The buffers have their addresses."""
    cdef Py_ssize_t axis, index, rank = len(shape), size = rank + len(places) * (3 + rank)
    cdef cnp.ndarray table = cnp.PyArray_EMPTY(1, <cnp.npy_intp*>&size, cnp.NPY_INTP, False)
    cdef Py_ssize_t* entry = <Py_ssize_t*>table.data
    cdef Place place
    for axis in range(rank):
        entry[axis] = shape[axis]
    for index in range(len(places)):
        entry, place = <Py_ssize_t*>table.data + rank + index * (3 + rank), places[index]
        entry[0], entry[2] = place.buffer.base, place.buffer.roomy
        entry[1] = <Py_ssize_t>place.buffer.start + 4 * <Py_ssize_t>place.offset
        for axis in range(rank):
            entry[3 + axis] = 4 * <Py_ssize_t>strides[index][axis]
    return table
