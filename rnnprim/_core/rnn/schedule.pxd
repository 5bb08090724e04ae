from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.sequence cimport Batch, Span


cdef enum:
    # Rows of one task. More reuse each weight more; fewer keep a step's z in cache.
    GROUP_ROWS = 96
    # A product of one row, which waits for its weights, takes as long as one of this many.
    STREAMING_ROWS = 4


# Task number i takes direction i % directions of row group i // directions.
cdef struct Schedule:
    Py_ssize_t directions, groups, tasks
    int threads, members  # threads that take tasks, or members that share each; one of them is 1


cdef double work_of(const Stack* stack, const Batch* batch) noexcept nogil
cdef int threads_of(const Stack* stack, const Batch* batch, int products) noexcept nogil
cdef int members_for(const Stack* stack, const Batch* batch, int threads) noexcept nogil
cdef Py_ssize_t piece_steps_for(const Stack* stack, const Batch* batch, int threads) noexcept nogil
cdef Schedule schedule_for(Py_ssize_t rows, Py_ssize_t directions, int threads,
                           int members) noexcept nogil
cdef Span row_group(const Batch* batch, Py_ssize_t index, Py_ssize_t groups) noexcept nogil
