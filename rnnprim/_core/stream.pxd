cimport numpy as cnp

from rnnprim._core.arguments cimport Axes
from rnnprim._core.memory cimport Block
from rnnprim._core.network cimport Network
from rnnprim._core.scan cimport Call, Frame
from rnnprim._core.team cimport Status


cdef class Stream:
    cdef readonly Network network
    cdef readonly Py_ssize_t batch
    cdef Call call  # holds the state, and scratch for one step on one thread
    cdef Frame frame
    cdef Block scratch
    cdef tuple current, spare  # a chunk reads one state and writes the other, so it is all or none
    cdef bint busy

    cdef object run(self, object given, cnp.ndarray x, str name, Axes axes, attention, out)
    cdef tuple parts(self)


cdef Status advance(Call* call) noexcept nogil
