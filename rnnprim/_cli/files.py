"""The arrays that a command reads and writes, and the names that its output may have."""

import os
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from .._runtime.checks import Array
from .._storage.files import StrPath, blame, replace_atomically
from .._storage.tensors import open_npz
from ..formats._files import read_tensors
from ..formats._guards import MAX_EXPANSION, Budget, open_zip

# Silence and padding shrink a thousandfold, which weights never do. This is 4 hours at 16 kHz.
_FREE_BYTES = 1 << 30
_NPY, _ZIP = b"\x93NUMPY", b"PK\x03\x04"
_SUFFIX = re.compile(r"(\.\d*[a-z][a-z\d]*)[.\s]*$")  # not the end of `speaker-0.5`


def read_array(path: str) -> Array:
    """That of a .npy file, or the only one of a .npz file."""
    if _starts_with(path, _NPY):
        return _read_npy(path)
    if not _is_npz(path):
        raise ValueError(f"{path} is not a .npy or .npz file; save the array with np.save")
    arrays = _read_npz(path)
    if len(arrays) != 1:
        raise ValueError(f"{path} holds {len(arrays)} arrays; expected one, as in a .npy file")
    return next(iter(arrays.values()))


def read_feeds(path: str, inputs: Sequence[str]) -> dict[str, Array]:
    """Arrays by name, for a model with these inputs. If it has one, that needs no name."""
    if _starts_with(path, _NPY):
        if len(inputs) != 1:
            raise ValueError(
                f"{path} holds one array, but the model's inputs are {list(inputs)}; save them "
                "by those names with np.savez"
            )
        return {inputs[0]: _read_npy(path)}
    arrays = _read_npz(path) if _is_npz(path) else read_tensors(path)
    is_unnamed = list(arrays) == ["arr_0"] and len(inputs) == 1  # from np.savez(path, x)
    return {inputs[0]: arrays["arr_0"]} if is_unnamed else arrays


def _starts_with(path: str, magic: bytes) -> bool:
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise ValueError(f"{path} is not a regular file; save the input to one first")
    with open(path, "rb") as file:
        return file.read(len(magic)) == magic


def _is_npz(path: str) -> bool:
    if not _starts_with(path, _ZIP):
        return False
    with blame(path), zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def _read_npy(path: str) -> Array:
    """Mapped, so that a header which claims too much fails before anything is allocated."""
    with blame(f"{path} is not a whole .npy file of numbers"):
        return np.asarray(np.lib.format.open_memmap(path, "r"))


def _read_npz(path: str) -> dict[str, Array]:
    with open(path, "rb") as file, blame(path):
        size = os.fstat(file.fileno()).st_size
        unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        if unpacked > _FREE_BYTES + MAX_EXPANSION * size:
            raise ValueError(
                f"it unpacks to {unpacked} bytes, which is past the limit of 1 GiB plus "
                f"{MAX_EXPANSION} times its size; save it without compression"
            )
        tensors = open_npz(*open_zip(file, Budget(unpacked)))
        return {name: read() for name, read in tensors.items()}


def protect_inputs(output: str, inputs: Iterable[StrPath | None]) -> None:
    target = os.path.realpath(output)  # what is written, even for `missing/../x.npy`
    if not os.path.exists(target):
        return
    for path in inputs:
        if path and os.path.exists(path) and os.path.samefile(path, target):
            alias = "" if os.fspath(path) == output else f", as {path}"
            raise ValueError(f"the output {output} is also an input{alias}; choose another name")


def output_format(output: str, suffixes: Sequence[str]) -> str | None:
    """The one of these suffixes that the name has, and a link's target too; None if it has none."""
    if output == "-" or (os.path.exists(output) and not os.path.isfile(output)):
        raise ValueError(f"the output {output!r} is not a regular file; name one")
    found = None
    for name in output, os.path.realpath(output):
        if not (match := _SUFFIX.search(os.path.basename(name).lower())):
            continue
        allowed = [found] if found else suffixes
        if match[1] not in allowed:
            raise ValueError(
                f"the output is a {' or '.join(allowed)} file, so it cannot be named {name}"
            )
        found = match[1]
    return found


def write_npy(path: str, array: Array) -> None:
    with replace_atomically(path) as file:
        np.save(file, array)


def write_npz(path: str, arrays: Mapping[str, Array]) -> None:
    # np.savez takes names as keywords, among which it has some of its own.
    with replace_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
