"""What cannot run is refused by name, and what asks for too much is refused before it gets it."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import assemble, assert_matches, detector, noise, one_node, parse

import rnnprim

each = pytest.mark.parametrize


def test_everything_that_cannot_run_is_named_at_once():
    text = """(float[2] x, double[2] wide, bool flag) => (float[2] y) {
        a = Det(x)
        b = Relu<slope = 2>(a)
        c = Pad<mode = "mirror">(b, pads)
        d = Cast<to = 16>(c)
        e, places, more = MaxPool(d)
        f = com.microsoft.Relu(e)
        g = LSTM<clip = 1.0, input_forget = 2>(f)
        h = GRU<activations = ["Gelu", "Tanh"]>(g, g, g)
        y = If(flag) <then_branch = yes () => (float[2] p) { p = RoiAlign(h, h) },
                      else_branch = no () => (float[2] q) { q = Softmax<axis = "last">(h) }>
    }"""
    with pytest.raises(ValueError, match="cannot run") as caught:
        rnnprim.Model(parse(text, pads=[0, 0], words=np.array(["a"], object)))
    for part in [
        *("operator Det", "Relu attribute slope=2", "Pad attribute mode='mirror'"),
        *("tensor(double) of input 'wide'", "Cast to type bfloat16", "constant of type string"),
        *("MaxPool with 3 outputs", "MaxPool without its attribute kernel_shape"),
        *("operator com.microsoft.Relu", "LSTM with 1 inputs", "input_forget=2"),
        *("activations has 'Gelu'", "axis='last'", "operator RoiAlign", "with astype"),
    ]:
        assert part in str(caught.value)


@each(
    "nodes, message",
    [
        ("y = Add(x, z)", "'z' is missing"),
        ("z = Neg(x)", "'y' is missing"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("y = Add(x, z) z = Neg(y)", "cycle"),
        ("y = Constant()", "Constant: it has 0 values"),
    ],
)
def test_a_broken_graph_is_refused(nodes, message):
    with pytest.raises(ValueError, match=message):
        rnnprim.Model(parse(f"(float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_an_opset_that_is_not_known_yet_is_refused():
    with pytest.raises(ValueError, match="opset 99"):
        rnnprim.Model(parse("(float[2] x) => (float[2] y) { y = Neg(x) }", 99))


def test_nodes_may_come_in_any_order_and_constants_in_other_floats():
    text = """(float[400] x) => (float[400] y) {
        y = Mul(z, scale)
        z = Add(x, wide)
        wide = Cast<to = 1>(half)
        size = Size(x)
        exact = Cast<to = 11>(size)
        scale = Cast<to = 1>(exact)
    }"""
    assert_matches(parse(text, half=noise(400).astype("f2")), {"x": noise(400)})


@each("location", ["../outside", pytest.param("link", marks=pytest.mark.posix), "absolute"])
def test_external_data_must_lie_in_the_models_folder(tmp_path, location):
    (folder := tmp_path / "folder").mkdir()
    (tmp_path / "outside").write_bytes(bytes(4096))
    if location == "link":
        (folder / "link").symlink_to(tmp_path / "outside")
    proto = detector()
    tensor = proto.graph.initializer[1]
    where = str(tmp_path / "outside") if location == "absolute" else location
    onnx.external_data_helper.set_external_data(tensor, where, 0, 64)
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        rnnprim.Model(folder / "model.onnx")
    with pytest.raises(ValueError, match="is not loaded"):
        rnnprim.Model(proto)


def doubling(operator, first="one", times=45):
    lines = [f"v{i + 1} = {operator}(v{i}, v{i})" for i in range(times)]
    return " ".join([f"v0 = Identity({first})", *lines, f"big = Identity(v{times})"])


GREEDY = [
    "big = ConstantOfShape(square)",
    "big = ConstantOfShape(billion)",
    "big = Expand(x, square)",
    "big = Expand(one, square)",
    "big = Tile(one, trillion)",
    "big = Range(zero, trillion, step)",
    "big = Pad(one, pads)",
    'big = Pad<mode = "edge">(x, pads)',
    "big = Add(row, column)",
    "big = Sum(row, column, x)",
    "big = MatMul(column, row)",
    "picks = Cast<to = 7>(row) big = Gather(row, picks)",
    "picks = Cast<to = 7>(row) big = OneHot(picks, million, pair)",
    "none = ConstantOfShape(hollow) big = ReduceSum(none, zero)",
    "big = Conv<pads = [1000000000000, 0]>(cube, cube)",
    "big = ConvTranspose<strides = [1000000000000]>(cube, cube)",
    "big = AveragePool<kernel_shape = [1], pads = [1000000000000, 0]>(cube)",
    "shape = ConstantOfShape<value = int64[1] {1}>(million) big = Reshape(x, shape)",
    doubling("Concat<axis = 0>"),
    doubling("Concat<axis = 0>", "x"),
    "v = ConstantOfShape(million) " + doubling("Add", "v", 300),
]


@each("nodes", GREEDY, ids=range(len(GREEDY)))
def test_a_small_file_cannot_ask_for_much_memory(nodes):
    constants = {
        "one": np.ones(1, "f"),
        "cube": np.ones((1, 1, 1), "f"),
        "zero": [0],
        "step": [1],
        "row": np.zeros((1, 60000), "f"),
        "column": np.zeros((60000, 1), "f"),
        "million": [10**6],
        "billion": [10**9],
        "trillion": [10**12],
        "pads": [0, 10**12],
        "square": [10**6, 10**6],
        "hollow": [0, 10**12],
        "pair": np.ones(2, "f"),
    }
    proto = parse(f"(float[1] x) => (float[?] y) {{ {nodes} y = Mul(big, x) }}", **constants)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"limit|at most|more than|cannot be padded|too large"):
            rnnprim.Model(proto).run(None, {"x": np.ones(1)})
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


def test_nesting_and_the_number_of_nodes_have_limits():
    text = "y = Neg(x)"
    for _ in range(17):
        text = f"""y = If(flag) <then_branch = a () => (float[1] y) {{ {text} }},
                                 else_branch = b () => (float[1] y) {{ y = Abs(x) }}>"""
    with pytest.raises(ValueError, match="nested more than 16 deep"):
        rnnprim.Model(parse(f"(float[1] x, bool flag) => (float[1] y) {{ {text} }}"))
    nodes = [helper.make_node("Neg", ["x"], ["y"])] * 100_001
    with pytest.raises(ValueError, match="more than 100000 nodes"):
        rnnprim.Model(assemble(nodes, {"x": noise(1)}, {}, ["y"]))


def test_constants_and_feeds_with_too_many_axes_are_refused_before_any_node_reads_them():
    deep = np.zeros([1] * (32 if np.__version__.startswith("1.") else 64), np.int64)  # the most
    with pytest.raises(ValueError, match=f"'deep' has {deep.ndim} axes"):
        rnnprim.Model(parse("() => (int64[] y) { y = Gather(deep, deep) }", deep=deep))
    model = rnnprim.Model(parse("(int64[] x) => (int64[] y) { y = Gather(x, x) }"))
    with pytest.raises(ValueError, match=f"'x' has {deep.ndim} axes"):
        model.run(None, {"x": deep})


@each("index", [4, -5, 2**31, -(2**63)])
@each(
    "node",
    [
        "Gather(table, i)",
        "GatherElements(table, i)",
        "GatherND(table, i)",
        "ScatterElements(table, i, cell)",
        "ScatterND(table, i, row)",
    ],
)
def test_an_index_out_of_range_names_its_input(node, index):
    text = f"(int64[1, 1] i) => (float[?] y) {{ y = {node} }}"
    model = rnnprim.Model(parse(text, table=noise(4, 3), cell=noise(1, 1), row=noise(1, 3)))
    with pytest.raises(ValueError, match=f"input 'i' (is|holds) {index}"):
        model.run(None, {"i": np.array([[index]])})


@each("node", ["Gather(large, x)", "Mul(x, large)", "Max(x, large)"])
def test_an_integer_that_f32_cannot_hold_is_never_rounded(node):
    proto = parse(f"(int64[1] x) => (int64[?] y) {{ y = {node} }}", large=[0, 2**24 + 1])
    assert assert_matches(proto).run(None, {"x": np.array([1])})[0][-1] == 2**24 + 1


def test_a_bound_that_is_computed_in_a_run_may_be_the_largest_integer():
    text = """(float[4, 4] x, int64[1] end) => (float[?, ?] y) {
        least = Min(most, end)
        ends = Concat<axis = 0>(least, most)
        y = Slice(x, starts, ends)
    }"""
    proto = parse(text, most=[2**63 - 1], starts=[1, 1])
    assert_matches(proto, *({"x": noise(4, 4), "end": np.array([end])} for end in (2, 3)))


def test_weights_that_do_not_fit_name_their_node():
    proto, feeds = one_node("GRU", noise(2, 1, 3), noise(1, 6, 3), noise(1, 6, 5), hidden_size=2)
    with pytest.raises(ValueError, match=r"node 'y0' \(GRU\): R has shape \(1, 6, 5\)"):
        rnnprim.Model(proto).run(None, feeds)


def test_a_small_file_opens_in_little_memory(tmp_path):
    onnx.save(one_node("MatMul", noise(1, 600), noise(600, 600))[0], tmp_path / "model.onnx")
    tracemalloc.start()
    try:
        rnnprim.Model(tmp_path / "model.onnx")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
