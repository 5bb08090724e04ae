"""Pairs of a drop-in and its torch.nn module, and seeded calls of them."""

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import rnnprim.torch

KINDS = ("RNN", "LSTM", "GRU")
CELLS = ("RNNCell", "LSTMCell", "GRUCell")


def in_rnnprim(model):
    """Whether the last call of each recurrent module ran there."""
    rows = rnnprim.torch.report(model)
    return len(rows) > 0 and all(row.in_rnnprim for row in rows)


def unrolled(module, frames, state=None):
    """(outputs, last state) from a call for each frame."""
    ys = []
    for frame in frames:
        if isinstance(module, nn.RNNCellBase):
            state = module(frame, state)
            ys.append(tensors(state)[0])
        else:
            y, state = module(frame, state)
            ys.append(y)
    return torch.stack(ys), state


def pair(kind, *arguments, **options):
    """(drop-in, torch.nn module), with equal weights."""
    torch.manual_seed(0)
    ours, theirs = (getattr(home, kind)(*arguments, **options) for home in (rnnprim.torch, nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def inputs(module, layout="batched", state=True):
    """(x, state) in f32, for 6 steps of 3 rows."""
    torch.manual_seed(1)
    batch = () if layout == "unbatched" else (3,)
    x = torch.randn(*((*batch, 6) if module.batch_first else (6, *batch)), module.input_size)
    if layout.startswith("packed"):
        lengths = [2, 6, 4] if layout == "packed" else [5, 5, 1]
        x = pack_padded_sequence(x, lengths, module.batch_first, layout != "packed")
    cells = module.num_layers * (1 + module.bidirectional)
    h = torch.randn(cells, *batch, module.proj_size or module.hidden_size)
    c = torch.randn(cells, *batch, module.hidden_size)
    return x, None if not state else (h, c) if module.mode == "LSTM" else h


def tensors(nested):
    if isinstance(nested, PackedSequence):
        return [nested.data]
    if isinstance(nested, tuple | list):
        return [tensor for part in nested for tensor in tensors(part)]
    return [] if nested is None else [nested]


def outcome(module, x, state=None, call=None):
    """The results, then the gradients of the inputs and parameters, all as float64."""
    dtype = next(module.parameters()).dtype
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors([x, state])]
    x = PackedSequence(leaves[0], *x[1:]) if isinstance(x, PackedSequence) else leaves[0]
    state = tuple(leaves[1:]) if len(leaves) == 3 else leaves[1] if len(leaves) == 2 else None
    module.zero_grad()
    torch.manual_seed(2)
    results = tensors((module if call is None else call)(x, state))
    sum((result * torch.randn(result.shape)).sum() for result in results).backward()
    gradients = [leaf.grad for leaf in [*leaves, *module.parameters()]]
    return [tensor.detach().double() for tensor in results + gradients]
