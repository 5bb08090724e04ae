"""What `torch.save` writes, read without PyTorch.

Both containers hold a pickle, in which a tensor is a strided view of a storage, and the storages'
bytes. A zip archive has `*/data.pkl` and one member `*/data/KEY` per storage. The legacy file is
five pickles (magic, version, system, contents, storage keys), then each storage after its length.
"""

import io
import math
import mmap
import os
import weakref
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .._runtime.checks import Array
from .._storage.tensors import (
    ELEMENT_TYPES,
    Tensors,
    Unreadable,
    check_end,
    element_size,
    read_elements,
)
from ._guards import Budget, Members, check_nesting
from ._pickle import Global, Unmade, read_pickle
from ._torch import OWN_CLASS, RECORDED, Attributes, is_own_class

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_CODES = {storage: code for _, storage, code in ELEMENT_TYPES}
_OPAQUE_SIZES = {"QInt32Storage": 4}  # other quantized and untyped storages count bytes
_ITEM_COST = 64  # bytes of budget per item visited, which bounds lists that share their sublists
_MAX_AXES = 32  # NumPy 1's limit


class _Storage(NamedTuple):
    key: str
    kind: str
    length: int  # in elements
    start: int  # of the part in use, in files from before PyTorch 0.4

    @property
    def size(self) -> int:
        code = _CODES.get(self.kind)
        return self.length * (element_size(code) if code else _OPAQUE_SIZES.get(self.kind, 1))


def open_zip_checkpoint(
    archive: zipfile.ZipFile, listed: Members, folder: str, budget: Budget
) -> tuple[Tensors, Attributes]:
    members = {name.removeprefix(folder): member for name, member in listed.items()}
    for member in members.values():
        if member.CRC == 0:  # PyTorch can be told to write no checksums
            del member.CRC
    order = archive.read(members["byteorder"]) if "byteorder" in members else b"little"
    if order not in (b"little", b"big"):
        raise ValueError(f"the byte order is {order[:20]!r}; expected little or big")

    def read(storage: _Storage) -> Array:
        member = members.get(f"data/{storage.key}")
        if member is None or member.file_size < storage.size:
            raise ValueError(f"storage {storage.key!r} claims more data than the file holds")
        with archive.open(member) as stream:
            byte_order = "<" if order == b"little" else ">"
            array = read_elements(stream, _CODES[storage.kind], storage.length, byte_order)
            check_end(stream, f"storage {storage.key!r}")
        return array

    contents = _Contents(read, budget)
    return contents.index(read_pickle(io.BytesIO(archive.read(members["data.pkl"])), contents.note))


def open_legacy_checkpoint(file: BinaryIO, budget: Budget) -> tuple[Tensors, Attributes]:
    """The storages are little-endian, whichever machine wrote them."""
    offsets: dict[str, int] = {}

    def read(storage: _Storage) -> Array:
        if storage.key not in offsets:
            raise ValueError(f"storage {storage.key!r} is missing")
        file.seek(offsets[storage.key])
        return read_elements(file, _CODES[storage.kind], storage.length)

    contents = _Contents(read, budget)
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        *_, root, keys = (read_pickle(stream, contents.note) for _ in range(5))
        position = stream.tell()
    if not _is_list_of(str, keys) or not contents.storages.keys() >= set(keys):
        raise ValueError("the list of storages is damaged")
    for key in keys:
        storage = contents.storages[key]
        file.seek(position)
        offsets[key] = position + 8
        position = offsets[key] + storage.size
        if position > os.fstat(file.fileno()).st_size:
            raise ValueError(f"truncated: storage {key!r} claims more data than the file holds")
        if int.from_bytes(file.read(8), "little") != storage.length:
            raise ValueError(f"storage {key!r} is damaged: its two lengths differ")
    return contents.index(root)


class _Contents:
    """Finds the tensors in an unpickled checkpoint."""

    def __init__(self, read: Callable[[_Storage], Array], budget: Budget) -> None:
        self.storages: dict[str, _Storage] = {}
        self._read = read
        self._budget = budget
        # Tensors may share a storage, as all of an RNN's do on a GPU.
        self._in_use: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()

    def note(self, reference: Any) -> Any:
        """Resolve one of the pickle's references to outside data. The device is immaterial."""
        match reference:
            case ["module", Global() as module_class, *_]:
                return module_class
            case ["storage", Global(name=kind), str(key), _, int(length), *view] if length >= 0:
                storage = _Storage(key, kind, length, 0)
                if self.storages.setdefault(key, storage) != storage:
                    raise ValueError(f"storage {key!r} has two types or lengths")
                match view:
                    case [] | [None]:
                        return storage
                    case [[_, int(start), _]] if start >= 0:
                        return storage._replace(start=start)
        raise ValueError("a reference to a storage is malformed")

    def index(self, root: Any) -> tuple[Tensors, Attributes]:
        tensors: Tensors = {}
        attributes: Attributes = {}
        for path, value in self._walk(root, (), ()):
            self._budget.spend(sum(map(len, path)), "a name")
            name = ".".join(path)
            if not isinstance(value, Unmade):
                attributes[name] = value
            elif arguments := _tensor_arguments(value):
                if name in tensors:
                    raise ValueError(f"two tensors are named {name!r}")
                tensors[name] = partial(self._tensor, name, *arguments)
            elif kind := _other_tensor(value):
                tensors.setdefault(name, Unreadable(name, kind))
        return tensors, attributes

    def _walk(
        self, node: Any, path: tuple[str, ...], parents: tuple[int, ...]
    ) -> Iterator[tuple[tuple[str, ...], Any]]:
        """The objects under `node` and the modules' settings, named as a state dict would."""
        if id(node) in parents:
            return
        check_nesting(len(parents))
        if isinstance(node, Unmade):
            yield path, node
            yield from (((*path, key), value) for key, value in _settings(node))
        for key, child in _children(node):
            self._budget.spend(_ITEM_COST, "the checkpoint's index")
            if isinstance(child, Unmade | dict | list):
                below = path if key is None else (*path, key)
                yield from self._walk(child, below, (*parents, id(node)))

    def _tensor(self, name: str, storage: _Storage, offset: Any, shape: Any, strides: Any) -> Array:
        if not (
            _is_list_of(int, shape)
            and _is_list_of(int, strides)
            and len(shape) == len(strides) <= _MAX_AXES
            and all(type(n) is int and 0 <= n < 2**60 for n in (offset, *shape, *strides))
        ):
            raise ValueError(f"tensor {name!r} has a malformed offset, shape or strides")
        offset += storage.start
        last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        if all(shape) and last >= storage.length:
            raise ValueError(f"tensor {name!r} claims more data than its storage holds")
        self._budget.spend(math.prod(shape) * element_size(_CODES[storage.kind]), repr(name))
        data = self._in_use.get(storage.key)
        if data is None:
            self._budget.spend(storage.size, f"storage {storage.key!r}")
            data = self._in_use[storage.key] = self._read(storage)
        start = offset * data.itemsize if all(shape) else 0
        return np.ndarray(shape, data.dtype, data, start, [s * data.itemsize for s in strides])


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _settings(call: Unmade) -> Iterator[tuple[str, str | int]]:
    """What a pickled or scripted module records besides its tensors."""
    match call:
        case Unmade(
            Global("rnnprim.torch", "_blank_module"), [kind, *_]
        ):  # an accelerated subclass
            call = Unmade(kind, [], state=call.state)
    match call:
        case Unmade(Global(module, name), state=dict(state)):
            if "_parameters" in state or module.startswith("__torch__"):
                plain = [key for key in RECORDED if isinstance(state.get(key), str | int)]
                yield from ((key, state[key]) for key in plain)
                if is_own_class(module):
                    yield OWN_CLASS, f"{module}.{name}"


def _other_tensor(call: Unmade) -> str | None:
    """What `call` makes, if that is a tensor or an array which is not read."""
    match call.function:
        case Global("torch", "ScriptObject") | Global(name="_rebuild_qtensor"):
            return "quantized"
        case Global(name=name) if name.startswith("_rebuild_"):
            return "a sparse, quantized, 8-bit or otherwise special tensor"
        case Global(module, "_reconstruct" | "_frombuffer") if module.startswith("numpy"):
            return "an array that NumPy pickled"
    return None


def _children(node: Any) -> Iterator[tuple[str | None, Any]]:
    """What a container holds, by key. A key of None adds nothing to the name."""
    match node:
        case dict():
            yield from node.items()
        case list():
            yield from ((str(index), item) for index, item in enumerate(node))
        case Unmade(state={"_parameters": _} as module):
            yield from ((None, module.get(key)) for key in ("_parameters", "_buffers", "_modules"))
            for key, value in module.items():  # a quantized module's weights are attributes
                if isinstance(value, Unmade) and value.function == Global("torch", "ScriptObject"):
                    yield key, value
        case Unmade(Global("torch._dynamo.eval_frame", "OptimizedModule"), [module, *_]):
            yield "_orig_mod", module
        case Unmade(function=Global(name="OrderedDict"), arguments=[list(pairs)]):  # from Python 2
            for pair in pairs:
                match pair:
                    case [str() | int() as key, value]:
                        yield str(key), value
                    case _:
                        yield None, None
        case Unmade():
            yield None, node.items or node.state


def _tensor_arguments(call: Any) -> list[Any] | None:
    """Storage, offset, shape and strides, if `call` makes a dense tensor of a known type."""
    match call:
        case Unmade(
            Global(name="_rebuild_parameter" | "_rebuild_parameter_with_state"), [data, *_]
        ):
            call = data
    match call:
        case Unmade(Global(name="_rebuild_from_type_v2"), [function, _, arguments, _]):
            call = Unmade(function, arguments)
    match call:
        # A seventh argument marks a view that is negated or conjugated.
        case Unmade(
            Global(name="_rebuild_tensor" | "_rebuild_tensor_v2"),
            [_Storage(kind=kind), _, _, _, *rest] as arguments,
        ) if kind in _CODES and not any(rest[2:]):
            return list(arguments[:4])
    return None
