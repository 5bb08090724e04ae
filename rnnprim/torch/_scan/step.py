"""A step as the plans know it: operations on slots, with no tensor, size or scalar of any call."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._core.pytorch.recording import Slot, TorchOperator
from .catalog import invented
from .noise import race

Slots = tuple[Slot, ...]
# The operator, its arguments, its keywords, its results, their types, and whether gradients are on.
Operation = tuple[TorchOperator, tuple[Any, ...], tuple[tuple[str, Any], ...], Slots, Any, bool]
Numbers = dict[str, list[Any]]  # the values of a call's sizes, floats and ints

# These two only mark where an input came in.
GIVEN, NOISE = invented("given"), invented("noise")
# Its results are its first arguments, as functions of the second, with the backward in the third.
FUNCTION = invented("function")
CHECK = invented("check", lambda _: [])
PICK = invented("pick", lambda x, dim, index: x.select(dim, int(index)), is_view=True)
RACE = invented("race", race)
FLAT = invented("flat", lambda x: x.detach() + 0 * x.sign())  # its slope is zero


class Derivative(NamedTuple):
    """The backward method of a custom function."""

    slopes: Slots  # of its results
    operations: tuple[Operation, ...]
    gradients: tuple[Slot | None, ...]  # of its arguments


class RecordedStep(NamedTuple):
    """Its state is the call's and then that in locations. A part that it ignores has no slot."""

    operations: tuple[Operation, ...]
    derivatives: tuple[Derivative, ...]
    x: Slots
    noise: Slots
    state: tuple[Slot | None, ...]
    held: Slots  # what is the same at every step
    y: Slots
    new: Slots
    until: tuple[Operation, ...]
    ends: Slots  # y and the new state as `until` sees them, if masks have changed them
    stop: Slot | None
    changed: frozenset[int]  # the roots that are changed in place

    @property
    def flag_count(self) -> int:
        """With `until`, a plan also gives one array of whether each step goes on."""
        return 0 if self.stop is None else 1
