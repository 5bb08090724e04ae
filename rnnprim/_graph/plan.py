"""A finished plan: its steps with their table of numbers, and the tape that fills that table in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.base.targets import Target
from .._core.graph.program import Program
from .._core.graph.stage import Stage
from .._core.graph.steps import NativeStep, StepList
from .layout import Place
from .sizes import Integer, Size, Sizes
from .tape import SizeTape
from .tensor import INT64, Tensor


class Draft(NamedTuple):
    """A step whose buffers have no bases yet."""

    step: Any
    shape: Sequence[Integer]
    places: Sequence[Place]
    strides: Sequence[Sequence[Integer]]
    numbers: Sequence[Integer]  # its other settings that may be sizes
    settings: Sequence[Any]
    mode: int  # of floating point
    name: str
    origins: tuple[str, ...]
    bodies: Sequence[list[Draft]]


class StageDraft(NamedTuple):
    steps: list[Draft]
    first_slot: int  # as a base
    slots: list[Integer]  # the bytes of each
    expected: bytes | None  # the one report that it takes, if it reads no sizes from it


class _StepRecipe(NamedTuple):
    step: Any
    form: tuple[int, int, int, bool, int]  # as `NativeStep` takes it
    start: int  # in the table
    settings: Sequence[Any]
    bodies: list[list[_StepRecipe]]


class Plan:
    """It never changes. A thread runs it as a `Program`, which holds the sizes of its last call.

    Without `results` it stops at the report of its last stage.
    """

    def __init__(
        self,
        target: Target,
        sizes: Sizes,
        stages: Sequence[StageDraft],
        bases: int,
        results: Sequence[Tensor] | None,
        constants: list[Tensor],
    ) -> None:
        self.target, self.bases, self.constants = target, bases, constants  # steps point into them
        self.names: list[tuple[str, tuple[str, ...]]] = []  # each step's, with its origins
        self.expected_bytes = sum(len(stage.expected or b"") for stage in stages)
        tape, table = SizeTape(sizes), list[Any]()
        self._stages: list[tuple[list[_StepRecipe], tuple[Any, ...]]] = []
        parts = []
        for stage in stages:
            first = len(table)
            recipes = [self._recipe(draft, table) for draft in stage.steps]
            patches: list[int] = []
            for index in range(first, len(table)):
                if type(table[index]) is Size:
                    patches += index, tape.register(table[index])
                    table[index] = 0
            parts.append((recipes, patches, [*map(tape.register, stage.slots)]))
        self._outputs = None
        if results is not None:
            self._outputs = [(y.dtype, _array([*map(tape.register, y.shape)])) for y in results]
        for number, (stage, (recipes, patches, slots)) in enumerate(
            zip(stages, parts, strict=True)
        ):
            reads = tape.first_reads[number], len(sizes.reads[number]), stage.expected
            lists = tape.code[number], tape.conditions[number], patches, slots
            self._stages.append((recipes, (*reads, stage.first_slot, *map(_array, lists))))
        self._table, self._registers = _array(table), _array(tape.registers)

    def _recipe(self, draft: Draft, table: list[Any]) -> _StepRecipe:
        """Adds the step's walk to the table, in bytes, as graph/steps.h lays it out."""
        start = len(table)
        table += draft.shape
        for place, strides in zip(draft.places, draft.strides, strict=True):
            buffer = place.buffer
            table += buffer.base, buffer.start + place.offset * buffer.itemsize, buffer.padded
            table += [stride * buffer.itemsize for stride in strides]
        table += draft.numbers
        bodies = [[self._recipe(each, table) for each in body] for body in draft.bodies]
        self.names.append((draft.name, draft.origins))
        varies = Size in map(type, table[start:])
        form = len(self.names) - 1, len(draft.shape), len(draft.places), varies, draft.mode
        return _StepRecipe(draft.step, form, start, draft.settings, bodies)

    def program(self) -> Program:
        table, made = self._table.copy(), list[NativeStep]()

        def built(recipes: list[_StepRecipe]) -> StepList:
            steps = [
                each.step(
                    self.target,
                    each.form,
                    table[each.start :],
                    *map(built, each.bodies),
                    *each.settings,
                )
                for each in recipes
            ]
            made.extend(steps)
            return StepList(steps)

        stages = [Stage(built(recipes), *settings) for recipes, settings in self._stages]
        return Program(self, stages, made, table, self._registers.copy(), self._outputs)


def _array(values: Sequence[int]) -> Any:
    try:
        return np.array(values, INT64)
    except OverflowError:
        raise ValueError("the size of an array is past the limit of 64 bits") from None
