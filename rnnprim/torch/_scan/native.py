"""Runs a step's plans on PyTorch's tensors, and gives autograd their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._core.pytorch import private
from ..._core.pytorch.tensors import array_of, transform_in_force
from .._autograd import within_torchs_threads
from .._dynamo import outside_graphs
from .backward import Backward
from .catalog import obstacle
from .errors import RefusalError
from .plans import NUMBER_TYPES, Plans
from .replay import gradients_by_replay
from .step import Numbers


class NativeJob(NamedTuple):
    """A run of steps that the engine can take, but for its tensors."""

    plans: Plans
    numbers: Numbers
    steps: int

    def result_count(self) -> int:
        """Of y and the last state."""
        return len(self.plans.step.y) + len(self.plans.step.new)


def array(tensor: Tensor) -> Any:
    if tensor.dtype is torch.float32 and 0 < tensor.ndim <= 3 and tensor.numel():
        return array_of(tensor)
    tensor = tensor.detach()
    tensor = tensor.clone() if tensor.is_neg() or private.is_zero_tensor(tensor) else tensor
    if tensor.dtype is torch.bool:  # NumPy 1.24 takes no booleans through DLPack
        return np.from_dlpack(tensor.view(torch.uint8)).view(np.bool_)
    return np.from_dlpack(tensor)


def _arrays(job: NativeJob, tensors: Sequence[Tensor]) -> list[Any]:
    plans, sizes = job.plans, job.numbers["size"]
    arrays = [array(tensors[place]) for place in plans.fed]
    plans.expect(arrays, sizes)
    for kind in plans.numbers:
        if kind == "float":
            with np.errstate(over="ignore"):  # PyTorch takes it as infinite too
                arrays.append(np.array(job.numbers[kind], NUMBER_TYPES[kind]))
        else:
            steps = [job.steps] if kind == "size" and not plans.kinds.sequences() else []
            arrays.append(np.array(job.numbers[kind] + steps, NUMBER_TYPES[kind]))
    return arrays


@within_torchs_threads
def forward(job: NativeJob, tensors: Sequence[Tensor]) -> list[Any]:
    """y, the last state, and the rest of what the plan gives but for its checks."""
    plans = job.plans
    found: list[Any] = plans.forward(_arrays(job, tensors))
    stored = len(plans.storage.stored) if plans.storage else 0
    return found[: job.result_count() + plans.step.flag_count + stored]


@within_torchs_threads
def backward(
    job: NativeJob, tensors: Sequence[Tensor], saved: Sequence[Any], slopes: Sequence[Any]
) -> list[Tensor | None]:
    """The gradient of each tensor."""
    present, plans = tuple([slope is not None for slope in slopes]), job.plans
    plan = plans.backwards.get(present) or plans.backwards.setdefault(
        present, Backward(plans, present)
    )
    arrays = [*_arrays(job, tensors), *saved, *[array(g) for g in slopes if g is not None]]
    gradients: list[Tensor | None] = [None] * len(tensors)
    found = plan(arrays)
    for place, gradient in zip(plan.places, found, strict=True):
        gradients[place] = torch.from_numpy(gradient)
    return gradients


def _needs_pytorch(slopes: Sequence[Tensor | None]) -> bool:
    """Whether a backward pass is itself recorded, traced or batched, which the engine cannot be."""
    if torch.is_grad_enabled() or transform_in_force() is not None:
        return True
    return any(s is not None and (obstacle(s) or not private.has_storage(s)) for s in slopes)


def run(job: NativeJob, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """y, the last state and, with `until`, whether the loop went on after each step."""
    found, storage = [*map(torch.from_numpy, forward(job, tensors))], job.plans.storage
    if storage is None:
        return found
    # Autograd would go on into the graph of any tensor that it is shown, which may have been freed.
    pairs = zip(tensors, storage.connected, strict=True)
    tensors = [
        t.detach() if t.requires_grad and not is_connected else t for t, is_connected in pairs
    ]
    tensors = [t.clone() if t.is_inference() else t for t in tensors]  # or none could be saved
    return NativeScan.apply(job, found, *tensors)  # type: ignore[no-untyped-call, no-any-return]


class NativeScan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, job: NativeJob, found: list[Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        count, plans = job.result_count(), job.plans
        assert plans.storage is not None
        flags = found[count : count + plans.step.flag_count]
        ctx.job, ctx.taken = job, len(flags[0]) if flags else job.steps
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *found[count:])
        pairs = zip(found, plans.storage.differentiable, strict=False)
        ctx.mark_non_differentiable(*[result for result, flows in pairs if not flows])
        return *found[:count], *flags

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        job, found = ctx.job, ctx.saved_tensors
        count, slopes = len(job.plans.wanted.flat()), given[: job.result_count()]
        if not _needs_pytorch(slopes):
            try:
                return (
                    None,
                    None,
                    *backward(job, found[:count], [*map(array, found[count:])], slopes),
                )
            except RefusalError:
                pass
        return (
            None,
            None,
            *gradients_by_replay(job.plans, job.numbers, ctx.taken, found[:count], slopes),
        )
