"""What callers pass, as arrays of the element types that the kernels read."""

import numpy as np

from cpython.ref cimport Py_INCREF

from rnnprim._core.base.kernels cimport RP_BF16, RP_F16, RP_F32, RP_S32, RP_S8, RP_U8
from rnnprim._core.base.memory cimport Block, new_block

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_Empty(int ndim, cnp.npy_intp* shape, cnp.dtype dtype, int fortran)

# Tags 16-bit words as bf16 where ml_dtypes may be missing.
BF16 = np.dtype([("bfloat16", np.uint16)])
DTYPES = tuple(map(np.dtype, ("f4", BF16, "f2", "u1", "i1", "i4", "i2")))  # of each rp_type


cdef int type_of(cnp.dtype dtype) except -2:
    """The kernels' name for `dtype`, or -1."""
    cdef int number = dtype.type_num
    if not cnp.PyArray_ISNBO(dtype.byteorder):
        return -1
    if number == cnp.NPY_FLOAT32:
        return RP_F32
    if number == cnp.NPY_FLOAT16:
        return RP_F16
    if number == cnp.NPY_UINT8:
        return RP_U8
    if number == cnp.NPY_INT8:
        return RP_S8
    if number in (cnp.NPY_INT, cnp.NPY_LONG) and dtype.itemsize == 4:  # both are, on Windows
        return RP_S32
    if number == cnp.NPY_VOID:
        return RP_BF16 if dtype == BF16 else -1
    return RP_BF16 if (<object>dtype).type.__name__ == "bfloat16" else -1


cpdef cnp.ndarray as_array(object value, str name):
    """`value` as f32, bf16, f16, u8 or s8, uncopied if it is one. Other real numbers become f32."""
    cdef cnp.ndarray array
    if cnp.PyArray_CheckExact(value):
        array = value
    elif hasattr(value, "_mask") and np.ma.is_masked(value):
        raise TypeError(f"{name} has masked values; expected a plain array: fill them first")
    else:
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            kind = ValueError if isinstance(error, ValueError) else TypeError
            raise kind(f"{name} cannot be read as an array of numbers: {error}") from None
    if 0 <= type_of(array.descr) != RP_S32:
        return array
    dtype = array.dtype
    if not dtype.isnative:
        return as_array(array.byteswap().view(dtype.newbyteorder()), name)
    if dtype.kind not in "biuf":
        came = f"dtype {dtype}" if array.ndim or array is value else repr(value)[:60]
        raise TypeError(f"{name} must be an array of real numbers; got {came}")
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(np.float32)


cdef int view_of(cnp.ndarray array, rp_view* view) except -1:
    """Describes the last two axes, at index 0 of any others. The caller keeps the array alive.

    A missing axis has size 1, and an axis of size 1 counts as dense. A single step takes
    microseconds, and acquiring a memoryview a good part of one, so this reads the array itself.
    """
    cdef int type = type_of(array.descr), last = array.ndim - 1
    if type < 0:
        raise TypeError(f"the kernels cannot read dtype {array.dtype}")
    view.data, view.format = array.data, plain_format(<rp_type>type)
    view.rows = array.shape[last - 1] if last > 0 else 1
    view.columns = array.shape[last] if last >= 0 else 1
    view.row_stride = cnp.PyArray_ITEMSIZE(array) if view.rows == 1 else array.strides[last - 1]
    view.column_stride = cnp.PyArray_ITEMSIZE(array) if view.columns == 1 else array.strides[last]
    return 0


cdef cnp.ndarray new_array(int ndim, cnp.npy_intp* shape, cnp.dtype dtype):
    Py_INCREF(dtype)  # the array takes a reference
    return PyArray_Empty(ndim, shape, dtype, False)


cdef cnp.ndarray borrowed_array(int ndim, cnp.npy_intp* shape, cnp.dtype dtype):
    """An array from the scratch cache: aligned, paged in, and with old contents."""
    cdef double size = <double>dtype.itemsize * cnp.PyArray_MultiplyList(shape, ndim)
    cdef Block block = new_block(size, True)
    cdef cnp.ndarray array = cnp.PyArray_SimpleNewFromData(ndim, shape, dtype.type_num, block.data)
    cnp.set_array_base(array, block)
    return array


cdef cnp.ndarray borrowed_floats(int ndim, cnp.npy_intp* shape):
    return borrowed_array(ndim, shape, cnp.PyArray_DescrFromType(cnp.NPY_FLOAT32))


cdef bint overlaps_itself(cnp.ndarray array) except -1:
    if cnp.PyArray_ISONESEGMENT(array):
        return False
    extent = array.itemsize
    for stride, size in sorted(zip(map(abs, (<object>array).strides), (<object>array).shape)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


cdef (char*, Py_ssize_t) extent_of(cnp.ndarray array) noexcept:
    """The lowest address of the elements, and the bytes from there to their end."""
    cdef Py_ssize_t reach, low = 0, high = cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in range(array.ndim):
        reach = (array.shape[axis] - 1) * array.strides[axis]
        low, high = low + min(reach, 0), high + max(reach, 0)
    return array.data + low, high - low


cdef int check_apart(cnp.ndarray out, str name, cnp.ndarray array, str other) except -1:
    cdef (char*, Py_ssize_t) a = extent_of(out), b = extent_of(array)
    if overlap(a[0], a[1], b[0], b[1]) and np.shares_memory(np.asarray(out), array):
        raise ValueError(f"{name} overlaps {other}; expected an array of its own")
    return 0


cpdef check_output(object out, str name, tuple shape, dict inputs):
    """Raises unless `out` is a writable array of that shape, apart from the named inputs."""
    if not cnp.PyArray_Check(out):
        raise TypeError(f"{name} must be a NumPy array; got {type(out).__name__}")
    out = np.asarray(out)  # a subclass may report another shape than it has
    if out.shape != shape:
        raise ValueError(f"{name} has shape {out.shape}; expected {shape}")
    if not cnp.PyArray_ISWRITEABLE(out):
        raise ValueError(f"{name} is read-only; expected a writable array")
    if overlaps_itself(out):
        raise ValueError(f"{name} has elements that share memory; its strides are {out.strides}")
    for other, array in inputs.items():
        if cnp.PyArray_Check(array):
            check_apart(out, name, array, other)
