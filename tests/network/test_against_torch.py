"""The cells that PyTorch has give its results, and ml_dtypes' bfloat16 passes in and out."""

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import BOUNDS, Case, arrays, error, guarded, same_bits
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnprim

MODULES = {
    "tanh": (torch.nn.RNN, {}),
    "relu": (torch.nn.RNN, {"nonlinearity": "relu"}),
    "gru": (torch.nn.GRU, {}),
    "gru without bias": (torch.nn.GRU, {"bias": False}),
    "lstm": (torch.nn.LSTM, {}),
    "projected": (torch.nn.LSTM, {"proj_size": 3, "batch_first": True}),
}


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("lengths", [[6] * 4, [2, 6, 1, 4]])
@torch.no_grad()
def test_stacks_equal_pytorch(isa, kind, bidirectional, lengths):
    torch.manual_seed(0)
    make, options = MODULES[kind]
    module = make(5, 7, num_layers=3, bidirectional=bidirectional, **options)
    net, first = rnnprim.from_torch(module), module.batch_first
    x = torch.randn((4, 6, 5) if first else (6, 4, 5))
    h, c = (torch.randn(3 + 3 * bidirectional, 4, n) for n in (options.get("proj_size", 7), 7))
    got = net(x, (h, c) if make is torch.nn.LSTM else h, lengths=torch.tensor(lengths))

    packed = pack_padded_sequence(x.double(), lengths, first, enforce_sorted=False)
    state = (h.double(), c.double()) if make is torch.nn.LSTM else h.double()
    y, state = module.double()(packed, state)
    assert error(got, (pad_packed_sequence(y, first)[0], state)) < BOUNDS["f32"]


def test_a_tensor_that_needs_gradients_is_refused_by_name():
    with pytest.raises(TypeError, match=r"x cannot be read.*detach"):
        Case().net(torch.ones(2, 5, requires_grad=True))


@pytest.mark.parametrize("direction", ["left2right", "sum"])
def test_bfloat16_arrays_are_widened_on_the_way_in_and_rounded_once(isa, precision, direction):
    case = Case("lstm", inputs=19, hidden=21, layers=2, direction=direction)
    net, (x, given) = case.in_precision(precision), case.inputs(4, 3, ragged=True)
    x, h, c = (array.astype(ml_dtypes.bfloat16) for array in (x, *given["state"]))
    wide = net(np.float32(x), (np.float32(h), np.float32(c)), lengths=given["lengths"])
    got = net(guarded(x), guarded((h, c)), lengths=given["lengths"])
    assert same_bits(got, [array.astype(ml_dtypes.bfloat16) for array in arrays(wide)])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_weights_may_be_16_bit_arrays(isa, dtype):
    case = Case("lstm", inputs=19, hidden=21, peephole=True, projection=18)
    narrow = {name: np.stack(layers).astype(dtype) for name, layers in case.weights.items()}
    wide = {name: np.float32(array) for name, array in narrow.items()}
    x, given = case.inputs()
    got, expected = (rnnprim.RNN("lstm", **weights)(x, **given) for weights in (narrow, wide))
    assert same_bits(got, expected)
