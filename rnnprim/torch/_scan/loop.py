"""The Python loop. It says what a scan gives, and runs whatever the engine cannot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .nests import Form, build, split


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
    longest: int  # the longest row
    first: int  # and its first step


def masks_of(
    lengths: Tensor | None, reset: Tensor | None, steps: int, reverse: bool
) -> tuple[Tensor | None, Tensor | None, int, int]:
    """The last four fields of a `Call`."""
    live, longest, first = None, 0, 0
    if lengths is not None and len(lengths):
        live, longest = (
            torch.arange(steps, device=lengths.device)[:, None] < lengths,
            int(lengths.argmax()),
        )
        first = max(int(lengths[longest]) - 1, 0) if reverse else 0
    if reset is not None and live is not None:
        reset = reset & live.to(reset.device)
    if reset is not None and reverse:  # a piece is entered at the step before the next one starts
        reset = torch.cat([reset[1:], torch.zeros_like(reset[:1])])
    return live, reset, longest, first


def _where(rows: Tensor, yes: Sequence[Tensor], no: Sequence[Tensor] | None = None) -> list[Tensor]:
    others = [part.new_zeros(()) for part in yes] if no is None else no
    return [
        torch.where(rows.to(a.device).reshape(-1, *[1] * (a.ndim - 1)), a, b)
        for a, b in zip(yes, others, strict=True)
    ]


def run_loop(
    cell: nn.Module, call: Call, xs: Sequence[Tensor], state: list[Tensor]
) -> tuple[Form, list[Tensor], Form, list[Tensor]]:
    """The form and the tensors of y, and those of the last state."""
    axis, form = int(call.batch_first), call.state_form
    frames: list[Any] = list(zip(*(x.unbind(axis) for x in xs), strict=True))
    if not frames:  # one step on zeros shows what y would be like
        zeros = [x.new_zeros(x.shape[1 - axis], *x.shape[2:]) for x in xs]
        y_form, y, *_ = split(cell(build(call.x_form, zeros), build(form, state)), form)
        empty = [part.unsqueeze(axis).narrow(axis, 0, 0) for part in y]
        return y_form, empty, form, [part.clone() for part in state]
    if call.live is not None:
        start = state if call.clear is None else _where(~call.clear[call.first], state)
        spare_x, spare_state = (
            [part[call.longest].detach() for part in parts] for parts in (frames[call.first], start)
        )
    ys: list[Any] = [None] * len(frames)
    for t in range(len(frames))[:: -1 if call.reverse else 1]:
        frame = frames[t]
        old = state if call.clear is None else _where(~call.clear[t], state)
        if call.live is not None:
            frame, old = (
                _where(call.live[t], frame, spare_x),
                _where(call.live[t], old, spare_state),
            )
        y_form, y, form, new = split(cell(build(call.x_form, frame), build(form, old)), form)
        if call.live is not None:
            y, new = _where(call.live[t], y), _where(call.live[t], new, state)
        ys[t], state = y, new
    return y_form, [torch.stack(parts, axis) for parts in zip(*ys, strict=True)], form, state
