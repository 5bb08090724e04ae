from libc.stdint cimport int64_t

from rnnprim._core.base.kernels cimport rp_kernels
from rnnprim._core.base.memory cimport Block
from rnnprim._core.graph.program cimport Program, Runner
from rnnprim._core.graph.steps cimport Outcome


# An input or an output, as a step without the GIL sees it. Its caller has floats for all types.
cdef struct CarriedArray:
    char* data
    Py_ssize_t size, itemsize
    char kind  # as NumPy has it
    const char* first  # of a state, or NULL
    Py_ssize_t source  # the port of the output that feeds a state, or -1
    bint is_open  # to the caller: an input that each step brings, or an output that is shown
    const rp_kernels* kernels  # which convert float16


cdef class Carrier:
    cdef Runner function
    cdef list names, labels, dtypes  # of the inputs
    cdef list arrays, firsts  # None for an input that each step brings
    cdef list fed, carried, shown  # indices: of inputs, of (input, output), and of outputs
    cdef bint busy

    # What `_prepare` sets up. It holds until a state takes another shape.
    cdef bint is_prepared
    cdef Program program
    cdef Block table
    cdef list room  # an array for each port, and the shapes
    cdef CarriedArray* ports  # the inputs, and then the outputs
    cdef const int64_t* shapes  # for each axis of each output: its register and its length
    cdef Py_ssize_t inputs, count, axes, fed_size, shown_size, state_size

    cdef list gather(self, dict feeds)
    cdef int keep(self, Py_ssize_t index, array) except -1
    cdef int claim(self) except -1

    # For a carrier that is prepared and idle. Those that fail have changed nothing.
    cdef Outcome advance(self, const float* x, float* y) noexcept nogil
    cdef Outcome run_stages(self) noexcept nogil
    cdef bint get_state(self, float* state) noexcept nogil
    cdef bint set_state(self, const float* state) noexcept nogil
    cdef void restart(self) noexcept nogil
