"""Turns what a call recorded into the arrays of `RNN.trace`."""

import numpy as np

from libc.string cimport memset

from rnnprim._core.base.kernels cimport rp_offset, rp_rows, rp_step
from rnnprim._core.base.team cimport share_out
from rnnprim._core.rnn.arguments cimport new_sequence
from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.sequence cimport (
    STORE, Sequence, Span, channels, move, rows_before, span_of, zero_padding,
)


cdef struct Showing:
    const Stack* stack
    rp_step step


cdef void show_gates(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef const Showing* showing = <Showing*>context
    showing.stack.cell.trace(&showing.step, 0, showing.step.gate_stride)


cdef object spread(Recording r, rp_rows first, Py_ssize_t between, Py_ssize_t width):
    """A new array from packed rows. Those of the second direction lie `between` floats further."""
    cdef const Stack* stack = r.stack
    cdef Span whole = span_of(0, r.batch.steps if r.batch.rows else 0, 0, r.batch.rows)
    cdef Sequence both, one
    cdef Py_ssize_t direction
    array = new_sequence(stack, np.dtype(np.float32), &r.shape, stack.directions * width, &both)
    with nogil:
        for direction in range(stack.directions):
            one = channels(both, direction * width, width)
            move(STORE, stack.kernels, &r.batch, &one, &whole,
                 rp_offset(first, 0, direction * between))
        zero_padding(stack.kernels, &r.batch, &both)
    return array.reshape(*(<object>array).shape[: array.ndim - 1], stack.directions, width)


cdef list trace_of(Recording r):
    """This overwrites the saved gates, so the recording serves nothing else."""
    cdef const Stack* stack = r.stack
    cdef Py_ssize_t level, place, rows = rows_before(&r.batch, r.batch.steps)
    cdef Py_ssize_t width = stack.layers[0].gate_stride
    cdef rp_rows saved = r.record.saved
    cdef Showing showing
    memset(&showing, 0, sizeof(showing))
    showing.stack, showing.step.activations = stack, &stack.activations
    showing.step.rows = stack.levels * stack.directions * rows
    showing.step.gate_stride, showing.step.saved = width, saved
    names = []
    if stack.cell.trace:
        names = stack.cell.traced.decode().split()
        with nogil:
            share_out(show_gates, &showing, 1, 1)
    layers = []
    for level in range(stack.levels):
        outputs = rp_offset(r.record.outputs, level * rows, 0)
        layers.append({"h": spread(r, outputs, stack.outputs, stack.outputs)})
        for place, name in enumerate(names):
            gates = rp_offset(saved, level * stack.directions * rows, place * width)
            layers[level][name] = spread(r, gates, rows * saved.stride, stack.hidden)
    return layers
