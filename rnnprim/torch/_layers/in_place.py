"""Training through many calls of one step each, as in a decoder, on weights that are not packed.

PyTorch gives each call's weight gradients by a thin product, and adds them up one by one. Here each
`InPlaceStep` only writes a few rows into a ledger. Every step also depends on the token that one
`WeightGradientNode` made of the weights, so autograd reaches that node after the last step, and it
gives the weights their gradients from the ledger. A ledger belongs to one backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.pytorch import private
from ..._core.pytorch.in_place import GradientLedger, InPlaceStepper
from ..._core.pytorch.shortcut import WeightStamp
from ..._core.pytorch.tensors import in_memory
from .._autograd import gradients_in_torch, needs_torchs_backward, within_torchs_threads
from .._dynamo import outside_graphs
from . import in_torch
from .options import ModuleOptions, plain_call


def _current_pass() -> int | None:
    """The backward pass's number; None in a compiled one, where every node must give gradients."""
    number = private.current_backward_pass()
    return None if private.is_in_compiled_backward() or number < 0 else number


class SharedWeights:
    """What the steps on one version of the weights share. Their graph keeps it alive."""

    def __init__(
        self, options: ModuleOptions, stepper: InPlaceStepper, weights: list[Tensor]
    ) -> None:
        self.options, self.stepper = options, stepper
        self.weights, self.stamp, self.roles = weights, WeightStamp(weights), _roles(weights)
        self.ledgers: dict[int, GradientLedger] = {}
        self.token = _make_token(self.ledgers, *weights)

    def serves(self, stepper: InPlaceStepper, weights: list[Tensor]) -> bool:
        same = self.stepper is stepper and self.roles == _roles(weights)
        return same and self.stamp.matches(weights)


def _roles(weights: list[Tensor]) -> list[tuple[int, bool]]:
    return [(id(weight), weight.requires_grad) for weight in weights]


class WeightGradientNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ledgers: dict[int, GradientLedger], *weights: Tensor) -> Tensor:
        ctx.ledgers, ctx.shapes = ledgers, [weight.shape for weight in weights]
        ctx.set_materialize_grads(False)
        return weights[0].new_empty(0)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, dtoken: Tensor | None) -> tuple[Tensor | None, ...]:
        if dtoken is not None:  # the steps have given the weights their gradients themselves
            return None, *map(dtoken.new_zeros, ctx.shapes)
        ledger = ctx.ledgers.pop(_current_pass(), None)
        return (None,) * len(ctx.needs_input_grad) if ledger is None else (None, *_close(ledger))


_close = within_torchs_threads(GradientLedger.close)


class InPlaceStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        shared: SharedWeights,
        token: Tensor,
        x: Tensor,
        h: Tensor | None,
        c: Tensor | None,
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        results, saved = shared.stepper.forward(x, h, c, weights)
        ctx.shared = shared
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(torch.from_numpy(saved), x, h, c, *weights)
        return results

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, *dresults: Tensor | None) -> tuple[Tensor | None, ...]:
        (saved, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if needs_torchs_backward(dresults):
            return None, None, *_gradients_in_torch(ctx.shared.options, tensors, dresults, wanted)
        return None, *_gradients(ctx.shared, saved, tensors, dresults, wanted)


@within_torchs_threads
def _gradients(
    shared: SharedWeights,
    saved: Tensor,
    tensors: Sequence[Any],
    dresults: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Those of the token and of the step's tensors."""
    node, number, ledger = shared.token.grad_fn, _current_pass(), None
    if node is not None:
        if number is None:
            ledger = GradientLedger()
        elif (ledger := shared.ledgers.get(number)) is None and private.will_run_node(node):
            ledger = shared.ledgers[number] = GradientLedger()
    given = [in_memory(each) for each in dresults]
    dy = None if shared.options.is_cell else given.pop(0)
    dh, dc = given[0], given[1] if len(given) == 2 else None
    x, _, _, *weights = tensors
    dx, dh, dc = shared.stepper.backward(
        saved, x, weights, dy, dh, dc, wanted[0], wanted[1], ledger
    )
    dinputs = dx, dh, dc if wanted[2] else None
    if number is None and ledger is not None:
        return [x.new_zeros(0), *dinputs, *ledger.close()]
    return [None, *dinputs, *[None] * len(weights)]


def _gradients_in_torch(
    options: ModuleOptions,
    tensors: Sequence[Any],
    dresults: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    call = plain_call(options)

    def again(x: Tensor, h: Tensor | None, c: Tensor | None, *weights: Tensor) -> list[Tensor]:
        h, c = (
            None if s is None else s.reshape(options.levels, -1, options.hidden) for s in (h, c)
        )
        results = in_torch.run(call, x.reshape(1, -1, options.inputs), None, h, c, *weights)
        return results[1:] if options.is_cell else results

    return gradients_in_torch(again, tensors, dresults, wanted)


step, _make_token = private.apply_directly(InPlaceStep), private.apply_directly(WeightGradientNode)
