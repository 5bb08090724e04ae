cimport numpy as cnp
from libc.stdint cimport uintptr_t

from rnnprim._core.base.targets cimport Target
from rnnprim._core.graph.steps cimport Outcome, Run, Steps


cdef class Program:
    cdef Steps steps
    cdef Target target
    cdef readonly list input_shapes, outputs  # the outputs' shapes and dtypes
    cdef readonly Py_ssize_t arena_bytes
    cdef readonly object plan  # the planner's own notes, which keep the constants alive
    cdef cnp.npy_intp[::1] sizes  # the rank and then the shape of each input, and then each output

    # To run it: point `ports(arena)[i]` at each input and then each output, all dense f32, and
    # call `execute` with a Run that is 0 but for its options. No output may overlap an input.
    cdef Outcome execute(self, char* arena, Run* run) noexcept nogil
    cdef int raise_for(self, const Run* run) except -1
    cdef bint fits(self, list arrays) noexcept
    cdef list new_outputs(self, uintptr_t* ports)
    cdef object call(self, list arrays, Py_ssize_t settled, object times)


cdef inline uintptr_t* ports(char* arena) noexcept nogil:
    """An arena starts with the table of bases: 0 for constants, the arena itself, then these."""
    return <uintptr_t*>arena + 2


cdef tuple integer_bounds(object dtype)
cpdef object dense_floats(object value, str name, object dtype)
