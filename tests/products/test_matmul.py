import tracemalloc

import numpy as np
import pytest
from cases import scattered
from ml_dtypes import bfloat16
from shapes import BLOCKED, eight_bit, sizes

import rnnprim
from rnnprim import matmul

FLOATS, BYTES = [np.float32, np.float16, bfloat16], [np.uint8, np.int8]
STEPS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "logistic": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
}
ROUNDING = {np.float32: 0, np.float16: 2.0**-11, bfloat16: 2.0**-8}


def pick(rng, options):
    return options[rng.integers(len(options))]


def values(rng, shape, dtype=np.float32):
    if dtype in BYTES:
        return eight_bit(rng, shape, dtype)
    return np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype)


def grid_shape(rng, shape, grouped=True):
    """A shape whose axes are 1, whole or a divisor; leading ones may be missing."""
    divisors = [[d for d in range(1, n + 1) if n % d == 0] if grouped else [1] for n in shape]
    axes = [pick(rng, [1, n, pick(rng, d or [1])]) for n, d in zip(shape, divisors, strict=True)]
    return tuple(axes[pick(rng, [0, 0, rng.integers(len(axes) + 1)]) :])


def spread(grid, shape):
    grid = np.asarray(grid, np.float64)
    for axis in range(-grid.ndim, 0):
        grid = np.repeat(grid, shape[axis] // max(grid.shape[axis], 1), axis)
    return grid


def reference(a, b, bias=0, post_ops=(), **grids):
    """The result in float64, and the sum of magnitudes that bounds its rounding error."""
    a, b = (
        spread(grids.get(f"{name}_scale", 1), x.shape)
        * (x.astype(np.float64) - spread(grids.get(f"{name}_zero_point", 0), x.shape))
        for name, x in (("a", a), ("b", b))
    )
    bias = np.asarray(bias).astype(np.float64)
    result, size = a @ b + bias, abs(a) @ abs(b) + abs(bias)
    for step in post_ops:
        if isinstance(step, str):
            result, size = STEPS[step](result), size + 1
        else:
            operand = np.asarray(step[1]).astype(np.float64)
            result = STEPS[step[0]](result, operand)
            size = size * abs(operand) if step[0] == "mul" else size + abs(operand)
    return result, size


def check(a, b, out=None, **options):
    expected, size = reference(a, b, **options)
    result = matmul(a, b, out=out, **options)
    assert result.shape == expected.shape and (out is None or result is out)
    if a.itemsize == b.itemsize == 1 and all(name.endswith("point") for name in options):
        assert result.dtype == np.int32
        np.testing.assert_array_equal(result, expected)
    else:
        assert out is not None or result.dtype == np.float32
        bound = 2e-6 * size + ROUNDING[result.dtype.type] * abs(expected) + 1e-7
        assert (abs(result.astype(np.float64) - expected) <= bound).all(), (a.shape, b.shape)


def check_random_case(rng, a_shape, b_shape, types, extras):
    a, b = (values(rng, shape, pick(rng, types)) for shape in (a_shape, b_shape))
    shape, options = np.shape(np.zeros(a_shape, bool) @ np.zeros(b_shape, bool)), {}

    def addend():
        return scattered(rng, values(rng, grid_shape(rng, shape, False), pick(rng, FLOATS)))

    for name, x in ("a", a), ("b", b):
        if rng.random() < extras:
            scale = values(rng, grid_shape(rng, x.shape)) / (100 if x.itemsize == 1 else 1)
            options[f"{name}_scale"] = scattered(rng, scale)
        if rng.random() < extras:
            zero = values(rng, grid_shape(rng, x.shape), x.dtype.type)
            options[f"{name}_zero_point"] = scattered(rng, zero)
    if rng.random() < extras:
        options["bias"] = addend()
    if rng.random() < extras:
        names = rng.choice(list(STEPS), rng.integers(1, 4)).tolist()
        options["post_ops"] = [(n, addend()) if len(n) == 3 else n for n in names]
    out = None
    if rng.random() < 0.6:
        if a.itemsize == b.itemsize == 1 and all(name.endswith("point") for name in options):
            out = np.full(shape, -1, np.int32)
        else:
            fits = abs(reference(a, b, **options)[0]).max(initial=0) < 6e4
            out = np.full(shape, np.nan, pick(rng, [np.float32, *FLOATS]) if fits else np.float32)
        out = scattered(rng, out)
    check(scattered(rng, a), scattered(rng, b), out, **options)


def random_shapes(rng):
    m, k, n = sizes(rng, 3)
    batch = rng.integers(1, 5, pick(rng, [0, 0, 1, 1, 2, 3])) if m * k * n < 50_000 else []
    a_batch = grid_shape(rng, batch, False) if rng.random() < 0.4 else tuple(batch)
    b_batch = grid_shape(rng, batch, False) if rng.random() < 0.6 else ()
    return (
        (k,) if rng.random() < 0.1 else (*a_batch, m, k),
        (k,) if rng.random() < 0.1 else (*b_batch, k, n),
    )


KINDS = {"f32": [np.float32], "floats": FLOATS, "bytes": BYTES, "mixed": FLOATS + BYTES * 2}


@pytest.mark.slow
@pytest.mark.parametrize("extras", [0, 0.4])
@pytest.mark.parametrize("kind", KINDS)
def test_equals_numpy_over_random_shapes_strides_scales_and_groups(isa, kind, extras):
    rng = np.random.default_rng([list(KINDS).index(kind), extras > 0])
    for _ in range(150 if extras else 60):
        check_random_case(rng, *random_shapes(rng), KINDS[kind], extras)


@pytest.mark.parametrize("kind", KINDS)
def test_equals_numpy_across_cache_blocks(isa, kind):
    rng = np.random.default_rng(list(KINDS).index(kind))
    for m, k, n in BLOCKED:
        rnnprim.set_num_threads(pick(rng, [1, 3]))
        check_random_case(rng, (m, k), (k, n), KINDS[kind], 0.3)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_dense_operands_in_either_order(isa, dtype, orders):
    rng = np.random.default_rng(0)
    for m, k, n in BLOCKED[:5]:
        a, b = values(rng, (m, k), dtype), values(rng, (k, n), dtype)
        check(a.copy(orders[0]), b.copy(orders[1]), bias=values(rng, n))


@pytest.mark.parametrize("a_type", [np.float32, np.uint8])
@pytest.mark.parametrize("group", [8, 32, 1100])
def test_weights_quantized_in_groups_along_the_depth(isa, a_type, group):
    rng = np.random.default_rng(group)
    k = 3 * group
    for m in 1, 30:
        a, b = values(rng, (2, m, k), a_type), values(rng, (70, k), np.int8).T
        grids = {"b_scale": values(rng, (3, 70)), "b_zero_point": values(rng, (3, 70), np.int8)}
        check(a, b, a_scale=values(rng, (2, m, 1)), **grids)


def test_a_group_is_consecutive_elements():
    scale = np.arange(6).reshape(2, 3)
    assert matmul(np.eye(8), np.ones((8, 3), np.int8), b_scale=scale)[5, 2] == 5


@pytest.mark.parametrize("shape", [(), (6,), (5, 1), (4, 1, 1), (3, 1, 5, 6), (3, 4, 5, 6)])
def test_operands_that_broadcast_over_a_fusable_batch(shape):
    rng = np.random.default_rng(0)
    a, b = values(rng, (3, 4, 5, 6)), values(rng, (6, 6))
    for batch in a, a[:, :, :1]:
        operand = values(rng, shape)[..., : batch.shape[2], :] if shape[1:] else values(rng, shape)
        check(batch, b, post_ops=[("mul", operand)])
        check(batch, b, bias=operand)
        check(batch, b, a_scale=operand)


def test_plain_numbers_and_lists_are_accepted():
    a, b = np.array([[200, 3]], np.uint8), np.array([[1], [-2]], np.int8)
    assert matmul(a, b, a_zero_point=100, b_zero_point=[[-1], [0]]).tolist() == [[394]]
    assert matmul(a, b, a_scale=0.5, b_scale=2, bias=1, post_ops=(["mul", 2.0],)).tolist() == [
        [390]
    ]
    dot = matmul([1, 2], [3.0, 4.0])
    assert isinstance(dot, np.float32) and dot == 11


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int8])
def test_empty_sizes(isa, dtype):
    for a, b in [((3, 0), (0, 20)), ((0, 4), (4, 5)), ((2, 4), (4, 0)), ((0, 2, 4), (4, 5))]:
        a, b = np.ones(a, dtype), np.ones(b, dtype)
        check(a, b)
        check(a, b, np.full(matmul(a, b).shape, np.nan, np.float32), b_scale=2.0)
        check(a, b, bias=np.full(b.shape[1], -2.0), post_ops=["tanh"], a_zero_point=1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_stays_in_its_row_and_column(isa, dtype):
    a, b = np.ones((9, 21), dtype), np.ones((21, 19), dtype)
    a[2, 20] = b[0, 17] = np.nan
    expected = np.full((9, 19), 21.0)
    expected[2] = expected[:, 17] = np.nan
    np.testing.assert_array_equal(matmul(a, b, post_ops=["relu"]), expected)


def test_f32_bits_depend_on_neither_layout_nor_other_rows(isa):
    rng = np.random.default_rng(0)
    a, b, bias = values(rng, (40, 700)), values(rng, (700, 150)), values(rng, 150)
    whole = matmul(a, b, bias=bias)
    for rows in 1, 5, 12, 40:
        for order in "CF":
            part = matmul(a[:rows], b.copy(order), bias=bias)
            np.testing.assert_array_equal(part, whole[:rows])


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("batch", [(), (2,), (50,)])
def test_bits_do_not_depend_on_threads(dtype, batch):
    rng = np.random.default_rng(0)
    m = 3 if batch == (50,) else 70
    a, b = values(rng, (*batch, m, 1200), dtype), values(rng, (*batch, 1200, 70), dtype)
    results = []
    for threads in 1, 2, 3, 7:
        rnnprim.set_num_threads(threads)
        results.append(matmul(a, b, a_scale=0.37).tobytes())
    assert len(set(results)) == 1


def test_strided_operands_are_not_copied():
    a, b = np.ones((4, 600, 600), np.float32)[:, ::2, ::-2], np.ones((600, 40), np.float16)[::2]
    out = matmul(a, b)
    tracemalloc.start()
    matmul(a, b, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < b.nbytes / 4 and (out == 300).all()


def test_out_may_interleave_with_an_input():
    both = np.ones((4, 8), np.float32)
    matmul(both[:, :4], np.ones((4, 4)), out=both[:, 4:])
    assert both.tolist() == [[1] * 4 + [4] * 4] * 4


A, B = np.ones((2, 3, 4), np.float32), np.ones((4, 6), np.float32)
U8, S8, OUT = A.astype(np.uint8), B.astype(np.int8), np.zeros((2, 3, 6), np.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": 1.0}, ValueError, "a has 0 axes"),
        ({"b": "text"}, TypeError, "b must be an array of real numbers"),
        ({"b": B.astype(complex)}, TypeError, "b must be an array of real numbers"),
        ({"b": B.T}, ValueError, r"columns in a \(4\) as rows in b \(6\)"),
        ({"b": B[0]}, ValueError, r"b has shape \(6,\)"),
        ({"b": np.ones((3, 4, 6))}, ValueError, "batch axes that broadcast"),
        ({"b_scale": np.ones((3, 6))}, ValueError, r"b_scale has shape \(3, 6\).*divide.*\(4, 6\)"),
        ({"b_scale": np.ones((8, 6))}, ValueError, "b_scale has shape"),
        ({"b_scale": np.ones((0, 6))}, ValueError, "b_scale has shape"),
        ({"b_scale": np.ones((1, 1, 6))}, ValueError, "b_scale has shape"),
        ({"a_zero_point": np.ones(3)}, ValueError, "a_zero_point has shape"),
        ({"a_scale": "big"}, TypeError, "a_scale must be an array"),
        ({"a": U8, "a_zero_point": 256}, ValueError, "a_zero_point must be from 0 to 255"),
        ({"a": U8, "a_zero_point": np.int8(-1)}, ValueError, "a_zero_point must be from 0"),
        ({"b": S8, "b_zero_point": np.full(6, 128, np.uint8)}, ValueError, "-128 to 127; got 128"),
        ({"b": S8, "b_zero_point": 0.5}, TypeError, "b_zero_point must hold integers"),
        ({"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\).*\(2, 3, 6\)"),
        ({"bias": np.ones((1, 2, 3, 6))}, ValueError, "bias has shape"),
        ({"post_ops": "relu"}, TypeError, "post_ops must be a list"),
        ({"post_ops": ("add", 1.0)}, ValueError, r"post_ops\[0\] must be one of"),
        ({"post_ops": ["relu", "gelu"]}, ValueError, r"post_ops\[1\] must be one of.*'gelu'"),
        ({"post_ops": [("relu", 1.0)]}, ValueError, r"post_ops\[0\]"),
        ({"post_ops": [B]}, TypeError, r"post_ops\[0\]"),
        ({"post_ops": [("add", B)]}, ValueError, r"post_ops\[0\] has shape"),
        ({"post_ops": ["relu"] * 17}, ValueError, "at most 16"),
        ({"out": OUT[0]}, ValueError, r"out has shape \(3, 6\); expected \(2, 3, 6\)"),
        ({"out": OUT.astype(np.float64)}, TypeError, "out has dtype float64"),
        ({"out": OUT.astype(np.int32)}, TypeError, "out has dtype int32; expected float32"),
        ({"a": U8, "b": S8, "out": OUT}, TypeError, "out has dtype float32; expected int32"),
        ({"out": np.broadcast_to(OUT, OUT.shape)}, ValueError, "out is read-only"),
        ({"out": OUT, "a": OUT[..., ::-1][..., :4]}, ValueError, "out overlaps a"),
        ({"out": OUT, "b": OUT.reshape(6, 6)[:4]}, ValueError, "out overlaps b"),
        ({"out": OUT, "bias": OUT[1, 2]}, ValueError, "out overlaps bias"),
        ({"out": OUT, "b_scale": OUT[1, 2]}, ValueError, "out overlaps b_scale"),
        ({"out": OUT, "post_ops": [("add", OUT)]}, ValueError, r"out overlaps post_ops\[0\]"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        matmul(**{"a": A, "b": B, **change})
