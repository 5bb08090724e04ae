from rnnprim._core.base.kernels cimport rp_rows
from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.scan cimport Call, Frame
from rnnprim._core.rnn.sequence cimport Sequence
from rnnprim._core.base.team cimport Status


cdef bint prepare_frame(Frame* frame, const Call* call) noexcept nogil
cdef bint forward_frame(const Call* call) noexcept nogil
cdef Status forward(const Call* call) noexcept nogil
cdef double scratch_for(const Call* call) noexcept nogil
cdef Sequence input_above(const Stack* stack, rp_rows outputs, Py_ssize_t direction) noexcept nogil
