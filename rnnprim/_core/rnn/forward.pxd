from rnnprim._core.base.kernels cimport rp_rows
from rnnprim._core.base.team cimport Status
from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.scan cimport ForwardCall, RnnScan
from rnnprim._core.rnn.sequence cimport Sequence


cdef bint is_brief(const ForwardCall* call) noexcept nogil
cdef int threads_for_call(const ForwardCall* call) noexcept nogil
cdef bint prepare_frame(RnnScan* frame, const ForwardCall* call) noexcept nogil
cdef void forward_frame(RnnScan* frame) noexcept nogil
cdef Status forward_on(const ForwardCall* call, int threads) noexcept nogil
cdef Status forward(const ForwardCall* call) noexcept nogil
cdef double scratch_for(const ForwardCall* call) noexcept nogil
cdef Sequence input_above(const Stack* stack, rp_rows outputs, Py_ssize_t direction) noexcept nogil
