"""The recurrences in PyTorch's own operators, for what the kernels do not take: float64, second
derivatives, `torch.func` and tracers, and empty tensors. Autocast changes none of these operators.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _widened(tensors: Sequence[Tensor | None]) -> list[Any]:
    is_double = any(t is not None and t.dtype is torch.float64 for t in tensors)
    dtype = torch.float64 if is_double else torch.float32
    return [None if t is None else t.to(dtype) for t in tensors]


def _shared_out(x: Tensor, axis: int, count: int) -> Tensor:
    """Each group or head, repeated for its run."""
    return x if x.shape[axis] == count else x.repeat_interleave(count // x.shape[axis], axis)


def _by_steps(factor: Tensor, channels: int, steps: int) -> Sequence[Tensor]:
    """B or C at each step, in a shape that broadcasts to the state's."""
    if factor.ndim == 2:
        return [factor] * steps
    return (factor[:, None] if factor.ndim == 3 else _shared_out(factor, 1, channels)).unbind(3)


def scan(tensors: Sequence[Any], softplus: float | None) -> list[Tensor]:
    u, d, A, B, C, D, z, bias, first = _widened(tensors)
    rows, channels, steps = u.shape
    d = d if bias is None else d + bias[:, None]
    d = F.softplus(d, threshold=40) if softplus else d
    A = A.clamp(min=torch.finfo(A.dtype).min)  # or minus infinity would give d a gradient of NaN
    h, ys = u.new_zeros(rows, *A.shape) if first is None else first.clone(), []
    factors = (_by_steps(factor, channels, steps) for factor in (B, C))
    for d_t, u_t, b, c in zip(
        d[..., None].unbind(2), u[..., None].unbind(2), *factors, strict=True
    ):
        h = torch.exp(d_t * A) * h + d_t * u_t * b
        ys.append((h * c).sum(2))
    y = torch.stack(ys, 2) if ys else u * d
    y = y if D is None else y + D[:, None] * u
    y = y if z is None else y * F.silu(z)
    return [y.to(tensors[0].dtype), h]


def attention(tensors: Sequence[Any], scale: float | None) -> list[Tensor]:
    q, k, v, decay, beta, first = _widened(tensors)
    (rows, steps, heads, columns), keys = v.shape, q.shape[3]
    q, k = _shared_out(q, 2, heads), _shared_out(k, 2, heads)
    S, outputs = v.new_zeros(rows, heads, keys, columns) if first is None else first.clone(), []
    if decay is not None and decay.ndim == 3:
        decay = decay[..., None]
    parts = ([None] * steps if x is None else x[..., None].unbind(1) for x in (q, k, decay, beta))
    for w, q_t, k_t, decay_t, beta_t in zip(v.unbind(1), *parts, strict=True):
        if decay_t is not None:
            S = decay_t.exp() * S
        if beta_t is not None:
            w = beta_t * (w - (S * k_t).sum(2))
        S = S + k_t * w[:, :, None]
        outputs.append((S * q_t).sum(2))
    o = torch.stack(outputs, 1) if outputs else v
    o = o * (max(keys, 1) ** -0.5 if scale is None else scale)
    return [o.to(tensors[2].dtype), S]
