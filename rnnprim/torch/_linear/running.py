"""Gives a recurrence to autograd, to `torch.compile` as a custom operator, or to the plain loop."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.pytorch import private
from ..._core.pytorch.tensors import transform_in_force
from .._autograd import gradients_in_torch, needs_gradients
from . import passes
from .passes import RECURRENCES, Tensors


def run(name: str, tensors: Tensors, option: float | None) -> Sequence[Tensor]:
    """Its results begin with the output and the last state."""
    given, trains = [t for t in tensors if t is not None], needs_gradients(tensors)
    if any(t.dtype is torch.float64 or t.numel() == 0 for t in given):
        return RECURRENCES[name].loop(tensors, option)
    if torch.compiler.is_compiling():
        if private.in_torch_func() or torch.onnx.is_in_onnx_export():
            return RECURRENCES[name].loop(tensors, option)
        present = [t is not None for t in tensors]
        return torch.ops.rnnprim.recurrence(given, name, present, option, trains)  # type: ignore[no-any-return]
    if transform_in_force() or any(type(t) not in (Tensor, torch.nn.Parameter) for t in given):
        return RECURRENCES[name].loop(tensors, option)
    if trains:
        return _recur(name, option, *tensors)  # type: ignore[no-any-return]
    return passes.forward(name, tensors, option, False)


def _by_the_loop(ctx: Any, tensors: Tensors, dresults: Sequence[Tensor | None]) -> Sequence[Any]:
    """Gradients that have a graph themselves, or that come in a batch."""

    def loop(*arguments: Tensor | None) -> list[Tensor]:
        return RECURRENCES[ctx.recurrence].loop(arguments, ctx.option)

    wanted = [t is not None and t.requires_grad for t in tensors]
    return gradients_in_torch(loop, tensors, dresults, wanted)


class _Recur(torch.autograd.Function):
    """For eager calls, since dispatching to the custom operator takes longer than many a call."""

    @staticmethod
    def forward(ctx: Any, name: str, option: float | None, *tensors: Any) -> tuple[Tensor, Tensor]:
        output, last, *kept = passes.forward(name, tensors, option, True)
        ctx.recurrence, ctx.option, ctx.count = name, option, len(tensors)
        ctx.save_for_backward(*tensors, *kept)
        ctx.set_materialize_grads(False)
        return output, last

    @staticmethod
    def backward(ctx: Any, *dresults: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        tensors, kept = saved[: ctx.count], saved[ctx.count :]
        if torch.is_grad_enabled() or any(map(_is_batched, dresults)):
            return None, None, *_by_the_loop(ctx, tensors, dresults)
        return None, None, *passes.backward(ctx.recurrence, tensors, ctx.option, kept, dresults)


_recur = private.apply_directly(_Recur)


def _is_batched(gradient: Tensor | None) -> bool:
    return gradient is not None and not private.has_storage(gradient)


def _spread(given: Iterable[Any], present: Sequence[bool]) -> Tensors:
    """An operator's list of tensors has no None in it."""
    rest = iter(given)
    return tuple(next(rest) if is_there else None for is_there in present)


_CALL = "Tensor[] given, str name, bool[] present, float? option"


@torch.library.custom_op(
    "rnnprim::recurrence",
    mutates_args=(),
    device_types="cpu",
    schema=f"({_CALL}, bool trains) -> Tensor[]",
)
def _forward(
    given: list[Tensor], name: str, present: list[bool], option: float | None, trains: bool
) -> list[Tensor]:
    return passes.forward(name, _spread(given, present), option, trains)


@_forward.register_fake
def _blank_results(
    given: list[Tensor], name: str, present: list[bool], option: float | None, trains: bool
) -> list[Tensor]:
    blanks = RECURRENCES[name].blanks(_spread(given, present))
    return blanks if trains else blanks[:2]


@torch.library.custom_op(
    "rnnprim::recurrence_backward",
    mutates_args=(),
    device_types="cpu",
    schema=f"({_CALL}, Tensor[] kept, Tensor?[] dresults) -> Tensor[]",
)
def _backward(
    given: list[Tensor],
    name: str,
    present: list[bool],
    option: float | None,
    kept: list[Tensor],
    dresults: list[Tensor | None],
) -> list[Tensor]:
    tensors = _spread(given, present)
    kept = kept or passes.forward(name, tensors, option, True)[2:]  # exported for inference
    found = passes.backward(name, tensors, option, kept, tuple(dresults))
    return [gradient for gradient in found if gradient is not None]


@_backward.register_fake
def _blank_gradients(given: list[Tensor], *_: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in given]


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    given, ctx.recurrence, ctx.present, ctx.option, _ = inputs
    ctx.save_for_backward(*given, *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dresults: list[Tensor | None]) -> tuple[Any, ...]:
    saved, count = list(ctx.saved_tensors), sum(ctx.present)
    given, kept, dresults = saved[:count], saved[count:], dresults[:2]
    if torch.is_grad_enabled():
        found = _by_the_loop(ctx, _spread(given, ctx.present), dresults)
        gradients = list(itertools.compress(found, ctx.present))
    else:
        gradients = _backward(given, ctx.recurrence, ctx.present, ctx.option, kept, dresults)
    return gradients, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_remember)
