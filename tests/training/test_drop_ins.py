"""The drop-in modules give torch.nn's results and gradients."""

import copy
import itertools
import random

import pytest
import torch
from cases import BOUNDS, error, same_bits
from modules import KINDS, in_rnnprim, inputs, outcome, pair, tensors
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnprim
import rnnprim.torch as drop_in
from rnnprim.driver.reference import Reference

LAYOUTS = ("batched", "unbatched", "packed", "packed in order")
NARROW = {"bf16": torch.bfloat16, "f16": torch.float16}


def drawn_options(kind, seed):
    draw = random.Random(f"{kind} {seed}").choice
    options = {
        "input_size": draw([1, 5, 16, 35]),
        "hidden_size": draw([2, 8, 17, 48]),
        "num_layers": draw([1, 2, 3]),
        **{name: draw([False, True]) for name in ("bias", "batch_first", "bidirectional")},
    }
    if options["num_layers"] > 1:
        options["dropout"] = draw([0.0, 0.3])
    if kind == "LSTM":
        options["proj_size"] = draw([0, options["hidden_size"] // 2])
    if kind == "RNN":
        options["nonlinearity"] = draw(["tanh", "relu"])
    return options


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_constructors_options_match_torch_in_float64_on_every_isa(kind, layout):
    for seed in range(10):
        options = drawn_options(kind, f"{layout} {seed}")
        ours, theirs = pair(kind, **options)
        given = inputs(ours, layout, state=seed % 3 > 0)
        expected = outcome(theirs.double(), *given)
        for name in rnnprim.isa.available():
            with rnnprim.isa.use(name):
                assert error(outcome(ours, *given), expected) < 2e-5, (name, options)
        first = outcome(ours, *given)
        assert same_bits(outcome(ours, *given), first), options  # this one takes the shortcut


@pytest.mark.parametrize("kind", KINDS)
def test_the_core_runs_the_call(kind, isa):
    ours, _ = pair(kind, 5, 7, 2, bidirectional=True)
    x, _ = inputs(ours)
    expected = rnnprim.from_torch(ours)(x.numpy())
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            results = tensors(ours(x))
        assert same_bits([part.detach() for part in results], expected)
        assert results[0].requires_grad == (mode is torch.enable_grad)


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_torchs_parameters_and_repr(kind):
    torch.manual_seed(0)
    ours = getattr(drop_in, kind)(3, 4, 2, bidirectional=True)
    torch.manual_seed(0)
    theirs = getattr(nn, kind)(3, 4, 2, bidirectional=True)
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_batch_first_output_has_torchs_strides(kind):
    ours, theirs = pair(kind, 5, 7, batch_first=True)
    x, _ = inputs(ours)
    assert ours(x)[0].stride() == theirs(x)[0].stride()


def test_dropout_is_off_in_eval_mode():
    ours, theirs = (module.eval() for module in pair("GRU", 5, 7, 3, dropout=0.5))
    given = inputs(ours)
    assert error(outcome(ours, *given), outcome(theirs, *given)) < 2e-5


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("used", range(3))
def test_any_one_result_alone_gives_its_gradients(used):
    gradients = []
    for module in pair("LSTM", 5, 7, 2, proj_size=3):
        tensors(module(*inputs(module)))[used].sum().backward()
        gradients.append([weight.grad for weight in module.parameters()])
    for ours, theirs in zip(*gradients, strict=True):
        torch.testing.assert_close(ours, torch.zeros_like(ours) if theirs is None else theirs)


def test_frozen_parameters_get_no_gradient():
    ours, theirs = pair("GRU", 5, 7, 2, bidirectional=True)
    for module in (ours, theirs):
        module.weight_hh_l0.requires_grad_(False)
        module(*inputs(module))[0].square().sum().backward()
    assert ours.weight_hh_l0.grad is None
    torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (ours, theirs)))


def test_strided_inputs_and_weights_are_read_where_they_lie():
    ours, theirs = pair("GRU", 5, 7)
    ours.weight_hh_l0.data = ours.weight_hh_l0.data.T.contiguous().T
    x, h = torch.randn(10, 3, 4)[::2].permute(2, 1, 0), torch.randn(1, 1, 7).expand(1, 3, 7)
    assert error(outcome(ours, x, h), outcome(theirs, x, h)) < 2e-5


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.parametrize("kind", KINDS)
def test_16_bit_modules_train_in_their_type(kind, precision, isa):
    ours, _ = pair(kind, 9, 20, 2, bidirectional=True)
    exact = copy.deepcopy(ours.to(NARROW[precision])).double()
    given = inputs(ours, "packed")
    assert error(outcome(ours, *given), outcome(exact, *given)) < 2 * BOUNDS[precision]
    x = inputs(ours)[0].to(NARROW[precision])
    results = [*tensors(ours(x)), *(weight.grad for weight in ours.parameters())]
    assert {tensor.dtype for tensor in results} == {NARROW[precision]}


@pytest.mark.parametrize("precision", NARROW)
@pytest.mark.parametrize("kind", KINDS)
def test_autocast_multiplies_in_its_type_and_leaves_f32_gradients(kind, precision):
    ours, theirs = pair(kind, 9, 20, 2)
    x, state = inputs(ours)
    with torch.autocast("cpu", NARROW[precision]):
        got, y = outcome(ours, x, state), ours(x)[0].detach()
    assert error(got, outcome(theirs, x, state)) < 2 * BOUNDS[precision]
    assert y.dtype == (torch.float32 if kind == "GRU" else NARROW[precision])
    assert ours.weight_ih_l0.grad.dtype == torch.float32
    expected = rnnprim.from_torch(ours).astype(precision)(x.numpy())[0]
    assert torch.equal(y, torch.from_numpy(expected).to(y.dtype))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind, options", [*((k, {}) for k in KINDS), ("LSTM", {"proj_size": 3})])
def test_autocast_gives_torchs_types(kind, options, dtype):
    x = inputs(nn.RNN(5, 7), "packed")[0].to(dtype)
    with torch.autocast("cpu"):
        ours, theirs = ([t.dtype for t in tensors(m(x))] for m in pair(kind, 5, 7, **options))
    assert ours == theirs


@pytest.mark.parametrize("batch_first", [False, True])
def test_only_a_short_call_of_a_large_unfused_layer_goes_to_torch(batch_first):
    for kind, hidden, steps, batch, in_core in [
        ("GRU", 200, 2, 16, False),
        ("RNN", 400, 2, 1, False),
        ("RNN", 96, 1, 1, True),
        ("RNN", 8, 2, 1, True),
        ("RNN", 200, 1, 16, True),
        ("GRU", 200, 1, 1, True),
        ("GRU", 200, 3, 1, True),
        ("GRU", 200, 2, 17, True),
        ("GRU", 64, 2, 1, True),
        ("LSTM", 200, 2, 1, True),
    ]:
        ours, theirs = pair(kind, 5, hidden, batch_first=batch_first)
        x = torch.randn(steps, batch, 5).transpose(0, int(batch_first))
        for _ in range(2):
            torch.testing.assert_close(ours(x), theirs(x))
            assert in_rnnprim(ours) == in_core


@pytest.mark.parametrize("kind", KINDS)
def test_float64_and_other_devices_go_to_torch(kind):
    ours, theirs = pair(kind, 5, 7, dtype=torch.float64)
    given = inputs(ours)
    assert same_bits(outcome(ours, *given), outcome(theirs, *given))
    y, _ = ours.float().to("meta")(torch.empty(4, 3, 5, device="meta"))
    assert (y.device.type, y.shape) == ("meta", (4, 3, 7))


def test_an_empty_batch_gives_empty_results():
    y, h = drop_in.GRU(5, 7)(torch.empty(4, 0, 5))
    assert (y.shape, h.shape) == ((4, 0, 7), (1, 0, 7))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "x, h",
    [
        (torch.zeros(4, 3, 6), None),
        (torch.zeros(5), None),
        (torch.zeros(1, 4, 3, 5), None),
        (torch.zeros(0, 3, 5), None),
        (torch.zeros(4, 3, 5, dtype=torch.float64), None),
        (torch.zeros(4, 3, 5, dtype=torch.bfloat16), None),
        (torch.zeros(4, 3, 5, dtype=torch.int64), None),
        (torch.zeros(4, 3, 5), torch.zeros(1, 2, 7)),
        (torch.zeros(4, 3, 5), torch.zeros(2, 3, 7)),
        (torch.zeros(4, 3, 5), torch.zeros(1, 7)),
        (torch.zeros(4, 5), torch.zeros(1, 1, 7)),
    ],
)
def test_bad_arguments_raise_torchs_errors(kind, x, h):
    raised = []
    for module in pair(kind, 5, 7):
        module(torch.zeros(4, 3, 5))  # so that the next call of this size takes the shortcut
        with pytest.raises((RuntimeError, ValueError, AssertionError)) as caught:
            module(x, (h, h) if kind == "LSTM" and h is not None else h)
        raised.append((caught.type, str(caught.value)))
    assert raised[0] == raised[1]


@pytest.mark.parametrize("name", ["weight_ih_l1", "weight_hh_l0", "bias_hh_l1"])
def test_a_parameter_of_the_wrong_shape_raises(name):
    module = drop_in.GRU(5, 7, 2)
    module(torch.zeros(4, 3, 5))
    getattr(module, name).data = getattr(module, name).data[..., :-1]
    with pytest.raises(RuntimeError, match=r"shape|size"):
        module(torch.zeros(4, 3, 5))


@pytest.mark.parametrize("packed, batch_first", list(itertools.product([False, True], repeat=2)))
def test_augru_matches_the_reference(packed, batch_first, isa):
    torch.manual_seed(0)
    module = drop_in.AUGRU(5, 19, 2, batch_first=batch_first, bidirectional=True)
    x, h = inputs(module)
    attention, dy = torch.rand(*x.shape[:2], 1), torch.randn(*x.shape[:2], 38)
    lengths = [2, 6, 4] if packed else None
    gru = drop_in.GRU(5, 19, 2, batch_first=batch_first, bidirectional=True)
    gru.load_state_dict(module.state_dict())
    weights = rnnprim.from_torch(gru).weights
    reference = Reference("lbr_augru", **weights, direction="concat", batch_first=batch_first)
    *expected, tape = reference.forward_train(
        x.numpy(), h.numpy(), lengths=lengths, attention=attention.numpy()
    )
    exact = tape.backward(dy.numpy())

    sequences = [x.requires_grad_(), attention.requires_grad_()]
    if packed:
        sequences = [pack_padded_sequence(s, lengths, batch_first, False) for s in sequences]
    y, final = module(*sequences, h.requires_grad_())
    y = pad_packed_sequence(y, batch_first)[0] if packed else y
    y.backward(dy)
    assert error([y.detach(), final.detach()], expected) < 5e-6
    assert error([x.grad, attention.grad, h.grad], [exact.x, exact.attention, exact.state]) < 1e-5
    in_torchs_order = exact.weights_iter[1][1][:, [1, 0, 2]].reshape(19, -1).T
    assert error(module.weight_hh_l1_reverse.grad, in_torchs_order) < 1e-5


def test_augru_without_attention_is_the_gru():
    module, gru = drop_in.AUGRU(5, 7), nn.GRU(5, 7)
    module.load_state_dict(gru.state_dict())
    x = torch.randn(4, 5)
    torch.testing.assert_close(module(x, torch.zeros(4, 1)), gru(x))


def test_augru_names_what_it_cannot_run():
    module, x, attention = drop_in.AUGRU(5, 7), torch.zeros(4, 2, 5), torch.zeros(4, 2, 1)

    def pack(sequence, *lengths):
        return pack_padded_sequence(sequence, lengths, enforce_sorted=False)

    for arguments, kind, message in [
        ((x, None), TypeError, "attention is a NoneType; expected a Tensor"),
        ((pack(x, 4, 2), attention), TypeError, "expected a PackedSequence"),
        ((pack(x, 4, 2), pack(attention, 2, 4)), ValueError, "another order"),
        ((x, attention[1:]), ValueError, r"attention has shape \(3, 2, 1\); expected \(4, 2, 1\)"),
        ((x, attention, torch.zeros(1, 3, 7)), ValueError, r"hx has shape \(1, 3, 7\)"),
        ((x.double(), attention), ValueError, "input is torch.float64"),
        ((x[..., 1:], attention), ValueError, "5 channels"),
    ]:
        with pytest.raises(kind, match=message):
            module(*arguments)


def test_augru_runs_in_float64_by_torchs_operators():
    torch.manual_seed(0)
    module = drop_in.AUGRU(5, 7, 2, bidirectional=True)
    exact, (x, h) = copy.deepcopy(module).double(), inputs(module, "packed")

    def attending(layer):
        return lambda x, h: layer(x, x._replace(data=x.data[:, :1].sigmoid()), h)

    assert error(*(outcome(m, x, h, attending(m)) for m in (module, exact))) < 2e-5
    assert in_rnnprim(module) and not in_rnnprim(exact)


@pytest.mark.parametrize("shape", [(20, 7), (21,), (300, 7), (21, 70)])
def test_a_weight_that_takes_another_shape_before_backward_raises(shape):
    layer = pair("GRU", 5, 7)[0]
    loss = layer(torch.randn(6, 3, 5))[0].sum()
    layer.weight_hh_l0.data = torch.zeros(shape)
    with pytest.raises(ValueError, match="shape"):
        loss.backward()
