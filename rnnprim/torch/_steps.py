"""Training through many calls of one step each, as in a decoder.

PyTorch gives each call's weight gradients by a thin product, and adds them up one by one. Here each
`Step` only writes a few rows into a ledger. Every step also depends on the token that one `Settle`
made of the weights, so autograd reaches that node after the last step, and it gives the weights
their gradients from the ledger. A ledger belongs to one backward pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.pytorch import private
from .._core.pytorch.shortcut import Setup, Stamp
from .._core.pytorch.step import Ledger
from .._core.pytorch.tensors import in_memory
from . import _unfused
from ._autograd import gradients_in_torch, needs_torchs_backward, within_torchs_threads
from ._dynamo import outside_graphs
from ._plan import GATE_ORDERS, Plan


def _current_pass() -> int | None:
    """The backward pass's number; None in a compiled one, where every node must give gradients."""
    number = private.current_backward_pass()
    return None if private.is_in_compiled_backward() or number < 0 else number


class Pool:
    """What the steps on one version of the weights share. Their graph keeps it alive."""

    def __init__(self, setup: Setup, weights: list[Tensor]) -> None:
        self.form, self.stepper = setup.form, setup.stepper
        self.weights, self.stamp, self.roles = weights, Stamp(weights), _roles(weights)
        self.ledgers: dict[int, Ledger] = {}
        self.token = _settle(self.ledgers, *weights)

    def serves(self, setup: Setup, weights: list[Tensor]) -> bool:
        same = self.stepper is setup.stepper and self.roles == _roles(weights)
        return same and self.stamp.matches(weights)


def _roles(weights: list[Tensor]) -> list[tuple[int, bool]]:
    return [(id(weight), weight.requires_grad) for weight in weights]


class Settle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ledgers: dict[int, Ledger], *weights: Tensor) -> Tensor:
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


_close = within_torchs_threads(Ledger.close)


class Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pool: Pool, token: Tensor, x: Tensor, h: Any, c: Any, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        results, saved = pool.stepper.forward(x, h, c, weights)
        ctx.pool = pool
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(torch.from_numpy(saved), x, h, c, *weights)
        return results  # type: ignore[no-any-return]

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, *dresults: Tensor | None) -> tuple[Tensor | None, ...]:
        (saved, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if needs_torchs_backward(dresults):
            return None, None, *_unfused_gradients(ctx.pool.form, tensors, dresults, wanted)
        return None, *_gradients(ctx.pool, saved, tensors, dresults, wanted)


@within_torchs_threads
def _gradients(
    pool: Pool,
    saved: Tensor,
    tensors: Sequence[Any],
    dresults: Sequence[Any],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Those of the token and of the step's tensors."""
    node, number, ledger = pool.token.grad_fn, _current_pass(), None
    if node is not None:
        if number is None:
            ledger = Ledger()
        elif (ledger := pool.ledgers.get(number)) is None and private.will_run_node(node):
            ledger = pool.ledgers[number] = Ledger()
    given = [None] * pool.form.is_cell + [in_memory(each) for each in dresults] + [None]
    x, _, _, *weights = tensors
    dx, dh, dc = pool.stepper.backward(saved, x, weights, *given[:3], *wanted[:2], ledger)
    dinputs = dx, dh, dc if wanted[2] else None
    if number is None and ledger is not None:
        return [x.new_zeros(0), *dinputs, *ledger.close()]
    return [None, *dinputs, *[None] * len(weights)]


def _unfused_gradients(
    form: Any, tensors: Sequence[Any], dresults: Sequence[Any], wanted: Sequence[bool]
) -> list[Tensor | None]:
    plan = Plan(form.settings, GATE_ORDERS[form.settings.cell], form.biased)

    def call(x: Tensor, h: Any, c: Any, *weights: Tensor) -> list[Tensor]:
        h, c = (None if s is None else s.reshape(form.levels, -1, form.hidden) for s in (h, c))
        results = _unfused.run(plan, x.reshape(1, -1, form.inputs), None, h, c, *weights)
        return results[1:] if form.is_cell else results

    return gradients_in_torch(call, tensors, dresults, wanted)


step, _settle = private.apply_directly(Step), private.apply_directly(Settle)
