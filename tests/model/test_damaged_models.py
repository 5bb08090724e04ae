"""A damaged model runs or is refused; it never ends the process or raises anything else."""

import collections
import random

import numpy as np
import pytest
import wire_mutations
from mutations import damaged, outcome
from onnx_models import detector, detector_feeds, noise, parse

import rnnprim
from rnnprim._graph import constant, views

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


@pytest.mark.parametrize("rounds", [150, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_file_with_any_field_damaged_is_read_or_refused(rounds, tmp_path):
    rng, outcomes, path = random.Random(rounds), set(), tmp_path / "m.onnx"
    original = wire_mutations.original(tmp_path)
    path.write_bytes(original.SerializeToString())
    assert {result for _, result in wire_mutations.outcomes(path)} == {"read"}
    for _ in range(rounds):
        path.write_bytes(wire_mutations.damaged(rng, original))
        outcomes.update(wire_mutations.outcomes(path))
    assert len(outcomes) == 8  # both, by each of the four readers


def test_an_empty_filler_that_is_fed_pads_with_zeros_and_a_long_one_is_refused():
    text = "(float[2] x, float[?] filler) => (float[?] y) { y = Pad(x, pads, filler) }"
    model, x = rnnprim.Model(parse(text, pads=[1, 1])), np.float32([1, 2])
    assert model.run(None, {"x": x, "filler": np.full(1, 7.0)[:0]})[0].tolist() == [0, 1, 2, 0]
    with pytest.raises(ValueError, match=r"\(Pad\): an array of shape \(2,\) cannot take"):
        model.run(None, {"x": x, "filler": x})


@pytest.mark.parametrize(
    "node, message",
    [
        ("Neg(items)", "is given a sequence where it takes a tensor"),
        ("Add(x, items)", "a sequence"),
        ("Reshape(x, items)", "a sequence"),
        ("Softmax(items)", "cannot take a sequence"),
        ("ConvTranspose<output_shape = [2]>(cube, cube)", r"take float32 \(1, 1, 1, 1\), float32"),
        ("Expand(x, axes)", "16 axes"),
    ],
)
def test_an_operand_that_does_not_fit_is_described(node, message):
    text = f"(float[2] x) => (float[?] y) {{ items = SequenceConstruct(two, two) y = {node} }}"
    proto = parse(text, two=[1, 2], cube=noise(1, 1, 1, 1), axes=[1] * 40)
    with pytest.raises(ValueError, match=f"node 'y' .*{message}"):
        rnnprim.Model(proto).run(None, {"x": noise(2)})


@pytest.mark.parametrize(
    "view, arguments",
    [
        (views.reshape, [(7,)]),
        (views.expand, [(2, 4)]),
        (views.part, [1, 1, 4]),
        (views.select, [0, 2, (), ()]),
        (views.select, [1, 1, (-1,), (3,)]),
        (views.select, [1, 0, (1, 1), (2, 3)]),
    ],
)
def test_no_operator_can_make_a_view_that_reaches_past_its_source(view, arguments):
    with pytest.raises(ValueError, match=r"cannot|do not fit"):
        view(constant(noise(2, 3)), *arguments)
