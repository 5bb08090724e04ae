from libc.stdint cimport int64_t, uint64_t

# `worker` is below the thread count, and is 0 on the caller's thread.
ctypedef void (*Task)(void* context, Py_ssize_t index, int worker) noexcept nogil

cdef enum:
    # A call with fewer f32 operations than this keeps the GIL. It takes some tens of microseconds,
    # and getting the GIL back from a busy thread would take milliseconds.
    BRIEF_WORK = 4_000_000

cdef enum Status:
    DONE, NO_MEMORY, INTERRUPTED


cdef struct Watch:  # lets a signal such as Ctrl-C end a call from Python
    bint stopped
    int64_t due
    uint64_t float_mode
    unsigned long thread


cdef int threads_for(double operations) noexcept nogil
cdef void share_out(Task task, void* context, Py_ssize_t count, int threads) noexcept nogil
cdef void parallel_for(Task task, void* context, Py_ssize_t count, int threads) noexcept nogil

cdef int64_t now() noexcept nogil
cdef Watch start_watch() noexcept nogil
cdef bint interrupted(Watch* watch, int worker) noexcept nogil
cdef int check(Status status) except -1
