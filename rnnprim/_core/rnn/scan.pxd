from rnnprim._core.base.kernels cimport rp_rows
from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.sequence cimport Batch, Sequence, Span
from rnnprim._core.rnn.step cimport Worker
from rnnprim._core.base.team cimport Watch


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
    void* frame  # a stream's Frame, or NULL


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


cdef struct Buffers:
    const Scan* scan
    rp_rows input, attention, z, hidden  # a row for each row of the chunk
    rp_rows zh, lower  # likewise if the scan may leap; else zh has one for each row of the span
    rp_rows h, c  # the span's states, layer after layer


# A stream's scan of one step on one thread. It is laid out once, and updates the call's first state
# in place, which must be padded f32.
cdef struct Frame:
    Scan scan
    Buffers buffers
    Worker worker


cdef double scratch_size(const Scan* scan) noexcept nogil
cdef void run_alone(Scan* scan, int worker) noexcept nogil
cdef void run_as_member(void* scan, int member, int size) noexcept nogil
cdef void lay_out_frame(Frame* frame) noexcept nogil
cdef void run_frame(void* frame, Py_ssize_t index, int worker) noexcept nogil
