"""ONNX's tensors as arrays: of each element type, dense or sparse, in the file or beside it."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._runtime.checks import Array
from .._storage.files import HEAD_BYTES, StrPath, check_download
from ._guards import Budget, within

# ONNX's names of element types, in the order of their codes.
TYPE_NAMES = (
    *("undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
    *("float16", "double", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4"),
    *("float4e2m1", "float8e8m0", "uint2", "int2", "float6e2m3", "float6e3m2"),
)
# Those that NumPy has.
NUMPY_TYPES = {
    name: np.dtype("float32" if name == "float" else name)
    for name in TYPE_NAMES[1:16]
    if name != "string"
}
# Where a tensor without raw data lists its elements, if not in `int32_data`; and as what.
_LISTS = {
    "float": ("float_data", "f4"),
    "complex64": ("float_data", "f4"),
    "double": ("double_data", "f8"),
    "complex128": ("double_data", "f8"),
    "int64": ("int64_data", "i8"),
    "uint32": ("uint64_data", "u8"),
    "uint64": ("uint64_data", "u8"),
}
_MOST_AXES = 32  # as in NumPy 1
_EXTERNAL = 1  # of `data_location`


class _Minifloat(NamedTuple):
    exponent_bits: int
    fraction_bits: int
    bias: int
    specials: dict[int, float]  # the codes that are not finite


_E5M2_NANS = dict.fromkeys([0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF], math.nan)
_MINIFLOATS = {
    "float8e4m3fn": _Minifloat(4, 3, 7, {0x7F: math.nan, 0xFF: math.nan}),
    "float8e4m3fnuz": _Minifloat(4, 3, 8, {0x80: math.nan}),
    "float8e5m2": _Minifloat(5, 2, 15, {0x7C: math.inf, 0xFC: -math.inf} | _E5M2_NANS),
    "float8e5m2fnuz": _Minifloat(5, 2, 16, {0x80: math.nan}),
    "float6e2m3": _Minifloat(2, 3, 1, {}),
    "float6e3m2": _Minifloat(3, 2, 3, {}),
    "float4e2m1": _Minifloat(2, 1, 1, {}),
}
# The types of up to a byte that NumPy lacks. They come as int8, uint8 or float32, exactly.
NARROW_BITS = {"uint4": 4, "int4": 4, "uint2": 2, "int2": 2, "float8e8m0": 8} | {
    name: 1 + form.exponent_bits + form.fraction_bits for name, form in _MINIFLOATS.items()
}
NUMERIC_TYPES = {*NUMPY_TYPES, *NARROW_BITS, "bfloat16"}


def type_name(code: int) -> str:
    return TYPE_NAMES[code] if 0 <= code < len(TYPE_NAMES) else f"type {code}"


@functools.cache
def _values(kind: str) -> Array:
    """What each code of a narrow type stands for."""
    count = 1 << NARROW_BITS[kind]
    codes = np.arange(count)
    if kind.startswith("uint"):
        return codes.astype(np.uint8)
    if kind.startswith("int"):
        return np.where(codes < count // 2, codes, codes - count).astype(np.int8)
    if kind == "float8e8m0":  # an exponent alone
        return np.where(codes < 255, 2.0 ** (codes - 127), np.nan).astype(np.float32)
    form = _MINIFLOATS[kind]
    exponent, fraction = np.divmod(codes % (count // 2), 1 << form.fraction_bits)
    significand = np.where(exponent, 1, 0) + fraction / (1 << form.fraction_bits)
    values = significand * 2.0 ** (np.maximum(exponent, 1) - form.bias)
    values[count // 2 :] *= -1
    values[list(form.specials)] = list(form.specials.values())
    return np.asarray(values, np.float32)


def _unpacked(data: Array, bits: int, count: int) -> Array:
    """The first codes of this many bits in a string of bytes, which fills from the lowest bit."""
    if bits == 8:
        return data
    if bits == 6:  # four codes to three bytes
        stream = np.unpackbits(data, count=6 * count, bitorder="little").reshape(count, 6)
        return np.packbits(stream, axis=1, bitorder="little")[:, 0]
    codes = data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8((1 << bits) - 1)
    return np.ravel(codes)[:count]


def _entries(tensor: Any) -> dict[str, str]:
    return {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}


class TensorSource:
    """Where the tensors of one model lie, and how much they may still unpack to."""

    def __init__(self, path: StrPath | None, size: int) -> None:
        """`path` is None for a model that is in memory."""
        self.budget, self._path = Budget(size), path
        self._files: dict[str, Path] = {}  # by their location
        self._sizes: dict[Path, int] = {}

    @functools.cached_property
    def _folders(self) -> list[Path]:
        """That of the model's path, and that of its target. In the hub's cache they differ."""
        if self._path is None:
            return []
        return [Path(self._path).parent.resolve(), Path(self._path).resolve().parent]

    def locate(self, location: str) -> Path:
        """The file of this name beside the model, or else beside its target. It may not exist."""
        if Path(location).drive:  # on Windows, even a look at a share would log in to its host
            raise ValueError(f"external data {location!r} lies outside the model's folder")
        places = [folder / location for folder in self._folders]
        return Path(os.path.realpath(next(filter(os.path.lexists, places), places[0])))

    def _file(self, location: str) -> Path:
        if location in self._files:
            return self._files[location]
        if self._path is None:
            raise ValueError(f"the data in {location!r} is not loaded; open the model by its path")
        path = self.locate(location)
        if not any(path.is_relative_to(folder) for folder in self._folders):
            raise ValueError(f"external data {location!r} lies outside the model's folder")
        if not path.is_file():
            raise ValueError(f"external data {location!r} is missing")
        if path not in self._sizes:
            try:
                with path.open("rb") as file, within(f"external data {location!r}"):
                    check_download(file.read(HEAD_BYTES))
            except PermissionError as error:
                raise ValueError(f"external data {location!r}: {error.strerror}") from error
            self._sizes[path] = path.stat().st_size
            self.budget.add_file(self._sizes[path])
        self._files[location] = path
        return path

    def external(self, tensor: Any, expected: int) -> Array:
        """The bytes of a tensor that lies in another file, and whose shape takes so many."""
        entries = _entries(tensor)
        path = self._file(location := entries.get("location", ""))
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0)) or expected
        if not 0 <= offset <= offset + length <= self._sizes[path]:
            raise ValueError(f"tensor {tensor.name!r} claims more data than {location!r} holds")
        _check_count(tensor, length, expected, "bytes")
        return np.fromfile(path, np.uint8, length, offset=offset)


def _check_count(tensor: Any, count: int, expected: int, unit: str) -> None:
    if count != expected:
        raise ValueError(
            f"the data of tensor {tensor.name!r} does not fit its shape: it has {count} {unit}, "
            f"not {expected}"
        )


def _shape(name: str, dims: Any) -> tuple[int, ...]:
    if len(dims) > _MOST_AXES:
        raise ValueError(f"tensor {name!r} has {len(dims)} axes, which is too many")
    if min(dims, default=0) < 0:
        raise ValueError(f"tensor {name!r} has a negative size")
    return tuple(dims)


class DenseTensor:
    """A tensor that has not been read yet."""

    def __init__(self, proto: Any, storage: TensorSource) -> None:
        self._proto, self._storage = proto, storage
        self.type = type_name(proto.data_type)

    @property
    def shape(self) -> tuple[int, ...]:
        return _shape(self._proto.name, self._proto.dims)

    @property
    def locations(self) -> list[str]:
        """The names of the files that it reads."""
        is_external = self._proto.data_location == _EXTERNAL
        return [_entries(self._proto).get("location", "")] if is_external else []

    def read(self) -> Array:
        """In native byte order, and perhaps read-only. bfloat16 comes as float32."""
        if self.type not in NUMERIC_TYPES:
            raise ValueError(f"tensor {self._proto.name!r} is of type {self.type}, not numeric")
        shape = self.shape
        array = self._elements(math.prod(shape))
        self._storage.budget.spend(array.nbytes, f"tensor {self._proto.name!r}")
        return array.reshape(shape)

    def _elements(self, count: int) -> Array:
        if self.type in NARROW_BITS:
            bits = NARROW_BITS[self.type]
            if bits == 6 and self._proto.int32_data:  # which alone lists them unpacked
                codes = self._words(np.dtype(np.uint8), count) & np.uint8(63)
            else:
                codes = _unpacked(
                    self._words(np.dtype(np.uint8), -(-count * bits // 8)), bits, count
                )
            return np.asarray(_values(self.type)[codes])
        if self.type == "bfloat16":
            wide = np.left_shift(self._words(np.dtype(np.uint16), count), 16, dtype=np.uint32)
            return np.asarray(wide.view(np.float32))
        if self.type == "float16":
            return self._words(np.dtype(np.uint16), count).view(np.float16)
        if self.type == "bool":  # any byte but 0 is true
            return self._words(np.dtype(np.uint8), count).astype(np.bool_)
        return self._words(NUMPY_TYPES[self.type], count)

    def _words(self, dtype: np.dtype[Any], count: int) -> Array:
        """Its data as so many numbers of this type, from whichever field has it."""
        proto, size = self._proto, count * dtype.itemsize
        if proto.data_location == _EXTERNAL:
            data = self._storage.external(proto, size)
        elif not (data := np.frombuffer(proto.raw_data, np.uint8)).size:
            field, listed_type = _LISTS.get(self.type, ("int32_data", "i4"))
            listed = np.array(getattr(proto, field), listed_type)
            _check_count(proto, listed.size, 2 * count if dtype.kind == "c" else count, "numbers")
            return listed.view(dtype) if dtype.kind == "c" else listed.astype(dtype, copy=False)
        _check_count(proto, data.size, size, "bytes")
        return data.view(dtype.newbyteorder("<")).astype(dtype, copy=False).view(dtype)


class SparseTensor:
    """Its indices are places in the flattened tensor, or rows of coordinates."""

    def __init__(self, proto: Any, storage: TensorSource) -> None:
        self._proto, self._budget = proto, storage.budget
        self._values = DenseTensor(proto.values, storage)
        self._indices = DenseTensor(proto.indices, storage)
        self.type = self._values.type

    @property
    def shape(self) -> tuple[int, ...]:
        return _shape(self._proto.values.name, self._proto.dims)

    @property
    def locations(self) -> list[str]:
        return self._values.locations + self._indices.locations

    def read(self) -> Array:
        values, indices, shape = self._values.read(), self._indices.read(), tuple(self._proto.dims)
        name = f"sparse tensor {self._proto.values.name!r}"
        fits = indices.shape in (values.shape, (values.size, len(shape)))
        if min(shape, default=0) < 0 or values.ndim != 1 or indices.dtype.kind != "i" or not fits:
            raise ValueError(f"the indices of {name} do not fit its values or its shape")
        size = math.prod(self.shape)
        self._budget.spend(size * values.itemsize, name)
        bounds = [*shape] if indices.ndim == 2 else [size]
        coordinates = indices.reshape(values.size, len(bounds))
        if ((coordinates < 0) | (coordinates >= bounds)).any():
            raise ValueError(f"{name} has an index that is out of range")
        array = np.zeros(bounds, values.dtype)
        array[tuple(coordinates.T)] = values
        return array.reshape(shape)


StoredTensor = DenseTensor | SparseTensor
