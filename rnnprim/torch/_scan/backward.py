"""The gradients of a scan, from a second native loop in the other direction."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ... import _graph as graph
from ..._graph import Function, Tensor
from . import variables as v
from .body import NEW, OLD, Inputs
from .errors import RefusalError
from .fed import FedNumbers
from .interpreter import Name
from .plans import Plans, Tensors, cut
from .storing import reached
from .variables import RowSlopes, Variable


class Backward:
    """The backward pass, given which parts of y and of the last state have a gradient.

    After the inputs of the forward pass, `function` takes what that gave beyond y and the state,
    and those gradients. It gives the gradients of the inputs at `places`.
    """

    def __init__(self, plans: Plans, present: tuple[bool, ...]) -> None:
        self.plans, self.present = plans, present
        self.places: list[int] = []
        self._function: Function | None = None
        self._saved = 0  # how many arrays come between the inputs and the gradients

    def __call__(self, arrays: list[Any]) -> list[Any]:
        plans = self.plans
        self._saved = len(arrays) - len(plans.types) - self.present.count(True)
        if self._function is None:
            types = {f"#{place}": array.dtype for place, array in enumerate(arrays)}
            self._function = Function(self._trace, types, plans.target, self._is_open)
        return self._function(arrays)

    def _is_open(self, index: int, axis: int) -> bool:
        if index < len(self.plans.types):
            return self.plans.is_open(index, axis)
        count = len(self.present)
        results = [
            *range(count, count + self._saved),
            *itertools.compress(range(count), self.present),
        ]
        return (results[index - len(self.plans.types)], axis) in self.plans.open_results

    def _stacks(self, inputs: Inputs[Any], stored: Tensors) -> dict[Name, Any]:
        storage = self.plans.storage
        assert storage is not None
        stacks: dict[Name, Any] = dict(zip(storage.stored, stored, strict=True))
        for place in storage.delayed:
            first, new = inputs.state[place][None], stacks[storage.aliases[NEW, place]]
            parts = [new[1:], first] if self.plans.options.reverse else [first, new[:-1]]
            stacks[OLD, place] = np.concatenate(parts)
        return stacks

    def _trace(self, *tensors: Tensor) -> Tensors:
        plans, storage = self.plans, self.plans.storage
        assert storage is not None
        inputs, numbers, steps = plans.read(tensors)
        flags, stored, given = cut(
            tensors[len(plans.types) :], plans.step.flag_count, len(storage.stored)
        )
        taken = flags[0].shape[0] if flags else steps
        places = [place for place, has in enumerate(self.present) if has]
        slopes, count = dict(zip(places, given, strict=True)), len(plans.step.y)
        dy = {place: plans.turned([g])[0] for place, g in slopes.items() if place < count}
        floats = [place for place, moves in enumerate(storage.moving) if moves]
        last = {p: slopes.get(count + p, graph.full(inputs.state[p].shape, 0)) for p in floats}
        stacks = self._stacks(inputs, stored)
        sequences = [each[:taken] if flags else each for each in inputs.sequences()]
        step = _BackwardStep(plans, inputs, numbers, [*stacks], [*dy], floats, self.present)
        first, outputs, totals = graph.loop(
            *(step, [*last.values()], [*sequences, *stacks.values(), *dy.values()], taken),
            reverse=not plans.options.reverse,
        )
        found = step.gradients(dict(zip(floats, first, strict=True)), outputs, totals)
        for place, gradient in enumerate(found.x):
            if gradient is not None:
                rest = graph.full((steps - taken, *gradient.shape[1:]), 0)
                (found.x[place],) = plans.turned([np.concatenate([gradient, rest])])
        wanted = Inputs(*plans.wanted.groups)
        if flags and inputs.noise:  # a later run starts from the state that this one leaves
            wanted.state[:] = storage.moving
        pairs = enumerate(zip(found.flat(), wanted.flat(), strict=True))
        gradients = {place: g for place, (g, wants) in pairs if wants and g is not None}
        self.places = [*gradients]
        return [*gradients.values()]


class _BackwardStep:
    """The body of the backward loop, and what follows it."""

    def __init__(
        self,
        plans: Plans,
        inputs: Inputs[Any],
        numbers: FedNumbers,
        names: list[Name],
        dy: list[int],
        floats: list[int],
        present: tuple[bool, ...],
    ) -> None:
        self.plans, self.inputs, self.numbers, self.present = plans, inputs, numbers, present
        self.names, self.dy, self.floats = names, dy, floats

    def __call__(self, states: Tensors, items: Tensors) -> Any:
        inputs, storage = self.inputs, self.plans.storage
        assert storage is not None
        rows, stored, dy = cut(items, len(inputs.sequences()), len(self.names))
        values = dict(zip(self.names, stored, strict=True))

        def keeper(name: Name, variable: Variable) -> None:
            found = values.get(storage.aliases.get(name, name))
            if found is not None and found.shape == variable.shape:
                variable.value = found.reshape(variable.shape)

        unknown = [graph.placeholder("", part.shape, part.dtype) for part in inputs.state]
        self.body = body = self.plans.body(inputs, rows + unknown, self.numbers, keeper)
        results = zip(body.y + body.new, self.present, strict=True)
        reach = reached([result for result, has in results if has], body)
        # Autograd skips what only absent gradients reach, where a zero might meet an infinity.
        seeds = [(body.y[place], slope) for place, slope in zip(self.dy, dy, strict=True)]
        for place, slope in zip(self.floats, states, strict=True):
            if self.present[len(body.y) + place] or body.inputs.state[place] in reach:
                seeds.append((body.new[place], slope))
        shares = v.backward(seeds, True)

        self.has_slope = {each for each in body.inputs.x + body.inputs.state if each in shares}
        olds = [body.inputs.state[place] for place in self.floats]
        new = [old.total(shares.pop(old, [])) for old in olds]
        outputs = [each.total(shares.pop(each)) for each in body.inputs.x if each in shares]
        # What is left belongs to what is the same at every step, and is summed over the steps.
        self.shares = [(each, share) for each, group in shares.items() for share in group]
        outputs += [t for _, share in self.shares if type(share) is RowSlopes for t in share]
        terms = [share for _, share in self.shares if type(share) is not RowSlopes]
        if not set(unknown).isdisjoint(graph.ancestors(new + outputs + terms)):
            raise RefusalError("the backward step needs a value that was not stored")
        return new, outputs, terms

    def gradients(self, first: dict[int, Any], outputs: Tensors, totals: Tensors) -> Inputs[Any]:
        """None for an input that has none."""
        given, stacks, sums = self.body.inputs, iter(outputs), iter(totals)
        found = {each: next(stacks) for each in given.x if each in self.has_slope}
        found |= {given.state[p]: g for p, g in first.items() if given.state[p] in self.has_slope}
        seeds = [
            (
                each,
                RowSlopes(next(stacks), next(stacks)) if type(share) is RowSlopes else next(sums),
            )
            for each, share in self.shares
        ]
        found |= {each: each.total(shares) for each, shares in v.backward(seeds, False).items()}
        return given.like([found.get(each) for each in given.flat()])
