"""`lengths` and `reset`, as they are applied before and after each step in PyTorch.

A row past its length is given *spares*, the x and the state of the longest row's first step, and
drops the result. Its own padding might give a NaN, which even a zero gradient would carry into the
parameters' gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Masks(NamedTuple):
    live: Tensor | None  # (T, N): the step lies within the row's length
    clear: Tensor | None  # (T, N): the step starts from a zero state
    longest: Tensor | None  # the longest row
    first: Tensor | None  # and its first step

    def sequences(self) -> list[Tensor]:
        return [mask for mask in (self.live, self.clear) if mask is not None]

    def rows(self) -> int:
        return self.sequences()[0].shape[1]

    def at(self, time: int) -> tuple[Any, Any]:
        live, clear = (None if mask is None else mask[time] for mask in (self.live, self.clear))
        return live, clear

    def flipped(self) -> Masks:
        live, clear = (None if mask is None else mask.flip(0) for mask in (self.live, self.clear))
        first = None if live is None or self.first is None else len(live) - 1 - self.first
        return Masks(live, clear, self.longest, first)

    def spare_frame(self, x: Sequence[Tensor], axis: int) -> list[Tensor]:
        if self.live is None:
            return []
        return [_pick(_pick(part, self.first, axis), self.longest) for part in x]

    def spare_state(self, state: Sequence[Tensor]) -> list[Tensor]:
        if self.live is None:
            return []
        if self.clear is not None:
            state = cleared(_pick(self.clear, self.first), state)
        return [
            _pick(part, self.longest) if has_rows(part, self.rows()) else part for part in state
        ]


def masks_of(
    lengths: Tensor | None, reset: Tensor | None, steps: int, reverse: bool
) -> Masks | None:
    """`reset` is time first."""
    if lengths is None and reset is None:
        return None
    live = longest = first = None
    if lengths is not None:
        live = torch.arange(steps, device=lengths.device)[:, None] < lengths
        longest = lengths.argmax()
        first = (lengths.max() - 1).clamp(min=0) if reverse else torch.zeros_like(longest)
        reset = None if reset is None else reset & live.to(reset.device)
    if reset is not None and reverse:  # a piece is entered just before the next one's start
        reset = torch.cat([reset[1:], torch.zeros_like(reset[:1])])
    return Masks(live, reset, longest, first)


def _pick(tensor: Tensor, index: Any, axis: int = 0) -> Tensor:
    return tensor.detach().index_select(axis, index.to(tensor.device)[None]).squeeze(axis)


def has_rows(tensor: Any, rows: Any) -> bool:
    return bool(tensor.ndim and tensor.shape[0] == rows)


def where(
    rows: Tensor | None, yes: Sequence[Tensor], no: Sequence[Any] | None = None
) -> list[Tensor]:
    """`yes` in these rows, and else `no`, where None means zeros. It skips what has no rows."""
    if rows is None:
        return [*yes]
    found = []
    for a, b in zip(yes, [None] * len(yes) if no is None else no, strict=True):
        if has_rows(a, rows.shape[0]):
            mask = rows.to(a.device).reshape(-1, *[1] * (a.ndim - 1))
            a = torch.where(mask, a, a.new_zeros(()) if b is None else b)
        found.append(a)
    return found


def cleared(rows: Tensor | None, state: Sequence[Tensor]) -> list[Tensor]:
    return where(None if rows is None else ~rows, state)


def masked_step(
    step: Any, masks: tuple[Any, Any], spares: tuple[Any, Any], frame: Any, state: Any
) -> tuple[list[Tensor], list[Tensor]]:
    """For a step from lists of tensors to lists, whose state keeps its shapes."""
    (live, clear), (spare_frame, spare_state) = masks, spares
    old = where(live, cleared(clear, state), spare_state)
    y, new = step(where(live, frame, spare_frame), old)
    return where(live, y), where(live, new, state)
