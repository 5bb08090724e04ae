"""Drop-in replacements for PyTorch's recurrent modules, for training and inference on the CPU."""

from __future__ import annotations

import typing as _typing

import torch as _torch
from torch import nn as _nn
from torch.nn.utils.rnn import PackedSequence as _PackedSequence

from . import _modules
from ._layers.runner import _new_runner
from ._linear import linear_attention, selective_scan
from ._models import accelerate, report, restore
from ._modules import _blank_module
from ._scan import Scan, scan

__all__ = [
    "AUGRU",
    "GRU",
    "LSTM",
    "RNN",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "Scan",
    "accelerate",
    "linear_attention",
    "report",
    "restore",
    "scan",
    "selective_scan",
]

_Any = _typing.Any

# Pickles name these, so they keep this address wherever they are defined.
Scan.__module__ = scan.__module__ = __name__
_blank_module.__module__ = _new_runner.__module__ = __name__


class RNN(_modules.DropInLayer, _nn.RNN):
    """`torch.nn.RNN`, run by rnnprim."""

    _rnnprim_cell, _rnnprim_original = "rnn", _nn.RNN


class LSTM(_modules.DropInLayer, _nn.LSTM):
    """`torch.nn.LSTM`, run by rnnprim."""

    _rnnprim_cell, _rnnprim_original = "lstm", _nn.LSTM


class GRU(_modules.DropInLayer, _nn.GRU):
    """`torch.nn.GRU`, run by rnnprim."""

    _rnnprim_cell, _rnnprim_original = "lbr_gru", _nn.GRU


class RNNCell(_modules.DropInCell, _nn.RNNCell):
    """`torch.nn.RNNCell`, run by rnnprim."""

    _rnnprim_cell, _rnnprim_original = "rnn", _nn.RNNCell


class LSTMCell(_modules.DropInCell, _nn.LSTMCell):
    """`torch.nn.LSTMCell`, run by rnnprim."""

    _rnnprim_cell, _rnnprim_original = "lstm", _nn.LSTMCell


class GRUCell(_modules.DropInCell, _nn.GRUCell):
    """`torch.nn.GRUCell`, run by rnnprim."""

    _rnnprim_cell, _rnnprim_original = "lbr_gru", _nn.GRUCell


_modules.DROP_INS.update(
    {kind._rnnprim_original: kind for kind in (RNN, LSTM, GRU, RNNCell, LSTMCell, GRUCell)}
)


class AUGRU(_modules.Accelerated, _nn.RNNBase):
    """A GRU whose update gate z is scaled by an attention a: h' = v h + (1 - v) n, v = (1 - a) z.

    It has the constructor and the parameters of `torch.nn.GRU`, which it equals where a is 0.
    """

    _rnnprim_cell = "lbr_augru"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: _torch.device | str | None = None,
        dtype: _torch.dtype | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *options, device=device, dtype=dtype)
        self._is_augru = True  # for the loaders, since the parameters are a GRU's

    def forward(
        self,
        input: _Any,
        attention: _Any,
        hx: _Any = None,
        *,
        reset: _Any = None,
        lengths: _Any = None,
    ) -> _Any:
        """`attention` is like `input` with one channel, and is packed alike if that is packed."""
        packed = isinstance(input, _PackedSequence)
        if not isinstance(attention, kind := _PackedSequence if packed else _torch.Tensor):
            raise TypeError(
                f"attention is a {type(attention).__name__}; expected a {kind.__name__}, like input"
            )
        if isinstance(attention, _PackedSequence):
            if _packing(attention) != _packing(input):
                raise ValueError(
                    "attention is packed with other lengths or another order than input"
                )
            attention = attention.data
        return self._run_call(input, hx, attention=attention, reset=reset, lengths=lengths)


def _packing(sequence: _PackedSequence) -> tuple[list[int], list[int]]:
    sizes, order = sequence.batch_sizes.tolist(), sequence.sorted_indices
    return sizes, list(range(sizes[0])) if order is None else order.tolist()
