"""Finds the memory of PyTorch's tensors, through DLPack, and tells when it must be left alone.

`Tensor.numpy` takes ten times as long, and forbids the tensor's owner ever to resize it.
"""

import torch

from cpython.object cimport PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from rnnprim._core.base.kernels cimport RP_BF16, RP_F16, RP_F32

from rnnprim._core.base.arrays import BF16
from rnnprim._core.pytorch import private

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject* type, cnp.dtype dtype, int ndim, cnp.npy_intp* shape,
                                cnp.npy_intp* strides, void* data, int flags, void* unused)


# The layouts and numbers of DLPack 1.
cdef struct DLTensor:
    char* data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset


cdef struct Exchange:
    uint32_t major, minor
    void* unused[4]
    int (*describe)(void* tensor, DLTensor* to) except -1


cdef enum:
    DL_FLOAT = 2
    DL_BFLOAT = 4


cdef const Exchange* find_exchange() except? NULL:
    """Recent versions of PyTorch offer a C function, which spares making a capsule."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        return NULL
    cdef const Exchange* table = <Exchange*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    return table if table.major == 1 and table.describe != NULL else NULL


cdef const Exchange* exchange = find_exchange()
cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter, to_dlpack = private.to_dlpack
cdef object tracing_state = private.tracing_state, forward_mode_level = private.forward_mode_level
cdef object in_torch_func = private.in_torch_func
cdef object dispatch_modes = private.count_dispatch_modes
cdef object in_function_mode = private.in_function_mode
cdef object is_grad_enabled = torch.is_grad_enabled
cdef cnp.dtype F32_DTYPE = cnp.dtype("float32"), F16_DTYPE = cnp.dtype("float16")


cdef bint read_tensor(object tensor, Strided* to) except -1:
    """False unless it is a plain CPU tensor of f32, bf16 or f16, with 1 to 3 axes and values."""
    return read_up_to(3, tensor, to)


cdef bint read_up_to(int axes, object tensor, Strided* to) except -1:
    cdef DLTensor found
    cdef int axis
    if type(tensor) is not Tensor and type(tensor) is not Parameter:
        return False
    if not tensor.is_cpu or tensor.is_neg():
        return False
    try:
        if exchange:
            exchange.describe(<void*>tensor, &found)
        else:
            capsule = to_dlpack(tensor)
            found = (<DLTensor*>PyCapsule_GetPointer(capsule, "dltensor"))[0]
    except (BufferError, RuntimeError):  # it is sparse or nested, or wraps another tensor
        return False
    if found.data == NULL or not 0 < found.ndim <= axes:
        return False
    if found.code not in (DL_FLOAT, DL_BFLOAT) or found.bits not in (16, 32):
        return False
    to.type = RP_F32 if found.bits == 32 else RP_BF16 if found.code == DL_BFLOAT else RP_F16
    to.data, to.ndim = found.data + found.byte_offset, found.ndim
    for axis in range(found.ndim):
        if found.shape[axis] == 0:
            return False
        to.shape[axis], to.strides[axis] = found.shape[axis], found.strides[axis] * found.bits // 8
    return True


cdef cnp.ndarray array_over(const Strided* values, object owner):
    cdef cnp.dtype dtype = F32_DTYPE
    if values.type != RP_F32:
        dtype = F16_DTYPE if values.type == RP_F16 else BF16
    Py_INCREF(dtype)  # the array takes a reference
    cdef cnp.ndarray array = PyArray_NewFromDescr(
        <PyTypeObject*>cnp.ndarray, dtype, values.ndim, <cnp.npy_intp*>values.shape,
        <cnp.npy_intp*>values.strides, values.data, cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    cnp.set_array_base(array, owner)
    return array


cpdef object in_memory(object tensor):
    """The tensor, or a copy if PyTorch has only marked it as zero or as negated.

    None if the core cannot read it.
    """
    cdef Strided values
    if read_tensor(tensor, &values):
        return tensor
    if not isinstance(tensor, Tensor) or not (tensor.is_neg() or private.is_zero_tensor(tensor)):
        return None
    tensor = tensor.clone()
    return tensor if read_tensor(tensor, &values) else None


def array_of(tensor):
    """A NumPy view, which must not outlive the call, since the tensor may be given new memory."""
    cdef Strided values
    if tensor is None:
        return None
    if not read_tensor(tensor, &values):
        tensor = in_memory(tensor)
        if not read_tensor(tensor, &values):
            raise ValueError("a tensor is no longer a dense one of floats on the CPU")
    return array_over(&values, tensor)


def arrays_of(tuple tensors):
    """Views as `array_of` gives them, of up to four axes. None if any cannot be read as it is."""
    cdef Strided values
    cdef list arrays = []
    for tensor in tensors:
        if tensor is not None and not read_up_to(4, tensor, &values):
            return None
        arrays.append(None if tensor is None else array_over(&values, tensor))
    return tuple(arrays)


def is_plain_inference(tuple tensors):
    """Whether nothing has to see a call on these: neither autograd nor any other tool."""
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and getattr(tensor, "requires_grad", True):
                return False
    return transform_in_force() is None


cpdef str transform_in_force():
    """Names the tool, if any, that has to see each of PyTorch's operators."""
    if tracing_state() is not None:
        return "torch.jit.trace"
    if in_torch_func():
        return "torch.func"
    if forward_mode_level() >= 0:
        return "forward-mode differentiation"
    if dispatch_modes():
        return "a dispatch mode, such as that of make_fx or torch.export"
    if in_function_mode():
        for mode in private.function_modes():
            if type(mode) is not private.DeviceContext:
                return "a function mode, such as that of make_fx or torch.export"
    return None
