"""Threaded copies between arrays of any strides and element types, and weights to s8."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int32_t
from libc.stdlib cimport llabs

from rnnprim._core.base.arrays cimport view_of
from rnnprim._core.base.kernels cimport (
    RP_PANEL, divide_up, rp_block, rp_kernels, rp_round_up, rp_s8_matrix,
)
from rnnprim._core.base.targets cimport active_kernels
from rnnprim._core.base.team cimport parallel_for, threads_for

cnp.import_array()

cdef enum:
    ELEMENT_COST = 16  # moving an element takes about as long as this many f32 operations
    BAND = 64  # a matrix is dealt out in multiples of this, so that threads share few cache lines
    MAX_AXES = 64  # NumPy's


cdef struct CopyAxis:
    Py_ssize_t size, to, source  # the strides are in bytes


cdef struct Copy:
    const rp_kernels* kernels
    rp_view to, source  # only their data and formats
    int rank
    CopyAxis axes[MAX_AXES]  # fastest first; the kernel takes the first two
    int cut  # the axis along which tasks are cut
    Py_ssize_t share  # of that axis, for each task


cdef void add_axis(Copy* copy, CopyAxis axis) noexcept nogil:
    """Keeps the axes in the order of the target's memory."""
    cdef int place = copy.rank
    if axis.size == 1:
        return
    while place and llabs(copy.axes[place - 1].to) > llabs(axis.to):
        copy.axes[place] = copy.axes[place - 1]
        place -= 1
    copy.axes[place] = axis
    copy.rank += 1


cdef void simplify(Copy* copy) noexcept nogil:
    """Joins axes that continue each other, and gives the kernel the fastest one of each side."""
    cdef CopyAxis* axes = copy.axes
    cdef int i, last = 0
    for i in range(1, copy.rank):
        if (axes[i].to == axes[last].to * axes[last].size
                and axes[i].source == axes[last].source * axes[last].size):
            axes[last].size *= axes[i].size
        else:
            last += 1
            axes[last] = axes[i]
    for i in range(min(copy.rank, last + 1), 2):
        axes[i] = CopyAxis(1, 0, 0)
    copy.rank = max(last + 1, 2)
    for i in range(2, copy.rank):
        if 0 < llabs(axes[i].source) < min(llabs(axes[0].source), llabs(axes[1].source)):
            axes[1], axes[i] = axes[i], axes[1]


cdef void copy_axes(const Copy* copy, const CopyAxis* axes, int rank, char* to,
                    char* source) noexcept nogil:
    cdef const CopyAxis* outer = &axes[rank - 1]
    cdef rp_view a, b
    cdef Py_ssize_t i
    if rank > 2:
        for i in range(outer.size):
            copy_axes(copy, axes, rank - 1, to + i * outer.to, source + i * outer.source)
    else:
        a = rp_view(to, outer.size, axes[0].size, outer.to, axes[0].to, copy.to.format)
        b = rp_view(source, a.rows, a.columns, outer.source, axes[0].source, copy.source.format)
        copy.kernels.convert(&a, &b)


cdef void copy_share(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef Copy copy = (<Copy*>context)[0]
    cdef CopyAxis* cut = &copy.axes[copy.cut]
    cdef Py_ssize_t first = index * copy.share
    cut.size = min(copy.share, cut.size - first)
    copy_axes(&copy, copy.axes, copy.rank, copy.to.data + first * cut.to,
              copy.source.data + first * cut.source)


cdef void run_copy(Copy* copy, int threads) noexcept nogil:
    """Cuts the slowest axis that gives the threads even shares, or else the longest."""
    cdef int i
    simplify(copy)
    copy.kernels, copy.cut = active_kernels(), 0
    for i in range(1, copy.rank):
        if copy.axes[i].size >= min(copy.axes[copy.cut].size, threads * (BAND if i == 1 else 4)):
            copy.cut = i
    cdef Py_ssize_t size = copy.axes[copy.cut].size
    copy.share = rp_round_up(divide_up(size, threads), BAND if copy.cut < 2 else 1)
    parallel_for(copy_share, copy, divide_up(size, copy.share), threads)


cdef void convert_matrix(const rp_view* to, const rp_view* source, bint serial) noexcept nogil:
    cdef Copy copy
    if not to.rows or not to.columns:
        return
    copy.to, copy.source, copy.rank = to[0], source[0], 0
    add_axis(&copy, CopyAxis(to.columns, to.column_stride, source.column_stride))
    add_axis(&copy, CopyAxis(to.rows, to.row_stride, source.row_stride))
    run_copy(&copy, 1 if serial else threads_for(<double>to.rows * to.columns * ELEMENT_COST))


def convert(cnp.ndarray to not None, cnp.ndarray source not None, float multiplier=1,
            float shift=0):
    """Copies one array to another. An 8-bit one holds round(value * multiplier + shift)."""
    cdef Copy copy
    cdef int i
    if not cnp.PyArray_SAMESHAPE(to, source):
        raise ValueError("the arrays differ in shape")
    if not to.size:
        return
    view_of(to, &copy.to)
    view_of(source, &copy.source)
    copy.to.format.multiplier = copy.source.format.multiplier = multiplier
    copy.to.format.shift = copy.source.format.shift = shift
    copy.rank = 0
    for i in reversed(range(to.ndim)):
        add_axis(&copy, CopyAxis(to.shape[i], to.strides[i], source.strides[i]))
    cdef int threads = threads_for(<double>to.size * ELEMENT_COST)
    with nogil:
        run_copy(&copy, threads)


def aligned_bytes(Py_ssize_t size):
    """Uninitialized int8 that starts a cache line, so that no vector is stored across two."""
    cdef cnp.ndarray room = np.empty(size + 63, np.int8)
    cdef Py_ssize_t start = -<size_t>room.data & 63
    return room[start : start + size]


def find_largest(cnp.ndarray weights not None):
    """The largest magnitude in each output channel of (inputs, gates, units) weights, or NaN."""
    cdef Py_ssize_t gate, units = weights.shape[2]
    cdef float[:, ::1] largest = np.zeros((weights.shape[1], rp_round_up(units, RP_PANEL)), "f4")
    cdef rp_view view
    for gate in range(largest.shape[0]):
        view_of(weights[:, gate], &view)
        with nogil:
            active_kernels().find_largest(&largest[gate, 0], &view)
    return np.asarray(largest)[:, :units]


cdef struct Writing:
    const rp_kernels* kernels
    rp_view source  # the first gate of the first matrix
    Py_ssize_t directions, gates, layer_stride, direction_stride, gate_stride
    rp_s8_matrix to  # likewise
    Py_ssize_t matrix_bytes, gate_bytes
    const float* multipliers
    Py_ssize_t width  # of a gate's sums and multipliers
    Py_ssize_t bands, band  # each gate is cut into tasks of this many columns
    float* largest  # the magnitude that each task found


cdef void write_band(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const Writing* w = <Writing*>context
    cdef Py_ssize_t first = index % w.bands * w.band, gate = index // w.bands % w.gates
    cdef Py_ssize_t matrix = index // w.bands // w.gates
    cdef rp_s8_matrix to = w.to
    to.columns = min(w.band, to.columns - first)
    to.data += matrix * w.matrix_bytes + gate * w.gate_bytes
    to.data += first // to.block * to.stride if to.block else first
    to.column_sums += (matrix * w.gates + gate) * w.width + first
    cdef rp_view source = rp_block(&w.source, 0, first, w.source.rows, to.columns)
    source.data += matrix // w.directions * w.layer_stride
    source.data += matrix % w.directions * w.direction_stride + gate * w.gate_stride
    w.largest[index] = w.kernels.write_s8(
        &to, &source, w.multipliers + gate * w.width + first if w.multipliers else NULL
    )


def write_s8(signed char[::1] to, cnp.ndarray weights not None, multipliers, Py_ssize_t block):
    """Writes ldigo weights as s8, dense or with a `block` as ldgOI{block}o4i.

    Floats take `multipliers`, (gates, units). Returns the sums, and the largest float's magnitude.
    """
    cdef Writing w
    cdef Py_ssize_t layers, inputs, units
    cdef float[:, ::1] padded
    layers, w.directions, inputs, w.gates, units = (<object>weights).shape
    w.width = rp_round_up(units, BAND)
    sums = np.zeros((layers, w.directions, w.gates, w.width), np.int32)
    if not weights.size:
        return sums[..., :units], 0.0
    view_of(weights[0, 0, :, 0], &w.source)
    w.layer_stride, w.direction_stride, _, w.gate_stride, _ = (<object>weights).strides
    w.to = rp_s8_matrix(<char*>&to[0], units, block, w.gates * units, NULL)
    w.to.column_sums = <int32_t*>cnp.PyArray_DATA(sums)
    w.gate_bytes, w.matrix_bytes = units, inputs * w.gates * units
    if block:
        w.to.stride = rp_round_up(inputs, 4) * block
        w.gate_bytes = divide_up(units, block) * w.to.stride
        w.matrix_bytes = w.gates * w.gate_bytes
    if block not in (0, 32, 64) or to.shape[0] < layers * w.directions * w.matrix_bytes:
        raise ValueError("the target does not have the weights' layout")
    w.kernels, w.multipliers = active_kernels(), NULL
    if multipliers is not None:
        padded = np.zeros((w.gates, w.width), np.float32)
        np.asarray(padded)[:, :units] = multipliers
        w.multipliers = &padded[0, 0]

    cdef int threads = threads_for(<double>weights.size * ELEMENT_COST)
    cdef Py_ssize_t gates = layers * w.directions * w.gates
    w.band = rp_round_up(divide_up(units, threads if gates % threads else 1), BAND)
    w.bands = divide_up(units, w.band)
    largest = np.empty(gates * w.bands, np.float32)
    w.largest = <float*>cnp.PyArray_DATA(largest)
    with nogil:
        parallel_for(write_band, &w, gates * w.bands, threads)
    return sums[..., :units], float(largest.max()) if w.multipliers else 0.0
