from rnnprim._core.base.kernels cimport (
    RP_F32, RP_S32, rp_blending, rp_function, rp_kernels, rp_matrix, rp_operation, rp_precision,
    rp_thin, rp_view,
)
from rnnprim._core.base.team cimport Watch


# Aligned f32 values for a matrix, each for a group of consecutive elements. NULL data is absent.
cdef struct Grid:
    rp_view values
    Py_ssize_t group_rows, group_columns  # 1 along an axis whose stride is 0


cdef struct Scaling:  # an element means scale * (element - zero)
    Grid scale, zero


cdef struct PostOp:  # an operation with an operand of c's shape or, if that is absent, a function
    rp_view operand
    rp_operation operation
    rp_function function


# c = bias + a · b, then the post-ops, for matrices of any strides. Start from one filled with 0.
# RP_DOT_INT8 takes 8-bit a and b, or any a with `packed`; its sums are exact if c is int32.
# Other precisions take any a and b; with a scale or zero point the precision is RP_DOT_F32.
cdef struct Product:
    const rp_kernels* kernels
    rp_precision precision
    rp_view a, b, c
    const rp_matrix* packed  # stands in for b, unless NULL
    bint add  # adds to c, in blocks of the depth that are each summed from zero; floats only
    bint last_first  # visits the last columns first: the call before left them in cache
    bint keeps_order  # sums a single column in one chain too, since it may be one of many
    bint transposed_ops  # the operands of `post_ops` and `blending` have the shape of cᵀ
    Watch* watch
    rp_view bias  # of c's shape; NULL data is absent
    const Scaling* a_scaling
    const Scaling* b_scaling
    const PostOp* post_ops
    int post_op_count
    const rp_blending* blending  # for an int32 c


cdef struct Blocking:
    bint swapped  # computes cᵀ = bᵀ · aᵀ, to which the other fields then refer
    rp_thin thin  # takes each block whole, from the operands as they lie; NULL for the GEMM
    bint reads_a, reads_b, writes_c  # the GEMM can use them where they are
    bint is_direct  # the whole product is one call of the GEMM, with nothing around it
    bint widens_b  # to plain f32 rows, which is quicker than packing it
    bint turns_a  # it can use a where it is, although a's columns are dense and not its rows
    Py_ssize_t rows, columns  # of a task's block of c
    Py_ssize_t across, count  # blocks in a row of them, and in all
    Py_ssize_t depth  # at a time
    Py_ssize_t period  # the depth is also cut at each multiple of this
    Py_ssize_t band  # rows of a at a time


cdef struct Transposed:  # a product turned over, with what it points to
    Product product
    Scaling a_scaling, b_scaling


cdef const Product* transpose(Transposed* to, const Product* product) noexcept nogil
cdef Py_ssize_t period_of(const Product* product) noexcept nogil
cdef void choose_blocking(Blocking* cuts, const Product* product, int threads) noexcept nogil


cdef inline bint has_word_rows(const rp_view* view) noexcept nogil:
    return ((view.format.type == RP_F32 or view.format.type == RP_S32) and view.column_stride == 4
            and (view.row_stride | <Py_ssize_t>view.data) % 4 == 0)
