from rnnprim._core.base.kernels cimport rp_blending, rp_kernels, rp_precision, rp_view
from rnnprim._core.base.team cimport Status, Watch
from rnnprim._core.product.blocking cimport Blocking, Product


# c = blending of (a - a_zero) · (b - b_zero), for u8 or s8 a and b, and int32 c.
cdef struct IntegerProduct:
    rp_view a, b, c
    int a_zero, b_zero
    rp_blending blending


# Sizes may be 0. c overlaps no input. `watch` may be NULL.
cdef Status multiply(const Product* product) noexcept nogil
cdef Status multiply_floats(const rp_kernels* kernels, const rp_view* a, const rp_view* b,
                            const rp_view* c, bint add) noexcept nogil
cdef Status multiply_integers(const rp_kernels* kernels, const IntegerProduct* product,
                              Watch* watch) noexcept nogil

cdef rp_precision exact_precision(const Product* product) noexcept nogil

# For many products of one shape, in a task of `parallel_for`.
cdef Py_ssize_t scratch_size(const Blocking* cuts, const Product* product) noexcept nogil
cdef void multiply_block(const Blocking* cuts, const Product* product, Py_ssize_t index,
                         char* scratch, int worker) noexcept nogil


cdef inline double work_of(const Product* p) noexcept nogil:
    """In f32 operations. Fetching an element of a matrix counts as four multiply-adds."""
    cdef double m = p.c.rows, n = p.c.columns, k = p.a.columns
    return 2 * m * n * k + 8 * (m * k + k * n + m * n)
