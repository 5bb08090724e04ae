"""Seeded random ONNX graphs with open axes, whose shapes come from `Shape` as in exported files.

A graph reads x (N, C, T) and memory (N, C, S). It is made for a list of calls, and so each axis of
each value is known as its size in every one of them. That tells which operators fit the value.
"""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper
from onnx_models import noise, with_constants

FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
EDGES = 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 129
MOST_ELEMENTS, MOST_STEPS = 300_000, 600
END = 2**63 - 1


class Value(NamedTuple):
    """An array (N, height, width). Each of those has an entry for each call."""

    name: str
    height: np.ndarray
    width: np.ndarray

    @property
    def channels(self):
        """The height, if it is fixed and suits a layer's weights; else 0."""
        return int(self.height[0]) if np.ptp(self.height) == 0 and self.height[0] <= 70 else 0


class Builder:
    def __init__(self, seed, calls):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], {}
        self.rows, steps, others = np.transpose(calls)
        self.channels = self.pick(1, 3, 8, 17)
        height = self.fixed(self.channels)
        self.values = [Value("memory", height, others), Value("x", height, steps)]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def fixed(self, size):
        return np.full_like(self.rows, size)

    def is_filled(self, value):
        return min(self.rows.min(), value.height.min(), value.width.min()) > 0

    def constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(array)
        return name

    def weight(self, *shape, depth=4):
        return self.constant(noise(*shape, seed=len(self.constants), scale=depth**-0.5))

    def __call__(self, operator, *inputs, outputs=1, **attributes):
        """Adds a node, and gives its outputs' names. An input that is no name is a constant."""
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        names = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
        return names if outputs > 1 else names[0]

    def size(self, name, axis):
        """An axis's size as a vector of one, in one of the exporters' spellings."""
        way = self.rng.integers(4)
        if way == 0:
            return self("Shape", name, start=axis, end=axis + 1)
        shape = self("Shape", name)
        if way == 1:
            return self("Unsqueeze", self("Gather", shape, axis), [0])
        if way == 2:
            narrow = self("Slice", self("Cast", shape, to=INT32), [axis], [axis + 1])
            return self("Cast", narrow, to=INT64)
        return self("Gather", shape, [axis])

    def count(self, name, axis):
        return self("Squeeze", self.size(name, axis), [0])

    def join(self, *sizes):
        return self("Concat", *(s if isinstance(s, str) else [s] for s in sizes), axis=0)

    def partner(self, fits):
        return self.pick(*(value for value in self.values if fits(value)))


# Each of these adds nodes that read a value. It gives their result, or None if they do not fit.


def activation(g, v):
    return v._replace(name=g(g.pick("Tanh", "Sigmoid", "Relu", "Softsign", "Neg"), v.name))


def arithmetic(g, v):
    other = g.partner(lambda w: (w.height == v.height).all() and (w.width == v.width).all())
    return v._replace(name=g(g.pick("Add", "Sub", "Max", "Mul"), v.name, g("Tanh", other.name)))


def scaled_by_its_size(g, v):
    size = g.pick(g.size(v.name, 2), g("Size", v.name), g("ReduceProd", g("Shape", v.name)))
    root = g("Sqrt", g("Cast", g("Add", size, 1), to=FLOAT))
    return v._replace(name=g("Div", v.name, root))


def transposed(g, v):
    return Value(g("Transpose", v.name, perm=[0, 2, 1]), v.width, v.height)


def flattened(g, v):
    rest = -1 if g.is_filled(v) else g("Mul", g.size(v.name, 1), g.size(v.name, 2))
    name = g("Reshape", v.name, g.join(g.size(v.name, 0), 1, rest), allowzero=1)
    return Value(name, g.fixed(1), v.height * v.width)


def in_frames(g, v):
    """Padded to a whole number of frames, whose samples become channels."""
    hop, width = g.pick(2, 3, 8), g.size(v.name, 2)
    missing = g("Mod", g("Neg", width), hop)
    padded = g("Pad", v.name, g.join(0, 0, 0, 0, 0, missing))
    frames = g("Div", g("Add", width, hop - 1), hop)
    rows, height = g.size(v.name, 0), g.size(v.name, 1)
    split = g("Reshape", padded, g.join(rows, height, frames, hop), allowzero=1)
    shape = g.join(rows, g("Mul", height, hop), frames)
    name = g("Reshape", g("Transpose", split, perm=[0, 1, 3, 2]), shape, allowzero=1)
    return Value(name, v.height * hop, -(-v.width // hop))


def sliced(g, v):
    start, end, step = g.pick((1, END, 1), (0, -1, 1), (0, END, 2), (-5, END, 1), (2, 20, 3))
    if g.is_filled(v) and g.pick(0, 1):
        start, end, step = g.pick((-1, -END, -1), (END, 0, -2))
    widths = [len(range(width)[start:end:step]) for width in v.width]
    return Value(g("Slice", v.name, [start], [end], [2], [step]), v.height, np.array(widths))


def second_half(g, v):
    width = g.size(v.name, 2)
    name = g("Slice", v.name, g("Div", width, 2), width, [-1])
    return Value(name, v.height, v.width - v.width // 2)


def cut_to_another(g, v):
    other = g.pick(*g.values)
    name = g("Slice", v.name, [0], g.size(other.name, 2), [2])
    return Value(name, v.height, np.minimum(v.width, other.width))


def cut_by_a_ratio(g, v):
    ratio, rounding = np.float32(g.pick(0.1, 0.3, 0.5, 0.7)), g.pick("Floor", "Ceil")
    share = g(rounding, g("Mul", g("Cast", g.size(v.name, 2), to=FLOAT), ratio))
    widths = getattr(np, rounding.lower())(v.width.astype(np.float32) * ratio).astype(int)
    return Value(g("Slice", v.name, [0], g("Cast", share, to=INT64), [2]), v.height, widths)


def padded_to_a_least_width(g, v):
    least = g.pick(4, 16, 40)
    missing = g("Max", g("Sub", [least], g.size(v.name, 2)), [0])
    name = g("Pad", v.name, g.join(0, 0, missing, 0, 0, 0), np.float32(0.5))
    return Value(name, v.height, np.maximum(v.width, least))


def padded_from_itself(g, v):
    if g.is_filled(v):
        mode = g.pick("reflect", "wrap", "edge") if v.width.min() > 2 else "edge"
        return Value(g("Pad", v.name, [0, 0, 2, 0, 0, 1], mode=mode), v.height, v.width + 3)


def joined(g, v):
    other = g.partner(lambda w: (w.height == v.height).all())
    return Value(g("Concat", v.name, other.name, axis=2), v.height, v.width + other.width)


def with_a_row_of_ones(g, v):
    one = helper.make_tensor("one", FLOAT, [1], [1])
    ones = g("ConstantOfShape", g.join(g.size(v.name, 0), 1, g.size(v.name, 2)), value=one)
    return Value(g("Concat", ones, v.name, axis=1), v.height + 1, v.width)


def gated_by_its_halves(g, v):
    half = g("Div", width := g.size(v.name, 2), 2)
    sizes = g.join(half, half, g("Mod", width, 2))
    first, second, _ = g("Split", v.name, sizes, axis=2, outputs=3)
    return Value(g("Mul", first, g("Sigmoid", second)), v.height, v.width // 2)


def expanded(g, v):
    """PyTorch's `expand`, in which -1 keeps a size."""
    other = g.pick(*g.values)
    total = g("Tanh", g("ReduceSum", g("Mul", v.name, np.float32(0.05)), [2]))
    shape = g.join(-1, -1, g.size(other.name, 2))
    shape = g("Where", g("Equal", shape, -1), [1, 1, 1], shape)
    if other.width.min() > 0:  # ONNX Runtime does not expand 1 to 0 in every version
        return Value(g("Expand", total, shape), v.height, other.width)


def tiled(g, v):
    if g.pick(0, 1):
        return Value(g("Tile", v.name, [1, 1, 2]), v.height, 2 * v.width)
    return Value(g("Tile", v.name, g.join(1, 1, g.size(v.name, 0))), v.height, g.rows * v.width)


def with_positions(g, v):
    places = g("Cast", g("Range", 0, g.count(v.name, 2), 1), to=FLOAT)
    return v._replace(name=g("Add", v.name, g("Tanh", g("Mul", places, np.float32(0.03)))))


def masked(g, v):
    """Row i loses its last i steps."""
    width, rows = g.count(v.name, 2), g("Range", 0, g.count(v.name, 0), 1)
    lengths = g("Unsqueeze", g("Sub", width, rows), [1, 2])
    inside = g("Less", g("Range", 0, width, 1), lengths)
    return v._replace(name=g("Where", inside, v.name, np.float32(-1)))


def gathered_backwards(g, v):
    step = g.pick(1, 3)
    places = g("Range", g("Sub", g.count(v.name, 2), 1), -1, -step)
    return Value(g("Gather", v.name, places, axis=2), v.height, -(-v.width // step))


def stretched(g, v):
    """The nearest neighbours, at one and a half times the rate."""
    width = g("Floor", g("Mul", g("Cast", g.count(v.name, 2), to=FLOAT), np.float32(1.5)))
    times = g("Div", g("Range", np.float32(0), width, np.float32(1)), np.float32(1.5))
    name = g("Gather", v.name, g("Cast", times, to=INT64), axis=2)
    return Value(name, v.height, 3 * v.width // 2)


def last_step(g, v):
    if v.width.min() > 0:
        place = g.pick([-1], g("Sub", g.size(v.name, 2), 1))
        return Value(g("Gather", v.name, place, axis=2), v.height, g.fixed(1))


def with_its_first_step_doubled(g, v):
    if g.is_filled(v):
        first = g("Slice", v.name, [0], [1], [2])
        places = g("Expand", 0, g("Shape", first))
        return v._replace(name=g("ScatterElements", v.name, places, first, axis=2, reduction="add"))


def triangle(g, v):
    return v._replace(name=g("Trilu", v.name, g.pick(0, 1, -2), upper=g.pick(0, 1)))


def window(g, width, can_round_up=False):
    """The attributes of a window that fits every width, and the widths of its results."""
    taps, stride = g.pick(1, 2, 3, 3, 5), g.pick(1, 1, 2, 3)
    attributes = {"kernel_shape": [taps], "strides": [stride]}
    if taps >= stride and g.pick(0, 1):
        return attributes | {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER")}, -(-width // stride)
    before = g.pick(0, taps // 2, taps - 1)
    after = max(g.pick(0, taps // 2), taps - before - int(width.min()))
    attributes["pads"], room = [before, after], width + before + after - taps
    if can_round_up and g.pick(0, 1):
        steps = -(-room // stride)
        return attributes | {"ceil_mode": 1}, steps + (steps * stride < width + before)
    return attributes, room // stride + 1


def convolved(g, v):
    if v.channels and v.width.min() > 0:
        attributes, width = window(g, v.width)
        group, filters = g.pick((1, 4), (1, 17), (1, 64), (v.channels, v.channels))
        shape = v.channels // group, *attributes["kernel_shape"]
        weights = g.weight(filters, *shape, depth=np.prod(shape)), g.weight(filters)
        return Value(
            g("Conv", v.name, *weights, group=group, **attributes), g.fixed(filters), width
        )


def convolved_as_a_picture(g, v):
    if g.is_filled(v) and (g.rows * v.height * v.width).max() < MOST_ELEMENTS // 16:
        stride, picture = g.pick(1, 2), g("Unsqueeze", v.name, [1])
        first = g.weight(16, 1, 3, 3, depth=9)
        planes = g("Conv", picture, first, auto_pad="SAME_UPPER", strides=[stride] * 2)
        planes = g("Conv", g("Relu", planes), g.weight(16, 16, 3, 3, depth=99), pads=[1] * 4)
        name = g("ReduceMax", planes, [1], keepdims=0)
        return Value(name, -(-v.height // stride), -(-v.width // stride))


def upsampled(g, v):
    if v.channels and g.is_filled(v):
        taps, stride = g.pick((2, 2), (4, 2), (3, 1), (5, 3))
        weights = g.weight(v.channels, 5, taps, depth=v.channels)
        name = g("ConvTranspose", v.name, weights, strides=[stride], pads=[1, 0])
        return Value(name, g.fixed(5), (v.width - 1) * stride + taps - 1)


def pooled(g, v):
    if g.is_filled(v):
        attributes, width = window(g, v.width, can_round_up=True)
        return Value(g(g.pick("MaxPool", "AveragePool"), v.name, **attributes), v.height, width)


def projected(g, v):
    if v.channels:
        size, rows = g.pick(1, 6, 16, 33), g("Transpose", v.name, perm=[0, 2, 1])
        product = g("MatMul", rows, g.weight(v.channels, size, depth=v.channels))
        name = g("Transpose", g("Add", product, g.weight(size)), perm=[0, 2, 1])
        return Value(name, g.fixed(size), v.width)


def attending(g, v):
    other = g.partner(lambda w: (w.height == v.height).all())
    if g.is_filled(v) and g.is_filled(other) and (g.rows * v.width * other.width).max() < 2**19:
        keys = g("Tanh", g("Mul", other.name, np.float32(0.2)))
        scores = g("Einsum", keys, g("Tanh", v.name), equation="ncs,nct->nst")
        return v._replace(name=g("MatMul", other.name, g("Softmax", scores, axis=1)))


def correlated(g, v):
    """A product whose depth is open, and may be 0."""
    bounded = g("Tanh", v.name)
    product = g("MatMul", bounded, g("Transpose", bounded, perm=[0, 2, 1]))
    depth = g("Cast", g("Max", g.size(v.name, 2), [1]), to=FLOAT)
    return Value(g("Div", product, depth), v.height, v.height)


def reduced(g, v):
    if g.is_filled(v):
        operator = g.pick("ReduceMean", "ReduceMax", "ReduceMin", "ReduceLogSumExp")
        return v._replace(name=g("Sub", v.name, g(operator, v.name, g.pick([1], [2], [1, 2]))))


def normalized(g, v):
    if v.channels and g.is_filled(v) and g.pick(0, 1):
        weights = g.weight(v.channels), g.weight(v.channels)
        return v._replace(name=g("InstanceNormalization", v.name, *weights, epsilon=0.1))
    return v._replace(name=g(g.pick("Softmax", "LogSoftmax"), v.name, axis=g.pick(1, 2)))


def summed_so_far(g, v):
    sums = g("CumSum", v.name, 2, exclusive=g.pick(0, 1), reverse=g.pick(0, 1))
    return v._replace(name=g("Div", sums, g("Cast", g("Add", g.size(v.name, 2), 1), to=FLOAT)))


def largest(g, v):
    if g.is_filled(v):
        best, _ = g("TopK", v.name, g("Min", g.size(v.name, 2), [3]), outputs=2)
        return Value(best, v.height, np.minimum(v.width, 3))


def has_steps(g, v):
    return v.channels and g.is_filled(v) and v.width.max() <= MOST_STEPS


def recurrent(g, v):
    if has_steps(g, v):
        (operator, gates), units = g.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4)), g.pick(5, 16)
        direction, ways = g.pick(("forward", 1), ("reverse", 1), ("bidirectional", 2))
        rows, steps = g.size(v.name, 0), g("Transpose", v.name, perm=[2, 0, 1])
        weights = [g.weight(ways, gates * units, n, depth=4 * n) for n in (v.channels, units)]
        lengths = g.pick("", g("Cast", g("Expand", g.size(v.name, 2), rows), to=INT32))
        first = g("Expand", g.weight(ways, 1, units), g.join(ways, rows, units))
        y = g(operator, steps, *weights, "", lengths, first, hidden_size=units, direction=direction)
        name = g("Reshape", g("Transpose", y, perm=[2, 1, 3, 0]), [0, ways * units, -1])
        return Value(name, g.fixed(ways * units), v.width)


def cell(g, v):
    """A first state, and the text of a step from `item` and `h` to `new` and `out`."""
    w, r = g.weight(v.channels, 6, depth=v.channels), g.weight(6, 6, depth=24)
    step = f"a = MatMul(item, {w}) b = MatMul(h, {r}) z = Add(a, b) new = Tanh(z) out = Neg(new)"
    return g("ConstantOfShape", g.join(g.size(v.name, 0), 6)), step


def scanned(g, v):
    if has_steps(g, v):
        first, step = cell(g, v)
        body = onnx.parser.parse_graph(f"""cell (float[?, 6] h, float[?, ?] item)
            => (float[?, 6] new, float[?, 6] out) {{ {step} }}""")
        axes = {"scan_input_axes": [2], "scan_output_axes": [2]}
        axes["scan_input_directions"] = [g.pick(0, 1)]
        _, name = g("Scan", first, v.name, outputs=2, body=body, num_scan_inputs=1, **axes)
        return Value(name, g.fixed(6), v.width)


def looped(g, v):
    if has_steps(g, v):
        (first, step), steps = cell(g, v), g.count(v.name, 2)
        until = f"after = Add(i, {g.constant(1)}) more = Less(after, {steps})"
        count, test = g.pick((steps, "more = Identity(go)"), (END, until))
        body = onnx.parser.parse_graph(f"""cell (int64 i, bool go, float[?, 6] h)
            => (bool more, float[?, 6] new, float[?, 6] out) {{
            item = Gather<axis = 2>({v.name}, i) {step} {test} }}""")
        _, stacked = g("Loop", count, True, first, outputs=2, body=body)
        return Value(g("Transpose", stacked, perm=[1, 2, 0]), g.fixed(6), v.width)


def chosen_by_its_size(g, v):
    branches = {
        f"{name}_branch": onnx.parser.parse_graph(
            f"{name}_part () => (float[?, ?, ?] part) {{ part = {operator}({v.name}) }}"
        )
        for name, operator in (("then", "Tanh"), ("else", "Abs"))
    }
    return v._replace(name=g("If", g("Greater", g.count(v.name, 2), 8), **branches))


LAYERS = [
    *(activation, arithmetic, scaled_by_its_size, transposed, flattened, in_frames, sliced),
    *(second_half, cut_to_another, cut_by_a_ratio, padded_to_a_least_width, padded_from_itself),
    *(joined, with_a_row_of_ones, gated_by_its_halves, expanded, tiled, with_positions, masked),
    *(gathered_backwards, stretched, last_step, with_its_first_step_doubled, triangle, convolved),
    *(convolved_as_a_picture, upsampled, pooled, projected, attending, correlated, reduced),
    *(normalized, summed_so_far, largest, recurrent, scanned, looped, chosen_by_its_size),
]


def edge_calls(seed, count, with_zeros):
    """(N, T, S) for each call. The first has three equal sizes, and comes again at the end."""
    rng, first = np.random.default_rng(seed), (3 + seed % 4,) * 3
    calls = [(1, 1, 1), (2, 1, 9), (1, 16, 16)]
    calls += [(0, 5, 4), (2, 0, 3), (3, 7, 0)] if with_zeros else []
    while len(calls) < count - 2:
        calls.append((rng.choice([1, 2, 3, 4, 5, 6, 7, 9, 13]), *rng.choice(EDGES, 2)))
    return [first, *map(tuple, rng.permutation(calls).tolist()), first]


def open_graph(seed, calls, layers=LAYERS, count=8):
    """A model that takes all of these calls, and a function from a call to its feeds."""
    g, read = Builder(seed, calls), set()
    while len(g.values) < 2 + count:
        source, kept = g.values[max(g.rng.integers(len(g.values), size=3))], len(g.nodes)
        result = g.pick(*layers)(g, source)
        if result is None or (g.rows * result.height * result.width).max() > MOST_ELEMENTS:
            del g.nodes[kept:]
        else:
            g.values.append(result)
            read.add(source.name)
    inputs = [
        helper.make_tensor_value_info(name, FLOAT, ["N", g.channels, axis])
        for name, axis in (("x", "T"), ("memory", "S"))
    ]
    outputs = [onnx.ValueInfoProto(name=v.name) for v in g.values[2:] if v.name not in read]
    graph = helper.make_graph(g.nodes, "model", inputs, outputs)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])

    def feeds(call):
        rows, steps, others = call
        return {
            "x": noise(rows, g.channels, steps),
            "memory": noise(rows, g.channels, others, seed=1),
        }

    return with_constants(model, g.constants), feeds
