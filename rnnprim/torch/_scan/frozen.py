"""Inference with a cell that will not change: its weights are packed once, and it is not run."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.pytorch import private
from .._optimizers import watch_fused_optimizers
from .known import KnownLaunch, known_of
from .launch import Launch, Table, plans_for
from .learning import Lesson
from .loop import ScanCall
from .plans import Plans

_MOST_LAUNCHES = 256  # one for each batch size


def _stamps(tensors: list[Tensor]) -> list[tuple[int, int, torch.Size]]:
    return [
        (t.data_ptr(), 0 if t.is_inference() else private.count_of_writes(t), t.shape)
        for t in tensors
    ]


class Frozen:
    """It learns the step again when a tensor that it reads changes, or an attribute of a module."""

    def __init__(self, cell: nn.Module) -> None:
        self.cell = cell
        self.forget()
        watch_fused_optimizers(self)

    def forget(self) -> None:
        self._table: Table = {}
        self._known: dict[Hashable, tuple[KnownLaunch, list[int], list[Tensor]]] = {}
        self._weights: list[Tensor] = []  # the constants of those plans
        self._read: list[Tensor] = []  # by the steps that are known
        self._packed = self._seen = _stamps([])
        self._dicts: list[dict[str, Any]] = []
        self._values: list[Any] = []
        self.trusted: set[int] = set()

    def _is_current(self) -> bool:
        values = [*itertools.chain.from_iterable(map(dict.values, self._dicts))]
        is_same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return is_same and _stamps(self._read) == self._seen

    def admits(self, call: ScanCall, launch: Launch) -> bool:
        """Not if anything needs a gradient."""
        tensors = [*call.x, *launch.state, *launch.held]
        return not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))

    def plans_for(
        self, call: ScanCall, launch: Launch, lesson: Lesson, key: Hashable
    ) -> tuple[Plans, bool]:
        steady, first = lesson.steady, lesson.probes[0]
        assert steady is not None
        own = {*map(id, self.cell.parameters()), *map(id, self.cell.buffers())}
        fixed = [id(each) in own for each in launch.held]
        recorder = steady.recorder
        read = [recorder.tensors[slot.index] for slot in recorder.outside.values()]
        read = [each for each in read if not recorder.varies([each])]
        weights = [*itertools.compress(launch.held, fixed)]
        if [*map(id, weights)] != [*map(id, self._weights)] or _stamps(weights) != self._packed:
            self.forget()
            self._weights, self._packed, self.trusted = (
                weights,
                _stamps(weights),
                {*map(id, weights)},
            )
        if not self._is_current() or [*map(id, read)] != [*map(id, self._read)]:
            modules = [vars(module) for module in self.cell.modules()]
            self._dicts = modules + [
                each[name] for each in modules for name in private.MODULE_PARTS
            ]
            self._values = [value for each in self._dicts for value in each.values()]
            self._read, self._seen, self._known = read, _stamps(read), {}
        plans, are_new = plans_for(call, launch, self._table, fixed)
        places = {id(part): place for place, part in enumerate(first.unmasked)}
        is_plain = not (launch.start or steady.locations) and len(places) == len(first.unmasked)
        if is_plain and all(id(part) in places for part in launch.state):
            if len(self._known) == _MOST_LAUNCHES:
                self._known.clear()
            order = [places[id(part)] for part in launch.state]
            self._known[key] = known_of(launch, plans, steady), order, launch.held
        return plans, are_new

    def run(self, call: ScanCall, key: Hashable, state: list[Tensor]) -> tuple[Any, Any] | None:
        """None unless a call of these shapes has been learnt."""
        if key not in self._known or not self._is_current():
            return None
        known, order, held = self._known[key]
        if torch.is_grad_enabled() and any(each.requires_grad for each in held):
            return None
        return known.run(call, [state[place] for place in order], held)
