"""A call in PyTorch's operators: for other devices and types, tracers and second derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import hardsigmoid, linear

from ._plan import GATE_ORDERS, Plan

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "logistic": torch.sigmoid,
    "hard_sigmoid_1/6": hardsigmoid,
}


def run(plan: Plan, x: Tensor, attention: Any, h: Any, c: Any, *weights: Tensor) -> list[Tensor]:
    """Gives y, h and, for an LSTM, c."""
    settings, cells, live = plan.settings, plan.cells(weights), None
    if plan.lengths is not None:
        lengths = plan.lengths.to(x.device)
        steps = int(plan.lengths[0]) if plan.packed else x.shape[0]
        live = torch.arange(steps, device=x.device)[:, None] < lengths
        x, attention = (None if s is None else _padded(plan, s, live) for s in (x, attention))  # type: ignore[assignment]
    state = [x.new_zeros(len(cells), x.shape[1], weights[1].shape[1]) if h is None else h]
    if settings.cell == "lstm":
        state += [x.new_zeros(*state[0].shape[:2], weights[1].shape[0] // 4) if c is None else c]

    if live is None and plan.reset is None and (layer := _torchs_layer(plan)):
        levels, both = len(cells) // settings.directions, settings.directions == 2
        options = plan.biased, levels, 0.0, torch.is_grad_enabled(), both, False
        return list(layer(x, state if len(state) == 2 else state[0], weights, *options))
    finals = []
    for first in range(0, len(cells), settings.directions):
        ys = []
        for index in range(first, first + settings.directions):
            own = [part[index] for part in state]
            y, own = _scan(plan, cells[index], x, attention, own, live, leftwards=index > first)
            ys.append(y)
            finals.append(own)
        x = torch.cat(ys, -1)
    return [x[live] if plan.packed else x, *(torch.stack(p) for p in zip(*finals, strict=True))]


def _padded(plan: Plan, sequence: Tensor, live: Tensor) -> Tensor:
    """With 0 past each row's length, so that no NaN there reaches a gradient."""
    if plan.packed:
        return sequence.new_zeros(*live.shape, sequence.shape[1]).index_put((live,), sequence)
    return torch.where(live[..., None], sequence, 0)


def _torchs_layer(plan: Plan) -> Any:
    settings = plan.settings
    if settings.cell == "rnn":
        return {"tanh": torch.rnn_tanh, "relu": torch.rnn_relu}.get(settings.activation)
    if settings.is_standard and plan.order == GATE_ORDERS.get(settings.cell):
        return {"lstm": torch.lstm, "lbr_gru": torch.gru}.get(settings.cell)
    return None


def _scan(
    plan: Plan,
    cell: Sequence[Tensor],
    x: Tensor,
    attention: Tensor | None,
    state: list[Tensor],
    live: Tensor | None,
    leftwards: bool,
) -> tuple[Tensor, list[Tensor]]:
    drops = None if plan.reset is None else plan.reset.to(x.device)
    if drops is not None and live is not None:
        drops = drops & live
    if drops is not None and leftwards:  # it leaves a piece after the piece's first step
        drops = torch.cat([drops[1:], torch.zeros_like(drops[:1])])
    products, ys = linear(x, cell[0], cell[2] if plan.biased else None).unbind(), []
    for t in range(len(products))[:: -1 if leftwards else 1]:
        if drops is not None:
            state = [torch.where(drops[t, :, None], 0, part) for part in state]
        new = _step(plan, cell, products[t], None if attention is None else attention[t], state)
        if live is None:
            state = new
            ys.append(new[0])
        else:
            state = [torch.where(live[t, :, None], a, b) for a, b in zip(new, state, strict=True)]
            ys.append(torch.where(live[t, :, None], new[0], 0))
    return torch.stack(ys[::-1] if leftwards else ys), state


def _step(
    plan: Plan, cell: Sequence[Tensor], z: Tensor, attention: Tensor | None, state: list[Tensor]
) -> list[Tensor]:
    """The new state, from the input's product z."""
    settings, h = plan.settings, state[0]
    main, gate = _FUNCTIONS[settings.activation], _FUNCTIONS[settings.gate_activation]
    bias = cell[3] if plan.biased else None
    zh = linear(h, cell[1], bias)
    if settings.cell == "rnn":
        return [main(z + zh)]
    if settings.cell == "lstm":
        input_, forget, candidate, output = (z + zh).chunk(4, -1)
        c = gate(forget) * state[1] + gate(input_) * main(candidate)
        h = gate(output) * main(c)
        return [linear(h, cell[-1]) if plan.projected else h, c]
    ours, theirs = z.chunk(3, -1), zh.chunk(3, -1)
    update, reset = (gate(ours[place] + theirs[place]) for place in plan.order[:2])
    late = linear(reset * h, cell[1], bias).chunk(3, -1)[2] if settings.early_gates == 2 else None
    candidate = main(ours[2] + (reset * theirs[2] if late is None else late))
    keep = update if attention is None else (1 - attention) * update
    return [keep * h + (1 - keep) * candidate]
