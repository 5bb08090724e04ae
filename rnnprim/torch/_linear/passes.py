"""The forward and backward pass of each recurrence, on tensors that have passed their checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._core.pytorch import linear as core
from . import loops

CHECKPOINT_STEPS = core.CHECKPOINT_STEPS
Tensors = tuple[Any, ...]  # in the order of the public function, with None for those left out


class Recurrence(NamedTuple):
    """Each takes the tensors and one option: whether there is a softplus, or the scale."""

    forward: Callable[[Tensors, float | None, bool], list[Tensor] | None]
    backward: Callable[..., list[Tensor | None]]
    loop: Callable[[Tensors, float | None], list[Tensor]]
    blanks: Callable[[Tensors], list[Tensor]]  # shaped as what `forward` gives in training
    term_axes: Callable[[Tensors], dict[int, int]]  # by tensor: where `backward` keeps terms apart


def _scan_blanks(tensors: Tensors) -> list[Tensor]:
    u, states = tensors[0], tensors[2].shape[1]
    rows, channels, steps = u.shape
    shapes = (rows, channels, states), (rows, (steps - 1) // CHECKPOINT_STEPS, states, channels)
    return [u.new_empty(u.shape), *(u.new_empty(shape, dtype=torch.float32) for shape in shapes)]


def _attention_blanks(tensors: Tensors) -> list[Tensor]:
    q, _, v, _, beta, _ = tensors
    (rows, steps, heads, columns), keys = v.shape, q.shape[3]
    checkpoints = heads * ((steps - 1) // CHECKPOINT_STEPS)
    shapes = [(rows, heads, keys, columns), (rows, checkpoints, columns, keys)]
    if beta is not None:
        shapes.append((rows, heads, steps, columns))
    return [v.new_empty(v.shape), *(v.new_empty(shape, dtype=torch.float32) for shape in shapes)]


def _scan_term_axes(tensors: Tensors) -> dict[int, int]:
    """A, D and the bias have a term for each row. B and C have one for each band, unless fixed."""
    return {2: 0, 5: 0, 7: 0} | {place: 0 if tensors[place].ndim == 2 else 1 for place in (3, 4)}


RECURRENCES = {
    "scan": Recurrence(core.scan, core.scan_backward, loops.scan, _scan_blanks, _scan_term_axes),
    "attention": Recurrence(
        core.attention,
        core.attention_backward,
        loops.attention,
        _attention_blanks,
        lambda _: {0: 2, 1: 2},  # q and k have a term for each task
    ),
}


def _in_memory(tensor: Tensor | None) -> Tensor | None:
    """The tensor, or a copy if PyTorch has only marked it as zero or as negated."""
    if tensor is not None and (tensor.is_neg() or tensor._is_zerotensor()):  # type: ignore[attr-defined]
        return tensor.clone()
    return tensor


def forward(name: str, tensors: Tensors, option: float | None, trains: bool) -> list[Tensor]:
    """Gives the output, the last state, and in training what `backward` needs."""
    results = RECURRENCES[name].forward(tuple(map(_in_memory, tensors)), option, trains)
    if results is None:
        raise ValueError("a tensor has no memory of its own; expected dense tensors on the CPU")
    return results


def _summed(terms: Tensor, axis: int, like: Tensor) -> Tensor:
    """Adds up each run of terms along an axis. Unlike PyTorch's, NumPy's order of summing does not
    depend on the threads.
    """
    count = terms.numel() // like.numel()
    if count > 1:
        runs = terms.numpy().reshape(*terms.shape[:axis], -1, count, *terms.shape[axis + 1 :])
        with np.errstate(all="ignore"):
            terms = torch.from_numpy(runs.sum(axis + 1))
    return terms.view(like.shape)


def backward(
    name: str, tensors: Tensors, option: float | None, kept: Sequence[Tensor], dresults: Tensors
) -> list[Tensor | None]:
    """The gradient of each tensor, in its own type."""
    recurrence, gradients = RECURRENCES[name], []
    tensors, axes = tuple(map(_in_memory, tensors)), recurrence.term_axes(tensors)
    found = recurrence.backward(tensors, option, kept, *map(_in_memory, dresults))
    for place, (gradient, tensor) in enumerate(zip(found, tensors, strict=True)):
        if gradient is not None and place in axes:
            gradient = _summed(gradient, axes[place], tensor)
        gradients.append(None if gradient is None else gradient.to(tensor.dtype))
    return gradients
