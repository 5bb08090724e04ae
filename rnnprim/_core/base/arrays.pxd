cimport numpy as cnp

from rnnprim._core.base.kernels cimport rp_format, rp_type, rp_view


cdef int type_of(cnp.dtype dtype) except -2
cpdef cnp.ndarray as_array(object value, str name)
cdef int view_of(cnp.ndarray array, rp_view* view) except -1
cdef cnp.ndarray new_array(int ndim, cnp.npy_intp* shape, cnp.dtype dtype)
cdef cnp.ndarray borrowed_floats(int ndim, cnp.npy_intp* shape)
cdef cnp.ndarray borrowed_array(int ndim, cnp.npy_intp* shape, cnp.dtype dtype)
cdef int check_apart(cnp.ndarray out, str name, cnp.ndarray array, str other) except -1
cpdef check_output(object out, str name, tuple shape, dict inputs)


cdef inline bint overlap(const void* a, Py_ssize_t a_bytes, const void* b,
                         Py_ssize_t b_bytes) noexcept nogil:
    return (a != NULL and b != NULL and a_bytes > 0 and b_bytes > 0
            and <size_t>a < <size_t>b + b_bytes and <size_t>b < <size_t>a + a_bytes)


cdef inline rp_format plain_format(rp_type type) noexcept nogil:
    """The format in which an 8-bit element means its own integer."""
    cdef rp_format format
    format.type, format.multiplier, format.shift = type, 1, 0
    return format
