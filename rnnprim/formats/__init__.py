"""Networks from files and from other frameworks' live objects."""

from ._files import load, read_tensors
from .keras import from_keras
from .onnx import from_onnx
from .torch import from_torch

__all__ = ["from_keras", "from_onnx", "from_torch", "load", "read_tensors"]
