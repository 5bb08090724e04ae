"""The arguments of the products, checked and described. Good ones pass without a call to Python."""

import numpy as np

from rnnprim._core.base.arrays cimport as_array, check_output, new_array, type_of
from rnnprim._core.base.kernels cimport RP_BF16, RP_F16, RP_F32, RP_S32, rp_type
from rnnprim._core.base.team cimport BRIEF_WORK, Status, Watch, check, start_watch
from rnnprim._core.product.broadcast cimport MAX_RANK, count_of, multiply_all
from rnnprim._core.product.product cimport work_of

cnp.import_array()

cdef cnp.dtype F32 = np.dtype(np.float32), S32 = np.dtype(np.int32)


cdef void describe(MatrixBatch* tensor, cnp.ndarray array, Axes axes) noexcept:
    """Aligns the array's axes to the right. Those that it lacks have size 1 and a dense stride."""
    cdef int axis, left = array.ndim
    cdef Py_ssize_t dense = cnp.PyArray_ITEMSIZE(array)
    tensor.data, tensor.type = array.data, <rp_type>type_of(array.descr)
    for axis in reversed(range(axes.rank)):
        if (left == 0 or axis == axes.rank - 1 and not axes.has_columns
                or axis == axes.rank - 2 and not axes.has_rows):
            tensor.shape[axis], tensor.strides[axis] = 1, dense
        else:
            left -= 1
            tensor.shape[axis], tensor.strides[axis] = array.shape[left], array.strides[left]
        dense = tensor.shape[axis] * tensor.strides[axis]


cdef int array_shape(cnp.npy_intp* shape, const MatrixBatch* tensor, Axes axes) noexcept:
    cdef int axis, ndim = 0
    for axis in range(axes.rank):
        if (axes.has_rows or axis != axes.rank - 2) and (axes.has_columns or axis != axes.rank - 1):
            shape[ndim] = tensor.shape[axis]
            ndim += 1
    return ndim


cdef tuple shape_of(const MatrixBatch* tensor, Axes axes):
    cdef cnp.npy_intp shape[MAX_RANK]
    return tuple([shape[axis] for axis in range(array_shape(shape, tensor, axes))])


cdef cnp.ndarray as_operand(object value, str name):
    cdef cnp.ndarray array = as_array(value, name)
    if not 1 <= array.ndim <= MAX_RANK:
        raise ValueError(f"{name} has {array.ndim} axes; expected 1 to {<int>MAX_RANK}")
    return array


cdef cnp.ndarray as_floats(object value, str name):
    """Aligned f32, uncopied if it is that."""
    cdef cnp.ndarray array
    if type(value) is float:
        array = new_array(0, NULL, F32)
        (<float*>array.data)[0] = <double>value
        return array
    array = as_array(value, name)
    if type_of(array.descr) == RP_F32 and cnp.PyArray_ISALIGNED(array):
        return array
    return array.astype(F32)


cdef cnp.ndarray as_integers(object value, str name, long long lowest, long long highest):
    """int32, from integers of any type within these bounds."""
    cdef cnp.ndarray array
    if type(value) is int:
        if not lowest <= value <= highest:
            raise ValueError(f"{name} must be from {lowest} to {highest}; got {value}")
        array = new_array(0, NULL, S32)
        (<cnp.int32_t*>array.data)[0] = value
        return array
    if not cnp.PyArray_CheckExact(value):
        as_array(value, name)  # for its errors
    array = np.asarray(value)
    if not cnp.PyArray_ISINTEGER(array):
        came = f"dtype {array.dtype}" if array.ndim else repr(value)[:60]
        raise TypeError(f"{name} must hold integers; got {came}")
    cdef int bits = 8 * cnp.PyArray_ITEMSIZE(array) - cnp.PyArray_ISSIGNED(array)
    if array.size and (bits > 31 or highest < (1LL << bits) - 1
                       or lowest > -(1LL << bits) * cnp.PyArray_ISSIGNED(array)):
        for extreme in int(array.min()), int(array.max()):
            if not lowest <= extreme <= highest:
                raise ValueError(f"{name} must be from {lowest} to {highest}; got {extreme}")
    return array if type_of(array.descr) == RP_S32 else array.astype(S32)


cdef cnp.ndarray output_for(MatrixBatch* c, Axes axes, object out, str name, bint integer):
    """`out`, checked, or else a new array, for a result of c's shape. Describes it in `c`."""
    cdef cnp.npy_intp shape[MAX_RANK]
    cdef int ndim = array_shape(shape, c, axes), kind
    cdef cnp.ndarray array
    if out is None:
        array = new_array(ndim, shape, S32 if integer else F32)
        describe(c, array, axes)
        return array
    if not (cnp.PyArray_Check(out) and cnp.PyArray_NDIM(out) == ndim
            and cnp.PyArray_CompareLists(cnp.PyArray_DIMS(out), shape, ndim)
            and cnp.PyArray_ISWRITEABLE(out) and cnp.PyArray_ISONESEGMENT(out)):
        check_output(out, name, shape_of(c, axes), {})
    array = out
    kind = type_of(array.descr)
    if kind != RP_S32 if integer else kind not in (RP_F32, RP_F16, RP_BF16):
        expected = "int32" if integer else "float32, float16 or bfloat16"
        raise TypeError(f"{name} has dtype {array.dtype}; expected {expected}")
    describe(c, array, axes)
    return array


cdef int run(Broadcast* items) except -1:
    cdef Watch watch
    cdef Status status
    if count_of(items) * (work_of(&items.first.product) + 1000) < BRIEF_WORK:
        return check(multiply_all(items))
    watch = start_watch()
    items.first.product.watch = &watch
    with nogil:
        status = multiply_all(items)
    return check(status)
