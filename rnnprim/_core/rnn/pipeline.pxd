from rnnprim._core.base.team cimport Status
from rnnprim._core.rnn.scan cimport ForwardCall


cdef Status run_pipeline(const ForwardCall* call, Py_ssize_t piece_steps, Py_ssize_t chunk_rows,
                         int threads) noexcept nogil
