cimport numpy as cnp

from rnnprim._core.kernels cimport rp_format, rp_type, rp_view


cdef int type_of(cnp.dtype dtype) except -2
cpdef cnp.ndarray as_array(object value, str name)
cdef rp_format plain_format(rp_type type) noexcept nogil
cdef int view_of(cnp.ndarray matrix, rp_view* view) except -1
cdef cnp.ndarray new_array(int ndim, cnp.npy_intp* shape, cnp.dtype dtype)
cpdef check_output(object out, str name, tuple shape, dict inputs)
