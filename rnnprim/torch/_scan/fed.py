"""The Python numbers of a record, as values of a plan.

Each call feeds its own. A size that a step computed from a shape should be that very size in the
plan, so it is matched with the open axes. The match is a guess, but it becomes a condition of the
plan: a wrong one costs another plan, and never a wrong result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ... import _graph as graph
from ..._core.pytorch.recording import Slot
from ..._graph import Size, present
from .variables import Variable

_RESHAPES = "view", "_unsafe_view", "_reshape_alias"
_CUTS = "slice", "select", "split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"


class FedNumbers:
    """`axes` are the open sizes of the inputs. `varied` has the sizes that were seen to change."""

    def __init__(self, fed: dict[str, Any], axes: Sequence[Any], varied: set[int]) -> None:
        self.fed, self.varied = fed, varied
        self.axes = [*dict.fromkeys(size for size in axes if type(size) is Size)]
        self.sizes = graph.sizes_of(fed["size"]) if "size" in fed else []

    def scalar(self, slot: Slot) -> Variable:
        return Variable(self.fed[slot.kind][slot.index])

    def size(self, slot: Any, guesses: Sequence[Any] | None = None) -> Any:
        if type(slot) is not Slot:
            return slot
        fed = self.sizes[slot.index]
        for guess in self.axes if guesses is None else guesses:
            if present(guess) == present(fed) and guess == fed:
                return guess
        return fed if slot.index in self.varied else int(fed)

    def resolve(self, name: str, args: list[Any]) -> list[Any]:
        """Where the first argument's shape tells which sizes to expect, it puts them in."""
        if name in _RESHAPES and isinstance(args[1], tuple):
            return [args[0], self._shape(args[0].shape, args[1])]
        if name == "expand":
            own = [*[1] * (len(args[1]) - args[0].ndim), *args[0].shape]
            pairs = zip(args[1], own, strict=True)
            return [args[0], tuple([self.size(n, None if old == 1 else [old]) for n, old in pairs])]
        if name in _CUTS:
            place = 2 if "split" in name else 1
            length = args[0].shape[args[place] if len(args) > place else 0]
            guesses = [length, length - 1, *self.axes] if type(length) is Size else []
            return [self.nested(arg, guesses) for arg in args]
        return [self.nested(arg, None) for arg in args]

    def nested(self, value: Any, guesses: Sequence[Any] | None) -> Any:
        if type(value) is tuple:
            return tuple([self.nested(item, guesses) for item in value])
        return self.size(value, guesses)

    def _present(self, size: Any) -> int:
        return present(self.sizes[size.index]) if type(size) is Slot else size

    def _shape(self, old: Sequence[Any], new: Sequence[Any]) -> tuple[Any, ...]:
        """Axes at either end usually stay as they are, and the rest are split or merged."""
        old = [size for size in old if size != 1]
        left = [axis for axis, size in enumerate(new) if type(size) is Slot or size != 1]
        guesses: dict[int, list[Any]] = {}
        for end in 0, -1:
            while old and left and present(old[end]) == self._present(new[left[end]]):
                guesses[left.pop(end)] = [old.pop(end)]
        moving = [size for size in old if type(size) is Size]
        known = [*moving, math.prod(old), *self.axes] if moving else []
        guesses |= {axis: [*known] for axis in left}
        values = {axis: self._present(new[axis]) for axis in left}
        for size in moving if -1 not in values.values() else []:
            if not any(present(each) in values.values() for each in known):
                axis = next((a for a in left if values[a] % present(size) == 0), None)
                if axis is not None:
                    guesses[axis].append(size * (values[axis] // present(size)))
        return tuple([self.size(size, guesses.get(axis, [])) for axis, size in enumerate(new)])
