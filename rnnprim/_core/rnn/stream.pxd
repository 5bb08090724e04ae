cimport numpy as cnp

from rnnprim._core.base.memory cimport Block
from rnnprim._core.base.team cimport Status
from rnnprim._core.rnn.arguments cimport CallAxes
from rnnprim._core.rnn.network cimport Network
from rnnprim._core.rnn.scan cimport ForwardCall, RnnScan


cdef class Stream:
    cdef readonly Network network
    cdef readonly Py_ssize_t batch
    cdef ForwardCall call  # holds the state, and scratch for one step on one thread
    cdef RnnScan frame
    cdef Block scratch
    cdef tuple current, spare  # a chunk reads one state and writes the other, so it is all or none
    cdef bint busy
    cdef bytearray marks  # a 0 for each row, for `repeated_row`
    cdef char* seen

    cdef object run(self, object given, cnp.ndarray x, str name, CallAxes axes, cnp.ndarray rows,
                    lengths, attention, reset, out)
    cdef tuple parts(self)


cdef Status advance(ForwardCall* call) noexcept nogil
cdef Status advance_rows(ForwardCall* call, const Py_ssize_t* rows) noexcept nogil
cdef Py_ssize_t repeated_row(const Py_ssize_t* rows, Py_ssize_t count, char* seen) noexcept nogil
