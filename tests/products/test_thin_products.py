"""Few rows, tiny matrices and single columns have the bits of the same rows in a large product."""

import numpy as np
import pytest
from cases import error, guarded, same_bits

from rnnprim import matmul

each = pytest.mark.parametrize


def layouts(matrix):
    """By rows, by columns, and with gaps along both axes. Each ends at a forbidden page."""
    spread = np.repeat(np.repeat(matrix, 2, 0), 2, 1)
    return guarded(matrix), guarded(matrix.T.copy()).T, guarded(spread)[1::2, 1::2]


@each("columns", [1, 2, 15, 16, 17, 64, 70, 203])
@each("depth", [1, 5, 31, 32, 50, 160])
def test_a_few_rows_in_any_layout_have_the_bits_that_they_have_among_many(depth, columns, isa):
    rng = np.random.default_rng([depth, columns])
    a, b, bias = (
        rng.standard_normal(s, np.float32) for s in [(300, depth), (depth, columns), columns]
    )
    for options in {}, {"bias": bias, "post_ops": ["tanh"]}:
        whole = matmul(a, b, **options)
        for rows in 1, 2, 3, 7, 300:
            for left in layouts(a[:rows]):
                for right in layouts(b):
                    assert same_bits(matmul(left, right, **options), whole[:rows])
    assert error(matmul(a, b), a.astype(np.float64) @ b) < 1e-6


@each("sizes", [(2, 2, 2), (3, 3, 3), (16, 16, 1), (1, 64, 1), (5, 9, 20)], ids=str)
def test_batches_of_tiny_matrices(sizes, isa):
    rng, (rows, depth, columns) = np.random.default_rng(sizes), sizes
    a, b = (rng.standard_normal((600, *s), np.float32) for s in [(rows, depth), (depth, columns)])
    result = matmul(guarded(a), guarded(b), out=guarded(np.empty((600, rows, columns), "f4")))
    assert error(result, a.astype(np.float64) @ b) < 1e-6
    assert same_bits(result[599], matmul(np.tile(a[599], (50, 1)), b[599])[:rows])
