"""The steps that hand their walk to a vector kernel of include/rnnprim/graph."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t

from rnnprim._core.base.kernels cimport RP_PANEL, divide_up, rp_block, rp_round_up, rp_view
from rnnprim._core.graph.steps cimport (
    RP_AS_int64, RP_AS_uint64, RP_ELEMENT_NAMES, RP_MAX_AXES, RP_OPERATION_NAMES,
    RP_REGISTER_FLOATS, RP_REGISTERS, Run, NativeStep, rp_filters, rp_graph_kernels, rp_instruction,
    rp_map, rp_matrix_at, rp_tables, rp_unravel,
)

cnp.import_array()

OPERATIONS = {name: number for number, name in enumerate(RP_OPERATION_NAMES.decode().split())}
TYPES = {name: number for number, name in enumerate(RP_ELEMENT_NAMES.decode().split())}
REGISTERS = RP_REGISTERS

cdef enum:
    LINE = RP_PANEL  # elements of the widest vector
    # Words of a tile, and of all that are in use together. Longer ones are decoded less often; the
    # registers and the operands that stream past them share L1.
    TILE_WORDS = 1024
    NEAR_WORDS = RP_REGISTER_FLOATS // 2
    BAND_FLOATS = 2048  # of a depthwise convolution's rows, beyond the first few
    COPY_TILE = 1 << 14  # a plain copy has no registers, and is cut only for the threads' sake


cdef inline const rp_graph_kernels* kernels_of(NativeStep step) noexcept nogil:
    return <const rp_graph_kernels*>step.kernels.graph


cdef Py_ssize_t even_part(Py_ssize_t size, Py_ssize_t limit, Py_ssize_t unit) noexcept nogil:
    """The length, in whole units, that cuts `size` about evenly into parts within the limit."""
    if size <= limit:
        return size
    return rp_round_up(divide_up(size, divide_up(size, limit // unit * unit)), unit)


cdef class Map(NativeStep):
    """A vector program. One that `is_crossed` has a place whose columns are dense, not its rows."""

    cdef rp_map map
    cdef cnp.ndarray code
    cdef Py_ssize_t tiles, elements, words  # in all; of a tile at most; of the widest element
    cdef bint is_crossed

    def __cinit__(self, target, form, table, list code, Py_ssize_t registers, bint is_crossed):
        self.code, self.is_crossed = np.array(code, np.int32), is_crossed
        self.map.walk, self.map.code = self.walk, <rp_instruction*>self.code.data
        self.map.length = cnp.PyArray_NBYTES(self.code) // sizeof(rp_instruction)
        self.elements, self.words = COPY_TILE, 1
        for index in range(self.map.length):
            if self.map.code[index].type in (RP_AS_int64, RP_AS_uint64):
                self.words = 2
        if registers:
            self.elements = max(NEAR_WORDS // registers // (2 * LINE) * 2 * LINE, LINE * LINE)
            self.elements = min(self.elements, <Py_ssize_t>TILE_WORDS) // self.words

    cdef void resize(self) noexcept nogil:
        NativeStep.resize(self)
        cdef Py_ssize_t height = self.walk.shape[self.walk.rank - 2], rows
        cdef Py_ssize_t width = self.walk.shape[self.walk.rank - 1], columns, padded
        columns = max(self.elements // LINE, <Py_ssize_t>LINE) if self.is_crossed else self.elements
        padded = columns = even_part(width, columns, LINE)
        if columns >= 4:  # rows are padded to whole vectors of 4, 8 or 16, if they fill one
            padded = rp_round_up(columns, LINE if columns >= LINE else 8 if columns >= 8 else 4)
        rows = self.elements // padded
        rows = even_part(height, rows, LINE if rows >= LINE else 1)
        self.map.tile_rows, self.map.tile_columns = rows, columns
        self.map.register_bytes = 4 * self.words * rp_round_up(rows * padded, LINE)
        self.tiles = self.matrices * divide_up(height, rows) * divide_up(width, columns)
        self.work *= 0.5 + 0.5 * self.map.length

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef Py_ssize_t first = 0, last = self.tiles
        if shares > 1:
            first, last = last * share // shares, last * (share + 1) // shares
        kernels_of(self).map(&self.map, self.kernels, run.bases, first, last)


cdef class Reduce(NativeStep):
    """Folds the last axis of the first place into the second, whose rows are dense."""

    cdef int operation, type, itemsize

    def __cinit__(self, target, form, table, operation, str type):
        self.operation, self.type = OPERATIONS[operation], TYPES[type]
        self.itemsize = 8 if self.type == RP_AS_int64 else 4

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef Py_ssize_t[RP_MAX_AXES] index
        cdef Py_ssize_t matrix, first = 0, last = self.walk.shape[self.walk.rank - 2]
        cdef rp_view source
        cdef char* to
        if shares > 1:
            first, last = last * share // shares, last * (share + 1) // shares
        for matrix in range(self.matrices):
            rp_unravel(&self.walk, matrix, index)
            source = rp_matrix_at(&self.walk, 0, run.bases, index)
            source = rp_block(&source, first, 0, last - first, source.columns)
            to = rp_matrix_at(&self.walk, 1, run.bases, index).data + first * self.itemsize
            kernels_of(self).reduce(self.operation, self.type, to, &source)


cdef class Depthwise(NativeStep):
    """Filters the windows that start in the first place into the second, by the third's weights.

    Its numbers are the offsets of the taps.
    """

    cdef Py_ssize_t taps, stride

    def __cinit__(self, target, form, table, Py_ssize_t taps, Py_ssize_t stride):
        self.taps, self.stride = taps, stride

    cdef void resize(self) noexcept nogil:
        NativeStep.resize(self)
        self.work *= 1 + 0.5 * self.taps

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef Py_ssize_t[RP_MAX_AXES] index
        cdef Py_ssize_t matrix, rows = self.walk.shape[self.walk.rank - 2]
        cdef Py_ssize_t first = rows * share // shares, last = rows * (share + 1) // shares
        cdef const float* weights = <float*>self.view(run, 2).data
        cdef rp_filters filters = rp_filters(self.taps, self.numbers, weights, self.stride)
        cdef rp_view source, to
        # The matrices of one picture read much the same rows, so they take a band in turn.
        cdef Py_ssize_t lines = self.walk.shape[self.walk.rank - 3] if self.walk.rank > 2 else 1
        cdef Py_ssize_t band = BAND_FLOATS // self.walk.shape[self.walk.rank - 1] // LINE * LINE
        cdef Py_ssize_t picture, row, count
        for picture in range(self.matrices // lines):
            row = first
            while row < last:
                count = last - row if last - row < 2 * (band + LINE) else band + LINE
                for matrix in range(picture * lines, (picture + 1) * lines):
                    rp_unravel(&self.walk, matrix, index)
                    source = rp_matrix_at(&self.walk, 0, run.bases, index)
                    to = rp_matrix_at(&self.walk, 1, run.bases, index)
                    source = rp_block(&source, row, 0, count, source.columns)
                    to = rp_block(&to, row, 0, count, to.columns)
                    kernels_of(self).depthwise(&to, &source, &filters)
                row += count


cdef class Lookup(NativeStep):
    """Sums rows of the second place's tables into the third. The first place has their indices."""

    cdef Py_ssize_t count, rows

    def __cinit__(self, target, form, table, Py_ssize_t count, Py_ssize_t rows):
        self.count, self.rows = count, rows

    cdef void resize(self) noexcept nogil:
        NativeStep.resize(self)
        self.work *= self.count

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef rp_view indices = self.view(run, 0), to = self.view(run, 2)
        cdef Py_ssize_t first = to.rows * share // shares, last = to.rows * (share + 1) // shares
        cdef rp_tables tables = rp_tables(<float*>self.view(run, 1).data, self.count, self.rows)
        to = rp_block(&to, first, 0, last - first, to.columns)
        kernels_of(self).look_up(&to, &tables, <int64_t*>indices.data + first * self.count)
