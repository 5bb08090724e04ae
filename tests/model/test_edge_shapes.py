"""Operators on empty arrays, scalars and rare attributes, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx_models import assemble, assert_matches, noise
from single_nodes import assert_as_theirs, assert_gives, with_fed

each = pytest.mark.parametrize
X, ONE, NONE = noise(2, 3, 4), np.float32(1.5), np.int64([])
MOST = 2**63 - 1
REDUCTIONS = "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"


@each("name", REDUCTIONS)
def test_reductions_of_nothing_of_a_scalar_and_along_no_axis(name):
    for arrays in (noise(2, 0), [1]), (noise(0, 2), [1]), (noise(0, 2),), (ONE,), (X**2, [1, -2]):
        assert_as_theirs(f"Reduce{name}", *arrays)
    assert_as_theirs(f"Reduce{name}", X**2, NONE, noop_with_empty_axes=1)


@each(
    "operator, arrays, options",
    [
        ("Clip", [ONE, np.float32([0]), np.float32([1])], {}),
        ("Softmax", [noise(3, 0)], {}),
        ("ArgMax", [noise(0, 3)], {"axis": 1}),
        ("TopK", [X, [0]], {"outputs": 2}),
        ("TopK", [noise(0, 3), [2]], {"outputs": 2}),
        ("CumSum", [noise(0, 2), [0]], {"exclusive": 1}),
        ("MatMul", [noise(2, 0), noise(0, 3)], {}),
        ("MatMul", [noise(3), noise(3)], {}),
        ("Gemm", [noise(2, 0), noise(0, 3), noise(3)], {}),
        ("Conv", [noise(0, 1, 4), noise(2, 1, 3)], {}),
        ("Reshape", [noise(0, 3), [-1, 3]], {}),
        ("Reshape", [noise(1), NONE], {}),
        ("Squeeze", [noise(1, 3, 1), [0, -3]], {}),
        ("Squeeze", [noise(1, 3, 1), NONE], {}),
        ("Expand", [noise(1), [0]], {}),
        ("Tile", [X, [0, 1, 2]], {}),
        ("Concat", [X, noise(0, 0, 0)], {"axis": 1}),
        ("Concat", [noise(2, 0, 1), X], {"axis": 1}),
        ("Concat", [noise(0, 3), noise(0, 2)], {"axis": 0}),
        ("Split", [X, [0, 2]], {"outputs": 2}),
        ("Slice", [X, [-1], [MOST], [2], [-1]], {}),
        ("Slice", [X, [-2], [2**31 - 1], [2], [-1]], {}),
        ("Slice", [X, [MOST], [-MOST], [2], [-MOST - 1]], {}),
        ("Slice", [X, [0], [MOST], [2], [MOST]], {}),
        ("Pad", [noise(0, 3), [0, 1, 0, 1]], {"mode": "edge"}),
        ("Pad", [noise(4), [0, 9]], {"mode": "wrap"}),
        ("Trilu", [X, MOST], {}),
        ("Gather", [noise(0, 3), NONE], {}),
        ("GatherND", [X, np.zeros((2, 0), np.int64)], {}),
        ("GatherND", [X, np.zeros((0, 2), np.int64)], {}),
        ("ScatterND", [X, np.zeros((1, 0), np.int64), -X[None]], {}),
        ("ScatterND", [X, [1, 1, 1], ONE], {}),
        ("OneHot", [np.float32([1.7, -0.5, -1.2, 9]), np.float32(3.5), np.float32([0, 1])], {}),
        ("ReverseSequence", [X, [0, 1, 2]], {}),
        ("Dropout", [X], {"opset": 7, "outputs": 2}),
        ("Dropout", [X], {"opset": 10, "outputs": 2}),
        ("DequantizeLinear", [np.int8([[], []]), np.float32([])], {}),
        ("LayerNormalization", [X, noise(4)], {"stash_type": 0}),
        (
            "GroupNormalization",
            [noise(2, 6, 5), noise(2), noise(2)],
            {"opset": 18, "num_groups": 2},
        ),
        ("BatchNormalization", [X, *[noise(3, 4) ** 2] * 4], {"opset": 7, "spatial": 0}),
    ],
)
def test_rare_shapes_and_spellings(operator, arrays, options):
    assert_as_theirs(operator, *arrays, **options)


def test_a_batch_of_no_rows_is_flattened():
    assert_matches(*with_fed(2, "Reshape", noise(0, 3, 4), [0, -1], allowzero=1))


@each(
    "equation, shapes",
    [
        ("ii->i", [(3, 3)]),
        ("ii", [(4, 4)]),
        ("...iji->...ji", [(2, 3, 5, 3)]),
        ("bii,bi->b", [(2, 3, 3), (2, 3)]),
        ("ij,jk,kl->il", [(2, 3), (3, 4), (4, 5)]),
        ("bn,anm,bm->ba", [(2, 3), (4, 3, 5), (2, 5)]),
        ("i,j,k,k", [(2,), (3,), (4,), (4,)]),
        ("i,i", [(3,), (1,)]),
        ("ijk,jkl->il", [(2, 1, 4), (3, 1, 5)]),
        ("ij,ij->ij", [(2, 1), (1, 3)]),
        ("...i,...i->...", [(2, 1, 3), (1, 4, 3)]),
        (",i->i", [(), (3,)]),
        ("aB", [(2, 3)]),
        ("ij,jk", [(2, 0), (0, 3)]),
    ],
)
def test_einsum_takes_diagonals_broadcasts_and_any_number_of_operands(equation, shapes):
    arrays = [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    expected = np.float32(np.einsum(equation, *(x.astype(np.float64) for x in arrays)))
    assert_gives([expected], "Einsum", *arrays, equation=equation, atol=1e-5)


POOLS = [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]


@each("operator, options", POOLS)
@each("ceil_mode", [0, 1])
def test_a_pool_of_an_axis_that_is_shorter_than_its_window(operator, options, ceil_mode):
    for size, taps, stride in (1, 4, 4), (2, 3, 2), (3, 4, 2), (3, 4, 1), (1, 4, 2):
        window = {"kernel_shape": [taps, 2], "strides": [stride, 1], "ceil_mode": ceil_mode}
        assert_as_theirs(operator, noise(2, 3, size, 4), **window, **options)


@each("operator, options", POOLS)
def test_a_dilated_pool_at_its_edges(operator, options):
    window = {"kernel_shape": [2], "dilations": [3], **options}
    assert_as_theirs(operator, noise(1, 2, 2), pads=[1, 1], **window)  # it meets only padding


@each("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_of_a_dilated_pool_is_onnx_runtimes_or_refused(auto_pad):
    window = {"kernel_shape": [2], "dilations": [3], "auto_pad": auto_pad}
    assert_as_theirs("MaxPool", noise(1, 2, 9), **window)
    with pytest.raises(ValueError, match="dilations together with SAME"):
        assert_as_theirs("AveragePool", noise(1, 2, 9), **window)


@each("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_with_a_stride_that_is_longer_than_the_window(auto_pad):
    for size, (taps, stride) in itertools.product([8, 9, 10], [(1, 2), (1, 4), (2, 5)]):
        x, w = noise(1, 2, size), noise(2, 2, taps)
        options = {"kernel_shape": [taps], "strides": [stride], "auto_pad": auto_pad}
        assert_as_theirs("Conv", x, w, **options)
        assert_as_theirs("ConvTranspose", x, w, **options)
        assert_as_theirs("AveragePool", x, **options)


@each("size", [8, 9, 10])
def test_a_transposed_convolution_is_cut_or_padded_to_a_given_size(size):
    assert_as_theirs("ConvTranspose", X, noise(3, 2, 3), strides=[2], output_shape=[size])


@each("storage_order", [0, 1])
@each("sizes", [(9,), (6, 7), (4, 5, 6)])
def test_a_pool_gives_the_places_of_its_maxima(sizes, storage_order):
    x, rank = np.round(noise(2, 3, *sizes)), len(sizes)  # with ties
    window = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [1] * 2 * rank}
    assert_as_theirs("MaxPool", x, outputs=2, storage_order=storage_order, **window)


@each("places", [[1, 4], [[0, 1], [1, 1]]], ids=["flat", "coordinates"])
def test_sparse_constants(places):
    parts = numpy_helper.from_array(noise(2), "w"), numpy_helper.from_array(np.int64(places))
    sparse, feeds = helper.make_sparse_tensor(*parts, [2, 3]), {"x": noise(4, 2)}
    product = helper.make_node("MatMul", ["x", "w"], ["y"])
    constant = helper.make_node("Constant", [], ["w"], sparse_value=sparse)
    assert_matches(assemble([constant, product], feeds, {}, ["y"]), feeds)
    proto = assemble([product], feeds, {}, ["y"])
    proto.graph.sparse_initializer.append(sparse)
    assert_matches(proto, feeds)
