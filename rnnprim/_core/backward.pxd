from rnnprim._core.kernels cimport rp_rows
from rnnprim._core.layer cimport Layer, Matrices, Stack
from rnnprim._core.sequence cimport Batch, Sequence
from rnnprim._core.team cimport Status, Watch


# Weight gradients of one direction of one layer, with columns padded like the gates. `input` and
# `recurrent` have one row more than their weights, for the bias of their product.
cdef struct Sums:
    rp_rows input, recurrent, projection, peephole


# Backward through one direction of one layer.
cdef struct Pass:
    const Stack* stack
    const Batch* batch
    const Layer* layer
    Py_ssize_t index  # layer * directions + direction
    Matrices transposed
    rp_rows saved, outputs, attention  # packed, as forward recorded them
    rp_rows first_h
    Sequence input
    Sequence dy, dlast_h, dlast_c
    Sequence dx, dfirst_h, dfirst_c  # dx may be absent
    bint adds_dx
    rp_rows dattention  # packed; added to
    Sums sums  # written, if the batch has any step
    Watch* watch


cdef Status backward(const Pass* p) noexcept nogil
