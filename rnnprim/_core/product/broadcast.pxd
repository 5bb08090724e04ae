from rnnprim._core.base.kernels cimport rp_type, rp_view
from rnnprim._core.base.team cimport Status
from rnnprim._core.product.blocking cimport Grid, PostOp, Product, Scaling


cdef enum:
    MAX_RANK = 32
    MAX_POST_OPS = 16
    MAX_WALKERS = 8 + MAX_POST_OPS


cdef struct MatrixBatch:  # a matrix, in the last two axes, for each index of the others
    char* data
    rp_type type
    Py_ssize_t shape[MAX_RANK]
    Py_ssize_t strides[MAX_RANK]  # bytes


cdef struct Item:  # one product of a batch, with what it points to
    Product product
    Scaling a_scaling, b_scaling
    PostOp post_ops[MAX_POST_OPS]


cdef enum Rows:  # what the rows of a matrix are
    ROWS_OF_C, GROUPS_OF_ROWS, DEPTH


cdef struct Walker:  # moves one view of an Item along the batch axes
    Py_ssize_t place  # of the view within the Item, in bytes
    Rows rows
    Py_ssize_t strides[MAX_RANK]
    Py_ssize_t groups[MAX_RANK]  # consecutive indices that share a matrix


cdef struct Broadcast:
    Item first
    int axes, walker_count
    Py_ssize_t shape[MAX_RANK]
    Walker walkers[MAX_WALKERS]  # a, c and b come first, in that order


cdef void start_broadcast(Broadcast* items, const MatrixBatch* c, int rank) noexcept nogil
cdef void attach(Broadcast* items, rp_view* view, const MatrixBatch* tensor,
                 const MatrixBatch* whole, Rows rows) noexcept nogil
cdef void attach_grid(Broadcast* items, Grid* grid, const MatrixBatch* tensor,
                      const MatrixBatch* whole, Rows rows) noexcept nogil
cdef Py_ssize_t count_of(const Broadcast* items) noexcept nogil
cdef void fuse(Broadcast* items) noexcept nogil
cdef Status multiply_all(const Broadcast* items) noexcept nogil
