from rnnprim._core.base.kernels cimport rp_rows, rp_step
from rnnprim._core.rnn.layer cimport Layer
from rnnprim._core.rnn.step cimport Worker


# The triangle of the recurrent weights that has met a step's h already.
cdef enum Triangle:
    NEITHER
    UPPER
    LOWER


cdef struct Leap:
    Triangle done
    rp_rows lower  # this step's sums over the lower triangle, laid out like z
    Py_ssize_t next  # how many rows after this step's the next one's start; 0 not to begin it


cdef Triangle leap(const Worker* w, const Layer* layer, rp_step* step, Leap l) noexcept nogil
