"""Runs the core on PyTorch's tensors, in place, and gives autograd its gradients.

A write through a parameter's `.data` leaves no trace, so every call packs the weights anew.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .._core.base import targets, team
from .._core.base.arrays import BF16
from .._core.product.matrix import Matrix
from .._core.rnn.network import Network
from .._core.rnn.tape import Recording
from .._network.settings import Settings
from .._runtime.checks import Array
from ..formats._torch import CELLS

PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}

_Result = TypeVar("_Result")


class Plan(NamedTuple):
    """Everything about a call but its tensors.

    Those travel as x, attention, h, c, each but x possibly None, and then for each direction of
    each layer weight_ih, weight_hh, the two biases if `biased`, and weight_hr if `projected`.
    """

    settings: Settings
    biased: bool
    projected: bool
    precision: str
    h_dtype: torch.dtype  # of y too
    c_dtype: torch.dtype
    target: targets.Target
    lengths: Array | None  # if x is a PackedSequence's data

    @property
    def gate_order(self) -> tuple[int, ...]:
        """The place in PyTorch of each of the core's gates, and also the other way round."""
        return CELLS[self.settings.gates][1]

    def cells(self, weights: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        count = 2 + 2 * self.biased + self.projected
        return (weights[first : first + count] for first in range(0, len(weights), count))


def run(plan: Plan, *tensors: Any) -> tuple[Tensor, ...]:
    """Gives y, h and, for an LSTM, c."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return tuple(Recurrence.apply(plan, *tensors))  # type: ignore[no-untyped-call]
    return _forward(plan, False, *tensors)[0]


def _within_torchs_threads(function: Callable[..., _Result]) -> Callable[..., _Result]:
    def limited(*arguments: Any) -> _Result:
        before = team.swap_caller_limit(torch.get_num_threads())
        try:
            return function(*arguments)
        finally:
            team.swap_caller_limit(before)

    return limited


class _Export:
    """Lends a tensor to NumPy. `Tensor.numpy` would forbid its owner ever to resize it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self.tensor)


def _in_memory(tensor: Tensor) -> Tensor:
    """PyTorch can mark a tensor as zero or as negated, without writing those values."""
    return tensor.clone() if tensor._is_zerotensor() or tensor.is_neg() else tensor


def _view(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    tensor = _in_memory(tensor)
    if tensor.dtype is torch.bfloat16:
        return np.from_dlpack(_Export(tensor.view(torch.int16))).view(BF16)
    return np.from_dlpack(_Export(tensor))


def _floats(tensor: Tensor | None) -> Any:
    return None if tensor is None else _view(tensor.float())


def _tensor(array: Array, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if dtype is torch.float32 else tensor.to(dtype)


def _pack(plan: Plan, weight: Tensor, order: Sequence[int], backward: bool) -> Matrix:
    gates = _view(weight).reshape(len(order), -1, weight.shape[1])
    gates = gates if backward else gates.swapaxes(1, 2)
    views = [gates[place] for place in order]
    return Matrix(plan.target, plan.precision, views, stacked=backward, transient=True)


def _matrices(
    plan: Plan, cell: Sequence[Tensor], *, backward: bool, with_input: bool = True
) -> tuple[Matrix | None, ...]:
    order = plan.gate_order
    return (
        _pack(plan, cell[0], order, backward) if with_input else None,
        _pack(plan, cell[1], order, backward),
        None,
        _pack(plan, cell[-1], (0,), backward) if plan.projected else None,
    )


def _bias(plan: Plan, cell: Sequence[Tensor]) -> Array | None:
    """The sum of the two biases, except that those of a GRU's candidate stay apart."""
    if not plan.biased:
        return None
    input_, recurrent = (_floats(side).reshape(plan.settings.gates, -1) for side in cell[2:4])
    total: Array = input_ + recurrent
    return np.array((total[1], total[0], input_[2], recurrent[2])) if len(total) == 3 else total


@_within_torchs_threads
def _forward(
    plan: Plan, trains: bool, x: Tensor, attention: Any, h: Any, c: Any, *weights: Tensor
) -> tuple[tuple[Tensor, ...], Recording]:
    is_lstm, cells = plan.settings.cell == "lstm", list(plan.cells(weights))
    layers = [(_matrices(plan, cell, backward=False), _bias(plan, cell), None) for cell in cells]
    net = Network()
    net._set_up(plan.settings, layers)
    width = weights[1].shape[1] * plan.settings.directions
    y = x.new_empty((*x.shape[:-1], width), dtype=plan.h_dtype)
    out = y.view(torch.int16).numpy().view(BF16) if y.dtype is torch.bfloat16 else y.numpy()
    _, final, recording = net._run(
        _view(x),
        (_floats(h), _floats(c)) if is_lstm else _floats(h),
        lengths=plan.lengths,
        attention=_view(attention),
        out=out,
        trains=trains,
        packed=plan.lengths is not None,
        keeps_x=False,
    )
    for matrices, _, _ in layers:  # or a loop of short calls would hold a copy for each
        for matrix in filter(None, matrices):
            matrix.release()
    state = map(_tensor, final if is_lstm else [final], (plan.h_dtype, plan.c_dtype))
    return (y, *state), recording


def _matrix_gradient(sums: Array, order: Sequence[int]) -> Array:
    """(inputs, gates, units) as PyTorch's (gates * units, inputs)."""
    gates = sums.transpose(1, 2, 0)
    if order[0]:
        return np.concatenate([gates[gate] for gate in order])
    return np.ascontiguousarray(gates).reshape(-1, len(sums))


def _weight_gradients(plan: Plan, sums: dict[str, Any]) -> Iterator[Array]:
    order = plan.gate_order
    yield _matrix_gradient(sums["weights_layer"], order)
    yield _matrix_gradient(sums["weights_iter"], order)
    if plan.biased:
        rows = sums["bias"]
        yield np.concatenate([rows[gate] for gate in order])
        yield np.concatenate([*(rows[gate] for gate in order[:-1]), rows[-1]])
    if plan.projected:
        yield _matrix_gradient(sums["weights_projection"][:, None], (0,))


class _Ticket(np.ndarray[Any, Any]):
    """A number that keeps a recording alive, and by which backward finds it.

    It is saved as a tensor, so the recording goes when autograd frees the graph's buffers or a
    checkpoint drops them, and stays under `retain_graph`.
    """

    recording: Recording


_tickets: weakref.WeakValueDictionary[int, _Ticket] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _ticket_for(recording: Recording) -> Tensor:
    ticket, number = _Ticket(1, np.int64), next(_numbers)
    ticket[0], ticket.recording, _tickets[number] = number, recording, ticket
    return torch.from_numpy(ticket)


@_within_torchs_threads
def _backward(ctx: Any, saved: Sequence[Any], dy: Any, *dstate: Any) -> list[Tensor | None]:
    plan, wanted = ctx.plan, ctx.needs_input_grad[1:]
    number, *tensors = saved
    ticket = _tickets.get(number.item())  # gone if a saved-tensor hook kept only a copy
    recording = _forward(plan, True, *tensors)[1] if ticket is None else ticket.recording
    transposed = [
        _matrices(plan, cell, backward=True, with_input=wanted[0] or k >= plan.settings.directions)
        for k, cell in enumerate(plan.cells(tensors[4:]))
    ]
    parts = tuple(map(_view, dstate))
    is_lstm = len(parts) == 2
    dx, first, dattention, sums = recording.backward(
        transposed,
        _view(dy),
        parts if is_lstm else parts[0],
        wanted[0],
        _view(tensors[0]),
        by_unit=True,
    )
    gradients = [dx, dattention, *(first if is_lstm else (first, None))]
    for cell in sums:
        gradients += _weight_gradients(plan, cell)
    return [torch.from_numpy(g) if w else None for g, w in zip(gradients, wanted, strict=True)]


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Any) -> tuple[Tensor, ...]:
        results, recording = _forward(plan, True, *tensors)
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(_ticket_for(recording), *tensors)
        return results

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *dresults: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True
            tied = ctx, len(saved), *saved, *dresults
            return None, *FirstDerivative.apply(*tied)  # type: ignore[no-untyped-call]
        return None, *_backward(ctx, saved, *dresults)


class FirstDerivative(torch.autograd.Function):
    """Ties the gradients to all that they depend on, so that no second derivative is silently 0.

    `once_differentiable` ties them only to the incoming gradients.
    """

    @staticmethod
    def forward(ctx: Any, recurrence: Any, count: int, *tensors: Any) -> tuple[Tensor | None, ...]:
        return tuple(_backward(recurrence, tensors[:count], *tensors[count:]))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            "rnnprim.torch has no second derivative; use torch.nn's module for this layer"
        )
