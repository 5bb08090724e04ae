"""Drop-in replacements for PyTorch's recurrent modules, for training and inference on the CPU."""

from __future__ import annotations

import contextlib as _contextlib
import copy as _copy
import typing as _typing

import torch as _torch
from torch import nn as _nn
from torch.nn.utils.rnn import PackedSequence as _PackedSequence

from . import _call
from ._scan import Scan

__all__ = ["AUGRU", "GRU", "LSTM", "RNN", "Scan", "accelerate", "restore"]

_Model = _typing.TypeVar("_Model", bound=_nn.Module)
_Any = _typing.Any


class _DropIn(_nn.RNNBase):
    _cell: _typing.ClassVar[str]

    @_torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: _Any, hx: _Any = None) -> _Any:
        if not _call.is_short(self, input):
            with _contextlib.suppress(_call.UnsupportedError):
                return _call.call(self, self._cell, input, hx)
        return super().forward(input, hx)

    def __prepare_scriptable__(self) -> _nn.Module:
        """TorchScript gets PyTorch's own forward, or a subclass's, with the same parameters."""
        own, base = type(self), next(base for base in _DROP_INS if isinstance(self, base))
        if own.forward is not _DropIn.forward:
            return self
        plain: _nn.Module = _copy.copy(self)
        is_subclass = own is not _DROP_INS[base]
        plain.__class__ = (
            type(own.__name__, (own,), {"forward": base.forward}) if is_subclass else base
        )
        return plain


class RNN(_DropIn, _nn.RNN):
    """`torch.nn.RNN`, run by rnnprim."""

    _cell = "rnn"


class LSTM(_DropIn, _nn.LSTM):
    """`torch.nn.LSTM`, run by rnnprim."""

    _cell = "lstm"


class GRU(_DropIn, _nn.GRU):
    """`torch.nn.GRU`, run by rnnprim."""

    _cell = "lbr_gru"


class AUGRU(_nn.RNNBase):
    """A GRU whose update gate z is scaled by an attention a: h' = v h + (1 - v) n, v = (1 - a) z.

    It has the constructor and the parameters of `torch.nn.GRU`, which it equals where a is 0.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: _Any = None,
        dtype: _Any = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *options, device=device, dtype=dtype)
        self._is_augru = True  # for the loaders, since the parameters are a GRU's

    @_torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: _Any, attention: _Any, hx: _Any = None) -> _Any:
        """`attention` is like `input` with one channel, and is packed alike if that is packed."""
        packed = isinstance(input, _PackedSequence)
        if not isinstance(attention, kind := _PackedSequence if packed else _torch.Tensor):
            raise TypeError(
                f"attention is a {type(attention).__name__}; expected a {kind.__name__}, like input"
            )
        if packed and _packing(attention) != _packing(input):
            raise ValueError("attention is packed with other lengths or another order than input")
        return _call.call(self, "lbr_augru", input, hx, attention.data if packed else attention)


def _packing(sequence: _Any) -> tuple[list[int], list[int]]:
    sizes, order = sequence.batch_sizes.tolist(), sequence.sorted_indices
    return sizes, list(range(sizes[0])) if order is None else order.tolist()


_DROP_INS: dict[type[_nn.Module], type[_nn.Module]] = {_nn.RNN: RNN, _nn.LSTM: LSTM, _nn.GRU: GRU}


def accelerate(model: _Model) -> _Model:
    """Turns every torch.nn RNN, LSTM and GRU in `model` into its drop-in, and returns `model`.

    The modules stay the same objects, with their parameters and hooks, so an existing optimizer
    goes on working. Subclasses are left as they are.
    """
    if not isinstance(model, _nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    for module in model.modules():
        if type(module) in _DROP_INS:
            module.__class__ = _DROP_INS[type(module)]
    return model


def restore(model: _Model) -> _Model:
    """Gives every drop-in in `model` PyTorch's own class again, and returns `model`."""
    originals = {ours: theirs for theirs, ours in _DROP_INS.items()}
    for module in model.modules():
        module.__class__ = originals.get(type(module), type(module))
    return model
