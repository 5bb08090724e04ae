import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import scattered
from ml_dtypes import bfloat16
from shapes import BLOCKED, sizes

import rnnprim
from rnnprim import Linear


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def rounded(values, precision):
    """In float64. int8 has a scale for each row."""
    if precision != "int8":
        dtype = {"f32": np.float32, "bf16": bfloat16, "f16": np.float16}[precision]
        return values.astype(dtype).astype(np.float64)
    step = abs(values).max(-1, keepdims=True).astype(np.float64) / 127
    return np.rint(values / step) * step


def off_ties(values):
    """Moved to where f32 and float64 round them to the same int8."""
    exact = rounded(values, "int8")
    return (exact + 0.9 * (values - exact)).astype(np.float32)


def check(rng, precision, leading, inputs, outputs):
    weight, x = off_ties(normal(rng, outputs, inputs)), off_ties(normal(rng, *leading, inputs))
    bias = normal(rng, outputs) if rng.random() < 0.7 else None
    layer = Linear(scattered(rng, weight), bias).astype(precision)
    w, v = rounded(weight, precision), rounded(x, "f32" if precision == "f16" else precision)
    np.testing.assert_allclose(layer.weight, w, rtol=1e-6)
    expected = v @ w.T + (0 if bias is None else bias)
    out = scattered(rng, np.full(expected.shape, np.nan, np.float32))
    y = layer(scattered(rng, x))
    assert y.dtype == np.float32 and y.shape == expected.shape
    assert (abs(y - expected) <= 2e-6 * (abs(v) @ abs(w.T) + 1)).all()
    assert layer(x, out=out) is out
    np.testing.assert_array_equal(out, y)


@pytest.mark.parametrize("precision", ["f32", "bf16", "f16", "int8"])
def test_equals_float64_on_rounded_operands(isa, precision):
    rng = np.random.default_rng(0)
    for _ in range(40):
        rows, inputs, outputs = sizes(rng, 3)
        leading = [(), (rows,), (rows,), (2, rows), (3, 2, 1)][rng.integers(5)]
        check(rng, precision, leading, inputs, outputs)
    for m, k, n in BLOCKED:
        rnnprim.set_num_threads(int(rng.choice([1, 3])))
        check(rng, precision, (m,), k, n)


def test_a_row_keeps_its_bits_in_any_batch_on_any_threads(isa, precision):
    rng = np.random.default_rng(1)
    layer = Linear(normal(rng, 150, 700), normal(rng, 150)).astype(precision)
    x = normal(rng, 61, 700)
    x[1] *= 100
    x[2, 5] = np.nan
    expected = np.array([layer(row) for row in x])
    assert np.isnan(expected[2]).all() and np.isfinite(np.delete(expected, 2, 0)).all()
    for threads in 1, 2, 7:
        rnnprim.set_num_threads(threads)
        np.testing.assert_array_equal(layer(x), expected)


def test_narrow_inputs_and_outputs(isa):
    layer = Linear([[1, 2, 3], [4, 5, 6]], [0.5, -1])
    for dtype in np.float16, bfloat16, np.uint8, np.int8, np.float64, np.int64:
        assert layer(np.array([1, 0, 2], dtype)).tolist() == [7.5, 15]
    for dtype in np.float16, bfloat16:
        assert layer([1, 0, 2], out=np.empty(2, dtype)).tolist() == [7.5, 15]
    assert layer(np.ones((4, 0, 3))).shape == (4, 0, 2)


def test_pickle_and_to_isa_keep_the_stored_weights(isa, precision):
    rng = np.random.default_rng(2)
    x = normal(rng, 3, 21)
    for bias in None, normal(rng, 19):
        layer = Linear(normal(rng, 19, 21), bias).astype(precision)
        with rnnprim.isa.use("generic"):
            moved = pickle.loads(pickle.dumps(layer))
        assert (layer.isa, moved.isa, moved.precision) == (isa, "generic", precision)
        np.testing.assert_array_equal(moved.weight, layer.weight)
        np.testing.assert_array_equal(moved.bias, bias)
        np.testing.assert_array_equal(moved.to_isa(isa)(x), layer(x))


def test_a_pickle_from_the_other_byte_order_opens(precision):
    rng = np.random.default_rng(3)
    layer = Linear(normal(rng, 5, 7), normal(rng, 5)).astype(precision)
    make, arguments, state = layer.__reduce__()
    other = make(*arguments)
    other.__setstate__(
        [x.astype(x.dtype.newbyteorder()) if isinstance(x, np.ndarray) else x for x in state]
    )
    np.testing.assert_array_equal(other(np.eye(7)), layer(np.eye(7)))


def test_takes_a_snapshot_and_never_changes():
    weight, bias = np.ones((2, 3), np.float32), np.ones(2, np.float32)
    layer = Linear(weight, bias)
    weight[:] = bias[:] = layer.weight[:] = layer.bias[:] = 0
    with pytest.raises(TypeError, match="never changes"):
        layer.__init__(weight)
    assert layer([1, 1, 1]).tolist() == [4, 4]
    assert copy.copy(layer) is copy.deepcopy(layer) is layer
    assert repr(layer) == (
        f"Linear(input_size=3, output_size=2, bias=True, precision='f32', isa='{layer.isa}')"
    )


def test_the_weight_comes_back_dense_and_the_packed_size_follows_the_precision():
    weight = np.arange(64 * 128, dtype=np.float32).reshape(64, 128)
    layer = Linear(weight)
    assert layer.weight.flags.c_contiguous and np.array_equal(layer.weight, weight)
    for precision, share in (("f32", 1), ("bf16", 0.5)):
        assert layer.astype(precision).nbytes == pytest.approx(share * weight.nbytes, rel=0.02)


def test_threads_share_a_layer():
    rng = np.random.default_rng(4)
    layer, inputs = Linear(normal(rng, 300, 200)), normal(rng, 64, 9, 200)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(layer, inputs)), layer(inputs))


LAYER, SQUARE = Linear(np.ones((3, 3))), np.ones((3, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Linear(np.ones(3)), ValueError, r"weight has shape \(3,\)"),
        (lambda: Linear(np.ones((0, 3))), ValueError, "weight has shape"),
        (lambda: Linear(None), TypeError, "weight must be an array"),
        (lambda: Linear(np.ones((2, 3)), np.ones(3)), ValueError, r"bias has shape \(3,\).*\(2,\)"),
        (lambda: LAYER(np.ones((3, 4))), ValueError, r"x has shape \(3, 4\).*\(\.\.\., 3\)"),
        (lambda: LAYER(1.0), ValueError, "x has 0 axes"),
        (lambda: LAYER(SQUARE, out=SQUARE), ValueError, "out overlaps x"),
        (lambda: LAYER(SQUARE, out=np.ones(3, np.float32)), ValueError, "out has shape"),
        (lambda: LAYER(SQUARE, out=np.ones((3, 3))), TypeError, "out has dtype float64"),
        (lambda: LAYER.astype("int4"), ValueError, "precision must be one of"),
        (lambda: LAYER.to_isa("z80"), ValueError, "z80"),
        (lambda: Linear([[1e6]]).astype("f16"), ValueError, "weight holds.*overflows f16"),
        (lambda: Linear([[np.nan]]).astype("int8"), ValueError, "weight holds nan"),
        (lambda: Linear(np.ones((1, 2**17))).astype("int8"), ValueError, "int8 takes at most"),
        (lambda: Linear.__new__(Linear)(SQUARE), TypeError, "no weights"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
