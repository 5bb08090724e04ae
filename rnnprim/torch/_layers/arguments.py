"""Checks a module's arguments, puts them in the core's layout, and puts its results back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..._core.pytorch import private
from ..._core.pytorch.tensors import in_memory
from .._masks import check_shape, read_lengths, read_reset
from .options import GATE_ORDERS, PRECISIONS, CallOptions, ModuleOptions

ReturnedState = Tensor | tuple[Tensor, Tensor]
# What a cell's `forward` gives, or a layer's.
Returned = ReturnedState | tuple[Tensor | PackedSequence, ReturnedState]


class LayerArguments(NamedTuple):
    """As `CallOptions` describes them. `state` is [], [h] or [h, c]."""

    x: Tensor
    attention: Tensor | None
    state: list[Tensor]
    lengths: Tensor | None
    reset: Tensor | None
    packed: bool
    batched: bool


def has_extras(given: LayerArguments) -> bool:
    """Whether PyTorch would have to loop in Python, or over a packed sequence."""
    return given.attention is not None or given.lengths is not None or given.reset is not None


def h_and_c(state: Sequence[Tensor]) -> tuple[Tensor | None, Tensor | None]:
    return (state[0] if len(state) > 0 else None), (state[1] if len(state) > 1 else None)


def obstacle(name: str, tensor: object, dtype: torch.dtype | None = None) -> str | None:
    """Why the core cannot take this tensor, if it cannot."""
    if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
        return f"{name} is a {type(tensor).__name__}"
    if tensor.device.type != "cpu":
        return f"{name} is not on the CPU"
    if tensor.dtype not in PRECISIONS or (dtype is not None and tensor.dtype != dtype):
        return f"{name} is {tensor.dtype}" + ("" if dtype is None else f", and input is {dtype}")
    if not torch.compiler.is_dynamo_compiling() and in_memory(tensor) is None:
        return f"{name} is empty, or is not dense"
    return None


def obstacle_beside_input(given: LayerArguments, weights: Sequence[Tensor]) -> str | None:
    """Why the core cannot take the tensors besides x, if it cannot."""
    dtype = None if torch.is_autocast_enabled("cpu") else given.x.dtype
    attention = [] if given.attention is None else [given.attention]
    for name, tensors in ("attention", attention), ("hx", given.state), ("a weight", weights):
        for tensor in tensors:
            if reason := obstacle(name, tensor, dtype):
                return reason
    for name, table in ("reset", given.reset), ("lengths", given.lengths):
        if table is not None and table.device.type != "cpu":
            return f"{name} is not on the CPU"
    return None


def read(
    module: ModuleOptions, input: Any, hx: Any, attention: Any, reset: object, lengths: object
) -> LayerArguments:
    packed = isinstance(input, PackedSequence) and not module.is_cell
    x = input.data if packed else input
    if not isinstance(x, Tensor):
        raise TypeError(f"input is a {type(x).__name__}; expected a Tensor")
    ranks = (2,) if packed else (1, 2) if module.is_cell else (2, 3)
    if x.ndim not in ranks or x.shape[-1] != module.inputs:
        raise ValueError(
            f"input has shape {tuple(x.shape)}; expected {' or '.join(map(str, ranks))} axes, "
            f"with {module.inputs} channels"
        )
    if attention is not None:
        check_shape("attention", attention, (*x.shape[:-1], 1))
    if packed:
        if reset is not None or lengths is not None:
            raise TypeError("input is a PackedSequence; reset= and lengths= need a padded tensor")
        sizes = input.batch_sizes.numpy()
        steps = torch.from_numpy(np.searchsorted(-sizes, -np.arange(sizes[0])))
        state = _read_state(module, hx, (len(steps),))
        return LayerArguments(
            x, attention, _permuted(state, input.sorted_indices), steps, None, True, True
        )

    batched = x.ndim == ranks[-1]

    def time_first(sequence: Tensor) -> Tensor:
        sequence = sequence[None] if module.is_cell else sequence
        if not batched:
            return sequence[:, None]
        return sequence.transpose(0, 1) if module.batch_first else sequence

    starts = None if reset is None else time_first(read_reset(reset, x.shape[:-1]))
    x = time_first(x)
    if x.shape[0] == 0:
        raise ValueError(f"input has shape {tuple(input.shape)}; expected at least one step")
    ends = None if lengths is None else read_lengths(lengths, x.shape[0], x.shape[1], batched)
    state = _read_state(module, hx, (x.shape[1],) if batched else ())
    state = [part[None] if module.is_cell else part for part in state]
    state = state if batched else [part[:, None] for part in state]
    attention = None if attention is None else time_first(attention)
    return LayerArguments(x, attention, state, ends, starts, False, batched)


def _read_state(module: ModuleOptions, hx: Any, batch: tuple[int, ...]) -> list[Tensor]:
    if hx is None:
        return []
    axes = batch if module.is_cell else (module.levels * module.settings.directions, *batch)
    if module.settings.cell != "lstm":
        check_shape("hx", hx, (*axes, module.hidden))
        return [hx]
    if not isinstance(hx, (tuple, list)) or len(hx) != 2:
        raise TypeError(f"hx is a {type(hx).__name__}; expected the tuple (h, c)")
    check_shape("h", hx[0], (*axes, module.projected or module.hidden))
    check_shape("c", hx[1], (*axes, module.hidden))
    return list(hx)


def with_one_step_reset(
    layer: nn.RNNBase, x: object, hx: Any, reset: object
) -> tuple[object, object]:
    """(hx, reset). One step only needs zeros in its state, and can then take the quickest ways."""
    if not (isinstance(x, Tensor) and isinstance(reset, Tensor) and reset.dtype is torch.bool):
        return hx, reset
    if x.ndim != 3 or x.shape[1 if layer.batch_first else 0] != 1 or reset.shape != x.shape[:2]:
        return hx, reset
    if hx is None:
        return None, None
    is_pair, drops = isinstance(hx, (tuple, list)), reset.reshape(-1, 1)
    parts = hx if is_pair else [hx]
    if layer.bidirectional or not all(_has_rows(part, drops) for part in parts):
        return hx, reset
    parts = [part.masked_fill(drops, 0) for part in parts]
    return (tuple(parts) if is_pair else parts[0]), None


def _has_rows(state: object, drops: Tensor) -> bool:
    if not isinstance(state, Tensor) or state.device != drops.device:
        return False
    return state.ndim == 3 and state.shape[1] == drops.shape[0]


def mistake_in(weights: Sequence[Tensor], module: ModuleOptions, x: Tensor) -> str | None:
    """The core trusts its matrices to fit each other, but a parameter can be replaced by any."""
    shapes = module.weight_shapes()
    if [tuple(w.shape) if isinstance(w, Tensor) else None for w in weights] != shapes:
        return "a weight is missing, or has another shape than the options imply"
    if x.dtype != weights[0].dtype and not private.in_any_autocast():
        return f"input is {x.dtype}; expected the weights' {weights[0].dtype}"
    return None


def _permuted(state: Sequence[Tensor], rows: Tensor | None) -> list[Tensor]:
    return [part if rows is None else part.index_select(1, rows) for part in state]


def call_options(module: ModuleOptions, arguments: LayerArguments) -> CallOptions:
    cell, (x, _, state, lengths, reset, packed, _) = module.settings.cell, arguments
    dtype = h_dtype = c_dtype = x.dtype
    if torch.is_autocast_enabled("cpu"):
        dtype = h_dtype = c_dtype = torch.get_autocast_dtype("cpu")
        # Outside its fused LSTM, PyTorch blends a gated state in that state's own type.
        if cell.endswith("gru") or (
            cell == "lstm" and (packed or module.projected or module.is_cell)
        ):
            c_dtype = torch.promote_types(dtype, (state or [x])[-1].dtype)
            h_dtype = dtype if module.projected else c_dtype
    options = module.settings, GATE_ORDERS[cell], module.biased, module.projected > 0
    return CallOptions(*options, dtype, h_dtype, c_dtype, packed, lengths, reset)


def returned(
    module: ModuleOptions, input: Any, arguments: LayerArguments, results: Sequence[Tensor]
) -> Returned:
    """What the module's `forward` gives, from y, h and c."""
    y, state = results[0], list(results[1:])
    if arguments.packed:
        return joined(
            module, [PackedSequence(y, *input[1:]), *_permuted(state, input.unsorted_indices)]
        )
    if not arguments.batched:
        y, state = y[:, 0], [part[:, 0] for part in state]
    elif module.batch_first:
        y = y.transpose(0, 1)
    return joined(module, [part[0] for part in state] if module.is_cell else [y, *state])


def joined(module: ModuleOptions, parts: Sequence[Any]) -> Returned:
    """PyTorch's nesting of (y, h, c), less those that the module has not."""
    if module.is_cell:
        return (parts[0], parts[1]) if len(parts) == 2 else parts[0]
    return parts[0], ((parts[1], parts[2]) if len(parts) == 3 else parts[1])
