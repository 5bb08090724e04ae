"""What all native steps share, and the list that runs them in order.

A step reads its sizes from a table: the shape of its walk, then each place as graph/steps.h lays
one out, then its other numbers. A call with new sizes rewrites that table, and `resize` works out
what follows from it. The plan's conditions hold by then, so no array is empty and all sizes fit.
A step belongs to one thread at a time.
"""

cimport cython
cimport numpy as cnp
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.stdlib cimport free, malloc

from rnnprim._core.base.targets cimport Target
from rnnprim._core.base.team cimport interrupted, now, share_out, threads_for

cnp.import_array()

ANY_MODE, FLUSHING, GRADUAL = <int>EITHER, <int>FLUSHES, <int>KEEPS

cdef Py_ssize_t[RP_MAX_AXES] ORIGIN


cdef struct SharedStep:
    void* step
    Run* run
    Py_ssize_t shares


cdef void run_one_share(void* context, Py_ssize_t share, int worker) noexcept nogil:
    """Every thread comes here in the flushing mode."""
    cdef const SharedStep* s = <SharedStep*>context
    if (<NativeStep>s.step).mode == KEEPS:
        rp_set_float_mode(RP_GRADUAL_MODE)
    (<NativeStep>s.step).run_share(s.run, share, s.shares)
    if (<NativeStep>s.step).mode == KEEPS:
        rp_set_float_mode(RP_FLUSHING_MODE)


cdef class NativeStep:
    """`form` has its number, the rank and the places of its walk, `varies` and its mode."""

    def __cinit__(self, Target target not None, tuple form, cnp.ndarray table not None, *_):
        cdef Py_ssize_t rank, places
        self.number, rank, places, self.varies, self.mode = form
        if rank > RP_MAX_AXES:
            raise ValueError(f"an array has {rank} axes; the limit is {RP_MAX_AXES}")
        self.kernels, self.table, self.is_stale = target.kernels, table, True
        self.walk.rank, self.walk.shape = rank, <Py_ssize_t*>table.data
        self.walk.places = self.walk.shape + rank
        self.numbers = self.walk.places + places * (3 + rank)

    cdef void resize(self) noexcept nogil:
        cdef Py_ssize_t axis, rank = self.walk.rank
        self.matrices = 1
        for axis in range(rank - 2):
            self.matrices *= self.walk.shape[axis]
        self.work = (<double>ELEMENT_COST * self.matrices * self.walk.shape[rank - 2]
                     * self.walk.shape[rank - 1])

    cdef Outcome run(self, Run* run) noexcept nogil:
        """A step that cannot fail only says how to run a share of itself."""
        cdef int threads = 1 if run.serial or self.work < WATCHED_WORK else threads_for(self.work)
        if threads == 1:
            self.run_share(run, 0, 1)
        else:
            self.share_among(run, threads)
        return FINISHED

    cdef void share_among(self, Run* run, int threads) noexcept nogil:
        cdef SharedStep sharing = SharedStep(<void*>self, run, threads)
        share_out(run_one_share, &sharing, threads, threads)

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        pass

    cdef rp_view view(self, const Run* run, Py_ssize_t place) noexcept nogil:
        """The first matrix of a place."""
        return rp_matrix_at(&self.walk, place, run.bases, ORIGIN)

    cdef object error(self):
        """The exception for a run that it has REFUSED."""

    cdef void release(self) noexcept:
        pass


@cython.final
cdef class StepList:
    def __cinit__(self, steps):
        self.owned = tuple(steps)
        self.count, self.steps = len(self.owned), <void**>malloc((len(steps) + 1) * sizeof(void*))
        if self.steps == NULL:
            raise MemoryError
        for index in range(self.count):
            self.steps[index] = <void*><NativeStep?><object>PyTuple_GET_ITEM(self.owned, index)

    def __dealloc__(self):
        free(self.steps)

    cdef void resize(self) noexcept nogil:
        cdef Py_ssize_t index
        cdef void* step
        self.work = self.scratch = 0
        for index in range(self.count):
            step = self.steps[index]
            if (<NativeStep>step).is_stale:
                (<NativeStep>step).resize()
                (<NativeStep>step).is_stale = (<NativeStep>step).varies
            self.work += (<NativeStep>step).work + STEP_COST
            self.scratch = max(self.scratch, (<NativeStep>step).scratch)

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef Py_ssize_t index
        cdef int64_t start = 0
        cdef Outcome outcome
        cdef void* step
        for index in range(self.count):
            step = self.steps[index]
            if (<NativeStep>step).work > WATCHED_WORK and interrupted(run.watch, 0):
                return STOPPED
            if run.times:
                start = now()
            if (<NativeStep>step).mode != EITHER and (<NativeStep>step).mode != run.mode:
                run.mode = (<NativeStep>step).mode
                rp_set_float_mode(RP_FLUSHING_MODE if run.mode == FLUSHES else RP_GRADUAL_MODE)
            outcome = (<NativeStep>step).run(run)
            if run.times:
                run.times[(<NativeStep>step).number] += now() - start
            if outcome != FINISHED:
                return outcome
        return FINISHED
