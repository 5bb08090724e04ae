"""Checks the arguments of `scan`, and brings them to the one form that all its ways take."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import rnn

from .._masks import check_lengths, read_lengths, read_reset
from .loop import ScanCall
from .masks import masks_of
from .nests import build, check_tensors, flatten, tensors_of


class ScanArguments(NamedTuple):
    """As the caller gave them."""

    xs: Any
    steps: Any
    until: Any
    lengths: Any
    reset: Any
    batch_first: bool
    reverse: bool


def time_axis(given: ScanArguments) -> int:
    """No property, since PyTorch 2.9 cannot compile one of a named tuple that holds tensors."""
    return 1 if given.batch_first else 0


def _count(given: ScanArguments, x: list[Tensor], name: str) -> Any:
    """The number of steps."""
    axis = time_axis(given)
    for part in x:
        if part.ndim <= axis or part.shape[axis] != x[0].shape[axis]:
            axes = "batch, steps" if given.batch_first else "steps"
            same = "" if part is x[0] else f" with {x[0].shape[axis]} steps, like its first tensor"
            raise ValueError(f"{name} has shape {tuple(part.shape)}; expected ({axes}, ...){same}")
    if given.steps is None:
        if not x:
            raise ValueError(f"steps is None; expected a number, since {name} has no tensor")
        return x[0].shape[axis]
    if isinstance(given.steps, bool) or not hasattr(given.steps, "__index__"):
        raise TypeError(f"steps is a {type(given.steps).__name__}; expected an integer")
    steps = (
        given.steps if isinstance(given.steps, (int, torch.SymInt)) else operator.index(given.steps)
    )
    if steps < 0 or (x and steps > x[0].shape[axis]):
        most = f"0 to {x[0].shape[axis]}, the length of {name}" if x else "0 or more"
        raise ValueError(f"steps is {steps}; expected {most}")
    return steps


def _rows(given: ScanArguments, x: list[Tensor], state: Any, name: str) -> Any:
    """The batch size, which only masks need."""
    axis = 0 if given.batch_first else 1
    for part in x:
        if part.ndim < 2 or part.shape[axis] != x[0].shape[axis]:
            raise ValueError(
                f"{name} has shape {tuple(part.shape)}; expected an axis of steps and one for the "
                "batch in each tensor, as lengths and reset need"
            )
    if x:
        rows = x[0].shape[axis]
    elif given.lengths is not None:
        rows = len(given.lengths)
    else:
        rows = [*torch.as_tensor(given.reset).shape, 0, 0][axis]
    check_state(tensors_of(state), rows)
    return rows


def check_state(parts: list[Tensor], rows: Any) -> None:
    for part in parts:
        if not part.ndim or part.shape[0] != rows:
            raise ValueError(
                f"state has shape {tuple(part.shape)}; expected (batch, ...) = ({rows}, ...)"
            )


def read_masks(given: ScanArguments, x: list[Tensor], state: Any, steps: Any, name: str) -> Any:
    """`lengths`, and `reset` with time first."""
    lengths, reset = given.lengths, given.reset
    if lengths is None and reset is None:
        return None, None
    rows, whole = _rows(given, x, state, name), x[0].shape[time_axis(given)] if x else steps
    if reset is not None:
        reset = read_reset(reset, (rows, whole) if given.batch_first else (whole, rows))
        reset = reset.T if given.batch_first else reset
        reset = reset if given.steps is None else reset[:steps]
    return None if lengths is None else read_lengths(lengths, steps, rows, True), reset


def call_of(step: Any, given: ScanArguments, state: Any, name: str, reads: bool = True) -> ScanCall:
    """Only if it `reads` does it check the values of `lengths`, which a tracer cannot."""
    (form, x), axis = flatten(given.xs), time_axis(given)
    check_tensors(form, name)
    steps = _count(given, x, name)
    lengths, reset = read_masks(given, x, state, steps, name)
    if reads:
        check_lengths(lengths, steps)
    if given.steps is not None:
        x = [part.narrow(axis, 0, steps) for part in x]
    masks = masks_of(lengths, reset, steps, given.reverse)
    if given.reverse and given.until is not None:  # a loop that may stop early goes forwards
        x, masks = [part.flip(axis) for part in x], masks and masks.flipped()
    return ScanCall(
        step, given.until, form, x, steps, axis, given.reverse and given.until is None, masks
    )


def unflipped(y: Any, given: ScanArguments) -> Any:
    if not given.reverse or given.until is None:
        return y
    form, parts = flatten(y)
    return build(form, [part.flip(min(time_axis(given), part.ndim - 1)) for part in parts])


def unpacked(given: ScanArguments) -> ScanArguments:
    """A packed sequence is padded, with its rows in the caller's order."""
    for name in "steps", "until", "lengths":
        if getattr(given, name) is not None:
            raise ValueError(f"{name} is given with a PackedSequence, which has its own lengths")
    x, lengths = rnn.pad_packed_sequence(given.xs)
    reset = given.reset
    if isinstance(reset, rnn.PackedSequence):
        reset = rnn.pad_packed_sequence(reset)[0]
    elif reset is not None and given.batch_first:
        reset = read_reset(reset, x.shape[1::-1]).T
    return given._replace(xs=x, lengths=lengths, reset=reset, batch_first=False)


def packed(y: Any, like: rnn.PackedSequence) -> Any:
    (form, parts), sizes, order = flatten(y), like.batch_sizes, like.sorted_indices
    times, rows = torch.nonzero(torch.arange(int(sizes[0])) < sizes[:, None]).T
    rows = rows if order is None else order[rows.to(order.device)]
    return build(form, [rnn.PackedSequence(part[times, rows], *like[1:]) for part in parts])
