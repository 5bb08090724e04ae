"""Every cell, precision, pass and tile shape, at the smallest sizes that reach them."""

import numpy as np
import pytest
from cases import BOUNDS, CELLS, Case, error, same_bits

import rnnprim
from rnnprim._core.rnn import leap

KINDS = {cell: {"cell": cell} for cell in CELLS} | {
    "projected peephole lstm": {"peephole": True, "projection": 6, "direction": "concat"},
    "relu rnn": {"cell": "rnn", "activation": "relu", "alpha": 0.25, "direction": "sum"},
    "hard gru": {"cell": "lbr_gru", "gate_activation": "hard_sigmoid_0.2", "layers": 2},
}
GRADIENTS = rnnprim.Gradients.__slots__


def identity(size, activation="relu"):
    """A network that applies an activation to each input. With relu, it is a copy."""
    weights = np.eye(size, dtype=np.float32).reshape(1, 1, size, 1, size)
    slope = {"alpha": 1.0} if activation == "relu" else {}
    return rnnprim.RNN("rnn", weights, 0 * weights, activation=activation, **slope)


@pytest.mark.parametrize("kind", KINDS)
def test_inference_in_each_precision(kind):
    case = Case(hidden=13, **KINDS[kind])
    x, given = case.inputs(steps=3, batch=7, ragged=True)
    expected = case.reference(x, **given)
    for precision, bound in BOUNDS.items():
        assert error(case.net.astype(precision)(x, **given), expected) < bound, precision


@pytest.mark.parametrize("kind", KINDS)
def test_training_in_each_precision(kind):
    case = Case(hidden=13, **KINDS[kind])
    x, given = case.inputs(steps=3, batch=7, ragged=True)

    def outcome(net):
        y, state, tape = net.forward_train(x, **given)
        gradients = tape.backward(np.cos(np.arange(y.size)).reshape(y.shape), given["state"])
        return y, state, [getattr(gradients, name) for name in GRADIENTS]

    for precision in "f32", "f16", "bf16":
        got, expected = (outcome(net.astype(precision)) for net in (case.net, case.reference))
        assert error(got, expected) < BOUNDS[precision], precision


@pytest.mark.parametrize("data", ["u8", "s8"])
@pytest.mark.parametrize("cell", CELLS)
def test_static_int8(cell, data):
    case = Case(cell, hidden=13)
    x, given = case.inputs(steps=2, batch=5)
    shift = 128 * (data == "u8")
    scales = {"data_multiplier": 100, "data_shift": shift, "weights_multipliers": 150, "data": data}
    got, expected = (net.quantize(**scales)(x, **given) for net in (case.net, case.reference))
    assert error(got, expected) < 2e-3  # room for one value that rounds to the next step


@pytest.mark.parametrize("precision", BOUNDS)
def test_every_tile_shape(precision):
    """Small integers, with 127 in each row and column, are exact in every precision but int16."""
    slack = 8 if precision == "int16" else 0  # its steps follow norms; the sums are near 10,000
    rng = np.random.default_rng(0)
    for width in range(7, 137, 8):
        depth = 5 + width // 8 % 4
        w, x = rng.integers(-127, 128, (depth, width)), rng.integers(-127, 128, (13, depth))
        w[0], x[:, 1] = 127, -127
        weights = w.reshape(1, 1, depth, 1, width), np.zeros((1, 1, width, 1, width))
        net = rnnprim.RNN("rnn", *weights, activation="relu", alpha=1.0).astype(precision)
        for rows in (*range(1, 8), 13) if width < 72 else (1, 2):
            y = np.rint(net(x[None, :rows])[0][0])
            assert abs(y - x[:rows] @ w).max() <= slack, (width, rows)


@pytest.mark.parametrize("precision", BOUNDS)
def test_a_row_has_the_same_bits_alone_and_step_by_step(precision):
    case = Case(inputs=530, hidden=9)  # deeper than one cache block
    x, _ = case.inputs(steps=2, batch=7)
    net = case.net.astype(precision)
    y, _ = net(x)
    stream = net.stream()
    assert error(y, case.reference(x)[0]) < BOUNDS[precision]
    assert same_bits(y[:, 6], np.stack([stream.step(frame) for frame in x[:, 6]]))


@pytest.mark.parametrize(
    ("cell", "hidden", "precision"),
    [("lstm", 93, "f32"), ("lbr_gru", 139, "bf16"), ("lstm", 123, "int16")],
)
def test_a_single_row_leaps_with_the_bits_of_a_batch(cell, hidden, precision):
    net = Case(cell, 3, hidden).net.astype(precision)
    x = np.ones((5, 2, 3), np.float32)
    leap.take_has_leapt()
    assert same_bits(net(x[:, :1])[0], net(x)[0][:, :1])
    assert leap.take_has_leapt()


def test_threads_give_the_same_bits():
    case = Case(inputs=64, hidden=32, direction="concat")
    x, _ = case.inputs(steps=4, batch=24)
    results = []
    for threads in 1, 2:
        rnnprim.set_num_threads(threads)
        results.append(case.net(x))
    assert same_bits(*results)


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("kind", ["lstm", "relu rnn", "hard gru"])
def test_nan_stays_in_its_row(kind, precision):
    case = Case(**KINDS[kind])
    x, _ = case.inputs()
    x[0, 1, 0] = np.nan
    y, _ = case.net.astype(precision)(x)
    assert np.isnan(y[:, 1]).all()
    assert np.isfinite(y[:, [0, 2]]).all()


@pytest.mark.parametrize("name", ["tanh", "logistic"])
def test_activations_are_accurate_and_saturate(name):
    magnitudes = np.append(np.geomspace(1e-20, 80, 255, dtype=np.float32), np.float32(3e38))
    x = np.concatenate([magnitudes, -magnitudes]).reshape(1, -1, 8)
    wide = x.astype(np.float64).clip(-700, 700)
    expected = np.tanh(wide) if name == "tanh" else 1 / (1 + np.exp(-wide))
    bound = 1e-6 + 1e-7 * np.abs(wide).clip(0, 80)  # the rounding of x is magnified by x
    assert (np.abs(identity(8, name)(x)[0] - expected) <= bound * np.abs(expected) + 1e-37).all()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_byte_swapped_arrays_give_the_same_bits(dtype):
    def swapped(array):
        return array.astype(array.dtype.newbyteorder())

    case = Case("lbr_gru")
    x, given = case.inputs(ragged=True)
    weights = {name: np.stack(layers).astype(dtype) for name, layers in case.weights.items()}
    call = {
        "x": x.astype(dtype),
        "state": given["state"].astype(dtype),
        "lengths": given["lengths"],
    }
    foreign = rnnprim.RNN("lbr_gru", **{name: swapped(array) for name, array in weights.items()})
    got = foreign(**{name: swapped(array) for name, array in call.items()})
    assert same_bits(got, rnnprim.RNN("lbr_gru", **weights)(**call))
