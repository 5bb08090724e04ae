"""What callers pass, as arrays of the element types that the kernels read."""

import numpy as np

from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint8_t, uint16_t, uint32_t

from rnnprim._core.base.kernels cimport RP_BF16, RP_F16, RP_F32, RP_S8, RP_S32, RP_U8

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_Empty(int ndim, cnp.npy_intp* shape, cnp.dtype dtype, int fortran)

# Tags 16-bit words as bf16 where ml_dtypes may be missing.
BF16 = np.dtype([("bfloat16", np.uint16)])

ctypedef fused word:
    uint8_t
    uint16_t
    uint32_t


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
    if number == cnp.NPY_INT32:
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


cdef void describe(const word[:, :] words, rp_view* view) noexcept:
    view.data = <char*>&words[0, 0]
    view.rows, view.columns = words.shape[0], words.shape[1]
    view.row_stride, view.column_stride = words.strides[0], words.strides[1]


cdef int view_of(cnp.ndarray matrix, rp_view* view) except -1:
    """Describes a 2-D array, which the caller keeps alive.

    Memoryviews refuse f16 and bf16, so elements pass as words of their size, with a type tag.
    """
    cdef int type = type_of(matrix.descr)
    if type < 0:
        raise TypeError(f"the kernels cannot read dtype {matrix.dtype}")
    if matrix.itemsize == 4:
        describe[uint32_t](matrix.view(np.uint32), view)
    elif matrix.itemsize == 2:
        describe[uint16_t](matrix.view(np.uint16), view)
    else:
        describe[uint8_t](matrix.view(np.uint8), view)
    view.format = plain_format(<rp_type>type)
    return 0


cdef cnp.ndarray new_array(int ndim, cnp.npy_intp* shape, cnp.dtype dtype):
    Py_INCREF(dtype)  # the array takes a reference
    return PyArray_Empty(ndim, shape, dtype, False)


cdef bint overlaps_itself(cnp.ndarray array) except -1:
    if cnp.PyArray_ISONESEGMENT(array):
        return False
    extent = array.itemsize
    for stride, size in sorted(zip(map(abs, (<object>array).strides), (<object>array).shape)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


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
        if isinstance(array, np.ndarray) and np.shares_memory(out, array):
            raise ValueError(f"{name} overlaps {other}; expected an array of its own")
