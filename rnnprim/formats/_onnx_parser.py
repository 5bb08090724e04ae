"""From an ONNX file's bytes to its protobuf message."""

import itertools
import os
import sys
from typing import Any, BinaryIO

from .._storage.files import PROTOBUF_LIMIT, check_download

_BLOCK = 1 << 20  # bytes that are read at a time from a pipe
_OTHER_FORMATS = b"PK\x03\x04", b"\x80\x02\x8a", b"\x89HDF"  # zip, a legacy checkpoint, HDF5


def is_model_proto(value: object) -> bool:
    """Whoever has an `onnx.ModelProto` has imported onnx."""
    return isinstance(value, getattr(sys.modules.get("onnx"), "ModelProto", ()))


def contents(file: BinaryIO, head: bytes = b"") -> bytes:
    """All of a file, of which the `head` has been read. A pipe is read up to the limit."""
    if size := os.fstat(file.fileno()).st_size if file.seekable() else 0:
        _check_length(size)
        file.seek(0)
        return file.read(size)
    blocks = (file.read(_BLOCK) for _ in range(PROTOBUF_LIMIT // _BLOCK))
    return b"".join([head, *itertools.takewhile(len, blocks)])


def _check_length(size: int) -> None:
    if size >= PROTOBUF_LIMIT:
        raise ValueError(f"it has {size} bytes, and an ONNX file has less than 2 GiB")


def parse(data: bytes) -> Any:
    """The model's message. The library bounds the nesting of messages."""
    _check_length(len(data))
    check_download(data)
    if data[4:8] == b"ORTM":
        raise ValueError("it is in ONNX Runtime's own .ort format; open the .onnx file instead")
    if data.startswith(_OTHER_FORMATS):
        raise ValueError(
            "it is not ONNX, but a zip, pickle or HDF5 file, as PyTorch and Keras save; "
            "export the model to ONNX, or open its recurrent layers with rnnprim.load"
        )
    from ._onnx_schema import MODEL  # a saved model has no need of protobuf

    return MODEL.FromString(data)
