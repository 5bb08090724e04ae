cimport numpy as cnp

from rnnprim._core.base.kernels cimport rp_format
from rnnprim._core.base.memory cimport Block
from rnnprim._core.rnn.arguments cimport CallAxes
from rnnprim._core.rnn.layer cimport Stack


cdef class Network:
    cdef Stack stack
    cdef rp_format fixed
    cdef bint time_second
    cdef Block block  # the layers' structs and padded biases
    cdef list matrices

    cdef CallAxes axes_of(self, cnp.ndarray x, str name) except *
    cdef tuple run(self, x, state, lengths, attention, reset, out, bint gives_y, bint trains,
                   bint packed, bint keeps_x=*)
