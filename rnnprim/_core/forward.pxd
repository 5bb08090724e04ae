from rnnprim._core.kernels cimport rp_rows
from rnnprim._core.layer cimport Stack
from rnnprim._core.scan cimport Call, Frame
from rnnprim._core.sequence cimport Sequence
from rnnprim._core.team cimport Status


cdef bint prepare_frame(Frame* frame, const Call* call) noexcept nogil
cdef bint forward_frame(const Call* call) noexcept nogil
cdef Status forward(const Call* call) noexcept nogil
cdef double scratch_for(const Call* call) noexcept nogil
cdef Sequence input_above(const Stack* stack, rp_rows outputs, Py_ssize_t direction) noexcept nogil
