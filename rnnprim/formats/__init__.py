"""Networks from files and from other frameworks' live objects."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from ._files import load, read_tensors
    from ._keras import from_keras
    from ._onnx import from_onnx
    from ._torch_live import from_torch

__all__ = ["from_keras", "from_onnx", "from_torch", "load", "read_tensors"]

# Imported on first use, from these modules, since `Model` needs only the reader of ONNX files.
_LAZY = {
    "from_keras": "_keras",
    "from_onnx": "_onnx",
    "from_torch": "_torch_live",
    "load": "_files",
    "read_tensors": "_files",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_importlib.import_module(f".{_LAZY[name]}", __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
