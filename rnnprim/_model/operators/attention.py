"""Attention over several heads: the standard operator, and the two of ONNX Runtime's optimizers.

Heads are laid out as (batch, heads, steps, width).
"""

import functools
from typing import Any, Literal

import numpy as np

from ..._graph import constant, matmul, positions
from ..._graph.composites import softmax
from ..scope import Value
from .indexing import Gather
from .table import Flag, Ints, as_float, define, plus

_LOWEST = float(np.finfo(np.float32).min)


def _heads(x: Value, count: int) -> Value:
    """From (batch, steps, heads * width), unless it has its heads already."""
    if x.ndim == 4:
        return constant(x)
    if x.ndim != 3 or count < 1 or x.shape[2] % count:
        raise ValueError(f"an array of shape {x.shape} does not hold {count} heads")
    return constant(x).reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def _joined(x: Value) -> Value:
    batch, heads, steps, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, steps, heads * width)


def _after(past: Value | None, x: Value) -> Value:
    return x if past is None else np.concatenate([past, x], 2)


def _by_head(a: Value, b: Value) -> Value:
    """a @ b, where a run of a's heads shares each of b's."""
    batch, heads, steps, width = a.shape
    if heads % b.shape[1]:
        raise ValueError(f"{heads} heads of queries cannot share {b.shape[1]} of keys or values")
    rows = a.reshape(batch, b.shape[1], heads // b.shape[1] * steps, width)
    return matmul(rows, b).reshape(batch, heads, steps, b.shape[3])


def _scores(q: Value, k: Value, scale: float | None) -> Value:
    factor = 1 / np.sqrt(as_float(q.shape[3])) if scale is None else scale
    return _by_head(q * factor, k.swapaxes(2, 3))


def _ahead(scores: Value, first: Any) -> Value:
    """How far each key lies after each query, if the first query is at this key."""
    return positions(scores.shape[3]) - (positions(scores.shape[2])[:, None] + first)


@define(outputs=4, since=23)
def Attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    /,
    *,
    is_causal: Flag = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: Literal[1, 10, 16] = 1,
) -> list[Value]:
    """A query that may see no key gives zeros.

    As in ONNX Runtime, a single query after a past sees all keys, even if it is causal.
    """
    k, v = _after(past_k, _heads(k, kv_num_heads)), _after(past_v, _heads(v, kv_num_heads))
    scores = _scores(_heads(q, q_num_heads), k, scale)
    capped = softcap * np.tanh(scores / softcap) if softcap > 0 else scores
    first, hidden, biased = 0 if past_k is None else past_k.shape[2], [], capped
    if mask is not None:
        is_boolean = mask.dtype == np.bool_
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[2] - mask.shape[-1])]
        mask = np.pad(constant(mask), widths, constant_values=False if is_boolean else -np.inf)
        hidden.append(~mask if is_boolean else mask == -np.inf)
        biased = capped if is_boolean else capped + mask
    if lengths is not None:
        lengths = constant(lengths).reshape(-1, 1, 1, 1)
        hidden.append(positions(k.shape[2]) >= lengths)
        first = lengths - scores.shape[2]
    if past_k is not None and scores.shape[2] == 1 and past_k.shape[2] > 0:
        is_causal = 0
    if is_causal or right_window_size >= 0:
        hidden.append(_ahead(scores, first) > (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        hidden.append(_ahead(scores, first) < -left_window_size)
    if hidden:
        is_hidden = functools.reduce(np.logical_or, hidden)
        biased = np.where(is_hidden, -np.inf, biased)
        weights = np.where(np.all(is_hidden, -1, keepdims=True), 0, softmax(biased, -1))
    else:
        weights = softmax(biased, -1)
    y = _by_head(weights, v)
    shown = [scores, capped, biased, weights][qk_matmul_output_mode]
    return [_joined(y) if q.ndim == 3 else y, k, v, shown]


def _kept(mask: Value, batch: Any, keys: Any) -> Value:
    """A mask has lengths, or ends and then starts, or a number for each key or each pair."""
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.ndim != 1 or mask.shape[0] not in (batch, 2 * batch):
        raise ValueError(f"a mask of shape {mask.shape} does not fit a batch of {batch}")
    bounds = constant(mask).reshape(-1, batch, 1, 1, 1)
    is_before_end = positions(keys) < bounds[0]
    return is_before_end if bounds.shape[0] == 1 else is_before_end & (positions(keys) >= bounds[1])


def _masked(scores: Value, mask: Value | None, penalty: float, first: Any) -> Value:
    """With a `first` that is not None, as for `_ahead`, only the last query sees later keys."""
    if mask is not None:
        scores = scores + np.where(_kept(mask, scores.shape[0], scores.shape[3]), 0.0, penalty)
    if first is None:
        return scores
    is_early = positions(scores.shape[2])[:, None] < scores.shape[2] - 1
    return np.where((_ahead(scores, first) > 0) & is_early, _LOWEST, scores)


@define("com.microsoft.Attention", outputs=2)
def ProjectedAttention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    /,
    *,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: Flag = 0,
    precision: str,
) -> list[Value]:
    projected = plus(matmul(x, weights, precision), bias)
    widths = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    if len(widths) != 3 or sum(widths) != weights.shape[1]:
        raise ValueError(f"weights of shape {weights.shape} do not have three parts of {widths}")
    q, k, v = (
        _heads(projected[..., sum(widths[:n]) :][..., : widths[n]], num_heads) for n in range(3)
    )
    if past is not None:
        k, v = _after(past[0], k), _after(past[1], v)
    first = k.shape[2] - q.shape[2] if unidirectional else None
    scores = _masked(plus(_scores(q, k, scale or None), score_bias), mask, mask_filter_value, first)
    y = _joined(_by_head(softmax(scores, -1), v))
    return [y, np.stack([k, v])] if k.shape == v.shape else [y]


@define("com.microsoft.MultiHeadAttention", outputs=3)
def MultiHeadAttention(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    /,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> list[Value]:
    """Keys and values that come with their heads have had their bias."""
    if bias is not None:
        width = q.shape[2]
        q = q + bias[:width]
        if k.ndim == 3:
            k, v = k + bias[width : 2 * width], v + bias[2 * width :]
    q, k, v = (_heads(each, num_heads) for each in (q, k, v))
    is_causal = unidirectional and q.shape[2] > 1
    first = (0 if past_k is None else past_k.shape[2]) if is_causal else None
    k, v = _after(past_k, k), _after(past_v, v)
    scores = _masked(plus(_scores(q, k, scale or None), score_bias), mask, mask_filter_value, first)
    return [_joined(_by_head(softmax(scores, -1), v)), k, v]


@define(since=23)
def RotaryEmbedding(
    x: Value,
    cosines: Value,
    sines: Value,
    places: Value | None = None,
    /,
    *,
    interleaved: Flag = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    if places is not None:
        cosines, sines = Gather(cosines, places), Gather(sines, places)
    cosines, sines = (each[:, None, :, : width // 2] for each in (cosines, sines))
    turning = heads[..., :width]
    if interleaved:
        a, b = turning[..., ::2], turning[..., 1::2]
    else:
        a, b = turning[..., : width // 2], turning[..., width // 2 :]
    turned = np.stack([a * cosines - b * sines, a * sines + b * cosines], -1 if interleaved else -2)
    y = np.concatenate([turned.reshape(turning.shape), heads[..., width:]], -1)
    return _joined(y) if x.ndim == 3 else y
