"""Tells a file's format from its first bytes, and hands it to that format's reader."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from .._runtime.checks import Array
from .._storage.files import StrPath, blame, check_path
from .._storage.tensors import Tensors, open_npz, open_safetensors
from . import _keras, _native, _onnx, _torch
from ._checkpoint import LEGACY_MAGIC, open_legacy_checkpoint, open_zip_checkpoint
from ._guards import Budget, open_zip
from ._recipe import Catalog, check_arguments, pick

if TYPE_CHECKING:
    from rnnprim import RNN


class Model(NamedTuple):
    layers: Catalog
    tensors: Tensors | None = None


def load(
    path: StrPath,
    name: str | None = None,
    *,
    batch_first: bool | None = None,
    nonlinearity: str | None = None,
) -> RNN:
    """The network in an rnnprim, PyTorch, safetensors, npz, ONNX or Keras file.

    `name` picks one where the file has several: a key prefix, or a node's or layer's name.
    `batch_first` replaces the layout that the file records, if any. `nonlinearity`, "tanh" or
    "relu", is for a plain RNN in a state dict. No code from the file is run.
    """
    check_arguments(batch_first, name=name, nonlinearity=nonlinearity)
    with open_model(path) as model:
        source = model.layers[pick(model.layers, name, path)]()
    del model  # a parsed ONNX file is as large as its weights
    with blame(path):
        return source.build(batch_first, nonlinearity)


def read_tensors(path: StrPath) -> dict[str, Array]:
    """The arrays of a PyTorch, safetensors or npz file by dotted name; bfloat16 as float32."""
    with open_model(path) as model:
        if model.tensors is None:
            raise ValueError("read_tensors reads PyTorch, safetensors and npz files only")
        return {name: read() for name, read in model.tensors.items()}


@contextmanager
def open_model(path: StrPath) -> Iterator[Model]:
    check_path(path)
    with open(path, "rb") as file, blame(path), ExitStack() as files:
        yield _read(file, Budget(os.fstat(file.fileno()).st_size), files)


def _read(file: BinaryIO, budget: Budget, files: ExitStack) -> Model:
    head = file.read(32)
    file.seek(0)
    if not head:
        raise ValueError("the file is empty")
    if head.startswith(b"PK\x03\x04"):
        return _read_zip(file, budget, files)
    if head.startswith(b"\x80") and LEGACY_MAGIC in head:
        return _named_arrays(*open_legacy_checkpoint(file, budget))
    if head.startswith(b"\x89HDF"):
        return Model(_keras.open_h5(file, budget, files))
    if head[6:9] == b"\0\0{":  # a 64-bit length, then JSON
        tensors, metadata = open_safetensors(file)
        return Model(_native.catalog(tensors, metadata) or _torch.catalog(tensors, {}), tensors)
    if head.startswith(b"\x08"):  # protobuf's tag for the first field, ir_version
        return Model(_onnx.open_onnx(file, budget))
    raise ValueError(
        f"not a PyTorch, safetensors, npz, ONNX or Keras file: it starts with {head!r}"
    )


def _read_zip(file: BinaryIO, budget: Budget, files: ExitStack) -> Model:
    archive = open_zip(file, budget)
    names = archive.namelist()
    for name in names:
        if name.partition("/")[2] == "data.pkl":
            folder = name.removesuffix("data.pkl")
            return _named_arrays(*open_zip_checkpoint(archive, folder, budget))
    if "model.weights.h5" in names:
        return Model(_keras.open_keras(archive, budget, files))
    if all(name.endswith(".npy") for name in names):
        return _named_arrays(open_npz(archive), {})
    raise ValueError(f"this zip archive is no PyTorch, npz or Keras file: it holds {names[:5]}")


def _named_arrays(tensors: Tensors, attributes: _torch.Attributes) -> Model:
    return Model(_torch.catalog(tensors, attributes), tensors)
