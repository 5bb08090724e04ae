"""Which graphs the stand-in leaves to ONNX Runtime, and that it finds out without their weights."""

import random
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
import wire_mutations
from google.protobuf.message import DecodeError
from onnx_models import assert_close, detector, noise, parse

from rnnprim.onnxruntime import InferenceSession, report
from rnnprim.onnxruntime._outline import Outline
from rnnprim.onnxruntime._rule import against_graph

ATTEND = "s{0} = MatMul({1}, w) p{0} = Softmax(s{0}) {2} = MatMul(p{0}, {1})"
GRU = "s = Squeeze(c, zero) h = GRU<hidden_size = 8>(s, r, r)"
WEIGHTS = {"w": (8, 8), "square": (1, 1, 3, 3), "tall": (1, 1, 3, 1), "r": (1, 24, 8)}
GRAPHS = {
    "dense": ("y = MatMul(x, w)", None),
    "filters over time": ("y = Conv(x, tall)", None),
    "filters over a picture": ("y = Conv(x, square)", "pictures"),
    "a text reader": (f"c = Conv<pads = [1, 1, 1, 1]>(x, square) {GRU} y = Neg(h)", None),
    "attention that pools": (ATTEND.format(0, "x", "y"), None),
    "a transformer": (f"{ATTEND.format(0, 'x', 'h')} {ATTEND.format(1, 'h', 'y')}", "transformer"),
    "an operator that rnnprim lacks": (
        "d = Det(x) e = Unsqueeze(d, zero) y = Unsqueeze(e, zero)",
        "Det",
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_goes_to_the_engine_that_suits_it(name):
    nodes, reason = GRAPHS[name]
    weights = {key: noise(*shape, scale=0.3) for key, shape in WEIGHTS.items() if key in nodes}
    model = parse(
        f"(float[1, 1, 8, 8] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}", **weights, zero=[0]
    )
    data, feeds = model.SerializeToString(), {"x": noise(1, 1, 8, 8)}
    expected = onnxruntime.InferenceSession(data).run(None, feeds)
    assert_close(InferenceSession(data).run(None, feeds), expected)
    row = report()[-1]
    assert (row.source, row.calls) == (f"<{len(data)} bytes>", 1)
    assert row.engine == ("onnxruntime" if reason else "rnnprim")
    assert reason is None or reason in row.reason


def test_large_weights_go_to_onnx_runtime_without_being_copied(tmp_path):
    text = "(float[1, 2100] x) => (float[1, 2100] y) { y = MatMul(x, w) }"
    onnx.save(parse(text, w=np.ones((2100, 2100), np.float32)), tmp_path / "lstm.onnx")
    tracemalloc.start()
    try:
        InferenceSession(tmp_path / "lstm.onnx")
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()
    assert "4,410,000 weights" in report()[-1].reason


@pytest.mark.parametrize("name, is_refused", [("dense", True), ("r", False)])
def test_only_weights_outside_the_recurrent_nodes_count_against_them(name, is_refused):
    model = detector()
    next(tensor for tensor in model.graph.initializer if tensor.name == name).dims[:] = 9000, 9000
    assert bool(against_graph(Outline(memoryview(model.SerializeToString())))) == is_refused


def test_an_outline_has_the_nodes_and_constants_of_inner_graphs_and_functions():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17, "own": 1]>
        g (float[2] x, int64 n, bool go) => (float[2] y) {
            y = Loop(n, go, x) <body = b (int64 i, bool c, float[2] a) => (bool c, float[2] e) {
                k = Constant<value = float[2] {1, 2}>()
                e = own.Twice(k)
            }>
        }
        <domain: "own", opset_import: ["": 17]> Twice (u) => (v) { v = Add(u, u) }""")
    outline = Outline(memoryview(model.SerializeToString()))
    nodes = [(node.operator, node.is_in_loop) for node in outline.nodes]
    assert nodes == [("Loop", False), ("Constant", True), ("Twice", True), ("Add", False)]
    assert outline.shapes == {"k": [2]}
    empty = onnx.load_from_string(outline.empty_model())
    assert (empty.graph.input, empty.opset_import) == (model.graph.input, model.opset_import)
    assert not empty.graph.node and not empty.functions


def test_an_outline_of_a_damaged_file_has_what_the_protobuf_library_reads(tmp_path):
    rng, original, compared = random.Random(0), wire_mutations.original(tmp_path), 0
    for _ in range(300):
        data = wire_mutations.damaged(rng, original)
        try:
            outline, model = Outline(memoryview(data)), onnx.load_from_string(data)
        except (ValueError, LookupError, TypeError, DecodeError):
            continue
        nodes = [(n.op_type, list(n.input), list(n.output)) for n in model.graph.node]
        found = iter(node[:3] for node in outline.nodes)
        assert all(node in found for node in nodes)  # in order, among those of inner graphs
        assert outline.shapes.keys() >= {tensor.name for tensor in model.graph.initializer}
        compared += 1
    assert compared > 100


def test_a_damaged_file_opens_wherever_onnx_runtime_opens_it():
    def opens(kind, data):
        try:
            kind(data, options, enable_fallback=0)
        except Exception as error:
            return type(error)
        return True

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    data, rng, seen = detector().SerializeToString(), random.Random(0), set()
    for _ in range(60):
        damaged = bytearray(data)
        damaged[rng.randrange(-200, 400)] ^= 1 << rng.randrange(8)
        theirs = opens(onnxruntime.InferenceSession, bytes(damaged))
        assert opens(InferenceSession, bytes(damaged)) in (True, theirs)
        seen.add(theirs)
    assert True in seen and len(seen) > 1
