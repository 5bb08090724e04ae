"""Checks a module's call, and handles its layouts, its dtypes and dropout."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence

from .._core.base import targets
from .._network.settings import GATES, Settings
from ._engine import PRECISIONS, Plan, run

_PLAIN = (Tensor, nn.Parameter)
# PyTorch's unfused loop reads the weights where they lie. Packing them first pays off with more
# rows in all than this, or after a step for every so many units, or after so many steps at most.
_SHORT_ROWS, _UNITS_PER_STEP, _SHORT_STEPS = 32, 96, 4


class UnsupportedError(ValueError):
    """The core cannot run this call. PyTorch either can, or has its own error for it."""


def is_short(module: nn.RNNBase, input: Any) -> bool:
    """Whether PyTorch finishes this call in less time than packing the weights would take."""
    if module.mode == "LSTM" and not module.proj_size:  # its fused LSTM packs them too
        return False
    if type(input) is not Tensor or input.ndim < 2 or input.dtype is not torch.float32:
        return False
    steps = input.shape[module.batch_first and input.ndim == 3]
    return (
        steps <= min(module.hidden_size // _UNITS_PER_STEP, _SHORT_STEPS)
        and input.numel() <= _SHORT_ROWS * module.input_size
        and not torch.is_autocast_enabled("cpu")
    )


def call(module: nn.RNNBase, cell: str, input: Any, hx: Any, attention: Any = None) -> Any:
    """What `module.forward` returns. Nothing has run when it raises `UnsupportedError`."""
    if (
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    ):
        raise UnsupportedError("the core cannot run under tracing, torch.func or forward-mode AD")
    packed = isinstance(input, PackedSequence)
    x, directions = input.data if packed else input, 1 + bool(module.bidirectional)
    module._update_flat_weights()
    weights: list[Any] = module._flat_weights
    if len(weights) != len(module._flat_weights_names):
        raise UnsupportedError("_flat_weights does not have a tensor for each weight")
    autocast = torch.is_autocast_enabled("cpu")
    dtype = None if autocast else getattr(weights[0], "dtype", None)
    _check("input", x, dtype)
    if x.ndim not in ((2,) if packed else (2, 3)) or x.shape[-1] != module.input_size:
        raise UnsupportedError(
            f"input has shape {tuple(x.shape)}; expected 2 or 3 axes, with {module.input_size} "
            "channels"
        )
    if not x.numel():
        raise UnsupportedError(f"input has shape {tuple(x.shape)}; expected no empty axis")
    if attention is not None:
        _check("attention", attention, dtype, (*x.shape[:-1], 1))
    flipped = module.batch_first and x.ndim == 3
    if flipped:
        x, attention = x.transpose(0, 1), None if attention is None else attention.transpose(0, 1)

    lengths, batch = None, x.shape[1:-1]
    if packed:
        sizes = input.batch_sizes.numpy()
        lengths, batch = np.searchsorted(-sizes, -np.arange(sizes[0])), (int(sizes[0]),)
    state = _checked_state(module, hx, dtype, (module.num_layers * directions, *batch))
    if packed and hx is not None:
        state = _permuted(state, input.sorted_indices)
    hidden, projected = module.hidden_size, module.proj_size
    shapes = _weight_shapes(
        cell, module.input_size, hidden, projected, module.num_layers, directions, bool(module.bias)
    )
    for name, weight, shape in zip(module._flat_weights_names, weights, shapes, strict=True):
        _check(name, weight, dtype, shape)

    products = h_dtype = c_dtype = x.dtype
    if autocast:
        products = h_dtype = c_dtype = torch.get_autocast_dtype("cpu")
        # Outside its fused LSTM, PyTorch blends a gated state in that state's own type.
        if cell.endswith("gru") or (cell == "lstm" and (packed or projected)):
            c_dtype = torch.promote_types(products, (state or [x])[-1].dtype)
            h_dtype = products if projected else c_dtype
    direction = "concat" if directions == 2 else "left2right"
    activation = "relu" if module.mode == "RNN_RELU" else "tanh"
    settings, precision = Settings(cell, direction, "joined", activation), PRECISIONS[products]
    plan = Plan(
        settings,
        bool(module.bias),
        projected > 0,
        precision,
        h_dtype,
        c_dtype,
        targets.active(),
        lengths,
    )
    if module.training and module.dropout and module.num_layers > 1:
        y, *state = _run_with_dropout(module, plan, x, attention, state, weights)
    else:
        y, *state = run(plan, x, attention, *(*state, None, None)[:2], *weights)

    if packed:
        state = _permuted(state, input.unsorted_indices)
    output = PackedSequence(y, *input[1:]) if packed else y.transpose(0, 1) if flipped else y
    return output, tuple(state) if cell == "lstm" else state[0]


def _check(name: str, tensor: Any, dtype: Any, shape: tuple[int, ...] | None = None) -> None:
    if type(tensor) not in _PLAIN:
        raise UnsupportedError(f"{name} is a {type(tensor).__name__}; expected a plain Tensor")
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        raise UnsupportedError(
            f"{name} must be a dense tensor on the CPU; it is on {tensor.device}"
        )
    if tensor.dtype not in PRECISIONS:
        raise UnsupportedError(f"{name} is {tensor.dtype}; expected float32, bfloat16 or float16")
    if dtype is not None and tensor.dtype is not dtype:
        raise UnsupportedError(f"{name} is {tensor.dtype}; expected the weights' {dtype}")
    if shape is not None and tensor.shape != shape:
        raise UnsupportedError(f"{name} has shape {tuple(tensor.shape)}; expected {shape}")


def _checked_state(module: nn.RNNBase, hx: Any, dtype: Any, axes: tuple[int, ...]) -> list[Tensor]:
    """[], [h] or [h, c]."""
    if hx is None:
        return []
    if module.mode != "LSTM":
        _check("hx", hx, dtype, (*axes, module.hidden_size))
        return [hx]
    if not isinstance(hx, tuple | list) or len(hx) != 2:
        raise UnsupportedError("hx must be the tuple (h, c)")
    _check("h", hx[0], dtype, (*axes, module.proj_size or module.hidden_size))
    _check("c", hx[1], dtype, (*axes, module.hidden_size))
    return list(hx)


def _permuted(state: list[Tensor], rows: Tensor | None) -> list[Tensor]:
    return state if rows is None else [part.index_select(1, rows) for part in state]


@functools.lru_cache(256)
def _weight_shapes(
    cell: str, inputs: int, hidden: int, projected: int, layers: int, directions: int, bias: bool
) -> list[tuple[int, ...]]:
    """The core trusts its matrices to fit each other, but a parameter can be replaced by any."""
    rows, outputs = GATES[cell] * hidden, projected or hidden
    rest = [(rows, outputs), *[(rows,)] * (2 * bias), *[(outputs, hidden)] * bool(projected)]
    widths = [inputs] * directions + [outputs * directions] * directions * (layers - 1)
    return [shape for width in widths for shape in [(rows, width), *rest]]


def _run_with_dropout(
    module: nn.RNNBase,
    plan: Plan,
    x: Tensor,
    attention: Tensor | None,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
) -> list[Tensor]:
    """Layer by layer, with the masks that torch.nn draws from the same seed."""
    count, directions = len(weights) // module.num_layers, plan.settings.directions
    finals = []
    for layer in range(module.num_layers):
        if layer:
            x = torch.dropout(x, module.dropout, True)
        first = [part[layer * directions : (layer + 1) * directions] for part in state]
        own = weights[layer * count : (layer + 1) * count]
        x, *final = run(plan, x, attention, *(*first, None, None)[:2], *own)
        finals.append(final)
    return [x, *(torch.cat(parts) for parts in zip(*finals, strict=True))]
