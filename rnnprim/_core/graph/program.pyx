"""A plan as native steps, and the call that takes arrays through the plan that fits them."""

import numpy as np

from rnnprim._core.base import team

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.string cimport memset

from rnnprim._core.base.arrays cimport as_array, borrowed_array, new_array
from rnnprim._core.base.claims cimport release, try_claim
from rnnprim._core.base.team cimport BRIEF_WORK, Watch, start_watch
from rnnprim._core.graph.stage cimport Stage
from rnnprim._core.graph.steps cimport DOUBTED, FINISHED, REFUSED, RP_MAX_AXES, STOPPED, NativeStep

cnp.import_array()

cdef object swap_call_limit = team.swap_call_limit

cdef extern from "Python.h":
    void* item_of "PyTuple_GET_ITEM"(void* items, Py_ssize_t index) nogil

cdef enum:
    CACHED_ELEMENTS = 1 << 14  # larger outputs come from the scratch cache
    MOST_ATTEMPTS = 1000  # of one call; each has to learn a report more than the one before


@cython.final
cdef class Program:
    """A plan with the sizes of its last call. `outputs` has each one's type, and the registers
    with its shape; or it is None, and the program stops at the report of its last stage."""

    def __cinit__(self, plan, stages, steps, cnp.ndarray table, cnp.ndarray registers, outputs):
        cdef cnp.ndarray bases = np.zeros(plan.bases, np.uintp)
        self.plan, self.stages, self.count = plan, tuple(stages), len(stages)
        self.holders = tuple([step for step in steps if (<NativeStep?>step).holds])
        self.outputs = None if outputs is None else tuple(outputs)
        self.kept = table, registers, bases
        self.table, self.registers = <int64_t*>table.data, <int64_t*>registers.data
        self.bases = <uintptr_t*>bases.data

    cdef bint accepts(self, Py_ssize_t stage, const char* report, Py_ssize_t size) noexcept nogil:
        """The stages before it have accepted theirs."""
        cdef void* own = item_of(<void*>self.stages, stage)
        if stage < self.checked and (<Stage>own).has_read(self.registers, report, size):
            return True
        self.checked = stage + (<Stage>own).read(self.registers, report, size)
        return self.checked > stage

    def admits(self, list seen):
        """Whether it serves a call whose first reports are these."""
        return admits(self, seen)

    cdef Outcome execute(self, Py_ssize_t stage, Run* run) noexcept nogil:
        cdef void* own = item_of(<void*>self.stages, stage)
        (<Stage>own).fill(self.registers, self.table)
        run.bases = self.bases
        return (<Stage>own).run(self.registers, run)

    cdef list new_outputs(self, Py_ssize_t inputs):
        cdef cnp.npy_intp[RP_MAX_AXES] shape
        cdef cnp.ndarray sizes, array
        cdef Py_ssize_t axis, rank
        cdef list arrays = []
        for dtype, sizes in self.outputs:
            rank = sizes.shape[0]
            if rank > RP_MAX_AXES:
                raise ValueError(f"an output has {rank} axes; the limit is {RP_MAX_AXES}")
            for axis in range(rank):
                shape[axis] = self.registers[(<int64_t*>sizes.data)[axis]]
            if cnp.PyArray_MultiplyList(shape, rank) < CACHED_ELEMENTS:
                array = new_array(rank, shape, dtype)
            else:
                array = borrowed_array(rank, shape, dtype)
            self.bases[1 + inputs + len(arrays)] = <uintptr_t>array.data
            arrays.append(array)
        return arrays

    cdef list call(self, list arrays, list seen, int64_t* times):
        """The outputs, for arrays that the first stage has accepted.

        If a later one needs another plan it gives None, and leaves the reports so far in `seen`.
        """
        cdef Py_ssize_t index
        cdef list results = None
        cdef Stage stage
        cdef Outcome outcome
        cdef Watch watch
        cdef Run run
        memset(&run, 0, sizeof(run))
        run.times = times
        for index in range(len(arrays)):
            self.bases[1 + index] = <uintptr_t>cnp.PyArray_DATA(arrays[index])
        for index in range(self.count + (self.outputs is None)):
            if index and (index == self.count
                          or not self.accepts(index, run.report, run.report_bytes)):
                seen[:] = [*self.last_reports(index), run.report[: run.report_bytes]]
                return None
            stage = <Stage>PyTuple_GET_ITEM(self.stages, index)
            if index == self.count - 1 and self.outputs is not None:
                results = self.new_outputs(len(arrays))
            stage.fill(self.registers, self.table)
            if stage.steps.work < BRIEF_WORK:
                outcome = self.execute(index, &run)
            else:
                watch, run.watch = start_watch(), &watch
                with nogil:
                    outcome = self.execute(index, &run)
                run.watch = NULL
            if outcome == DOUBTED:
                seen[:] = [shapes_of(arrays, True)]
                return None
            if outcome != FINISHED:
                raise_for(outcome, &run)
        return results

    cdef list last_reports(self, Py_ssize_t count):
        return [(<Stage>stage).last_report(self.registers) for stage in self.stages[:count]]

    cdef int finish(self) except -1:
        """Gives back what a call has borrowed."""
        for stage in self.stages:
            (<Stage>stage).release()
        for step in self.holders:
            (<NativeStep>step).release()
        return 0

    def run(self, list arrays, list seen, cnp.ndarray times=None):
        """As `call`, for a program that no other thread has. `times` has an int64 for each step."""
        if not admits(self, seen[:1]):
            raise ValueError("the size of an array is past the limit of 64 bits")
        try:
            return self.call(arrays, seen, NULL if times is None else <int64_t*>times.data)
        finally:
            self.finish()


cdef bint admits(Program program, list seen) except -1:
    cdef Py_ssize_t index
    if len(seen) > program.count:
        return False
    for index in range(len(seen)):
        if not program.accepts(index, <bytes>seen[index], len(<bytes>seen[index])):
            return False
    return True


cdef int raise_for(Outcome outcome, const Run* run) except -1:
    if outcome == STOPPED:
        return -1  # the signal's handler has raised
    if outcome == REFUSED:
        raise (<NativeStep>run.failed).error()
    raise MemoryError("rnnprim could not allocate working memory for arrays of this size")


cdef bytes shapes_of(list arrays, bint is_careful):
    """The first report of a call: each array's rank and shape, and then the flag."""
    cdef Py_ssize_t axis, count = 1
    for array in arrays:
        count += 1 + cnp.PyArray_NDIM(array)
    cdef bytes report = PyBytes_FromStringAndSize(NULL, 8 * count)
    cdef int64_t* size = <int64_t*>PyBytes_AS_STRING(report)
    for array in arrays:
        size[0] = cnp.PyArray_NDIM(array)
        for axis in range(size[0]):
            size[1 + axis] = cnp.PyArray_DIM(array, axis)
        size += 1 + size[0]
    size[0] = is_careful
    return report


cdef cnp.ndarray dense_integers(object value, str name, cnp.dtype dtype):
    """From integers of any type, if the values fit."""
    if not cnp.PyArray_CheckExact(value):
        as_array(value, name)  # for its errors
    array = np.asarray(value)
    if array.dtype.kind not in "biu" and array.size:
        raise TypeError(f"{name} has dtype {array.dtype}; expected {dtype}")
    if array.size and not np.can_cast(array.dtype, dtype):
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for found in int(array.min()), int(array.max()):
            if not low <= found <= high:
                raise ValueError(f"{name} holds {found}; expected {low} to {high}")
    return np.require(array, dtype, "CA")


cpdef cnp.ndarray dense_array(object value, str name, cnp.dtype dtype):
    """An input of this type as a program reads it, uncopied if it is that already."""
    if (cnp.PyArray_CheckExact(value) and (<cnp.ndarray>value).descr is dtype
            and cnp.PyArray_ISCARRAY_RO(value)):
        return value
    if dtype.type_num == cnp.NPY_FLOAT32:
        return np.require(as_array(value, name), dtype, "CA")
    if dtype.type_num == cnp.NPY_FLOAT16:
        with np.errstate(over="ignore"):
            return np.require(as_array(value, name), dtype, "CA")
    return dense_integers(value, name, dtype)


cdef class Runner:
    """The compiled base of `Function`: a call that fits one of its plans needs no Python."""

    def __init__(self, list names, list dtypes):
        self.names, self.dtypes, self.programs = names, dtypes, ()

    @property
    def _programs(self):
        with cython.critical_section(self):  # without a GIL, another thread might free it meanwhile
            return self.programs

    @_programs.setter
    def _programs(self, tuple programs not None):
        with cython.critical_section(self):
            _replaced, self.programs = self.programs, programs

    cpdef list _read(self, arrays):
        if len(arrays) != len(self.names):
            raise TypeError(f"got {len(arrays)} inputs; expected {len(self.names)}")
        return [dense_array(array, self.names[index], self.dtypes[index])
                for index, array in enumerate(arrays)]

    def __call__(self, arrays):
        return self.run(self._read(arrays), [], False)

    def _own_program(self, list arrays):
        """A program for these arrays that no other thread has, and the reports of their call."""
        cdef Program program = None
        while program is None:  # until no other thread has displaced the plan meanwhile
            seen = []
            self.run(arrays, seen, True)
            program = self.claim(seen)
        release(&program.busy)
        return program.plan.program(), seen

    cdef Program claim(self, list seen):
        """A program that admits the reports, claimed for this thread; or None."""
        cdef tuple programs
        cdef Program program, first
        cdef Py_ssize_t index
        with cython.critical_section(self):
            programs = self.programs
        for index in range(len(programs)):
            program = first = <Program>programs[index]
            while not try_claim(&program.busy):
                program = twin_of(program)
            if admits(program, seen):
                if index:
                    self._programs = (first, *programs[:index], *programs[index + 1 :])
                return program
            release(&program.busy)
        return None

    cdef list run(self, list arrays, list seen, bint keeps_reports):
        """The outputs. `seen` starts empty, and ends with all reports if it `keeps_reports`."""
        cdef Program program
        cdef list results
        seen.append(shapes_of(arrays, False))
        for _ in range(MOST_ATTEMPTS):
            program = self.claim(seen)
            if program is None:
                self._plan(arrays, seen)
                continue
            limit_before = swap_call_limit(self.threads) if self.threads else None
            try:
                results = program.call(arrays, seen, NULL)
                if keeps_reports and results is not None:
                    seen[:] = program.last_reports(program.count)
            finally:
                if limit_before is not None:
                    swap_call_limit(limit_before)
                program.finish()
                release(&program.busy)
            if results is not None:
                return results
        raise ValueError("the inputs keep changing while they are read")


cdef Program twin_of(Program program):
    cdef Program twin
    with cython.critical_section(program):
        twin = program.twin
    if twin is None:
        twin = program.plan.program()
        with cython.critical_section(program):
            _replaced, program.twin = program.twin, twin
    return twin
