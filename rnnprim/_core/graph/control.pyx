"""The steps that decide what runs next: loops, branches, and the end of a stage."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from rnnprim._core.base.arrays cimport new_array
from rnnprim._core.base.kernels cimport rp_view
from rnnprim._core.base.memory cimport borrow, give_back
from rnnprim._core.base.team cimport interrupted
from rnnprim._core.graph.steps cimport (
    FINISHED, KEEPS, REFUSED, RP_GRADUAL_MODE, SHORT_OF_MEMORY, STEP_COST, STOPPED, WATCHED_WORK,
    Outcome, Run, NativeStep, StepList, rp_place, rp_place_of, rp_set_float_mode,
)

cnp.import_array()


cdef class Loop(NativeStep):
    """Runs its body for each row of the walk.

    Its places are the `sequences` that it reads and the `stacks` that it writes, with a row for
    each step, and then the states. Each of those has two rows, which take turns as its old and new
    values. `cursors` has the base that points at each current row, and then two for each state.

    A `conditional` loop ends early once its first state is false. Its one number is the rows that
    its stacks have room for, and they move to a larger block whenever they are full.
    """

    cdef StepList body
    cdef cnp.ndarray cursors
    cdef Py_ssize_t sequences, stacks, states, period
    cdef bint conditional
    cdef char* grown

    def __cinit__(self, target, form, table, StepList body, cursors, sequences, stacks,
                  conditional):
        self.body, self.cursors = body, np.array(cursors, np.intp)
        self.sequences, self.stacks = sequences, stacks
        self.states = (len(cursors) - sequences - stacks) // 2
        self.conditional = self.holds = conditional

    def __dealloc__(self):
        give_back(self.grown)

    cdef void release(self) noexcept:
        give_back(self.grown)
        self.grown = NULL

    cdef void resize(self) noexcept nogil:
        self.body.resize()
        self.work, self.scratch = (self.body.work + 1) * self.walk.shape[0], self.body.scratch
        self.period = <Py_ssize_t>(WATCHED_WORK / (self.body.work + STEP_COST))

    cdef bint grow(self, uintptr_t* bases, Py_ssize_t rows) noexcept nogil:
        """Gives each stack, which has so many rows, room for twice as many."""
        cdef const Py_ssize_t* cursors = <Py_ssize_t*>self.cursors.data
        cdef const rp_place* place
        cdef Py_ssize_t index, filled
        cdef double size = 0
        for index in range(self.sequences, self.sequences + self.stacks):
            size += 2.0 * rows * rp_place_of(&self.walk, index).strides[0] + 128
        cdef char* block = <char*>borrow(size)
        cdef char* room = block
        if block == NULL:
            return False
        for index in range(self.sequences, self.sequences + self.stacks):
            place = rp_place_of(&self.walk, index)
            filled = rows * place.strides[0]
            memcpy(room, <char*>bases[place.base], filled)
            bases[place.base], bases[cursors[index]] = <uintptr_t>room, <uintptr_t>room + filled
            room += (2 * filled + 63) // 64 * 64
        give_back(self.grown)
        self.grown = block
        return True

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef Py_ssize_t walked = self.sequences + self.stacks, room = self.numbers[0]
        cdef const Py_ssize_t* cursors = <Py_ssize_t*>self.cursors.data
        cdef const Py_ssize_t* pairs = cursors + walked
        cdef uintptr_t* bases = run.bases
        cdef Py_ssize_t index, step, unwatched = 0
        cdef Outcome outcome
        cdef rp_view both
        for index in range(walked):
            bases[cursors[index]] = <uintptr_t>self.view(run, index).data
        for index in range(self.states):
            both = self.view(run, walked + index)
            bases[pairs[2 * index]] = <uintptr_t>both.data
            bases[pairs[2 * index + 1]] = <uintptr_t>both.data + both.row_stride
        for step in range(self.walk.shape[0]):
            if self.conditional and not (<char*>bases[pairs[0]])[0]:
                break
            if step == room:
                if not self.grow(bases, room):
                    return SHORT_OF_MEMORY
                room *= 2
            unwatched += 1
            if unwatched > self.period:
                unwatched = 0
                if interrupted(run.watch, 0):
                    return STOPPED
            outcome = self.body.run(run)
            if outcome != FINISHED:
                return outcome
            run.turn = not run.turn
            for index in range(walked):
                bases[cursors[index]] += rp_place_of(&self.walk, index).strides[0]
            for index in range(0, 2 * self.states, 2):
                bases[pairs[index]], bases[pairs[index + 1]] = (
                    bases[pairs[index + 1]], bases[pairs[index]]
                )
        return FINISHED


cdef class Branch(NativeStep):
    """Runs one of two lists of steps, by the boolean in its place."""

    cdef StepList yes, no

    def __cinit__(self, target, form, table, StepList yes, StepList no):
        self.yes, self.no = yes, no

    cdef void resize(self) noexcept nogil:
        self.yes.resize()
        self.no.resize()
        self.work = max(self.yes.work, self.no.work)
        self.scratch = max(self.yes.scratch, self.no.scratch)

    cdef Outcome run(self, Run* run) noexcept nogil:
        return self.yes.run(run) if self.view(run, 0).data[0] else self.no.run(run)


cdef class ReportStep(NativeStep):
    """Ends a stage, and shows the next one a dense row of values."""

    cdef Outcome run(self, Run* run) noexcept nogil:
        cdef rp_view values = self.view(run, 0)
        run.report, run.report_bytes = values.data, values.rows * values.row_stride
        return FINISHED


cdef class PythonCall(NativeStep):
    """Ends a stage with a Python function of its dense places, whose ranks and shapes are its
    numbers. It points `bases`, by the number of a result, at the arrays that come back, and reports
    their count, their types, and each one's rank and shape.
    """

    cdef object function, failure
    cdef list dtypes, results
    cdef dict bases
    cdef bytes report

    def __cinit__(self, target, form, table, function, list dtypes, dict bases):
        self.function, self.dtypes, self.bases, self.holds = function, dtypes, bases, True

    cdef void release(self) noexcept:
        self.results = self.failure = None

    cdef object error(self):
        return self.failure

    cdef Outcome run(self, Run* run) noexcept nogil:
        rp_set_float_mode(run.callers_mode)
        with gil:
            try:
                self.failure = None
                self.call(run)
            except BaseException as error:
                self.failure = error
        rp_set_float_mode(RP_GRADUAL_MODE)
        run.failed, run.mode = <void*>self, KEEPS
        return FINISHED if self.failure is None else REFUSED

    cdef int call(self, Run* run) except -1:
        """The function gets copies, since a traceback may keep them longer than the arena lasts."""
        cdef const Py_ssize_t* sizes = self.numbers
        cdef cnp.ndarray array
        cdef list arrays = []
        for place, dtype in enumerate(self.dtypes):
            array = new_array(sizes[0], <cnp.npy_intp*>sizes + 1, dtype)
            if cnp.PyArray_NBYTES(array):
                memcpy(array.data, self.view(run, place).data, cnp.PyArray_NBYTES(array))
            arrays.append(array)
            sizes += 1 + sizes[0]
        self.results = [np.require(each, None, "CA") for each in self.function(arrays)]
        for number, base in self.bases.items():
            if number < len(self.results):
                run.bases[base] = <uintptr_t>cnp.PyArray_DATA(self.results[number])
        report = [len(self.results), *[ord(each.dtype.char) for each in self.results]]
        report += [size for each in self.results for size in (each.ndim, *each.shape)]
        self.report = np.array(report, np.int64).tobytes()
        run.report, run.report_bytes = self.report, len(self.report)
        return 0
