"""Files that ONNX Runtime's optimizer has saved, and each attribute of its fused operators."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_models import assert_close, assert_matches, noise, one_node, parse, session

import rnnprim

each = pytest.mark.parametrize
NUMBERS = {"half": 0.5, "one": 1, "two": 2, "root": 2**0.5, "slope": 1.702, "tiny": 1e-5}
CONSTANTS = {name: np.float32(value) for name, value in NUMBERS.items()}
CONSTANTS |= {"k": noise(8, 8, 3), "w": noise(8, 8), "b": noise(8), "g": noise(8, seed=1)}
CONSTANTS |= {"first": [0]}
ACTIVATIONS = ["Relu", "Tanh", "Sigmoid", "LeakyRelu<alpha = 0.3>", "HardSigmoid<beta = 0.4>"]
GELU = "d = Div(h, root) e = Erf(d) f = Add(e, one) m = Mul(h, f) y = Mul(m, half)"
PATTERNS = [("FusedConv", f"h = Conv<pads = [1, 1]>(x, k, b) y = {f}(h)") for f in ACTIVATIONS]
PATTERNS += [
    ("FusedGemm", f"r = Flatten<axis = 2>(x) h = Gemm<transB = 1>(r, w, b) y = {f}(h)")
    for f in [
        *ACTIVATIONS,
        "Elu<alpha = 0.7>",
        "Selu<gamma = 2.0>",
        "Softplus",
        "Softsign",
        "ThresholdedRelu",
    ]
]
PATTERNS += [
    ("FusedConv", "h = Conv(x, k) y = Clip(h, half, two)"),
    ("FusedMatMul", "t = Transpose<perm = [0, 2, 1]>(x) h = MatMul(x, t) y = Div(h, root)"),
    ("QuickGelu", "h = Mul(x, slope) s = Sigmoid(h) y = Mul(x, s)"),
    ("QuickGelu", "s = Sigmoid(x) y = Mul(x, s)"),
    ("Gelu", f"h = Tanh(x) {GELU}"),
    ("BiasGelu", f"h = Add(x, b) {GELU}"),
    ("SkipLayerNormalization", "h = Tanh(x) s = Add(h, x) y = LayerNormalization(s, g, b)"),
    (
        "SimplifiedLayerNormalization",
        "p = Pow(x, two) m = ReduceMean<axes = [-1]>(p) a = Add(m, tiny) s = Sqrt(a) "
        "d = Div(x, s) y = Mul(d, g)",
    ),
]


@each("operator, nodes", PATTERNS)
def test_what_the_optimizer_saves_runs(operator, nodes, tmp_path):
    proto = parse(f"(float[N, 8, 8] x) => (float y) {{ {nodes} }}", **CONSTANTS)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "fused.onnx")
    options.log_severity_level = 4
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    feeds = {"x": noise(3, 8, 8)}
    assert_close(rnnprim.Model(path).run(None, feeds), session(proto).run(None, feeds))


def check(operator, *arrays, skipped=(), **attributes):
    proto, feeds = one_node(operator, *arrays, domain="com.microsoft", **attributes)
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for index in sorted(skipped, reverse=True):
        proto.graph.node[0].output[index] = ""
        del proto.graph.output[index]
    return assert_matches(proto, feeds)


@each("flags", range(16))
def test_a_product_with_its_axes_in_any_order(flags):
    names = "transA", "transB", "transBatchA", "transBatchB"
    attributes = {name: flags >> bit & 1 for bit, name in enumerate(names)}
    check("FusedMatMul", noise(3, 3, 3, 3), noise(3, 3, 3, 3, seed=1), alpha=0.5, **attributes)


def test_a_convolution_adds_before_its_activation():
    arrays = noise(2, 4, 9), noise(6, 2, 3), noise(6), noise(2, 6, 4)
    ours = check("FusedConv", *arrays, activation="Relu", group=2, strides=[2])
    assert ours.precisions == {"y0": "f32"}


def test_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match="activation='Wobble'"):
        check("FusedConv", noise(1, 2, 9), noise(2, 2, 3), activation="Wobble")


def test_normalizations_give_their_sums():
    x, skip, vectors = noise(2, 5, 8), noise(1, 5, 8), [noise(8, seed=k) for k in range(3)]
    check("SkipLayerNormalization", x, skip, *vectors, outputs=4, skipped=[1, 2])
    check("SkipSimplifiedLayerNormalization", x, skip, *vectors[:2], outputs=4, skipped=[1, 2])
    check("FastGelu", x, vectors[0])


def test_embeddings():
    words, tables = np.int32([[1, 4, 2], [0, 3, 3]]), [noise(5, 8, seed=k) for k in range(3)]
    mask, scales = np.int32([[1, 1, 0], [1, 0, 0]]), (noise(8), noise(8, seed=1))
    check("EmbedLayerNormalization", words, words % 2, *tables, *scales, mask, outputs=3)
    check("EmbedLayerNormalization", words, None, *tables[:2], None, *scales, outputs=2)


MASKS = [
    None,
    np.int32([5, 2]),
    np.int32([5, 4, 1, 0]),
    np.int32([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]]),
]
MASKS += [np.int32((noise(2, 5, 5) > 0) | (np.arange(5) == 0))]


@each("mask", MASKS)
@each("unidirectional", [0, 1])
def test_attention_with_each_kind_of_mask(mask, unidirectional):
    x, attributes = noise(2, 5, 8), {"num_heads": 2, "unidirectional": unidirectional}
    check(
        "Attention",
        x,
        noise(8, 24, scale=0.4),
        noise(24),
        mask,
        None,
        noise(1, 2, 5, 5),
        **attributes,
    )
    if mask is None or mask.shape != (4,):
        others = noise(2, 5, 8, seed=1), noise(2, 5, 12), noise(28)
        check("MultiHeadAttention", x, *others, mask, scale=0.3, **attributes)


def test_attention_goes_on_from_its_past():
    x, past, attributes = (
        noise(2, 3, 8),
        noise(2, 2, 2, 4, 4),
        {"num_heads": 2, "unidirectional": 1},
    )
    check("Attention", x, noise(8, 24, scale=0.4), noise(24), None, past, outputs=2, **attributes)
    check(
        "Attention", x, noise(8, 20, scale=0.4), noise(20), qkv_hidden_sizes=[4, 4, 12], num_heads=2
    )
    check("MultiHeadAttention", x, x + 1, -x, None, None, None, *past, outputs=3, **attributes)
