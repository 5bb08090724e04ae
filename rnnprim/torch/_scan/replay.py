"""Runs a record again in PyTorch, for a backward pass that the engine cannot take.

The record is the step as it was at the call, so none of the user's Python runs again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.pytorch.recording import Slot, with_gradients
from .._autograd import gradients_in_torch
from .masks import masked_step
from .plans import Plans
from .step import FUNCTION, GIVEN, NOISE, Derivative, Numbers, Operation, RecordedStep


class _Replay:
    def __init__(self, step: RecordedStep, numbers: Numbers, values: dict[Slot, Any]) -> None:
        self.step, self.numbers, self.values = step, numbers, values

    def value(self, value: Any) -> Any:
        if type(value) is tuple:
            return [*map(self.value, value)]
        if type(value) is not Slot:
            return value
        return (
            self.values[value] if value.kind == "tensor" else self.numbers[value.kind][value.index]
        )

    def run(self, operations: Sequence[Operation], is_backward: bool = False) -> None:
        for op, args, keywords, results, _, tracks in operations:
            if op is GIVEN or op is NOISE:
                continue
            given, named = self.value(args), {name: self.value(each) for name, each in keywords}
            if op is FUNCTION:
                derivative = self.step.derivatives[args[2]]
                found = _RecordedFunction.apply(self, derivative, given[0], *given[1])  # type: ignore[no-untyped-call]
            else:
                call = op.overload or op.call
                is_on = torch.is_grad_enabled() and (tracks or is_backward or op.detaches)
                found = with_gradients(is_on, lambda: call(*given, **named))  # noqa: B023
            found = found if isinstance(found, list | tuple) else [found]
            self.values.update(zip(results, found, strict=False))


class _RecordedFunction(torch.autograd.Function):
    """Gives results that are already known the recorded backward method of a custom function."""

    @staticmethod
    def forward(ctx: Any, replay: _Replay, derivative: Derivative, results: Any, *_: Any) -> Any:
        ctx.replay, ctx.derivative = replay, derivative
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> Any:
        outer, derivative = ctx.replay, ctx.derivative
        own = dict(zip(derivative.slopes, map(Tensor.clone, slopes), strict=True))
        replay = _Replay(outer.step, outer.numbers, outer.values | own)
        replay.run(derivative.operations, is_backward=True)
        return None, None, None, *replay.value(derivative.gradients)


def _scan(plans: Plans, numbers: Numbers, steps: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    inputs, step, (has_lengths, has_reset, axis, reverse) = (
        plans.kinds.like(tensors),
        plans.step,
        plans.options,
    )
    frames = [part.unbind(axis) for part in inputs.x]
    spares, state, ys = (
        (inputs.spares[: len(frames)], inputs.spares[len(frames) :]),
        inputs.state,
        {},
    )
    for time in range(steps)[:: -1 if reverse else 1]:

        def advance(x: list[Tensor], old: list[Tensor], time: int = time) -> Any:
            slots = *step.x, *step.noise, *step.state, *step.held
            given = [*x, *[each[time] for each in inputs.noise], *old, *inputs.held]
            values = {
                slot: value.clone() if slot.index in step.changed else value
                for slot, value in zip(slots, given, strict=True)
                if slot is not None
            }
            (replay := _Replay(step, numbers, values)).run(step.operations)
            return replay.value(step.y), replay.value(step.new)

        live = inputs.masks[0][time] if has_lengths else None
        clear = inputs.masks[-1][time] if has_reset else None
        frame = [each[time] for each in frames]
        ys[time], state = masked_step(advance, (live, clear), spares, frame, state)
    stacks = zip(*[ys[time] for time in sorted(ys)], strict=True)
    return [*[torch.stack(each, min(axis, each[0].ndim)) for each in stacks], *state]


def gradients_by_replay(
    plans: Plans, numbers: Numbers, steps: int, tensors: Sequence[Tensor], slopes: Sequence[Any]
) -> list[Any]:
    def run(*floats: Tensor) -> list[Tensor]:
        pairs = zip(floats, tensors, strict=True)
        return _scan(plans, numbers, steps, [a if b.is_floating_point() else b for a, b in pairs])

    return gradients_in_torch(run, tensors, slopes, [each.requires_grad for each in tensors])
