cimport numpy as cnp

from rnnprim._core.base.memory cimport Block
from rnnprim._core.base.team cimport Status
from rnnprim._core.rnn.arguments cimport Axes
from rnnprim._core.rnn.network cimport Network
from rnnprim._core.rnn.scan cimport Call, Scan


cdef class Stream:
    cdef readonly Network network
    cdef readonly Py_ssize_t batch
    cdef Call call  # holds the state, and scratch for one step on one thread
    cdef Scan frame
    cdef Block scratch
    cdef tuple current, spare  # a chunk reads one state and writes the other, so it is all or none
    cdef bint busy

    cdef object run(self, object given, cnp.ndarray x, str name, Axes axes, attention, out)
    cdef tuple parts(self)


cdef Status advance(Call* call) noexcept nogil
