"""The Python loop. It says what a scan gives, and runs whatever the engine cannot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._arguments import check_lengths
from .nests import Form, Results, build, split


class Call(NamedTuple):
    """Everything about a call but x and the state.

    A row past its length repeats the first step of the longest row, and drops the result. Its own
    padding might give a NaN, which even a zero gradient would carry into the parameters' gradients.
    """

    x_form: Form
    state_form: Form
    batch_first: bool
    reverse: bool
    live: Tensor | None  # (T, N): the step lies within the row's length
    clear: Tensor | None  # (T, N): the step starts from a zero state
    longest: Tensor | None  # the longest row
    first: Tensor | None  # and its first step


class Arguments(NamedTuple):
    """The same, with `lengths` and `reset` as the caller means them. `reset` is time first."""

    x_form: Form
    state_form: Form
    batch_first: bool
    reverse: bool
    lengths: Tensor | None
    reset: Tensor | None

    def has_a_step(self, steps: int, rows: int) -> bool:
        """It also checks the values of `lengths`, which a tracer cannot read."""
        lengths = check_lengths(self.lengths, steps)
        return steps > 0 and rows > 0 if lengths is None else any(lengths)

    def call(self, steps: int) -> Call:
        x_form, state_form, batch_first, reverse, lengths, reset = self
        live = longest = first = None
        if lengths is not None:
            live = torch.arange(steps, device=lengths.device)[:, None] < lengths
            longest = lengths.argmax()
            first = (lengths.max() - 1).clamp(min=0) if reverse else torch.zeros_like(longest)
            reset = None if reset is None else reset & live.to(reset.device)
        if reset is not None and reverse:  # a piece is entered just before the next one's start
            reset = torch.cat([reset[1:], torch.zeros_like(reset[:1])])
        return Call(x_form, state_form, batch_first, reverse, live, reset, longest, first)


def _where(rows: Tensor, yes: Sequence[Tensor], no: Sequence[Tensor] | None = None) -> list[Tensor]:
    others = [part.new_zeros(()) for part in yes] if no is None else no
    return [
        torch.where(rows.to(a.device).reshape(-1, *[1] * (a.ndim - 1)), a, b)
        for a, b in zip(yes, others, strict=True)
    ]


def _pick(parts: Sequence[Tensor], index: Any) -> list[Tensor]:
    return [part.detach().index_select(0, index.to(part.device)[None])[0] for part in parts]


class Stepper:
    """One step with its masks. `sequences` are x and the masks, time first."""

    def __init__(
        self, cell: nn.Module, call: Call, x: Sequence[Tensor], state: list[Tensor]
    ) -> None:
        self.cell, self.call, self.count = cell, call, len(x)
        x = [part.transpose(0, 1) if call.batch_first else part for part in x]
        self.sequences = x + [mask for mask in (call.live, call.clear) if mask is not None]
        if call.live is not None:
            first = _pick(self.sequences, call.first)
            start = state if call.clear is None else _where(~first[-1], state)
            self.spares = _pick(first[: len(x)], call.longest), _pick(start, call.longest)

    def __call__(self, items: Sequence[Tensor], state: list[Tensor], form: Form) -> Results:
        call, frame = self.call, items[: self.count]
        old = state if call.clear is None else _where(~items[-1], state)
        if call.live is not None:
            live = items[self.count]
            frame, old = _where(live, frame, self.spares[0]), _where(live, old, self.spares[1])
        y_form, y, form, new = split(self.cell(build(call.x_form, frame), build(form, old)), form)
        if call.live is not None:
            y, new = _where(live, y), _where(live, new, state)
        return y_form, y, form, new


def run_loop(cell: nn.Module, call: Call, x: Sequence[Tensor], state: list[Tensor]) -> Results:
    step, form = Stepper(cell, call, x, state), call.state_form
    items = list(zip(*(each.unbind() for each in step.sequences), strict=True))
    ys = []
    for item in reversed(items) if call.reverse else items:
        y_form, y, form, state = step(item, state, form)
        ys.append(y)
    steps = zip(*(reversed(ys) if call.reverse else ys), strict=True)
    return y_form, [torch.stack(parts, int(call.batch_first)) for parts in steps], form, state


def run_no_step(
    cell: nn.Module, call: Arguments, x: Sequence[Tensor], state: list[Tensor]
) -> Results:
    """For a call in which no row has a step. One on zeros shows what y would be like."""
    zeros, form = [part.new_zeros(len(state[0]), *part.shape[2:]) for part in x], call.state_form
    y_form, y, *_ = split(cell(build(call.x_form, zeros), build(form, state)), form)
    # Each is a sum over no rows, so it is zero and yet can be differentiated.
    y = [part[:0].sum(0).to(part.dtype).expand(*x[0].shape[:2], *part.shape[1:]) for part in y]
    return y_form, [part.contiguous() for part in y], form, [part.clone() for part in state]
