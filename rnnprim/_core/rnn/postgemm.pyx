"""Runs one stage of a cell on the caller's arrays, a few rows at a time through padded scratch."""

import numpy as np

cimport numpy as cnp
from libc.string cimport memset

from rnnprim._core.base.arrays cimport as_array, check_output, type_of, view_of
from rnnprim._core.base.kernels cimport (
    RP_BF16, RP_F16, RP_F32, RP_PANEL, RP_S32, RP_S8, RP_U8, divide_up, rows_at, rp_activations,
    rp_block, rp_cell, rp_format, rp_kernels, rp_offset, rp_round_up, rp_rows, rp_stage, rp_step,
    rp_view, rp_view_of,
)
from rnnprim._core.base.memory cimport Block, new_block
from rnnprim._core.base.targets cimport active_kernels
from rnnprim._core.base.team cimport parallel_for, threads_for
from rnnprim._core.rnn.layer cimport cell_named, read_activations

cnp.import_array()

cpdef enum Slot:  # the rows of rp_step
    Z, ZH, H, C, OUT, SAVED, DH, DOUT, ATTENTION, DATTENTION, SLOTS

cpdef enum Kind:
    FLOATS  # of any floating-point type
    SUMS  # a product, which is scaled and takes the bias; int32 if the cell is quantized
    DATA  # an h, which a quantized cell carries in 8 bits
    EXACT  # f32
    KEPT  # an f32 output that keeps what the stage does not write

cdef enum:
    MAX_PORTS = 12
    BLOCK_BYTES = 24 << 10  # of scratch, which stays in L1
    UNIT_COST = 100  # a gate of one unit takes about as long as this many f32 operations


# One of the caller's arrays, and the gates of a slot that it fills or takes.
cdef struct GateArray:
    rp_view view  # of its first gate
    int slot, kind, first, gates
    bint is_output


cdef struct PostgemmJob:
    const rp_kernels* kernels
    rp_stage stage  # NULL for a projection
    rp_step step  # without its rows
    const rp_format* fixed
    const float* scales  # for the gates of z, and then of zh
    const float* bias
    Py_ssize_t gates, units, rows
    GateArray ports[MAX_PORTS]
    int count
    Py_ssize_t widths[<int>SLOTS]  # of a row in each slot; 0 if it is absent
    Py_ssize_t row_floats, block, share  # a task takes `share` rows, `block` at a time
    float* scratch


cdef void move_port(const PostgemmJob* w, const GateArray* port, bint stores, rp_rows slot,
                    Py_ssize_t row, Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t gate, width = w.step.gate_stride, columns = port.view.columns
    cdef Py_ssize_t first = (port.first + w.gates if port.slot == ZH else port.first) * width
    cdef rp_view theirs, ours
    slot = rp_offset(slot, 0, port.first * width)
    cdef rp_view whole = rp_view_of(slot, rows, port.gates * width)
    cdef bint rounds = w.fixed and port.kind == DATA and port.view.format.type != w.fixed.type
    if port.view.format.type == RP_S32:
        whole.format.type = RP_S32
    if rounds and stores:
        w.kernels.requantize(&whole, w.fixed)
    for gate in range(port.gates):
        theirs = rp_block(&port.view, row, gate * columns, rows, columns)
        ours = rp_block(&whole, 0, gate * width, rows, columns)
        if stores:
            w.kernels.convert(&theirs, &ours)
        else:
            w.kernels.convert(&ours, &theirs)
    if rounds and not stores:
        w.kernels.requantize(&whole, w.fixed)
    if port.kind == SUMS and w.bias:
        w.kernels.rescale(&whole, w.scales + first, w.bias + first)


cdef void run_share(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const PostgemmJob* w = <PostgemmJob*>context
    cdef float* scratch = w.scratch + index * w.block * w.row_floats
    cdef rp_rows slots[<int>SLOTS]
    cdef Py_ssize_t row = index * w.share, end = min(row + w.share, w.rows), offset = 0
    cdef int i
    for i in range(<int>SLOTS):
        slots[i] = rows_at(scratch + offset if w.widths[i] else NULL, w.row_floats)
        offset += w.widths[i]
    cdef rp_step step = w.step
    step.z, step.zh, step.h, step.c = slots[<int>Z], slots[<int>ZH], slots[<int>H], slots[<int>C]
    step.out, step.saved, step.dh = slots[<int>OUT], slots[<int>SAVED], slots[<int>DH]
    step.dout, step.attention = slots[<int>DOUT], slots[<int>ATTENTION]
    step.dattention = slots[<int>DATTENTION]
    while row < end:
        step.rows = min(w.block, end - row)
        if row == index * w.share or w.units < step.gate_stride or step.dattention.data:
            memset(scratch, 0, step.rows * w.row_floats * sizeof(float))  # padding and sums
        for i in range(w.count):
            if not w.ports[i].is_output or w.ports[i].kind == KEPT:
                move_port(w, &w.ports[i], False, slots[w.ports[i].slot], row, step.rows)
        if w.stage:
            w.stage(&step, 0, rp_round_up(w.units, w.kernels.granule))
        for i in range(w.count):
            if w.ports[i].is_output:
                move_port(w, &w.ports[i], True, slots[w.ports[i].slot], row, step.rows)
        row += step.rows


cdef const float* floats_of(cnp.ndarray array) noexcept:
    return NULL if array is None else <float*>array.data


cdef cnp.ndarray read_input(object value, str name, bint integers):
    """Unlike `as_array`, this leaves int32 alone, and with `integers` any type."""
    if cnp.PyArray_CheckExact(value) and type_of(value.dtype) == RP_S32:
        return value
    array = as_array(value, name)
    if integers:
        array = np.asarray(value)
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    return array


cdef class Stages:
    """One cell's stages, or with `settings` None only the scaling of a projection.

    `scales` and `bias` have a row for each gate of z, and then of zh. `data` is the 8-bit format,
    (name, multiplier, shift), or None.
    """

    cdef str cell
    cdef rp_activations activations
    cdef rp_format fixed
    cdef object data_type
    cdef cnp.ndarray scales, bias, peephole
    cdef Py_ssize_t gates, units, width

    def __cinit__(self, settings, Py_ssize_t units, scales, bias, peephole, data):
        self.gates, self.units, self.width = 1, units, rp_round_up(units, RP_PANEL)
        if settings is not None:
            self.cell, self.gates = settings.cell, settings.gates
            read_activations(settings.activations, settings.is_standard, &self.activations)
        self.scales, self.bias, self.peephole = map(self.padded, (scales, bias, peephole))
        if data is not None:
            name, self.fixed.multiplier, self.fixed.shift = data
            self.data_type = np.dtype(np.uint8 if name == "u8" else np.int8)
            self.fixed.type = RP_U8 if name == "u8" else RP_S8

    def padded(self, rows):
        if rows is None:
            return None
        result = np.zeros((len(rows), self.width), np.float32)
        result[:, : self.units] = rows
        return result

    cdef int check_type(self, cnp.ndarray array, str name, int kind) except -1:
        cdef int type = type_of(array.descr)
        cdef bint floats = type == RP_F32 or type == RP_BF16 or type == RP_F16
        if kind == EXACT or kind == KEPT:
            fits, expected = type == RP_F32, "float32"
        elif kind == SUMS and self.data_type is not None:
            fits, expected = type == RP_S32, "int32, as the cell is quantized"
        elif kind == DATA and self.data_type is not None:
            fits, expected = floats or type == <int>self.fixed.type, f"{self.data_type} or floats"
        else:
            fits, expected = floats, "float32, float16 or bfloat16"
            if kind == SUMS:
                expected += ", as the cell has no quantization"
        if not fits:
            raise TypeError(f"{name} has dtype {array.dtype}; expected {expected}")
        return 0

    cdef cnp.ndarray add_port(self, PostgemmJob* w, tuple entry, bint is_output, dict arrays):
        """An entry is (name, value, slot, kind, first gate, gates). An absent output is made."""
        cdef GateArray* port = &w.ports[w.count]
        cdef cnp.ndarray array
        name, value, port.slot, port.kind, port.first, port.gates = entry
        cdef Py_ssize_t columns = 1 if port.slot >= ATTENTION else self.units
        if is_output and value is None:
            is_data = port.kind == DATA and self.data_type is not None
            array = np.empty((w.rows, port.gates * columns), self.data_type if is_data else "f4")
        elif is_output:
            check_output(value, name, (w.rows, port.gates * columns), arrays)
            array = value
        else:
            array = read_input(value, name, port.kind == SUMS and self.data_type is not None)
            if w.count == 0 and array.ndim == 2:
                w.rows = array.shape[0]
            if (<object>array).shape != (w.rows, port.gates * columns):
                raise ValueError(f"{name} has shape {(<object>array).shape}; expected "
                                 f"({w.rows if w.count else 'batch'}, {port.gates * columns})")
        self.check_type(array, name, port.kind)
        view_of(array, &port.view)
        port.view.columns, port.is_output = columns, is_output
        if w.fixed and port.view.format.type == w.fixed.type:
            port.view.format = self.fixed
        width = RP_PANEL if port.slot >= ATTENTION else (port.first + port.gates) * self.width
        w.widths[port.slot] = max(w.widths[port.slot], width)
        w.count += 1
        arrays[name] = array
        return array

    def run(self, bint backward, int index, list inputs not None, list outputs not None):
        """Gives the output arrays. The ports cover all that the stage reads."""
        cdef PostgemmJob w
        cdef const rp_cell* cell
        cdef dict arrays = {}
        cdef int i
        memset(&w, 0, sizeof(w))
        w.kernels, w.gates, w.units = active_kernels(), self.gates, self.units
        w.scales, w.bias = floats_of(self.scales), floats_of(self.bias)
        w.fixed = NULL if self.data_type is None else &self.fixed
        w.step.activations, w.step.peephole = &self.activations, <float*>floats_of(self.peephole)
        w.step.gate_stride = self.width
        if self.cell is not None:
            cell = cell_named(w.kernels, self.cell)
            w.stage = cell.backward[index] if backward else cell.forward[index]
            w.widths[<int>OUT] = self.width * cell.late_gates  # written, wanted or not
        for entry in inputs:
            self.add_port(&w, entry, False, arrays)
        results = [self.add_port(&w, entry, True, arrays) for entry in outputs]
        if w.rows == 0:
            return results

        for i in range(<int>SLOTS):
            w.row_floats += w.widths[i]
        w.row_floats |= RP_PANEL  # an odd count of cache lines, so that rows share no sets
        cdef int threads = threads_for(<double>w.rows * w.gates * w.units * UNIT_COST)
        w.share = divide_up(w.rows, threads)
        w.block = min(w.share, max(1, BLOCK_BYTES // (4 * w.row_floats)))
        cdef Block scratch = new_block(4.0 * threads * w.block * w.row_floats, True)
        w.scratch = <float*>scratch.data
        with nogil:
            parallel_for(run_share, &w, divide_up(w.rows, w.share), threads)
        return results
