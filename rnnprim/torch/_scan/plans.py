"""A step over time: one native loop forward, and one in the other direction for the gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.base import targets
from ..._graph import Function, Tensor, constant, full, loop, substitute
from ..._graph.folding import is_zero
from .body import Body, cleared, without
from .loop import Call
from .trace import Step

Tensors = list[Tensor]


def _cut(tensors: Sequence[Tensor], *groups: Sequence[Any]) -> list[Tensors]:
    """Lists as long as the groups, and the rest."""
    rest = iter(tensors)
    return [*([next(rest) for _ in group] for group in groups), list(rest)]


class Plans:
    """The programs of one step at one batch size, for any number of steps.

    Both passes take x, the state, the cell's tensors, the masks and, with lengths, the spare step's
    place. `forward` gives y, the last state, and what is `stored` for the backward pass.
    """

    def __init__(self, step: Step, rows: int, call: Call, wanted: Sequence[bool]) -> None:
        self.step, self.wanted, self.target = step, wanted, targets.active()
        self.batch_first, self.reverse = call.batch_first, call.reverse
        self.resets, ragged = call.clear is not None, call.live is not None
        self.body = body = Body(step, rows, ragged, self.resets, wanted)

        # A state that is also in y is stored once, there.
        places = {tensor: place for place, tensor in enumerate(body.y)}
        pairs = zip(body.state, body.new, strict=True)
        self.delayed = {old: places[new] for old, new in pairs if new in places}
        given = {*body.x, *places, *self.delayed}
        self.stored = [tensor for tensor in body.saved if tensor not in given]
        places |= self.delayed
        self.kept_y = sorted({places[tensor] for tensor in body.saved if tensor in places})

        groups = {"x": body.x, "state": body.state, "cell": body.held, "masks": body.masks}
        self.inputs = {f"{k}[{i}]": t.dtype for k, ts in groups.items() for i, t in enumerate(ts)}
        self.inputs |= {"longest": np.dtype(int), "first": np.dtype(int)} if ragged else {}
        self.forward = Function(self._forward, self.inputs, self.target, self.is_open)
        self._backwards: dict[tuple[bool, ...], Backward] = {}

    def is_open(self, index: int, axis: int) -> bool:
        """Time alone: that of x and of the masks."""
        name = list(self.inputs)[index]
        return (name[0], axis) in (("x", int(self.batch_first)), ("m", 0))

    def turned(self, sequences: Sequence[Tensor]) -> Tensors:
        return [each.swapaxes(0, 1) if self.batch_first else each for each in sequences]

    def read(self, inputs: Sequence[Tensor]) -> tuple[dict[Tensor, Tensor], ...]:
        """By the body's placeholders: the sequences, the first state, and what never changes."""
        body = self.body
        x, state, held, masks, spare = _cut(inputs, body.x, body.state, body.held, body.masks)
        x = self.turned(x)
        spares: list[Any] = []
        if spare:
            row, first = spare
            clear: Any = np.take(masks[-1], first, 0) if self.resets else None
            start = [np.take(t, first, 0) for t in x] + [cleared(clear, t) for t in state]
            spares = [np.take(each, row, 0) for each in start]
        return (
            dict(zip(body.x + body.masks, x + masks, strict=True)),
            dict(zip(body.state, state, strict=True)),
            dict(zip(body.held + body.spares, held + spares, strict=True)),
        )

    def run(
        self, tables: Sequence[dict[Tensor, Tensor]], results: Sequence[Tensors], reverse: bool
    ) -> tuple[Tensors, Tensors, Tensors]:
        """A loop over tables like those of `read`, with these new states, outputs and terms."""
        sequences, states, fixed = tables

        def step(old: Tensors, items: Tensors) -> Any:
            given = fixed | dict(zip([*states, *sequences], old + items, strict=True))
            return _cut(substitute([t for group in results for t in group], given), *results[:2])

        steps = next(iter(sequences.values())).shape[0]
        return loop(step, [*states.values()], [*sequences.values()], steps, reverse=reverse)

    def _forward(self, *inputs: Tensor) -> Tensors:
        results = [self.body.new, self.body.y + self.stored, []]
        last, stacked, _ = self.run(self.read(inputs), results, self.reverse)
        y, stored = _cut(stacked, self.body.y)
        return self.turned(y) + last + stored

    def backward(self, present: tuple[bool, ...]) -> Backward:
        if present not in self._backwards:
            self._backwards[present] = Backward(self, present)
        return self._backwards[present]


class Backward:
    """The backward pass, given which parts of y and of the last state have a gradient.

    After the inputs of the forward pass, `function` takes what was stored, the parts of y that were
    kept, and those gradients. It gives the gradients of the inputs at `places`.
    """

    def __init__(self, plans: Plans, present: tuple[bool, ...]) -> None:
        self.plans, body = plans, plans.body
        self.present = [slope for slope, has in zip(body.slopes, present, strict=True) if has]
        slopes, reached = body.slopes[len(body.y) :], set(self.present)
        while True:  # a state has a gradient at some step only if a present one can reach it
            absent = [slope for slope in body.slopes if slope not in reached]
            gradients = without(body.dx + body.dstate + body.dheld, absent)
            dstate = dict(zip(slopes, gradients[len(body.x) :], strict=False))
            if not (more := {s for s, g in dstate.items() if not is_zero(g)} - reached):
                break
            reached |= more
        self.carried = {slope: g for slope, g in dstate.items() if slope in reached}
        found = {i: g for i, g in enumerate(gradients) if plans.wanted[i] and not is_zero(g)}
        self.places, count = list(found), len(body.x + body.state)
        self.dx = [g for place, g in found.items() if place < len(body.x)]
        self.dheld = [g for place, g in found.items() if place >= count]
        self.dstate = [s for place, s in enumerate(slopes, len(body.x)) if place in found]

        more_inputs = [*plans.stored, *(body.y[place] for place in plans.kept_y), *self.present]
        types = {f"saved[{index}]": tensor.dtype for index, tensor in enumerate(more_inputs)}
        self.function = Function(self._trace, plans.inputs | types, plans.target, self.is_open)

    def is_open(self, index: int, axis: int) -> bool:
        plans = self.plans
        if (index := index - len(plans.inputs)) < 0:
            return plans.is_open(index, axis)
        if index < len(plans.stored):
            return axis == 0
        count = len(plans.stored) + len(plans.kept_y) + len(set(self.present) - set(self.carried))
        return index < count and axis == plans.batch_first

    def _trace(self, *inputs: Tensor) -> Tensors:
        plans, body = self.plans, self.plans.body
        given, stored, kept, slopes = _cut(inputs, [*plans.inputs], plans.stored, plans.kept_y)
        sequences, first, fixed = plans.read(given)
        y = dict(zip(plans.kept_y, plans.turned(kept), strict=True))
        sequences = {body.y[place]: each for place, each in y.items()} | sequences
        sequences |= zip(plans.stored, stored, strict=True)
        for old, place in plans.delayed.items():
            if place in y:
                parts: Any = [y[place][1:], first[old][None]]
                parts = parts if plans.reverse else [first[old][None], y[place][:-1]]
                sequences[old] = constant(np.concatenate(parts))
        states = {slope: full(slope.shape, 0) for slope in self.carried}
        for slope, gradient in zip(self.present, slopes, strict=True):
            if slope in states:
                states[slope] = gradient
            else:
                (sequences[slope],) = plans.turned([gradient])
        results = [*self.carried.values()], self.dx, self.dheld
        last, dx, dheld = plans.run((sequences, states, fixed), results, not plans.reverse)
        dstate = dict(zip(states, last, strict=True))
        return [*plans.turned(dx), *(dstate[slope] for slope in self.dstate), *dheld]
