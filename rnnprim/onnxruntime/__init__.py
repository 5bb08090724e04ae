"""Runs the models of programs that were written for ONNX Runtime, without a change to them.

`python -m rnnprim.onnxruntime app.py` runs a program after `patch()`.
"""

import importlib as _importlib
import typing as _typing

from ._patching import patch, unpatch
from ._report import report

if _typing.TYPE_CHECKING:
    from ._session import InferenceSession

__all__ = ["InferenceSession", "patch", "report", "unpatch"]

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "InferenceSession":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _importlib.import_module("onnxruntime")  # first, since a waiting patch imports the class
        return _importlib.import_module("._session", __name__).InferenceSession

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
