cimport numpy as cnp

from rnnprim._core.base.kernels cimport rp_format, rp_type, rp_view


cdef int type_of(cnp.dtype dtype) except -2
cpdef cnp.ndarray as_array(object value, str name)
cdef int view_of(cnp.ndarray matrix, rp_view* view) except -1
cdef cnp.ndarray new_array(int ndim, cnp.npy_intp* shape, cnp.dtype dtype)
cpdef check_output(object out, str name, tuple shape, dict inputs)


cdef inline rp_format plain_format(rp_type type) noexcept nogil:
    """The format in which an 8-bit element means its own integer."""
    cdef rp_format format
    format.type, format.multiplier, format.shift = type, 1, 0
    return format
