from rnnprim._core.kernels cimport rp_rows
from rnnprim._core.layer cimport Stack
from rnnprim._core.sequence cimport Batch, Sequence, Span
from rnnprim._core.team cimport Watch


# What forward keeps for backward. Each is packed, with one sequence after the other.
cdef struct Record:
    rp_rows saved  # the cells' saved gates, for each layer and direction
    rp_rows outputs  # h with the directions side by side, for each layer


# One call of a network.
cdef struct Call:
    const Stack* stack
    Batch batch
    Sequence x, attention, y
    Sequence first_h, first_c, last_h, last_c
    Record record  # NULL rows in inference
    Watch* watch
    char* scratch  # used in place of the cache, if it is large enough
    double scratch_size
    bint serial


# Some rows of one direction, through layers bottom to top (exclusive).
cdef struct Scan:
    const Call* call
    Py_ssize_t bottom, top, direction
    Span span
    Sequence input
    Sequence outputs[2]
    Py_ssize_t chunk_rows  # the input product covers this many at a time, one step at least
    int members  # of the largest team that may run it
    char* scratch
    bint retraces  # it has one step, and meets large weights in the opposite order to the last call
    bint turn  # which order that is
    bint stopped


cdef double scratch_size(const Scan* scan) noexcept nogil
cdef void run_alone(Scan* scan, int worker) noexcept nogil
cdef void run_as_member(void* scan, int member, int size) noexcept nogil
