"""Integers of every type keep their whole range, and wrap.

NumPy and Python's own integers are the oracles. ONNX Runtime confirms them in the types that it
has for most operators, except where it goes through float64.
"""

import itertools
import pickle

import numpy as np
import pytest
from cases import same_bits
from onnx import helper
from onnx_models import assert_matches, noise, parse
from single_nodes import assert_as_theirs, assert_equal, assert_gives, theirs, with_fed

import rnnprim

each = pytest.mark.parametrize
SIGNED, UNSIGNED = ([f"{sign}int{bits}" for bits in (8, 16, 32, 64)] for sign in ("", "u"))
INTEGERS, WIDE = SIGNED + UNSIGNED, ["int32", "int64", "uint32", "uint64"]
CONFIRMED = "int32", "int64"
LENGTHS = 0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 65, 255, 257, 1031


def ends(dtype):
    """The ends of the type, and the numbers around those of narrower types and of floats."""
    if dtype == "bool":
        return np.array([False, True])
    info = np.iinfo(dtype)
    powers = 0, 1, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64
    near = {sign * 2**power + step for power in powers for sign in (1, -1) for step in (-1, 0, 1)}
    return np.array(sorted(n for n in near if info.min <= n <= info.max), dtype)


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(ends(dtype), ends(dtype))]


def drawn(dtype, *shape, seed=0):
    """Half of the elements are ends, and half are any numbers of the type."""
    rng = np.random.default_rng([seed, *shape])
    some = ends(dtype)
    anything = rng.integers(int(some[0]), int(some[-1]), shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < 0.5, rng.choice(some, shape), anything)


def wrapped(numbers, dtype):
    """Python's integers, modulo the size of the type."""
    return np.array(np.asarray(numbers, object) % 2**64, np.uint64).astype(dtype)


def check(expected, operator, *arrays, **options):
    if arrays[0].dtype.name in CONFIRMED:
        assert_equal(theirs(operator, *arrays, **options), expected)
    assert_gives(expected, operator, *arrays, **options)


BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}


@each("dtype", INTEGERS)
def test_arithmetic_and_comparisons_of_all_ends(isa, dtype):
    for operator, function in BINARY.items():
        assert_gives([function(*pairs(dtype))], operator, *pairs(dtype))


@each("dtype", CONFIRMED)
@each("operator", ["Add", "Sub", "Mul", "Less"])
def test_arithmetic_wraps_as_in_onnx_runtime(operator, dtype):
    assert_as_theirs(operator, *pairs(dtype))


@each("dtype", INTEGERS)
def test_quotients_go_towards_zero_and_remainders_take_either_sign(isa, dtype):
    a, b = pairs(dtype)
    kept = (b != 0) & ((a != np.iinfo(dtype).min) | (b.astype(object) != -1))
    a, b = a[kept], b[kept]
    x, y = a.astype(object), b.astype(object)
    quotient = abs(x) // abs(y) * np.where((x < 0) == (y < 0), 1, -1)
    check([wrapped(quotient, dtype)], "Div", a, b)
    check([wrapped(x % y, dtype)], "Mod", a, b)
    assert_gives([wrapped(x - quotient * y, dtype)], "Mod", a, b, fmod=1)


@each("dtype", INTEGERS)
@each("divisor", [1, 2, 7, 64, 127])
def test_division_by_one_number(dtype, divisor):
    a, b = drawn(dtype, 200), np.array(divisor, dtype)
    check([(a - np.fmod(a, b)) // b], "Div", a, b)
    check([a % b], "Mod", a, b)


@each("dtype", SIGNED)
def test_the_least_integer_over_minus_one_wraps(isa, dtype):
    a, b = np.full(19, np.iinfo(dtype).min, dtype), np.full(19, -1, dtype)
    assert_gives([a], "Div", a, b)
    assert_gives([0 * a], "Mod", a, b)


@each("dtype", ["uint8", "int32", "int64", "uint64"])
@each("operator", ["Div", "Mod"])
def test_division_by_zero_raises_and_the_model_goes_on(operator, dtype):
    proto, feeds = with_fed(2, operator, np.full(9, 7, dtype), np.full(9, 4, dtype))
    model = rnnprim.Model(proto)
    with pytest.raises(ValueError, match=r"zero|\b0\b"):
        model.run(None, feeds | {"a1": np.arange(9, dtype=dtype)})
    assert model.run(None, feeds)[0].tolist() == [1 if operator == "Div" else 3] * 9


@each("dtype", INTEGERS)
def test_functions_of_one_integer(isa, dtype):
    x, low, high = ends(dtype), np.array(3, dtype), np.array(np.iinfo(dtype).max - 1, dtype)
    check([np.abs(x)], "Abs", x)
    check([np.sign(x)], "Sign", x)
    check([np.clip(x, low, high)], "Clip", x, low, high)
    check([np.minimum(x, low)], "Clip", x, None, low)
    if dtype in SIGNED:
        check([-x], "Neg", x)
        assert_gives([np.maximum(x, 0)], "Relu", x)
        assert_gives([np.where(x < 0, x * low, x)], "PRelu", x, low)


def test_logic(isa):
    a, b = drawn("bool", 67), drawn("bool", 67, seed=1)
    for operator, expected in {"And": a & b, "Or": a | b, "Xor": a ^ b, "Equal": a == b}.items():
        assert_gives([expected], operator, a, b)
    assert_gives([~a], "Not", a)


@each("source", [*INTEGERS, "bool"])
def test_casts_keep_the_low_bits_and_round_once_to_a_float(isa, source):
    x = np.concatenate([ends(source), drawn(source, 50)])
    if source.endswith("64"):  # through float64 this would be a tie, and go down
        x = np.append(x, np.array(2**60 + 2**36 + 1, source))
    for target in map(np.dtype, [*INTEGERS, "bool", "float32"]):
        check([x.astype(target)], "Cast", x, to=helper.np_dtype_to_tensor_dtype(target))


@each("dtype", INTEGERS)
def test_a_float_is_cut_towards_zero_over_the_whole_range(isa, dtype):
    info = np.iinfo(dtype)
    x = np.float32([0.9, -0.9, 1.5, -1.5, 126.99, *ends(dtype), info.max * (1 - 2**-23)])
    x = x[[info.min <= int(number) <= info.max for number in x]]
    expected = np.array([int(number) for number in x], dtype)
    assert_gives([expected], "Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@each("dtype", ["int8", "uint8", "int16", "uint16"])
def test_a_float_past_a_narrow_type_wraps(isa, dtype):
    x = np.float32([-1.5, 300.7, -200, 70_000, -40_000])
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    assert_gives([x.astype(np.int32).astype(dtype)], "Cast", x, to=code)


@each("dtype", CONFIRMED)
def test_powers_are_exact(isa, dtype):
    cases = itertools.product([-10, -3, -2, -1, 0, 1, 2, 3, 7, 46_340], [*range(64), 101])
    x, y = np.array([(a, b) for a, b in cases if abs(a**b) <= np.iinfo(dtype).max], dtype).T
    expected = wrapped(x.astype(object) ** y.astype(object), dtype)
    for exponents in y, y.astype(np.int32), y.astype(np.float32):
        assert_gives([expected], "Pow", x, exponents)


@each("dtype", CONFIRMED)
@each("exponent", [2, 3, -1, -2, 0, np.float32(0.5), np.float32(2), np.float32(-1)])
def test_powers_with_one_exponent(dtype, exponent):
    x = np.array([1, 2, 3, 4, 9, 24, 25, 1000, 1289], dtype)
    assert_as_theirs("Pow", x if exponent == 0.5 else np.append(x, -x), exponent)


@each("dtype", CONFIRMED)
def test_squares_wrap(dtype):
    check([ends(dtype) ** 2], "Pow", ends(dtype), np.array(2, dtype))


@each("dtype", WIDE)
@each("axis", [0, 1])
def test_sums_and_products_along_an_axis_wrap(isa, dtype, axis):
    x = drawn(dtype, 19, 37) | 1
    exact = x.astype(object)
    for name, terms in {"Sum": exact, "L1": abs(exact), "SumSquare": exact**2}.items():
        assert_gives([wrapped(terms.sum(axis), dtype)], f"Reduce{name}", x, [axis], keepdims=0)
    assert_gives([wrapped(exact.prod(axis), dtype)], "ReduceProd", x, [axis], keepdims=0)
    check([wrapped(exact.cumsum(axis), dtype)], "CumSum", x, axis)


@each("dtype", CONFIRMED)
@each("shape", [(5, 3), (2, 0)])
def test_a_mean_of_integers_is_exact_and_goes_towards_zero(dtype, shape):
    assert_as_theirs("ReduceMean", drawn("int32", *shape).astype(dtype), [1])


@each("dtype", CONFIRMED)
def test_a_norm_of_integers_does_not_wrap_on_the_way(dtype):
    x = np.array([[3, 4], [300_000, -400_000], [1, 1], [3 << 28, 4 << 28]], dtype)
    assert_as_theirs("ReduceL2", x, [1])


@each("dtype", [*INTEGERS, "bool"])
@each("axis", [0, 1])
def test_extremes_and_their_places(isa, dtype, axis):
    x = drawn(dtype, 11, 35)
    for name, extreme, place in ("Max", np.max, np.argmax), ("Min", np.min, np.argmin):
        assert_gives([extreme(x, axis)], f"Reduce{name}", x, [axis], keepdims=0)
        if dtype != "bool":
            check([place(x, axis)], f"Arg{name}", x, axis=axis, keepdims=0)


@each("dtype", [*INTEGERS, "bool"])
def test_the_extreme_of_nothing_is_the_other_end(dtype):
    x = np.zeros((2, 0), dtype)
    assert_gives([ends(dtype)[[0, 0]]], "ReduceMax", x, [1], keepdims=0)
    assert_gives([ends(dtype)[[-1, -1]]], "ReduceMin", x, [1], keepdims=0)


@each("dtype", INTEGERS)
@each("largest", [0, 1])
def test_top_k_tells_neighbours_apart(dtype, largest):
    x = drawn(dtype, 3, 90)
    order = np.argsort(x.astype(object) * (-1 if largest else 1), 1, kind="stable")
    for k in 1, 40:
        expected = [np.take_along_axis(x, order[:, :k], 1), order[:, :k]]
        check(expected, "TopK", x, [k], largest=largest, outputs=2)


@each("dtype", WIDE)
def test_matrix_products_wrap(isa, dtype):
    a, b, c = drawn(dtype, 5, 19), drawn(dtype, 19, 9), drawn(dtype, 9)
    exact = a.astype(object) @ b.astype(object)
    check([wrapped(exact, dtype)], "MatMul", a, b)
    check([wrapped(exact.T, dtype)], "Einsum", a, b, equation="ik,kj->ji")
    assert_gives([wrapped(exact + c.astype(object), dtype)], "Gemm", a, b, c)
    doubled = wrapped(2 * exact + 3 * c.astype(object), dtype)
    assert_gives([doubled], "Gemm", a, b, c, alpha=2.0, beta=3.0)


@each("dtype", [*INTEGERS, "bool"])
def test_moving_elements_keeps_every_bit(isa, dtype):
    x, other, last = drawn(dtype, 5, 19), drawn(dtype, 5, 19, seed=1), ends(dtype)[-1]
    places, mask = np.random.default_rng(0).integers(-5, 5, (5, 19)), drawn("bool", 5, 19)
    check([x.T], "Transpose", x)
    check([x[:, 17:2:-3]], "Slice", x, [17], [2], [1], [-3])
    check([np.hstack([x, other])], "Concat", x, other, axis=1)
    check([np.tile(x, (2, 3))], "Tile", x, [2, 3])
    check([np.stack([x, x])], "Expand", x, [2, 1, 1])
    check([np.pad(x, [(1, 0), (2, 3)], constant_values=last)], "Pad", x, [1, 2, 0, 3], last)
    check([np.pad(x, [(1, 0), (2, 3)], "reflect")], "Pad", x, [1, 2, 0, 3], mode="reflect")
    check([np.triu(x, 1)], "Trilu", x, 1)
    check([x[places[0]]], "Gather", x, places[0])
    check([x[:, places[0]]], "Gather", x, np.int32(places[0]), axis=1)
    check([np.take_along_axis(x, places, 0)], "GatherElements", x, places)
    check([x[places[0], places[1]]], "GatherND", x, places[:2].T)
    check([other[::-1]], "ScatterND", x, [[4], [3], [2], [1], [0]], other)
    check([x[::-1]], "ReverseSequence", x, [5] * 19)
    assert_gives([np.where(mask, x, other)], "Where", mask, x, other)
    assert_gives([ends(dtype)[None, [0, -1]]], "OneHot", [1], 2, ends(dtype)[[0, -1]])
    filler = helper.make_tensor("v", helper.np_dtype_to_tensor_dtype(x.dtype), [1], [last.item()])
    assert_gives([np.full((3, 7), last)], "ConstantOfShape", [3, 7], value=filler)


@each("dtype", INTEGERS)
def test_scatters_combine_integers(dtype):
    x, updates, places = drawn(dtype, 7), drawn(dtype, 30), np.arange(30) % 6
    ways = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    for name, function in ways.items():
        function.at(expected := x.copy(), places, updates)
        check([expected], "ScatterElements", x, places, updates, reduction=name)


@each("dtype", ["int8", "uint8"])
def test_a_pool_of_bytes(dtype):
    assert_as_theirs("MaxPool", drawn(dtype, 2, 3, 21), kernel_shape=[3], pads=[2, 1], strides=[2])


@each(
    "dtype, start, limit, delta",
    [
        ("int64", 2**62, 2**62 + 7, 2),
        ("int64", 2**63 - 1, 2**63 - 9, -3),
        ("int32", -(2**31), 2**31 - 1, 2**30),
        ("int16", 30_000, -30_000, -7_001),
    ],
)
def test_a_range_reaches_the_ends_of_its_type(dtype, start, limit, delta):
    expected = np.array(range(start, limit, delta), dtype)
    assert_gives([expected], "Range", *np.array([start, limit, delta], dtype))


@each("index", [5, -6, 2**32, 2**32 + 1, -(2**63), 2**63 - 1])
def test_an_index_is_checked_in_all_its_bits(index):
    proto, feeds = with_fed(2, "Gather", noise(5), [0, index])
    with pytest.raises(ValueError, match=str(index)):
        rnnprim.Model(proto).run(None, feeds)


@each("dtype", INTEGERS)
def test_a_chain_wraps_at_each_link_for_any_length_and_layout(isa, dtype):
    text = f"""({dtype}[N] a, {dtype}[N] b) => ({dtype}[N] y, bool[N] fell, float[N] z) {{
        product = Mul(a, b)
        sum = Add(product, a)
        fell = Less(sum, a)
        third = Div(sum, three)
        y = Where(fell, third, b)
        z = Cast<to = 1>(y)
    }}"""
    model = rnnprim.Model(parse(text, three=np.array(3, dtype)))
    for length in LENGTHS:
        a, b = drawn(dtype, length), drawn(dtype, length, seed=1)
        total = a * b + a
        y = np.where(total < a, (total - np.fmod(total, 3)) // 3, b)
        strided, swapped = np.repeat(a, 3)[::3], b.astype(b.dtype.newbyteorder())
        for feeds in {"a": a, "b": b}, {"a": strided, "b": swapped}:
            assert_equal(model.run(None, feeds), [y, total < a, y.astype(np.float32)])


@each("dtype", INTEGERS)
def test_arithmetic_on_views_and_broadcasts(isa, dtype):
    text = f"""({dtype}[A, B] x, {dtype}[B, 1] column) => ({dtype}[?, ?] y) {{
        turned = Transpose(x)
        back = Slice(turned, last, first, one, step)
        y = Sub(back, column)
    }}"""
    model = rnnprim.Model(parse(text, last=[-1], first=[-(2**63)], one=[1], step=[-2]))
    for shape in (1, 1), (9, 17), (33, 8), (70, 3):
        x, column = drawn(dtype, *shape), drawn(dtype, shape[1], 1)
        assert_equal(model.run(None, {"x": x, "column": column}), [x.T[:, ::-2] - column])


def test_a_picture_of_bytes_is_normalized(isa):
    text = """(uint8[N, H, W, 3] picture) => (float[N, 3, H, W] y) {
        planes = Transpose<perm = [0, 3, 1, 2]>(picture)
        levels = Cast<to = 1>(planes)
        y = Div(levels, white)
    }"""
    feeds = [{"picture": drawn("uint8", 2, 5, width, 3)} for width in (1, 16, 43)]
    assert_matches(parse(text, white=np.float32(255)), *feeds, tolerance=0)


HASH = """(int64[T] words, int64 seed) => (int64 last, int64[T] hashes) {
    last, hashes = Scan(seed, words) <num_scan_inputs = 1,
        body = step (int64 old, int64 word) => (int64 new, int64 out) {
            spread = Mul(old, prime) new = Add(spread, word) out = Mod(new, buckets)
        }>
}"""


def test_a_rolling_hash_in_a_loop_a_stream_and_a_pickle(isa):
    words, seed = drawn("int64", 40), np.array(2**62 + 1)
    proto = parse(HASH, prime=1_099_511_628_211, buckets=2**40 + 15)
    model = assert_matches(proto, feeds := {"words": words, "seed": seed})
    last, hashes = model.run(None, feeds)
    stream = model.stream({"seed": "last"}, seed=seed)
    (early,) = stream.step(words=words[:13])
    stream = pickle.loads(pickle.dumps(stream))
    (late,) = stream.step(words=words[13:])
    assert same_bits([np.append(early, late), stream.state["seed"]], [hashes, last])
