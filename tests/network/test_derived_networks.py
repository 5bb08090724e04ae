"""A network's properties and weights, and the networks that are made from it."""

import copy
import pickle

import numpy as np
import pytest
from cases import BOUNDS, GATES, KINDS, Case, error, same_bits

import rnnprim
from rnnprim.driver.reference import Reference, round_to

MATRICES = "weights_layer", "weights_iter", "weights_projection"


def test_properties_and_repr(isa):
    net = Case("lstm", 5, 7, 2, projection=3, direction="concat", batch_first=True).net
    assert repr(net) == (
        "RNN(cell='lstm', direction='concat', num_layers=2, input_size=5, hidden_size=7, "
        f"output_size=6, precision='f32', isa='{isa}', batch_first=True)"
    )
    assert (net.stacking, net.batch_first) == ("joined", True)
    assert copy.copy(net) is copy.deepcopy(net) is net
    with pytest.raises(AttributeError):
        net.hidden_size = 8


@pytest.mark.parametrize("name", ["VANILLA_RNN", "VANILLA_LSTM", "VANILLA_GRU", "LBR_AUGRU"])
def test_cells_have_the_names_of_benchdnn_too(name):
    cell = {"VANILLA_RNN": "rnn", "VANILLA_LSTM": "lstm"}.get(name, name.lower())
    assert rnnprim.RNN(name, **Case(cell).weights).cell == cell


def test_one_array_may_hold_all_layers_and_is_snapshotted(isa):
    case = Case("lstm", inputs=7, layers=3, peephole=True)
    stacked = {name: np.stack(layers) for name, layers in case.weights.items()}
    ldgoi = stacked["weights_iter"].transpose(0, 1, 3, 4, 2).copy()
    stacked["weights_iter"] = ldgoi.transpose(0, 1, 4, 2, 3)
    net = rnnprim.RNN("lstm", **stacked)
    for array in [*stacked.values(), *(a for layers in net.weights.values() for a in layers)]:
        array[...] = np.nan
    x, given = case.inputs()
    assert same_bits(net(x, **given), case.net(x, **given))
    assert same_bits(net.weights["bias"], case.weights["bias"])


@pytest.mark.parametrize("kind", KINDS)
def test_weights_come_back_as_they_are_stored(isa, precision, kind):
    case = Case(inputs=19, hidden=35, layers=2, direction="concat", **KINDS[kind])
    weights = case.in_precision(precision).weights
    assert weights.keys() == case.weights.keys()
    for name, layers in case.weights.items():
        for got, given in zip(weights[name], layers, strict=True):
            if name in MATRICES and precision == "int8":
                step = np.abs(given).max(axis=1, keepdims=True) / 127
                assert np.abs(got / step - np.rint(got / step)).max() < 1e-4
                assert np.abs((got - given) / step).max() < 0.5001
            elif name in MATRICES and precision == "int16":
                norm = np.linalg.norm(given, axis=1, keepdims=True)
                step = np.maximum(norm / 46000, np.abs(given).max(axis=1, keepdims=True) / 32766)
                assert np.abs(got / step - np.rint(got / step)).max() < 0.02
                assert np.abs((got - given) / step).max() < 0.51
            else:
                stored = round_to(precision, given) if name in MATRICES else given
                assert same_bits(got, np.float32(stored)), name


@pytest.mark.parametrize("precision", [*BOUNDS, "u8"])
def test_with_weights_replaces_some_and_keeps_the_rest(isa, precision):
    options = {"layers": 2, "peephole": True, "projection": 4, "activation": "relu"}
    case, other = Case(**options), Case(**options, seed=1)
    net, (x, given) = case.in_precision(precision), case.inputs()
    before = net(x, **given)
    assert same_bits(net.with_weights()(x, **given), before)
    changes = [{name: layers} for name, layers in other.weights.items()]
    for changed in [*changes, other.weights, {"bias": None, "weights_peephole": None}]:
        fresh = rnnprim.RNN("lstm", **case.weights | changed, activation="relu")
        fresh = (
            fresh.quantize(**case.quantization()) if precision == "u8" else fresh.astype(precision)
        )
        assert same_bits(net.with_weights(**changed)(x, **given), fresh(x, **given)), list(changed)
    assert same_bits(net(x, **given), before)


def test_with_weights_may_change_the_sizes():
    wider = Case("lstm", inputs=9, hidden=20)
    x, given = wider.inputs()
    net = Case("lstm").net.with_weights(**wider.weights)
    assert same_bits(net(x, **given), wider.net(x, **given))


@pytest.mark.parametrize("kind", KINDS)
def test_linearized_makes_each_activation_a_line(isa, precision, kind):
    case = Case(inputs=19, hidden=21, **KINDS[kind])
    scales = [0.5, 0.625, 0.75, 0.875][: GATES[case.cell]], 0.25 if case.cell == "lstm" else 1
    x, given = case.inputs(1, 9)
    net = case.in_precision(precision)
    expected = case.reference.linearized(*scales)(x, **given)
    assert error(net.linearized(*scales)(x, **given), expected) < BOUNDS[precision]
    assert error(net(x, **given), case.reference(x, **given)) < BOUNDS[precision]


@pytest.mark.parametrize("precision", [*BOUNDS, "u8", "s8"])
@pytest.mark.parametrize("kind", ["vanilla_gru", "projection"])
def test_to_isa_equals_a_network_built_there(isa, precision, kind):
    case = Case(inputs=19, hidden=35, layers=2, direction="concat", **KINDS[kind])
    net, (x, given) = case.in_precision(precision), case.inputs()
    for name in rnnprim.isa.available():
        with rnnprim.isa.use(name):
            native = case.in_precision(precision)
        moved = net.to_isa(name)
        assert (moved.isa, net.isa) == (name, isa)
        assert same_bits(moved(x, **given), native(x, **given))


def test_derived_networks_keep_the_isa_that_packed_them(isa):
    case = Case("rnn")
    net = case.net
    for name in rnnprim.isa.available():
        with rnnprim.isa.use(name):
            derived = net.astype("int8"), net.with_weights(bias=None), net.linearized([1])
            assert {each.isa for each in (*derived, net.quantize(**case.quantization()))} == {isa}


@pytest.mark.parametrize("direction", ["left2right", "concat"])
def test_each_layer_may_have_its_own_precision(isa, direction):
    precisions = ["int8", "f32", "bf16", "f16"]
    case = Case("lbr_gru", inputs=9, hidden=21, layers=4, direction=direction)
    net = case.net.astype(precisions)
    assert net.precision == tuple(precisions)
    assert net.astype(("f16",) * 4).precision == "f16"
    x = y = case.uniform(4, 3, 9)
    for layer, precision in enumerate(precisions):
        weights = {name: [layers[layer]] for name, layers in case.weights.items()}
        y, _ = rnnprim.RNN("lbr_gru", **weights, direction=direction).astype(precision)(y)
    assert same_bits(net(x)[0], y)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "pair", [("f32", "int16"), ("int16", "f32"), ("int8", "bf16")], ids="/".join
)
def test_a_layers_input_matrix_may_have_its_own_precision(isa, kind, pair):
    case = Case(inputs=9, hidden=21, layers=2, direction="concat", **KINDS[kind])
    net, (x, given) = case.net.astype([pair, [pair[1]] * 2]), case.inputs()
    assert net.precision == (pair, pair[1])
    assert error(net(x, **given), case.reference(x, **given)) < max(map(BOUNDS.get, pair))
    for name, layers in net.weights.items():
        alike = case.net.astype(pair[name != "weights_layer"])
        assert same_bits(layers[0], alike.weights[name][0]), name
    for twin in pickle.loads(pickle.dumps(net)), net.with_weights(), net.astype(net.precision):
        assert twin.precision == net.precision and same_bits(twin(x, **given), net(x, **given))


def test_a_matrix_that_keeps_its_precision_keeps_its_values():
    net = Case(inputs=90, hidden=70).net.astype("int16")
    mixed = net.astype([("f32", "int16")])
    assert mixed.precision == (("f32", "int16"),)
    assert same_bits(list(mixed.weights.values()), list(net.weights.values()))


def test_a_pair_of_float_precisions_trains_and_one_with_int16_does_not(isa):
    case = Case(inputs=9, hidden=21)
    x, _ = case.inputs()

    def gradients(net):
        y, _, tape = net.forward_train(x)
        result = tape.backward(np.ones_like(y))
        return result.x, result.weights_layer, result.weights_iter

    for pair in ("f32", "bf16"), ("bf16", "f16"):
        assert error(gradients(case.net.astype([pair])), gradients(case.net)) < BOUNDS["bf16"]
    with pytest.raises(ValueError, match="there is no int16 training"):
        gradients(case.net.astype([("f32", "int16")]))


@pytest.mark.parametrize("entry", [(), ("f32",), ("f32",) * 3, ("f32", "int4"), ("f32", None)])
def test_a_bad_pair_is_refused(entry):
    with pytest.raises((TypeError, ValueError), match=r"precision (has .* or a pair|must be one)"):
        Case().net.astype([entry])


@pytest.mark.parametrize("precision", [*BOUNDS, "u8"])
def test_widening_keeps_the_stored_weights(isa, precision):
    case = Case("lstm", projection=4)
    narrow, (x, given) = case.in_precision(precision), case.inputs()
    expected = Reference("lstm", **narrow.weights)(x, **given)
    assert error(narrow.astype("f32")(x, **given), expected) < BOUNDS["f32"]


def test_packed_weights_take_the_room_of_their_type(isa, precision):
    net = Case("lstm", inputs=256, hidden=256, layers=2).in_precision(precision)
    plain = 2 * 512 * 1024 * {"f32": 4, "bf16": 2, "f16": 2, "int8": 1, "int16": 2}[precision]
    assert plain <= net.nbytes == sum(net.layer_nbytes) < 1.07 * plain
