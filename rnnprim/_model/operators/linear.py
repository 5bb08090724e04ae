"""The operators of linear recurrent models, as ONNX has them and as ONNX Runtime has."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from ..._graph import Integer, constant, full, linear_attention, logistic, smallest
from ..scope import Value
from .convolutions import Conv
from .table import Flag, define

Rule = Literal["linear", "gated", "delta", "gated_delta"]
Activation = Literal["none", "silu", "swish"]
Gates = tuple[Value | None, Value | None]  # decay and beta
Few = Literal[0, 1, 2, 3, 4, 5, 6, 7, 8]  # steps that a speculative decoder may take back


def _check_shape(name: str, x: Value, *shapes: tuple[Integer, ...]) -> None:
    if x.dtype.kind != "f":
        raise ValueError(f"{name} has type {x.dtype}; expected floats")
    if x.shape not in shapes:
        raise ValueError(f"{name} has shape {x.shape}; expected {' or '.join(map(str, shapes))}")


def _newest(past: Value | None, shape: tuple[Integer, ...], window: int) -> Value | None:
    """The state to start from. In a window of states it is the last."""
    if past is None:
        return None
    _check_shape("past_state", past, (window, *shape) if window else shape)
    return past[-1] if window else past


def _in_window(states: Value, window: int) -> Value:
    """Zeros stand before the states of a call that has too few steps to fill the window."""
    return np.concatenate([full((window - states.shape[0], *states.shape[1:]), 0), states])


def _by_heads(name: str, x: Value, lead: tuple[Integer, ...], heads: Integer) -> Value:
    if x.ndim != 3 or x.shape[:2] != lead or heads < 1 or x.shape[2] < 1 or x.shape[2] % heads:
        raise ValueError(f"{name} has shape {x.shape}; expected {lead} and then {heads} heads")
    _check_shape(name, x, x.shape)
    return constant(x).reshape(*lead, heads, x.shape[2] // heads)


def _gates(rule: Rule, decay: Value | None, beta: Value | None, v: Value, keys: Integer) -> Gates:
    """decay and beta with an axis of heads, or None where the rule has no use for them."""
    lead, heads = v.shape[:2], v.shape[2]
    for name, gate, word in ("decay", decay, "gated"), ("beta", beta, "delta"):
        if gate is None and word in rule:
            raise ValueError(f"update_rule {rule!r} needs the input {name}")
    if "gated" in rule and decay is not None:
        _check_shape("decay", decay, (*lead, heads), (*lead, heads * keys))
        decay = _by_heads("decay", decay, lead, heads)
    if "delta" in rule and beta is not None:
        _check_shape("beta", beta, (*lead, heads), (*lead, 1))
        beta = np.broadcast_to(constant(beta)[..., None], (*lead, heads, 1))
    return decay if "gated" in rule else None, beta if "delta" in rule else None


def _attend(
    q: Value, k: Value, v: Value, gates: Gates, first: Value | None, scale: float, trail: Integer
) -> list[Value]:
    if k.shape[3] != q.shape[3]:
        raise ValueError(f"key has heads of {k.shape[3]} values; expected query's {q.shape[3]}")
    scale = scale or int(q.shape[3]) ** -0.5
    o, *states = linear_attention(q, k, v, *gates, first, scale, trail)
    return [o.reshape(*o.shape[:2], o.shape[2] * o.shape[3]), *states]


def _check_heads(attributes: Mapping[str, Any]) -> None:
    q, kv = attributes["q_num_heads"], attributes["kv_num_heads"]
    if min(q, kv) < 1 or max(q, kv) % min(q, kv):
        raise ValueError(f"of q_num_heads={q} and kv_num_heads={kv}, one must divide the other")


def _check_standard_heads(attributes: Mapping[str, Any]) -> None:
    _check_heads(attributes)
    q, kv = attributes["q_num_heads"], attributes["kv_num_heads"]
    if q < kv:
        raise ValueError(f"q_num_heads={q} is no multiple of kv_num_heads={kv}")
    if (v := attributes.get("v_num_heads", 0)) and (v < 0 or v % kv or q != kv):
        raise ValueError(f"v_num_heads={v} needs equal counts of q and kv heads that divide it")


@define(outputs=3, since=27, check=_check_standard_heads)
def LinearAttention(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    /,
    *,
    chunk_size: int = 64,  # a hint, which changes no result
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    update_rule: Rule = "gated_delta",
    v_num_heads: int = 0,
) -> list[Value]:
    for name, gate, word in ("decay", decay, "gated"), ("beta", beta, "delta"):
        if gate is not None and word not in update_rule:
            raise ValueError(f"update_rule {update_rule!r} takes no input {name}")
    lead, heads = query.shape[:2], v_num_heads or kv_num_heads
    q, k = _by_heads("query", query, lead, q_num_heads), _by_heads("key", key, lead, kv_num_heads)
    v = _by_heads("value", value, lead, heads)
    first = _newest(past, (lead[0], heads, q.shape[3], v.shape[3]), 0)
    return _attend(q, k, v, _gates(update_rule, decay, beta, v, q.shape[3]), first, scale, lead[1])


@define("com.microsoft.LinearAttention", outputs=2, check=_check_heads)
def _runtimes_attention(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    /,
    *,
    chunk_size: int = 64,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    state_window: Few = 0,
    update_rule: Rule = "gated_delta",
) -> list[Value]:
    """The key's width tells how many heads it has, which may be fewer than the value's."""
    lead = query.shape[:2]
    q = _by_heads("query", query, lead, q_num_heads)
    v = _by_heads("value", value, lead, kv_num_heads)
    keys = q.shape[3]
    k = _by_heads("key", key, lead, key.shape[-1] // keys)
    if kv_num_heads % k.shape[2]:
        raise ValueError(f"key has {k.shape[2]} heads; expected a divisor of {kv_num_heads}")
    first = _newest(past, (lead[0], kv_num_heads, keys, v.shape[3]), state_window)
    gates, trail = _gates(update_rule, decay, beta, v, keys), smallest(lead[1], state_window)
    o, last, states = _attend(q, k, v, gates, first, scale, trail)
    if state_window:
        last = _in_window(states.swapaxes(0, 1) if lead[1] else last[None], state_window)
    return [o, last]


def _causal(
    x: Value, w: Value, bias: Value | None, past: Value, activation: Activation, dilation: int
) -> tuple[Value, Value]:
    """The output, and the past followed by x. All have channels first."""
    (_, channels, steps), reach = x.shape, (w.shape[2] - 1) * dilation
    _check_shape("input", x, x.shape)
    _check_shape("weight", w, (channels, 1, w.shape[2]))
    if bias is not None:
        _check_shape("bias", bias, (channels,))
    whole = np.concatenate([constant(past), constant(x)], 2)
    if x.size == 0:
        return x, whole
    read = whole[:, :, past.shape[2] - reach : past.shape[2] + steps]
    y = Conv(read, w, bias, dilations=[dilation], group=int(channels), precision="f32")
    return y if activation == "none" else y * logistic(y), whole


def _reach(w: Value, dilation: int) -> Integer:
    """How many earlier samples an output reads."""
    if w.ndim != 3 or w.shape[2] < 1:
        raise ValueError(f"weight has shape {w.shape}; expected (channels, 1, taps)")
    return (w.shape[2] - 1) * dilation


def _check_convolution(attributes: Mapping[str, Any]) -> None:
    counts = "state_length", "input_channels", "input_channel_offset"
    for name, least in {"dilation": 1, **dict.fromkeys(counts, 0)}.items():
        if attributes.get(name, least) < least:
            raise ValueError(f"{name} is {attributes[name]}; expected {least} or more")
    needs_last = "input_channels", "input_channel_offset", "state_update_capacity"
    for name in needs_last:
        if attributes.get(name) and not attributes.get("channels_last"):
            raise ValueError(f"{name} needs channels_last")


@define("com.microsoft.CausalConvWithState", outputs=3, check=_check_convolution)
def _runtimes_convolution(
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    /,
    *,
    activation: Activation = "none",
    channels_last: Flag = 0,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: Literal[1] = 1,
    state_channels_last: Literal[-1, 0, 1] = -1,
    state_length: int = 0,
    state_update_capacity: Few = 0,
    state_window: Few = 0,
) -> list[Value]:
    """With `channels_last`, the channels may have several axes."""
    if x.ndim < 3 or (x.ndim > 3 and not channels_last):
        raise ValueError(f"input has shape {x.shape}; expected three axes")
    if (length := state_length or _reach(w, dilation)) < _reach(w, dilation):
        raise ValueError(f"state_length is {length}; expected {_reach(w, dilation)} or more")
    x = constant(x) if channels_last else constant(x).swapaxes(1, 2)
    if input_channels or input_channel_offset:
        end = input_channel_offset + input_channels if input_channels else x.shape[-1]
        if x.ndim != 3 or end > x.shape[2]:
            raise ValueError(f"input has shape {x.shape}; expected three axes and {end} channels")
        x = x[:, :, input_channel_offset:end]
    (rows, steps, *axes), channels = x.shape, math.prod(x.shape[2:])
    state_is_last = channels_last if state_channels_last < 0 else state_channels_last
    state_shape = (rows, length, *axes) if state_is_last else (rows, channels, length)
    if (first := _newest(past, state_shape, state_window)) is None:
        first = full(state_shape, 0)
    if state_is_last:
        first = first.reshape(rows, length, channels).swapaxes(1, 2)
    flat = x.reshape(rows, steps, channels)
    y, whole = _causal(flat.swapaxes(1, 2), w, bias, first, activation, dilation)

    def state_after(count: Integer) -> Value:
        state = whole[:, :, count : count + length]
        return state.swapaxes(1, 2).reshape(state_shape) if state_is_last else state

    state = state_after(steps)
    if state_window:
        earlier = [state_after(steps - back) for back in range(1, state_window) if back < steps]
        state = _in_window(np.stack([*reversed(earlier), state]), state_window)
    captured = flat[:, : smallest(steps, state_update_capacity)]
    rest = full((rows, state_update_capacity - captured.shape[1], channels), 0)
    y = y.swapaxes(1, 2).reshape(x.shape) if channels_last else y
    return [y, state, np.concatenate([captured, rest], 1)]


@define(outputs=2, since=27, check=_check_convolution)
def CausalConvWithState(
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    /,
    *,
    activation: Activation = "none",
    dilation: int = 1,
) -> list[Value]:
    return _runtimes_convolution(x, w, bias, past, activation=activation, dilation=dilation)[:2]
