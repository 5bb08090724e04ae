"""Whatever replaces one argument of a good call, the result is right or the error names it."""

import decimal
import fractions
import warnings

import numpy as np
import pytest
from cases import BOUNDS, KINDS, Case, arrays, error, guarded, same_bits

import rnnprim
from rnnprim.driver.reference import Reference

NESTED = []
NESTED.append(NESTED)
JUNK = [
    *(None, True, False, 0, 1, 2, -1, 2**63, -(2**64), 10**400, 0.5, 1e300, 1j),
    *(np.nan, np.inf, np.float16(1), np.int8(2), np.True_, np.longdouble(1), np.datetime64("2020")),
    *(fractions.Fraction(1, 2), decimal.Decimal(1), np.timedelta64(1)),
    *("", "f32", "1", "\0", "\ud800", b"f32", np.str_("f16"), bytearray(4)),
    *((), [], {}, set(), [None], (None, None), [[]], [[1], [1, 2]], {0: 1}, ["f32", 1], NESTED),
    *(object(), float, np.float32, len, ..., slice(None), range(2), np.ma.masked),
    *(np.array(1), np.array(0.5), np.array([1]), np.array(["f32"] * 2), np.zeros((0, 0))),
    *(np.zeros((1,) * 32), np.zeros(2, "f4, f4"), np.zeros(3, "V4"), np.empty((2, 5), object)),
]
DTYPES = [*"?BbhiQedgFO", ">f4", ">f2", ">i4", ">f8", "m8[s]", "U3", "S3"]


def distortions(value, rng):
    """Near misses of a good argument, some of which are good too."""
    if isinstance(value, tuple | list):
        yield from (value[:-1], value[::-1], value * 2, [*value], (*value,), iter(value), value[0])
        for index, part in enumerate(value):
            for other in [*distortions(part, rng), None]:
                yield type(value)([*value[:index], other, *value[index + 1 :]])
    elif isinstance(value, np.ndarray):
        axis = rng.integers(value.ndim)
        yield from (value.astype(dtype) for dtype in rng.choice(DTYPES, 6, replace=False))
        yield from (value.T, value[None], value[..., None], value[0], value.ravel(), value[:0])
        yield from (np.delete(value, 0, axis), value.repeat(2, axis), np.flip(guarded(value), axis))
        yield from (guarded(value.T).T, np.broadcast_to(value.flat[0], value.shape))
        yield from (value.tolist(), memoryview(value), np.ma.array(value), -value, value + 1)
        yield np.ma.array(value, mask=True)


def attempts(good, seed, function):
    """Yields (arguments, result) for the calls that are accepted."""
    rng = np.random.default_rng(seed)
    yield good, function(**good)
    for name, value in good.items():
        for other in [*JUNK, *distortions(value, rng)]:
            arguments = good | {name: other}
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("error")
                    result = function(**arguments)
            except (TypeError, ValueError) as refusal:
                # Arguments that must fit each other are all suspects; the message names one.
                words = str(refusal).replace("[", " ").replace(",", " ").split()
                assert set(words) & good.keys(), (name, type(other), refusal)
            else:
                yield arguments, result


def real(value):
    if isinstance(value, tuple | list) and any(isinstance(part, np.ndarray) for part in value):
        return [real(part) for part in value]
    return None if value is None else np.asarray(value, np.float64)


def assert_close(got, expected):
    narrow = any(array.dtype.itemsize == 2 for array in arrays(got))
    assert error(got, expected) < BOUNDS["f16" if narrow else "f32"]


@pytest.mark.parametrize(("seed", "kind"), [(0, "projection"), (1, "vanilla_augru")])
@pytest.mark.parametrize("method", ["__call__", "final_state"])
def test_calls(seed, kind, method):
    case = Case(direction="concat", **KINDS[kind])
    x, given = case.inputs(2, 3, ragged=True)
    good = {"x": x, "attention": None, **given}
    if method == "__call__":
        good["out"] = np.zeros((2, 3, case.net.output_size), np.float32)
    for a, got in attempts(good, seed, getattr(case.net, method)):
        y, state = case.reference(
            a["x"], a["state"], lengths=a["lengths"], attention=a["attention"]
        )
        assert_close(got, (y, state) if "out" in good else state)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", ["frame", "chunk"])
def test_feeding_a_stream(batch, name):
    case = Case("lbr_augru")
    x, given = case.inputs(2, batch)
    good = {name: x, "attention": given["attention"], "out": np.zeros((2, batch, 7), np.float32)}
    good = {key: value[0] if name == "frame" else value for key, value in good.items()}

    def feed(**arguments):
        stream = case.net.stream(batch)
        return (stream.step if name == "frame" else stream)(**arguments)

    for a, y in attempts(good, batch, feed):
        x, scores = real(a[name]).reshape(-1, batch, 5), real(a["attention"]).reshape(-1, batch, 1)
        assert_close(y, case.reference(x, attention=scores)[0].reshape(y.shape))


@pytest.mark.parametrize("batch", [1, 3])
def test_making_setting_and_resetting_a_stream(batch):
    case = Case("lstm", layers=2)

    def prepare(batch, state, rows):
        stream = case.net.stream(batch)
        stream.state = state
        stream.reset(rows)
        return stream.state

    good = {"batch": batch, "state": case.inputs(1, batch)[1]["state"], "rows": range(0)}
    for base in good, good | {"rows": np.array([0])}:
        for a, got in attempts(base, batch, prepare):
            for part, given in zip(got, a["state"] or (None, None), strict=True):
                expected = np.zeros(part.shape, np.float32)
                if given is not None and a["rows"] is not None:
                    expected[...] = np.reshape(given, part.shape)
                    rows = list(a["rows"]) if isinstance(a["rows"], tuple) else a["rows"]
                    expected[:, np.arange(batch)[rows]] = 0
                assert same_bits(part, expected)


def test_building_and_replacing_weights():
    case = Case("lstm", 3, 4, peephole=True, projection=2, activation="relu", alpha=0.5)
    x = case.uniform(1, 1, 3)
    good = {"cell": "lstm", "direction": "left2right", "stacking": "joined", "state_size": None}
    good |= {"gate_activation": "logistic", "batch_first": False} | case.options | case.weights
    for function, base in (rnnprim.RNN, good), (case.net.with_weights, case.weights):
        for a, net in attempts(base, 0, function):
            if abs(alpha := float(a.get("alpha", 0.5))) < 10:  # else f32 overflows
                sample = np.resize(x, (1, 1, net.input_size))
                assert_close(net(sample), Reference(**good | a | {"alpha": alpha})(sample))


def test_deriving_networks():
    case = Case("lstm", hidden=18, layers=2, projection=9)
    x, given = case.inputs(2, 3)
    net, reference = case.net, case.reference
    for _, narrow in attempts({"precision": ["bf16", "f16"]}, 0, net.astype):
        assert error(narrow(x, **given), reference(x, **given)) < BOUNDS["bf16"]
    for _, moved in attempts({"name": "generic"}, 0, net.to_isa):
        assert_close(moved(x, **given), reference(x, **given))
    good = {"gate_scales": np.float32([0.5, 0.25, 1, 0.5]), "cell_scale": 0.5}
    for a, linear in attempts(good, 0, net.linearized):
        if abs(a["cell_scale"]) < 10:
            expected = reference.linearized(real(a["gate_scales"]), float(a["cell_scale"]))
            assert_close(linear(x, **given), expected(x, **given))
    for a, fixed in attempts(case.quantization(), 0, net.quantize):
        plain = {name: np.float32(a[name]).item() for name in ("data_multiplier", "data_shift")}
        assert error(fixed(x, **given), reference.quantize(**a | plain)(x, **given)) < 1e-2


def test_choosing_the_isa_and_threads():
    for a, manager in attempts({"name": "generic"}, 0, rnnprim.isa.use):
        with manager:
            assert rnnprim.isa.active() == a["name"]
    for a, _ in attempts({"n": 3}, 0, rnnprim.set_num_threads):
        assert rnnprim.get_num_threads() == a["n"]
