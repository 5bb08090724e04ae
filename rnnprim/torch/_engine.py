"""Packs PyTorch's weights, runs the core on its tensors in place, and gives autograd gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.base import targets
from .._core.product.matrix import Matrix
from .._core.pytorch import private
from .._core.pytorch.tensors import array_of
from .._core.rnn.network import Network
from .._network.rnn import RNN
from .._runtime.checks import Array
from . import _unfused
from ._autograd import (
    blank_ticket,
    gradients_in_torch,
    issue_ticket,
    needs_gradients,
    needs_torchs_backward,
    redeem_ticket,
    within_torchs_threads,
)
from ._dynamo import outside_graphs
from ._plan import PRECISIONS, Plan


def run(plan: Plan, net: Network | None, *tensors: Any) -> Sequence[Tensor]:
    """Gives y, h and, for an LSTM, c. Without `net`, it packs the weights for this call."""
    if needs_gradients(tensors):
        return _recur(plan, net, *tensors)  # type: ignore[no-any-return]
    return forward(plan, net, False, *tensors)[0]


def _floats(tensor: Tensor | None) -> Any:
    return None if tensor is None else array_of(tensor.float())


def _tensor(array: Array, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if dtype is torch.float32 else tensor.to(dtype)


def _matrices(
    plan: Plan,
    target: targets.Target,
    cell: Sequence[Tensor],
    *,
    backward: bool = False,
    with_input: bool = True,
    transient: bool = True,
) -> tuple[Matrix | None, ...]:
    """The core's input, recurrent, late and projection matrices."""

    def pack(weight: Tensor, count: int, places: Sequence[int]) -> Matrix:
        gates = array_of(weight).reshape(count, -1, weight.shape[1])
        gates = gates if backward else gates.swapaxes(1, 2)
        views = [gates[place] for place in places]
        return Matrix(target, PRECISIONS[plan.dtype], views, stacked=backward, transient=transient)

    order, early = plan.order, plan.settings.early_gates
    return (
        pack(cell[0], len(order), order) if with_input else None,
        pack(cell[1], len(order), order[:early]),
        pack(cell[1], len(order), order[early:]) if order[early:] else None,
        pack(cell[-1], 1, (0,)) if plan.projected else None,
    )


def _bias(plan: Plan, cell: Sequence[Tensor]) -> Array | None:
    """The sum of the two biases, except that those of a GRU's candidate may stay apart."""
    if not plan.biased:
        return None
    input_, recurrent = (_floats(side).reshape(len(plan.order), -1) for side in cell[2:4])
    total: Array = input_ + recurrent
    if plan.settings.bias_rows == len(total):
        return total
    return np.array((total[plan.order[0]], total[plan.order[1]], input_[2], recurrent[2]))


def _network(plan: Plan, layers: Sequence[Any]) -> Network:
    net = Network()
    net._set_up(plan.settings, list(layers))
    return net


@within_torchs_threads
def pack(plan: Plan, weights: Sequence[Tensor], precision: Any) -> Network:
    """A network to keep, in one of `astype`'s precisions, or else in the plan's."""
    settings, cells, target = plan.settings, plan.cells(weights), targets.active()
    if precision is None:
        matrices = [_matrices(plan, target, cell, transient=False) for cell in cells]
        return _network(
            plan, [(m, _bias(plan, c), None) for m, c in zip(matrices, cells, strict=True)]
        )

    def by_layer(read: Callable[[Sequence[Tensor]], Any]) -> list[Array]:
        firsts = range(0, len(cells), settings.directions)
        return [np.array([read(c) for c in cells[k : k + settings.directions]]) for k in firsts]

    def gates(weight: Tensor) -> Any:
        return _floats(weight).T.reshape(weight.shape[1], len(plan.order), -1)[:, plan.order]

    return RNN(
        settings.cell,
        by_layer(lambda cell: gates(cell[0])),
        by_layer(lambda cell: gates(cell[1])),
        by_layer(lambda cell: _bias(plan, cell)) if plan.biased else None,
        weights_projection=by_layer(lambda cell: _floats(cell[-1]).T) if plan.projected else None,
        direction=settings.direction,
        activation=settings.activation,
        gate_activation=settings.gate_activation,
    ).astype(precision)


@within_torchs_threads
def forward(
    plan: Plan,
    net: Network | None,
    trains: bool,
    x: Tensor,
    attention: Any,
    h: Any,
    c: Any,
    *weights: Tensor,
) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """Gives the results and, if it `trains`, a ticket."""
    is_lstm, target, layers = plan.settings.cell == "lstm", targets.active(), []
    if net is None:
        layers = [
            (_matrices(plan, target, cell), _bias(plan, cell), None) for cell in plan.cells(weights)
        ]
        net = _network(plan, layers)
    width = weights[1].shape[1] * plan.settings.directions
    y = x.new_empty((*x.shape[:-1], width), dtype=plan.h_dtype)
    _, final, recording = net._run(
        array_of(x),
        (_floats(h), _floats(c)) if is_lstm else _floats(h),
        lengths=None if plan.lengths is None else plan.lengths.numpy(),
        attention=array_of(attention),
        reset=None if plan.reset is None else plan.reset.numpy(),
        out=array_of(y),
        trains=trains,
        packed=plan.packed,
        keeps_x=False,
    )
    for matrices, _, _ in layers:  # or a loop of short calls would hold a copy for each
        for matrix in filter(None, matrices):
            matrix.release()
    results = y, *map(_tensor, final if is_lstm else [final], (plan.h_dtype, plan.c_dtype))
    return results, issue_ticket((recording, target)) if trains else None


def _matrix_gradient(sums: Array, order: Sequence[int]) -> Array:
    """(inputs, gates, units) as PyTorch's (gates * units, inputs)."""
    gates = sums.transpose(1, 2, 0)
    return np.ascontiguousarray(gates[order, ...] if order[0] else gates).reshape(-1, len(sums))


def _weight_gradients(plan: Plan, sums: dict[str, Any]) -> Iterator[Array]:
    order = plan.order
    yield _matrix_gradient(sums["weights_layer"], order)
    yield _matrix_gradient(sums["weights_iter"], order)
    if plan.biased:
        yield sums["bias"].take(order, 0).ravel()
        yield sums["bias"].take((*order[:-1], -1), 0).ravel()
    if plan.projected:
        yield _matrix_gradient(sums["weights_projection"][:, None], (0,))


@within_torchs_threads
def backward(
    plan: Plan,
    ticket: Tensor,
    tensors: Sequence[Any],
    dresults: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The f32 gradient of each of the call's tensors that is wanted."""
    if (left := redeem_ticket(ticket)) is None:
        again: Any = forward(plan, None, True, *tensors)[1]
        left = redeem_ticket(again)
    (recording, target), directions = left, plan.settings.directions
    transposed = [
        _matrices(plan, target, cell, backward=True, with_input=wanted[0] or k >= directions)
        for k, cell in enumerate(plan.cells(tensors[4:]))
    ]
    dy, *dstate = map(array_of, dresults)
    is_lstm = len(dstate) == 2
    dx, first, dattention, sums = recording.backward(
        transposed,
        dy,
        tuple(dstate) if is_lstm else dstate[0],
        wanted[0],
        array_of(tensors[0]),
        by_unit=True,
    )
    gradients = [dx, dattention, *(first if is_lstm else (first, None))]
    for cell in sums:
        gradients += _weight_gradients(plan, cell)
    return [torch.from_numpy(g) if w else None for g, w in zip(gradients, wanted, strict=True)]


class Recurrence(torch.autograd.Function):
    """With a network that is packed already, the gradients are still those of the weights."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, net: Network | None, *tensors: Any) -> tuple[Tensor, ...]:
        results, ticket = forward(plan, net, net is None, *tensors)
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(blank_ticket() if ticket is None else ticket, *tensors)
        return results

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, *dresults: Tensor | None) -> tuple[Tensor | None, ...]:
        (ticket, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if needs_torchs_backward(dresults):
            call = functools.partial(_unfused.run, ctx.plan)
            return None, None, *gradients_in_torch(call, tensors, dresults, wanted)
        return None, None, *backward(ctx.plan, ticket, tensors, dresults, wanted)


_recur = private.apply_directly(Recurrence)
