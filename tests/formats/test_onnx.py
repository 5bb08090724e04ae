"""ONNX models, against PyTorch that exported them, ONNX's own cases and ONNX Runtime."""

import importlib
import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from rnnprim.formats import from_onnx, load

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::UserWarning",
    "ignore:Converting a tensor",
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
X = np.random.default_rng(0).standard_normal((4, 4, 3), np.float32)  # square, so any layout fits


def value(name, shape=None, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def layer(operator="LSTM", name="a", x="x", width=3, extra=(), **options):
    """A node with output `name`, and its weights. `extra` are the inputs after B."""
    rng = np.random.default_rng(list(name.encode()))
    count, rows = 1 + (options.get("direction") == "bidirectional"), 3 * GATES[operator]
    shapes = {"W": (rows, width), "R": (rows, 3), "B": (2 * rows,), "P": (9,)}
    weights = {
        name + k: rng.uniform(-0.6, 0.6, (count, *s)).astype("f4") for k, s in shapes.items()
    }
    inputs = [x, name + "W", name + "R", name + "B", *extra]
    node = helper.make_node(operator, inputs, [name, name + "h"], name, hidden_size=3, **options)
    return node, {key: array for key, array in weights.items() if key in inputs}


def op(operator, inputs, output, **options):
    return helper.make_node(operator, inputs, [output], **options), {}


def model(*parts, inputs=(), outputs=None, **constants):
    nodes = [node for node, _ in parts]
    for _, weights in parts:
        constants = weights | constants
    tensors = [numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()]
    outputs = [value(name) for name in outputs or nodes[-1].output[:1]]
    graph = helper.make_graph(nodes, "g", [value("x"), *inputs], outputs, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def side_by_side(y):
    """ONNX's (T, D, N, H) as (T, N, D·H)."""
    return np.concatenate(list(y.swapaxes(0, 1)), axis=-1)


def assert_matches_runtime(net, proto, atol=3e-6, **feeds):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    expected = session.run(None, {"x": X, **feeds})[0]
    y, _ = net(X, lengths=feeds.get("lengths"))
    np.testing.assert_allclose(y, side_by_side(expected), atol=atol, rtol=1e-5)


def assert_export_matches(path, module, **options):
    x = torch.randn(4, 2, 5)
    torch.onnx.export(module.eval(), (x,), path, input_names=["x"], verbose=False, **options)
    net = load(path, batch_first=module.batch_first)
    assert net.num_layers == module.num_layers
    np.testing.assert_allclose(net(x.numpy())[0], module(x)[0].detach(), atol=2e-6)


@pytest.mark.parametrize("kind", ["RNN", "relu", "GRU", "LSTM"])
def test_torchscript_exports_match_pytorch(tmp_path, kind):
    torch.manual_seed(0)
    sweep = itertools.product([1, 3], *[[False, True]] * 3)
    for index, (depth, bias, batch_first, bidirectional) in enumerate(sweep):
        options = {"nonlinearity": "relu"} if kind == "relu" else {}
        module = getattr(nn, kind, nn.RNN)(
            5, 7, depth, bias=bias, batch_first=batch_first, bidirectional=bidirectional, **options
        )
        assert_export_matches(
            tmp_path / "m.onnx",
            module,
            dynamo=False,
            opset_version=[9, 13, 17][index % 3],
            do_constant_folding=index % 5 > 0,
            dynamic_axes={"x": [0, 1]} if index % 7 < 3 else None,
        )


@pytest.mark.recent
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "shapes"),
    [
        (nn.GRU, {"bidirectional": True, "batch_first": True}, None),
        (nn.LSTM, {}, ({0: "steps", 1: "batch"},)),
    ],
)
def test_dynamo_exports_match_pytorch(tmp_path, kind, options, shapes):
    """Wide enough that the exporter leaves the gates' reordering in the graph."""
    torch.manual_seed(0)
    module = kind(5, 70, 2, **options)
    assert_export_matches(tmp_path / "m.onnx", module, dynamo=True, dynamic_shapes=shapes)


def node_cases():
    """Importing one operator's cases registers them; collecting all of ONNX's takes far longer."""
    from onnx.backend.test.case import node

    for operator in GATES:
        importlib.import_module(f"{node.__name__}.{operator.lower()}")
    return [case for case in node._NodeTestCases if case.model.graph.node[0].op_type in GATES]


def test_onnx_has_node_cases_for_each_operator():
    assert {case.model.graph.node[0].op_type for case in node_cases()} == set(GATES)


@pytest.mark.parametrize("case", node_cases(), ids=lambda case: case.name)
def test_onnx_node_cases_pass(case):
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    ((inputs, outputs),) = case.data_sets
    given = dict(zip([value.name for value in proto.graph.input], inputs, strict=True))
    proto.graph.initializer.extend(
        numpy_helper.from_array(given[name], name) for name in "WRBP" if name in given
    )
    net = from_onnx(proto)

    def layout(state):
        return state.swapaxes(0, 1) if net.batch_first else state

    start = tuple(layout(given[name]) for name in ("initial_h", "initial_c") if name in given)
    y, state = net(given["X"], start or None, lengths=given.get("sequence_lens"))
    state = state if isinstance(state, tuple) else (state,)
    y = y.reshape(*y.shape[:2], -1, net.hidden_size)
    results = dict(zip(["Y_h", "Y_c"], map(layout, state), strict=False))
    results["Y"] = y if net.batch_first else y.swapaxes(1, 2)
    for output, expected in zip(proto.graph.output, outputs, strict=True):
        np.testing.assert_allclose(results[output.name], expected, rtol=case.rtol, atol=case.atol)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "options"),
    [
        ("RNN", {"activations": ["Sigmoid"]}),
        ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"activations": ["HardSigmoid", "Relu"], "activation_alpha": [0.2]}),
        ("LSTM", {}),
        ("LSTM", {"activations": ["Sigmoid", "Relu", "Relu"]}),
        ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Tanh"], "activation_alpha": [1 / 6]}),
    ],
)
def test_attributes_match_onnx_runtime(operator, options, direction):
    if "HardSigmoid" in options.get("activations", ()):
        options = options | {"activation_beta": [0.5]}
    if direction == "bidirectional":
        options = {k: v * 2 if isinstance(v, list) else v for k, v in options.items()}
    extra = ["lengths", "", "", "aP"] if operator == "LSTM" else ["lengths"]
    node = layer(operator, extra=extra, direction=direction, **options)
    proto = model(node, inputs=[value("lengths", None, TensorProto.INT32)])
    assert_matches_runtime(from_onnx(proto), proto, lengths=np.array([2, 4, 1, 3], np.int32))


@pytest.mark.parametrize(
    "options",
    [
        {"clip": 3.0},
        {"input_forget": 1},
        {"layout": 2},
        {"direction": "sideways"},
        {"novelty": 1},
        {"activation_alpha": [0.5]},
        {"activations": ["Sigmoid", "Tanh", "Relu"]},
        {"activations": ["Tanh", "Tanh", "Tanh"]},
        {"activations": ["Sigmoid", "Softsign", "Softsign"]},
        {"activations": ["Sigmoid", "Tanh"]},
        {"activations": ["HardSigmoid", "Tanh", "Tanh"], "activation_alpha": [0.3]},
        {
            "activations": ["Sigmoid", "Tanh", "Tanh"] + ["Sigmoid"] * 3,
            "direction": "bidirectional",
        },
    ],
    ids=str,
)
def test_other_attributes_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"node 'a': .*{next(iter(options))}"):
        from_onnx(model(layer(**options)))


@pytest.mark.parametrize("fill", [0.0, 0.5])
@pytest.mark.parametrize("role", ["initial_h", "initial_c"])
def test_a_constant_initial_state_must_be_zero(role, fill):
    node = layer(extra=["", "s"] if role == "initial_h" else ["", "", "s"])
    array, shape = np.full((1, 4, 3), fill, "f4"), op("Shape", ["x"], "shape")
    filled = op("ConstantOfShape", ["shape"], "s", value=numpy_helper.from_array(array.flat[:1]))
    for proto in (
        model(node, s=array),
        model(shape, op("Expand", ["learned", "shape"], "s"), node, learned=array),
        model(shape, filled, node),
    ):
        if fill:
            with pytest.raises(ValueError, match=f"{role} is a constant that is not zero"):
                from_onnx(proto)
        else:
            np.testing.assert_array_equal(from_onnx(proto)(X)[0], from_onnx(model(layer()))(X)[0])


def test_a_computed_state_is_the_callers_only_if_it_depends_on_an_input():
    parts = op("Cos", ["v"], "s"), layer(extra=["", "s"])
    assert from_onnx(model(*parts, inputs=[value("v")])).cell == "lstm"
    with pytest.raises(ValueError, match="initial_h is a constant"):
        from_onnx(model(*parts, v=np.zeros((1, 4, 3), "f4")))


def test_constant_lengths_are_refused_unless_they_are_the_whole_input():
    node = layer(extra=["n"])
    with pytest.raises(ValueError, match="sequence_lens is a constant"):
        from_onnx(model(node, n=np.array([1, 2, 3, 4], "i4")))
    fixed = model(node, n=np.full(4, 4, "i4"))
    fixed.graph.input[0].CopyFrom(value("x", X.shape))
    steps = op("Shape", ["x"], "t", end=1), op("Cast", ["t"], "t32", to=TensorProto.INT32)
    for proto in (fixed, model(*steps, op("Expand", ["t32", "four"], "n"), node, four=[4])):
        assert_matches_runtime(from_onnx(proto), proto)


def test_a_chain_loads_as_one_network():
    lower, upper = (
        layer("GRU", *names, direction="bidirectional") for names in [("a",), ("b", "r", 6)]
    )
    glue = op("Transpose", ["a"], "t", perm=[0, 2, 1, 3]), op("Reshape", ["t", "shape"], "r")
    proto = model(lower, *glue, upper, shape=[0, 0, -1])
    assert_matches_runtime(from_onnx(proto), proto)


SQUEEZE = op("Squeeze", ["a", "one"], "s")


@pytest.mark.parametrize(
    ("rest", "outputs"),
    [
        ([SQUEEZE, op("Relu", ["s"], "r"), layer("LSTM", "b", "r")], None),
        ([SQUEEZE, op("Transpose", ["s"], "t", perm=[1, 0, 2]), layer("LSTM", "b", "t")], None),
        ([op("Reshape", ["a", "flat"], "r"), layer("LSTM", "b", "r")], None),
        ([SQUEEZE, layer("GRU", "b", "s")], None),
        ([SQUEEZE, layer("LSTM", "b", "s", direction="reverse")], None),
        ([SQUEEZE, layer("LSTM", "b", "s", extra=["", "ah"])], None),
        ([SQUEEZE, layer("LSTM", "b", "s")], ["b", "s"]),
    ],
    ids=["relu", "transposed", "flattened", "cell", "direction", "decoder", "tapped"],
)
def test_nodes_that_are_no_plain_stack_stay_apart(rest, outputs):
    proto = model(layer(), *rest, outputs=outputs, one=[1], flat=[-1, 1, 3])
    with pytest.raises(ValueError, match="2 recurrent layers; pick one with name=: 'a', 'b'"):
        from_onnx(proto)
    assert_matches_runtime(from_onnx(proto, "a"), model(layer()))


def test_a_node_in_a_subgraph_finds_weights_outside_it():
    node, weights = layer()
    constant = op("Constant", [], "aW", value=numpy_helper.from_array(weights.pop("aW")))
    branches = {
        "then_branch": helper.make_graph([node], "then", [], [value("a")]),
        "else_branch": helper.make_graph([op("Neg", ["x"], "n")[0]], "else", [], [value("n")]),
    }
    proto = model(constant, op("If", ["flag"], "y", **branches), flag=True, **weights)
    assert_matches_runtime(from_onnx(proto), model(layer()))


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT16, TensorProto.INT8])
def test_narrow_weights_are_widened(dtype):
    node, weights = layer()
    narrow = np.round(weights.pop("aW") * 64)
    stored = narrow.astype(helper.tensor_dtype_to_np_dtype(dtype))
    widen = op("Cast", ["q"], "aW", to=TensorProto.FLOAT)
    if dtype == TensorProto.INT8:
        widen = op("DequantizeLinear", ["q", "scale", "zero"], "aW")
    scales = {"scale": np.linspace(0.01, 0.02, 12, dtype="f4"), "zero": np.arange(12, dtype="i1")}
    proto = model(widen, (node, weights), q=stored, **scales)
    assert_matches_runtime(from_onnx(proto), proto, atol=2e-5)


@pytest.mark.parametrize("field", ["raw_data", "int32_data"])
def test_bfloat16_weights_are_widened_from_either_field(field):
    node, weights = layer()
    exact = np.round(weights.pop("aW") * 64) / 64
    bits = (exact.view(np.uint32) >> 16).astype("<u2")
    data = {field: bits.tobytes() if field == "raw_data" else bits.ravel().tolist()}
    proto = model(op("Cast", ["q"], "aW", to=TensorProto.FLOAT), (node, weights))
    proto.graph.initializer.add(name="q", dims=bits.shape, data_type=TensorProto.BFLOAT16, **data)
    assert_matches_runtime(from_onnx(proto), model((node, weights), aW=exact))


@pytest.mark.recent
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", ["QInt8", "QUInt8"])
def test_a_dynamically_quantized_lstm_is_close_to_its_source(tmp_path, per_channel, weight_type):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    weight_type = QuantType[weight_type]
    proto, path = model(layer(direction="bidirectional")), tmp_path / "q.onnx"
    quantize_dynamic(
        model(layer(direction="bidirectional")), path, None, per_channel, False, weight_type
    )
    assert [node.op_type for node in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    assert_matches_runtime(load(path), proto, atol=0.01)


def stack():
    """Two LSTMs as PyTorch exports them, the second with zeros for a first state."""
    glue = op("Squeeze", ["a", "one"], "s")
    proto = model(
        layer(), glue, layer("LSTM", "b", "s", extra=["", "zeros"]), one=[1], zeros=0 * X[:1]
    )
    proto.graph.input[0].CopyFrom(value("x", X.shape))
    return proto


@pytest.mark.recent
@pytest.mark.parametrize("kept", [[], ["LSTM"]], ids=["all", "mixed"])
def test_a_float16_file_loads_as_its_original(kept):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    half = convert_float_to_float16(stack(), op_block_list=kept)
    assert_matches_runtime(from_onnx(half), stack(), atol=2e-3)


def test_a_file_that_the_optimizer_saved_loads_as_its_original(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.onnx"), 4
    onnxruntime.InferenceSession(stack().SerializeToString(), options)
    assert_matches_runtime(load(tmp_path / "m.onnx"), stack())


@pytest.mark.parametrize("zero", [np.int8(3), np.uint8(100), None])
def test_weights_and_states_are_rounded_by_a_pair_of_quantizing_nodes(zero):
    node, weights = layer(extra=["", "state"])
    settings = ["scale"] if zero is None else ["scale", "zero"]
    pairs = [
        op(operator, [source, *settings], result)
        for first, last in [("float", "aW"), ("zeros", "state")]
        for operator, source, result in [
            ("QuantizeLinear", first, f"{first}_rounded"),
            ("DequantizeLinear", f"{first}_rounded", last),
        ]
    ]
    constants = {"float": weights.pop("aW"), "zeros": 0 * X[:1], "scale": np.float32(0.004)}
    proto = model(*pairs, (node, weights), **constants, **{} if zero is None else {"zero": zero})
    assert_matches_runtime(from_onnx(proto), proto, atol=2e-5)


def test_int4_weights_in_blocks_are_dequantized():
    node, weights = layer()
    codes = np.random.default_rng(0).integers(-8, 8, weights.pop("aW").shape)
    scales = np.linspace(0.01, 0.1, 24, dtype="f4").reshape(1, 12, 2)
    widen = op("DequantizeLinear", ["q", "scales"], "aW", axis=2, block_size=2)
    proto = model(widen, (node, weights), scales=scales)
    packed = np.uint8((codes.reshape(-1, 2) & 15) @ [1, 16]).tobytes()
    proto.graph.initializer.add(name="q", data_type=22, dims=codes.shape, raw_data=packed)
    exact = (codes * scales[..., [0, 0, 1]]).astype("f4")
    assert_matches_runtime(from_onnx(proto), model((node, weights), aW=exact))


@pytest.fixture
def external(tmp_path):
    """A model with external data, and a function that edits where W says its data is."""
    path = tmp_path / "folder" / "m.onnx"
    path.parent.mkdir()
    onnx.save(model(layer()), path, save_as_external_data=True, location="w.bin", size_threshold=0)

    def edit(**changes):
        proto = onnx.load(path, load_external_data=False)
        for entry in proto.graph.initializer[0].external_data:
            entry.value = str(changes.get(entry.key, entry.value))
        path.write_bytes(proto.SerializeToString())
        return path

    return edit


def test_external_data_loads(external):
    assert_matches_runtime(load(external()), model(layer()))
    with pytest.raises(ValueError, match=r"'w\.bin' is not loaded"):
        from_onnx(onnx.load(external(), load_external_data=False))


def test_external_data_outside_the_folder_is_refused(external, tmp_path):
    outside = tmp_path / "w.bin"
    outside.write_bytes((tmp_path / "folder/w.bin").read_bytes())
    (tmp_path / "folder/link.bin").symlink_to(outside)
    for location in ("../w.bin", outside, "link.bin"):
        with pytest.raises(ValueError, match="outside the model's folder"):
            load(external(location=location))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"location": "gone.bin"}, "'gone.bin' is missing"),
        ({"length": 2**50}, "claims more data"),
        ({"offset": -1}, "claims more data"),
        ({"length": 8}, "does not fit its shape"),
    ],
)
def test_wrong_external_data_is_refused(external, change, cause):
    with pytest.raises(ValueError, match=rf"m\.onnx: node 'a': W: .*{cause}"):
        load(external(**change))


def broken_models():
    node, weights = layer()
    rest = node, {name: weights[name] for name in ("aR", "aB")}
    doubling = [op("Concat", [f"w{i}"] * 2, f"w{i + 1}", axis=0) for i in range(60)]
    yield "holds no recurrent layer", model(op("Relu", ["x"], "y"))
    yield "W: the value 'aW' is missing", model(rest)
    yield "W: it depends on the input 'aW'", model(rest, inputs=[value("aW")])
    yield "W: it is computed by a Tanh node", model(op("Tanh", ["v"], "aW"), rest, v=weights["aW"])
    yield "W has shape", model(rest, aW=weights["aW"][:, 1:])
    yield "nested more than 100 deep", model(op("Identity", ["aW"], "aW"), rest)
    yield "100 times its size", model(*doubling, op("Identity", ["w60"], "aW"), rest, w0=X)
    yield "cycle", model(layer(x="s"), SQUEEZE, outputs=["ah"], one=[1])


@pytest.mark.parametrize(("cause", "proto"), list(broken_models()), ids=lambda v: str(v)[:24])
def test_a_broken_model_is_refused_with_its_cause(tmp_path, cause, proto):
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(ValueError, match=rf"m\.onnx.*{cause}"):
        load(tmp_path / "m.onnx")


def test_a_truncated_model_is_refused(tmp_path):
    data = model(layer()).SerializeToString()
    for length in range(1, len(data) - 8, 13):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"m\.onnx: .*truncated"):
            load(tmp_path / "m.onnx")


def test_what_cannot_apply_to_onnx_is_refused(external):
    with pytest.raises(ValueError, match="applies to a plain RNN"):
        load(external(), nonlinearity="relu")
    with pytest.raises(TypeError, match=r"expected an onnx\.ModelProto"):
        from_onnx(external())


def test_an_operator_of_another_domain_is_not_taken_for_onnxs():
    node, weights = layer()
    weights["stored"] = weights.pop("aW")
    with pytest.raises(ValueError, match=r"W: it is computed by a own\.Identity node"):
        from_onnx(model(op("Identity", ["stored"], "aW", domain="own"), (node, weights)))
    with pytest.raises(ValueError, match=r"it has 'own\.LSTM', but not ONNX's own"):
        from_onnx(model(layer(domain="own")))


def test_an_input_that_the_operator_does_not_have_is_refused():
    with pytest.raises(ValueError, match="GRU takes 6 inputs, so 'aP' would be dropped"):
        from_onnx(model(layer("GRU", extra=["", "", "", "aP"])))


def test_a_spelt_out_cell_is_refused_with_its_operators():
    with pytest.raises(ValueError, match=r"but 'MatMul', 'Tanh'.*rnnprim\.Model.*dynamo=False"):
        from_onnx(model(op("MatMul", ["x", "x"], "z"), op("Tanh", ["z"], "y")))
