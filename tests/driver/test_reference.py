"""The float64 reference against PyTorch, finite differences and integer arithmetic."""

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import GATES
from numpy.testing import assert_allclose, assert_array_equal

from rnnprim.driver.reference import Reference, round_to

LENGTHS = [2, 4, 1]


def parts(state):
    return list(state) if isinstance(state, tuple) else [state]


def random_case(cell, direction="left2right", stacking="joined", layers=2, extras=False):
    """Weights and inputs with T 4, N 3, I 2, H 5; `extras` adds peepholes and a projection."""
    rng = np.random.default_rng(1)
    d, g, out = 1 + (direction in ("concat", "sum")), GATES[cell], 3 if extras else 5
    upper = out * (2 if (direction, stacking) == ("concat", "joined") else 1)

    def draw(*shape):
        return rng.uniform(-0.8, 0.8, shape)

    weights = {
        "weights_layer": [draw(d, upper if k else 2, g, 5) for k in range(layers)],
        "weights_iter": list(draw(layers, d, out, g, 5)),
        "bias": list(draw(layers, d, g + cell.startswith("lbr"), 5)),
    }
    if extras:
        weights["weights_peephole"] = list(draw(layers, d, 3, 5))
        weights["weights_projection"] = list(draw(layers, d, 5, out))
    h = draw(layers * d, 3, out)
    inputs = {"x": 4 * draw(4, 3, 2), "state": (h, draw(layers * d, 3, 5)) if g == 4 else h}
    if "augru" in cell:
        inputs["attention"] = rng.uniform(0, 1, (4, 3, 1))
    return weights, inputs


@pytest.mark.parametrize(
    ("cell", "module", "order", "options"),
    [
        ("rnn", torch.nn.RNN, [0], {}),
        ("rnn", torch.nn.RNN, [0], {"nonlinearity": "relu"}),
        ("lstm", torch.nn.LSTM, [0, 1, 2, 3], {}),
        ("lstm", torch.nn.LSTM, [0, 1, 2, 3], {"proj_size": 3}),
        ("lbr_gru", torch.nn.GRU, [1, 0, 2], {}),
    ],
)
def test_ragged_bidirectional_stack_equals_pytorch_autograd(cell, module, order, options):
    weights, inputs = random_case(cell, "concat", extras="proj_size" in options)
    weights.pop("weights_peephole", None)
    leaves = {k: [torch.tensor(a, requires_grad=True) for a in v] for k, v in weights.items()}
    parameters = {}
    for layer, d in np.ndindex(2, 2):
        own = {name: layers[layer][d] for name, layers in leaves.items()}
        recurrent_bias = torch.zeros(len(order), 5, dtype=torch.float64)
        if cell == "lbr_gru":
            recurrent_bias[2] = own["bias"][3]
        named = {
            "weight_ih": own["weights_layer"][:, order].flatten(1).T,
            "weight_hh": own["weights_iter"][:, order].flatten(1).T,
            "bias_ih": own["bias"][order].flatten(),
            "bias_hh": recurrent_bias.flatten(),
        }
        if "weights_projection" in own:
            named["weight_hr"] = own["weights_projection"].T
        parameters |= {f"{k}_l{layer}{'_reverse' * d}": v for k, v in named.items()}
    x = torch.tensor(inputs["x"], requires_grad=True)
    state = [torch.tensor(part, requires_grad=True) for part in parts(inputs["state"])]
    packed, final = torch.func.functional_call(
        module(2, 5, 2, bidirectional=True, dtype=torch.float64, **options),
        parameters,
        (
            torch.nn.utils.rnn.pack_padded_sequence(x, LENGTHS, enforce_sorted=False),
            tuple(state) if cell == "lstm" else state[0],
        ),
    )
    results = [torch.nn.utils.rnn.pad_packed_sequence(packed)[0], *parts(final)]
    seeds = [np.random.default_rng(2).normal(size=result.shape) for result in results]
    torch.autograd.backward(results, [torch.tensor(seed) for seed in seeds])

    activation = options.get("nonlinearity", "tanh")
    net = Reference(cell, **weights, direction="concat", activation=activation)
    y, final, tape = net.forward_train(**inputs, lengths=LENGTHS)
    gradients = tape.backward(seeds[0], tuple(seeds[1:]) if cell == "lstm" else seeds[1])
    got = [y, *parts(final), gradients.x, *parts(gradients.state)]
    expected = [*results, x.grad, *(part.grad for part in state)]
    for name, layers in leaves.items():
        got += getattr(gradients, name)
        expected += [layer.grad for layer in layers]
    for ours, theirs in zip(got, expected, strict=True):
        assert_allclose(ours, theirs.detach().numpy(), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize(
    ("direction", "stacking", "options"),
    [
        ("left2right", "joined", {"activation": "relu", "alpha": -0.3}),
        ("right2left", "joined", {"gate_activation": "hard_sigmoid_0.2"}),
        ("concat", "separate", {"gate_activation": "hard_sigmoid_1/6"}),
        ("sum", "joined", {"activation": "logistic"}),
        ("sum", "separate", {"gate_scales": [0.1, 0.2, 0.3, 0.4], "cell_scale": 0.5}),
    ],
)
def test_gradients_equal_finite_differences(cell, direction, stacking, options):
    weights, inputs = random_case(cell, direction, stacking, extras=cell == "lstm")
    net = Reference(cell, **weights, direction=direction, stacking=stacking, **options)
    y, final, tape = net.forward_train(**inputs, lengths=[4, 0, 2])
    gradients = tape.backward(np.ones_like(y), final)

    def loss():
        y, state = net(**inputs, lengths=[4, 0, 2])
        return y.sum() + sum((part**2).sum() / 2 for part in parts(state))

    rng = np.random.default_rng(3)
    for name, source in (weights | inputs).items():
        gradient = getattr(gradients, name)
        whole = isinstance(source, np.ndarray)
        for array, slope in [(source, gradient)] if whole else zip(source, gradient, strict=True):
            nudge = 1e-6 * rng.normal(size=array.shape)
            array += nudge
            above = loss()
            array -= 2 * nudge
            below = loss()
            array += nudge
            assert (above - below) / 2 == pytest.approx((slope * nudge).sum(), 1e-6, 1e-13), name


def one_unit(cell, biases, **options):
    """One step of a one-unit cell with x = 1, h = 2, c = 3, W = 0.5 and U = 0.25."""
    shape = (1, 1, 1, GATES[cell], 1)
    attention = options.pop("attention", None)
    bias = np.reshape(biases, (1, 1, -1, 1))
    net = Reference(cell, np.full(shape, 0.5), np.full(shape, 0.25), bias, **options)
    _, state = net([[1.0]], ([[2.0]], [[3.0]]) if cell == "lstm" else [[2.0]], attention=attention)
    return [part.item() for part in parts(state)]


def test_cells_that_pytorch_lacks_match_hand_arithmetic():
    linear = {"gate_scales": [0.5, 0.25, 2.0]}  # u = 0.5, r = 0.75
    assert one_unit("vanilla_gru", [0, 2, 1], **linear) == [0.5 * 2 + 0.5 * 3.75]
    assert one_unit("vanilla_augru", [0, 2, 1], attention=[[0.5]], **linear) == [0.5 + 0.75 * 3.75]
    assert one_unit("lbr_augru", [0, 2, 1, 1], attention=[[0.5]], **linear) == [0.5 + 0.75 * 5.25]
    peephole = np.reshape([1.0, 2.0, 3.0], (1, 1, 3, 1))  # i = 4, f = 14, g = 3, o = 4 * 163
    options = {"gate_scales": [1, 2, 3, 4], "cell_scale": 0.5, "weights_peephole": peephole}
    assert one_unit("lstm", [0] * 4, **options) == [652 * 27, 54]
    for name, update in [("hard_sigmoid_0.2", 0.7), ("hard_sigmoid_1/6", 2 / 3)]:
        got = one_unit("vanilla_gru", [0, -9, -2.5], gate_activation=name, activation="relu")
        assert got == pytest.approx([2 * update])


def test_separate_stacks_meet_only_at_the_top():
    weights, inputs = random_case("vanilla_gru", "sum", "separate")
    y, _ = Reference("vanilla_gru", **weights, direction="sum", stacking="separate")(inputs["x"])
    for d, direction in enumerate(["left2right", "right2left"]):
        half = {name: [layer[d : d + 1] for layer in layers] for name, layers in weights.items()}
        y -= Reference("vanilla_gru", **half, direction=direction)(inputs["x"])[0]
    assert_allclose(y, 0, atol=1e-15)


def test_layouts_padding_and_empty_input():
    weights, inputs = random_case("lbr_gru")
    net, x, h = Reference("LBR_GRU", **weights), inputs["x"], inputs["state"]
    x[2:, 0] = np.nan
    y, state = net(x, h, lengths=[2, 4, 0])
    assert not y[2:, 0].any()
    assert_array_equal(state[:, 2], h[:, 2])
    assert_allclose(net(x[:2, 0], h[:, 0])[0], y[:2, 0], atol=1e-15)
    flipped = Reference("lbr_gru", **weights, batch_first=True)
    assert_array_equal(flipped(x.swapaxes(0, 1), h, lengths=[2, 4, 0])[0], y.swapaxes(0, 1))
    y, _, tape = net.forward_train(x[:0], h)
    assert y.shape == (0, 3, 5)
    assert_array_equal(tape.backward(y, h).state, h)
    assert net(x[:, :0])[0].shape == (4, 0, 5)


def test_static_quantization_equals_integer_arithmetic():
    weights, inputs = random_case("lstm", layers=1, extras=True)
    del weights["weights_peephole"]
    scales = 64 + np.arange(20.0).reshape(4, 5)
    net = Reference("lstm", **weights).quantize(
        data_multiplier=63.5, data_shift=28, weights_multipliers=scales, projection_multipliers=90
    )

    def quantize(values):
        return np.rint(np.clip(values * 63.5 + 28, 0, 255)).astype(np.int64)

    w, u = (np.rint(weights[name][0][0] * scales) for name in ("weights_layer", "weights_iter"))
    p = np.rint(weights["weights_projection"][0][0] * 90)
    x, h, c = quantize(inputs["x"]), quantize(inputs["state"][0][0]), inputs["state"][1][0]
    y, _ = net(x.astype(np.uint8), inputs["state"])
    assert y.dtype == np.uint8
    for t in range(4):
        sums = np.tensordot(x[t] - 28, w, 1) + np.tensordot(h - 28, u, 1)
        z = (sums / (scales * 63.5) + weights["bias"][0][0]).swapaxes(0, 1)
        i, f, _, o = 1 / (1 + np.exp(-z))
        c = f * c + i * np.tanh(z[2])
        h = quantize((quantize(o * np.tanh(c)) - 28) @ p / (90 * 63.5))
        assert_array_equal(y[t], h)
    assert_allclose(net(**inputs)[0], (y - 28.0) / 63.5)


def test_bf16_rounding_equals_ml_dtypes():
    bits = np.random.default_rng(4).integers(0, 0x7F00_0000, 20_000, dtype=np.uint32)
    values = np.concatenate([bits, bits & 0xFFFF_8000, bits >> 8]).view(np.float32)
    assert_array_equal(round_to("bf16", -values), -values.astype(ml_dtypes.bfloat16).astype(float))
