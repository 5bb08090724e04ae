from rnnprim._core.kernels cimport rp_kernels, rp_matrix, rp_precision, rp_view
from rnnprim._core.team cimport Status, Watch


# c = a · b, for matrices of any strides and floating-point types.
cdef struct Product:
    const rp_kernels* kernels
    rp_precision precision
    rp_view a, b, c
    const rp_matrix* packed  # stands in for b, unless NULL
    bint add  # adds to c, in blocks of the depth that are each summed from zero
    Watch* watch


cdef Status multiply(const Product* product) noexcept nogil
