from rnnprim._core.base.kernels cimport rp_view


cdef void convert_matrix(const rp_view* to, const rp_view* source, bint serial) noexcept nogil
