# cython: binding=True
"""The integer GEMM of oneDNN's interface."""

import numpy as np

from rnnprim._runtime.checks import integer, real

cimport numpy as cnp
from libc.stdint cimport INT32_MAX, INT32_MIN

from rnnprim._core.base.arrays cimport as_array, check_apart, type_of, view_of
from rnnprim._core.base.kernels cimport RP_S8, RP_U8, rp_view
from rnnprim._core.base.targets cimport active_kernels
from rnnprim._core.base.team cimport BRIEF_WORK, Status, Watch, check, start_watch
from rnnprim._core.product.broadcast cimport MatrixBatch
from rnnprim._core.product.operands cimport as_integers, axes_of, output_for
from rnnprim._core.product.product cimport IntegerProduct, multiply_integers

cnp.import_array()


cdef cnp.ndarray read_bytes(rp_view* view, value, str name):
    cdef cnp.ndarray array = value if cnp.PyArray_CheckExact(value) else as_array(value, name)
    if type_of(array.descr) not in (RP_U8, RP_S8):
        raise TypeError(f"{name} has dtype {np.asarray(value).dtype}; expected uint8 or int8")
    if array.ndim != 2:
        raise ValueError(f"{name} has shape {(<object>array).shape}; expected a matrix")
    view_of(array, view)
    return array


cdef int zero_point(value, str name, const rp_view* matrix) except? -1:
    cdef int lowest = 0 if matrix.format.type == RP_U8 else -128
    if type(value) is int and lowest <= value <= lowest + 255:
        return value
    if cnp.PyArray_IsZeroDim(value):
        value = value[()]
    return integer(name, value, lowest, lowest + 255)


cdef double factor(value, str name) except? -1:
    """Rounded to f32, as oneDNN takes it."""
    if type(value) is not float or not -1e38 < <double>value < 1e38:
        value = real(name, value)
    return <float><double>value


cdef cnp.ndarray read_offset(rp_view* view, value, const rp_view* c):
    cdef cnp.ndarray array = as_integers(value, "c_offset", INT32_MIN, INT32_MAX)
    view_of(array, view)
    cdef Py_ssize_t rows = view.rows, columns = view.columns
    if array.ndim > 2 or not (rows == 1 and columns in (1, c.columns)
                              or rows == c.rows and columns == 1):
        raise ValueError(
            f"c_offset has shape {(<object>array).shape}; expected a scalar, "
            f"(N,) = ({c.columns},) or (M, 1) = ({c.rows}, 1)"
        )
    view.rows, view.columns = c.rows, c.columns
    view.row_stride *= rows != 1
    view.column_stride *= columns != 1
    return array


def gemm_int8(a, b, c=None, *, a_offset=0, b_offset=0, c_offset=None, alpha=1.0, beta=0.0):
    """`c = alpha * (a - a_offset) @ (b - b_offset) + beta * c + c_offset`; returns c.

    a, (M, K), and b, (K, N), are uint8 or int8 and c is int32, all with any strides. `c_offset` is
    a scalar, (N,) or (M, 1). The sum is exact in int32; the rest is done in double, saturated and
    rounded once.
    """
    cdef IntegerProduct p
    cdef cnp.ndarray left = read_bytes(&p.a, a, "a"), right = read_bytes(&p.b, b, "b"), offset
    if p.a.columns != p.b.rows:
        raise ValueError(
            f"a has shape {(<object>left).shape} and b has shape {(<object>right).shape}; expected "
            f"as many columns in a ({p.a.columns}) as rows in b ({p.b.rows})"
        )
    p.a_zero = zero_point(a_offset, "a_offset", &p.a)
    p.b_zero = zero_point(b_offset, "b_offset", &p.b)
    p.blending.alpha, p.blending.beta = factor(alpha, "alpha"), factor(beta, "beta")
    if c is None and p.blending.beta != 0:
        raise ValueError(f"beta is {beta} but c is None; expected an int32 array for beta to scale")

    cdef MatrixBatch shape
    shape.shape[0], shape.shape[1] = p.a.rows, p.b.columns
    cdef cnp.ndarray result = output_for(&shape, axes_of(2, True, True), c, "c", True)
    view_of(result, &p.c)
    check_apart(result, "c", left, "a")
    check_apart(result, "c", right, "b")
    p.blending.offset.data = NULL
    if c_offset is not None:
        offset = read_offset(&p.blending.offset, c_offset, &p.c)
        check_apart(result, "c", offset, "c_offset")

    cdef Watch watch
    cdef Status status
    if 2 * (p.c.rows + 4.0) * (p.c.columns + 4.0) * (p.a.columns + 4.0) < BRIEF_WORK:
        status = multiply_integers(active_kernels(), &p, NULL)
    else:
        watch = start_watch()
        with nogil:
            status = multiply_integers(active_kernels(), &p, &watch)
    check(status)
    return result
