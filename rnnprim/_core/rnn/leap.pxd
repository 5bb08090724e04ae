from rnnprim._core.base.kernels cimport rp_rows
from rnnprim._core.rnn.layer cimport Layer, bytes_of
from rnnprim._core.rnn.step cimport Stepper


cdef enum:
    # Recurrent weights of this size are cut along their diagonal.
    CUT_BYTES = 192 << 10
    # Units of a block, and twice as many with one gate. Smaller ones leave less to read twice.
    BLOCK_UNITS = 64
    # Up to this many rows, steps wait more for such weights than for arithmetic.
    LEAP_ROWS = 2
    # The same for weights that L2 cannot hold. A diagonal block must stay in it.
    FAR_BYTES = 2 << 20
    FAR_BLOCK_UNITS = 128
    FAR_LEAP_ROWS = 32


cdef enum Triangle:
    NEITHER, UPPER, LOWER


cdef struct Leap:
    const Stepper* stepper
    Triangle done  # the triangle of the recurrent weights that has met this step's h already
    rp_rows lower  # this step's sums over the lower triangle, laid out like z
    Py_ssize_t next  # how many rows after this step's the next one's start; 0 not to begin it
    Py_ssize_t top  # the first unit of the block in hand


cdef inline Py_ssize_t leap_rows(const Layer* layer, int members) noexcept nogil:
    """The most rows whose steps should leap. Only far weights repay a team's phase for a block."""
    if layer.block == 0:
        return 0
    if bytes_of(layer.weights.recurrent) >= <double>FAR_BYTES * members:
        return FAR_LEAP_ROWS
    return LEAP_ROWS if members == 1 else 0


cdef Py_ssize_t block_for(const Layer* layer) noexcept nogil
cdef void leap(Leap* now) noexcept nogil
