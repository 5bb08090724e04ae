"""Files from ONNX Runtime's quantizers are as near their float originals as in ONNX Runtime."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from cases import error, same_bits
from onnx import helper
from onnx_models import assemble, assert_matches, noise, one_node, parse, session, with_constants
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import rnnprim

each = pytest.mark.parametrize
pytestmark = pytest.mark.recent

READER = """(float[N, 6, 4, T] x) => (float[T, N, 10] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, kernel, bias)
    a = Relu(c)
    d = Conv<group = 2, kernel_shape = [4, 1]>(a, tall)
    flat = Squeeze(d, two)
    steps = Transpose<perm = [2, 0, 1]>(flat)
    both = LSTM<hidden_size = 24, direction = "bidirectional">(steps, w, r, b)
    turned = Transpose<perm = [0, 2, 1, 3]>(both)
    h = Reshape(turned, shape)
    z = MatMul(h, dense)
    y = Add(z, shift)
}"""
FRONT = """(float[N, 6, 4, T] x) => (float[N, 5] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, kernel, bias)
    a = LeakyRelu(c)
    g = Sigmoid(c)
    m = Mul(a, g)
    s = Add(m, a)
    joined = Concat<axis = 1>(s, g)
    top = MaxPool<kernel_shape = [2, 2]>(joined)
    mean = AveragePool<kernel_shape = [2, 1]>(top)
    all = GlobalAveragePool(mean)
    flat = Flatten(all)
    z = MatMul(flat, square)
    scores = Gemm<transB = 1>(z, last, offset)
    y = Softmax(scores)
}"""
SHAPES = {"kernel": (20, 6, 3, 3), "bias": (20,), "tall": (40, 10, 4, 1), "dense": (48, 10)}
SHAPES |= {"w": (2, 96, 40), "r": (2, 96, 24), "b": (2, 192), "shift": (10,)}
SHAPES |= {"square": (40, 40), "last": (5, 40), "offset": (5,)}
FEEDS = [{"x": noise(3, 6, 4, steps, seed=steps)} for steps in (17, 9, 30)]


def original(text, tmp_path):
    weights = {k: noise(*shape, scale=0.2) for k, shape in SHAPES.items() if f" {k}" in text}
    shapes = {"two": [2], "shape": [0, 0, 48]} if text is READER else {}
    onnx.save(parse(text, **weights, **shapes), path := str(tmp_path / "float.onnx"))
    return path


def dynamic(tmp_path, **options):
    path = original(READER, tmp_path)
    quantization.quantize_dynamic(path, made := str(tmp_path / "dynamic.onnx"), **options)
    return path, made


def errors(path, quantized):
    """Ours and ONNX Runtime's, from the float file."""
    runners = session(path), rnnprim.Model(quantized), session(quantized)
    exact, *others = ([runner.run(None, feeds)[0] for feeds in FEEDS] for runner in runners)
    return [error(results, exact) for results in others]


@each("weight_type", [QuantType.QInt8, QuantType.QUInt8])
@each("per_channel", [False, True])
def test_a_dynamic_file_runs_in_int8(tmp_path, weight_type, per_channel, isa):
    kinds = ["MatMul", "LSTM", *(["Conv"] if weight_type == QuantType.QUInt8 else [])]
    path, made = dynamic(
        tmp_path, weight_type=weight_type, per_channel=per_channel, op_types_to_quantize=kinds
    )
    ours, theirs = errors(path, made)
    assert ours < 1.1 * theirs
    model = rnnprim.Model(made)
    assert list(model.precisions.values()).count("int8") == len(kinds) + kinds.count("Conv")
    assert not any(row.step.startswith("reduce") for row in model.profile(FEEDS[0]))


def test_the_rows_of_a_dynamic_file_keep_apart(tmp_path, isa):
    model = rnnprim.Model(dynamic(tmp_path, weight_type=QuantType.QUInt8)[1])
    x = FEEDS[0]["x"].copy()
    (alone,) = model.run(None, {"x": x[:1]})
    x[1] *= 100
    x[2, 0, 0, 0] = np.nan
    (y,) = model.run(None, {"x": x})
    assert same_bits(y[:, :1], alone)
    assert np.isfinite(y[:, 1]).all() and np.isnan(y[0, 2]).all()


def test_a_dynamic_file_that_the_optimizer_has_fused(tmp_path):
    path, made = dynamic(tmp_path, weight_type=QuantType.QUInt8)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = fused = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(made, options)
    assert "DynamicQuantizeMatMul" in {node.op_type for node in onnx.load(fused).graph.node}
    ours, theirs = errors(path, fused)
    assert ours < 1.1 * theirs


def test_a_quantized_model_is_widened_calibrated_and_saved(tmp_path):
    path, made = dynamic(tmp_path, weight_type=QuantType.QUInt8)
    model, exact = rnnprim.Model(made), session(path).run(None, FEEDS[0])
    wide = model.astype("f32")
    found = [each.run(None, FEEDS[0]) for each in (model, wide, model.astype("int16"))]
    assert error(found[1], exact) < error(found[0], exact)
    assert error(found[2], found[1]) < 1e-3
    assert same_bits(pickle.loads(pickle.dumps(model)).run(None, FEEDS[0]), found[0])
    narrow, report = rnnprim.calibrate(model, FEEDS[:1], tolerance=2e-3)
    assert error(narrow.run(None, FEEDS[0]), found[1]) <= report.error * 1.01 <= 2.02e-3


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter(FEEDS)

    def get_next(self):
        return next(self.left, None)


@each("text", [READER, FRONT], ids=["reader", "front"])
@each("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@each("kind", [QuantType.QInt8, QuantType.QUInt8])
def test_a_static_file_keeps_its_rounding(tmp_path, text, form, kind):
    path, made = original(text, tmp_path), str(tmp_path / "static.onnx")
    options = {"activation_type": kind, "weight_type": kind, "per_channel": text is READER}
    quantization.quantize_static(path, made, Samples(), quant_format=form, **options)
    ours, theirs = errors(path, made)
    assert ours < 1.1 * theirs
    assert "int16" in rnnprim.Model(made).precisions.values()


@each("dtype", [np.int8, np.uint8, np.int16])
def test_rounding_and_reading_back_gives_the_integers_values_and_keeps_nan(dtype, isa):
    text = """(float[N] x) => (float[N] y, float[N] codes) {
        q = QuantizeLinear(x, scale, zero)
        y = DequantizeLinear(q, scale, zero)
        codes = Cast<to = 1>(q)
    }"""
    source = parse(text, scale=np.array(0.25, np.float32), zero=np.array(3, dtype))
    model, ends = rnnprim.Model(source), np.iinfo(dtype)
    x = np.array([*np.arange(-80, 80, 0.125), 1e30, -np.inf, np.nan], np.float32)
    y, codes = model.run(None, {"x": x})
    expected = np.clip(np.rint(x.astype(np.float64) * 4) + 3, ends.min, ends.max)
    np.testing.assert_array_equal(y, (expected - 3) / 4)
    np.testing.assert_array_equal(codes[:-1], expected[:-1])


def test_weights_in_constant_nodes_run_in_int8_too(tmp_path):
    """Paddle writes them so, and the quantizer then leaves their rounding to the graph."""
    text = """(float[N, 6, 4, T] x) => (float[N, 40, 1, ?] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, kernel)
        y = Conv<group = 2>(c, tall)
    }"""
    source = onnx.load(path := original(text, tmp_path))
    for tensor in list(source.graph.initializer):
        node = helper.make_node("Constant", [], [tensor.name], value=tensor)
        source.graph.node.insert(0, node)
        source.graph.initializer.remove(tensor)
    onnx.save(source, path)
    made = str(tmp_path / "dynamic.onnx")
    quantization.quantize_dynamic(path, made, op_types_to_quantize=["Conv"])
    rounded = [n.input[0] for n in onnx.load(made).graph.node if "DynamicQuantize" in n.op_type]
    assert "kernel" in rounded
    ours, theirs = errors(path, made)
    assert ours < 1.1 * theirs
    assert list(rnnprim.Model(made).precisions.values()).count("int8") == 2


def codes(dtype, *shape):
    bounds = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(bounds.min, bounds.max, shape, dtype, True)


@each("depth", [3, 257, 258, 5000])
@each("dtype", [np.int8, np.uint8])
def test_integer_products_are_exact_at_their_extremes(depth, dtype, isa):
    a, b = codes(np.uint8, 4, depth), codes(dtype, depth, 19)
    a[0], b[:, 0], b[:, 1] = 255, np.iinfo(dtype).max, np.iinfo(dtype).min
    zeros = codes(dtype, 19)
    zeros[:2] = b[0, 1::-1]
    proto, feeds = one_node("MatMulInteger", a, b, np.uint8(0), zeros)
    want = a.astype(np.int64) @ (b.astype(np.int64) - zeros)
    assert np.array_equal(rnnprim.Model(proto).run(None, feeds)[0], want)


def test_an_integer_convolution_is_exact(isa):
    x, w = codes(np.uint8, 2, 40, 9, 8), codes(np.uint8, 18, 40, 3, 3)
    assert_matches(*one_node("ConvInteger", x, w, np.uint8(7), np.uint8(250), pads=[1] * 4))


@each("x", [noise(5, 9), np.abs(noise(5, 9)), np.zeros((2, 2), np.float32)])
def test_dynamic_codes_that_no_product_reads_are_onnx_runtimes(x):
    assert_matches(*one_node("DynamicQuantizeLinear", x, outputs=3))


def test_a_bias_that_is_added_as_integers_stays_a_float():
    text = """(float[N, 40] x) => (float[N, 8] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        both = Mul(scale, step)
        quotient = Div(bias, both) whole = Floor(quotient) offset = Cast<to = 6>(whole)
        sums = MatMulInteger(q, w, zero, middle)
        moved = Add(sums, offset) real = Cast<to = 1>(moved) y = Mul(real, both)
    }"""
    w, bias, x = codes(np.uint8, 40, 8), noise(8), np.zeros((2, 40), np.float32)
    proto = parse(text, w=w, middle=np.uint8(120), step=np.float32(0.01), bias=bias)
    x[1] = noise(40)
    (y,) = rnnprim.Model(proto).run(None, {"x": x})
    assert same_bits(y[0], bias)
    assert error(y[1], x[1] @ (w - 120.0) * 0.01 + bias) < 0.01


@each("source", ["DynamicQuantizeLinear", "fed"])
def test_a_product_of_integers_to_floats(source):
    given = {"b": codes(np.int8, 64, 12), "step": np.abs(noise(12)) / 99, "bias": noise(12)}
    inputs = ["q", "b", "scale", "step", "zero", "", "bias"]
    nodes = [helper.make_node("MatMulIntegerToFloat", inputs, ["y"], domain="com.microsoft")]
    feeds = {"q": codes(np.uint8, 3, 64), "scale": np.array(0.1, "f"), "zero": np.array(9, "u1")}
    if source != "fed":
        nodes.insert(0, helper.make_node(source, ["x"], list(feeds)))
        feeds = {"x": noise(3, 64)}
    proto = with_constants(assemble(nodes, feeds, {}, ["y"]), given)
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    x = feeds["x"] if source != "fed" else (feeds["q"] - 9.0) * 0.1
    want = x @ (given["b"] * given["step"]) + given["bias"]
    assert error(rnnprim.Model(proto).run(None, feeds), want) < (1e-3 if source == "fed" else 1e-2)
