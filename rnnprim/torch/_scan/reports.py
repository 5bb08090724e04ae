"""What became of the latest call of each step, for `report`, and the warnings about it."""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections.abc import Hashable
from typing import Any

from .known import Backoff, ShapeHistory

_MOST_ROWS = 64
_MOST_MISSES = 8  # calls in a row that may each need new plans, before a warning


class History:
    """`reason` says why the last call did not run natively, and is None if it did."""

    def __init__(self, name: str, kind: str = "scan") -> None:
        self.name, self.kind = name, kind
        self.reason: str | None = "no call of it has finished yet"
        self._warned: set[str] = set()
        self._misses = 0
        self.rehearsals = Backoff()  # one that has to be followed by real steps is wasted
        self.shapes: dict[Hashable, ShapeHistory] = {}

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self.kind} cannot run {self.name} natively: {reason}")

    def warn_of_loop(self, reason: str) -> None:
        self._warn(f"{self.kind} runs {self.name} as a Python loop: {reason}")

    def count_plans(self, are_new: bool) -> None:
        self._misses = self._misses + 1 if are_new else 0
        if self._misses == _MOST_MISSES:
            self._warn(
                f"{self.kind} plans {self.name} anew at every call, which is slow, because its "
                "operators or their options keep changing. Keep such an option in a tensor"
            )

    def _warn(self, message: str) -> None:
        if message in self._warned:
            return
        self._warned.add(message)
        frame: Any = sys._getframe()
        level = 1
        while frame.f_back and str(frame.f_globals.get("__name__")).startswith(
            ("rnnprim.", "torch.")
        ):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, stacklevel=level)


_histories: dict[tuple[Any, int], tuple[History, Any]] = {}


def history_of(step: Any) -> History:
    """Closures from one piece of code share theirs. Each module, or other object, has its own."""
    while isinstance(step, functools.partial):
        step = step.func
    code = getattr(step, "__code__", None)
    owner = step if code is None else getattr(step, "__self__", None)
    key = code, id(owner)
    history, known = _histories.pop(key, (None, None))
    if history is None or (known is not None and known() is not owner):
        history = History(getattr(step, "__qualname__", type(step).__name__))
        known = weakref.ref(owner) if type(owner).__weakrefoffset__ else None
    _histories[key] = history, known
    for old in [*_histories][:-_MOST_ROWS]:
        _histories.pop(old, None)
    return history


def latest() -> list[History]:
    """The newest comes last."""
    return [history for history, _ in [*_histories.values()]]
