"""Finds the trace and the plans for a call, and makes them when there are none yet."""

from __future__ import annotations

import itertools
import operator
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._core.base import targets
from .loop import Call
from .native import Job
from .plans import Plans
from .recorder import CellError, UntraceableError, obstacle
from .snapshot import Snapshot, lock
from .trace import Example, Step, trace

_MOST_CELLS, _MOST_STEPS, _MOST_PLANS = 8, 32, 32  # the oldest go first
_GLOBAL_HOOKS = [
    getattr(nn.modules.module, f"_global_{name}_hooks")
    for name in ("forward", "forward_pre", "backward", "backward_pre")
]
_kind = operator.attrgetter("__class__", "is_cpu", "layout", "dtype", "requires_grad")
_shape = operator.attrgetter("shape")

_Value = TypeVar("_Value")
_keys = itertools.count()
CACHES: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()


def _kept(table: dict[Any, Any], most: int, key: Hashable, make: Callable[[], _Value]) -> _Value:
    """A refusal is kept too, by its message, so that a cell is not traced in vain at every call."""
    if key not in table:
        try:
            table[key] = make()
        except UntraceableError as error:
            if not isinstance(error, CellError):
                table[key] = str(error)
            raise
        finally:
            if len(table) > most:
                del table[next(iter(table))]
    found: _Value = table[key]
    if isinstance(found, str):
        raise UntraceableError(found)
    return found


class Cache:
    """What one `Scan` remembers."""

    def __init__(self) -> None:
        self.reason: str | None = "it has not been called yet"
        self.warned: set[str] = set()
        self.key = next(_keys)  # a compiled graph holds only numbers, and finds the cache by this
        CACHES[self.key] = self
        self.cell: Any = None  # of the last call that was compiled
        self._cells: dict[Hashable, tuple[dict[Any, Any], dict[Any, Any]]] = {}  # steps and plans
        self._current: tuple[Snapshot, dict[Any, Any], dict[Any, Any]] | None = None
        self._misses = 0  # the calls in a row that have each found a cell that was new

    def _renew(self, cell: nn.Module) -> tuple[Snapshot, dict[Any, Any], dict[Any, Any]]:
        with lock:
            snapshot, old = Snapshot(cell), self._current
            self._misses = 0 if snapshot.key in self._cells else self._misses + 1
            tables: Any = _kept(self._cells, _MOST_CELLS, snapshot.key, lambda: ({}, {}))
            current = self._current = snapshot, tables[0], tables[1]
        if self._misses == _MOST_CELLS and old and self.reason is None:
            cause = ", ".join(old[0].changes()[:3]) or "the cell"
            warnings.warn(
                f"Scan traces {type(cell).__name__} again at every call, which is slow, because "
                f"{cause} keeps changing. Keep a number that changes in a buffer",
                stacklevel=7,
            )
        return current

    def prepare(
        self, cell: nn.Module, call: Call, x: list[Tensor], state: list[Tensor]
    ) -> tuple[Job, list[Tensor]]:
        """The job and its tensors. `UntraceableError` says why there is none."""
        current = self._current
        if current is None or current[0].cell is not cell or not current[0].is_current():
            current = self._renew(cell)
        else:
            self._misses = 0
        snapshot, steps, known = current
        if snapshot.hooked or any(_GLOBAL_HOOKS):
            raise UntraceableError(f"{snapshot.hooked or 'every module'} has a hook")
        if torch.is_autocast_enabled("cpu"):
            raise UntraceableError("autocast is on, and the engine computes in float32")

        tensors = x + state + snapshot.tensors
        key = (
            call[:4],
            call.live is None,
            call.clear is None,
            torch.is_grad_enabled(),
            targets.active(),
            *map(_kind, tensors),
            *[part.shape[2:] for part in x],
            *map(_shape, tensors[len(x) :]),
        )
        plans = known.get(key)
        if type(plans) is not Plans:
            with lock:
                make = lambda: _plans(snapshot, steps, call, x, state)  # noqa: E731
                plans = _kept(known, _MOST_PLANS, key, make)
        return Job(plans, snapshot, call), x + state + [
            snapshot.tensors[i] for i in plans.step.used
        ]


def _plans(
    snapshot: Snapshot, steps: dict[Any, Any], call: Call, x: list[Tensor], state: list[Tensor]
) -> Plans:
    for name, parts in ("x", x), ("the state", state):
        if found := next(filter(None, map(obstacle, parts)), None):
            raise UntraceableError(f"{name} is {found}")
    if isinstance(snapshot.cell, torch.jit.ScriptModule):
        raise UntraceableError("the cell is compiled to TorchScript; give the Python module")
    held, rows = snapshot.tensors, len(state[0])
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in x + state + held)
    place = (0, 0) if call.live is None else (call.first, call.longest)  # it is no padding
    frame = [part.detach()[place[::-1] if call.batch_first else place] for part in x]
    first = [part.detach()[place[1]] for part in state]
    example = Example(snapshot, call.x_form, frame, call.state_form, first, trains)
    key = (
        call[:2],
        trains,
        *[(part.dtype, part.shape) for part in frame + first],
        *[(_kind(tensor), tensor.shape) for tensor in held],
    )
    step: Step | None = _kept(steps, _MOST_STEPS, key, lambda: trace(example, None))
    if step is None or rows < step.fewest_rows:
        step = _kept(steps, _MOST_STEPS, (key, rows), lambda: trace(example, rows))
    assert step is not None
    tensors = [*x, *[None] * len(step.draws), *state, *[held[place] for place in step.used]]
    return Plans(step, rows, call, [trains and t is not None and t.requires_grad for t in tensors])
