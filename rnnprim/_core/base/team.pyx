"""Runs work on OpenMP's threads, each in the kernels' floating-point mode.

Every parallel region of the library is here, so this is the only module that links OpenMP.
"""

from cython.parallel cimport parallel, prange, threadid
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef extern from "rnnprim/os/openmp.h" nogil:
    const bint RP_HAS_OPENMP
    int rnnprim_thread_limit
    bint rp_in_parallel()
    int rp_team_size()
    int rp_processors()
    void rp_barrier()

cdef extern from "rnnprim/os/float_mode.h" nogil:
    const uint64_t RP_FLUSHING_MODE
    uint64_t rp_get_float_mode()
    void rp_set_float_mode(uint64_t mode)

cdef extern from "<pthread.h>":
    int pthread_atfork(void*, void*, void (*child)() noexcept nogil)

cdef extern from * nogil:
    """static _Thread_local int caller_limit = INT_MAX;"""
    int caller_limit

cdef extern from "Python.h":
    int PyErr_CheckSignals()  # leaves the exception set, for `check` to raise

# Work for each thread, in f32 operations: about ten times the cost of starting a region.
cdef double THREAD_OPERATIONS = 1e6
# Between looks for signals. Each takes the GIL, which a busy interpreter gives up only slowly.
cdef double WATCH_SECONDS = 0.2

HAS_OPENMP = bool(RP_HAS_OPENMP)
cdef bint forked = False


cdef void after_fork() noexcept nogil:
    """GNU OpenMP's threads do not survive fork, and it would wait for them for ever."""
    global forked
    forked = True


pthread_atfork(NULL, NULL, after_fork)


def mark_forked():
    after_fork()


def processors():
    """The CPUs that OpenMP may place threads on."""
    return rp_processors()


def set_limit(int threads):
    global rnnprim_thread_limit
    rnnprim_thread_limit = threads


def swap_caller_limit(int threads):
    """Sets a second limit, for the calls of this thread alone, and gives the one before."""
    global caller_limit
    before, caller_limit = caller_limit, threads
    return before


def get_limit():
    return rnnprim_thread_limit


cdef int threads_for(double operations) noexcept nogil:
    if operations < 2 * THREAD_OPERATIONS or forked or not RP_HAS_OPENMP or rp_in_parallel():
        return 1
    return <int>min(<double>min(rnnprim_thread_limit, caller_limit), operations / THREAD_OPERATIONS)


cdef inline uint64_t enter_kernels() noexcept nogil:
    cdef uint64_t mode = rp_get_float_mode()
    rp_set_float_mode(RP_FLUSHING_MODE)
    return mode


cdef void run_task(Task task, void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef uint64_t mode = enter_kernels()
    task(context, index, worker)
    rp_set_float_mode(mode)


cdef void parallel_for(Task task, void* context, Py_ssize_t count, int threads) noexcept nogil:
    cdef Py_ssize_t index
    if threads > 1 and count > 1:
        for index in prange(count, num_threads=threads, schedule="static", chunksize=1):
            run_task(task, context, index, threadid())
    else:
        for index in range(count):
            run_task(task, context, index, 0)


cdef void run_member(Member member, void* context, int index, int size) noexcept nogil:
    cdef uint64_t mode = enter_kernels()
    member(context, index, size)
    rp_set_float_mode(mode)


cdef void run_team(Member member, void* context, int threads) noexcept nogil:
    """Runs `member` once on each thread that OpenMP grants. Two or more may call `barrier`."""
    with parallel(num_threads=threads):
        run_member(member, context, threadid(), rp_team_size())


cdef void barrier() noexcept nogil:
    rp_barrier()


cdef Watch start_watch() noexcept nogil:
    cdef Watch watch
    watch.stopped, watch.due, watch.float_mode = False, 0, rp_get_float_mode()
    return watch


cdef void look_for_signals(Watch* watch) noexcept with gil:
    cdef uint64_t mode = rp_get_float_mode()
    rp_set_float_mode(watch.float_mode)
    watch.stopped = PyErr_CheckSignals() != 0
    rp_set_float_mode(mode)


cdef bint interrupted(Watch* watch, int worker) noexcept nogil:
    """Whether to stop. Worker 0 runs Python's signal handlers now and then; NULL never stops."""
    cdef timespec clock
    cdef double now
    if watch == NULL:
        return False
    if worker == 0 and not watch.stopped:
        clock_gettime(CLOCK_MONOTONIC, &clock)
        now = clock.tv_sec + 1e-9 * clock.tv_nsec
        if now > watch.due:
            if watch.due:
                look_for_signals(watch)
            watch.due = now + WATCH_SECONDS
    return watch.stopped


cdef int check(Status status) except -1:
    if status == NO_MEMORY:
        raise MemoryError("rnnprim could not allocate working memory for arrays of this size")
    return -1 if status == INTERRUPTED else 0
