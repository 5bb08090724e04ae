"""`RNN.quantize` against oneDNN's integer arithmetic, stated here in int64 and float64."""

import itertools

import numpy as np
import pytest
from cases import DIRECTIONS, KINDS, Case, arrays, error, guarded, same_bits

import rnnprim

TYPES = {"u8": np.uint8, "s8": np.int8}


class Arithmetic:
    """One left-to-right LSTM or vanilla GRU stack on 8-bit codes."""

    def __init__(self, case, settings):
        self.case, self.settings = case, settings
        self.scale, self.shift = settings["data_multiplier"], settings["data_shift"]
        self.type = TYPES[settings["data"]]

    def q(self, values):
        scaled = np.float32(values) * np.float32(self.scale) + np.float32(self.shift)
        limits = np.iinfo(self.type)
        return np.rint(np.clip(scaled, limits.min, limits.max)).astype(self.type)

    def dq(self, codes):
        return (np.float64(codes) - self.shift) / self.scale

    def product(self, codes, name, layer):
        """(integer sums - shift * compensation) / (weight multiplier * data multiplier)."""
        kind = "projection" if name == "weights_projection" else "weights"
        multipliers = np.float32(self.settings[f"{kind}_multipliers"])
        weights = np.rint(np.clip(self.case.weights[name][layer][0] * multipliers, -128, 127))
        sums = np.tensordot(np.int64(codes), np.int64(weights), 1)
        compensation = np.int64(weights).sum(axis=0)
        return (sums - self.shift * compensation) / (np.float64(multipliers) * self.scale)

    def step(self, layer, x, h, c):
        z = self.product(x, "weights_layer", layer) + self.case.weights["bias"][layer][0]
        whole = (z + self.product(h, "weights_iter", layer)).swapaxes(0, 1)
        gates = 1 / (1 + np.exp(-whole))
        if self.case.cell == "vanilla_gru":
            history = self.product(self.q(gates[1] * self.dq(h)), "weights_iter", layer)
            candidate = np.tanh(z[:, 2] + history[:, 2])
            return self.q(gates[0] * self.dq(h) + (1 - gates[0]) * candidate), c
        c = gates[1] * c + gates[0] * np.tanh(whole[2])
        h = self.q(gates[3] * np.tanh(c))
        if "weights_projection" in self.case.weights:
            h = self.q(self.product(h, "weights_projection", layer))
        return h, c

    def __call__(self, x, h, c):
        h, c, y = list(h), list(c), []
        for frame in x:
            for layer in range(len(h)):
                h[layer], c[layer] = self.step(layer, frame, h[layer], c[layer])
                frame = h[layer]
            y.append(frame)
        return np.stack(y), np.stack(h), np.stack(c)


def assert_codes_agree(got, expected):
    """f32 and float64 may fall on two sides of a tie, rarely."""
    assert got.dtype == expected.dtype
    distance = np.abs(np.int64(got) - expected)
    assert distance.max() <= 1
    assert distance.mean() < 0.02


@pytest.mark.parametrize("kind", ["lstm", "projection", "vanilla_gru"])
@pytest.mark.parametrize("data", TYPES)
@pytest.mark.parametrize("per_channel", [False, True])
def test_every_cfg_follows_the_integer_formulas(isa, kind, data, per_channel):
    case = Case(inputs=22, hidden=37, layers=2, **KINDS[kind])
    settings = case.quantization(data, per_channel)
    net, arithmetic = case.net.quantize(**settings), Arithmetic(case, settings)
    assert net.precision == "int8"
    x, h, c = case.uniform(4, 7, 22), case.uniform(2, 7, case.state_size), case.uniform(2, 7, 37)
    x *= 1.5  # some of it is clamped
    y, last_h, last_c = arithmetic(arithmetic.q(x), arithmetic.q(h), c)

    for coded_x, coded_h, coded_y in itertools.product([False, True], repeat=3):
        given_x, given_h = arithmetic.q(x) if coded_x else x, arithmetic.q(h) if coded_h else h
        state = (given_h, c) if case.cell == "lstm" else given_h
        dtype = TYPES[data] if coded_y else np.float32
        out = None if coded_x == coded_y else guarded(np.empty(y.shape, dtype))
        got_y, got_h, *got_c = arrays(net(guarded(given_x), guarded(state), out=out))
        for got, expected, coded in (got_y, y, coded_y), (got_h, last_h, coded_h):
            if not coded:
                assert got.dtype == np.float32
                assert error(got, arithmetic.dq(arithmetic.q(got))) < 1e-7
            assert_codes_agree(got if coded else arithmetic.q(got), expected)
        assert not got_c or error(got_c, [last_c]) < 1e-3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("data", TYPES)
def test_every_cell_and_direction_agrees_with_the_reference(kind, data):
    for direction, stacking in [*zip(DIRECTIONS, itertools.repeat("joined")), ("sum", "separate")]:
        options = {"direction": direction, "stacking": stacking, "bias": stacking == "joined"}
        case = Case(inputs=9, hidden=18, layers=2, **options, **KINDS[kind])
        x, given = case.inputs(3, 5, ragged=True)
        expected = case.reference.quantize(**case.quantization(data))(x, **given)
        net = case.in_precision(data)
        for isa in rnnprim.isa.available():
            assert error(net.to_isa(isa)(x, **given), expected) < 4e-3, (isa, options)


def test_a_sum_of_directions_loses_no_positive_values_and_padding_is_the_code_of_zero(isa):
    case = Case("lstm", hidden=21, direction="sum")
    settings = case.quantization() | {"data_shift": 128.0}
    net, arithmetic = case.net.quantize(**settings), Arithmetic(case, settings)
    x = arithmetic.q(case.uniform(4, 3, 5))
    codes, _ = net(x, lengths=[4, 2, 4])
    values, _ = net(x, lengths=[4, 2, 4], out=np.empty(codes.shape, np.float32))
    assert same_bits(codes, arithmetic.q(values))
    assert codes.max() > 150
    assert (codes[2:, 1] == 128).all()


@pytest.mark.parametrize(("data", "code", "weight"), [("u8", 255, 127), ("s8", -128, -128)])
@pytest.mark.parametrize("depth", [2, 64, 2**17 - 1])
def test_sums_of_extreme_codes_are_exact(isa, data, code, weight, depth):
    """c' = i * g with linear gates: i is the bias 1, and g the integer sum."""
    weights_layer, bias = np.zeros((1, 1, depth, 4, 3)), np.zeros((1, 1, 4, 3))
    weights_layer[..., 2, :], bias[..., 0, :] = 2 * weight, 1  # the weights are clamped
    net = rnnprim.RNN("lstm", weights_layer, np.zeros((1, 1, 3, 4, 3)), bias)
    net = net.quantize(data_multiplier=1, weights_multipliers=1, data=data).linearized([1] * 4)
    _, c = net.final_state(np.full((1, depth), code, TYPES[data]))
    np.testing.assert_allclose(np.float64(c), depth * code * weight, rtol=2**-23)  # c is f32


def test_data_is_rounded_to_even_and_clamped_and_nan_is_code_zero(isa):
    identity = rnnprim.RNN("rnn", np.ones((1, 1, 1, 1, 1)), np.zeros((1, 1, 1, 1, 1)))
    net = identity.linearized([1]).quantize(data_multiplier=2, data_shift=10, weights_multipliers=1)
    x = np.float32([0.25, 0.75, -0.25, 1e9, np.inf, -np.inf, np.nan]).reshape(1, -1, 1)
    y, _ = net(x, out=np.empty(x.shape, np.uint8))
    assert y.ravel().tolist() == [10, 12, 10, 255, 255, 0, 0]


def test_multipliers_may_be_flat_and_are_snapshotted():
    case = Case("lstm")
    settings, (x, given) = case.quantization(), case.inputs()
    flat = settings["weights_multipliers"].ravel().copy()
    net = case.net.quantize(**settings | {"weights_multipliers": flat})
    flat[:] = 1
    expected = case.net.quantize(**settings)(x, **given)
    assert same_bits(net.with_weights(**case.weights)(x, **given), expected)


def test_a_stream_takes_and_gives_codes(isa):
    case = Case("lstm", layers=2)
    net, arithmetic = case.in_precision("u8"), Arithmetic(case, case.quantization())
    x, state = arithmetic.q(case.uniform(5, 3, 5)), (arithmetic.q(case.uniform(2, 3, 7)), None)
    stream = net.stream(3)
    stream.state = state
    assert same_bits(np.stack([stream.step(frame) for frame in x]), net(x, state)[0])
