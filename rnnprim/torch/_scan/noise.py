"""Random numbers in a cell, as in dropout. They are drawn before the loop, and join x."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .loop import Call

# For each of PyTorch's operators, the method that fills a tensor with the same numbers.
METHODS = {name: name for name in ("bernoulli_", "normal_", "uniform_", "exponential_")}
METHODS |= dict.fromkeys(["rand", "rand_like"], "uniform_")
METHODS |= dict.fromkeys(["randn", "randn_like"], "normal_")


class Draw(NamedTuple):
    """One tensor of random numbers that each step draws."""

    method: str
    options: tuple[Any, ...]
    row: tuple[int, ...]  # the shape, without the batch
    dtype: torch.dtype


def draw_all(draws: Sequence[Draw], call: Call, x: Tensor) -> list[Tensor]:
    """A sequence like x for each. Drawing step by step gives the loop's numbers from its seed."""
    axes = x.shape[1::-1] if call.batch_first else x.shape[:2]
    noise = [x.new_empty((*axes, *draw.row), dtype=draw.dtype) for draw in draws]
    steps = [*zip(*(sequence.unbind() for sequence in noise), strict=True)]
    for parts in reversed(steps) if call.reverse else steps:
        for part, draw in zip(parts, draws, strict=True):
            getattr(part, draw.method)(*draw.options)
    return [sequence.transpose(0, 1) if call.batch_first else sequence for sequence in noise]
