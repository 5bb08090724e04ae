"""`calibrate` narrows each layer as far as the tolerance allows, and no further."""

import io
import sys

import numpy as np
import pytest

import rnnprim
from rnnprim._network import search, timing
from rnnprim.driver.reference import Reference

WIDTH, ORDER = 32, ["int8", "bf16", "f16", "f32"]


def weights(layers=3, gates=4):
    shape = 2, layers, 1, WIDTH, gates, WIDTH
    return np.random.default_rng(0).uniform(-0.3, 0.3, shape).astype(np.float32)


def sequences(width=WIDTH):
    rng = np.random.default_rng(1)
    return [rng.random((*shape, width), np.float32) for shape in [(9, 2), (4, 1), (13,)]]


def outputs(net, samples, attention=None):
    pairs = zip(samples, attention or [None] * len(samples), strict=True)
    return np.concatenate([net(x, attention=a)[0].ravel() for x, a in pairs]).astype(float)


def error(net, exact, *inputs):
    got, want = outputs(net, *inputs), outputs(exact, *inputs)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.fixture
def net():
    return rnnprim.RNN("lstm", *weights())


@pytest.mark.parametrize("tolerance", [1e-4, 4e-4, 1e-3, 3e-3, 5e-3, 8e-3])
def test_each_layer_gets_the_first_precision_that_keeps_the_whole_within_tolerance(isa, tolerance):
    net, samples = rnnprim.RNN("lstm", *weights()), sequences()
    narrow, report = rnnprim.calibrate(net, samples, tolerance=tolerance)
    assert error(narrow, Reference("lstm", *weights()), samples) <= tolerance + 1e-6
    assert report.error == pytest.approx(error(narrow, net, samples))
    assert np.array_equal(outputs(narrow, samples), outputs(net.astype(report.precisions), samples))
    for layer, chosen in enumerate(report.precisions):
        assert list(report.rejected[layer]) == ORDER[: ORDER.index(chosen)]
        for precision, miss in report.rejected[layer].items():
            trial = net.astype([*report.precisions[:layer], precision, *["f32"] * (2 - layer)])
            assert error(trial, net, samples) == pytest.approx(miss)
            assert miss > tolerance


@pytest.mark.parametrize(("tolerance", "precision"), [(0, "f32"), (0.1, "int8")])
def test_extreme_tolerances_give_one_precision(net, tolerance, precision):
    narrow, report = rnnprim.calibrate(net, sequences(), tolerance=tolerance)
    assert (narrow.precision, report.precisions) == (precision, (precision,) * 3)
    assert (report.layer_nbytes, report.f32_nbytes) == (narrow.layer_nbytes, net.nbytes)
    assert 0 < report.speedup < np.inf
    assert net.precision == "f32"


def test_a_layer_that_overflows_f16_skips_it():
    layer, recurrent = weights(layers=2)
    layer[0, 0, 0, 0, 0] = 1e6
    net = rnnprim.RNN("lstm", layer, recurrent)
    _, report = rnnprim.calibrate(net, sequences(), tolerance=7e-4)
    assert report.precisions == ("f32", "f16")
    assert "f16 (overflow)" in str(report).splitlines()[1]


def test_a_generator_may_reuse_its_buffer(net):
    samples = list(np.random.default_rng(2).random((3, 5, WIDTH), np.float32))

    def generate():
        buffer = np.empty_like(samples[0])
        for buffer[:] in samples:
            yield buffer

    reports = [rnnprim.calibrate(net, s, tolerance=5e-3)[1] for s in (samples, generate())]
    assert reports[0].errors == reports[1].errors


def test_augru_takes_an_attention_for_each_sample():
    net = rnnprim.RNN("vanilla_augru", *weights(layers=1, gates=3))
    samples, attention = sequences(), sequences(width=1)
    narrow, report = rnnprim.calibrate(net, samples, tolerance=0.05, attention=iter(attention))
    assert report.error == pytest.approx(error(narrow, net, samples, attention))
    with pytest.raises((TypeError, ValueError), match=r"samples\[0\].*attention"):
        rnnprim.calibrate(net, samples, tolerance=0.05)
    with pytest.raises(ValueError, match=r"attention has 2 arrays; .* 3 samples"):
        rnnprim.calibrate(net, samples, tolerance=0.05, attention=attention[:2])


def test_a_quantized_networks_codes_are_not_taken_for_values(net):
    static = net.quantize(data_multiplier=60, weights_multipliers=100)
    with pytest.raises(TypeError, match="8-bit codes"):
        rnnprim.calibrate(static, [np.ones((3, WIDTH), np.uint8)], tolerance=0.1)


def test_the_report_prints_as_a_table():
    rejected = {"int8": 0.31, "bf16": 0.062}, {}
    report = rnnprim.CalibrationReport(
        ("f16", "int8"), (0.001, 0.02), rejected, (2000, 1000), 8000, 2.5, 0.05
    )
    assert str(report).splitlines() == [
        "layer  precision  error so far  weight bytes  rejected (error)",
        "    0  f16             1.0e-03         2,000  int8 (3.1e-01), bf16 (6.2e-02)",
        "    1  int8            2.0e-02         1,000  -",
        "error 2.0e-02 (tolerance 0.05), 38% of the size of f32, 2.50 times its speed",
    ]


def pretend_times(monkeypatch, **costs):
    """Each matrix takes the time of its precision, or 1."""

    def seconds(net):
        return sum(costs.get(name, 1) for pair in net._precisions for name in pair)

    def relative_times(nets, *_):
        return [seconds(net) / seconds(nets[0]) for net in nets]

    monkeypatch.setattr(search, "relative_times", relative_times)


@pytest.mark.parametrize("tolerance", [0, 1e-4, 1e-3, 0.1])
def test_the_fastest_choice_keeps_the_tolerance_and_can_be_repeated(net, tolerance):
    samples = sequences()
    fast, report = rnnprim.calibrate(net, samples, tolerance=tolerance, prefer="speed")
    assert report.error == pytest.approx(error(fast, net, samples)) and report.error <= tolerance
    assert np.array_equal(outputs(fast, samples), outputs(net.astype(report.precisions), samples))
    assert report.speedup >= 1 and not report.is_slower


@pytest.mark.parametrize(
    ("costs", "tolerance", "expected"),
    [
        ({"int16": 0.6, "int8": 0.4}, 0.1, "int8"),
        ({"int16": 0.6, "int8": 0.4}, 4e-4, "int16"),
        ({"int16": 0.6, "int8": 0.7}, 0.1, "int16"),
        ({"int16": 0.6, "bf16": 0.59, "int8": 0.585}, 0.1, "int16"),
        ({"int16": 0.98, "f16": 0.99, "bf16": 2, "int8": 1.5}, 0.1, "f32"),
    ],
)
def test_speed_takes_less_accuracy_only_for_a_clear_gain(
    net, costs, tolerance, expected, monkeypatch
):
    pretend_times(monkeypatch, **costs)
    fast, report = rnnprim.calibrate(net, sequences(), tolerance=tolerance, prefer="speed")
    assert fast.precision == expected
    assert report.speedup == pytest.approx(1 / costs.get(expected, 1))


def test_speed_keeps_only_the_input_matrix_wide_for_inputs_that_span_decades(monkeypatch):
    pretend_times(monkeypatch, int16=0.5)
    layer, recurrent = weights(layers=2)
    layer[0, 0, 0] = 0
    samples = [x * np.float32([1e4] + [1] * (WIDTH - 1)) for x in sequences()]
    net = rnnprim.RNN("lstm", layer, recurrent)
    fast, report = rnnprim.calibrate(net, samples, tolerance=1e-3, prefer="speed")
    assert fast.precision == report.precisions == (("f32", "int16"), "int16")
    assert report.rejected[0].keys() == {"input int16"} and report.rejected[0]["input int16"] > 0.01
    assert str(report).splitlines()[1].startswith("    0  f32/int16  ")


def test_speed_narrows_the_matrices_that_a_precision_can_hold(monkeypatch):
    pretend_times(monkeypatch, f16=0.5)
    layer, recurrent = weights(layers=2)
    layer[0, 0, 0, 0, 0] = 1e6
    net = rnnprim.RNN("lstm", layer, recurrent)
    _, report = rnnprim.calibrate(net, sequences(), tolerance=0.01, prefer="speed")
    assert report.precisions == (("f32", "f16"), "f16")
    assert report.rejected == ({"input f16": np.inf}, {})


@pytest.mark.parametrize(
    ("given", "int8", "longer"), [("f32", 1.5, 1.5), ("f32", 1.02, None), ("int16", 0.8, 1.6)]
)
def test_the_report_says_when_the_result_is_slower(net, given, int8, longer, monkeypatch):
    pretend_times(monkeypatch, int8=int8, int16=0.5)
    _, report = rnnprim.calibrate(net.astype(given), sequences(), tolerance=0.1)
    assert report.speedup == pytest.approx(1 / int8)
    assert report.is_slower == ("slower than what was given" in str(report)) == bool(longer)
    assert not longer or f"{longer:.2f} times as long" in str(report)


@pytest.mark.parametrize("seconds", [1e-4, 0.05])
def test_the_timing_survives_stalls_and_a_load_that_comes_and_goes(seconds, monkeypatch):
    rng, now = np.random.default_rng(0), [0.0]

    def run(cost, _):
        load = 3 if now[0] % 1.7 > 0.85 else 1
        now[0] += seconds * cost * load + (0.03 if rng.random() < 0.1 else 0)

    monkeypatch.setattr(timing, "_clock", lambda: lambda: now[0])
    times = timing.relative_times([1, 0.5, 1.5], range(40), run)
    assert times == pytest.approx([1, 0.5, 1.5], rel=0.02)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal_only(net, terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    rnnprim.calibrate(net, sequences(), tolerance=0.1)
    shown = screen.getvalue()
    if terminal:
        assert "calibrating layer 2 in int8 3/3\r" in shown
        assert shown.endswith(" \r")
    else:
        assert shown == ""


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"net": "model.pt"}, TypeError, "net is a str"),
        ({"tolerance": "0.1"}, TypeError, "tolerance must be a number"),
        ({"tolerance": True}, TypeError, "tolerance must be a number"),
        ({"tolerance": -0.1}, ValueError, "tolerance is -0.1"),
        ({"tolerance": np.nan}, ValueError, "tolerance must be finite.*nan"),
        ({"prefer": "fast"}, ValueError, "prefer must be one of 'size', 'speed'"),
        ({"samples": None}, TypeError, "samples is a NoneType"),
        ({"samples": []}, ValueError, "samples is empty"),
        ({"samples": [np.ones((0, 2, WIDTH))]}, ValueError, "samples is empty"),
        ({"samples": [[[1.0], [1.0, 2.0]]]}, ValueError, r"samples\[0\] cannot be read"),
        ({"samples": [np.ma.masked_all((2, WIDTH))]}, TypeError, r"samples\[0\] has masked values"),
        ({"samples": [*sequences(), np.ones((2, 5))]}, ValueError, r"samples\[3\]: x"),
        ({"samples": [np.full((2, WIDTH), np.nan)]}, ValueError, r"samples\[0\].*not finite"),
        ({"samples": [np.zeros((2, WIDTH))]}, ValueError, "only zeros"),
    ],
)
def test_bad_arguments_are_named(net, changes, kind, message):
    with pytest.raises(kind, match=message):
        rnnprim.calibrate(**{"net": net, "samples": sequences(), "tolerance": 0.1} | changes)
