"""Quantized, fused and front-end operators where an axis is empty or 1, or an option is odd."""

import numpy as np
import pytest
from onnx_models import assert_close, assert_matches, noise, parse, session
from single_nodes import assert_as_theirs, assert_gives, with_fed

import rnnprim

each = pytest.mark.parametrize
pytestmark = pytest.mark.recent


def in_runtimes_domain(operator, *arrays, **options):
    proto, feeds = with_fed(1, operator, *arrays, domain="com.microsoft", **options)
    proto.opset_import.add(domain="com.microsoft", version=1)
    return proto, feeds


def test_a_divisor_may_be_an_empty_constant():
    x, zeros = noise(1, 0, 1), np.zeros((1, 0, 1), np.uint8)
    assert_gives([x], "Div", x, x)
    assert_gives([zeros], "QuantizeLinear", x, x, zeros, opset=21, axis=0, block_size=2)


def test_a_scale_of_one_element_adds_no_axis_to_a_product_of_vectors():
    a, b, scale, zero = np.uint8([1, 2, 3]), np.uint8([4, 5, 6]), np.float32([0.5]), np.uint8([0])
    operands = a, scale, zero, b, scale, zero
    assert_gives([np.uint8(16)], "QLinearMatMul", *operands, scale, zero)
    proto, feeds = in_runtimes_domain("MatMulIntegerToFloat", a, b, scale, scale)
    assert_close(rnnprim.Model(proto).run(None, feeds), [np.float32(8)])


@each("past", [0, 2])
@each(("queries", "keys"), [(1, 1), (1, 3), (2, 4), (3, 3), (4, 2)])
def test_causal_attention_with_more_or_fewer_keys_than_queries(queries, keys, past):
    given = noise(2, queries, 4), noise(2, keys, 4, seed=1), noise(2, keys, 4, seed=2)
    pasts = [noise(2, 1, past, 4), noise(2, 1, past, 4, seed=1)] if past else []
    heads = {"q_num_heads": 1, "kv_num_heads": 1}
    assert_as_theirs(
        "Attention", *given, None, *pasts, opset=23, outputs=3 if past else 1, is_causal=1, **heads
    )
    options = {"outputs": 3, "num_heads": 1, "unidirectional": 1}
    assert_matches(
        *in_runtimes_domain("MultiHeadAttention", *given, None, None, None, *pasts, **options)
    )


@each("mode", ["nearest", "linear", "cubic"])
@each("sizes", [[3, 3], [3, 2], [5, 3]])
def test_an_axis_that_keeps_its_length_is_not_cropped(mode, sizes):
    region = np.float32([-0.2, 0.1, 0.5, 1.3])
    options = {"mode": mode, "coordinate_transformation_mode": "tf_crop_and_resize"}
    assert_as_theirs("Resize", noise(3, 3), region, None, np.array(sizes), **options)


@each("antialias", [0, 1])
def test_a_scale_that_leaves_an_axis_as_long_as_it_was(antialias):
    scales = np.float32([1, 1, 2, 1.1])
    assert_as_theirs("Resize", noise(1, 1, 2, 3), None, scales, mode="linear", antialias=antialias)


def test_mel_filters_whose_edges_are_exchanged_are_refused():
    proto, _ = with_fed(0, "MelWeightMatrix", 8, 16, 8000, np.float32(1000), np.float32(500))
    with pytest.raises(ValueError, match=r"lower edge, 1000\.0 Hz, lies above"):
        rnnprim.Model(proto)


def test_an_input_that_is_required_after_an_optional_one_is_missed_on_opening():
    codes, scale = np.uint8([1]), np.float32(1)
    proto, _ = in_runtimes_domain("QLinearAdd", codes, scale, None, codes, None, None, scale)
    with pytest.raises(ValueError, match="QLinearAdd with 4 inputs"):
        rnnprim.Model(proto)


@each(
    "nodes",
    [
        "y = Tanh(h)",
        "y = Cast<to = 10>(x)",
        "y = Cast<to = 1>(h)",
        "y = CastLike(x, h)",
        "y = CastLike(h, x)",
        "y = Pow(x, h)",
        "y = Shape(h)",
        "y = Neg(weights)",
        "is = Less(x, x) y = Where(is, h, h)",
        "size = Shape(h) y = ConstantOfShape(size)",
        "y, mean = LayerNormalization(h, h)",
        "normal, y = LayerNormalization(h, h)",
        """y = If(flag) <then_branch = yes () => (float16[2] a) { a = Neg(h) },
                         else_branch = no () => (float16[2] b) { b = Abs(h) }>""",
        """last, y = Loop(two, flag, x) <body = step (int64 i, bool go, float[2] old)
            => (bool more, float[2] new, float16[2] row) {
                more = Identity(go) new = Neg(old) row = Cast<to = 10>(new)
            }>""",
    ],
)
def test_an_output_of_no_declared_type_is_float16_where_onnx_infers_that(nodes):
    text = f"(float16[2] h, float[2] x, bool flag) => (float[?] y) {{ {nodes} }}"
    proto = parse(text, weights=np.float16([1, 2]), two=2)
    proto.graph.output[0].ClearField("type")
    feeds = {"h": np.float16([0.5, 2]), "x": np.float32([1, 3]), "flag": np.array(True)}
    assert_close(rnnprim.Model(proto).run(None, feeds), session(proto).run(None, feeds), 1e-3)
