"""The reorders against their formulas."""

import sys

import ml_dtypes
import numpy as np
import pytest
from cases import same_bits, scattered
from formulas import BYTES, quantized

import rnnprim
from rnnprim import reorder

SHAPES = [(), (1,), (67,), (0, 3), (5, 15), (16, 16), (33, 70), (3, 17, 65), (2, 2, 19, 40)]
WEIGHTS = [(1, 1, 1, 1, 1), (2, 2, 5, 3, 7), (1, 2, 64, 1, 32), (1, 1, 131, 4, 81)]
LAYOUTS = {"ldigo": (0, 1, 2, 3, 4), "ldgoi": (0, 1, 3, 4, 2)}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def bf16_bits(values):
    bits = values.view(np.uint32).astype(np.int64)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def rounded(values, precision):
    if precision == "bf16":
        return (bf16_bits(values).astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float16).astype(np.float32) if precision == "f16" else values


def blocked(values, block):
    layers, directions, inputs, gates, units = values.shape
    quads, blocks = -(-inputs // 4), -(-units // block)
    layer, direction, i, gate, o = np.indices(values.shape)
    column = ((layer * directions + direction) * gates + gate) * blocks + o // block
    result = np.zeros(layers * directions * gates * blocks * quads * 4 * block, np.int8)
    result[(column * quads + i // 4) * 4 * block + o % block * 4 + i % 4] = values
    return result


def sources(rng, weights):
    """(array, layout): dense in each layout, and with any strides."""
    if weights.ndim == 4:
        yield np.ascontiguousarray(weights.swapaxes(2, 3)), "ldoi"
    else:
        yield np.ascontiguousarray(weights.transpose(LAYOUTS["ldgoi"])), "ldgoi"
    yield weights, None
    yield scattered(rng, weights), "ldigo" if weights.ndim == 5 else "ldio"


def sums(values):
    return values.sum(axis=2, dtype=np.int64).astype(np.float32)


@pytest.mark.parametrize("data", BYTES)
def test_data_goes_to_8_bits_and_back_with_any_strides(isa, rng, data):
    for shape in SHAPES:
        x = np.asarray(rng.normal(0, 2, shape), np.float32)
        q = np.asarray(quantized(x, 41.3, 27.5, data))
        back = np.asarray((q.astype(np.float32) - np.float32(27.5)) / np.float32(41.3))
        assert same_bits(reorder.quantize(x, 41.3, 27.5, dtype=data), q)
        assert same_bits(reorder.dequantize(q, 41.3, 27.5), back)
        for _ in range(4):
            out = scattered(rng, np.zeros_like(q))
            assert reorder.quantize(scattered(rng, x), 41.3, 27.5, dtype=data, out=out) is out
            assert same_bits(out, q)
            floats = scattered(rng, np.zeros_like(x))
            assert same_bits(reorder.dequantize(out, 41.3, 27.5, out=floats), back)


def test_ties_go_to_even_infinities_saturate_and_nan_is_zero(isa):
    x = np.tile([0.5, 1.5, 2.5, -0.5, -1.5, np.inf, -np.inf, np.nan, 1e30], 5)
    assert reorder.quantize(x, 1, dtype="s8").tolist() == [0, 2, 2, 0, -2, 127, -128, 0, 127] * 5
    assert reorder.quantize(x, 1, 10).tolist() == [10, 12, 12, 10, 8, 255, 0, 0, 255] * 5


def test_the_product_is_rounded_before_the_shift(isa):
    third = np.full(40, 1 / 3, np.float32)  # times 3 * 2^24 it is 2^24 + 0.5, which rounds to 2^24
    assert (reorder.quantize(third, 3 * 2.0**24, 1 - 2.0**24) == 1).all()


def test_conversion_rounds_to_nearest_even_and_transposes(isa, rng):
    for shape in SHAPES:
        x = np.asarray(rng.normal(size=shape) * 10.0 ** rng.integers(-7, 4, shape), np.float32)
        for source in x, x.T, scattered(rng, x):
            dense = source.copy()
            half = reorder.convert(source, "f16")
            assert half.flags.c_contiguous
            assert same_bits(half, dense.astype(np.float16))
            assert same_bits(reorder.convert(half.T, "f32"), half.T.astype(np.float32))
            assert same_bits(reorder.convert(source, "f32"), dense)
            bits = reorder.convert(source, "bf16", out=np.empty(source.shape, np.uint16))
            assert same_bits(bits, bf16_bits(dense))


def test_bf16_arrays_come_from_ml_dtypes(isa, rng):
    x = rng.normal(size=(40, 50)).astype(np.float32)
    narrow = reorder.convert(x, "bf16")
    assert same_bits(narrow, x.astype(ml_dtypes.bfloat16))
    assert same_bits(reorder.convert(narrow.T, "bf16", out=narrow.T.copy()), narrow.T)
    assert same_bits(reorder.quantize(narrow, 30, dtype="s8"), quantized(narrow, 30))


def test_bf16_without_ml_dtypes_says_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(ImportError, match="uint16"):
        reorder.convert([1.0], "bf16")


@pytest.mark.parametrize("shape", [*WEIGHTS, (2, 1, 9, 33), (1, 2, 128, 64)])
def test_weights_go_to_s8_dense_and_blocked_with_their_compensation(isa, rng, shape):
    weights = rng.normal(size=shape).astype(np.float32)
    targets = {"ldgOI32o4i": 32, "ldgOI64o4i": 64} if len(shape) == 5 else {"ldOI32o4i": 32}
    for multipliers in 63.5, rng.uniform(20, 90, shape[3:]):
        q = quantized(weights, multipliers)
        for given, factors in (weights, multipliers), (q, None):
            for source, layout in sources(rng, given):
                got = reorder.quantize_weights(source, factors, layout=layout)
                assert same_bits(got, (q, sums(q)))
                for target, block in targets.items():
                    body = blocked(q.reshape(*shape[:3], -1, shape[-1]), block)
                    plain = reorder.block_weights(source, target, factors, layout=layout, data="s8")
                    assert same_bits(plain, body)
                    full = reorder.block_weights(source, target, factors, layout=layout).tobytes()
                    assert full == (body.tobytes() + sums(q).tobytes()).ljust(len(full), b"\0")


def test_blocked_layouts_reserve_what_onednn_reserves():
    assert reorder.block_weights(np.ones((2, 2, 5, 3, 7)), "ldgOI32o4i", 1).size == 12 * 32 * 12
    assert reorder.block_weights(np.ones((3, 2, 5, 7)), "ldOI32o4i", 1).size == 3 * 8 * 32 * 6


def test_sums_of_extreme_weights_are_exact(isa):
    for value in -128, 127:
        weights = np.full((1, 1, 1027, 1, 40), value, np.int8)
        assert (reorder.quantize_weights(weights)[1] == 1027 * value).all()
        assert (reorder.PackedWeights(weights, "int8").compensation == 1027 * value).all()


@pytest.mark.parametrize("precision", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("transposed", [False, True])
def test_floats_are_packed_by_parts(isa, rng, precision, transposed):
    weights = rng.normal(size=(2, 2, 21, 3, 18)).astype(np.float32)
    stored = rounded(weights, precision)
    for source, layout in sources(rng, weights):
        packed = reorder.PackedWeights(
            source, precision, layout=layout, parts=(2, 1), transposed=transposed
        )
        assert same_bits(packed.unpack(), stored)
        assert (packed.parts, packed.precision, packed.isa) == ((2, 1), precision, isa)
        assert packed.compensation is packed.scales is None
        for part, gates in enumerate([slice(2), slice(2, 3)]):
            matrix = stored[1, 0, :, gates].reshape(21, -1).astype(np.float64)
            matrix = matrix.T if transposed else matrix
            x = rng.integers(-4, 5, (3, len(matrix))).astype(np.float32)
            np.testing.assert_allclose(packed.multiply(x, 1, 0, part), x @ matrix, atol=2e-5)


@pytest.mark.parametrize(("shape", "parts"), [((2, 2, 70, 3, 18), (2, 1)), ((2, 1, 9, 33), None)])
def test_int8_is_packed_by_parts_with_its_compensation(isa, rng, shape, parts):
    weights = rng.normal(size=shape).astype(np.float32)
    multipliers = rng.uniform(20, 30, shape[3:]).astype(np.float32)
    q = quantized(weights, multipliers)
    for given in weights, q:
        for source, layout in sources(rng, given):
            packed = reorder.PackedWeights(source, "int8", multipliers, layout=layout, parts=parts)
            assert same_bits((packed.unpack(), packed.compensation), (q, sums(q)))
            assert (packed.scales == 1 / multipliers).all()
    x = rng.normal(size=(4, shape[2]))
    columns = (q / multipliers)[1, 0].reshape(shape[2], -1)[:, :36]
    np.testing.assert_allclose(packed.multiply(x, 1), x @ columns, atol=0.3)
    filled = reorder.PackedWeights(weights, "int8", parts=parts)
    assert (np.abs(filled.unpack()).max(axis=2) == 127).all()
    assert filled.nbytes < reorder.PackedWeights(weights, parts=parts).nbytes


def test_networks_hold_the_weights_that_the_reorder_gives(isa, rng):
    weights = rng.normal(size=(1, 1, 20, 4, 20)).astype(np.float32)
    net = rnnprim.RNN("lstm", weights, weights).quantize(data_multiplier=9, weights_multipliers=32)
    assert same_bits(net.weights["weights_iter"][0] * 32, quantized(weights[0], 32).astype("f4"))
    assert (net.weights["weights_iter"][0] * 32 == reorder.quantize_weights(weights, 32)[0]).all()


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_share_large_reorders(isa, rng, threads):
    rnnprim.set_num_threads(threads)
    weights = rng.standard_normal((1, 1, 300, 5, 133), np.float32)
    q = quantized(weights, 40)
    for x in weights, weights.reshape(-1), weights.T, weights[..., ::2], weights.reshape(2, -1).T:
        assert same_bits(reorder.quantize(x, 40, dtype="s8"), quantized(x, 40))
    for source, layout in sources(rng, weights):
        assert same_bits(reorder.quantize_weights(source, 40, layout=layout), (q, sums(q)))
        got = reorder.block_weights(source, "ldgOI64o4i", 40, layout=layout, data="s8")
        assert same_bits(got, blocked(q, 64))


@pytest.mark.parametrize("axis", range(5))
def test_empty_weights_give_empty_results(axis):
    weights = np.ones([0 if each == axis else 2 for each in range(5)], np.float32)
    assert same_bits(reorder.quantize_weights(weights, 3), (weights.astype("i1"), sums(weights)))
    assert reorder.block_weights(weights, "ldgOI32o4i", 3).size == 0
    assert reorder.PackedWeights(weights, "int8", 3).unpack().shape == weights.shape


X, W = np.ones((3, 4), np.float32), np.ones((1, 1, 4, 3, 2), np.float32)
BAD = [
    (lambda: reorder.quantize(X, 0.0), ValueError, "multiplier must be positive"),
    (lambda: reorder.quantize(X, -1), ValueError, "multiplier must be positive"),
    (lambda: reorder.quantize(X, np.nan), ValueError, "multiplier must be positive"),
    (lambda: reorder.quantize(X, [1, 2]), ValueError, "multiplier has shape"),
    (lambda: reorder.quantize(X, 1, np.inf), ValueError, "shift must be finite"),
    (lambda: reorder.quantize(X, 1, dtype="int8"), ValueError, "dtype must be one of 'u8'"),
    (lambda: reorder.quantize(X.astype("u1"), 1), TypeError, "x has dtype uint8"),
    (lambda: reorder.quantize(X, 1, out=X.astype("i1")), TypeError, "out has dtype int8"),
    (lambda: reorder.dequantize(X, 1), TypeError, "q has dtype float32"),
    (lambda: reorder.convert(X, "f32", out=X), ValueError, "out overlaps x"),
    (lambda: reorder.convert(X, "f32", out=X.T.copy()), ValueError, "out has shape"),
    (lambda: reorder.convert(X, "f32", out=np.broadcast_to(1, (3, 4))), ValueError, "read-only"),
    (lambda: reorder.quantize_weights(W), ValueError, "multipliers is missing"),
    (lambda: reorder.quantize_weights(W, [1, 2]), ValueError, "multipliers has shape"),
    (lambda: reorder.quantize_weights(W.astype("i1"), 2), ValueError, "int8 already"),
    (lambda: reorder.quantize_weights(W.astype("u1")), TypeError, "weights has dtype uint8"),
    (lambda: reorder.quantize_weights(X, 1), ValueError, "ldigo or ldio"),
    (lambda: reorder.quantize_weights(W, 1, layout="ldoi"), ValueError, "the axes ldoi"),
    (lambda: reorder.block_weights(W, "ldOI32o4i", 1), ValueError, "weights has 5 axes"),
    (lambda: reorder.block_weights(W, "ldgOI16o4i", 1), ValueError, "target must be one of"),
    (lambda: reorder.PackedWeights(W, parts=(2, 2)), ValueError, "add up to the 3 gates"),
    (lambda: reorder.PackedWeights(W, "f16", 2), ValueError, "multipliers was given"),
    (lambda: reorder.PackedWeights(W * 1e5, "f16"), ValueError, "overflows f16"),
    (lambda: reorder.PackedWeights(W, "int8", transposed=True), ValueError, "backward"),
    (lambda: reorder.PackedWeights(W).multiply(X, part=1), ValueError, "part must be from 0 to 0"),
]


@pytest.mark.parametrize(("call", "kind", "words"), BAD, ids=[words for *_, words in BAD])
def test_bad_input_is_named(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_weight_that_is_not_finite_is_found_anywhere(isa, rng, value):
    for _ in range(10):
        weights = np.ones((1, 2, 133, 2, 81), np.float32)
        weights.flat[rng.integers(weights.size)] = value
        for source, layout in sources(rng, weights):
            with pytest.raises(ValueError, match="finite weights"):
                reorder.quantize_weights(source, 1, layout=layout)
            with pytest.raises(ValueError, match="finite weights"):
                reorder.block_weights(source, "ldgOI32o4i", 1, layout=layout)
            with pytest.raises(ValueError, match="finite weights"):
                reorder.PackedWeights(source, "int8", layout=layout)
