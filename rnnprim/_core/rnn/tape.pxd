from rnnprim._core.base.kernels cimport rp_rows
from rnnprim._core.base.memory cimport Block
from rnnprim._core.rnn.arguments cimport Shape
from rnnprim._core.rnn.layer cimport Stack
from rnnprim._core.rnn.scan cimport ForwardCall, Record
from rnnprim._core.rnn.sequence cimport Batch


cdef class Recording:
    cdef const Stack* stack
    cdef Batch batch
    cdef Shape shape
    cdef Record record
    cdef rp_rows x, attention  # packed copies, or NULL
    cdef rp_rows first_h  # for each layer and direction
    cdef Block block
    cdef object owners  # of what `stack` and `batch` point to
    cdef readonly Py_ssize_t nbytes


cdef Recording start_recording(ForwardCall* call, const Shape* shape, bint keeps_x, object owners)
