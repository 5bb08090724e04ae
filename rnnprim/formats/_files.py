"""Tells a file's format from its first bytes, and hands it to that format's reader."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .._network.rnn import RNN
from .._runtime.checks import Array
from .._storage.files import HEAD_BYTES, StrPath, blame, check_download, check_path, is_safetensors
from .._storage.tensors import Tensors, Unreadable, open_npz, open_safetensors
from . import _keras, _keras_files, _native, _onnx, _torch
from ._checkpoint import LEGACY_MAGIC, open_legacy_checkpoint, open_zip_checkpoint
from ._guards import Budget, open_zip
from ._onnx_reader import external_files
from ._recipe import Catalog, check_arguments, pick, some


class Opened(NamedTuple):
    layers: Catalog
    tensors: Tensors | None = None


def load(
    path: StrPath,
    name: str | None = None,
    *,
    batch_first: bool | None = None,
    nonlinearity: str | None = None,
    activation: str | None = None,
    recurrent_activation: str | None = None,
    reset_after: bool | None = None,
    go_backwards: bool | None = None,
    merge_mode: str | None = None,
) -> RNN:
    """The network in an rnnprim, PyTorch, safetensors, npz, ONNX or Keras file.

    `name` picks one where the file has several: a key prefix, or a node's or layer's name.
    `batch_first` replaces the layout that the file records, if any. `nonlinearity`, "tanh" or
    "relu", is for a plain RNN in a state dict. The other keywords are the arguments of a Keras
    layer, for a file that has only its weights. No code from the file is run.
    """
    check_arguments(batch_first, name=name, nonlinearity=nonlinearity)
    given = _keras.given_settings(
        activation=activation,
        recurrent_activation=recurrent_activation,
        reset_after=reset_after,
        go_backwards=go_backwards,
        merge_mode=merge_mode,
    )
    with open_model(path) as model:
        source = model.layers[pick(model.layers, name, path)]()
    del model  # a parsed ONNX file is as large as its weights
    with blame(path):
        if isinstance(source, _keras.Undescribed):
            source = source.describe(
                {"activation": nonlinearity} | given if nonlinearity else given
            )
        elif given:
            raise ValueError(
                f"{min(given)}= is for a Keras layer that was saved without its settings; leave "
                "it out for this one"
            )
        return source.build(batch_first, nonlinearity)


def read_tensors(path: StrPath) -> dict[str, Array]:
    """The arrays of a PyTorch, safetensors or npz file by dotted name, or ONNX's initializers.

    bfloat16 comes as float32, and so do ONNX's narrower floats. Its int4 comes as int8.
    """
    with open_model(path) as model:
        if model.tensors is None:
            raise ValueError("read_tensors reads PyTorch, safetensors, npz and ONNX files only")
        tensors = model.tensors.items()
        return {name: read() for name, read in tensors if not isinstance(read, Unreadable)}


@contextmanager
def open_model(path: StrPath) -> Iterator[Opened]:
    check_path(path)
    if os.path.isfile(os.path.join(path, _keras_files.WEIGHTS)):
        with blame(path), ExitStack() as files:
            yield Opened(_keras_files.open_folder(Path(path), files))
        return
    if _is_tensorflows(os.fspath(path)):
        raise ValueError(
            f"{path} is in TensorFlow's own format, which only TensorFlow reads; open it there, "
            "and save it under a name that ends in .keras or .h5"
        )
    with open(path, "rb") as file, blame(path), ExitStack() as files:
        yield _read(file, Budget(os.fstat(file.fileno()).st_size), files)


def files_read(path: StrPath) -> list[Path]:
    """Every file or folder that holds part of the model at `path`, itself included."""
    check_path(path)
    found = [Path(path)]
    if os.path.isdir(path):
        return found + [found[0] / name for name in (_keras_files.WEIGHTS, *_keras_files.DOCUMENTS)]
    if os.path.isfile(path):  # a pipe can be read only once
        with open(path, "rb") as file, blame(path):
            if _is_onnx(file.read(32)):
                found += external_files(file)
    return found


def _is_onnx(head: bytes) -> bool:
    """It starts with protobuf's tag for its first field, ir_version."""
    return head.startswith(b"\x08") and not is_safetensors(head)


def _is_tensorflows(path: str) -> bool:
    """Whether it is a SavedModel's folder or graph, or a checkpoint's stem, index or data."""
    stem = re.sub(r"\.index$|\.data-\d+-of-\d+$", "", path)
    is_checkpoint = os.path.isfile(f"{stem}.index") and (stem != path or not os.path.exists(path))
    graph = path if os.path.basename(path) == "saved_model.pb" else f"{path}/saved_model.pb"
    return is_checkpoint or os.path.isfile(graph)


def _read(file: BinaryIO, budget: Budget, files: ExitStack) -> Opened:
    check_download(file.read(HEAD_BYTES))
    file.seek(0)
    head = file.read(32)
    file.seek(0)
    if not head:
        raise ValueError("the file is empty")
    if head.startswith(b"PK\x03\x04"):
        return _read_zip(file, budget, files)
    if head.startswith(b"\x80") and LEGACY_MAGIC in head:
        return _named_arrays(*open_legacy_checkpoint(file, budget))
    if head.startswith(b"\x89HDF"):
        return Opened(_keras_files.open_h5(file, budget, files))
    if is_safetensors(head):
        tensors, metadata = open_safetensors(file)
        return Opened(_native.catalog(tensors, metadata) or _torch.catalog(tensors, {}), tensors)
    if _is_onnx(head) or head[4:8] == b"ORTM":  # which the parser refuses by name
        return Opened(*_onnx.open_onnx(file))
    raise ValueError(
        f"not a PyTorch, safetensors, npz, ONNX or Keras file: it starts with {head!r}"
    )


def _read_zip(file: BinaryIO, budget: Budget, files: ExitStack) -> Opened:
    archive, members = open_zip(file, budget)
    for name in members:
        if name.partition("/")[2] == "data.pkl":
            folder = name.removesuffix("data.pkl")
            return _named_arrays(*open_zip_checkpoint(archive, members, folder, budget))
    stores = [name for name in members if name.rpartition("/")[2] == _keras_files.WEIGHTS]
    if len(stores) == 1 or _keras_files.WEIGHTS in stores:  # zipped by hand, it has a folder
        folder = min(stores, key=len).removesuffix(_keras_files.WEIGHTS)
        inside = {name[len(folder) :]: m for name, m in members.items() if name.startswith(folder)}
        return Opened(_keras_files.open_archive(archive, inside, budget, files))
    if all(name.endswith(".npy") for name in members):
        return _named_arrays(open_npz(archive, members), {})
    if any("/data/weights/" in name for name in members):
        raise ValueError("it is a program from torch.export; save the model's state_dict() instead")
    raise ValueError(
        f"this zip archive is no PyTorch, npz or Keras file: it holds {some(list(members))}. If "
        "one of these is the model, unpack it first"
    )


def _named_arrays(tensors: Tensors, attributes: _torch.Attributes) -> Opened:
    return Opened(_torch.catalog(tensors, attributes), tensors)
