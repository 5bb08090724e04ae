from rnnprim._core.base.memory cimport Block
from rnnprim._core.graph.program cimport Program
from rnnprim._core.graph.steps cimport Outcome


# An input, as a step without the GIL sees it.
cdef struct Slot:
    float* data  # NULL if each step brings its own
    const float* first  # of a state, or NULL
    Py_ssize_t size
    Py_ssize_t source  # the output that feeds it, or -1
    float low, high  # of an integer; both 0 for a float


cdef class Carrier:
    cdef object function
    cdef list names, labels, dtypes  # of the inputs
    cdef list arrays, firsts  # f32, and None for an input that each step brings
    cdef list fed, carried, shown  # indices: of inputs, of (input, output), and of outputs
    cdef bint busy

    # What `_prepare` sets up. It holds until a state takes another shape.
    cdef bint is_prepared
    cdef Program program
    cdef Block arena, table
    cdef list outputs
    cdef Slot* slots
    cdef Py_ssize_t inputs, fed_size, shown_size, state_size
    cdef Py_ssize_t[:, ::1] spans  # the number and the size of each output that is shown

    cdef list gather(self, dict feeds)
    cdef int keep(self, Py_ssize_t index, array) except -1
    cdef int claim(self) except -1

    # For a carrier that is prepared and idle. They allocate nothing, and take no lock.
    cdef Outcome advance(self, const float* x, float* y) noexcept nogil
    cdef void copy_state(self, float* state, bint into) noexcept nogil
    cdef void restart(self) noexcept nogil
