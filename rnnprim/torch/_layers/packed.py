"""Runs sequences on packed weights, in PyTorch's own memory, and gives autograd their gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._core.base import targets
from ..._core.pytorch import packing, private
from ..._core.pytorch.tensors import array_of
from ..._core.rnn.network import Network
from ..._network.rnn import RNN
from ..._runtime.checks import Array
from .._autograd import (
    blank_ticket,
    gradients_in_torch,
    issue_ticket,
    needs_gradients,
    needs_torchs_backward,
    redeem_ticket,
    within_torchs_threads,
)
from .._dynamo import outside_graphs
from . import in_torch
from .options import PRECISIONS, CallOptions, Precision


def run(call: CallOptions, kept: Network | None, *tensors: Tensor | None) -> Sequence[Tensor]:
    """Gives y, h and, for an LSTM, c. With no network `kept`, it packs one for this call."""
    if needs_gradients(tensors):
        return _apply(call, kept, *tensors)
    return forward(call, kept, False, tensors)[0]


def _floats(tensor: Tensor) -> Array:
    return array_of(tensor if tensor.dtype is torch.float32 else tensor.float())


def _tensor(array: Array, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if dtype is torch.float32 else tensor.to(dtype)


def _pack_layers(
    call: CallOptions, weights: Sequence[Tensor], target: targets.Target, *, transient: bool
) -> tuple[Network, list[packing.LayerMatrices]]:
    precision, layers = PRECISIONS[call.dtype], []
    for layer in call.by_layer(weights):
        matrices = packing.pack_matrices(call, target, precision, layer, transient=transient)
        layers.append((matrices, packing.joined_bias(call, target, layer), None))
    network = Network()
    network._set_up(call.settings, layers)
    return network, [matrices for matrices, _, _ in layers]


@within_torchs_threads
def pack(call: CallOptions, weights: Sequence[Tensor], precision: Precision | None) -> Network:
    """A network to keep, in one of `astype`'s precisions, or else in the call's."""
    settings, layers, target = call.settings, call.by_layer(weights), targets.active()
    if precision is None:
        return _pack_layers(call, weights, target, transient=False)[0]

    def by_level(read: Callable[[Sequence[Tensor]], Array | None]) -> list[Array]:
        count = settings.directions
        levels = [layers[first : first + count] for first in range(0, len(layers), count)]
        return [np.array([read(layer) for layer in level]) for level in levels]

    def gates(weight: Tensor) -> Array:
        return _floats(weight).T.reshape(weight.shape[1], len(call.order), -1)[:, call.order]

    return RNN(
        settings.cell,
        by_level(lambda layer: gates(layer[0])),
        by_level(lambda layer: gates(layer[1])),
        by_level(functools.partial(packing.joined_bias, call, target)) if call.biased else None,
        weights_projection=by_level(lambda layer: _floats(layer[-1]).T) if call.projected else None,
        direction=settings.direction,
        activation=settings.activation,
        gate_activation=settings.gate_activation,
    ).astype(precision)


@within_torchs_threads
def forward(
    call: CallOptions, network: Network | None, trains: bool, tensors: Sequence[Any]
) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """Gives the results and, if it `trains`, a ticket. `CallOptions` lists the `tensors`."""
    x, attention, h, c, *weights = tensors
    is_lstm, target = call.settings.cell == "lstm", targets.active()
    transient: list[packing.LayerMatrices] = []
    if network is None:
        network, transient = _pack_layers(call, weights, target, transient=True)
    width = weights[1].shape[1] * call.settings.directions
    y = x.new_empty((*x.shape[:-1], width), dtype=call.h_dtype)
    h, c = None if h is None else _floats(h), None if c is None else _floats(c)
    _, final, recording = network._run(
        array_of(x),
        (h, c) if is_lstm else h,
        lengths=None if call.lengths is None else call.lengths.numpy(),
        attention=array_of(attention),
        reset=None if call.reset is None else call.reset.numpy(),
        out=array_of(y),
        trains=trains,
        packed=call.packed,
        keeps_x=False,
    )
    for matrices in transient:  # or a loop of short calls would hold a copy for each
        for matrix in filter(None, matrices):
            matrix.release()
    results = y, *map(_tensor, final if is_lstm else [final], (call.h_dtype, call.c_dtype))
    return results, issue_ticket((recording, target)) if trains else None


@within_torchs_threads
def backward(
    call: CallOptions,
    ticket: Tensor,
    tensors: Sequence[Any],
    dresults: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The f32 gradient of each of the call's tensors that is wanted."""
    if (left := redeem_ticket(ticket)) is None:
        again = forward(call, None, True, tensors)[1]
        assert again is not None
        left = redeem_ticket(again)
    (recording, target), precision, transposed = left, PRECISIONS[call.dtype], []
    for index, layer in enumerate(call.by_layer(tensors[4:])):
        gives_dx = wanted[0] or index >= call.settings.directions
        transposed.append(
            packing.pack_matrices(
                call, target, precision, layer, for_backward=True, with_input=gives_dx
            )
        )
    dy, *dstate = [array_of(each) for each in dresults]
    is_lstm = len(dstate) == 2
    dx, first, dattention, totals = recording.backward(
        transposed,
        dy,
        tuple(dstate) if is_lstm else dstate[0],
        wanted[0],
        array_of(tensors[0]),
        by_unit=True,
    )
    gradients = [dx, dattention, *(first if is_lstm else (first, None))]
    gradients += packing.weight_gradients(call, totals)
    return [torch.from_numpy(g) if w else None for g, w in zip(gradients, wanted, strict=True)]


class PackedRecurrence(torch.autograd.Function):
    """With a network that is kept, the gradients are still those of the weights."""

    @staticmethod
    def forward(
        ctx: Any, call: CallOptions, kept: Network | None, *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        results, ticket = forward(call, kept, kept is None, tensors)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(blank_ticket() if ticket is None else ticket, *tensors)
        return results

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, *dresults: Tensor | None) -> tuple[Tensor | None, ...]:
        (ticket, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if needs_torchs_backward(dresults):
            again = functools.partial(in_torch.run, ctx.call)
            return None, None, *gradients_in_torch(again, tensors, dresults, wanted)
        return None, None, *backward(ctx.call, ticket, tensors, dresults, wanted)


_apply: Callable[..., Sequence[Tensor]] = private.apply_directly(PackedRecurrence)
