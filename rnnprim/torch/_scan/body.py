"""One step with its masks, as variables over one step's tensors of a plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ... import _graph as graph
from ..._graph.sizes import same_shape
from . import variables as v
from .fed import FedNumbers
from .interpreter import Interpreter, Keeper
from .masks import has_rows
from .step import RecordedStep
from .variables import Variable

_Item = TypeVar("_Item")
OLD, NEW = -1, -2  # with its index, the name of a part of the state as it enters, and as it leaves


class Inputs(Generic[_Item]):
    """What a plan is given, by kind. The first three kinds have a row for each step."""

    def __init__(self, *groups: Sequence[_Item]) -> None:
        self.groups = [[*group] for group in groups]
        self.x, self.masks, self.noise, self.state, self.held, self.spares = self.groups

    def flat(self) -> list[_Item]:
        return [item for group in self.groups for item in group]

    def like(self, items: Sequence[Any]) -> Inputs[Any]:
        """The first of these items, grouped in the same way."""
        rest = iter(items)
        return Inputs(*[[next(rest) for _ in group] for group in self.groups])

    def sequences(self) -> list[_Item]:
        return self.x + self.masks + self.noise


class LoopOptions(NamedTuple):
    has_lengths: bool
    has_reset: bool
    axis: int  # of time, in x and y
    reverse: bool


def _where(rows: Variable | None, yes: Sequence[Variable], no: Any = None) -> list[Variable]:
    """As in masks.py."""
    found = [*yes]
    for place, part in enumerate(yes):
        if rows is not None and has_rows(part, rows.shape[0]):
            other = part.dtype.type(0) if no is None else no[place]
            found[place] = v.where(v.reshape(rows, [-1, *[1] * (part.ndim - 1)]), part, other)
    return found


class StepGraph:
    """`inputs` has one step's row of each sequence, and `wanted` tells which need a gradient."""

    def __init__(
        self,
        step: RecordedStep,
        options: LoopOptions,
        inputs: Inputs[Any],
        wanted: Inputs[bool],
        numbers: FedNumbers,
        keeper: Keeper | None = None,
    ) -> None:
        groups = zip(inputs.groups, wanted.groups, [True] * 4 + [False] * 2, strict=True)
        self.inputs = given = Inputs(
            *[
                [Variable(tensor, varies, wants) for tensor, wants in zip(*pairs, strict=True)]
                for *pairs, varies in groups
            ]
        )
        live = given.masks[0] if options.has_lengths else None
        keeps = v.apply(np.logical_not, [], given.masks[-1]) if options.has_reset else None
        for place, part in enumerate(given.state if keeper else []):
            keeper((OLD, place), part)  # type: ignore[misc]
        x = _where(live, given.x, given.spares)
        old = _where(live, _where(keeps, given.state), given.spares[len(x) :])

        interpreter = Interpreter(step.derivatives, numbers, keeper)
        slots = *step.x, *step.noise, *step.state, *step.held
        pairs = zip(slots, x + given.noise + old + given.held, strict=True)
        interpreter.values.update((slot, value) for slot, value in pairs if slot is not None)
        interpreter.run(step.operations)
        self.y = _where(live, [*map(interpreter.read, step.y)])
        self.new = _where(live, [*map(interpreter.read, step.new)], given.state)
        for place, part in enumerate(self.new if keeper else []):
            keeper((NEW, place), part)  # type: ignore[misc]

        interpreter.keeper = None
        interpreter.values.update(zip(step.ends, self.y + self.new, strict=False))
        interpreter.run(step.until)
        self.stop: Any = step.stop and np.all(interpreter.read(step.stop).value)
        self.checks = interpreter.checks

    def failures(self) -> list[Any]:
        """Terms whose sums are zero if every check holds."""
        by_shape: list[Any] = []
        for check in self.checks:
            same = next(
                (i for i, t in enumerate(by_shape) if same_shape(t.shape, check.shape)), None
            )
            if same is None:
                by_shape.append(check)
            else:
                by_shape[same] = by_shape[same] & check
        return [graph.constant(~each).astype(v.F32) for each in by_shape]
