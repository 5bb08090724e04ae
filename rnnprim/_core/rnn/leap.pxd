from rnnprim._core.base.kernels cimport rp_rows
from rnnprim._core.rnn.layer cimport Layer, bytes_of
from rnnprim._core.rnn.step cimport Stepper


cdef enum:
    # Recurrent weights of more than this size leap, in blocks of one panel, if leap.h can run them.
    # Smaller ones would cost batches, whose tiles each sum two short chains, too much.
    ALONE_BYTES = 112 << 10
    # Other layers do so from this size on.
    CUT_BYTES = 192 << 10
    # Units of their blocks, and twice as many with one gate. Smaller ones leave less to read twice.
    BLOCK_UNITS = 64
    # Up to this many rows, steps wait more for such weights than for arithmetic.
    LEAP_ROWS = 2
    # The same for weights that L2 cannot hold. A diagonal block must stay in it.
    FAR_BYTES = 2 << 20
    FAR_BLOCK_UNITS = 128
    FAR_LEAP_ROWS = 32
    # From this size on a team leaps too. So blocks are always wide, to repay its phases.
    SHARED_BYTES = 5 << 20


cdef enum Triangle:
    NEITHER, UPPER, LOWER


cdef struct Leap:
    const Stepper* stepper
    Triangle done  # the triangle of the recurrent weights that has met this step's h already
    rp_rows lower  # this step's sums over the lower triangle, laid out like z
    Py_ssize_t next  # how many rows after this step's the next one's start; 0 not to begin it
    Py_ssize_t top  # the first unit of the block in hand


cdef inline Py_ssize_t leap_rows(const Layer* layer, int members) noexcept nogil:
    """The most rows whose steps should go through `leap`."""
    cdef double size = bytes_of(layer.weights.recurrent)
    if layer.block == 0 or members > 1 and size < max(<double>FAR_BYTES * members, SHARED_BYTES):
        return 0
    if size >= FAR_BYTES:
        return FAR_LEAP_ROWS
    return 0 if layer.leaps_alone else LEAP_ROWS


cdef void note_leap() noexcept nogil
cdef void choose_leaps(Layer* layer, bint requantizes) noexcept nogil
cdef void leap(Leap* now) noexcept nogil
