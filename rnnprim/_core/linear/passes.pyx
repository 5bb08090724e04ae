"""Shares the tasks of a linear recurrence among threads. No two tasks write the same element."""

from rnnprim._core.base.kernels cimport divide_up, rp_round_up
from rnnprim._core.base.memory cimport borrow, give_back
from rnnprim._core.base.team cimport DONE, INTERRUPTED, NO_MEMORY, interrupted, share_out

cdef enum:
    # With this many heads for each thread, an uneven deal costs less than reading q and k again.
    PLENTY_OF_HEADS = 4


cdef struct SharedPass:
    const rp_kernels* kernels
    const rp_pass* way
    const void* call
    Watch* watch
    char* scratch
    Py_ssize_t scratch_of_each, tasks, shares


cdef struct Worker:
    rp_worker base
    Watch* watch
    int number


cdef int stops(const rp_worker* worker) noexcept nogil:
    return interrupted((<Worker*>worker).watch, (<Worker*>worker).number)


cdef void run_share(void* context, Py_ssize_t share, int number) noexcept nogil:
    cdef const SharedPass* s = <SharedPass*>context
    cdef Worker worker
    cdef Py_ssize_t task
    worker.base.kernels, worker.base.scratch = s.kernels, s.scratch + share * s.scratch_of_each
    worker.base.stops, worker.watch, worker.number = stops, s.watch, number
    for task in range(s.tasks * share // s.shares, s.tasks * (share + 1) // s.shares):
        if s.watch and s.watch.stopped:
            break
        s.way.run(s.call, task, &worker.base)


cdef Status run_pass(const rp_kernels* kernels, const rp_pass* way, const void* call, int threads,
                     Watch* watch) noexcept nogil:
    cdef Py_ssize_t tasks = way.tasks(call), size = way.scratch(call)
    threads = <int>min(<Py_ssize_t>threads, tasks)
    cdef char* scratch = <char*>borrow(<double>threads * size)
    if scratch == NULL:
        return NO_MEMORY
    cdef SharedPass sharing = SharedPass(kernels, way, call, watch, scratch, size, tasks, threads)
    share_out(run_share, &sharing, threads, threads)
    give_back(scratch)
    return INTERRUPTED if watch and watch.stopped else DONE


cdef Py_ssize_t common_divisor(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    while b:
        a, b = b, a % b
    return a


cdef void deal_columns(rp_attention* call, int threads) noexcept nogil:
    """Cuts each head into strips where whole heads would leave threads idle. No bit changes."""
    cdef Py_ssize_t heads = call.rows * call.heads, strips = 1
    if heads < PLENTY_OF_HEADS * threads:
        strips = threads // common_divisor(heads, threads)
    call.columns_per_task = rp_round_up(divide_up(call.columns, strips), RP_STRIP)
