"""A layer as a custom operator, with its shapes and gradients, for `torch.compile`.

Eager calls go round it, since dispatching to it takes longer than many a call.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._network.settings import Settings
from . import _engine, _unfused
from ._autograd import blank_ticket, gradients_in_torch, needs_gradients
from ._plan import GATE_ORDERS, Plan

# A graph holds only numbers, so the operator finds a module's runner by its key.
RUNNERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()

_PLAN = (
    "str cell, str direction, str activation, bool biased, bool projected, ScalarType dtype, "
    "ScalarType h_dtype, ScalarType c_dtype, Tensor? lengths, Tensor? reset"
)
_TENSORS = "Tensor x, Tensor? attention, Tensor? h, Tensor? c, Tensor[] weights"
_GRADIENTS = "Tensor ticket, Tensor?[] tensors, Tensor?[] dresults, bool[] wanted"
_PLAN_SIZE = _PLAN.count(",") + 1


def run(plan: Plan, key: int, x: Tensor, attention: Any, h: Any, c: Any, *weights: Tensor) -> Any:
    """Gives y, h and, for an LSTM, c. `key` is that of a frozen module's runner, or else 0."""
    trains, settings = needs_gradients([x, attention, h, c, *weights]), plan.settings
    options = settings.cell, settings.direction, settings.activation, plan.biased, plan.projected
    rest = plan.dtype, plan.h_dtype, plan.c_dtype, plan.lengths, plan.reset
    given = x, attention, h, c, list(weights)
    return torch.ops.rnnprim.layer(*given, *options, *rest, key, trains)[:-1]


def _plan(cell: str, direction: str, activation: str, *rest: Any) -> Plan:
    settings, (*options, lengths, reset) = Settings(cell, direction, activation=activation), rest
    return Plan(settings, GATE_ORDERS[cell], *options)._replace(lengths=lengths, reset=reset)


@torch.library.custom_op(
    "rnnprim::layer",
    mutates_args=(),
    device_types="cpu",
    schema=f"({_TENSORS}, {_PLAN}, SymInt key, bool trains) -> Tensor[]",
)
def _layer(x: Tensor, attention: Any, h: Any, c: Any, weights: list[Tensor], *rest: Any) -> Any:
    """Gives the results, and then a ticket for backward."""
    plan, (key, trains), net = _plan(*rest[:_PLAN_SIZE]), rest[_PLAN_SIZE:], None
    runner = RUNNERS.get(key)
    if runner is not None and (runner.precision is not None or not trains):
        net = runner.network(plan, weights)
    results, ticket = _engine.forward(
        plan, net, trains and net is None, x, attention, h, c, *weights
    )
    return [*results, blank_ticket() if ticket is None else ticket]


@_layer.register_fake
def _shapes(x: Tensor, attention: Any, h: Any, c: Any, weights: list[Tensor], *rest: Any) -> Any:
    plan, (rows, width) = _plan(*rest[:_PLAN_SIZE]), weights[1].shape
    axes = len(plan.cells(weights)), x.shape[1]
    results = [
        x.new_empty(*x.shape[:2], width * plan.settings.directions, dtype=plan.h_dtype),
        x.new_empty(*axes, width, dtype=plan.h_dtype),
        x.new_empty(*axes, rows // 4, dtype=plan.c_dtype),
    ]
    return [*results[: 2 + (plan.settings.cell == "lstm")], x.new_empty(1, dtype=torch.int64)]


@torch.library.custom_op(
    "rnnprim::layer_backward",
    mutates_args=(),
    device_types="cpu",
    schema=f"({_GRADIENTS}, {_PLAN}) -> Tensor[]",
)
def _layer_backward(
    ticket: Tensor, tensors: list[Any], dresults: list[Any], wanted: list[bool], *plan: Any
) -> list[Tensor]:
    """Gives only the gradients that are wanted."""
    found = _engine.backward(_plan(*plan), ticket, tensors, dresults, wanted)
    return [g.to(t.dtype) for g, t in zip(found, tensors, strict=True) if g is not None]


@_layer_backward.register_fake
def _gradient_shapes(
    ticket: Tensor, tensors: list[Any], dresults: list[Any], wanted: list[bool], *plan: Any
) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, wants in zip(tensors, wanted, strict=True) if wants]


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *ctx.options, lengths, reset = inputs[5 : 5 + _PLAN_SIZE]
    tensors = *inputs[:4], *inputs[4]
    ctx.wanted = [tensor is not None and tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(output[-1], lengths, reset, *tensors)


def _differentiate(ctx: Any, doutput: Sequence[Tensor | None]) -> tuple[Any, ...]:
    ticket, lengths, reset, *tensors = ctx.saved_tensors
    plan, dresults = (*ctx.options, lengths, reset), list(doutput[:-1])
    if torch.is_grad_enabled():
        call = functools.partial(_unfused.run, _plan(*plan))
        found = gradients_in_torch(call, tensors, dresults, ctx.wanted)
    else:
        given = iter(_layer_backward(ticket, tensors, dresults, ctx.wanted, *plan))
        found = [next(given) if wants else None for wants in ctx.wanted]
    return *found[:4], found[4:], *[None] * (_PLAN_SIZE + 2)


_layer.register_autograd(_differentiate, setup_context=_remember)
