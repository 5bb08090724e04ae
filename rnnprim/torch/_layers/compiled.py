"""A layer as a custom operator, with its shapes and gradients, for `torch.compile`.

Eager calls go round it, since dispatching to it takes longer than many a call.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._network.settings import Settings
from .._autograd import blank_ticket, gradients_in_torch, needs_gradients
from . import in_torch, packed
from .options import GATE_ORDERS, CallOptions

if TYPE_CHECKING:
    from .runner import ModuleRunner

# A graph holds only numbers, so the operator finds a module's runner by its key.
RUNNERS: "weakref.WeakValueDictionary[int, ModuleRunner]" = weakref.WeakValueDictionary()

_OPTIONS = (
    "str cell, str direction, str activation, bool biased, bool projected, ScalarType dtype, "
    "ScalarType h_dtype, ScalarType c_dtype, Tensor? lengths, Tensor? reset"
)
_TENSORS = "Tensor x, Tensor? attention, Tensor? h, Tensor? c, Tensor[] weights"
_GRADIENTS = "Tensor ticket, Tensor?[] tensors, Tensor?[] dresults, bool[] wanted"
_OPTION_COUNT = _OPTIONS.count(",") + 1


def run(
    call: CallOptions,
    key: int,
    x: Tensor,
    attention: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    *weights: Tensor,
) -> Sequence[Tensor]:
    """Gives y, h and, for an LSTM, c. `key` is that of a frozen module's runner, or else 0."""
    trains, settings = needs_gradients([x, attention, h, c, *weights]), call.settings
    options = settings.cell, settings.direction, settings.activation, call.biased, call.projected
    rest = call.dtype, call.h_dtype, call.c_dtype, call.lengths, call.reset
    given = x, attention, h, c, list(weights)
    results: list[Tensor] = torch.ops.rnnprim.layer(*given, *options, *rest, key, trains)
    return results[:-1]


def _call_options(cell: str, direction: str, activation: str, *rest: Any) -> CallOptions:
    settings, (*options, lengths, reset) = Settings(cell, direction, activation=activation), rest
    return CallOptions(settings, GATE_ORDERS[cell], *options)._replace(lengths=lengths, reset=reset)


@torch.library.custom_op(
    "rnnprim::layer",
    mutates_args=(),
    device_types="cpu",
    schema=f"({_TENSORS}, {_OPTIONS}, SymInt key, bool trains) -> Tensor[]",
)
def _layer(
    x: Tensor,
    attention: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    weights: list[Tensor],
    *rest: Any,
) -> list[Tensor]:
    """Gives the results, and then a ticket for backward."""
    call, (key, trains), kept = _call_options(*rest[:_OPTION_COUNT]), rest[_OPTION_COUNT:], None
    runner = RUNNERS.get(key)
    if runner is not None and (runner.precision is not None or not trains):
        kept = runner.kept_network(call, weights)
    results, ticket = packed.forward(
        call, kept, trains and kept is None, [x, attention, h, c, *weights]
    )
    return [*results, blank_ticket() if ticket is None else ticket]


@_layer.register_fake
def _shapes(
    x: Tensor,
    attention: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    weights: list[Tensor],
    *rest: Any,
) -> list[Tensor]:
    call, (rows, width) = _call_options(*rest[:_OPTION_COUNT]), weights[1].shape
    axes = len(call.by_layer(weights)), x.shape[1]
    results = [
        x.new_empty(*x.shape[:2], width * call.settings.directions, dtype=call.h_dtype),
        x.new_empty(*axes, width, dtype=call.h_dtype),
    ]
    if call.settings.cell == "lstm":
        results.append(x.new_empty(*axes, rows // 4, dtype=call.c_dtype))
    return [*results, x.new_empty(1, dtype=torch.int64)]


@torch.library.custom_op(
    "rnnprim::layer_backward",
    mutates_args=(),
    device_types="cpu",
    schema=f"({_GRADIENTS}, {_OPTIONS}) -> Tensor[]",
)
def _layer_backward(
    ticket: Tensor, tensors: list[Tensor], dresults: list[Tensor], wanted: list[bool], *options: Any
) -> list[Tensor]:
    """Gives only the gradients that are wanted."""
    found = packed.backward(_call_options(*options), ticket, tensors, dresults, wanted)
    return [g.to(t.dtype) for g, t in zip(found, tensors, strict=True) if g is not None]


@_layer_backward.register_fake
def _gradient_shapes(
    ticket: Tensor, tensors: list[Tensor], dresults: list[Tensor], wanted: list[bool], *options: Any
) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, wants in zip(tensors, wanted, strict=True) if wants]


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *ctx.options, lengths, reset = inputs[5 : 5 + _OPTION_COUNT]
    tensors = *inputs[:4], *inputs[4]
    ctx.wanted = [tensor is not None and tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(output[-1], lengths, reset, *tensors)


def _differentiate(ctx: Any, doutput: Sequence[Tensor | None]) -> tuple[Any, ...]:
    ticket, lengths, reset, *tensors = ctx.saved_tensors
    options, dresults = (*ctx.options, lengths, reset), list(doutput[:-1])
    if torch.is_grad_enabled():
        again = functools.partial(in_torch.run, _call_options(*options))
        found = gradients_in_torch(again, tensors, dresults, ctx.wanted)
    else:
        given = iter(_layer_backward(ticket, tensors, dresults, ctx.wanted, *options))
        found = [next(given) if wants else None for wants in ctx.wanted]
    return *found[:4], found[4:], *[None] * (_OPTION_COUNT + 2)


_layer.register_autograd(_differentiate, setup_context=_remember)
