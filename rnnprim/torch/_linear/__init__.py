"""The linear recurrences: Mamba's selective scan, and linear attention in its several forms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..._core.pytorch.tensors import is_plain_inference
from . import checks
from .passes import try_forward
from .running import run


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
) -> Any:
    """Mamba's recurrence, with the arguments of `mamba_ssm`'s `selective_scan_fn`.

    With d = delta + delta_bias, through softplus if asked, each step is

        h = exp(d A) h + d u B        y = (h · C + D u) silu(z)

    u, delta and z are (N, channels, T), A is (channels, S), and D and delta_bias are (channels,).
    B and C are (N, S, T), (N, groups, S, T) or (channels, S). The state h is (N, channels, S).
    Gives y in u's type, or with `return_last_state` (y, h), where h is float32.
    """
    tensors = u, delta, A, B, C, D, z, delta_bias, initial_state
    softplus = checks.flag("delta_softplus", delta_softplus)
    gives_state = checks.flag("return_last_state", return_last_state)
    results: Sequence[Tensor] | None = None
    if not is_compiling() and is_plain_inference(tensors):
        results = try_forward("scan", tensors, softplus, False)
    if results is None:
        checks.check_scan(*tensors)
        results = run("scan", tensors, float(softplus))
    return (results[0], results[1]) if gives_state else results[0]


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The recurrence of Mamba-2, RetNet, gated linear attention, DeltaNet and Gated DeltaNet.

        S = exp(decay) S      w = v, or beta (v - Sᵀk)      S = S + k wᵀ      o = scale Sᵀq

    q and k are (N, T, H, dk), v is (N, T, H, dv), and the state S is (N, H, dk, dv). q and k may
    have fewer heads, each shared by a run of v's. `decay` is (N, T, H) or (N, T, H, dk), `beta` is
    (N, T, H), and `scale` is 1/√dk by default. Gives o in v's type, and the last S in float32.
    """
    tensors = q, k, v, decay, beta, initial_state
    scale = None if scale is None else checks.number("scale", scale)
    results: Sequence[Tensor] | None = None
    if not is_compiling() and is_plain_inference(tensors):
        results = try_forward("attention", tensors, scale, False)
    if results is None:
        checks.check_attention(*tensors)
        results = run("attention", tensors, scale)
    return results[0], results[1]
