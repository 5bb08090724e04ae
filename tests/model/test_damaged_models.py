"""A damaged model runs or is refused; it never ends the process or raises anything else."""

import collections
import random

import numpy as np
import pytest
from mutations import damaged, outcome
from onnx_models import detector, detector_feeds, noise, parse

NESTED = """(float[T, N, 4] x, float[N, 4] first, int64 count, bool flag)
    => (float[N, 4] last, float[?, ?, ?] y, float[?, ?] top) {
    last, stack = Scan(first, x) <num_scan_inputs = 1,
        body = cell (float[N, 4] h, float[N, 4] item) => (float[N, 4] new, float[N, 4] out) {
            joined = Concat<axis = -1>(item, h) z = MatMul(joined, w) new = Tanh(z) out = Neg(new)
        }>
    total, y = Loop(count, flag, last) <body = step (int64 i, bool go, float[N, 4] sum)
        => (bool more, float[N, 4] next, float[N, 4] row) {
            row = Gather(stack, i) next = Add(sum, row) more = Less(i, one)
        }>
    top = If(flag) <then_branch = yes () => (float[?, ?] a) { a, places = TopK(total, two) },
                    else_branch = no () => (float[?, ?] b) { b = Softmax(total) }>
}"""
SHAPES = """(float[N, 2, 6] x, int32[N] lengths) => (float[?, ?, ?] y) {
    padded = Pad<mode = "reflect">(x, pads)
    wide = ConvTranspose<strides = [2]>(padded, kernel)
    pooled = MaxPool<kernel_shape = [3], strides = [2]>(wide)
    cut = Slice(pooled, starts, ends, axes, steps)
    turned = Transpose<perm = [2, 0, 1]>(cut)
    both = LSTM<hidden_size = 3, direction = "bidirectional">(turned, w, r, "", lengths)
    flat = Reshape(both, shape)
    tiled = Tile(flat, repeats)
    y = ReduceMean<axes = [0]>(tiled)
}"""


def originals():
    nested = parse(NESTED, w=noise(8, 4), one=1, two=[2])
    weights = {"kernel": noise(2, 3, 2), "w": noise(2, 12, 3), "r": noise(2, 12, 3)}
    slices = {"starts": [-1], "ends": [0], "axes": [2], "steps": [-2]}

    shapes = parse(
        SHAPES, pads=[0, 0, 1, 0, 0, 2], shape=[0, -1, 3], repeats=[1, 2, 1], **weights, **slices
    )
    given = {"count": np.array(3), "flag": np.array(True)}
    return [
        (detector(), detector_feeds()),
        (nested, {"x": noise(3, 2, 4), "first": noise(2, 4), **given}),
        (shapes, {"x": noise(2, 2, 6), "lengths": np.int32([3, 1])}),
    ]


@pytest.mark.parametrize("rounds", [20, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", ["structure", "bytes", "saved", "saved bytes"])
def test_a_damaged_model_runs_or_is_refused(target, rounds):
    rng, outcomes = random.Random(f"{target} {rounds}"), collections.Counter()
    for original, feeds in originals():
        assert outcome(original, feeds) == "ran"
        for _ in range(rounds):
            precision = rng.choice(["f32", "f32", "bf16", "int8"])
            outcomes[outcome(*damaged(rng, target, original, feeds), precision)] += 1
    assert min(outcomes["ran"], outcomes["refused"]) > 0
