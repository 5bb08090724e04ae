cimport numpy as cnp
from libc.stdint cimport int64_t, uintptr_t

from rnnprim._core.graph.steps cimport Outcome, Run


cdef class Program:
    cdef readonly object plan  # which keeps the constants alive, and makes twins
    cdef tuple stages, holders, outputs
    cdef object kept  # what the pointers point into
    cdef Py_ssize_t count, checked  # stages: in all, and the first ones whose last report fitted
    cdef int64_t* table
    cdef int64_t* registers
    cdef uintptr_t* bases  # 0 for constants, then each input, then each output, and then its own
    cdef bint busy
    cdef Program twin  # for a thread that finds it busy

    # To run it: point the bases at dense arrays, of which no output overlaps an input. Then for
    # each stage, if it `accepts` the last report, `execute` it with a Run that starts as 0.
    cdef bint accepts(self, Py_ssize_t stage, const char* report, Py_ssize_t size) noexcept nogil
    cdef Outcome execute(self, Py_ssize_t stage, Run* run) noexcept nogil
    cdef list new_outputs(self, Py_ssize_t inputs)
    cdef list call(self, list arrays, list seen, int64_t* times)
    cdef list last_reports(self, Py_ssize_t count)
    cdef int finish(self) except -1


cdef class Runner:
    cdef list names, dtypes
    cdef tuple programs  # the most recently used first
    cdef public int threads  # the most that a call may use, or 0 for no limit of its own

    cpdef list _read(self, arrays)
    cdef Program claim(self, list seen)
    cdef list run(self, list arrays, list seen, bint keeps_reports)


cdef bytes shapes_of(list arrays, bint is_careful)
cpdef cnp.ndarray dense_array(object value, str name, cnp.dtype dtype)
