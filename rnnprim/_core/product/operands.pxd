cimport numpy as cnp

from rnnprim._core.product.broadcast cimport Broadcast, MatrixBatch


cdef struct Axes:  # how an array's axes map to those of a Tensor
    int rank
    bint has_rows, has_columns


cdef inline Axes axes_of(int rank, bint has_rows, bint has_columns) noexcept:
    cdef Axes axes
    axes.rank, axes.has_rows, axes.has_columns = rank, has_rows, has_columns
    return axes


cdef void describe(MatrixBatch* tensor, cnp.ndarray array, Axes axes) noexcept
cdef tuple shape_of(const MatrixBatch* tensor, Axes axes)
cdef cnp.ndarray as_operand(object value, str name)
cdef cnp.ndarray as_floats(object value, str name)
cdef cnp.ndarray as_integers(object value, str name, long long lowest, long long highest)
cdef cnp.ndarray output_for(MatrixBatch* c, Axes axes, object out, str name, bint integer)
cdef int run(Broadcast* items) except -1
