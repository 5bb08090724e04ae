import numpy as np
import pytest
from cases import scattered

from rnnprim import matmul, matmul_layout


def empty(*shape):
    return np.zeros(shape, np.float32)


def test_sizes_transpositions_and_leading_dimensions():
    layout = matmul_layout(empty(3, 10)[:, :4], empty(5, 7).T[:4], empty(3, 9)[:, :5])
    assert (layout.m, layout.n, layout.k, layout.batch, layout.single_gemm) == (3, 5, 4, 1, True)
    assert (layout.trans_a, layout.trans_b) == (False, True)
    assert (layout.lda, layout.ldb, layout.ldc) == (10, 7, 9)
    assert matmul_layout(empty(3, 4), empty(4, 5)).ldc == 5
    assert matmul_layout(empty(3, 4), empty(4, 5), empty(5, 3).T).ldc == 3


def test_strides_count_elements_of_any_type():
    a, b = np.zeros((3, 4), np.uint8), np.zeros((4, 5), np.int8)
    assert matmul_layout(a, b, np.zeros((3, 5), np.int32))[6:9] == (4, 5, 5)
    assert matmul_layout(a, b, np.zeros((3, 5), np.float16))[6:9] == (4, 5, 5)


def test_a_single_row_counts_as_transposed():
    for a in empty(1, 4), empty(4):
        layout = matmul_layout(a, empty(4))
        assert layout == (1, 1, 4, 1, True, False, 1, 1, 1, True)


PERMUTED = empty(3, 2, 4, 6).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("a", "b", "out", "single"),
    [
        (empty(2, 3, 4, 6), empty(6, 5), None, True),
        (empty(2, 3, 4, 6), empty(1, 1, 5, 6).swapaxes(2, 3), None, True),
        (empty(3, 4, 6)[None], empty(6, 5), None, True),
        (empty(2, 3, 4, 9)[..., :6], empty(6, 5), None, True),
        (PERMUTED, empty(6, 5), empty(3, 2, 4, 5).swapaxes(0, 1), True),
        (PERMUTED, empty(6, 5), None, False),
        (empty(2, 3, 4, 6), empty(3, 6, 5), None, False),
        (empty(4, 6), empty(3, 6, 5), None, False),
        (empty(3, 5, 6)[:, :4], empty(6, 5), None, False),
        (empty(3, 6, 4).swapaxes(1, 2), empty(6, 5), None, False),
        (empty(3, 1, 6), empty(6, 5), None, False),
        (empty(3, 4, 6), empty(6, 5), empty(3, 7, 5)[:, :4], False),
        (empty(3, 4, 6), empty(6, 5), empty(3, 5, 4).swapaxes(1, 2), False),
    ],
)
def test_a_batch_fuses_only_without_gaps_and_in_one_order(a, b, out, single):
    layout = matmul_layout(a, b, out)
    assert layout.single_gemm is single
    assert (layout.m, layout.batch) == (a.shape[-2], np.prod((a @ b).shape[:-2]))


def test_a_fused_batch_is_one_matrix_in_memory():
    rng, fused = np.random.default_rng(0), 0
    for _ in range(300):
        shape = rng.integers(1, 4, rng.integers(3, 6))
        a = scattered(rng, rng.integers(-9, 9, shape).astype(np.float32), aligned=True)
        b = rng.integers(-9, 9, (shape[-1], 3)).astype(np.float32)
        out = scattered(rng, empty(*shape[:-1], 3), aligned=True)
        layout = matmul_layout(a, b, out)
        np.testing.assert_array_equal(matmul(a, b, out=out), a @ b)
        if layout.single_gemm and layout.batch > 1:
            fused += 1
            indices = np.indices(shape[:-1]).reshape(len(shape) - 1, -1).T
            a_rows, c_rows = indices @ a.strides[:-1], indices @ out.strides[:-1]
            np.testing.assert_array_equal(a_rows / layout.lda, c_rows / layout.ldc)
            assert sorted(a_rows / 4 / layout.lda) == list(range(layout.batch * layout.m))
    assert fused > 5


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="as many columns in a"):
        matmul_layout(empty(3, 4), empty(3, 4))
    with pytest.raises(ValueError, match="out has shape"):
        matmul_layout(empty(3, 4), empty(4, 5), empty(5, 3))
    with pytest.raises(TypeError, match="out must be a NumPy array"):
        matmul_layout(empty(3, 4), empty(4, 5), [])
