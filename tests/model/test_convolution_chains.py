"""A convolution, the elementwise work after it and its pool share one step, block by block."""

import numpy as np
import pytest
from cases import same_bits
from onnx import helper
from onnx_models import assemble, assert_close, assert_matches, noise, one_node, parse, seeds

import rnnprim
from rnnprim._graph import finishing

each = pytest.mark.parametrize


class Chain:
    """Random layers on x, (N, channels, *sizes)."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.rank, self.channels = int(rng.integers(1, 3)), self.pick(1, 3, 16, 19, 64)
        self.first = self.channels
        self.nodes, self.constants, self.last, self.outputs = [], {}, "x", []
        for _ in range(2):
            self.convolve()
            for _ in range(rng.integers(3)):
                self.activate()
            if rng.random() < 0.2:
                self.outputs.append(self.last)
            if rng.random() < 0.5:
                window = [self.pick(1, 2, 3) for _ in range(self.rank)]
                self.add(self.pick("MaxPool", "AveragePool"), kernel_shape=window, strides=window)
        self.outputs = [*dict.fromkeys([*self.outputs, self.last])]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def constant(self, *shape, value=None):
        name = f"c{len(self.constants)}"
        made = noise(*shape, seed=len(self.constants), scale=np.prod(shape[1:]) ** -0.5)
        self.constants[name] = made if value is None else np.full(shape, value, np.float32)
        return name

    def add(self, operator, *others, **attributes):
        inputs, self.last = [self.last, *others], f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [self.last], **attributes))

    def convolve(self):
        kind, rank = self.pick("any", "any", "threes", "points", "depthwise"), self.rank
        taps = [{"threes": 3, "points": 1}.get(kind, self.pick(1, 2, 3, 5)) for _ in range(rank)]
        strides = [1 if kind == "threes" else self.pick(1, 1, 2) for _ in range(rank)]
        dilations = [self.pick(1, 1, 1, 2) for _ in range(rank)]
        ends = [(k - 1) * d // 2 + self.pick(0, 0, 1) for k, d in zip(taps, dilations, strict=True)]
        group = self.channels if kind == "depthwise" else 1
        filters = group if kind == "depthwise" else self.pick(5, 16, 24, 64, 70)
        weights = [self.constant(filters, self.channels // group, *taps)]
        weights += [self.constant(filters)] * self.pick(0, 1)
        form = {"strides": strides, "dilations": dilations, "group": group}
        self.add("Conv", *weights, pads=[self.pick(0, end, end) for end in ends] + ends, **form)
        self.channels = filters

    def activate(self):
        before, each_channel = self.last, (self.channels, *[1] * self.rank)
        kind = self.pick("Relu", "HardSwish", "Sigmoid", "PRelu", "Mul", "Add", "gate", "norm")
        if kind == "gate":
            self.add("Tanh")
            self.add("Mul", before)
        elif kind == "norm":
            numbers = [self.constant(self.channels) for _ in range(3)]
            self.add("BatchNormalization", *numbers, self.constant(self.channels, value=2))
        elif kind in ("PRelu", "Mul", "Add"):
            self.add(kind, self.constant(*each_channel))
        else:
            self.add(kind)

    def feeds(self, rows):
        sizes = self.rng.integers(75, 100, 2) if self.rank == 2 else self.rng.integers(75, 900, 1)
        return {"x": noise(rows, self.first, *sizes)}

    def model(self):
        return assemble(self.nodes, self.feeds(1), self.constants, self.outputs)


@seeds(24, 200)
def test_random_chains_are_right_and_keep_a_rows_bits(seed, isa):
    chain = Chain(seed)
    feeds = [chain.feeds(1), chain.feeds(3)]
    model = assert_matches(chain.model(), *feeds)
    together = model.run(None, feeds[1])
    rnnprim.set_num_threads(3)
    alone = rnnprim.Model(chain.model()).run(None, {"x": feeds[1]["x"][1:2]})
    assert same_bits([y[1:2] for y in together], alone)


@seeds(12, 60)
def test_sharing_a_step_changes_no_bit(seed, monkeypatch):
    chain = Chain(seed)
    feeds = chain.feeds(2)
    shared = rnnprim.Model(chain.model()).run(None, feeds)
    monkeypatch.setattr(finishing, "_sole_view", lambda *_: None)
    apart = rnnprim.Model(chain.model())
    assert same_bits(apart.run(None, feeds), shared)
    assert not any(", map" in row.step or ", pool" in row.step for row in apart.profile(feeds))


@each("precision, bound", [("bf16", 2e-2), ("f16", 2e-3), ("int16", 1e-3), ("int8", 5e-2)])
@each("channels, taps", [(3, 3), (19, 3), (40, 1)])
def test_chains_take_any_precision(precision, bound, channels, taps, isa):
    text = """(float[N, C, H, W] x) => (float[N, F, A, B] y) {
        sums = Conv<pads = [1, 0, 0, 1]>(x, w, b)
        y = Relu(sums)
    }"""
    model = rnnprim.Model(parse(text, w=noise(21, channels, taps, taps), b=noise(21)))
    feeds = {"x": noise(2, channels, 23, 61)}
    (exact,), (got,) = (model.astype(p).run(None, feeds) for p in ("f32", precision))
    assert 1e-6 < np.linalg.norm(got - exact) / np.linalg.norm(exact) < bound


@each("group, taps", [(1, 3), (1, 2), (32, 3)])
def test_a_layer_with_its_norm_activation_and_pool_is_one_step(group, taps):
    text = f"""(float[N, 32, H, W] x) => (float[N, 32, A, B] y) {{
        sums = Conv<pads = [1, 1, 1, 1], group = {group}>(x, w)
        normal = BatchNormalization(sums, scale, shift, shift, variance)
        active = LeakyRelu(normal)
        y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    }}"""
    numbers = {"scale": noise(32), "shift": noise(32, seed=1), "variance": noise(32) ** 2 + 1}
    model = parse(text, w=noise(32, 32 // group, taps, taps), **numbers)
    feeds = {"x": noise(2, 32, 21, 45)}
    steps = [row.step for row in assert_matches(model, feeds).profile(feeds)]
    (step,) = [step for step in steps if not step.startswith("copy")]
    assert step.endswith(", map, pool") and len(steps) == 3


def test_small_pictures_share_a_block_and_keep_their_infinities_apart(isa):
    text = """(float[N, 16, 6, 8] x) => (float[N, 16, 6, 8] y) {
        sums = Conv<pads = [1, 1, 1, 1]>(x, w)
        y = Mul(sums, two)
    }"""
    model = rnnprim.Model(parse(text, w=noise(16, 16, 3, 3), two=np.float32(2)))
    x = noise(40, 16, 6, 8)
    (clean,) = model.run(None, {"x": x})
    x[7, 2, 3, 4] = np.inf
    (y,) = model.run(None, {"x": x})
    assert np.isinf(y[7, :, 2:5, 3:6]).all()
    y[7, :, 2:5, 3:6] = clean[7, :, 2:5, 3:6]
    assert same_bits(y, clean)


@each("top, divisor, is_found", [(6, 6, True), (6, 5, False), (1, 1, True), (-6, -6, False)])
def test_a_hard_swish_that_is_spelt_out(top, divisor, is_found):
    text = """(float[N] x) => (float[N] y) {
        shifted = Add(x, three)
        gate = Clip(shifted, zero, top)
        gated = Mul(x, gate)
        y = Div(gated, divisor)
    }"""
    numbers = {"three": 3, "zero": 0, "top": top, "divisor": divisor}
    model = rnnprim.Model(parse(text, **{name: np.float32(n) for name, n in numbers.items()}))
    x = np.float32([*np.linspace(-9, 9, 100), np.nan, np.inf, -np.inf, 3e38])
    with np.errstate(all="ignore"):
        expected = x * np.minimum(np.maximum(x + np.float64(3), 0), top) / divisor
    (y,) = model.run(None, {"x": x})
    assert_close([y[:-1]], [np.float32(expected[:-1])], 1e-6)
    assert (y[-1] == x[-1]) == is_found  # spelt out, it overflows on the way


@each("group", [1, 32])
@each("attributes", [{"strides": [1, 2**61]}, {"strides": [1, 2**60], "pads": [0, 0, 0, 2**62]}])
def test_positions_that_would_overflow_are_right_or_refused(group, attributes):
    x, w = noise(1, 32, 70, 40), noise(32, 32 // group, 3, 3)
    model, feeds = one_node("Conv", x, w, group=group, **attributes)
    if "pads" in attributes:
        with pytest.raises(ValueError, match=r"too large|past the limit"):
            rnnprim.Model(model).run(None, feeds)
    else:
        first = rnnprim.Model(one_node("Conv", x, w, group=group)[0]).run(None, feeds)[0][..., :1]
        assert_close(rnnprim.Model(model).run(None, feeds), [first])


@each("operator", ["Add", "Mul"])
@each("shape", [(16, 1, 1), (16, 1), (16,), (16, 16, 16)])
def test_only_a_constant_for_each_channel_moves_into_a_convolution(operator, shape):
    text = f"""(float[1, 16, 16, 16] x) => (float[1, 16, 16, 16] y) {{
        sums = Conv<pads = [1, 1, 1, 1]>(x, w)
        y = {operator}(sums, other)
    }}"""
    model = parse(text, w=noise(16, 16, 3, 3), other=noise(*shape))
    assert_matches(model, {"x": noise(1, 16, 16, 16)})


POOL = "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>"


@each(
    "rest",
    [
        f"z = Relu(sums) t = Tanh(z) y = {POOL}(t)",
        f"t = Relu(sums) y = {POOL}(t) z = Softmax<axis = 2>(t)",
        f"t = Transpose<perm = [0, 1, 3, 2]>(sums) u = Relu(t) y = {POOL}(u) z = Neg(x)",
        f"t = Relu(sums) z = {POOL}(t) y = Softmax<axis = 2>(t)",
        "y = Relu(sums) z = Softmax<axis = 2>(sums)",
        "z = Relu(sums) y = Softmax<axis = 2>(sums)",
        "t = Relu(sums) m = ReduceMax<axes = [2]>(t) y = Sub(sums, m) z = Neg(y)",
        f"y = {POOL}(sums) z = MaxPool<kernel_shape = [3, 3], strides = [3, 3]>(sums)",
        "t = Cast<to = 7>(sums) m = ReduceMax<axes = [2]>(t) y = Cast<to = 1>(m) z = Neg(y)",
        "t = Cast<to = 7>(sums) u = Mul(t, t) y = Cast<to = 1>(u) z = Cast<to = 1>(t)",
    ],
)
def test_a_step_keeps_what_others_read_and_pools_only_its_own_axes(rest):
    text = f"""(float[N, 16, H, W] x) => (float[N, 16, A, B] y, float[N, 16, C, D] z) {{
        sums = Conv<pads = [1, 1, 1, 1]>(x, w)
        {rest}
    }}"""
    model = parse(text, w=np.rint(noise(16, 16, 2, 3)))
    assert_matches(model, {"x": np.rint(noise(2, 16, 13, 20))})


def test_wide_integers_after_a_convolution(isa):
    text = """(float[N, 3, H, W] x) => (int64[N, 64, A, B] y) {
        sums = Conv(x, w)
        whole = Cast<to = 7>(sums)
        large = Mul(whole, factor)
        shifted = Add(whole, factor)
        y = Sub(large, shifted)
    }"""
    model = parse(text, w=np.rint(noise(64, 3, 3, 3)), factor=np.int64(2**40 + 1))
    assert_matches(model, {"x": np.rint(noise(1, 3, 5, 200))})
