"""Operators on seeded random shapes and attributes, and random graphs, against ONNX Runtime."""

import re
from pathlib import Path

import numpy as np
import pytest
from cases import same_bits
from onnx import helper
from onnx_models import assemble, assert_close, assert_matches, noise, one_node, parse, seeds

import rnnprim
from rnnprim._model.operators import OPERATORS

each = pytest.mark.parametrize


def window(rng, rank):
    """Attributes, and sizes that the window fits."""
    kernel, strides, dilations = (rng.integers(1, top, rank) for top in (6, 4, 3))
    pads = rng.integers(0, np.tile(kernel, 2))
    least = np.maximum((kernel - 1) * dilations + 1 - pads[:rank] - pads[rank:], 1)
    given = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
    sizes = least + rng.integers(0, rng.choice([1, 4, 12]), rank)
    return {name: values.tolist() for name, values in given.items()}, sizes.tolist()


@seeds(24, 200)
@each("operator", ["Conv", "ConvTranspose"])
def test_convolutions(operator, seed):
    rng = np.random.default_rng(seed)
    attributes, sizes = window(rng, rng.choice([1, 1, 2, 2, 3]))
    group, inputs, outputs = [(1, 3, 17), (1, 1, 4), (2, 3, 5), (5, 1, 1), (3, 1, 2)][seed % 5]
    shape = (group * outputs, inputs) if operator == "Conv" else (group * inputs, outputs)
    if operator == "ConvTranspose":
        sizes = [size + 4 for size in sizes]
        attributes["output_padding"] = rng.integers(0, attributes["strides"]).tolist()
    if seed % 4 == 3 and operator == "Conv":
        del attributes["pads"], attributes["dilations"]
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER"])
    x, w = noise(2, group * inputs, *sizes), noise(*shape, *attributes["kernel_shape"])
    bias = noise(group * outputs) if seed % 3 else None
    assert_matches(*one_node(operator, x, w, bias, group=group, **attributes))


@each("operator, kernel", [("Conv", 40), ("ConvTranspose", 40), ("ConvTranspose", 7)])
@each("group", [1, 4])
def test_long_kernels_and_strides(operator, kernel, group):
    w = noise(4, 4 // group, kernel)
    assert_matches(*one_node(operator, noise(2, 4, 90), w, noise(4), group=group, strides=[16]))


@seeds(12, 100)
@each("operator", ["MaxPool", "AveragePool"])
def test_pools(operator, seed):
    rng = np.random.default_rng(seed)
    attributes, sizes = window(rng, 1 + seed % 3)
    x = noise(2, 3, *(size + 4 for size in sizes))
    if operator == "AveragePool":
        attributes["count_include_pad"] = seed // 2 % 2
        if seed % 4 == 3:
            del attributes["dilations"]
    assert_matches(*one_node(operator, x, opset=19, ceil_mode=seed % 2, **attributes))


@each("layout", [0, 1])
@each("direction", ["forward", "reverse", "bidirectional"])
@each("operator, gates, extra", [("RNN", 1, {}), ("GRU", 3, {}), ("LSTM", 4, {}),
                                 ("GRU", 3, {"linear_before_reset": 1})])  # fmt: skip
def test_recurrent_nodes(operator, gates, extra, direction, layout):
    """ONNX Runtime has no batch-first layout, so that is compared with the other."""
    ways, parts, x = 1 + (direction == "bidirectional"), 1 + (gates == 4), noise(5, 3, 7)
    shapes = (gates * 9, 7), (gates * 9, 9), (gates * 18,)
    weights = [*(noise(ways, *shape, scale=0.4) for shape in shapes), np.int32([5, 2, 3])]
    state, peephole = [noise(ways, 3, 9, seed=i) for i in range(parts)], [noise(ways, 27)]
    options = {"outputs": 1 + parts, "direction": direction, "hidden_size": 9, **extra}
    proto, feeds = one_node(operator, x, *weights, *state, *peephole[: parts - 1], **options)
    y, *last = assert_matches(proto, feeds).run(None, feeds)
    if layout:
        x, *state = (array.swapaxes(0, 1) for array in (x, *state))
        proto, feeds = one_node(
            operator, x, *weights, *state, *peephole[: parts - 1], layout=1, **options
        )
        expected = [y.transpose(2, 0, 1, 3), *(part.swapaxes(0, 1) for part in last)]
        assert_close(rnnprim.Model(proto).run(None, feeds), expected)


X = noise(3, 4, 5)
BOX = np.stack(np.meshgrid([1, 2], [0, 1, 2], [3], indexing="ij"), -1)


@each(
    "operator, constants, options",
    [
        ("Softmax", [], {"opset": 11}),
        ("LogSoftmax", [], {"opset": 11, "axis": 0}),
        ("Softmax", [], {"axis": 1}),
        ("Clip", [], {"opset": 7, "min": -0.5}),
        ("Slice", [], {"opset": 9, "starts": [1], "ends": [99], "axes": [2]}),
        ("Slice", [[-99, 3], [-99, -(2**63)], [0, -1], [-1, -2]], {}),
        ("Pad", [], {"opset": 10, "pads": [0, 1, 0, 0, 2, 1], "value": 1.5}),
        ("Pad", [[0, -1, 2, 0, 1, -2]], {}),
        ("Pad", [[0, 3, 2, 0, 1, 4]], {"mode": "reflect"}),
        ("Split", [], {"opset": 11, "axis": -1, "split": [2, 0, 3], "outputs": 3}),
        ("Unsqueeze", [], {"opset": 11, "axes": [-1, 0]}),
        ("ReduceSum", [], {"opset": 11, "axes": [0, 2], "keepdims": 0}),
        ("TopK", [], {"opset": 9, "k": 2, "axis": 1, "outputs": 2}),
        ("TopK", [[1]], {"largest": 0, "outputs": 2}),
        ("Tile", [[2, 1, 3]], {}),
        ("Tile", [[40, 30, 2]], {}),
        ("CumSum", [1], {"exclusive": 1, "reverse": 1}),
        ("Gather", [[[0, -1], [3, 1]]], {"axis": 1}),
        ("ScatterND", [BOX, noise(2, 3, 1)], {}),
        ("ScatterND", [BOX[::-1], noise(2, 3, 1)], {}),
        ("ScatterND", [BOX, noise(2, 3, 1)], {"reduction": "add"}),
        ("ScatterND", [[[-1]], noise(1, 4, 5)], {}),
        ("Einsum", [noise(5, 2, 6)], {"equation": "abc,cde->adeb"}),
        ("Einsum", [], {"equation": "cab"}),
        ("Einsum", [], {"equation": "a...->..."}),
        ("Einsum", [noise(4, 2)], {"equation": "abc,bd->da"}),
        ("Einsum", [noise(3, 6, 5)], {"equation": "...qd,...kd->...qk"}),
        ("BatchNormalization", [noise(4), noise(4, seed=1), noise(4, seed=2), noise(4) ** 2], {}),
        ("Cast", [], {"to": 6}),
        ("Cast", [], {"to": 9}),
        ("LeakyRelu", [], {"alpha": 1.5}),
        ("ReverseSequence", [[3, 1, 2, 0]], {}),
    ],
)
def test_older_spellings_and_constant_operands(operator, constants, options):
    assert_matches(*one_node(operator, 3 * X, *constants, **options))


def test_the_manual_lists_every_operator():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8")
    table = page[page.index("| Family |") : page.index("These are refused")]
    assert set(re.findall(r"`(\w+)`", table)) == {name.rpartition(".")[2] for name in OPERATORS}


def test_integers_keep_all_their_bits_in_shapes_and_divide_towards_zero():
    text = """(int64[N] x) => (int64[N] quotient, int64[N] rest, int64[?] tail) {
        quotient = Div(x, three)
        rest = Mod(x, three)
        size = Shape(x)
        far = Sub(most, size)
        start = Sub(most, far)
        back = Div(start, three)
        tail = Slice(x, back, far)
    }"""
    assert_matches(parse(text, three=[3], most=[2**63 - 1]), {"x": np.arange(-7, 8)})


def random_graph(seed):
    """(model, x): operators that keep the rows of axis 0 apart, on values chosen at random."""
    rng, nodes, constants = np.random.default_rng(seed), [], {}
    values = [("x", (int(rng.integers(1, 20)), int(rng.integers(1, 20))))]

    def given(array):
        constants[name := f"c{len(constants)}"] = np.asarray(array)
        return name

    def weight(*shape):
        return given(noise(*shape, seed=len(constants), scale=0.4))

    for index in range(14):
        name, (a, b) = values[max(rng.integers(len(values), size=2))]
        other = rng.choice([each for each, shape in values if shape == (a, b)] + [weight(a, 1)])
        n, cut = int(rng.integers(1, 20)), int(rng.integers(b))
        mode, moments = ["edge", "constant"][n % 2], [weight(a), given(np.ones(a, "f"))]
        choices = [
            (rng.choice(["Tanh", "Sigmoid", "Relu", "Abs", "Softplus", "Elu"]), [], {}, (a, b)),
            (rng.choice(["Add", "Sub", "Mul", "Max"]), [other], {}, (a, b)),
            (rng.choice(["Add", "Mul", "PRelu"]), [weight(b)], {}, (a, b)),
            (rng.choice(["Softmax", "LogSoftmax"]), [], {"axis": 1 + n % 2}, (a, b)),
            (rng.choice(["ReduceMean", "ReduceMax"]), [], {"axes": [1]}, (1, b)),
            ("MatMul", [weight(b, n)], {}, (a, n)),
            ("Conv", [weight(n, a, 3), weight(n)], {"pads": [2, 0]}, (n, b)),
            ("Conv", [weight(a, 1, 3)], {"pads": [1, 1], "group": a}, (a, b)),
            ("ConvTranspose", [weight(a, n, 2)], {"strides": [2]}, (n, 2 * b)),
            ("MaxPool", [], {"kernel_shape": [2], "pads": [1, 0]}, (a, b)),
            ("Transpose", [], {"perm": [0, 2, 1]}, (b, a)),
            ("Reshape", [given([0, b, a])], {}, (b, a)),
            ("Concat", [name], {"axis": 1}, (2 * a, b)),
            ("Slice", [given([cut]), given([b]), given([2])], {}, (a, b - cut)),
            ("Pad", [given([0, 1, 0, 0, 0, 2])], {"mode": mode}, (a + 1, b + 2)),
            ("Gather", [given(rng.integers(-a, a, n))], {"axis": 1}, (n, b)),
            ("LayerNormalization", [weight(b), weight(b)], {"epsilon": 0.1}, (a, b)),
            ("InstanceNormalization", [weight(a), weight(a)], {"epsilon": 0.1}, (a, b)),
            ("BatchNormalization", [weight(a), weight(a), *moments], {}, (a, b)),
        ]  # fmt: skip
        operator, inputs, attributes, shape = choices[rng.integers(len(choices))]
        nodes.append(helper.make_node(operator, [name, *inputs], [f"v{index}"], **attributes))
        values.append((f"v{index}", shape))
    read = {name for node in nodes for name in node.input}
    x, outputs = noise(5, *values[0][1]), [name for name, _ in values if name not in read]
    constants = {name: array for name, array in constants.items() if name in read}
    return assemble(nodes, {"x": x}, constants, outputs), x


@seeds(6, 40)
def test_random_graphs_and_their_rows_alone(isa, seed):
    proto, x = random_graph(seed)
    model = assert_matches(proto, {"x": x})
    assert same_bits(model.run(None, {"x": x[3:4]}), [y[3:4] for y in model.run(None, {"x": x})])
