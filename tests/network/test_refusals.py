"""Each kind of bad argument gets an error that names it, what was expected and what came."""

import re

import numpy as np
import pytest
from cases import Case

import rnnprim

PROJECTED = Case("lstm", layers=2, direction="concat", peephole=True, projection=4)
LSTM, GRU, AUGRU = Case("lstm"), Case("lbr_gru"), Case("lbr_augru")
X, H = np.zeros((4, 3, 5), np.float32), np.zeros((1, 3, 7), np.float32)


def refused(kind, text):
    return pytest.raises(kind, match=".*".join(map(re.escape, text.split("..."))))


def wrong_shapes(shape, fixed):
    """Arrays of another rank, and with one of the `fixed` axes off by one."""
    yield from (np.zeros(shape[2:], np.float32), np.zeros((*shape, 2, 1), np.float32))
    for axis in fixed:
        for change in -1, 1:
            yield np.zeros([n + change * (k == axis) for k, n in enumerate(shape)], np.float32)


@pytest.mark.parametrize("name", PROJECTED.weights)
def test_weights_of_a_wrong_shape_or_count(name):
    first, second = PROJECTED.weights[name]
    for wrong in wrong_shapes(second.shape, range(second.ndim)):
        with refused(ValueError, f"{name}[1] has shape {wrong.shape}; expected"):
            rnnprim.RNN("lstm", **PROJECTED.weights | {name: [first, wrong]}, direction="concat")
    for wrong in [], [first], [first, second, second], first:
        with refused(ValueError, name):
            rnnprim.RNN("lstm", **PROJECTED.weights | {name: wrong}, direction="concat")


def test_arrays_of_a_call_in_a_wrong_shape():
    net, h, c = PROJECTED.net, np.zeros((4, 3, 4)), np.zeros((4, 3, 7))
    stream = AUGRU.net.stream(3)
    calls = [
        ("x", X.shape, [2], lambda a: net(a)),
        ("x", X.shape, [2], lambda a: net.final_state(a)),
        ("state h", h.shape, [0, 1, 2], lambda a: net(X, (a, c))),
        ("state c", c.shape, [0, 1, 2], lambda a: net(X, (h, a))),
        ("state h", H.shape, [0, 1, 2], lambda a: setattr(stream, "state", a)),
        ("out", (4, 3, 8), [0, 1, 2], lambda a: net(X, out=a)),
        ("attention", (4, 3, 1), [0, 1, 2], lambda a: AUGRU.net(X, attention=a)),
        ("chunk", X.shape, [1, 2], lambda a: stream(a, attention=X[..., :1])),
        ("frame", (3, 5), [0, 1], lambda a: stream.step(a, attention=X[0, :, :1])),
        ("attention", (3, 1), [0, 1], lambda a: stream.step(X[0], attention=a)),
    ]
    for name, shape, fixed, call in calls:
        for wrong in wrong_shapes(shape, fixed):
            with refused(ValueError, f"{name} has shape {wrong.shape}; expected"):
                call(wrong)


@pytest.mark.parametrize(
    ("case", "change", "kind", "text"),
    [
        (GRU, {"cell": "gru"}, ValueError, "ambiguous: 'lbr_gru'...PyTorch...'vanilla_gru'"),
        (GRU, {"cell": "mgu"}, ValueError, "cell must be one of 'rnn', ...got 'mgu'"),
        (GRU, {"cell": None}, TypeError, "cell must be one of...got None"),
        (GRU, {"cell": "vanilla_gru"}, ValueError, "bias[0] has shape (1, 4, 7)...(1, 3, 7)"),
        (GRU, {"direction": "both"}, ValueError, "direction must be one of...got 'both'"),
        (GRU, {"stacking": 1}, TypeError, "stacking must be one of...got 1"),
        (GRU, {"activation": "gelu"}, ValueError, "activation must be one of...got 'gelu'"),
        (GRU, {"alpha": 0.5}, ValueError, "alpha is 0.5, but...activation is 'tanh'"),
        (GRU, {"alpha": np.nan}, ValueError, "alpha must be finite"),
        (GRU, {"batch_first": "no"}, TypeError, "batch_first must be True or False; got 'no'"),
        (GRU, {"state_size": 3}, ValueError, "state_size must be 7 for a GRU"),
        (GRU, {"weights_iter": None}, TypeError, "weights_iter must be an array"),
        (GRU, {"bias": np.zeros((1, 1, 4, 7), complex)}, TypeError, "bias must be...complex128"),
        (
            GRU,
            {"weights_peephole": np.ones((1, 1, 3, 7))},
            ValueError,
            "peephole needs cell 'lstm'",
        ),
        (Case("rnn"), {"gate_activation": "hard_sigmoid_0.2"}, ValueError, "'rnn' has no gates"),
    ],
)
def test_settings(case, change, kind, text):
    with refused(kind, text):
        rnnprim.RNN(**{"cell": case.cell} | case.weights | change)


@pytest.mark.parametrize(
    ("case", "change", "kind", "text"),
    [
        (GRU, {"x": None}, TypeError, "x must be an array of real numbers; got None"),
        (GRU, {"x": [[1, 2], [3]]}, ValueError, "x cannot be read as an array"),
        (GRU, {"x": X + 1j}, TypeError, "x must be...complex64"),
        (GRU, {"x": np.ma.masked_equal(X, 0)}, TypeError, "x has masked values"),
        (GRU, {"state": (H, H)}, TypeError, "state is a tuple; expected the array h"),
        (LSTM, {"state": H}, TypeError, "state of an LSTM must be the tuple (h, c); got ndarray"),
        (LSTM, {"state": (H,)}, ValueError, "state of an LSTM...got 1 items"),
        (GRU, {"lengths": [4, -1, 0]}, ValueError, "lengths[1] is -1; expected 0 to 4"),
        (GRU, {"lengths": [4, 1, 5]}, ValueError, "lengths[2] is 5; expected 0 to 4"),
        (GRU, {"lengths": np.uint64([2**64 - 1, 1, 1])}, ValueError, f"[0] is {2**64 - 1}"),
        (GRU, {"lengths": [4, 1]}, ValueError, "lengths has shape (2,); expected (batch,) = (3,)"),
        (GRU, {"lengths": [4.0, 1, 2]}, TypeError, "lengths must be integers...float64"),
        (GRU, {"attention": X[..., :1]}, ValueError, "attention was given, but only the AUGRU"),
        (AUGRU, {}, ValueError, "attention is missing...(4, 3, 1)"),
        (GRU, {"out": []}, TypeError, "out must be a NumPy array; got list"),
        (GRU, {"out": np.zeros((4, 3, 7), np.uint8)}, TypeError, "out has dtype uint8"),
        (GRU, {"out": np.zeros((4, 3, 7), np.int32)}, TypeError, "out has dtype int32"),
        (GRU, {"out": np.broadcast_to(H, (4, 3, 7))}, ValueError, "out is read-only"),
        (GRU, {"out": np.ndarray((4, 3, 7), "f4", X, 0, (4, 4, 4))}, ValueError, "share memory"),
        (Case(state_size=3), {}, ValueError, "x has 4 steps...state_size"),
    ],
)
def test_calls(case, change, kind, text):
    with refused(kind, text):
        case.net(**{"x": X} | change)


@pytest.mark.parametrize("wrap", [np.asarray, memoryview])
def test_out_may_not_overlap_an_input(wrap):
    net, out = Case("lbr_augru", inputs=7).net, np.zeros((4, 3, 7), np.float32)
    good = {"x": out.copy(), "attention": X[..., :1], "out": out}
    for name, part in ("x", out[::-1]), ("attention", out[..., :1]), ("state", out[2:3]):
        with refused(ValueError, f"out overlaps {name}"):
            net(**good | {name: wrap(part)})
    with refused(ValueError, "out overlaps frame"):
        net.stream(3).step(wrap(out[0]), attention=X[0, :, :1], out=out[0])


def test_out_is_measured_as_it_lies_in_memory():
    class Boastful(np.ndarray):
        shape = (4, 3, 7)

    with refused(ValueError, "out has shape (1, 1, 1)"):
        GRU.net(X, out=Boastful((1, 1, 1), np.float32))


def test_streams():
    for direction in "right2left", "concat", "sum":
        with refused(ValueError, f"needs direction 'left2right'; got '{direction}'"):
            Case(direction=direction).net.stream()
    with refused(ValueError, "state_size"):
        Case(state_size=3).net.stream()
    for batch, kind in (0, ValueError), (2**70, ValueError), (1.0, TypeError), (True, TypeError):
        with refused(kind, f"batch must be...got {batch}"):
            GRU.net.stream(batch)
    with refused(ValueError, "chunk has shape (3, 5), with no batch axis...call step"):
        GRU.net.stream(3)(X[0])
    for rows in 3, [0, -4], [True, False], 0.0, "all", True:
        with refused(ValueError, f"rows must be indices below 3...got {rows!r}"):
            GRU.net.stream(3).reset(rows)


def test_derived_networks():
    net = PROJECTED.net
    for call, kind, text in [
        (lambda: net.astype("f64"), ValueError, "precision must be one of...got 'f64'"),
        (lambda: net.astype(np.float16), TypeError, "precision must be one of"),
        (lambda: net.astype(["f16"]), ValueError, "precision has 1 names...2 layers"),
        (lambda: net.with_weights(biases=None), TypeError, "got 'biases'; expected any of"),
        (lambda: net.with_weights(**Case(direction="sum").weights), ValueError, "has 2 layers"),
        (lambda: net.linearized([1, 2]), ValueError, "gate_scales has shape (2,); expected (4,)"),
        (lambda: net.linearized([1, 1, 1, np.inf]), ValueError, "gate_scales must be finite"),
        (lambda: GRU.net.linearized([1] * 3, 2), ValueError, "cell_scale is 2, but...has no c"),
        (lambda: net.__init__("lstm", **LSTM.weights), TypeError, "never changes"),
        (lambda: rnnprim.RNN.__new__(rnnprim.RNN)(X), TypeError, "never initialized"),
    ]:
        with refused(kind, text):
            call()
    assert net.num_layers == 2


@pytest.mark.parametrize("name", PROJECTED.weights)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_narrow_precisions_need_finite_weights(name, value):
    layers = [layer.copy() for layer in PROJECTED.weights[name]]
    layers[1].flat[-1] = value
    net = PROJECTED.net.with_weights(**{name: layers})
    for precision in "bf16", "f16", "int16", "int8":
        with refused(ValueError, f"{name}[1]...{precision} needs finite weights"):
            net.astype(precision)
    with refused(ValueError, f"{name}[1]...needs finite weights"):
        net.quantize(**PROJECTED.quantization())


def test_weights_that_a_precision_cannot_hold():
    def one_weight(value, inputs=1):
        return rnnprim.RNN("rnn", np.full((1, 1, inputs, 1, 1), value), np.zeros((1,) * 5))

    assert one_weight(-65519).astype("f16").weights["weights_layer"][0] == -65504
    with refused(ValueError, "weights_layer[0]...65520, which overflows f16"):
        one_weight(-65520).astype("f16")
    with refused(ValueError, "weights_layer[0]...overflows bf16"):
        one_weight(3.4e38).astype("bf16")
    with refused(ValueError, "weights_layer[0] has 131072 inputs; int8 takes at most 131071"):
        one_weight(1, 2**17).astype("int8")


@pytest.mark.parametrize(
    "name", ["data_multiplier", "weights_multipliers", "projection_multipliers"]
)
def test_multipliers(name):
    for value in 0, -1, np.inf, np.nan:
        with refused(ValueError, f"{name} must be positive and finite...got {value}"):
            PROJECTED.net.quantize(**PROJECTED.quantization() | {name: value})
    with refused(ValueError, f"{name} has shape (3,); expected one number"):
        PROJECTED.net.quantize(**PROJECTED.quantization() | {name: [1, 2, 3]})


def test_static_int8():
    for case, change, text in [
        (LSTM, {"data": "u16"}, "data must be one of 'u8', 's8'; got 'u16'"),
        (LSTM, {"data": "s8"}, "data_shift must be 0 for s8 data; got 120.25"),
        (LSTM, {"data_shift": np.nan}, "data_shift must be finite"),
        (LSTM, {"projection_multipliers": 1}, "projection_multipliers was given, but"),
        (PROJECTED, {"projection_multipliers": None}, "projection_multipliers is missing"),
    ]:
        with refused(ValueError, text):
            case.net.quantize(**case.quantization() | change)
    net = LSTM.in_precision("u8")
    with refused(TypeError, "x has dtype int8; this network's data is uint8"):
        net(np.int8(X))
    with refused(TypeError, "out has dtype int8; this network's data is uint8"):
        net(X, out=np.zeros((4, 3, 7), np.int8))
    with refused(TypeError, "state c has dtype uint8; expected floats"):
        net(X, (H, np.uint8(H)))
