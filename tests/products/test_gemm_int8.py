import itertools
import subprocess
import sys

import numpy as np
import pytest
from cases import scattered
from shapes import BLOCKED, eight_bit, sizes

import rnnprim
from rnnprim import gemm_int8

TYPES = list(itertools.product([np.uint8, np.int8], repeat=2))
LOWEST, HIGHEST = -(2**31), 2**31 - 1


def exact(a, b, c=0, a_offset=0, b_offset=0, c_offset=0, alpha=1.0, beta=0.0):
    sums = (a.astype(np.int64) - a_offset) @ (b.astype(np.int64) - b_offset)
    alpha, beta = float(np.float32(alpha)), float(np.float32(beta))
    total = alpha * sums.astype(np.int32) + beta * np.asarray(c, np.float64) + c_offset
    return np.rint(np.clip(total, LOWEST, HIGHEST)).astype(np.int32)


def check_random_case(rng, m, k, n):
    a_type, b_type = TYPES[rng.integers(4)]
    a, b = eight_bit(rng, (m, k), a_type), eight_bit(rng, (k, n), b_type)
    bound = rng.choice([1000, HIGHEST])
    options = {
        "a_offset": int(eight_bit(rng, (), a_type)),
        "b_offset": int(eight_bit(rng, (), b_type)),
        "c_offset": rng.integers(-bound, bound, [(), (n,), (m, 1)][rng.integers(3)], np.int32),
        "alpha": rng.choice([0.5, -0.37, 0, 1e5]),
        "beta": rng.choice([1, 0.5, -2.3]),
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.5}
    old = rng.integers(-bound, bound, (m, n), np.int32)
    expected = exact(a, b, old, **options)
    if "c_offset" in options:
        options["c_offset"] = scattered(rng, options["c_offset"])
    c = scattered(rng, old)
    assert gemm_int8(scattered(rng, a), scattered(rng, b), c, **options) is c
    np.testing.assert_array_equal(c, expected, f"{m} x {k} x {n}, {options}")


def test_equals_exact_arithmetic_over_random_shapes_strides_and_options(isa):
    rng = np.random.default_rng(0)
    for _ in range(250):
        check_random_case(rng, *sizes(rng, 3))


@pytest.mark.parametrize("threads", [1, 3])
def test_equals_exact_arithmetic_across_cache_blocks(isa, threads):
    rnnprim.set_num_threads(threads)
    rng = np.random.default_rng(threads)
    for shape in BLOCKED:
        check_random_case(rng, *shape)


@pytest.mark.parametrize(
    ("a", "b", "depth", "expected"),
    [
        (np.uint8(255), np.int8(127), 2, 64770),
        (np.uint8(255), np.int8(127), 64, 2072640),
        (np.int8(-128), np.int8(-128), 64, 1048576),
        (np.uint8(255), np.uint8(255), 33025, 2147450625),
        (np.uint8(255), np.uint8(255), 33026, 2147515650 - 2**32),  # the sum wraps
    ],
)
def test_pair_sums_do_not_saturate(isa, a, b, depth, expected):
    c = gemm_int8(np.full((7, depth), a), np.full((depth, 17), b))
    assert c.dtype == np.int32 and c.shape == (7, 17) and (c == expected).all()


@pytest.mark.parametrize(("a_type", "b_type"), TYPES)
def test_every_pair_of_extremes_with_extreme_offsets(isa, a_type, b_type):
    a_ends, b_ends = ([np.iinfo(t).min, np.iinfo(t).max] for t in (a_type, b_type))
    a = np.tile(np.array(list(itertools.product(a_ends, repeat=4)), a_type), 17)
    b = np.tile(np.array(list(itertools.product(b_ends, repeat=4)), b_type), 17).T
    for a_offset, b_offset in itertools.product(a_ends, b_ends):
        offsets = {"a_offset": a_offset, "b_offset": b_offset}
        np.testing.assert_array_equal(gemm_int8(a, b, **offsets), exact(a, b, **offsets))


@pytest.mark.parametrize("depth", [1, 2, 3, 5, 63, 1313])
def test_padding_of_the_depth_adds_nothing(isa, depth):
    a, b = np.full((2, depth), 7, np.uint8), np.full((depth, 3), -3, np.int8)
    assert (gemm_int8(a, b, a_offset=5, b_offset=-11) == 16 * depth).all()


def test_rounds_once_with_ties_to_even(isa):
    a, b = np.ones((1, 1), np.uint8), np.array([[1, 3, 5, -1, -3]], np.int8)
    assert gemm_int8(a, b, alpha=0.5).tolist() == [[0, 2, 2, 0, -2]]
    assert gemm_int8(a, b, alpha=0.5, c_offset=1).tolist() == [[2, 2, 4, 0, 0]]
    c = np.ones((1, 5), np.int32)
    assert gemm_int8(a, b, c, alpha=0.5, beta=0.5).tolist() == [[1, 2, 3, 0, -1]]


def test_saturates_after_the_offset(isa):
    a, b = np.ones((1, 1), np.uint8), np.array([[1, -1]], np.int8)
    assert gemm_int8(a, b, c_offset=[HIGHEST, LOWEST]).tolist() == [[HIGHEST, LOWEST]]
    assert gemm_int8(a, b, alpha=3e38).tolist() == [[HIGHEST, LOWEST]]
    assert gemm_int8(a, b, alpha=2.0**31, c_offset=[-5, 5]).tolist() == [[2**31 - 5, 5 - 2**31]]


def test_empty_sizes(isa):
    a, b = np.ones((3, 0), np.uint8), np.ones((0, 20), np.int8)
    c = np.full((3, 20), 9, np.int32)
    assert (gemm_int8(a, b, c, beta=2, c_offset=1, a_offset=3, b_offset=4) == 19).all()
    assert (gemm_int8(a, b, c) == 0).all()
    assert gemm_int8(a.T, np.ones((3, 5), np.int8)).shape == (0, 5)
    assert gemm_int8(np.ones((5, 20), np.int8), b.T).shape == (5, 0)


def test_writes_nothing_beside_c(isa):
    rng = np.random.default_rng(1)
    for n, alpha in itertools.product((5, 16, 37), (1, 2)):
        whole = np.full((9, n + 20), 77, np.int32)
        a, b = eight_bit(rng, (7, 9), np.uint8), eight_bit(rng, (9, n), np.int8)
        expected = whole.copy()
        expected[1:8, 2 : n + 2] = exact(a, b, alpha=alpha)
        gemm_int8(a, b, whole[1:8, 2 : n + 2], alpha=alpha)
        np.testing.assert_array_equal(whole, expected)


STARVED = """
import resource, numpy as np, rnnprim
rnnprim.set_num_threads(1)
a, b = np.ones((1500, 1100), np.uint8), np.ones((1100, 500), np.int8)
c = np.zeros((1500, 500), np.int32)
rnnprim.gemm_int8(a[:1], b[:, :1])
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (1, limits[1]))
hoard = []
try:
    while len(hoard) < 400:  # what the allocator has in hand
        hoard.append(np.empty(1 << 18, np.uint8))
except MemoryError:
    hoard[-1:] = []
try:
    rnnprim.gemm_int8(a, b, c, beta=1)
    reported = False
except MemoryError:
    reported = True
resource.setrlimit(resource.RLIMIT_AS, limits)
print("reported" if reported and not c.any() else "computed" if (c == 1100).all() else "wrong")
print(len(hoard) < 400)
"""


@pytest.mark.linux
def test_a_failed_allocation_is_reported():
    result = subprocess.run([sys.executable, "-c", STARVED], capture_output=True, text=True)
    assert result.stdout.split() in (["reported", "True"], ["computed", "False"]), result.stderr


A, B = np.ones((3, 4), np.uint8), np.ones((4, 5), np.int8)
C = np.zeros((3, 5), np.int32)
SHARED = np.zeros((3, 5), np.int32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": A.astype(np.float32)}, TypeError, "a has dtype float32; expected uint8 or int8"),
        ({"b": B.tolist()}, TypeError, "b has dtype int64"),
        ({"a": None}, TypeError, "a must be an array"),
        ({"a": np.ma.masked_equal(A, 1)}, TypeError, "a has masked values"),
        ({"a": A[0]}, ValueError, r"a has shape \(4,\); expected a matrix"),
        ({"b": B[None]}, ValueError, "b has shape"),
        ({"b": B[1:]}, ValueError, r"columns in a \(4\) as rows in b \(3\)"),
        ({"c": C.T}, ValueError, r"c has shape \(5, 3\); expected \(3, 5\)"),
        ({"c": C.astype(np.int64)}, TypeError, "c has dtype int64; expected int32"),
        ({"c": C.astype(C.dtype.newbyteorder())}, TypeError, "c has dtype"),
        ({"c": C.tolist()}, TypeError, "c must be a NumPy array"),
        ({"c": np.broadcast_to(C, C.shape)}, ValueError, "c is read-only"),
        ({"c": np.ndarray((3, 5), np.int32, C, strides=(4, 4))}, ValueError, "share memory"),
        ({"c": SHARED, "a": SHARED.view(np.uint8)[:, :4]}, ValueError, "c overlaps a"),
        ({"c": SHARED, "c_offset": SHARED[0]}, ValueError, "c overlaps c_offset"),
        ({"a_offset": -1}, ValueError, "a_offset must be from 0 to 255; got -1"),
        ({"b_offset": 128}, ValueError, "b_offset must be from -128 to 127; got 128"),
        ({"b_offset": 2**70}, ValueError, "b_offset must be from"),
        ({"a_offset": 1.5}, TypeError, "a_offset must be an integer"),
        ({"c_offset": np.zeros(3, int)}, ValueError, r"c_offset has shape \(3,\)"),
        ({"c_offset": C}, ValueError, "c_offset has shape"),
        ({"c_offset": 2**31}, ValueError, "c_offset must be from"),
        ({"c_offset": np.full(5, 2**31, np.uint32)}, ValueError, "c_offset must be from"),
        ({"c_offset": 0.5}, TypeError, "c_offset must hold integers"),
        ({"alpha": np.nan}, ValueError, "alpha must be finite"),
        ({"beta": 1e39}, ValueError, "beta must be finite"),
        ({"alpha": "1"}, TypeError, "alpha must be a number"),
        ({"beta": 1.0}, ValueError, "beta is 1.0 but c is None"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        gemm_int8(**{"a": A, "b": B, **change})
