from rnnprim._core.base.kernels cimport rp_kernels


cdef class Target:
    cdef const rp_kernels* kernels


cpdef Target active()
cdef const rp_kernels* active_kernels() noexcept nogil
