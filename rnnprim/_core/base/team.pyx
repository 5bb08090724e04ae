"""Runs work on several threads, each in the kernels' floating-point mode.

Scans and graphs meet at every step, so they use the pool of os/pool.h, which never waits for a late
thread. Reorders and the blocks of a large product use `prange`, the library's only OpenMP region.
"""

from cython.parallel cimport prange, threadid
from libc.limits cimport INT_MAX


cdef extern from "rnnprim/os/openmp.h" nogil:
    const bint RP_HAS_OPENMP
    int rnnprim_thread_limit
    bint rp_in_parallel()
    int rp_processors()
    void rp_end_openmp_team()

cdef extern from "rnnprim/os/governor.h" nogil:
    ctypedef struct rp_demand:
        pass
    bint ungoverned "rp_governor.disabled"
    bint rp_is_backing_off()
    void rp_account(int64_t ran, int64_t lost)
    bint rp_repays(rp_demand* demand, int64_t work, int64_t price, int leak)

cdef extern from "rnnprim/os/pool.h" nogil:
    bint rp_share_out(Task task, void* context, Py_ssize_t count, int threads)
    void rp_forget_workers()
    bint rp_can_start(int count)

cdef extern from "rnnprim/os/float_mode.h" nogil:
    const uint64_t RP_FLUSHING_MODE
    bint rp_is_flushing(uint64_t mode)
    uint64_t rp_get_float_mode()
    void rp_set_float_mode(uint64_t mode)

cdef extern from "rnnprim/os/system.h" nogil:
    int64_t rp_now()
    int64_t rp_time_run()
    int rp_confined_cpus()
    void rp_on_fork(void (*before)() noexcept nogil, void (*in_child)() noexcept nogil)

cdef extern from * nogil:
    """static _Thread_local int caller_limit = INT_MAX, call_limit = INT_MAX, openmp_team = 1;"""
    int caller_limit
    int call_limit  # of the model that this thread is running
    int openmp_team  # the size of this thread's largest region

cdef extern from "Python.h":
    int PyErr_CheckSignals()  # leaves the exception set, for `check` to raise
    unsigned long PyThread_get_thread_ident() nogil

# Work for each thread, in f32 operations: about ten times the cost of handing it over.
cdef double THREAD_OPERATIONS = 1e6
cdef double OPERATIONS_PER_NANOSECOND = 100  # roughly, of one core

cdef enum:  # times are in nanoseconds
    # Work repays waking the pool if it takes this long, or fills one part in POOL_LEAK of the time.
    POOL_PRICE = 250_000
    POOL_LEAK = 16
    # OpenMP's threads spin for about this long after a region, which only steady work repays.
    OPENMP_PRICE = 10_000_000
    OPENMP_LEAK = 2
    # Between looks for signals. Each takes the GIL, which a busy interpreter gives up only slowly.
    WATCH_PERIOD = 200_000_000

HAS_OPENMP = bool(RP_HAS_OPENMP)
cdef bint forked = False
cdef rp_demand pool_demand, openmp_demand


cdef void before_fork() noexcept nogil:
    """GNU OpenMP's threads do not survive fork, and a child would wait for them for ever."""
    global openmp_team
    if openmp_team > 1:
        rp_end_openmp_team()
        openmp_team = 1


cdef void after_fork() noexcept nogil:
    """Another library may have left OpenMP a team, so a child keeps to the pool."""
    global forked
    forked = True
    rp_forget_workers()


rp_on_fork(before_fork, after_fork)


def mark_forked():
    global forked
    forked = True


def insist_on_threads(bint insists):
    """For tests: calls get their threads whether or not those pay. Gives the setting before."""
    global ungoverned
    before, ungoverned = ungoverned, insists
    return before


def processors():
    """The CPUs that OpenMP may place threads on."""
    return rp_processors()


def confined_cpus():
    """Those in the affinity mask of Windows, which `os` does not show; 0 if there is none."""
    return rp_confined_cpus()


def set_limit(int threads):
    global rnnprim_thread_limit
    rnnprim_thread_limit = threads


def swap_caller_limit(int threads):
    """Sets a second limit, for the calls of this thread alone, and gives the one before."""
    global caller_limit
    before, caller_limit = caller_limit, threads
    return before


def swap_call_limit(int threads):
    """As `swap_caller_limit`, for a caller that has no threads of its own to offer."""
    global call_limit
    before, call_limit = call_limit, threads
    return before


def get_limit():
    return rnnprim_thread_limit


cdef int threads_for(double operations) noexcept nogil:
    """How many threads a call with this much work should use now."""
    if operations < 2 * THREAD_OPERATIONS:
        return 1
    cdef int limit = min(rnnprim_thread_limit, caller_limit, call_limit)
    cdef int64_t work = <int64_t>min(operations / OPERATIONS_PER_NANOSECOND, <double>POOL_PRICE)
    if (limit == 1 or rp_in_parallel() or rp_is_backing_off()
            or not rp_repays(&pool_demand, work, POOL_PRICE, POOL_LEAK)):
        return 1
    return <int>min(<double>limit, operations / THREAD_OPERATIONS)


cdef inline uint64_t enter_kernels() noexcept nogil:
    """Sets the kernels' floating-point mode, and gives the one to put back."""
    cdef uint64_t mode = rp_get_float_mode()
    if not rp_is_flushing(mode):
        rp_set_float_mode(RP_FLUSHING_MODE)
    return mode


cdef inline void leave_kernels(uint64_t mode) noexcept nogil:
    if not rp_is_flushing(mode):
        rp_set_float_mode(mode)


cdef void run_on_pool(Task task, void* context, Py_ssize_t count, int threads) noexcept nogil:
    cdef uint64_t mode = enter_kernels()
    cdef Py_ssize_t index
    if threads < 2 or not rp_share_out(task, context, count, threads):
        for index in range(count):
            task(context, index, 0)
    leave_kernels(mode)


cdef int64_t run_timed(Task task, void* context, Py_ssize_t index, int worker) noexcept nogil:
    """Gives the CPU time that the task took."""
    cdef uint64_t mode = enter_kernels()
    cdef int64_t start = rp_time_run()
    task(context, index, worker)
    leave_kernels(mode)
    return rp_time_run() - start


cdef bint run_on_openmp(Task task, void* context, Py_ssize_t count, int threads) noexcept nogil:
    """False, with nothing run, where OpenMP is missing or unsafe."""
    global openmp_team
    if not RP_HAS_OPENMP or forked or threads > openmp_team and not rp_can_start(threads - 1):
        return False
    cdef Py_ssize_t index
    cdef int64_t start = rp_now(), ran = 0
    openmp_team = max(openmp_team, threads)
    for index in prange(count, num_threads=threads, schedule="static", chunksize=1):
        ran += run_timed(task, context, index, threadid())
    cdef int64_t saved = ran - (rp_now() - start)
    rp_account(max(saved, 0), max(-saved, 0))
    return True


cdef inline int granted(Py_ssize_t count, int threads) noexcept nogil:
    if threads < 2 or count < 2 or rp_in_parallel() or rp_is_backing_off():
        return 1
    return <int>min(<Py_ssize_t>threads, count)


cdef void share_out(Task task, void* context, Py_ssize_t count, int threads) noexcept nogil:
    """Runs the tasks on the caller and the pool. No task may wait for another.

    A caller with a limit of its own is PyTorch. Its OpenMP threads spin between its operators, and
    would keep the cores from the pool, so they take the tasks themselves.
    """
    threads = granted(count, threads)
    if threads == 1 or caller_limit == INT_MAX or not run_on_openmp(task, context, count, threads):
        run_on_pool(task, context, count, threads)


cdef void parallel_for(Task task, void* context, Py_ssize_t count, int threads) noexcept nogil:
    """Runs the tasks by `prange`, or as `share_out` does while they are too seldom to repay it."""
    threads = granted(count, threads)
    if threads == 1:
        run_on_pool(task, context, count, 1)
        return
    cdef int64_t start = rp_now()
    if not (rp_repays(&openmp_demand, 0, OPENMP_PRICE, OPENMP_LEAK)
            and run_on_openmp(task, context, count, threads)):
        share_out(task, context, count, threads)
    rp_repays(&openmp_demand, rp_now() - start, OPENMP_PRICE, OPENMP_LEAK)


cdef int64_t now() noexcept nogil:
    """In nanoseconds."""
    return rp_now()


cdef Watch start_watch() noexcept nogil:
    cdef Watch watch
    watch.stopped, watch.due, watch.float_mode = False, 0, rp_get_float_mode()
    watch.thread = PyThread_get_thread_ident()
    return watch


cdef void look_for_signals(Watch* watch) noexcept with gil:
    cdef uint64_t mode = rp_get_float_mode()
    rp_set_float_mode(watch.float_mode)
    watch.stopped = PyErr_CheckSignals() != 0
    rp_set_float_mode(mode)


cdef bint interrupted(Watch* watch, int worker) noexcept nogil:
    """Whether to stop. The caller runs Python's signal handlers now and then; NULL never stops."""
    cdef int64_t time
    if watch == NULL:
        return False
    if worker == 0 and not watch.stopped and watch.thread == PyThread_get_thread_ident():
        time = rp_now()
        if time > watch.due:
            if watch.due:
                look_for_signals(watch)
            watch.due = time + WATCH_PERIOD
    return watch.stopped


cdef int check(Status status) except -1:
    if status == NO_MEMORY:
        raise MemoryError("rnnprim could not allocate working memory for arrays of this size")
    return -1 if status == INTERRUPTED else 0
