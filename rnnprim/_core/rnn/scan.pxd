from rnnprim._core.base.kernels cimport rp_rows
from rnnprim._core.base.team cimport Watch
from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.sequence cimport Batch, Sequence, Span
from rnnprim._core.rnn.step cimport Stepper


# What forward keeps for backward. Each is packed, with one sequence after the other.
cdef struct Record:
    rp_rows saved  # the cells' saved gates, for each layer and direction
    rp_rows outputs  # h with the directions side by side, for each layer


# One call of a network.
cdef struct ForwardCall:
    const Stack* stack
    Batch batch
    Sequence x, attention, y
    Sequence first_h, first_c, last_h, last_c
    Record record  # NULL rows in inference
    Watch* watch
    char* scratch  # used in place of the cache, if it is large enough
    double scratch_size
    bint serial  # stays on the caller's thread
    void* frame  # a stream's RnnScan for `run_frame`, or NULL


# Some rows of one direction, through layers bottom to top (exclusive).
cdef struct RnnScan:
    const ForwardCall* call
    Py_ssize_t bottom, top, direction
    Span span
    Sequence input
    Sequence outputs[2]
    Py_ssize_t chunk_rows  # the input product covers this many at a time, one step at least
    Stepper stepper
    rp_rows x, attention, z, hidden  # a row for each row of the chunk
    rp_rows zh, lower  # likewise if the scan may leap; else zh has those of the span, and lower one
    rp_rows h, c  # the span's states, layer after layer
    float* turned  # scratch for gemm/turned.h, or NULL


cdef double lay_out_scan(RnnScan* scan, char* scratch) noexcept nogil
cdef void load_states(const RnnScan* scan) noexcept nogil
cdef bint run_span(RnnScan* scan, int worker) noexcept nogil
cdef void store_states(const RnnScan* scan) noexcept nogil
cdef void run_frame(void* scan, Py_ssize_t index, int worker) noexcept nogil
