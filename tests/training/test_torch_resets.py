"""`reset=` and `lengths=` on the drop-in layers."""

import copy
import itertools

import pytest
import torch
from cases import error
from modules import KINDS, in_rnnprim, inputs, outcome, pair, tensors

import rnnprim.torch as drop_in

each = pytest.mark.parametrize
RESET = torch.tensor([[1, 0, 0, 1, 1, 0], [0, 0, 1, 0, 0, 1], [0, 0, 0, 0, 0, 0]]).bool().T


def piece_by_piece(layer, x, state, reset, lengths):
    """PyTorch's layer on each piece alone. The state enters where a direction starts."""
    leftwards = (torch.arange(len(tensors(state)[0])) % (1 + layer.bidirectional) == 1)[:, None]
    y, finals = [], []
    for row, length in enumerate(lengths):
        given = final = [part[:, row] for part in tensors(state)]
        cuts, outputs = sorted({0, length, *reset[:length, row].nonzero()[:, 0].tolist()}), []
        for begin, end in itertools.pairwise(cuts):
            enters = torch.where(leftwards, end == length, begin == 0 and not reset[0, row])
            first = [part * enters for part in given]
            output, last = layer(x[begin:end, row], tuple(first) if len(first) == 2 else first[0])
            leaves = torch.where(leftwards, begin == 0, end == length)
            final = [torch.where(leaves, a, b) for a, b in zip(tensors(last), final, strict=True)]
            outputs.append(output)
        width = (1 + layer.bidirectional) * given[0].shape[1]
        y.append(torch.cat([*outputs, x.new_zeros(len(x) - length, width)]))
        finals.append(final)
    return torch.stack(y, 1), [torch.stack(parts, 1) for parts in zip(*finals, strict=True)]


@each("lengths", [None, [4, 6, 0]], ids=str)
@each("kind, options", [*((kind, {}) for kind in KINDS), ("LSTM", {"proj_size": 3})])
def test_results_and_gradients_are_those_of_each_piece_alone(kind, options, lengths):
    ours, theirs = pair(kind, 5, 7, 2, bidirectional=True, **options)
    given, exact = inputs(ours), copy.deepcopy(ours).double()
    expected = outcome(
        theirs.double(), *given, lambda *a: piece_by_piece(theirs, *a, RESET, lengths or [6] * 3)
    )
    for layer in ours, exact:
        got = outcome(layer, *given, lambda *a, f=layer: f(*a, reset=RESET, lengths=lengths))
        assert error(got, expected) < 2e-5
    assert in_rnnprim(ours) and not in_rnnprim(exact)


@each("steps", [1, 6])
@each("bidirectional", [False, True])
def test_reset_is_laid_out_like_the_input_and_ends_a_nan(steps, bidirectional):
    layer, plain = pair("GRU", 5, 7, bidirectional=bidirectional)
    (x, h), reset = inputs(layer), RESET[:steps]
    x, clean = x[:steps], h.clone()
    y, final = piece_by_piece(plain, x, clean, reset, [steps] * 3)
    h[0, 0] = torch.nan
    torch.testing.assert_close(layer(x, h, reset=reset.numpy()), (y, *final))
    layer.batch_first = True
    torch.testing.assert_close(
        layer(x.transpose(0, 1), h, reset=reset.T), (y.transpose(0, 1), *final)
    )
    got = layer(x[:, 0], h[:, 0], reset=reset[:, 0], lengths=steps)
    torch.testing.assert_close(got, (y[:, 0], final[0][:, 0]))


def test_a_second_derivative_sees_the_resets_of_its_own_call():
    def penalized(layer):
        def call(x, h):
            y = layer(x, h, reset=(reset := RESET.clone()), lengths=[4, 6, 1])[0]
            reset.fill_(True)
            return torch.autograd.grad(y.square().sum(), x, create_graph=True)

        return outcome(layer, *inputs(layer), call)

    ours, _ = pair("LSTM", 5, 7, 2, dropout=0.25)
    assert error(penalized(ours), penalized(copy.deepcopy(ours).double())) < 2e-5


@pytest.mark.filterwarnings("ignore")
@each("tool", ["export", pytest.param("compile", marks=pytest.mark.slow)])
def test_a_traced_call_takes_other_resets_and_lengths(tool):
    layer, _ = pair("GRU", 5, 7)
    (x, h), options = inputs(layer), {"reset": RESET, "lengths": torch.tensor([4, 6, 1])}
    other = {"reset": ~RESET, "lengths": torch.tensor([6, 6, 6])}
    with torch._dynamo.config.patch(allow_rnn=True):
        if tool == "export":
            traced = torch.export.export(layer, (x, h), other).module()
        else:
            traced = torch.compile(layer, fullgraph=True, backend="aot_eager")
        traced(x, h, **other)
        torch.testing.assert_close(traced(x, h, **options), layer(x, h, **options))


@each("dtype", [torch.float32, torch.float64])
def test_wrong_arguments_are_named(dtype):
    layer = drop_in.LSTM(5, 7, dtype=dtype)
    x, h = torch.zeros(6, 3, 5, dtype=dtype), torch.zeros(1, 2, 7, dtype=dtype)
    for arguments, options, kind, message in [
        ([x], {"reset": RESET.T}, ValueError, r"reset has shape \(3, 6\); expected \(6, 3\)"),
        ([x], {"reset": RESET.float()}, TypeError, "reset is torch.float32; expected booleans"),
        ([x], {"reset": "all"}, TypeError, "reset cannot be read"),
        ([x], {"lengths": [1, 2]}, ValueError, r"lengths has shape \(2,\); expected \(3,\)"),
        ([x], {"lengths": [1, 2, 7]}, ValueError, r"lengths\[2\] is 7; expected 0 to 6"),
        ([x], {"lengths": [1.0, 2, 3]}, TypeError, "expected integers"),
        ([x, (h, h)], {"reset": RESET}, ValueError, r"h has shape \(1, 2, 7\)"),
        ([x.half()], {"reset": RESET}, ValueError, "input is torch.float16; expected the weights'"),
        ([inputs(layer, "packed")[0]], {"reset": RESET}, TypeError, "need a padded tensor"),
    ]:
        with pytest.raises(kind, match=message):
            layer(*arguments, **options)
