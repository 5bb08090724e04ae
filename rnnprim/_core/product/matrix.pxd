from rnnprim._core.base.kernels cimport rp_matrix, rp_precision
from rnnprim._core.base.memory cimport Arena, Block
from rnnprim._core.base.targets cimport Target


cdef class Matrix:
    cdef rp_matrix packed
    cdef readonly bint has_extremes
    cdef Block block
    cdef object zeros
    cdef readonly Target target
    cdef readonly Py_ssize_t rows, columns, gates, nbytes


cdef rp_matrix take_matrix(Arena* arena, rp_precision precision, Py_ssize_t depth,
                           Py_ssize_t columns) noexcept nogil
