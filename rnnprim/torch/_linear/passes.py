"""The forward and backward pass of each recurrence, by the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.linear import recurrences as core
from ..._core.pytorch import private
from ..._core.pytorch.tensors import arrays_of
from ..._runtime.checks import Array
from .._autograd import within_torchs_threads
from . import loops

_NO_MEMORY = "a tensor has no memory of its own; expected dense tensors on the CPU"
Tensors = tuple[Any, ...]  # in the order of the public function, with None for those left out


class Recurrence(NamedTuple):
    """Each takes the tensors and one option: whether there is a softplus, or the scale."""

    forward: Callable[..., list[Array] | None]
    backward: Callable[..., Sequence[Array | None]]
    loop: Callable[[Tensors, float | None], list[Tensor]]
    blanks: Callable[[Tensors], list[Tensor]]  # shaped as what `forward` gives in training
    typed_like: int  # the tensor whose type the output has


def _scan_blanks(tensors: Tensors) -> list[Tensor]:
    u, states = tensors[0], tensors[2].shape[1]
    rows, channels, steps = u.shape
    shapes = (
        (rows, channels, states),
        (rows, (steps - 1) // core.CHECKPOINT_STEPS, states, channels),
    )
    return [u.new_empty(u.shape), *(u.new_empty(shape, dtype=torch.float32) for shape in shapes)]


def _attention_blanks(tensors: Tensors) -> list[Tensor]:
    q, _, v, _, beta, _ = tensors
    (rows, steps, heads, columns), keys = v.shape, q.shape[3]
    checkpoints = heads * ((steps - 1) // core.CHECKPOINT_STEPS)
    shapes = [(rows, heads, keys, columns), (rows, checkpoints, columns, keys)]
    if beta is not None:
        shapes.append((rows, heads, steps, columns))
    return [v.new_empty(v.shape), *(v.new_empty(shape, dtype=torch.float32) for shape in shapes)]


RECURRENCES = {
    "scan": Recurrence(core.scan, core.scan_backward, loops.scan, _scan_blanks, 0),
    "attention": Recurrence(
        core.attention, core.attention_backward, loops.attention, _attention_blanks, 2
    ),
}


@within_torchs_threads
def try_forward(
    name: str, tensors: Tensors, option: float | None, trains: bool
) -> list[Tensor] | None:
    """As `forward`, on any arguments. None if they are not ready for the kernels as they are."""
    recurrence, arrays = RECURRENCES[name], arrays_of(tensors)
    if arrays is None or (found := recurrence.forward(arrays, option, trains)) is None:
        return None
    results, dtype = [*map(torch.from_numpy, found)], tensors[recurrence.typed_like].dtype
    if dtype is not torch.float32:
        results[0] = results[0].to(dtype)
    return results


def _in_memory(tensors: Sequence[Any]) -> Tensors:
    """Copies those that PyTorch has only marked as zero or as negated."""
    return tuple(
        t.clone() if t is not None and (t.is_neg() or private.is_zero_tensor(t)) else t
        for t in tensors
    )


def forward(name: str, tensors: Tensors, option: float | None, trains: bool) -> list[Tensor]:
    """Gives the output, the last state, and in training what `backward` needs."""
    if (results := try_forward(name, _in_memory(tensors), option, trains)) is None:
        raise ValueError(_NO_MEMORY)
    return results


@within_torchs_threads
def backward(
    name: str, tensors: Tensors, option: float | None, kept: Sequence[Tensor], dresults: Tensors
) -> list[Tensor | None]:
    """The gradient of each tensor, in its own type."""
    filled = [t if t.numel() else None for t in kept]  # a short call has no checkpoints
    arrays, saved, slopes = (arrays_of(_in_memory(each)) for each in (tensors, filled, dresults))
    if arrays is None or saved is None or slopes is None:
        raise ValueError(_NO_MEMORY)
    found = RECURRENCES[name].backward(arrays, option, saved, *slopes)
    return [
        None if gradient is None else torch.from_numpy(gradient).to(tensor.dtype)
        for gradient, tensor in zip(found, tensors, strict=True)
    ]
