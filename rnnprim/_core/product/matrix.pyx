"""Weights packed for the GEMM."""

from types import SimpleNamespace

import numpy as np

from libc.stdint cimport int32_t
from libc.string cimport memset

from rnnprim._core.base.arrays cimport view_of
from rnnprim._core.base.kernels cimport (
    RP_PANEL, RP_PRECISIONS, divide_up, rp_block, rp_dots, rp_group_bytes, rp_kernels, rp_round_up,
    rp_view,
)
from rnnprim._core.base.memory cimport arena_at, new_block, new_weights, take
from rnnprim._core.base.team cimport parallel_for, threads_for

DOTS = {  # the rows of RP_DOTS in kernels.h, by name
    rp_dots[<int>n].name.decode(): SimpleNamespace(**<dict><object>rp_dots[<int>n], number=n)
    for n in range(<int>RP_PRECISIONS)
}

cdef enum:
    MAX_GATES = 4
    F16_OVERFLOW = 65520
    ELEMENT_COST = 16  # packing a weight takes about as long as this many f32 operations


cdef rp_matrix take_matrix(Arena* arena, rp_precision precision, Py_ssize_t depth,
                           Py_ssize_t columns) noexcept nogil:
    """Room for a packed matrix. `columns` is whole granules."""
    cdef rp_matrix matrix
    cdef Py_ssize_t groups = divide_up(depth, rp_dots[<int>precision].group)
    cdef Py_ssize_t lines = divide_up(groups * RP_PANEL * rp_group_bytes(precision), 64)
    memset(&matrix, 0, sizeof(matrix))
    matrix.precision, matrix.depth, matrix.columns = precision, depth, columns
    # A tile reads several panels at once: keep them off each other's cache sets.
    matrix.panel_stride = 64 * (lines + 1 if lines % 32 == 0 else lines)
    matrix.group_stride = RP_PANEL * rp_group_bytes(precision)
    matrix.data = <char*>take(arena, divide_up(columns, RP_PANEL), matrix.panel_stride)
    if rp_dots[<int>precision].scaled:
        matrix.scales = <float*>take(arena, columns, sizeof(float))
    if rp_dots[<int>precision].has_zeros:
        matrix.column_sums = <int32_t*>take(arena, columns, sizeof(int32_t))
        matrix.excess = <int32_t*>take(arena, columns, sizeof(int32_t))
    return matrix


cdef struct Packing:
    const rp_kernels* kernels
    const rp_matrix* to
    const float* multipliers
    rp_view gates[MAX_GATES]
    Py_ssize_t row_step, column_step  # from one gate to the next
    Py_ssize_t bands, band  # each gate is cut into tasks of this many columns
    bint has_extremes


cdef void pack_band(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef Packing* p = <Packing*>context
    cdef Py_ssize_t gate = index // p.bands, first = index % p.bands * p.band
    cdef const rp_view* whole = &p.gates[gate]
    cdef rp_view band = rp_block(whole, 0, first, whole.rows, min(p.band, whole.columns - first))
    if not p.kernels.pack(p.to, gate * p.row_step, gate * p.column_step + first, &band,
                          p.multipliers) < F16_OVERFLOW:
        p.has_extremes = True


cdef class Matrix:
    """Gates of one shape, (rows, columns), packed side by side, each padded to whole granules.

    `stacked` puts them one below the other instead, as the products of backward need them.
    A scaled precision takes `scales`, (gates, columns), and int8 for float gates `multipliers` too;
    int16 only rounds its gates, which are floats. One gate of int8 may have `zeros`, a zero point
    for each column, and each row that meets it then gets one too.
    A `transient` matrix takes its memory from the scratch cache.
    `has_extremes` tells that it narrowed a value which is not finite, or is beyond f16.
    """

    def __cinit__(self, Target target not None, str precision not None, gates, *, scales=None,
                  multipliers=None, zeros=None, bint stacked=False, bint transient=False):
        cdef Packing p
        cdef Py_ssize_t gate
        gates = list(gates)
        if not 0 < len(gates) <= MAX_GATES or not gates[0].size:
            raise ValueError("a matrix needs one to four gates that are not empty")
        for gate in range(len(gates)):
            if gates[gate].shape != gates[0].shape:
                raise ValueError("the gates of a matrix differ in shape")
            view_of(gates[gate], &p.gates[gate])
        self.target, self.gates = target, len(gates)
        self.rows, self.columns = p.gates[0].rows, p.gates[0].columns

        cdef Py_ssize_t width = rp_round_up(self.columns, target.kernels.granule)
        p.row_step = rp_round_up(self.rows, target.kernels.granule) if stacked else 0
        p.column_step = 0 if stacked else width
        self.packed.precision = DOTS[precision].number
        self.packed.depth = self.rows + (self.gates - 1) * p.row_step
        self.packed.columns = width + (self.gates - 1) * p.column_step
        cdef Arena arena = arena_at(NULL)
        take_matrix(&arena, self.packed.precision, self.packed.depth, self.packed.columns)
        self.block = new_block(arena.size, True) if transient else new_weights(arena.size)
        self.nbytes = <Py_ssize_t>arena.size
        arena = arena_at(self.block.data)
        self.packed = take_matrix(
            &arena, self.packed.precision, self.packed.depth, self.packed.columns
        )
        if p.row_step > self.rows:
            memset(self.block.data, 0, self.nbytes)

        cdef float[:, ::1] padded
        p.kernels, p.to, p.multipliers, p.has_extremes = target.kernels, &self.packed, NULL, False
        if DOTS[precision].scaled:
            self.padded_scales()[:] = 0
            self.padded_scales()[:, : self.columns] = scales
            if multipliers is not None:
                padded = np.zeros((self.gates, width), np.float32)
                np.asarray(padded)[:, : self.columns] = multipliers
                p.multipliers = &padded[0, 0]

        if zeros is not None:
            self.zeros = np.zeros(width, np.int32)
            self.zeros[: self.columns] = zeros
            self.packed.zeros = <int32_t*><size_t>self.zeros.ctypes.data

        cdef int threads = threads_for(<double>self.gates * self.rows * width * ELEMENT_COST)
        p.band = rp_round_up(divide_up(self.columns, threads), RP_PANEL)
        p.bands = divide_up(self.columns, p.band)
        with nogil:
            parallel_for(pack_band, &p, self.gates * p.bands, threads)
        self.has_extremes = p.has_extremes

    def release(self):
        """Gives back the memory. The shape stays, and is all that backward reads of the matrix."""
        self.block, self.packed.data = None, NULL

    def padded_scales(self):
        cdef Py_ssize_t width = self.packed.columns // self.gates
        return np.asarray(<float[:self.gates, :width]>self.packed.scales)

    @property
    def scales(self):
        """The value of one integer step, (gates, columns); None in a float precision."""
        return self.padded_scales()[:, : self.columns].copy() if self.packed.scales else None

    @property
    def column_sums(self):
        """Of the stored int8 values in each column, (gates, columns)."""
        if not self.packed.column_sums:
            raise ValueError("only an int8 matrix has sums")
        cdef Py_ssize_t width = self.packed.columns // self.gates
        return np.array(<int32_t[:self.gates, :width]>self.packed.column_sums)[:, : self.columns]

    def unpack(self, out):
        """Writes the stored values, integers if scaled, to `out`, (rows, gates, columns)."""
        cdef rp_view view
        cdef Py_ssize_t gate
        if out.shape != (self.rows, self.gates, self.columns) or self.packed.depth != self.rows:
            raise ValueError("out does not have the matrix's shape")
        for gate in range(self.gates):
            view_of(out[:, gate], &view)
            with nogil:
                self.target.kernels.unpack(
                    &view, &self.packed, gate * (self.packed.columns // self.gates)
                )
