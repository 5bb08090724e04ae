"""Networks from files and from other frameworks' live objects."""

from ._files import load, read_tensors
from .torch import from_torch

__all__ = ["from_torch", "load", "read_tensors"]
