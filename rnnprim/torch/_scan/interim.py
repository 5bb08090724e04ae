"""What `Scan` needs of the drop-ins' helpers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..._core.pytorch.tensors import array_of
from .._engine import within_torchs_threads

__all__ = ["array_of", "within_torchs_threads"]


def transform_in_force() -> str | None:
    if torch._C._get_tracing_state() is not None or torch._C._len_torch_dispatch_stack():
        return "a tracer"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func"
    return None


def gradients_by_torch(call: Any, tensors: Any, dresults: Any, wanted: Any) -> list[Any]:
    with torch.enable_grad():
        views = [t.view_as(t) for t in tensors]
        pairs = [(r, d) for r, d in zip(call(*views), dresults, strict=True) if d is not None]
    inputs = [view for view, wants in zip(views, wanted, strict=True) if wants]
    outputs, douts = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    found = iter(torch.autograd.grad(outputs, inputs, douts, create_graph=True, allow_unused=True))
    return [next(found) if wants else None for wants in wanted]


def _read_reset(given: Any, shape: Any) -> Tensor:
    return torch.as_tensor(given, dtype=torch.bool).clone().view(shape)


def _read_lengths(given: Any, steps: int, rows: int, batched: bool) -> Tensor:
    return torch.as_tensor(given).clone().view(rows)
