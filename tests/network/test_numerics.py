"""Activations, rounding, NaN, huge values, subnormals and the floating-point mode."""

import platform

import numpy as np
import pytest
from cases import KINDS, LIBC, Case, arrays, error, same_bits

import rnnprim
from rnnprim.driver.reference import round_to

FLUSHES = platform.machine() in ("x86_64", "AMD64", "aarch64", "arm64")
ROUND_UPWARD = {"x86_64": 0x800, "AMD64": 0x200, "aarch64": 0x400000, "arm64": 0x400000}.get(
    platform.machine(), 2
)


def plain_rnn(weights, **options):
    """y = activation(x @ weights)."""
    width = weights.shape[1]
    return rnnprim.RNN(
        "rnn", [weights[None, :, None]], np.zeros((1, 1, width, 1, width)), **options
    )


def activate(values, activation):
    return plain_rnn(np.ones((1, 1)), activation=activation)(values.reshape(1, -1, 1))[0].ravel()


def every_scale(largest):
    """Both signs, spread evenly over the bit patterns of normal numbers."""
    first, last = np.float32([1e-37, largest]).view(np.uint32)
    values = np.arange(first, last, 20011, np.uint32).view(np.float32)
    return np.concatenate([values, -values, np.linspace(-largest, largest, 50000, dtype="f4")])


def test_tanh_keeps_its_relative_accuracy_down_to_the_smallest_numbers(isa):
    x = every_scale(12)
    y = activate(x, "tanh")
    assert np.abs(y / np.tanh(np.float64(x)) - 1).max() < 4e-7
    assert np.abs(y).max() == 1


def test_the_logistic_keeps_its_relative_accuracy_far_into_its_tail(isa):
    x = every_scale(80)
    y, exact = activate(x, "logistic"), 1 / (1 + np.exp(-np.float64(x)))
    assert np.abs(y - exact).max() < 1.5e-7
    assert (np.abs(y / exact - 1) < 4e-7 + 8e-8 * np.maximum(-x, 0)).all()
    assert y.max() == 1


def test_activations_saturate_exactly(isa):
    huge = np.float32([89, 200, 1e10, 3e38, np.inf])
    for activation, low in ("tanh", -1), ("logistic", 0):
        assert activate(huge, activation).tolist() == [1] * 5
        assert activate(-huge, activation).tolist() == [low] * 5
    assert activate(-huge, "relu").tolist() == [0] * 5
    assert same_bits(activate(huge, "relu"), huge)


@pytest.mark.parametrize("kind", KINDS)
def test_huge_inputs_saturate_the_gates(isa, precision, kind):
    case = Case(inputs=1, hidden=17, **KINDS[kind])
    x, given = case.inputs()
    x *= 1e30
    assert error(case.in_precision(precision)(x, **given), case.reference(x, **given)) < 2.5e-2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hidden", [4, 17])
def test_nan_stays_nan_within_its_row(isa, precision, kind, hidden):
    clamps = {"activation": "relu"} | (
        {} if kind == "rnn" else {"gate_activation": "hard_sigmoid_0.2"}
    )
    for options in {}, clamps, {"activation": "relu", "alpha": 0.1}:
        case = Case(hidden=hidden, layers=2, **options, **KINDS[kind])
        net, (x, given) = case.in_precision(precision), case.inputs(3, 2)
        clean = net(x, **given)
        x[1, 0, 0] = np.nan
        y, *state = arrays(got := net(x, **given))
        assert all(np.isnan(part[:, 0]).all() for part in (y[1:], *state))
        assert same_bits(y[0], clean[0][0])
        assert same_bits([a[:, 1] for a in arrays(got)], [a[:, 1] for a in arrays(clean)])


@pytest.mark.parametrize("kind", KINDS)
def test_nan_left_in_scratch_memory_reaches_no_later_call(isa, precision, kind):
    case = Case(hidden=17, layers=2, direction="sum", **KINDS[kind])
    net, (x, given) = case.in_precision(precision), case.inputs(3, 5, ragged=True)
    clean = net(x, **given)
    for poison in np.nan, np.inf:
        net(np.full_like(x, poison), **given)
        assert same_bits(net(x, **given), clean)


def test_every_f16_is_read_exactly_and_ties_are_written_to_even(isa):
    identity = plain_rnn(np.eye(16)).linearized([1])
    finite = np.arange(0x7C00, dtype=np.uint16).view(np.float16).reshape(1, -1, 16)
    for halves in finite, -finite:
        wide = np.float32(halves)
        assert np.array_equal(identity(halves, out=np.empty_like(wide))[0], wide)
        with np.errstate(over="ignore"):
            ties = (wide + np.float32(np.nextafter(halves, np.float16(0)))) / 2
            for x in ties, np.nextafter(ties, wide), wide * np.float32(1.001):
                assert np.array_equal(identity(x, out=np.empty_like(halves))[0], np.float16(x))


def test_bf16_rounds_both_operands_and_f16_only_the_weights(isa):
    case = Case()
    weights, x = case.uniform(37, 21), case.uniform(1, 9, 37)
    net = plain_rnn(weights).linearized([1])
    assert error(net.astype("bf16")(x)[0], round_to("bf16", x) @ round_to("bf16", weights)) < 3e-7
    assert error(net.astype("f16")(x)[0], x @ round_to("f16", weights)) < 3e-7


def test_int8_has_a_scale_for_each_channel_and_each_activation_vector(isa):
    """Integers that reach 127, times a power of two for each row or column, lose nothing."""
    rng = np.random.default_rng(0)
    x, weights = rng.integers(-127, 128, (2, 9, 70)), rng.integers(-127, 128, (70, 21))
    x[..., 3], weights[5] = -127, 127
    x, weights = x * 2.0 ** rng.integers(-30, 30, (2, 9, 1)), weights * 2.0 ** np.arange(-10, 11)
    x[0, 0] = weights[:, 0] = 0
    y, _ = plain_rnn(weights).linearized([1]).astype("int8")(x)
    np.testing.assert_allclose(y, x @ weights, rtol=4e-7)


def subnormals_work():
    return np.float32(2.0**-126) * np.float32(0.5) * np.float32(2) == np.float32(2.0**-126)


@pytest.mark.parametrize(("batch", "hidden"), [(1, 4), (48, 32), (1, 400)])
def test_subnormals_are_flushed_in_every_thread_and_only_inside_the_call(isa, batch, hidden):
    """h halves at each step, from just above the smallest normal number."""
    halving = np.eye(hidden).reshape(1, 1, hidden, 1, hidden) / 2
    net = rnnprim.RNN("rnn", np.zeros((1, 1, 1, 1, hidden)), halving, activation="relu")
    rnnprim.set_num_threads(3)
    y, _ = net(np.zeros((40, batch, 1)), np.full((1, batch, hidden), 2.0**-120))
    assert (y[5] == 2.0**-126).all()
    assert (np.float64(y[6]) == (0 if FLUSHES else 2.0**-127)).all()
    assert subnormals_work()
    with pytest.raises(MemoryError):
        Case(layers=2, direction="sum").net.final_state(np.broadcast_to(np.float32(0), (2**45, 5)))
    assert subnormals_work()


def test_the_rounding_mode_of_the_caller_is_kept_and_has_no_say(isa, precision):
    case = Case("lstm", hidden=21)
    net, (x, given) = case.in_precision(precision), case.inputs()
    expected = net(x, **given)
    one, little = np.float32(1), np.float32(2**-30)
    assert LIBC.fesetround(ROUND_UPWARD) == 0
    try:
        got = net(x, **given)
        assert one + little > one
    finally:
        LIBC.fesetround(0)
    assert same_bits(got, expected)
