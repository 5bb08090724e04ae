"""The call of a `Linear`."""

cimport numpy as cnp
from libc.string cimport memcpy

from rnnprim._core.base.arrays cimport check_apart, type_of
from rnnprim._core.base.kernels cimport RP_F32, rows_at, rp_view_of
from rnnprim._core.product.blocking cimport Product
from rnnprim._core.product.broadcast cimport (
    ROWS_OF_C, Broadcast, MatrixBatch, attach, fuse, start_broadcast,
)
from rnnprim._core.product.matrix cimport Matrix
from rnnprim._core.product.operands cimport Axes, as_operand, axes_of, describe, output_for, run

cnp.import_array()


cdef class PackedLinear:
    cdef readonly Matrix _matrix
    cdef readonly cnp.ndarray _bias
    cdef bint last_first

    def _set(self, Matrix matrix not None, cnp.ndarray bias):
        if self._matrix is not None:
            raise TypeError("a Linear never changes once it is made")
        if matrix.gates != 1 or bias is not None and not (
            type_of(bias.descr) == RP_F32 and cnp.PyArray_ISCARRAY_RO(bias)
            and bias.size == matrix.columns
        ):
            raise ValueError("the bias does not fit the matrix")
        self._matrix, self._bias = matrix, bias

    def __call__(self, x, *, out=None):
        """`x @ weight.T + bias` over the last axis of x, as f32 or in the dtype of `out`."""
        cdef Matrix matrix = self._matrix
        if matrix is None:
            raise TypeError("this Linear has no weights: its __init__ has not run")
        cdef cnp.ndarray array = as_operand(x, "x")
        if array.shape[array.ndim - 1] != matrix.rows:
            raise ValueError(
                f"x has shape {(<object>array).shape}; expected (..., input_size) = "
                f"(..., {matrix.rows})"
            )
        cdef MatrixBatch a, c
        cdef Axes axes = axes_of(max(array.ndim, 2), array.ndim > 1, True)
        describe(&a, array, axes)
        memcpy(c.shape, a.shape, axes.rank * sizeof(Py_ssize_t))
        c.shape[axes.rank - 1] = matrix.columns
        cdef cnp.ndarray result = output_for(&c, axes, out, "out", False)
        if out is not None:
            check_apart(result, "out", array, "x")

        cdef Broadcast items
        cdef Product* p = &items.first.product
        start_broadcast(&items, &c, axes.rank)
        attach(&items, &p.a, &a, &a, ROWS_OF_C)
        attach(&items, &p.c, &c, &c, ROWS_OF_C)
        fuse(&items)
        p.kernels, p.packed = matrix.target.kernels, &matrix.packed
        p.precision = matrix.packed.precision
        if self._bias is not None:
            p.bias = rp_view_of(rows_at(<float*>self._bias.data, 0), p.c.rows, p.c.columns)
        # Each call starts with the weights that the last one left in cache.
        p.last_first = self.last_first = not self.last_first
        run(&items)
        return result
