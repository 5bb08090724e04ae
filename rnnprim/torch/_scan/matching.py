"""Shows that an earlier step is the steady one, applied to some state.

A first step often differs only in that it makes its own state, such as zeros. It can then run in
the native loop too, from that state, so that its values do not depend on where a call begins.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.pytorch.recording import Slot
from .probe import Probe, shape_and_type
from .step import FUNCTION, GIVEN, NOISE, Operation


class Match:
    """`slots` has, for those of the steady step, the earlier step's."""

    def __init__(self, earlier: Probe, steady: Probe) -> None:
        self.earlier, self.steady = earlier, steady
        self.slots: dict[Slot, Slot] = dict(zip(steady.x, earlier.x, strict=True))
        self.state = steady.state_slots()
        self._free = set(self.state)
        is_whole = not earlier.recorder.bypasses_operators
        self.holds = is_whole and (self._is_identical() or self._aligns()) and self._ends_alike()

    def entry(self) -> list[Tensor | None]:
        """The state that the earlier step started from. None where it is not read."""
        found = [None if slot is None else self.slots.get(slot) for slot in self.state]
        return [
            None if slot is None else self.earlier.recorder.tensors[slot.index] for slot in found
        ]

    def noise(self) -> list[Tensor]:
        return [
            self.earlier.recorder.input(self.slots[slot]) for slot in self.steady.recorder.draws
        ]

    def _is_identical(self) -> bool:
        ours, theirs = self.steady.recorder, self.earlier.recorder
        if ours.given or ours.draws or ours.nodes or ours.numbers != theirs.numbers:
            return False
        if self.steady.operations != self.earlier.operations:
            return False
        for key, slot in ours.outside.items():
            if (
                slot not in self._free
                and slot not in self.slots
                and theirs.outside.get(key) is not slot
            ):
                return False
        self.slots = {
            slot: slot for slot in (*ours.outside.values(), *self.steady.y, *self.steady.new)
        }
        return True

    def _aligns(self) -> bool:
        """The earlier step may have further operations, if they only make new tensors."""
        read, theirs, position = self.steady.slots_read(), self.earlier.operations, 0
        for operation in self.steady.operations:
            if operation[0].detaches and read.isdisjoint(operation[3]):
                continue  # autograd has saved a tensor
            if operation[0] is FUNCTION and self._needs_no_gradient(operation):
                continue
            while position < len(theirs) and not self._take(operation, theirs[position]):
                if _has_effect(theirs[position]):
                    return False
                position += 1
            if (position := position + 1) > len(theirs):
                return False
        return not any(map(_has_effect, theirs[position:]))

    def _needs_no_gradient(self, function: Operation) -> bool:
        """Then the earlier step has no node for it."""
        outputs = [self.slots.get(slot) for slot in function[1][0]]
        tensors = self.earlier.recorder.tensors
        if any(slot is None or tensors[slot.index].requires_grad for slot in outputs):
            return False
        self.slots.update(zip(function[3], outputs, strict=True))  # type: ignore[arg-type]
        return True

    def _take(self, ours: Operation, theirs: Operation) -> bool:
        if ours[0] is not theirs[0] or ours[4:] != theirs[4:]:
            return False
        mine, other, bound = self.steady.recorder, self.earlier.recorder, dict[Slot, Slot]()
        results = [*zip(ours[3], theirs[3], strict=True)]
        if ours[0] is FUNCTION:
            is_same = mine.nodes[ours[1][2]].is_like(other.nodes[theirs[1][2]])
            is_same = is_same and self._same(ours[1][0], theirs[1][0], bound)
        elif ours[0] is NOISE:
            is_same = mine.draws[ours[3][0]].is_like(other.draws[theirs[3][0]])
        elif ours[0] is GIVEN:
            is_same = all(_are_equal(mine.input(a), other.input(b)) for a, b in results)
        else:
            is_same = self._same(ours[1:3], theirs[1:3], bound)
        if is_same:
            self.slots.update(bound)
            self.slots.update(results)
        return is_same

    def _same(self, ours: Any, theirs: Any, bound: dict[Slot, Slot]) -> bool:
        if type(ours) is not type(theirs):
            return False
        if type(ours) is tuple:
            return len(ours) == len(theirs) and all(
                self._same(a, b, bound) for a, b in zip(ours, theirs, strict=True)
            )
        if type(ours) is not Slot or ours.kind != theirs.kind:
            return bool(ours == theirs)
        mine, other = self.steady.recorder, self.earlier.recorder
        if ours.kind != "tensor":
            return bool(
                mine.numbers[ours.kind][ours.index] == other.numbers[ours.kind][theirs.index]
            )
        if (known := self.slots.get(ours) or bound.get(ours)) is not None:
            return known is theirs
        a, b = mine.tensors[ours.index], other.tensors[theirs.index]
        if ours not in self._free:
            return a is b
        bound[ours] = theirs
        is_intact = other.roots[theirs.index] not in other.originals
        return is_intact and bool(shape_and_type(a) == shape_and_type(b))

    def _ends_alike(self) -> bool:
        ours, theirs, bound = self.steady, self.earlier, dict[Slot, Slot]()
        if (ours.y_form, ours.exit_form) != (theirs.y_form, theirs.exit_form):
            return False
        if [each.identity for each in ours.locations] != [
            each.identity for each in theirs.locations
        ]:
            return False
        is_same = self._same((ours.y, ours.new), (theirs.y, theirs.new), bound)
        self.slots.update(bound)
        entry = [slot and self.slots.get(slot) for slot in self.state]
        tensors = theirs.recorder.tensors
        return is_same and all(
            slot is None or shape_and_type(tensors[slot.index]) == shape_and_type(part)
            for slot, part in zip(entry, ours.entry, strict=True)
        )


def _has_effect(operation: Operation) -> bool:
    return operation[0].mutates or operation[0] is NOISE


def _are_equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and not a.is_meta and torch.equal(a, b))
