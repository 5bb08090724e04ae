"""The plans that one function keeps, within a bound on their memory."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict

from .._core.graph.program import Program
from .tensor import Shape

MAX_BYTES = 64 << 20  # of all plans; the one that was used longest ago goes first
FEWEST_PLANS = 16  # that are kept however large they are, lest a few push each other out

# The inputs' shapes, and the values of the first few guards.
Key = tuple[tuple[Shape, ...], tuple[bytes, ...]]

# A fork waits for it, since a child would never see another thread let it go.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class Cache:
    """A plan is found by any leading part of its guards' values, since a run meets them in turn."""

    def __init__(self) -> None:
        self._found: dict[Key, Program] = {}
        self._sizes: OrderedDict[Program, int] = OrderedDict()  # in the order of use
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._sizes)

    def get(self, key: Key) -> Program | None:
        with _lock:
            if program := self._found.get(key):
                self._sizes.move_to_end(program)
            return program

    def add(self, program: Program, size: int) -> None:
        with _lock:
            self._sizes[program] = size
            self._bytes += size
            self._found |= dict.fromkeys(_keys(program), program)
            while self._bytes > MAX_BYTES and len(self._sizes) > FEWEST_PLANS:
                oldest = next(iter(self._sizes))
                for key in _keys(oldest):
                    if self._found.get(key) is oldest:
                        del self._found[key]
                self._bytes -= self._sizes.pop(oldest)


def _keys(program: Program) -> list[Key]:
    shapes, values = tuple(program.input_shapes), program.plan.values
    return [(shapes, values[:count]) for count in range(len(values) + 1)]
