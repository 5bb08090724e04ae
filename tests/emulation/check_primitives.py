"""The integer GEMM and the reorders equal NumPy bit for bit, so they agree on all architectures."""

import platform

import numpy as np
import pytest
from cases import error, same_bits

import rnnprim
from rnnprim import reorder


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def reals(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def exact(a, b, a_offset=0, b_offset=0):
    return (a.astype(np.int64) - a_offset) @ (b.astype(np.int64) - b_offset)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.parametrize("order", ["CC", "CF", "FC", "FF"])
def test_integer_gemm_is_exact(dtype, order):
    for m, n, k in (1, 1, 1), (1, 70, 3), (3, 33, 18), (7, 16, 64), (13, 24, 131):
        a, b = integers(dtype, m, k).copy(order[0]), integers("i1", k, n).copy(order[1])
        assert np.array_equal(rnnprim.gemm_int8(a, b), exact(a, b))
        got = rnnprim.gemm_int8(a, b, a_offset=100, b_offset=-77)
        assert np.array_equal(got, exact(a, b, 100, -77))


@pytest.mark.parametrize(("dtype", "value"), [("u1", 255), ("i1", -128), ("i1", 127)])
def test_integer_sums_do_not_saturate(dtype, value):
    a, b = np.full((5, 64), value, dtype), np.tile(np.int8([127, -128]), (64, 4))
    assert np.array_equal(rnnprim.gemm_int8(a, b), exact(a, b))


@pytest.mark.parametrize("alpha", [0.5, 0.3, 1e5])
def test_a_scaled_integer_gemm_is_rounded_once_and_saturates(alpha):
    a, b, c = integers("u1", 5, 9), integers("i1", 9, 11), integers("i2", 5, 11).astype("i4")
    offset = np.arange(11, dtype=np.int32)
    wide = float(np.float32(alpha)) * exact(a, b) + 0.25 * c + offset
    got = rnnprim.gemm_int8(a, b, c, c_offset=offset, alpha=alpha, beta=0.25)
    assert np.array_equal(got, np.rint(wide.clip(-(2**31), 2**31 - 1)))


def test_integer_sums_wider_than_16_bits_become_f32_exactly():
    a, b = integers("i1", 3, 512) & 0x7F, integers("i1", 512, 8) & 0x7F | 0x40
    b[:, ::2] *= -1
    assert same_bits(rnnprim.matmul(a, b, a_scale=1.0), exact(a, b).astype(np.float32))


def test_matmul_and_linear():
    a, b, bias = reals(2, 5, 11), reals(11, 19), reals(19)
    expected = a.astype(np.float64) @ b + bias
    assert error(rnnprim.matmul(a, b, bias=bias, post_ops=["relu"]), expected.clip(0)) < 1e-6
    assert error(rnnprim.Linear(b.T, bias)(a), expected) < 1e-6


@pytest.mark.parametrize("order", ["CC", "CF", "FC", "FF"])
def test_thin_products(order):
    """A few rows, tiny matrices and a single column, which read b as it lies."""
    for m, n, k in (1, 37, 21), (2, 70, 9), (3, 3, 3), (9, 6, 5), (7, 1, 45), (1, 1, 70):
        a, b = (np.float32(integers("i1", *shape)) for shape in ((m, k), (k, n)))
        assert np.array_equal(rnnprim.matmul(a.copy(order[0]), b.copy(order[1])), exact(a, b))


def test_f16_conversions():
    halves = np.append(np.arange(0, 2**16, 7), [0x8000, 0x7C00, 0xFC00]).astype("u2").view("f2")
    if platform.machine() == "x86_64":  # QEMU 7.2 flushes f16 subnormals there, which no CPU does
        halves = halves[~(np.abs(halves) < 2**-14)]
    np.testing.assert_equal(reorder.convert(halves, "f32"), halves.astype("f4"))
    finite = halves[np.isfinite(halves)].astype("f4")
    ties = (finite.view("u4") | 0x1000).view("f4")
    x = np.concatenate([finite, ties, finite * 1.5, np.float32([np.inf, -65520, 2**-25])])
    with np.errstate(over="ignore"):
        assert same_bits(reorder.convert(x, "f16"), x.astype("f2"))
    assert np.isnan(reorder.convert(np.full(9, np.nan, "f4"), "f16")).all()


def test_bf16_is_rounded_to_nearest_even():
    x = np.append(reals(99), np.float32([1 + 2**-8, 1 + 3 * 2**-8]))
    fraction, exponent = np.frexp(x)
    expected = np.ldexp(np.rint(fraction * 256) / 256, exponent)
    bits = reorder.convert(x, "bf16", out=np.empty(x.shape, "u2"))
    assert np.array_equal(bits, expected.view("u4") >> 16)


@pytest.mark.parametrize(("name", "dtype"), [("f32", "f4"), ("f16", "f2")])
def test_transposition(name, dtype):
    for shape in (3, 5), (8, 8), (19, 70):
        x = reals(*shape)
        assert same_bits(reorder.convert(x.T, name), x.T.astype(dtype))
        assert same_bits(reorder.convert(x.astype(dtype).T, "f32"), x.T.astype(dtype).astype("f4"))


@pytest.mark.parametrize(("name", "dtype"), [("u8", "u1"), ("s8", "i1")])
def test_quantization_of_data(name, dtype):
    x = reals(3, 37)
    x[0, :5] = np.nan, np.inf, -np.inf, 0.5 / 64, 1.5 / 64
    limits = np.iinfo(dtype)
    q = np.rint(np.nan_to_num((x * 64 + 10).clip(limits.min, limits.max))).astype(dtype)
    assert same_bits(reorder.quantize(x, 64, 10, dtype=name), q)
    assert same_bits(reorder.dequantize(q, 64, 10), (q.astype("f4") - 10) / 64)


@pytest.mark.parametrize("source", ["ldigo", "ldgoi"])
@pytest.mark.parametrize("block", [32, 64])
def test_weight_reorders(source, block):
    weights = reals(1, 1, 22, 2, 37)
    q = np.rint((weights * 50).clip(-128, 127)).astype("i1")
    sums = q.sum(2).astype("f4")
    padded = np.pad(q[0, 0], [(0, 2), (0, 0), (0, 27)])
    blocks = padded.reshape(6, 4, 2, -1, block).transpose(2, 3, 0, 4, 1)
    for given, multiplier in (weights, 50), (q, None):
        given = np.einsum(f"ldigo->{source}", given).copy()
        assert same_bits(reorder.quantize_weights(given, multiplier, layout=source), (q, sums))
        got = reorder.block_weights(given, f"ldgOI{block}o4i", multiplier, layout=source)
        assert got.tobytes().startswith(blocks.tobytes() + sums.tobytes())
