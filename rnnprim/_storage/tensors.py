"""Files of named arrays, read one array at a time: safetensors and npz."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import IO, TYPE_CHECKING, Any, BinaryIO

import numpy as np

from .._runtime.checks import Array

if TYPE_CHECKING:
    import zipfile

Tensors = dict[str, Callable[[], Array]]
"""Arrays by dotted name. Each is read, in native byte order, when it is called."""

_CHUNK = 1 << 16  # elements read at once, which bounds the temporary copy

# safetensors' name, PyTorch's storage class, and NumPy's code. bfloat16 is read as raw bits.
BFLOAT16 = "bf16"
ELEMENT_TYPES = [
    ("F64", "DoubleStorage", "f8"),
    ("F32", "FloatStorage", "f4"),
    ("F16", "HalfStorage", "f2"),
    ("BF16", "BFloat16Storage", BFLOAT16),
    ("I64", "LongStorage", "i8"),
    ("I32", "IntStorage", "i4"),
    ("I16", "ShortStorage", "i2"),
    ("I8", "CharStorage", "i1"),
    ("U64", None, "u8"),
    ("U32", None, "u4"),
    ("U16", None, "u2"),
    ("U8", "ByteStorage", "u1"),
    ("BOOL", "BoolStorage", "b1"),
    ("C64", "ComplexFloatStorage", "c8"),
    (None, "ComplexDoubleStorage", "c16"),
]


@dataclass(frozen=True)
class Unreadable:
    """Stands among `Tensors` for one that is no plain array, so that it is not overlooked."""

    name: str
    kind: str
    is_numeric: bool = True

    def __call__(self) -> Array:
        raise ValueError(f"{self.name} is {self.kind}; save it as a dense float32 tensor")


def check_end(stream: IO[bytes], name: str) -> None:
    """A zip member's checksum is tested only once all of it has been read."""
    if stream.read(1):
        raise ValueError(f"{name} is damaged: it is longer than its array")


def element_size(code: str) -> int:
    return 2 if code == BFLOAT16 else int(code[1:])


def read_elements(stream: IO[bytes], code: str, count: int, byte_order: str = "<") -> Array:
    """The next `count` elements, in native order. bfloat16 is widened to float32, exactly."""
    stored = np.dtype(byte_order + ("u2" if code == BFLOAT16 else code))
    array = np.empty(count, "f4" if code == BFLOAT16 else code)
    for start in range(0, count, _CHUNK):
        part = array[start : start + _CHUNK]
        data = stream.read(part.size * stored.itemsize)
        if len(data) != part.size * stored.itemsize:
            raise ValueError("the file is truncated: a tensor's data ends early")
        if code == BFLOAT16:
            np.left_shift(np.frombuffer(data, stored), 16, out=part.view("u4"), dtype="u4")
        else:
            part[:] = np.frombuffer(data, stored)
    return array


def open_safetensors(file: BinaryIO) -> tuple[Tensors, dict[str, str]]:
    """The library checks the header against the file, but cannot give bfloat16 to plain NumPy."""
    from safetensors import safe_open

    with safe_open(file.name, framework="numpy"):
        return index_safetensors(file)


def index_safetensors(file: BinaryIO) -> tuple[Tensors, dict[str, str]]:
    """The tensors and the metadata, from a header that is trusted."""
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    metadata = header.pop("__metadata__", None) or {}
    start = file.tell()
    codes = {name: code for name, _, code in ELEMENT_TYPES}

    def read(entry: dict[str, Any]) -> Array:
        file.seek(start + entry["data_offsets"][0])
        shape = entry["shape"]
        return read_elements(file, codes[entry["dtype"]], math.prod(shape)).reshape(shape)

    tensors: Tensors = {}
    for name, entry in header.items():
        unknown = Unreadable(name, f"of the type {entry['dtype']}")
        tensors[name] = partial(read, entry) if entry["dtype"] in codes else unknown
    return tensors, metadata


def safetensors_pieces(
    arrays: Mapping[str, Array], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    """The bytes of a file, in order. The library's writer ends the process if memory is short."""
    types = {code: name for name, _, code in ELEMENT_TYPES}
    # With the widest types first, and a header of whole words, every array is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name in names:
        array = arrays[name]
        start, end = end, end + array.nbytes
        dtype = types[array.dtype.str[1:]]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        dense = np.ascontiguousarray(arrays[name], arrays[name].dtype.newbyteorder("<"))
        yield dense.reshape(-1).view(np.uint8).data


def open_npz(archive: zipfile.ZipFile, members: Mapping[str, zipfile.ZipInfo]) -> Tensors:
    """Pickled objects, which could run code, are not read."""

    def read(member: zipfile.ZipInfo) -> Array:
        with archive.open(member) as stream:
            array: Array = np.lib.format.read_array(stream, allow_pickle=False)
            check_end(stream, member.filename)
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    tensors: Tensors = {}
    for path, member in members.items():
        with archive.open(member) as stream:
            if np.lib.format.read_magic(stream) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
        name = path.removesuffix(".npy")
        if dtype.kind not in "biufc":
            tensors[name] = Unreadable(name, f"an array of the type {dtype}", dtype.kind == "V")
        elif math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} claims more data than the file holds")
        else:
            tensors[name] = partial(read, member)
    return tensors
