"""Operators on NaN, infinities, signed zeros, subnormals and huge numbers."""

import math

import numpy as np
import pytest
from onnx_models import noise, parse, session
from single_nodes import assert_as_theirs, assert_equal, assert_gives, theirs, with_fed

import rnnprim

each = pytest.mark.parametrize
NAN, INF, LEAST = np.nan, np.inf, 2.0**-149
SIZES = 0, LEAST, 1e-39, 1e-30, 1e-8, 0.5, 1, 1.5, 2, 2.5, 3, 20, 95, 200, 1e10, 1e20, 3e38, INF
EDGES = np.float32([NAN, *SIZES, *(-float(size) for size in SIZES)])
LEFT, RIGHT = (grid.ravel() for grid in np.meshgrid(EDGES, EDGES))
ROWS = np.float32(
    [
        [NAN, 1, 2, 2],
        [1, NAN, 2, 1],
        [2, 1, NAN, NAN],
        [NAN, NAN, NAN, NAN],
        [-INF, NAN, -INF, NAN],
        [INF, 1, NAN, INF],
        [-INF, -INF, -INF, -INF],
        [0, -0.0, 0, -0.0],
        [1e-40, 0, 2e-40, -1e-41],
    ]
)


def in_float64(function, *arrays):
    with np.errstate(all="ignore"):
        result = np.asarray(function(*(np.float64(array) for array in arrays)))
        return result.astype(np.float32) if result.dtype.kind == "f" else result


def softplus(x):
    return np.logaddexp(0, x)


def logistic(x):
    return np.exp(-softplus(-x))


EXACT = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
}


@each("operator", EXACT)
def test_exact_functions_are_exact_to_the_sign_of_zero(isa, operator):
    arrays = [LEFT, RIGHT][: EXACT[operator].nin]
    expected = in_float64(EXACT[operator], *arrays)
    assert_gives([expected], operator, *arrays)
    proto, feeds = with_fed(2, operator, *arrays)
    (got,) = rnnprim.Model(proto).run(None, feeds)
    assert np.array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))


@each("operator", ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Max", "Min"])
def test_comparisons_tell_subnormals_from_zero(isa, operator):
    assert_as_theirs(operator, LEFT, RIGHT, rtol=0, atol=0)


@each("operator, options", [("Sign", {}), ("Cast", {"to": 9}), ("IsNaN", {}), ("IsInf", {})])
def test_a_subnormal_has_a_sign_and_is_true(isa, operator, options):
    assert_as_theirs(operator, EDGES, rtol=0, atol=0, **options)


SMOOTH = {
    "Exp": np.exp,
    "Log": np.log,
    "Sigmoid": logistic,
    "Softplus": softplus,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Mish": lambda x: x * np.tanh(softplus(x)),
}


@each("operator", SMOOTH)
def test_smooth_functions_keep_their_relative_error_over_the_whole_domain(isa, operator):
    x = np.float32([*EDGES, *np.linspace(-104, 89, 773), *np.geomspace(LEAST, 3e38, 500)])
    rtol, atol = {"Mish": (2e-6, 128 * LEAST), "Sigmoid": (7e-6, 2e-35)}.get(
        operator, (2e-6, LEAST)
    )
    assert_gives([in_float64(SMOOTH[operator], x)], operator, x, rtol=rtol, atol=atol)


@each(
    "nodes, function",
    [
        ("p = Sigmoid(x)", logistic),
        ("p = Softplus(x)", softplus),
        ("p = Softmax(x)", lambda x: np.exp(x) / np.exp(x).sum()),
        ("p = Pow(e, x)", np.exp),
        ("q = Exp(x) p = Sqrt(q)", lambda x: np.exp(x / 2)),
        ("q = Exp(x) p = Tanh(q)", lambda x: np.tanh(np.exp(x))),
        ("q = Exp(x) p = MatMul(q, same)", np.exp),
        (
            "q = Exp(x) p = CumSum<reverse = 1>(q, one)",
            lambda x: np.cumsum(np.exp(x)[0, ::-1])[::-1],
        ),
    ],
)
def test_the_logarithm_of_a_tiny_probability_is_finite(isa, nodes, function):
    x = np.float32([[0, -20, -60, -86, -88, -90, -95]])
    constants = {"e": np.float32(np.e), "same": np.eye(7, dtype=np.float32), "one": 1}
    model = rnnprim.Model(parse(f"(float[1, 7] x) => (y) {{ {nodes} y = Log(p) }}", **constants))
    expected = in_float64(lambda x: np.log(function(x)), x).reshape(1, 7)
    assert_equal(model.run(None, {"x": x}), [expected], 1e-5, 1e-6)


@each("fmod, function", [(1, np.fmod), (0, np.remainder)])
def test_remainders_are_exact_for_any_quotient(isa, fmod, function):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 2**32, (2, 3000), np.uint32).view(np.float32)
    a, b = np.append(a, LEFT), np.append(b, RIGHT)
    assert_gives([in_float64(function, a, b)], "Mod", a, b, fmod=fmod, opset=28)


def test_powers_of_every_pair_of_edges(isa):
    assert_gives([in_float64(np.power, LEFT, RIGHT)], "Pow", LEFT, RIGHT, rtol=2e-7, atol=LEAST)


@each("exponent", [0, 1, 2, 3, -1, -2, -3, -8, 8, 9, 0.5, -0.5, 1 / 3, INF, NAN])
def test_powers_with_one_exponent(exponent):
    y = np.float32(exponent)
    expected = in_float64(np.power, EDGES, np.full_like(EDGES, y))  # or NumPy takes a root
    assert_gives([expected], "Pow", EDGES, y, rtol=1e-6, atol=LEAST)


def test_a_power_that_a_float_can_hold_is_exact(isa):
    """Files count with such powers, and cast them to integers."""
    x = np.float32([*[2] * 277, *[10] * 11, *[-3] * 16, *np.arange(40) ** 2])
    y = np.float32([*range(-149, 128), *range(11), *range(16), *[1.5] * 40])
    assert_gives([in_float64(np.power, x, y)], "Pow", x, y)


def test_a_large_power_is_as_accurate_as_a_small_one(isa):
    x = np.float32(np.geomspace(1e-3, 1e3, 2000))
    y = np.float32(np.random.default_rng(0).uniform(-85, 85, 2000) / np.log(x))
    assert_gives([in_float64(np.power, x, y)], "Pow", x, y, rtol=1.2e-7)


@each("bounds", [(), (0,), (None, 1), (-INF, INF), (3, 1)])
def test_a_bound_that_clip_leaves_out_is_the_largest_finite_number(bounds):
    given = [None if bound is None else np.float32(bound) for bound in bounds]
    assert_as_theirs("Clip", EDGES, *given, rtol=0, atol=0)


@each("operator", ["Relu", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Selu", "Celu", "Gelu"])
def test_an_activation_keeps_nan_and_saturates(operator):
    expected = np.where(np.isnan(EDGES), NAN, theirs(operator, EDGES)[0])
    assert_gives([expected], operator, EDGES, rtol=1e-5, atol=1e-6)


@each("largest", [0, 1])
@each("k", [1, 2, 4])
def test_top_k_puts_nan_above_infinity(largest, k):
    assert_as_theirs("TopK", ROWS, [k], largest=largest, outputs=2, rtol=0, atol=0)


@each("operator", ["ArgMax", "ArgMin"])
@each("last", [0, 1])
def test_the_place_of_an_extreme_passes_over_nan_unless_that_is_first(operator, last):
    assert_as_theirs(operator, ROWS, axis=1, select_last_index=last)
    assert_as_theirs(operator, ROWS.T, axis=0, select_last_index=last, keepdims=0)


@each("operator, function", [("ReduceMax", np.max), ("ReduceMin", np.min), ("ReduceSum", np.sum)])
def test_a_reduction_keeps_nan_in_its_row(isa, operator, function):
    assert_gives([in_float64(lambda x: function(x, 1), ROWS)], operator, ROWS, [1], keepdims=0)


def test_the_logarithm_of_a_sum_of_exponentials_never_overflows():
    x = np.float32([[3e38, 3e38], [-3e38, -3e38], [-INF, -INF], [INF, 1], [-INF, 2], [NAN, INF]])
    expected = in_float64(lambda x: np.logaddexp(*x.T), x)
    assert_gives([expected], "ReduceLogSumExp", x, [1], keepdims=0, rtol=1e-6)


@each("p", [1, 2])
def test_a_tiny_vector_is_normalized(p):
    x = np.float32([[3e-20, -4e-20], [0, 0], [1, NAN]]) ** (3 - p)
    assert_as_theirs("LpNormalization", x, p=p, rtol=1e-4)
    assert_as_theirs(f"ReduceL{p}", x, [1], rtol=1e-4, atol=0)


@each("options", [{}, {"exclusive": 1}, {"reverse": 1}, {"exclusive": 1, "reverse": 1}])
def test_a_cumulative_sum_adds_in_order(isa, options):
    """A phase that is summed over a long signal drifts, and files rely on the same drift."""
    for x in np.full(3000, 0.1), [1e8, 1, -1e8, 1, 1], [-3e38, 3e38, 3e38, -3e38], [1, INF, 2, NAN]:
        assert_as_theirs("CumSum", np.float32(x), 0, rtol=0, atol=0, **options)
    for axis in range(3):
        assert_as_theirs("CumSum", noise(5, 37, 19), axis, rtol=0, atol=0, **options)


@each(
    "bounds",
    [(0, 1, 0.1), (1, 500, 0.1), (0, 0.6, 0.2), (2, -1, -0.3), (1, 0, 0.5), (-1.3, 2.6, 0.3)],
)
def test_a_range_of_floats_adds_its_step_again_and_again(bounds):
    assert_as_theirs("Range", *np.float32(bounds), rtol=0, atol=0)


def test_a_pool_of_masked_steps_is_finite():
    """So that a mask of zeros may then multiply it."""
    x = np.float32([[[-INF, -INF, 1, -INF], [-INF] * 4]])
    assert_as_theirs("MaxPool", x, kernel_shape=[2], pads=[1, 1])
    assert_as_theirs("GlobalMaxPool", x)


@each("size, scale", [(1e20, 1e30), (1e-20, 1e-30)])
def test_a_scale_after_a_product_does_not_push_its_weights_out_of_range(size, scale):
    a, b = noise(2, 30) / np.float32(size), noise(30, 20) * np.float32(size)
    assert_as_theirs("Gemm", a, b, alpha=scale, rtol=1e-3, atol=0)


@each("nodes", ["y = Mul(z, gains)", "y = Div(z, gains)"])
def test_a_scale_of_zero_or_infinity_after_a_product(nodes):
    text = f"(float[N, 30] x) => (y) {{ z = MatMul(x, w) {nodes} }}"
    proto = parse(text, w=noise(30, 12), gains=np.float32([0, INF, 1, -INF] * 3))
    feeds = {"x": noise(3, 30)}
    assert_equal(rnnprim.Model(proto).run(None, feeds), session(proto).run(None, feeds), 1e-4)


def fourier_bank(taps):
    """Under a periodic window, whose first tap is zero."""
    angles = 2 * np.pi * np.arange(taps) / taps
    waves = np.arange(taps // 2)[:, None] * angles
    bank = np.vstack([np.cos(waves), np.sin(waves)]) * (1 - np.cos(angles))
    return np.float32(bank.round(12))[:, None]


@each("odd", [NAN, INF, -INF, 1e30])
@each(
    "shape, w, options",
    [
        ((1, 64, 40), noise(64, 64, 3), {"pads": [1, 1]}),
        ((1, 64, 40), noise(64, 64, 3) * np.float32([0, 1, 1]), {"pads": [1, 1]}),
        ((2, 16, 9, 10), noise(16, 16, 3, 3), {"pads": [1] * 4}),
        ((2, 16, 9, 10), np.tril(noise(16, 16, 3, 3)), {"pads": [1] * 4}),
        ((1, 32, 90), noise(32, 1, 5), {"group": 32, "pads": [4, 0]}),
        ((1, 1, 400), fourier_bank(64), {"strides": [16]}),
    ],
    ids=["tiles", "masked tiles", "picture", "masked picture", "depthwise", "mirrored"],
)
def test_an_odd_sample_reaches_only_the_outputs_that_read_it(shape, w, options, odd):
    for place in 16, 17, 37:
        x = noise(*shape)
        x.flat[place] = odd
        proto, feeds = with_fed(1, "Conv", x, w, **options)
        (got,), (expected,) = rnnprim.Model(proto).run(None, feeds), theirs("Conv", x, w, **options)
        huge = np.isfinite(expected) & (np.abs(expected) > 1e6)
        assert_equal([got[~huge]], [expected[~huge]], 1e-4, 1e-3)
        assert_equal([got[huge]], [expected[huge]], 1e-4, 1e25)


@each("operator, gates", [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@each("direction, ways", [("forward", 1), ("reverse", 1), ("bidirectional", 2)])
@each("lengths", [[0, 3, 1], [0, 0, 0]])
def test_a_row_with_no_steps_forgets_its_first_state(operator, gates, direction, ways, lengths):
    weights, parts = [noise(ways, gates * 4, n) for n in (2, 4)], 1 + (operator == "LSTM")
    arrays = noise(3, 3, 2), *weights, None, np.int32(lengths), *[noise(ways, 3, 4)] * parts
    assert_as_theirs(operator, *arrays, hidden_size=4, direction=direction, outputs=1 + parts)
