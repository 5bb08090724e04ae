"""Small ONNX models for tests, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import rnnprim


def seeds(quick, thorough):
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, thorough)]
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


def noise(*shape, seed=0, scale=1.0):
    return np.array(np.random.default_rng([seed, *shape]).normal(0, scale, shape), np.float32)


def with_constants(model, constants):
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()
    )
    return model


def parse(text, opset=17, **constants):
    """A model in ONNX's own text form, from its list of inputs on."""
    head = f'<ir_version: 8, opset_import: ["": {opset}]> model '
    model = onnx.parser.parse_model(head + text.replace('""', "absent"))  # onnx 1.15 lacks ""
    for node in model.graph.node:
        node.input[:] = ["" if name == "absent" else name for name in node.input]
    return with_constants(model, constants)


def assemble(nodes, feeds, constants, outputs, opset=17):
    """A model whose inputs have the types and ranks of the feeds, and any sizes."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
        )
        for name, x in feeds.items()
    ]
    graph = helper.make_graph(
        nodes, "model", inputs, [onnx.ValueInfoProto(name=n) for n in outputs]
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])
    return with_constants(model, constants)


def one_node(operator, x, *constants, opset=17, outputs=1, **attributes):
    """(model, feeds) for an operator on the input x and on constants, of which any may be None."""
    names = [f"c{i}" if each is not None else "" for i, each in enumerate(constants)]
    given = {name: each for name, each in zip(names, constants, strict=True) if name}
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(operator, ["x", *names], results, **attributes)
    return assemble([node], {"x": x}, given, results, opset), {"x": x}


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def assert_close(got, expected, tolerance=2e-5):
    """Lists of arrays agree in type and shape, integers exactly, and floats on their own scale."""
    for mine, theirs in zip(got, map(np.asarray, expected), strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0.1)
            np.testing.assert_allclose(mine, theirs, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(mine, theirs)


def assert_matches(model, *feeds, tolerance=2e-5):
    """rnnprim gives ONNX Runtime's outputs for each of the feeds. Returns the `Model`."""
    ours, theirs = rnnprim.Model(model), session(model)
    for each in feeds:
        assert_close(ours.run(None, each), theirs.run(None, each), tolerance)
    return ours


def detector(rows="N"):
    """A convolution, a GRU and a dense layer: (x, h, gain) to (y, next)."""
    text = f"""(float[{rows}, 2, 9] x, float[1, {rows}, 24] h, float gain)
        => (float[{rows}, 3] y, float[1, {rows}, 24] next) {{
        loud = Mul(x, gain)
        features = Conv<strides = [2], pads = [1, 1]>(loud, kernel, bias)
        steps = Transpose<perm = [2, 0, 1]>(features)
        sequence, next = GRU<hidden_size = 24, linear_before_reset = 1>(steps, w, r, "", "", h)
        last = Squeeze(next, zero)
        scores = Gemm(last, dense)
        y = Sigmoid(scores)
    }}"""
    shapes = {"kernel": (16, 2, 3), "bias": (16,), "w": (1, 72, 16), "r": (1, 72, 24)}
    weights = {name: noise(*shape, scale=0.3) for name, shape in shapes.items()}
    return parse(text, **weights, dense=noise(24, 3), zero=[0])


def detector_feeds(rows=2, seed=0):
    x, h = noise(rows, 2, 9, seed=seed), noise(1, rows, 24, seed=seed, scale=0.5)
    return {"x": x, "h": h, "gain": np.array(0.5, np.float32)}
