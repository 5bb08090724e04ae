"""As much of oneDNN 3's C API as the benchmarks time, through ctypes.

The library is $ONEDNN_LIB, else onednn/lib/libdnnl.so in the virtual environment, else the
system's. Every object lives until the process ends or `release` is called.
"""

from __future__ import annotations

import ctypes as ct
import ctypes.util
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from .limits import aligned_bytes
from .timing import Call
from .workloads import Array

Handle = ct.c_void_p

# Enumerations of dnnl_types.h.
TYPES: dict[str, tuple[int, Any]] = {
    "bf16": (2, ml_dtypes.bfloat16),
    "f32": (3, np.float32),
    "s32": (4, np.int32),
    "s8": (5, np.int8),
    "u8": (6, np.uint8),
}
SRC, DST, WEIGHTS, WORKSPACE, DIFF = 1, 17, 33, 64, 128
SRC_ITER, SRC_ITER_C, ATTENTION, DST_ITER, DST_ITER_C, WEIGHTS_ITER, BIAS = 2, 3, 4, 18, 19, 34, 41
PEEPHOLE, PROJECTION = 35, 36
TRAINING, INFERENCE, BACKWARD = 64, 96, 128
LEFT_TO_RIGHT, CONCAT, TANH, OVERWRITE = 1, 3, 0x21, 1
CPU, IN_ORDER, ANY_LAYOUT, QUERY_ARGUMENT = 1, 1, 1, 255
CELLS = {"rnn": "vanilla_rnn", "vanilla_gru": "gru", "vanilla_augru": "augru"}

# u8 data spans [-1, 1]. Weights keep to 7 bits, or oneDNN's sums would saturate without VNNI.
DATA_SCALE, DATA_SHIFT, WEIGHT_BOUND = 127, 128, 63

_owned: list[tuple[Any, Handle]] = []


class _Argument(ct.Structure):
    _fields_ = (("arg", ct.c_int), ("memory", Handle))


def _open(path: str) -> ct.CDLL:
    try:
        return ct.CDLL(path)
    except OSError as error:
        if "libstdc++" not in str(error):
            raise
        # NumPy has loaded a libstdc++ older than this build needs: use a new link namespace.
        dlmopen = ct.CDLL(None).dlmopen
        dlmopen.restype = Handle
        if not (handle := dlmopen(ct.c_long(-1), os.fsencode(path), os.RTLD_NOW)):
            raise
        return ct.CDLL(path, handle=handle)


@functools.cache
def library() -> ct.CDLL:
    """The loaded library; ImportError if there is none of version 3."""
    local = Path(sys.prefix, "onednn/lib/libdnnl.so")
    path = os.environ.get("ONEDNN_LIB") or (
        str(local) if local.exists() else ctypes.util.find_library("dnnl")
    )
    if not path:
        raise ImportError("libdnnl not found; set ONEDNN_LIB to its path")
    lib = _open(path)
    lib.dnnl_primitive_desc_query_md.restype = Handle
    lib.dnnl_memory_desc_get_size.restype = ct.c_size_t
    lib.dnnl_version.restype = ct.POINTER(ct.c_int * 3)
    if lib.dnnl_version().contents[0] != 3:
        raise ImportError(f"{path} is not oneDNN 3")
    return lib


def version() -> str:
    return ".".join(map(str, library().dnnl_version().contents))


def _check(status: int, what: str) -> None:
    if status:
        raise (NotImplementedError if status == 3 else RuntimeError)(f"{what}: status {status}")


def _create(function: str, *arguments: Any) -> Handle:
    handle = Handle()
    _check(library()[f"dnnl_{function}"](ct.byref(handle), *arguments), function)
    kind = "primitive_desc" if "primitive_desc" in function else function.split("_create")[0]
    if kind not in ("engine", "stream"):
        _owned.append((library()[f"dnnl_{kind}_destroy"], handle))
    return handle


def release() -> None:
    """Destroy every primitive and tensor made so far."""
    while _owned:
        destroy, handle = _owned.pop()
        destroy(handle)


@functools.cache
def _engine() -> Handle:
    return _create("engine_create", CPU, ct.c_size_t(0))


@functools.cache
def _stream() -> Handle:
    return _create("stream_create", _engine(), IN_ORDER)


def _describe(shape: Sequence[int], dtype: str, any_layout: bool = False) -> Handle:
    head = len(shape), (ct.c_int64 * 12)(*shape), TYPES[dtype][0]
    if any_layout:
        return _create("memory_desc_create_with_tag", *head, ANY_LAYOUT)
    return _create("memory_desc_create_with_strides", *head, None)


class Tensor:
    """A oneDNN memory object and its bytes."""

    def __init__(self, layout: Handle) -> None:
        self.layout = layout
        self.bytes = aligned_bytes(library().dnnl_memory_desc_get_size(layout))
        self.memory = _create("memory_create", layout, _engine(), self.bytes.ctypes)


class Dense(Tensor):
    """A row-major tensor, which NumPy sees as `array`."""

    def __init__(self, shape: Sequence[int], dtype: str, values: Array | None = None) -> None:
        super().__init__(_describe(shape, dtype))
        self.array = self.bytes.view(TYPES[dtype][1]).reshape(shape)
        if values is not None:
            self.array[...] = np.rint(values * DATA_SCALE + DATA_SHIFT) if dtype == "u8" else values


def _chosen(descriptor: Handle, argument: int) -> Tensor:
    """A tensor in the layout that a primitive chose for this argument."""
    query = library().dnnl_primitive_desc_query_md
    return Tensor(Handle(query(descriptor, QUERY_ARGUMENT, argument)))


def _runner(descriptor: Handle, tensors: dict[int, Tensor]) -> Call:
    """A call that runs the primitive, and keeps its tensors alive. CPU builds are synchronous."""
    arguments = (_Argument * len(tensors))(*(_Argument(k, t.memory) for k, t in tensors.items()))
    execute, stream = library().dnnl_primitive_execute, _stream()
    primitive = _create("primitive_create", descriptor)
    return lambda: _check(execute(primitive, stream, len(tensors), arguments), "execute")


def _packed(descriptor: Handle, argument: int, values: Array, attributes: Any = None) -> Tensor:
    source, target = Dense(values.shape, "f32", values), _chosen(descriptor, argument)
    ends = source.layout, _engine(), target.layout, _engine()
    reorder = _create("reorder_primitive_desc_create", *ends, attributes)
    _runner(reorder, {SRC: source, DST: target})()
    return target


class Layer:
    """One recurrent layer, bound to its inputs: `forward()` fills `y`, and `backward` follows it.

    `inputs` maps SRC, SRC_ITER and, as the cell needs, SRC_ITER_C and ATTENTION to tensors.
    `weights` maps WEIGHTS, WEIGHTS_ITER and BIAS to f32 arrays with a leading layer axis of 1.
    """

    def __init__(
        self,
        cell: str,
        inputs: dict[int, Dense],
        weights: dict[int, Array],
        dtype: str,
        y_dtype: str,
        training: bool,
    ) -> None:
        _, self._directions, batch, hidden = state_shape = inputs[SRC_ITER].array.shape
        self._cell, self._weights, self._attributes = cell, weights, None
        self.y = Dense((len(inputs[SRC].array), batch, self._directions * hidden), y_dtype)
        self._dense = inputs | {DST: self.y, DST_ITER: Dense(state_shape, dtype)}
        self._dense[BIAS] = Dense(weights[BIAS].shape, "f32", weights[BIAS])
        if cell == "lstm":
            self._dense[DST_ITER_C] = Dense(state_shape, "f32")
        self._weights_dtype = dtype
        if dtype == "u8":
            self._weights_dtype, self._attributes = "s8", self._quantization()
        self._descriptor = self._describe(TRAINING if training else INFERENCE)
        self._tensors: dict[int, Tensor] = {**self._dense, **self._pack(self._descriptor)}
        if training:
            self._tensors[WORKSPACE] = _chosen(self._descriptor, WORKSPACE)
        self.forward = _runner(self._descriptor, self._tensors)

    def backward(self, dy: Dense) -> tuple[Call, Dense]:
        """The call that takes every gradient from `dy`, and the tensor where it leaves dx."""
        descriptor = self._describe(BACKWARD, self._descriptor)
        dense = {DIFF + k: Dense(t.array.shape, "f32") for k, t in self._dense.items()}
        chosen = {DIFF + k: _chosen(descriptor, DIFF + k) for k in (WEIGHTS, WEIGHTS_ITER)}
        tensors = {**self._tensors, **self._pack(descriptor), **dense, **chosen, DIFF + DST: dy}
        return _runner(descriptor, tensors), dense[DIFF + SRC]

    def _quantization(self) -> Handle:
        attributes, lib = _create("primitive_attr_create"), library()
        largest = max(abs(self._weights[k]).max() for k in (WEIGHTS, WEIGHTS_ITER))
        data, scale = map(ct.c_float, (DATA_SCALE, DATA_SHIFT)), ct.c_float(WEIGHT_BOUND / largest)
        _check(lib.dnnl_primitive_attr_set_rnn_data_qparams(attributes, *data), "data scale")
        set_scales = lib.dnnl_primitive_attr_set_rnn_weights_qparams
        _check(set_scales(attributes, ct.c_int64(1), 0, ct.byref(scale)), "weights scale")
        return attributes

    def _pack(self, descriptor: Handle) -> dict[int, Tensor]:
        matrices = WEIGHTS, WEIGHTS_ITER
        return {k: _packed(descriptor, k, self._weights[k], self._attributes) for k in matrices}

    def _layouts(self, weights_dtype: str) -> list[Handle | None]:
        """The tensors' layouts, in the order in which the cell's constructors take them."""
        layouts: dict[int, Handle | None] = {k: t.layout for k, t in self._dense.items()}
        for k in WEIGHTS, WEIGHTS_ITER:
            layouts[k] = _describe(self._weights[k].shape, weights_dtype, any_layout=True)
        if self._cell == "lstm":
            layouts |= {PEEPHOLE: None, PROJECTION: None}
        sources = SRC, SRC_ITER, SRC_ITER_C, ATTENTION
        parameters = WEIGHTS, WEIGHTS_ITER, PEEPHOLE, PROJECTION, BIAS
        order = *sources, *parameters, DST, DST_ITER, DST_ITER_C
        return [layouts[k] for k in order if k in layouts]

    def _describe(self, kind: int, *forward: Handle) -> Handle:
        arguments: list[Any] = [CONCAT if self._directions == 2 else LEFT_TO_RIGHT]
        arguments += self._layouts(self._weights_dtype)
        arguments += [*self._layouts("f32"), OVERWRITE] if forward else [0]
        if self._cell == "rnn":
            arguments = [TANH, *arguments, ct.c_float(0), ct.c_float(0)]
        name = f"{CELLS.get(self._cell, self._cell)}_{'backward' if forward else 'forward'}"
        arguments = [_engine(), kind, *arguments, *forward, self._attributes]
        return _create(f"{name}_primitive_desc_create", *arguments)


def prepacked_matmul(a: Array, b: Array) -> Call:
    """A call that gives `a @ b` in f32, with `b` reordered beforehand."""
    source, product = Dense(a.shape, "f32", a), Dense((len(a), b.shape[1]), "f32")
    layouts = source.layout, _describe(b.shape, "f32", any_layout=True), None, product.layout
    descriptor = _create("matmul_primitive_desc_create", _engine(), *layouts, None)
    run = _runner(descriptor, {SRC: source, WEIGHTS: _packed(descriptor, WEIGHTS, b), DST: product})
    return lambda: (run(), product.array)[1]


def gemm_u8s8(a: Array, b: Array) -> Call:
    """A call that gives `a @ b` in int32, for row-major u8 and s8 matrices."""
    c, offset = Dense((len(a), b.shape[1]), "s32").array, ct.c_int32(0)
    m, k, n = map(ct.c_int64, (*a.shape, b.shape[1]))
    head = ct.c_char(b"N"), ct.c_char(b"N"), ct.c_char(b"F"), m, n, k, ct.c_float(1)
    pa, pb, pc = (matrix.ctypes.data_as(Handle) for matrix in (a, b, c))
    tail = pa, k, 0, pb, n, 0, ct.c_float(0), pc, n, ct.byref(offset)
    gemm = functools.partial(library().dnnl_gemm_u8s8s32, *head, *tail)
    _check(gemm(), "gemm")
    return lambda: (gemm(), c)[1]
