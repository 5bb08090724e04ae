"""Recurrent nodes that no network can run, and those whose weights vary, run as loops."""

import numpy as np
import pytest
from onnx import helper
from onnx_models import assemble, assert_close, assert_matches, noise

import rnnprim

each = pytest.mark.parametrize
GATES, FUNCTIONS, HIDDEN = {"RNN": 1, "GRU": 3, "LSTM": 4}, {"RNN": 1, "GRU": 2, "LSTM": 3}, 5
PARAMETERS = {"Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2, "Elu": 1, "LeakyRelu": 1}
PARAMETERS |= {"ThresholdedRelu": 1, "Softsign": 0, "Softplus": 0, "Relu": 0, "Sigmoid": 0}


def weights(operator, sides, seed=0):
    rows = GATES[operator] * HIDDEN
    shapes = {"w": (rows, 3), "r": (rows, HIDDEN), "b": (2 * rows,)}
    shapes |= {"p": (3 * HIDDEN,)} if operator == "LSTM" else {}
    return {name: noise(sides, *shape, seed=seed, scale=0.3) for name, shape in shapes.items()}


def feeds(operator, sides, steps=6, rows=4):
    given = {"x": noise(steps, rows, 3), "h": noise(sides, rows, HIDDEN)}
    given["n"] = np.resize(np.int32([steps, 1, steps - 2, 0]), rows)
    return given | ({"c": noise(sides, rows, HIDDEN, seed=1)} if operator == "LSTM" else {})


def model(operator, sides, are_fed=False, **attributes):
    inputs, outputs = ("xwrbnhcp", "yHC") if operator == "LSTM" else ("xwrbnh", "yH")
    attributes.setdefault("direction", "bidirectional" if sides == 2 else "forward")
    node = helper.make_node(operator, [*inputs], [*outputs], hidden_size=HIDDEN, **attributes)
    given, constants = feeds(operator, sides), weights(operator, sides)
    if are_fed:
        given, constants = given | constants, {}
    return assemble([node], given, constants, outputs)


@each("operator", GATES)
@each("name", PARAMETERS)
@each("has_parameters", [False, True])
def test_every_activation(operator, name, has_parameters):
    count = 2 * FUNCTIONS[operator]
    given = {"activation_alpha": 0.3, "activation_beta": 0.6} if has_parameters else {}
    values = {
        key: np.linspace(x, x + 0.2, count) for key, x in [*given.items()][: PARAMETERS[name]]
    }
    proto = model(operator, 2, activations=[name] * count, clip=2.0, **values)
    assert_matches(proto, feeds(operator, 2), tolerance=1e-4)


@each("direction", ["forward", "reverse", "bidirectional"])
@each(
    "operator, attributes",
    [
        ("RNN", {"clip": 0.4}),
        ("GRU", {"clip": 0.4}),
        ("GRU", {"clip": 0.4, "linear_before_reset": 1}),
        ("LSTM", {"clip": 0.4}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_clipped_and_coupled_gates(operator, attributes, direction):
    sides = 2 if direction == "bidirectional" else 1
    proto = model(operator, sides, direction=direction, **attributes)
    assert_matches(proto, feeds(operator, sides), feeds(operator, sides, 300, 7))


def test_each_function_takes_the_next_parameters_that_it_needs():
    names = ["HardSigmoid", "Tanh", "Elu", "Sigmoid", "ScaledTanh", "Softsign"]
    values = {"activation_alpha": [0.3, 0.8, 1.5], "activation_beta": [0.4, 0.7]}
    assert_matches(model("LSTM", 2, activations=names, **values), feeds("LSTM", 2))


@each("operator", GATES)
def test_one_plan_serves_all_fed_weights_and_lengths(operator):
    calls = [feeds(operator, 2, 20 + k, 7) | weights(operator, 2, k) for k in range(1, 8)]
    assert assert_matches(model(operator, 2, are_fed=True), *calls)._whole.plans_made == 1


def test_rows_may_come_first():
    given = feeds("LSTM", 2)
    y, h, c = rnnprim.Model(model("LSTM", 2, clip=0.5)).run(None, given)
    turned = {name: x if name == "n" else x.swapaxes(0, 1) for name, x in given.items()}
    got = rnnprim.Model(model("LSTM", 2, clip=0.5, layout=1)).run(None, turned)
    assert_close(got, [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)], 0)


def test_a_row_keeps_its_bits_and_ignores_its_padding():
    ours, given = rnnprim.Model(model("GRU", 2, clip=0.5)), feeds("GRU", 2)
    y, h = ours.run(None, given)
    given["x"][4:, 2] = np.nan
    alone = ours.run(
        None, {name: x[2:3] if name == "n" else x[:, 2:3] for name, x in given.items()}
    )
    assert_close(alone, [y[:, :, 2:3], h[:, 2:3]], 0)


@each("steps, rows", [(0, 2), (3, 0)])
def test_no_steps_or_no_rows_give_zeros(steps, rows):
    given = feeds("LSTM", 1, steps, rows) | {"n": np.zeros(rows, np.int32)}
    y, h, c = rnnprim.Model(model("LSTM", 1, clip=0.5)).run(None, given)
    assert (y.shape, h.shape, h.any(), c.any()) == ((steps, 1, rows, 5), (1, rows, 5), False, False)


def test_a_loop_takes_other_precisions():
    ours, given = rnnprim.Model(model("LSTM", 1, clip=0.9)), feeds("LSTM", 1)
    small, report = rnnprim.calibrate(ours, [given], tolerance=0.02)
    assert report.names == ("y",)
    for narrow in small, ours.astype("bf16"), ours.astype({"y": ("f32", "int16")}):
        assert_close(narrow.run(None, given), ours.run(None, given), 0.05)


@each(
    "change, message",
    [
        ({"n": np.int32([7, 1, 1, 1])}, "length from input 'n' is 7; expected 0 to 6"),
        ({"h": noise(1, 1, HIDDEN)}, r"initial_h has shape \(1, 1, 5\); expected \(1, 4, 5\)"),
        ({"x": noise(6, 4, 2)}, r"W has shape \(1, 15, 3\); expected \(1, 15, 2\)"),
    ],
)
def test_feeds_that_do_not_fit_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        rnnprim.Model(model("GRU", 1, clip=1.0)).run(None, feeds("GRU", 1) | change)


@each("attribute, value", [("activations", ["Sigmoid", "Gelu"]), ("clip", -1.0)])
def test_attributes_outside_the_specification_are_refused(attribute, value):
    with pytest.raises(ValueError, match=attribute):
        rnnprim.Model(model("GRU", 1, **{attribute: value}))
