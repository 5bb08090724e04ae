"""Checks a module's arguments, puts them in the core's layout, and puts its results back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core.pytorch import private
from .._core.pytorch.tensors import in_memory
from ._plan import GATE_ORDERS, PRECISIONS, Form, Plan


class Arguments(NamedTuple):
    """As a `Plan` describes them. `state` is [], [h] or [h, c]."""

    x: Tensor
    attention: Tensor | None
    state: list[Tensor]
    lengths: Tensor | None
    reset: Tensor | None
    packed: bool
    batched: bool

    @property
    def has_extras(self) -> bool:
        """Whether PyTorch would have to loop in Python, or over a packed sequence."""
        return self.attention is not None or self.lengths is not None or self.reset is not None


def obstacle(name: str, tensor: Any, dtype: torch.dtype | None = None) -> str | None:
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


def check_shape(name: str, tensor: Any, shape: Sequence[int]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a Tensor")
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {tuple(shape)}")


def read(form: Form, input: Any, hx: Any, attention: Any, reset: Any, lengths: Any) -> Arguments:
    packed = isinstance(input, PackedSequence) and not form.is_cell
    x = input.data if packed else input
    if not isinstance(x, Tensor):
        raise TypeError(f"input is a {type(x).__name__}; expected a Tensor")
    ranks = (2,) if packed else (1, 2) if form.is_cell else (2, 3)
    if x.ndim not in ranks or x.shape[-1] != form.inputs:
        raise ValueError(
            f"input has shape {tuple(x.shape)}; expected {' or '.join(map(str, ranks))} axes, "
            f"with {form.inputs} channels"
        )
    if attention is not None:
        check_shape("attention", attention, (*x.shape[:-1], 1))
    if packed:
        if reset is not None or lengths is not None:
            raise TypeError("input is a PackedSequence; reset= and lengths= need a padded tensor")
        sizes = input.batch_sizes.numpy()
        lengths = torch.from_numpy(np.searchsorted(-sizes, -np.arange(sizes[0])))
        state = _read_state(form, hx, (len(lengths),))
        return Arguments(
            x, attention, _permuted(state, input.sorted_indices), lengths, None, True, True
        )

    batched = x.ndim == ranks[-1]

    def time_first(sequence: Tensor) -> Tensor:
        sequence = sequence[None] if form.is_cell else sequence
        if not batched:
            return sequence[:, None]
        return sequence.transpose(0, 1) if form.batch_first else sequence

    if reset is not None:
        reset = time_first(read_reset(reset, x.shape[:-1]))
    x = time_first(x)
    if x.shape[0] == 0:
        raise ValueError(f"input has shape {tuple(input.shape)}; expected at least one step")
    if lengths is not None:
        lengths = read_lengths(lengths, x.shape[0], x.shape[1], batched)
    state = _read_state(form, hx, (x.shape[1],) if batched else ())
    state = [part[None] if form.is_cell else part for part in state]
    state = state if batched else [part[:, None] for part in state]
    attention = None if attention is None else time_first(attention)
    return Arguments(x, attention, state, lengths, reset, False, batched)


def _read_state(form: Form, hx: Any, batch: tuple[int, ...]) -> list[Tensor]:
    if hx is None:
        return []
    axes = batch if form.is_cell else (form.levels * form.settings.directions, *batch)
    if form.settings.cell != "lstm":
        check_shape("hx", hx, (*axes, form.hidden))
        return [hx]
    if not isinstance(hx, (tuple, list)) or len(hx) != 2:
        raise TypeError(f"hx is a {type(hx).__name__}; expected the tuple (h, c)")
    check_shape("h", hx[0], (*axes, form.projected or form.hidden))
    check_shape("c", hx[1], (*axes, form.hidden))
    return list(hx)


def _copy(name: str, value: Any) -> Tensor:
    """A copy, since backward may read it after the caller has changed it."""
    if isinstance(value, Tensor):
        return value.clone()
    try:
        return torch.tensor(value.copy() if isinstance(value, np.ndarray) else value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as a tensor: {error}") from None


def read_reset(given: Any, shape: Sequence[int]) -> Tensor:
    reset = _copy("reset", given)
    if reset.dtype != torch.bool:
        raise TypeError(f"reset is {reset.dtype}; expected booleans, as from `reset != 0`")
    check_shape("reset", reset, shape)
    return reset


def read_lengths(given: Any, steps: int, rows: int, batched: bool) -> Tensor:
    lengths = _copy("lengths", given)
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
        raise TypeError(f"lengths is {lengths.dtype}; expected integers from 0 to {steps}")
    lengths = (lengths if batched or lengths.ndim else lengths[None]).long()
    check_shape("lengths", lengths, (rows,))
    return lengths


def with_one_step_reset(layer: Any, x: Any, hx: Any, reset: Any) -> tuple[Any, Any]:
    """(hx, reset). One step only needs zeros in its state, and can then take the quickest ways."""
    if not (isinstance(x, Tensor) and isinstance(reset, Tensor) and reset.dtype is torch.bool):
        return hx, reset
    if x.ndim != 3 or x.shape[layer.batch_first] != 1 or reset.shape != x.shape[:2]:
        return hx, reset
    if hx is None:
        return None, None
    is_pair, drops = isinstance(hx, (tuple, list)), reset.reshape(-1, 1)
    parts = hx if is_pair else [hx]
    if layer.bidirectional or not all(_has_rows(part, drops) for part in parts):
        return hx, reset
    parts = [part.masked_fill(drops, 0) for part in parts]
    return (tuple(parts) if is_pair else parts[0]), None


def _has_rows(state: Any, drops: Tensor) -> bool:
    is_alike = isinstance(state, Tensor) and state.device == drops.device
    return is_alike and state.ndim == 3 and state.shape[1] == drops.shape[0]


def check_lengths(lengths: Tensor | None, steps: int) -> list[int] | None:
    """Gives their values, if there are any to read. A tracer cannot."""
    if lengths is None or lengths.is_meta:
        return None
    for row, length in enumerate(values := lengths.tolist()):
        if not 0 <= length <= steps:
            raise ValueError(f"lengths[{row}] is {length}; expected 0 to {steps}")
    return values


def mistake_in(weights: Sequence[Any], form: Form, x: Tensor) -> str | None:
    """The core trusts its matrices to fit each other, but a parameter can be replaced by any."""
    shapes = form.weight_shapes()
    if [tuple(w.shape) if isinstance(w, Tensor) else None for w in weights] != shapes:
        return "a weight is missing, or has another shape than the options imply"
    if x.dtype != weights[0].dtype and not private.in_any_autocast():
        return f"input is {x.dtype}; expected the weights' {weights[0].dtype}"
    return None


def _permuted(state: Sequence[Tensor], rows: Tensor | None) -> list[Tensor]:
    return [part if rows is None else part.index_select(1, rows) for part in state]


def plan_for(form: Form, arguments: Arguments) -> Plan:
    cell, (x, _, state, lengths, reset, packed, _) = form.settings.cell, arguments
    dtype = h_dtype = c_dtype = x.dtype
    if torch.is_autocast_enabled("cpu"):
        dtype = h_dtype = c_dtype = torch.get_autocast_dtype("cpu")
        # Outside its fused LSTM, PyTorch blends a gated state in that state's own type.
        if cell.endswith("gru") or (cell == "lstm" and (packed or form.projected or form.is_cell)):
            c_dtype = torch.promote_types(dtype, (state or [x])[-1].dtype)
            h_dtype = dtype if form.projected else c_dtype
    options = form.settings, GATE_ORDERS[cell], form.biased, form.projected > 0
    return Plan(*options, dtype, h_dtype, c_dtype, packed, lengths, reset)


def returned(form: Form, input: Any, arguments: Arguments, results: Sequence[Tensor]) -> Any:
    """What the module's `forward` gives, from y, h and c."""
    y, state = results[0], list(results[1:])
    if arguments.packed:
        return joined(
            form, [PackedSequence(y, *input[1:]), *_permuted(state, input.unsorted_indices)]
        )
    if not arguments.batched:
        y, state = y[:, 0], [part[:, 0] for part in state]
    elif form.batch_first:
        y = y.transpose(0, 1)
    return joined(form, [part[0] for part in state] if form.is_cell else [y, *state])


def joined(form: Form, parts: Sequence[Any]) -> Any:
    """PyTorch's nesting of (y, h, c), less those that the module has not."""
    if form.is_cell:
        return tuple(parts) if len(parts) == 2 else parts[0]
    return parts[0], (tuple(parts[1:]) if len(parts) == 3 else parts[1])
