"""Networks from files and from other frameworks' live objects."""

from ._files import load, read_tensors
from ._keras import from_keras
from ._onnx import from_onnx
from ._torch_live import from_torch

__all__ = ["from_keras", "from_onnx", "from_torch", "load", "read_tensors"]
