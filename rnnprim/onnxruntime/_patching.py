"""Puts the stand-in in ONNX Runtime's module, now or as soon as that is imported."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, ExitStack, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULE = "onnxruntime"


class _Patch:
    """It is also a finder of modules. A program that imports ONNX Runtime late, after it has set
    its environment or its path, or never, therefore still does."""

    def __init__(self) -> None:
        self.is_on = False
        self.came_first = False  # before any program could have made a session of its own
        self._replaced: Any = None

    def turn_on(self) -> None:
        self.is_on = True
        if module := sys.modules.get(_MODULE):
            self._replace(module)
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def turn_off(self) -> None:
        self.is_on = False
        self._stop_waiting()
        if self._replaced is not None:
            from ._session import InferenceSession

            module: Any = sys.modules.get(_MODULE)
            if getattr(module, "InferenceSession", None) is InferenceSession:
                module.InferenceSession = self._replaced

    def _replace(self, module: Any) -> None:
        from ._session import InferenceSession

        present = module.InferenceSession
        if InferenceSession not in getattr(present, "__mro__", ()):
            self._replaced, module.InferenceSession = present, InferenceSession

    def _stop_waiting(self) -> None:
        # A new list, since another thread may be going through the old one.
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if self in sys.meta_path else []
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        loader: Any = spec and spec.loader
        with suppress(AttributeError):  # a loader of another kind is left as it is
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _MODULE and self.is_on:
                    self._stop_waiting()
                    self.came_first = True
                    with suppress(ImportError, AttributeError):  # it only has the same name
                        self._replace(module)

            loader.exec_module = execute_and_patch
        return spec


PATCH = _Patch()


def patch() -> AbstractContextManager[object]:
    """Makes `onnxruntime.InferenceSession` the stand-in. It does not import ONNX Runtime.

    Call it before importing the libraries that open models. In a `with`, the end of the block puts
    back what was there at its start.
    """
    undo = ExitStack()
    if not PATCH.is_on:
        undo.callback(unpatch)
    PATCH.turn_on()
    return undo


def unpatch() -> None:
    """Puts ONNX Runtime's class back. Sessions that are open go on as they were."""
    PATCH.turn_off()
