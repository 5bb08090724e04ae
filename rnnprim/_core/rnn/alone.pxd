from rnnprim._core.rnn.layer cimport Layer, bytes_of
from rnnprim._core.rnn.leap cimport FAR_BYTES
from rnnprim._core.rnn.step cimport Stepper


cdef inline bint goes_alone(const Layer* layer, int members) noexcept nogil:
    """Whether a single row should leap on one thread, which reads as little as each of two would.

    A larger team reads less still, and so does one whose L2 caches hold more of the weights.
    """
    return layer.leaps_alone and (
        members == 1 or members < 4 and bytes_of(layer.weights.recurrent) < FAR_BYTES
    )


cdef void leap_alone(const Stepper* s, float* held, Py_ssize_t steps,
                     Py_ssize_t onwards) noexcept nogil
cdef void leap_in_relay(const Stepper* s, float* held, Py_ssize_t onwards) noexcept nogil
