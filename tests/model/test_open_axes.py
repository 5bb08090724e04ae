"""One model meets many sizes: it is right, with few plans and the bits of a fresh model."""

import gc
import sys

import numpy as np
import pytest
from cases import same_bits
from onnx_models import assert_close, detector, detector_feeds, noise, parse, seeds, session
from open_graphs import LAYERS, edge_calls, open_graph

import rnnprim

each = pytest.mark.parametrize
each_layer = each("layer", LAYERS, ids=lambda layer: layer.__name__)


def assert_right_at_every_size(proto, feeds, calls, fresh_every=3):
    model, theirs = rnnprim.Model(proto), session(proto)
    for index, call in enumerate(calls):
        results = model.run(None, given := feeds(call))
        assert_close(results, theirs.run(None, given), 1e-4)
        if index % fresh_every == 1 % fresh_every:
            assert same_bits(results, rnnprim.Model(proto).run(None, given)), call


def long_calls(count):
    """Distinct sizes, past those at which a layer is a special case."""
    rng = np.random.default_rng(0)
    steps, others = (rng.permutation(np.arange(42, 42 + count)).tolist() for _ in range(2))
    return list(zip(rng.integers(2, 6, count).tolist(), steps, others, strict=True))


def plans_after(model, feeds, calls):
    for call in calls:
        model.run(None, feeds(call))
    return model._whole.plans_made


@seeds(3, 12)
@each_layer
def test_each_layer_is_right_at_the_edges_of_vectors_and_tiles(layer, seed):
    calls = edge_calls(seed, 10, with_zeros=False)
    assert_right_at_every_size(*open_graph(seed, calls, [layer], 1), calls)


@seeds(40, 400)
def test_random_graphs_are_right_on_shuffled_sizes(seed):
    calls = edge_calls(seed, 12, with_zeros=seed % 3 == 0)
    assert_right_at_every_size(*open_graph(seed, calls), calls)


@seeds(4, 30)
def test_random_graphs_give_a_fresh_models_bits_on_every_isa(isa, seed):
    calls = edge_calls(seed, 8, with_zeros=False)
    assert_right_at_every_size(*open_graph(1000 + seed, calls), calls, fresh_every=1)


@seeds(2, 8)
@each_layer
def test_no_layer_needs_a_plan_for_each_size(layer, seed):
    proto, feeds = open_graph(seed, calls := long_calls(40), [layer], 1)
    assert plans_after(rnnprim.Model(proto), feeds, calls) <= 6


@seeds(8, 60)
def test_plans_stay_few_as_new_sizes_come(seed):
    proto, feeds = open_graph(seed, calls := long_calls(120))
    model = rnnprim.Model(proto)
    early, late = plans_after(model, feeds, calls[:60]), plans_after(model, feeds, calls[60:])
    assert early <= 20 and late - early <= 5
    assert plans_after(model, feeds, calls) == late


TAGGER = """(float[T, N, 4] x, float[1, N, 12] h) => (float[T, N, 3] y, float[1, N, 12] next) {
    steps, next = GRU<hidden_size = 12>(x, w, r, "", "", h)
    shape = Shape(x)
    lead = Slice(shape, zero, two)
    wanted = Concat<axis = 0>(lead, rest)
    rows = Reshape(steps, wanted)
    scores = MatMul(rows, dense)
    y = Softmax(scores)
}"""


def tagger():
    weights = {"w": noise(1, 36, 4), "r": noise(1, 36, 12, scale=0.3), "dense": noise(12, 3)}
    return rnnprim.Model(parse(TAGGER, **weights, zero=[0], two=[2], rest=[-1]))


def test_memory_does_not_grow_with_the_sizes_seen():
    model, x, h = tagger(), noise(150, 20, 4), noise(1, 20, 12)
    calls = [(steps, rows) for steps in range(1, 151) for rows in range(1, 21)]
    readings = []
    for part in np.split(np.random.default_rng(0).permutation(calls), 3):
        for steps, rows in part:
            model.run(None, {"x": x[:steps, :rows], "h": h[:, :rows]})
        plans = model._whole.plans_made
        gc.collect()
        readings.append((sys.getallocatedblocks(), plans))
    (early_blocks, early_plans), _, (blocks, plans) = readings
    assert plans <= 12
    assert blocks - early_blocks < 300 + 2000 * (plans - early_plans)


def test_a_stream_takes_chunks_of_any_length(isa):
    model, x, h = tagger(), noise(820, 3, 4), noise(1, 3, 12)
    whole, last = tagger().run(None, {"x": x, "h": h})
    stream, lengths = model.stream({"h": "next"}, h=h), np.random.default_rng(0).permutation(40) + 1
    parts = [stream.step(x=chunk)[0] for chunk in np.split(x, np.cumsum(lengths)[:-1])]
    assert same_bits([np.concatenate(parts), stream.state["h"]], [whole, last])
    assert model._whole.plans_made <= 6


def test_streams_of_different_batches_take_turns_on_one_model():
    model, theirs = rnnprim.Model(detector()), session(detector())
    feeds = [detector_feeds(rows) for rows in range(1, 31)]
    streams = [model.stream({"h": "next"}, h=each["h"], gain=each["gain"]) for each in feeds]
    for _ in range(3):
        for stream, given in zip(streams, feeds, strict=True):
            y, given["h"] = theirs.run(None, given)
            assert_close([*stream.step(x=given["x"]), stream.state["h"]], [y, given["h"]])
    assert model._whole.plans_made <= 8


def test_a_streams_state_may_grow_at_every_step():
    text = """(float[1, 8] x, float[T, 8] cache) => (float[1, 8] y, float[?, 8] longer) {
        longer = Concat<axis = 0>(cache, x)
        scores = Gemm<transB = 1>(x, longer)
        weights = Softmax(scores)
        y = MatMul(weights, longer)
    }"""
    model, theirs, cache = rnnprim.Model(parse(text)), session(parse(text)), noise(0, 8)
    stream = model.stream({"cache": "longer"}, cache=cache)
    for x in noise(70, 1, 8, scale=0.4):
        y, cache = theirs.run(None, {"x": x, "cache": cache})
        assert_close(stream.step(x=x), [y])
    assert same_bits(stream.state["cache"], cache)
    assert model._whole.plans_made <= 10


def test_sizes_that_were_equal_may_differ_broadcast_or_clash():
    model = rnnprim.Model(parse("(float[A] a, float[B] b) => (float[?] y) { y = Sub(a, b) }"))
    for first, second in (4, 4), (4, 1), (1, 6), (1, 1), (0, 1), (9, 9):
        a, b = noise(first), noise(second, seed=1)
        assert same_bits(model.run(None, {"a": a, "b": b}), [a - b])
    with pytest.raises(ValueError, match=r"\(9,\).*\(5,\)"):
        model.run(None, {"a": noise(9), "b": noise(5)})


@each(
    "nodes, good, bad",
    [
        ("y = Reshape(x, pairs)", (6, 10, 2), 7),
        ("y = Gather(x, five)", (9, 6, 30), 5),
        ("y = Squeeze(x, zero)", (1, 1), 2),
        ("y, at = TopK(x, five)", (9, 5, 30), 4),
        ("y, rest = Split(x, parts)", (7, 7), 8),
    ],
)
def test_a_size_that_does_not_fit_raises_also_after_some_that_do(nodes, good, bad):
    constants = {"pairs": [-1, 2], "five": [5], "zero": [0], "parts": [3, 4]}
    proto = parse(f"(float[T] x) => (y) {{ {nodes} }}", **constants)
    model, theirs = rnnprim.Model(proto), session(proto)
    for size in good:
        assert_close(model.run(None, {"x": noise(size)}), theirs.run(None, {"x": noise(size)}))
        with pytest.raises(ValueError, match=str(bad)):
            model.run(None, {"x": noise(bad)})
