"""Lets a backward pass find what its forward pass left, where only tensors pass between the two.

Autograd saves a ticket like any tensor. So what it stands for goes when autograd frees the graph's
buffers or a checkpoint drops them, and stays under `retain_graph`.
"""

import itertools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor


class _Ticket(np.ndarray[Any, Any]):
    """A number, which keeps its contents alive."""

    contents: Any


_issued: weakref.WeakValueDictionary[int, _Ticket] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def issue(contents: Any) -> Tensor:
    ticket, number = _Ticket(1, np.int64), next(_numbers)
    ticket[0], ticket.contents, _issued[number] = number, contents, ticket
    return torch.from_numpy(ticket)


def redeem(ticket: Tensor) -> Any:
    """Its contents; or None if it is blank, or if a saved-tensor hook kept only a copy of it."""
    return getattr(_issued.get(int(ticket)), "contents", None)


def blank() -> Tensor:
    """Has backward run the forward pass again."""
    return torch.from_numpy(np.array([-1], np.int64))
