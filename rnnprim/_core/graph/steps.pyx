"""The steps that walk arrays element by element, and the list that runs steps in order.

A step takes its walk as `rank`, and a `table` of the shape and then each place as graph/steps.h
lays one out. The planner has checked all sizes, and no array is empty. A step never changes, so
any number of threads may run it, each with its own arena.
"""

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.math cimport isnan
from libc.stdlib cimport free, malloc
from libc.string cimport memcmp, memcpy

from rnnprim._core.base.kernels cimport divide_up, rp_block
from rnnprim._core.base.team cimport interrupted, now, share_out, threads_for

cnp.import_array()

OPERATIONS = {name: number for number, name in enumerate(RP_OPERATION_NAMES.decode().split())}
REGISTERS, REGISTER_FLOATS = RP_REGISTERS, RP_REGISTER_FLOATS

cdef enum:
    ELEMENT_COST = 8  # one pass over an element takes about as long as this many f32 operations
    STEP_COST = 2000  # and so does starting a step
    WATCHED_WORK = 1 << 20  # between two looks at the clock, for signals

cdef Py_ssize_t[RP_MAX_AXES] ORIGIN


cdef struct Sharing:
    void* step
    Run* run
    Py_ssize_t shares


cdef void run_one_share(void* context, Py_ssize_t share, int worker) noexcept nogil:
    cdef const Sharing* s = <Sharing*>context
    (<Step>s.step).run_share(s.run, share, s.shares)


cdef class Step:
    def __cinit__(self, Py_ssize_t number, Py_ssize_t rank, cnp.ndarray table not None, *_):
        if rank > RP_MAX_AXES:
            raise ValueError(f"an array has {rank} axes; the limit is {RP_MAX_AXES}")
        self.number, self.table = number, table
        self.walk.rank, self.walk.shape = rank, <Py_ssize_t*>cnp.PyArray_DATA(self.table)
        self.walk.places, self.matrices = self.walk.shape + rank, 1
        cdef Py_ssize_t axis
        for axis in range(rank - 2):
            self.matrices *= self.walk.shape[axis]
        self.work = (<double>ELEMENT_COST * self.matrices * self.walk.shape[rank - 2]
                     * self.walk.shape[rank - 1])

    cdef Outcome run(self, Run* run) noexcept nogil:
        """A step that cannot fail only says how to run a share of itself."""
        cdef Sharing sharing
        sharing.shares = 1 if run.serial or self.work < WATCHED_WORK else threads_for(self.work)
        if sharing.shares == 1:
            self.run_share(run, 0, 1)
        else:
            sharing.step, sharing.run = <void*>self, run
            share_out(run_one_share, &sharing, sharing.shares, <int>sharing.shares)
        return FINISHED

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        pass

    cdef rp_view view(self, const Run* run, Py_ssize_t place) noexcept nogil:
        """The first matrix of a place."""
        return rp_matrix_at(&self.walk, place, run.bases, ORIGIN)

    cdef Outcome fail(self, Run* run, Outcome outcome, const float* found) noexcept nogil:
        run.failed, run.found = <void*>self, found
        return outcome


@cython.final
cdef class Steps:
    def __cinit__(self, steps):
        self.owned = tuple(steps)
        self.count, self.steps = len(self.owned), <void**>malloc((len(steps) + 1) * sizeof(void*))
        if self.steps == NULL:
            raise MemoryError
        for index in range(self.count):
            self.steps[index] = PyTuple_GET_ITEM(self.owned, index)
            self.work += (<Step?>self.owned[index]).work + STEP_COST

    def __dealloc__(self):
        free(self.steps)

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef Py_ssize_t index
        cdef int64_t start = 0
        cdef Outcome outcome
        for index in range(self.count):
            if (<Step>self.steps[index]).work > WATCHED_WORK and interrupted(run.watch, 0):
                return STOPPED
            if run.times:
                start = now()
            outcome = (<Step>self.steps[index]).run(run)
            if run.times:
                run.times[(<Step>self.steps[index]).number] += now() - start
            if outcome != FINISHED:
                return outcome
        return FINISHED


cdef class Map(Step):
    """A vector program. `code` has six numbers for each instruction."""

    cdef rp_map map
    cdef object code
    cdef Py_ssize_t tiles

    def __cinit__(self, number, rank, table, list code, tile_rows, tile_columns, register_floats):
        self.code = np.array(code, np.int32)
        self.map = rp_map(self.walk, <rp_instruction*>cnp.PyArray_DATA(self.code), len(code) // 6,
                          tile_rows, tile_columns, register_floats)
        self.tiles = (self.matrices * divide_up(self.walk.shape[rank - 2], tile_rows)
                      * divide_up(self.walk.shape[rank - 1], tile_columns))
        self.work *= 0.5 + 0.5 * self.map.length

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef Py_ssize_t first = 0, last = self.tiles
        if shares > 1:
            first, last = last * share // shares, last * (share + 1) // shares
        (<const rp_graph_kernels*>run.kernels.graph).map(&self.map, run.kernels, run.bases, first,
                                                         last)


cdef class Reduce(Step):
    """Folds the last axis of the first place into the second, whose rows are dense."""

    cdef int operation

    def __cinit__(self, number, rank, table, operation):
        self.operation = OPERATIONS[operation]

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef Py_ssize_t[RP_MAX_AXES] index
        cdef Py_ssize_t matrix, first = 0, last = self.walk.shape[self.walk.rank - 2]
        cdef rp_view source
        if shares > 1:
            first, last = last * share // shares, last * (share + 1) // shares
        for matrix in range(self.matrices):
            rp_unravel(&self.walk, matrix, index)
            source = rp_matrix_at(&self.walk, 0, run.bases, index)
            source = rp_block(&source, first, 0, last - first, source.columns)
            (<const rp_graph_kernels*>run.kernels.graph).reduce(
                self.operation, <float*>rp_matrix_at(&self.walk, 1, run.bases, index).data + first,
                &source
            )


cdef class Depthwise(Step):
    """Filters the windows that start in the first place into the second, by the third's weights."""

    cdef const Py_ssize_t[::1] offsets

    def __cinit__(self, number, rank, table, offsets):
        self.offsets = np.array(offsets, np.intp)
        self.work *= 1 + 0.5 * len(offsets)

    cdef void run_share(self, Run* run, Py_ssize_t share, Py_ssize_t shares) noexcept nogil:
        cdef Py_ssize_t[RP_MAX_AXES] index
        cdef Py_ssize_t matrix, rows = self.walk.shape[self.walk.rank - 2]
        cdef Py_ssize_t first = rows * share // shares, last = rows * (share + 1) // shares
        cdef rp_filters filters = rp_filters(self.offsets.shape[0], &self.offsets[0],
                                             <float*>self.view(run, 2).data)
        cdef rp_view source, to
        for matrix in range(self.matrices):
            rp_unravel(&self.walk, matrix, index)
            source = rp_matrix_at(&self.walk, 0, run.bases, index)
            to = rp_matrix_at(&self.walk, 1, run.bases, index)
            source = rp_block(&source, first, 0, last - first, source.columns)
            to = rp_block(&to, first, 0, last - first, to.columns)
            (<const rp_graph_kernels*>run.kernels.graph).depthwise(&to, &source, &filters)


cdef class Check(Step):
    """Fails unless each of a dense row of values is within the bounds."""

    cdef readonly long low, high
    cdef readonly object subject  # gives the name of the values

    def __cinit__(self, number, rank, table, low, high, subject, *_):
        self.low, self.high, self.subject = low, high, subject

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef const float* values = <float*>self.view(run, 0).data
        cdef Py_ssize_t index
        for index in range(self.walk.shape[0]):
            if not self.low <= <double>values[index] <= self.high:
                return self.fail(run, OUT_OF_RANGE, values + index)
        return FINISHED


cdef class Take(Check):
    """Checks the indices in the first place, and copies those rows of the second to the third.

    With an `operation` it scatters: each row of the third place goes to that row of the second.
    """

    cdef int operation

    def __cinit__(self, number, rank, table, low, high, subject, operation):
        self.operation = OPERATIONS[operation] if operation else -1

    cdef Outcome run(self, Run* run) noexcept nogil:
        if Check.run(self, run) != FINISHED:
            return OUT_OF_RANGE
        cdef const float* indices = <float*>self.view(run, 0).data
        cdef rp_view table = self.view(run, 1), rows = self.view(run, 2)
        cdef Py_ssize_t row, index
        cdef char* chosen
        for row in range(rows.rows):
            index = <Py_ssize_t>indices[row]
            chosen = table.data + (index - self.low if index < 0 else index) * table.row_stride
            if self.operation < 0:
                memcpy(rows.data + row * rows.row_stride, chosen, 4 * rows.columns)
            else:
                update(self.operation, <float*>chosen, <float*>(rows.data + row * rows.row_stride),
                       rows.columns)
        return FINISHED


cdef void update(int operation, float* to, const float* values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        if operation == RP_DO_add:
            to[i] += values[i]
        elif operation == RP_DO_multiply:
            to[i] *= values[i]
        elif not (operation == RP_DO_maximum and (isnan(to[i]) or to[i] >= values[i])
                  or operation == RP_DO_minimum and (isnan(to[i]) or to[i] <= values[i])):
            to[i] = values[i]


cdef class Guard(Step):
    """Fails unless a dense row of values has the bytes that the plan was made for."""

    cdef readonly Py_ssize_t position  # among the plan's guards
    cdef readonly bytes expected
    cdef const char* data

    def __cinit__(self, number, rank, table, position, bytes expected):
        self.position, self.expected, self.data = position, expected, expected

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef const float* values = <float*>self.view(run, 0).data
        if self.position < run.settled or not memcmp(values, self.data, 4 * self.walk.shape[0]):
            return FINISHED
        return self.fail(run, OTHER_VALUE, values)


cdef inline bint precedes(const float* values, float first, float second) noexcept nogil:
    cdef float a = values[<Py_ssize_t>first], b = values[<Py_ssize_t>second]
    if isnan(a) != isnan(b):
        return isnan(b)
    return a < b or not a > b and first < second


cdef class Argsort(Step):
    """The order of each dense row of the first place, into the second, by Shell's sort."""

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef rp_view source = self.view(run, 0), to = self.view(run, 1)
        cdef Py_ssize_t row, gap, index, place
        cdef const float* values
        cdef float* order
        for row in range(source.rows):
            values = <float*>(source.data + row * source.row_stride)
            order, gap = <float*>(to.data + row * to.row_stride), source.columns
            for index in range(source.columns):
                order[index] = index
            while gap > 1:
                gap = max(1, gap * 5 // 11)
                for index in range(gap, source.columns):
                    place = index
                    while place >= gap and precedes(values, order[place], order[place - gap]):
                        order[place], order[place - gap] = order[place - gap], order[place]
                        place -= gap
        return FINISHED


cdef class Loop(Step):
    """Runs its body for each row of the walk.

    The first `sequences` places have a row for each step, and each of the others has two, which
    take turns as a state's old and new values. `cursors` has the base that points at each
    sequence's current row, and then two bases for each state. A `conditional` loop ends early once
    its first state is 0.
    """

    cdef Steps body
    cdef const Py_ssize_t[::1] cursors
    cdef Py_ssize_t sequences, states, period
    cdef bint conditional

    def __cinit__(self, number, rank, table, body, cursors, sequences, conditional):
        self.body, self.cursors = Steps(body), np.array([*cursors, 0], np.intp)
        self.sequences, self.states = sequences, (len(cursors) - sequences) // 2
        self.conditional, self.work = conditional, (self.body.work + 1) * self.walk.shape[0]
        self.period = <Py_ssize_t>(WATCHED_WORK / (self.body.work + STEP_COST))

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef const Py_ssize_t* cursors = &self.cursors[0]
        cdef const Py_ssize_t* pairs = cursors + self.sequences
        cdef const Py_ssize_t* strides = self.walk.places + 3
        cdef uintptr_t* bases = run.bases
        cdef Py_ssize_t index, _, unwatched = 0
        cdef Outcome outcome
        cdef rp_view both
        for index in range(self.sequences):
            bases[cursors[index]] = <uintptr_t>self.view(run, index).data
        for index in range(self.states):
            both = self.view(run, self.sequences + index)
            bases[pairs[2 * index]] = <uintptr_t>both.data
            bases[pairs[2 * index + 1]] = <uintptr_t>both.data + both.row_stride
        for _ in range(self.walk.shape[0]):
            if self.conditional and (<float*>bases[pairs[0]])[0] == 0:
                break
            unwatched += 1
            if unwatched > self.period:
                unwatched = 0
                if interrupted(run.watch, 0):
                    return STOPPED
            outcome = self.body.run(run)
            if outcome != FINISHED:
                return outcome
            run.turn = not run.turn
            for index in range(self.sequences):
                bases[cursors[index]] += strides[index * (3 + self.walk.rank)]
            for index in range(0, 2 * self.states, 2):
                bases[pairs[index]], bases[pairs[index + 1]] = (
                    bases[pairs[index + 1]], bases[pairs[index]]
                )
        return FINISHED
