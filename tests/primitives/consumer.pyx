# cython: language_level=3
"""Calls each function of rnnprim.api without the GIL. Pointers come as integers."""

from libc.stdint cimport int32_t

cimport rnnprim.api as rp

CONSTANTS = {
    "OK": rp.OK, "NULL_POINTER": rp.NULL_POINTER, "BAD_SIZE": rp.BAD_SIZE,
    "BAD_VALUE": rp.BAD_VALUE, "OVERLAP": rp.OVERLAP, "UNSUPPORTED": rp.UNSUPPORTED,
    "BUSY": rp.BUSY, "OUT_OF_MEMORY": rp.OUT_OF_MEMORY, "INPUT_SIZE": rp.INPUT_SIZE,
    "OUTPUT_SIZE": rp.OUTPUT_SIZE, "STATE_SIZE": rp.STATE_SIZE,
    "ATTENTION_SIZE": rp.ATTENTION_SIZE, "F32": rp.F32, "BF16": rp.BF16, "F16": rp.F16,
    "U8": rp.U8, "S8": rp.S8, "TRANSPOSE_A": rp.TRANSPOSE_A, "TRANSPOSE_B": rp.TRANSPOSE_B,
    "ACCUMULATE": rp.ACCUMULATE, "SIGNED_A": rp.SIGNED_A, "UNSIGNED_B": rp.UNSIGNED_B,
    "OFFSET_PER_ROW": rp.OFFSET_PER_ROW, "OFFSET_PER_COLUMN": rp.OFFSET_PER_COLUMN,
    "ALL_ROWS": rp.ALL_ROWS, "NOT_PLANNED": rp.NOT_PLANNED,
}

ctypedef Py_ssize_t size
ctypedef size_t address


def network_of(network):
    return <address>rp.network_of(network)


def stream_of(stream):
    return <address>rp.stream_of(stream)


def status_message(int status):
    return rp.status_message(status).decode()


def active_isa():
    return rp.active_isa().decode()


def network_isa(address network):
    cdef const char* name = rp.network_isa(<rp.Network*>network)
    return name.decode() if name else None


def network_size(address network, int which):
    return rp.network_size(<rp.Network*>network, which)


def stream_size(address stream, int which):
    return rp.stream_size(<rp.Stream*>stream, which)


def run(address network, size steps, size batch, address x, size x_size, address y, size y_size,
        address state, size state_size, address attention):
    with nogil:
        status = rp.run(<rp.Network*>network, steps, batch, <float*>x, x_size, <float*>y, y_size,
                        <float*>state, state_size, <float*>attention)
    return status


def step(address stream, address frame, size frame_size, address y, size y_size, address attention):
    with nogil:
        status = rp.step(<rp.Stream*>stream, <float*>frame, frame_size, <float*>y, y_size,
                         <float*>attention)
    return status


def run_with_resets(address network, size steps, size batch, address x, size x_size, address y,
                    size y_size, address state, size state_size, address attention, address resets):
    with nogil:
        status = rp.run_with_resets(<rp.Network*>network, steps, batch, <float*>x, x_size,
                                    <float*>y, y_size, <float*>state, state_size,
                                    <float*>attention, <unsigned char*>resets)
    return status


def step_rows(address stream, address rows, size count, address frame, size frame_size, address y,
              size y_size, address attention):
    with nogil:
        status = rp.step_rows(<rp.Stream*>stream, <size*>rows, count, <float*>frame, frame_size,
                              <float*>y, y_size, <float*>attention)
    return status


def reset(address stream, size row):
    return rp.reset(<rp.Stream*>stream, row)


def get_state(address stream, address state, size state_size):
    return rp.get_state(<rp.Stream*>stream, <float*>state, state_size)


def set_state(address stream, address state, size state_size):
    return rp.set_state(<rp.Stream*>stream, <float*>state, state_size)


def model_stream_of(stream):
    return <address>rp.model_stream_of(stream)


def model_size(address stream, int which):
    return rp.model_size(<rp.ModelStream*>stream, which)


def model_step(address stream, address x, size x_size, address y, size y_size):
    with nogil:
        status = rp.model_step(<rp.ModelStream*>stream, <float*>x, x_size, <float*>y, y_size)
    return status


def model_reset(address stream):
    return rp.model_reset(<rp.ModelStream*>stream)


def model_get_state(address stream, address state, size state_size):
    return rp.model_get_state(<rp.ModelStream*>stream, <float*>state, state_size)


def model_set_state(address stream, address state, size state_size):
    return rp.model_set_state(<rp.ModelStream*>stream, <float*>state, state_size)


def count_model_allocations(address counter, stream, address room):
    """Of all that a model's stream offers. The floats at `room` serve as every array."""
    cdef rp.ModelStream* s = rp.model_stream_of(stream)
    cdef size inputs = rp.model_size(s, rp.INPUT_SIZE), outputs = rp.model_size(s, rp.OUTPUT_SIZE)
    cdef size states = rp.model_size(s, rp.STATE_SIZE)
    cdef float* x = <float*>room
    cdef volatile long* count = <long*>counter
    cdef long start, end
    cdef int _, status = 0
    with nogil:
        start = count[0]
        for _ in range(3):
            status |= rp.model_step(s, x, inputs, x + inputs, outputs)
            status |= rp.model_get_state(s, x + inputs, states) | rp.model_reset(s)
            status |= rp.model_set_state(s, x + inputs, states)
        end = count[0]
    return status, end - start


def gemm_f32(int flags, size m, size n, size k, address a, size lda, address b, size ldb, address c,
             size ldc):
    with nogil:
        status = rp.gemm_f32(flags, m, n, k, <float*>a, lda, <float*>b, ldb, <float*>c, ldc)
    return status


def gemm_int8(int flags, size m, size n, size k, float alpha, address a, size lda, int a_offset,
              address b, size ldb, int b_offset, float beta, address c, size ldc, address c_offset):
    with nogil:
        status = rp.gemm_int8(flags, m, n, k, alpha, <void*>a, lda, a_offset, <void*>b, ldb,
                              b_offset, beta, <int32_t*>c, ldc, <int32_t*>c_offset)
    return status


def convert(size rows, size columns, address source, int source_type, size source_ld,
            address target, int target_type, size target_ld, float multiplier, float shift):
    with nogil:
        status = rp.convert(rows, columns, <void*>source, source_type, source_ld, <void*>target,
                            target_type, target_ld, multiplier, shift)
    return status


def count_allocations(address counter, network, stream, address room):
    """Of all that a stream offers, and of `run`. The floats at `room` serve as every array."""
    cdef rp.Stream* s = rp.stream_of(stream)
    cdef const rp.Network* n = rp.network_of(network)
    cdef size inputs = rp.stream_size(s, rp.INPUT_SIZE)
    cdef size outputs = rp.stream_size(s, rp.OUTPUT_SIZE)
    cdef size states = rp.stream_size(s, rp.STATE_SIZE)
    cdef size batch = inputs // rp.network_size(n, rp.INPUT_SIZE)
    cdef float* x = <float*>room
    cdef float* attention = x if rp.stream_size(s, rp.ATTENTION_SIZE) else NULL
    cdef volatile long* count = <long*>counter
    cdef long start, stepped, ran
    cdef size i, some = min(batch, 96)
    cdef size[96] rows
    cdef int _, status = 0
    for i in range(some):
        rows[i] = batch - 1 - i
    with nogil:
        start = count[0]
        for _ in range(3):
            status |= rp.step_rows(s, rows, some, x, inputs // batch * some, x + inputs,
                                   outputs // batch * some, attention)
            status |= rp.step(s, x, inputs, x + inputs, outputs, attention)
            status |= rp.get_state(s, x + inputs, states) | rp.reset(s, rp.ALL_ROWS)
            status |= rp.set_state(s, x + inputs, states)
        stepped = count[0]
        status |= rp.run(n, 1, batch, x, inputs, x + inputs, outputs, NULL, 0, attention)
        ran = count[0]
    return status, stepped - start, ran - stepped
