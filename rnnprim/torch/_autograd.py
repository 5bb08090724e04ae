"""What the layers, `scan` and the linear recurrences share in working under PyTorch's autograd."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._core.base import team
from .._core.pytorch.tensors import in_memory, transform_in_force

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def needs_gradients(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def within_torchs_threads(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    def limited(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        before = team.swap_caller_limit(torch.get_num_threads())
        try:
            return function(*arguments, **keywords)
        finally:
            team.swap_caller_limit(before)

    return limited


class _Ticket(np.ndarray[Any, Any]):
    """A number, which keeps its contents alive."""

    contents: object


_tickets: dict[int, weakref.ref[_Ticket]] = {}
_numbers = itertools.count()


def issue_ticket(contents: object) -> Tensor:
    """Lets a backward pass find what its forward pass left, where only tensors pass between them.

    Autograd saves a ticket like any tensor. So its contents go when autograd frees the graph's
    buffers or a checkpoint drops them, and stay under `retain_graph`.
    """
    ticket, number = _Ticket(1, np.int64), next(_numbers)
    ticket[0], ticket.contents = number, contents
    _tickets[number] = weakref.ref(ticket, functools.partial(_tickets.pop, number))
    return torch.from_numpy(ticket)


def redeem_ticket(ticket: Tensor) -> Any:
    """Its contents; or None if it is blank, or if a saved-tensor hook kept only a copy of it."""
    reference = _tickets.get(int(ticket))
    found = None if reference is None else reference()
    return None if found is None else found.contents


def blank_ticket() -> Tensor:
    """Has backward run the forward pass again."""
    return torch.from_numpy(np.array([-1], np.int64))


def needs_torchs_backward(dresults: Sequence[Tensor | None]) -> bool:
    """Whether a backward pass is itself recorded, traced or batched, which the core cannot be."""
    return (
        torch.is_grad_enabled()
        or transform_in_force() is not None
        or any(each is not None and in_memory(each) is None for each in dresults)
    )


def gradients_in_torch(
    call: Callable[..., Sequence[Tensor]],
    tensors: Sequence[Tensor | None],
    dresults: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Makes the call again, in f32, and lets PyTorch differentiate it."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Fresh views give partial derivatives, although one tensor may be computed from another.
        views = [None if t is None else t.view_as(t) for t in tensors]
        results = call(*(None if t is None else t.float() for t in views))
        pairs = [(r, d) for r, d in zip(results, dresults, strict=True) if d is not None]
        pairs = [(r.reshape(d.shape), d.float()) for r, d in pairs if r.requires_grad]
    inputs: Any = [view for view, wants in zip(views, wanted, strict=True) if wants]
    if not pairs or not inputs:
        return [None] * len(tensors)
    outputs, douts = zip(*pairs, strict=True)
    found = iter(
        torch.autograd.grad(outputs, inputs, douts, create_graph=is_recorded, allow_unused=True)
    )
    return [next(found) if wants else None for wants in wanted]
