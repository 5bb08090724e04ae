"""int16 keeps its sums within int32 by the norms of both operands. Emulated CPUs run this too."""

import pickle

import numpy as np
import pytest
from cases import error, guarded, same_bits

import rnnprim
from rnnprim import Linear

each = pytest.mark.parametrize


def exact(x, weight):
    return np.float64(x) @ np.float64(weight).T


def hardest_rows(depth):
    """Each row meets itself, which is where Cauchy and Schwarz are tight, and its negative."""
    rng, index = np.random.default_rng(depth), np.arange(depth)
    rows = [np.ones(depth), index == 0, index < 2, index >= depth - 3, rng.standard_normal(depth)]
    rows.append(np.where(index % 8 == 0, 1, 2.0**-12.01))  # squares that an f32 sum loses
    # At the norm that the row is given, all but one of its values lie just above a tie.
    small = max(np.floor(46000 / depth**0.5 - 1.5), 0) + 0.51
    for norm in 46000, 23000:
        rest = max(norm**2 - (depth - 1) * small**2, small**2) ** 0.5
        rows.append(np.where(index == 0, rest, small))
    return np.float32(rows + [-np.float32(row) for row in rows])


@each("depth", [1, 2, 3, 31, 32, 33, 1000, 2**18, 2**18 + 1])
def test_int16_sums_do_not_overflow_in_the_worst_cases(isa, depth):
    rows = hardest_rows(depth)
    y, norms = Linear(rows).astype("int16")(rows), np.linalg.norm(np.float64(rows), axis=1)
    # Rounding moves each operand by half a step for each input. An overflow would be off by 2.
    bound = 2.2 * (depth**0.5 / 2) / 23000
    assert (abs(y - exact(rows, rows)) <= bound * np.outer(norms, norms)).all()


@each("depth", [1, 70, 4099])
def test_int16_weights_fill_their_range_or_their_norm(isa, depth):
    weights = hardest_rows(depth).T[None, None, :, None]
    stored = rnnprim.reorder.PackedWeights(weights, "int16").unpack()
    assert stored.dtype == np.int16
    norms, peaks = np.linalg.norm(np.float64(stored), axis=2), abs(np.int32(stored)).max(axis=2)
    assert (norms <= 46340).all() and (peaks <= 32767).all()
    assert ((norms > 45900) | (peaks > 32760)).all()


def test_int16_keeps_its_accuracy_at_any_magnitude(isa):
    rng = np.random.default_rng(0)
    weight, x = np.float32(rng.standard_normal((2, 21, 37)))
    layer = Linear(weight / 64).astype("int16")
    scaled = np.float32(x[0] * 2.0 ** np.arange(-90, 126)[:, None])
    for got, expected in zip(layer(scaled), exact(scaled, weight / 64), strict=True):
        assert error(got, expected) < 3e-4
    for factor in 2.0**-90, 2.0**97:
        extreme = np.float32(weight * factor)
        assert error(Linear(extreme).astype("int16")(x), exact(x, extreme)) < 3e-4
    largest = np.full(37, np.finfo(np.float32).max)
    assert (
        error(Linear(weight / 1024).astype("int16")(largest), exact(largest, weight / 1024)) < 3e-4
    )


def test_int16_takes_zeros_and_subnormals_to_the_bias(isa):
    weight, bias = np.float32([[1] * 9, [0] * 9, [1e-42] * 9]), np.float32([1, 2, 3])
    x = np.float32([[0] * 9, [1e-42] * 9, [2e-38] * 9])
    assert (Linear(weight, bias).astype("int16")(x) == bias).all()


@each("depth", [5, 16, 40, 64, 150])
@each("precision", ["int16", "int8", "bf16"])
def test_a_row_is_narrowed_alike_beside_any_others(isa, precision, depth):
    rng = np.random.default_rng(depth)
    layer = Linear(rng.standard_normal((9, depth))).astype(precision)
    x = np.float32(rng.standard_normal((23, depth)))
    x[5] *= 1e30
    x[6] *= 1e-25
    x[11] = 0
    x[13, -1], x[18, 0] = np.nan, -np.inf
    alone = np.array([layer(guarded(row)) for row in x])
    assert np.isnan(alone[13]).all() and not np.isfinite(alone[18]).any()
    assert np.isfinite(np.delete(alone, [13, 18], 0)).all()
    for first in range(4):
        np.testing.assert_array_equal(layer(guarded(x[first:])), alone[first:])


def test_int16_layers_keep_their_weights_in_a_pickle_and_on_another_isa(isa):
    rng = np.random.default_rng(0)
    layer, x = Linear(rng.standard_normal((19, 33))).astype("int16"), rng.standard_normal(33)
    assert same_bits(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert same_bits(layer.to_isa("generic").weight, layer.weight)


def test_int16_weights_that_could_overflow_are_refused():
    for value, message in (np.inf, "needs finite weights"), (2.0**100, "overflows int16"):
        with pytest.raises(ValueError, match=message):
            Linear([[value]]).astype("int16")
    stored = np.full((3, 1, 1), 30000, np.int16), np.ones((1, 1), np.float32), None, "int16"
    with pytest.raises(ValueError, match="output channel of norm 51962; sums in int16 need"):
        Linear.__new__(Linear).__setstate__(stored)
