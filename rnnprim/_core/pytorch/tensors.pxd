cimport numpy as cnp

from rnnprim._core.base.kernels cimport rp_type


# Where a tensor's values lie. Strides are in bytes.
cdef struct Strided:
    char* data
    rp_type type
    int ndim
    cnp.npy_intp shape[4]
    cnp.npy_intp strides[4]


cdef bint read_tensor(object tensor, Strided* to) except -1
cdef cnp.ndarray array_over(const Strided* values, object owner)
cpdef object in_memory(object tensor)
cpdef str transform_in_force()
