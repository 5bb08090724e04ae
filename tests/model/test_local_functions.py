"""A model's own functions are inlined as it is read."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_models import assert_close, assert_matches, noise, session, with_constants

import rnnprim

X = {"x": noise(5, 3)}


def model(body, *functions, ports="(float[N, 3] x) => (float[N, 3] y)", **constants):
    head = '<ir_version: 9, opset_import: ["": 17, "own": 1]>'
    own = ' <domain: "own", opset_import: ["": 17, "own": 1]> '
    text = own.join([f"{head} g {ports} {{ {body} }}", *functions])
    return with_constants(onnx.parser.parse_model(text), constants)


LEAK = "Leak <slope> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }"


def test_attributes_pass_through_nested_calls():
    outer = """Dense <tilt> (x, w) => (y) {
        h = MatMul(x, w)
        y = own.Leak<slope: float = @tilt>(h)
    }"""
    body = "h = own.Dense<tilt = 0.1>(x, a) y = own.Dense<tilt = 0.5>(h, b)"
    ours = assert_matches(model(body, outer, LEAK, a=noise(3, 3), b=noise(3, 3, seed=1)), X)
    assert list(ours.precisions) == ["h/h", "y/h"]


def test_an_attribute_that_is_left_out_takes_the_functions_default_or_the_operators():
    proto = model("y = own.Leak(x)", LEAK)
    assert_close(rnnprim.Model(proto).run(None, X), [np.maximum(X["x"], np.float32(0.01) * X["x"])])
    del proto.functions[0].attribute[:]
    proto.functions[0].attribute_proto.append(helper.make_attribute("slope", 0.25))
    assert_close(rnnprim.Model(proto).run(None, X), [np.maximum(X["x"], X["x"] / 4)])


def test_inputs_and_outputs_may_be_left_out():
    clip = "Bound (x, low, high) => (y, z) { z = Clip(x, low, high) y = Neg(z) }"
    ours = rnnprim.Model(model("y = own.Bound(x, zero)", clip, zero=np.float32(0)))
    assert_close(ours.run(None, X), [-np.maximum(X["x"], 0)])


def test_an_output_may_be_an_input_or_another_output():
    both = "Both (a) => (a, b, b) { b = Neg(a) }"
    ours = rnnprim.Model(model("p, q, r = own.Both(x) y = Sum(p, q, r)", both))
    assert_close(ours.run(None, X), [-X["x"]])


def test_a_graph_in_a_function_reads_its_values_and_may_hide_them():
    repeat = """Repeat <slope> (x, count) => (y) {
        half = Constant<value_float = 0.5>()
        go = Constant<value = bool {1}>()
        y = Loop(count, go, x) <body = step (int64 i, bool on, float[N, 3] x)
            => (bool more, float[N, 3] next) {
            more = Identity(on)
            h = Mul(x, half)
            next = own.Leak<slope: float = @slope>(h)
        }>
    }"""
    body = "h = own.Repeat<slope = 0.5>(x, two) y = own.Repeat<slope = 2.0>(h, one)"
    ours = rnnprim.Model(model(body, repeat, LEAK, one=1, two=2))
    assert_close(ours.run(None, X), [np.where(X["x"] > 0, X["x"] / 8, X["x"] / 16)])


def test_a_graph_may_be_an_attribute_of_the_call():
    choose = """Choose <branch> (flag, x) => (y) {
        h = Abs(x)
        y = If(flag) <then_branch: graph = @branch, else_branch = no () => (b) { b = Neg(h) }>
    }"""
    body = "h = Tanh(x) y = own.Choose<branch = yes () => (a) { a = Neg(h) }>(flag, x)"
    ours = rnnprim.Model(model(body, choose, ports="(float[N, 3] x, bool flag) => (float[N, 3] y)"))
    assert_close(ours.run(None, X | {"flag": True}), [-np.tanh(X["x"])])
    assert_close(ours.run(None, X | {"flag": False}), [-np.abs(X["x"])])


@pytest.mark.recent
def test_overloads_are_told_apart():
    proto = model(
        "h = own.F(x) y = own.F(h)", *(f"F (x) => (y) {{ y = {f}(x) }}" for f in ("Neg", "Exp"))
    )
    proto.ir_version, proto.functions[1].overload, proto.graph.node[1].overload = 10, "b", "b"
    assert_matches(proto, X)


def test_a_function_that_is_never_called_may_hold_anything():
    assert_matches(model("y = Neg(x)", "F (x) => (y) { y = Det(x) }"), X)


def test_a_model_may_leave_the_opset_to_its_functions():
    proto = model("y = own.Leak<slope = 0.5>(x)", LEAK)
    expected = session(proto).run(None, X)
    del proto.opset_import[0]
    assert_close(rnnprim.Model(proto).run(None, X), expected)


def test_layers_in_functions_load_as_one_network(tmp_path):
    layer = """Layer <units> (x, w, r) => (y) {
        steps = GRU<hidden_size: int = @units>(x, w, r)
        axes = Constant<value_ints = [1]>()
        y = Squeeze(steps, axes)
    }"""
    body = "h = own.Layer<units = 3>(x, w, r) y = own.Layer<units = 3>(h, r, w)"
    ports = "(float[T, N, 3] x) => (float[T, N, 3] y)"
    proto = model(body, layer, ports=ports, w=noise(1, 9, 3), r=noise(1, 9, 3, seed=1))
    onnx.save(proto, tmp_path / "m.onnx")
    x = noise(4, 2, 3)
    for net in rnnprim.load(tmp_path / "m.onnx"), rnnprim.from_onnx(proto, "h/steps"):
        assert_close([net(x)[0]], session(proto).run(None, {"x": x}))


def chain(count, body):
    """Functions F0 to F{count}, each of which has this body around calls of the next."""
    functions = [
        f"F{i} (x) => (y) {{ {body.replace('F', f'own.F{i + 1}')} }}" for i in range(count)
    ]
    return model("y = own.F0(x)", *functions, f"F{count} (x) => (y) {{ y = Neg(x) }}")


def wide():
    proto = chain(12, "h = F(x) y = F(h)")
    proto.functions[-1].node[0].attribute.append(helper.make_attribute("many", [0] * 1000))
    return proto


def heavy():
    proto = chain(12, "h = F(x) y = F(h)")
    proto.functions[-1].node.add(op_type="Constant", output=["unused"]).attribute.append(
        helper.make_attribute("value", onnx.numpy_helper.from_array(noise(100_000)))
    )
    return proto


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: model("y = own.F(x)", "F (x) => (y) { y = own.F(x) }"), r"own\.F calls itself"),
        (lambda: model("y = own.Leak(x, x)", LEAK), "more inputs or outputs than the function"),
        (
            lambda: model("h = Neg(x) y = own.F(x)", "F (x) => (y) { y = Neg(h) }"),
            "'h@1' is missing",
        ),
        (lambda: model("y = LeakyRelu<alpha: float = @a>(x)"), "refers to a function's"),
        (lambda: chain(200, "y = F(x)"), "nested more than 100 deep"),
        (lambda: chain(60, "h = F(x) y = F(h)"), "more than 100000 nodes"),
        (wide, "names and numbers"),
        (heavy, "100 times its size"),
    ],
)
def test_functions_that_are_wrong_or_unfold_too_far_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        rnnprim.Model(make())
