"""A call in PyTorch's operators: for other devices and types, tracers and second derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import hardsigmoid, linear

from .options import GATE_ORDERS, CallOptions

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "logistic": torch.sigmoid,
    "hard_sigmoid_1/6": hardsigmoid,
}
_TorchsLayers = dict[str, Callable[..., Sequence[Tensor]]]
_TORCHS_RNNS: _TorchsLayers = {"tanh": torch.rnn_tanh, "relu": torch.rnn_relu}
_TORCHS_GATED_LAYERS: _TorchsLayers = {"lstm": torch.lstm, "lbr_gru": torch.gru}


def run(
    call: CallOptions,
    x: Tensor,
    attention: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    *weights: Tensor,
) -> list[Tensor]:
    """Gives y, h and, for an LSTM, c."""
    settings, layers, live = call.settings, call.by_layer(weights), None
    if call.lengths is not None:
        lengths = call.lengths.to(x.device)
        steps = int(call.lengths[0]) if call.packed else x.shape[0]
        live = torch.arange(steps, device=x.device)[:, None] < lengths
        x = _padded(call, x, live)
        attention = None if attention is None else _padded(call, attention, live)
    state = [x.new_zeros(len(layers), x.shape[1], weights[1].shape[1]) if h is None else h]
    if settings.cell == "lstm":
        state += [x.new_zeros(*state[0].shape[:2], weights[1].shape[0] // 4) if c is None else c]

    if live is None and call.reset is None and (fused := _torchs_layer(call)):
        levels, both = len(layers) // settings.directions, settings.directions == 2
        options = call.biased, levels, 0.0, torch.is_grad_enabled(), both, False
        return list(fused(x, state if len(state) == 2 else state[0], weights, *options))
    finals = []
    for first in range(0, len(layers), settings.directions):
        ys = []
        for index in range(first, first + settings.directions):
            own = [part[index] for part in state]
            y, own = _scan(call, layers[index], x, attention, own, live, leftwards=index > first)
            ys.append(y)
            finals.append(own)
        x = torch.cat(ys, -1)
    return [x[live] if call.packed else x, *(torch.stack(p) for p in zip(*finals, strict=True))]


def _padded(call: CallOptions, sequence: Tensor, live: Tensor) -> Tensor:
    """With 0 past each row's length, so that no NaN there reaches a gradient."""
    if call.packed:
        return sequence.new_zeros(*live.shape, sequence.shape[1]).index_put((live,), sequence)
    return torch.where(live[..., None], sequence, 0)


def _torchs_layer(call: CallOptions) -> Callable[..., Sequence[Tensor]] | None:
    settings = call.settings
    if settings.cell == "rnn":
        return _TORCHS_RNNS.get(settings.activation)
    if settings.is_standard and call.order == GATE_ORDERS.get(settings.cell):
        return _TORCHS_GATED_LAYERS.get(settings.cell)
    return None


def _scan(
    call: CallOptions,
    layer: Sequence[Tensor],
    x: Tensor,
    attention: Tensor | None,
    state: list[Tensor],
    live: Tensor | None,
    leftwards: bool,
) -> tuple[Tensor, list[Tensor]]:
    drops = None if call.reset is None else call.reset.to(x.device)
    if drops is not None and live is not None:
        drops = drops & live
    if drops is not None and leftwards:  # it leaves a piece after the piece's first step
        drops = torch.cat([drops[1:], torch.zeros_like(drops[:1])])
    products, ys = linear(x, layer[0], layer[2] if call.biased else None).unbind(), []
    for t in range(len(products))[:: -1 if leftwards else 1]:
        if drops is not None:
            state = [torch.where(drops[t, :, None], 0, part) for part in state]
        new = _step(call, layer, products[t], None if attention is None else attention[t], state)
        if live is None:
            state = new
            ys.append(new[0])
        else:
            state = [torch.where(live[t, :, None], a, b) for a, b in zip(new, state, strict=True)]
            ys.append(torch.where(live[t, :, None], new[0], 0))
    return torch.stack(ys[::-1] if leftwards else ys), state


def _step(
    call: CallOptions,
    layer: Sequence[Tensor],
    z: Tensor,
    attention: Tensor | None,
    state: list[Tensor],
) -> list[Tensor]:
    """The new state, from the input's product z."""
    settings, h = call.settings, state[0]
    main, gate = _FUNCTIONS[settings.activation], _FUNCTIONS[settings.gate_activation]
    bias = layer[3] if call.biased else None
    zh = linear(h, layer[1], bias)
    if settings.cell == "rnn":
        return [main(z + zh)]
    if settings.cell == "lstm":
        input_, forget, candidate, output = (z + zh).chunk(4, -1)
        c = gate(forget) * state[1] + gate(input_) * main(candidate)
        h = gate(output) * main(c)
        return [linear(h, layer[-1]) if call.projected else h, c]
    ours, theirs = z.chunk(3, -1), zh.chunk(3, -1)
    update, reset = (gate(ours[place] + theirs[place]) for place in call.order[:2])
    late = linear(reset * h, layer[1], bias).chunk(3, -1)[2] if settings.early_gates == 2 else None
    candidate = main(ours[2] + (reset * theirs[2] if late is None else late))
    keep = update if attention is None else (1 - attention) * update
    return [keep * h + (1 - keep) * candidate]
