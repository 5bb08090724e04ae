from libc.stdint cimport int64_t, uintptr_t

from rnnprim._core.graph.steps cimport Outcome, Run, StepList


cdef struct Integers:
    const int64_t* data
    Py_ssize_t count


cdef class Stage:
    cdef StepList steps
    cdef object kept  # what the numbers point into
    cdef Integers code, conditions, patches, slots
    cdef Py_ssize_t first_read, reads, first_slot
    cdef bytes expected
    cdef const char* expected_data  # NULL if it reads sizes
    cdef Py_ssize_t report_bytes

    cdef bint is_filled  # the table has the sizes that are in the registers
    cdef double slot_bytes, capacity  # of all slots; of the arena
    cdef char* arena

    cdef bint has_read(self, const int64_t* registers, const char* report,
                       Py_ssize_t size) noexcept nogil
    cdef bint read(self, int64_t* registers, const char* report, Py_ssize_t size) noexcept nogil
    cdef bytes last_report(self, const int64_t* registers)
    cdef void fill(self, const int64_t* registers, int64_t* table) noexcept nogil
    cdef bint reserve(self) noexcept nogil
    cdef Outcome run(self, const int64_t* registers, Run* run) noexcept nogil
    cdef void release(self) noexcept nogil
