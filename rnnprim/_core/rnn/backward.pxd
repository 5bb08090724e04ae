from rnnprim._core.base.kernels cimport rp_rows
from rnnprim._core.base.team cimport Status, Watch
from rnnprim._core.rnn.layer cimport Layer, Matrices, Stack
from rnnprim._core.rnn.sequence cimport Batch, Sequence


# Weight gradients of one direction of one layer. Their columns are padded like the gates.
cdef struct WeightGradients:
    rp_rows input, recurrent, projection
    bint by_unit  # those three are transposed, with rows that are padded to whole granules
    float* bias
    float* peephole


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
    bint adds_dx  # to that of the other direction
    rp_rows dattention  # packed; added to
    WeightGradients gradients  # written, if the batch has any step
    Watch* watch


cdef Status backward(const Pass* passes, int threads) noexcept nogil
