from rnnprim._core.base.kernels cimport rp_rows
from rnnprim._core.rnn.layer cimport Layer, bytes_of
from rnnprim._core.rnn.step cimport Stepper


cdef enum:
    # Recurrent weights of this size, twice a common L2 cache, are cut along their diagonal.
    CUT_BYTES = 2 << 20
    # Units of a block of them, and twice as many with one gate: a diagonal block must stay in L2.
    BLOCK_UNITS = 128
    # Up to this many rows, steps wait more for large weights than for arithmetic.
    LEAP_ROWS = 32


cdef enum Triangle:
    NEITHER, UPPER, LOWER


cdef struct Leap:
    const Stepper* stepper
    Triangle done  # the triangle of the recurrent weights that has met this step's h already
    rp_rows lower  # this step's sums over the lower triangle, laid out like z
    Py_ssize_t next  # how many rows after this step's the next one's start; 0 not to begin it
    Py_ssize_t top  # the first unit of the block in hand


cdef inline bint may_leap(const Layer* layer, int members) noexcept nogil:
    return layer.block and bytes_of(layer.weights.recurrent) >= <double>CUT_BYTES * members


cdef Py_ssize_t block_for(const Layer* layer) noexcept nogil
cdef void leap(Leap* now) noexcept nogil
