from rnnprim._core.rnn.layer cimport Layer, bytes_of
from rnnprim._core.rnn.step cimport Stepper

cdef enum:
    # From this size on, a team's L2 caches hold the recurrent weights better than one does, and a
    # step is long enough to repay their meeting. A relay's second thread would fall asleep, too.
    TEAM_BYTES = 1 << 20


cdef inline bint goes_alone(const Layer* layer, int members) noexcept nogil:
    """Whether a single row should leap on one thread, which reads as little as each of two."""
    return layer.leaps_alone and (
        members == 1 or members < 4 and bytes_of(layer.weights.recurrent) < TEAM_BYTES
    )


cdef void leap_alone(const Stepper* s, float* held, Py_ssize_t steps,
                     Py_ssize_t onwards) noexcept nogil
cdef void leap_in_relay(const Stepper* s, float* held, Py_ssize_t onwards) noexcept nogil
