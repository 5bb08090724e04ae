"""Runs a step's plans on PyTorch's tensors, and gives autograd their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._core.pytorch.tensors import array_of, transform_in_force
from ..._runtime.checks import Array
from .. import _unfused
from .._engine import within_torchs_threads
from .loop import Call, run_loop
from .noise import draw_all
from .plans import Plans
from .recorder import obstacle
from .snapshot import Snapshot

_NOTHING = torch.empty(0, device="cpu")


class Job(NamedTuple):
    """A call that the engine can run. Its tensors are x, any noise, the state, and the cell's."""

    plans: Plans
    snapshot: Snapshot
    call: Call
    seed: Tensor | None = None  # the state of PyTorch's generator before the noise was drawn


def _array(tensor: Tensor) -> Any:
    if tensor.dtype is torch.float32 and 0 < tensor.ndim <= 3 and tensor.numel():
        return array_of(tensor)
    tensor = tensor.detach()
    tensor = tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor
    if tensor.dtype is torch.bool:  # NumPy 1.24 takes no booleans through DLPack
        return np.from_dlpack(tensor.view(torch.uint8)).view(np.bool_)
    return np.from_dlpack(tensor)


def _arrays(call: Call, tensors: Sequence[Tensor]) -> list[Any]:
    return [
        *map(_array, tensors),
        *[mask.numpy(force=True) for mask in call[4:] if mask is not None],
    ]


@within_torchs_threads
def forward(job: Job, tensors: Sequence[Tensor]) -> tuple[list[Array], list[Array]]:
    """y and the last state; and what the backward pass reads."""
    plans = job.plans
    found = plans.forward(_arrays(job.call, tensors))
    count = len(found) - len(plans.stored)
    return found[:count], found[count:] + [found[place] for place in plans.kept_y]


@within_torchs_threads
def backward(
    job: Job, tensors: Sequence[Tensor], saved: Sequence[Any] | None, slopes: Sequence[Any]
) -> list[Tensor | None]:
    """The gradient of each tensor. Without what was `saved`, the forward pass runs again."""
    gradients: list[Tensor | None] = [None] * len(tensors)
    plan = job.plans.backward(tuple([slope is not None for slope in slopes]))
    if plan.places:
        arrays = [
            *_arrays(job.call, tensors),
            *(forward(job, tensors)[1] if saved is None else saved),
        ]
        arrays += [_array(slope) for slope in slopes if slope is not None]
        for place, array in zip(plan.places, plan.function(arrays), strict=True):
            gradients[place] = torch.from_numpy(array)
    return gradients


def needs_the_loop(slopes: Sequence[Tensor | None]) -> bool:
    """Whether a backward pass is itself recorded, traced or batched, which the engine cannot be."""
    if torch.is_grad_enabled() or transform_in_force() is not None:
        return True
    return any(s is not None and (obstacle(s) or not torch._C._has_storage(s)) for s in slopes)


def backward_by_loop(job: Job, tensors: Sequence[Tensor], slopes: Sequence[Any]) -> list[Any]:
    """Runs the Python loop on the cell as it then was, for PyTorch to differentiate."""
    step, snapshot = job.plans.step, job.snapshot
    count, carried = len(step.inputs[0]), len(step.inputs[0]) + len(step.state)

    def run(*given: Tensor) -> list[Tensor]:
        given = tuple(
            new if old.is_floating_point() else old for new, old in zip(given, tensors, strict=True)
        )
        ids = [id(snapshot.tensors[place]) for place in step.used]
        with (
            snapshot.installed(dict(zip(ids, given[carried:], strict=True))),
            torch.random.fork_rng([], enabled=job.seed is not None),
        ):
            if job.seed is not None:
                torch.set_rng_state(job.seed)
            x, first = given[: count - len(step.draws)], [*given[count:carried]]
            _, y, _, state = run_loop(snapshot.cell, job.call, x, first)
        return y + state

    return _unfused.gradients(run, tensors, slopes, job.plans.wanted)


def run(job: Job, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """y, and then the last state. The tensors still lack the noise."""
    if draws := job.plans.step.draws:
        job, count = job._replace(seed=torch.get_rng_state()), len(job.plans.body.x) - len(draws)
        tensors = [*tensors[:count], *draw_all(draws, job.call, tensors[0]), *tensors[count:]]
    if any(job.plans.wanted):
        return NativeScan.apply(job, *tensors)  # type: ignore[no-untyped-call, no-any-return]
    return [*map(torch.from_numpy, forward(job, tensors)[0])]


class NativeScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, saved = ([*map(torch.from_numpy, arrays)] for arrays in forward(job, tensors))
        # The caller may change y in place. An empty tensor that shares its count of changes tells.
        ctx.job, ctx.counters = job, [results[place].detach() for place in job.plans.kept_y]
        for counter in ctx.counters:
            counter.data = _NOTHING.to(counter.dtype)
        ctx.versions = [counter._version for counter in ctx.counters]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *saved)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        found, count = ctx.saved_tensors, len(ctx.job.plans.wanted)
        if needs_the_loop(slopes):
            return None, *backward_by_loop(ctx.job, found[:count], slopes)
        is_intact = ctx.versions == [counter._version for counter in ctx.counters]
        saved = [*map(_array, found[count:])] if is_intact else None
        return None, *backward(ctx.job, found[:count], saved, slopes)
