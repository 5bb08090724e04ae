"""The steps that hand their walk to a vector kernel of include/rnnprim/graph."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t

from rnnprim._core.base.kernels cimport RP_PANEL, divide_up, rp_block, rp_round_up, rp_view
from rnnprim._core.graph.steps cimport (
    RP_AS_int64, RP_AS_uint64, RP_ELEMENT_NAMES, RP_HELD, RP_MAX_AXES, RP_OPERATION_NAMES,
    RP_REGISTERS, Run, NativeStep, even_part, graph_kernels, rp_instruction, rp_map, rp_matrix_at,
    rp_tables, rp_unravel, tile_elements,
)

cnp.import_array()

OPERATIONS = {name: number for number, name in enumerate(RP_OPERATION_NAMES.decode().split())}
TYPES = {name: number for number, name in enumerate(RP_ELEMENT_NAMES.decode().split())}
REGISTERS, HELD = RP_REGISTERS, RP_HELD

cdef enum:
    LINE = RP_PANEL  # elements of the widest vector
    COPY_TILE = 1 << 14  # a plain copy has no registers, and is cut only for the threads' sake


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
            self.elements = tile_elements(registers) // self.words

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
        graph_kernels(self).map(&self.map, self.kernels, run.bases, first, last)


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
            graph_kernels(self).reduce(self.operation, self.type, to, &source)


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
        graph_kernels(self).look_up(&to, &tables, <int64_t*>indices.data + first * self.count)
