"""Hands a call's steps to the engine: it finds the plans, draws the noise, and runs them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.base import targets
from . import native
from .body import Inputs, LoopOptions
from .catalog import TYPES
from .errors import FailedCheckError, RefusalError
from .loop import ScanCall
from .native import NativeJob
from .noise import Draw, copies_of, draw_steps
from .plans import InputKind, Plans
from .step import Numbers, RecordedStep

_MOST_STEPS = 64  # whose plans are kept; the one that was used longest ago goes first
# With `until`, noise is drawn for a run of steps at a time. A run repays its packing, and what is
# drawn past the stop stays a small part of all.
_FIRST_RUN, _LONGEST_RUN = 32, 1024

Table = dict[Hashable, Plans]
SHARED: Table = {}


class Launch(NamedTuple):
    """What the engine needs to take every step from `start` on."""

    step: RecordedStep
    numbers: Numbers
    start: int
    state: list[Tensor]
    held: list[Tensor]
    spares: list[Tensor]
    draws: list[Draw]
    drawn: list[list[Tensor]]  # the noise of each step that has been taken for real


def inputs_of(call: ScanCall, launch: Launch, noise: list[Tensor], span: slice) -> Inputs[Tensor]:
    x, masks = call.x, call.masks.sequences() if call.masks else []
    if (count := span.stop - span.start) != call.steps:
        x = [part.narrow(call.axis, span.start, count) for part in x]
        masks = [mask[span] for mask in masks]
    return Inputs(x, masks, noise, launch.state, launch.held, launch.spares)


def plans_for(
    call: ScanCall, launch: Launch, table: Table, fixed: Sequence[bool] = ()
) -> tuple[Plans, bool]:
    """Also tells whether they are new. The held tensors that are `fixed` become constants."""
    trains, has_masks = torch.is_grad_enabled(), call.mask_kinds()
    inputs = inputs_of(call, launch, [], slice(0, call.steps))
    groups = [
        tuple(
            [(t.dtype, t.ndim, type(t) is nn.Parameter, trains and t.requires_grad) for t in group]
        )
        for group in inputs.groups
    ]
    groups[2] = tuple([(each.dtype, len(each.shape) + 1, False, False) for each in launch.draws])
    key = launch.step, has_masks, call.axis, call.reverse, targets.active(), *groups, *fixed
    plans = table.pop(key, None)
    if is_new := plans is None:
        kinds = Inputs(
            *[[InputKind(TYPES[kind[0]], *kind[1:]) for kind in group] for group in groups]
        )
        numbers = [kind for kind, values in launch.numbers.items() if values]
        numbers += [] if kinds.sequences() or "size" in numbers else ["size"]
        first = len(kinds.sequences() + kinds.state)
        held = itertools.compress(enumerate(launch.held, first), fixed)
        constants = {place: native.array(tensor).copy() for place, tensor in held}
        options = LoopOptions(*has_masks, call.axis, call.reverse)
        plans = Plans(launch.step, options, kinds, numbers, constants)
        for old in [*table][: max(len(table) + 1 - _MOST_STEPS, 0)]:
            table.pop(old, None)
    assert plans is not None
    table[key] = plans
    if plans.refusal:
        raise RefusalError(plans.refusal)
    return plans, is_new


class NativeRun:
    """The results so far: `ys` has y for each run of steps."""

    def __init__(self, call: ScanCall, launch: Launch, plans: Plans, stop: int) -> None:
        self.call, self.launch, self.plans, self.stop = call, launch, plans, stop
        self.ys: list[Sequence[Tensor]] = []
        self.done, self.has_stopped, self.has_drawn = launch.start, False, False

    def _try(self, noise: list[Tensor], count: int) -> tuple[Sequence[Tensor], int]:
        """The results of so many more steps, and how many of them were taken."""
        call = self.call
        noise = [each.flip(0) for each in noise] if call.reverse else noise
        inputs = inputs_of(call, self.launch, noise, call.span(self.done, self.done + count))
        job = NativeJob(self.plans, self.launch.numbers, count)
        try:
            found = native.run(job, inputs.flat())
        except RefusalError:
            raise
        except ValueError as error:
            raise FailedCheckError(str(error), self.has_drawn) from error
        return found, count if self.plans.step.stop is None else len(found[-1])

    def _accept(self, found: Sequence[Tensor], taken: int) -> None:
        step = self.plans.step
        self.ys.append(found[: len(step.y)])
        self.launch = self.launch._replace(state=[*found[len(step.y) :][: len(step.new)]], drawn=[])
        self.done += taken
        self.has_stopped = step.stop is not None and not found[-1][-1]

    def _draw(self, count: int) -> list[Tensor]:
        self.has_drawn = True
        return draw_steps(self.launch.draws, count)

    def _noise(self, later: list[Tensor]) -> list[Tensor]:
        if not (drawn := self.launch.drawn):
            return later
        return [torch.cat([torch.stack(a), b]) for *a, b in zip(*drawn, later, strict=True)]

    def _ahead(self, count: int) -> None:
        """Runs on the noise of private generators, and then draws just what those steps used."""
        draws, known = self.launch.draws, len(self.launch.drawn)
        guess = draw_steps(draws, count - known, copies_of(draws))
        found, taken = self._try(self._noise(guess), count)
        real = self._draw(used := max(taken - known, 0))
        if not all(torch.equal(a[:used], b) for a, b in zip(guess, real, strict=True)):
            found, taken = self._try(self._noise(real), known + used)  # another thread has drawn
        self._accept(found, taken)

    def finish(self) -> Any:
        draws, length = self.launch.draws, _FIRST_RUN
        while not self.has_stopped and (left := self.stop - self.done):
            if not draws:
                self._accept(*self._try([], left))
            elif self.plans.step.stop is not None:
                self._ahead(min(length, left))
                length = min(2 * length, _LONGEST_RUN)
            elif not self.plans.forward.plans_made:  # planning may yet fail
                self._ahead(left)
            else:
                noise = self._draw(left - len(self.launch.drawn))
                self._accept(*self._try(self._noise(noise), left))
        return self.launch.state
