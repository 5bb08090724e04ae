"""A plan as native steps, and the call that takes arrays through the plan that fits them."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset

from rnnprim._core.base.arrays cimport as_array, borrowed_floats, new_array
from rnnprim._core.base.memory cimport Block, new_block
from rnnprim._core.base.team cimport BRIEF_WORK, Watch, share_out, start_watch
from rnnprim._core.graph.steps cimport FINISHED, OTHER_VALUE, OUT_OF_RANGE, STOPPED, Step

cnp.import_array()

cdef cnp.dtype F32 = np.dtype(np.float32), INT64 = np.dtype(np.int64)

cdef enum:
    MAX_INTEGER = (1 << 24) - 1
    CACHED_FLOATS = 1 << 14  # larger outputs come from the scratch cache


cdef struct Execution:
    void* steps
    Run* run


cdef void run_steps(void* context, Py_ssize_t index, int worker) noexcept nogil:
    cdef Execution* execution = <Execution*>context
    execution.run.outcome = (<Steps>execution.steps).run(execution.run)


@cython.final
cdef class Program:
    def __cinit__(self, Target target, steps, list input_shapes, list outputs, arena_bytes, plan):
        self.target, self.steps, self.arena_bytes = target, Steps(steps), arena_bytes
        self.input_shapes, self.outputs, self.plan = input_shapes, outputs, plan
        shapes = input_shapes + [shape for shape, _ in outputs]
        self.sizes = np.array([n for shape in shapes for n in (len(shape), *shape)] + [0], np.intp)

    cdef Outcome execute(self, char* arena, Run* run) noexcept nogil:
        cdef Execution execution = Execution(<void*>self.steps, run)
        run.kernels, run.bases = self.target.kernels, <uintptr_t*>arena
        run.bases[0], run.bases[1] = 0, <uintptr_t>arena
        share_out(run_steps, &execution, 1, 1)  # for the kernels' floating-point mode
        return run.outcome

    cdef int raise_for(self, const Run* run) except -1:
        """For any outcome but FINISHED and OTHER_VALUE."""
        if run.outcome == STOPPED:
            return -1  # the signal's handler has raised
        if run.outcome != OUT_OF_RANGE:
            raise MemoryError("rnnprim could not allocate working memory for arrays of this size")
        check = <object>run.failed
        raise ValueError(f"{check.subject()} is {run.found[0]:.10g}; expected {check.low} to "
                         f"{check.high}")

    cdef bint fits(self, list arrays) noexcept:
        cdef cnp.npy_intp* size = &self.sizes[0]
        for array in arrays:
            if not (size[0] == cnp.PyArray_NDIM(array)
                    and cnp.PyArray_CompareLists(cnp.PyArray_DIMS(array), size + 1, size[0])):
                return False
            size += 1 + size[0]
        return True

    cdef list new_outputs(self, uintptr_t* ports):
        cdef cnp.npy_intp* size = &self.sizes[0]
        cdef Py_ssize_t index
        cdef list arrays = []
        for _ in range(len(self.input_shapes)):
            size += 1 + size[0]
        for index in range(len(self.outputs)):
            if cnp.PyArray_MultiplyList(size + 1, size[0]) < CACHED_FLOATS:
                array = new_array(size[0], size + 1, F32)
            else:
                array = borrowed_floats(size[0], size + 1)
            ports[index] = <uintptr_t>cnp.PyArray_DATA(array)
            arrays.append(array)
            size += 1 + size[0]
        return arrays

    cdef object call(self, list arrays, Py_ssize_t settled, object times):
        """The outputs; or, if a guard fails, its position and the bytes that it found."""
        cdef Block arena = new_block(self.arena_bytes, True)
        cdef Py_ssize_t index, inputs = len(arrays)
        for index in range(inputs):
            ports(arena.data)[index] = <uintptr_t>cnp.PyArray_DATA(arrays[index])
        cdef list results = self.new_outputs(ports(arena.data) + inputs)
        cdef Watch watch
        cdef Run run
        memset(&run, 0, sizeof(run))
        run.settled = settled
        if times is not None:
            run.times = <int64_t*>cnp.PyArray_DATA(times)
        if self.steps.work < BRIEF_WORK:
            self.execute(arena.data, &run)
        else:
            watch, run.watch = start_watch(), &watch
            with nogil:
                self.execute(arena.data, &run)
        if run.outcome == OTHER_VALUE:
            return ((<object>run.failed).position,
                    (<char*>run.found)[: 4 * (<Step>run.failed).walk.shape[0]])
        if run.outcome != FINISHED:
            self.raise_for(&run)
        for index, (_, dtype) in enumerate(self.outputs):
            if dtype is not F32:
                results[index] = results[index].astype(dtype)
        return results

    def run(self, list arrays, Py_ssize_t settled=0, cnp.ndarray times=None):
        """For arrays from `dense_floats` that fit. `times` has an int64 for each step."""
        return self.call(arrays, settled, times)


cdef tuple integer_bounds(object dtype):
    """The lowest and highest value that an input of this integer or boolean type may hold."""
    if dtype is INT64:  # the usual one, without a call to Python
        return -MAX_INTEGER, MAX_INTEGER
    if dtype.kind == "b":
        return 0, 1
    return max(np.iinfo(dtype).min, -MAX_INTEGER), min(np.iinfo(dtype).max, MAX_INTEGER)


cdef cnp.ndarray integers_as_floats(object value, str name, object dtype):
    cdef cnp.ndarray array
    if cnp.PyArray_CheckExact(value):
        array = value
    else:
        as_array(value, name)  # for its errors
        array = np.asarray(value)
    if not (cnp.PyArray_ISINTEGER(array) or cnp.PyArray_ISBOOL(array) or array.size == 0):
        raise TypeError(f"{name} has dtype {array.dtype}; expected {dtype}")
    cdef int64_t low, high
    low, high = integer_bounds(dtype)
    cdef cnp.ndarray wide = array
    if array.descr is not INT64 or not cnp.PyArray_ISCARRAY_RO(array):
        bounded = np.minimum(array, np.uint64(2 ** 62)) if array.dtype.kind == "u" else array
        wide = np.array(bounded, INT64, order="C")
    cdef cnp.ndarray floats = new_array(array.ndim, array.shape, F32)
    cdef Py_ssize_t index
    for index in range(cnp.PyArray_SIZE(wide)):
        if not low <= (<int64_t*>wide.data)[index] <= high:
            raise ValueError(f"{name} holds {array.item(index)}; expected {low} to {high}")
        (<float*>floats.data)[index] = (<int64_t*>wide.data)[index]
    return floats


cpdef object dense_floats(object value, str name, object dtype):
    """An input of the type `dtype` as a program reads it, uncopied if it is that already."""
    if dtype is not F32:
        return integers_as_floats(value, name, dtype)
    if (cnp.PyArray_CheckExact(value) and (<cnp.ndarray>value).descr is F32
            and cnp.PyArray_ISCARRAY_RO(value)):
        return value
    return np.require(as_array(value, name), F32, "CA")


cdef class Runner:
    """The compiled base of `Function`: a call that fits the last plan needs no Python."""

    cdef list names, dtypes
    cdef Program last  # the one that gave the last outputs

    def __init__(self, list names, list dtypes):
        self.names, self.dtypes = names, dtypes

    cpdef list _read(self, arrays):
        if len(arrays) != len(self.names):
            raise TypeError(f"got {len(arrays)} inputs; expected {len(self.names)}")
        return [dense_floats(array, self.names[index], self.dtypes[index])
                for index, array in enumerate(arrays)]

    def __call__(self, arrays):
        return self._run(self._read(arrays))[0]

    cpdef tuple _run(self, list arrays):
        """The outputs, and the program that gave them."""
        cdef Program program
        with cython.critical_section(self):  # without a GIL, another thread might free it meanwhile
            program = self.last
        cdef tuple values = ()  # of the first guards, as far as they have been seen
        if program is None or not program.fits(arrays):
            program = self._plan(arrays, values)
        while True:
            results = program.call(arrays, len(values), None)
            if type(results) is list:
                break
            position, found = results
            values = (*program.plan.values[:position], found)
            program = self._plan(arrays, values)
        if program is not self.last:
            with cython.critical_section(self):
                _replaced, self.last = self.last, program
        return results, program
