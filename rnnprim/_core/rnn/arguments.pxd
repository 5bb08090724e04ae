cimport numpy as cnp

from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.sequence cimport Batch, Sequence

# The axes of x before its channels.
cdef enum CallAxes:
    TIME_BATCH, BATCH_TIME, TIME, BATCH, NO_AXES, PACKED


cdef struct Shape:
    CallAxes axes
    Py_ssize_t steps, rows
    Py_ssize_t total  # the first axis, when PACKED


cdef Shape shape_of(cnp.ndarray x, CallAxes axes) noexcept
cdef cnp.ndarray read_sequence(const Stack* stack, object value, str name, const Shape* shape,
                               Py_ssize_t width, Sequence* sequence)
cdef cnp.ndarray read_attention(const Stack* stack, object value, const Shape* shape,
                                Sequence* sequence)
cdef cnp.ndarray new_sequence(const Stack* stack, cnp.dtype dtype, const Shape* shape,
                              Py_ssize_t width, Sequence* sequence)
cdef cnp.ndarray prepare_output(const Stack* stack, object out, cnp.ndarray x, dict inputs,
                                const Shape* shape, Sequence* sequence)
cdef object deliver(cnp.ndarray y, object out)
cdef tuple read_state(const Stack* stack, object state, str name, const Shape* shape,
                      Py_ssize_t width, Sequence* h, Sequence* c)
cdef object new_state(const Stack* stack, tuple like, const Shape* shape, Py_ssize_t width,
                      Sequence* h, Sequence* c)
cdef cnp.ndarray read_resets(object reset, const Shape* shape, Batch* batch)
cdef cnp.ndarray read_rows(object rows, Py_ssize_t batch)
cdef object read_lengths(object lengths, const Shape* shape, Batch* batch)


cdef inline Py_ssize_t output_width(const Stack* stack) noexcept nogil:
    return stack.outputs * (1 if stack.adds_directions else stack.directions)
