"""The work and the memory of a model grow no faster than its nodes. Work is counted, not timed."""

import gc
import itertools
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from onnx_models import assert_close, assert_matches, noise, parse, session

import rnnprim
from bench.scaling import GRAPHS, graph_of


def cost(action):
    """The calls that Python makes, the most memory that it holds, and the result."""
    calls = itertools.count()
    gc.collect()  # or a dead model would lend its small constants
    tracemalloc.start()
    sys.setprofile(lambda *_: next(calls))
    try:
        result = action()
        return next(calls), tracemalloc.get_traced_memory()[1], result
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("kind", GRAPHS)
def test_four_times_the_nodes_cost_about_four_times_as_much(kind):
    def measure(links):
        data, feeds = graph_of(kind, links)
        *spent, results = cost(
            lambda: pickle.loads(pickle.dumps(rnnprim.Model(data))).run(None, feeds)
        )
        assert_close(results, session(data).run(None, feeds), 1e-3)
        return np.array(spent)

    measure(1)  # for the imports
    calls, memory = measure(280) / measure(70)
    assert calls < 4.6
    assert memory < 6  # Python's tables grow in jumps


def test_a_chain_of_joins_may_be_thousands_long():
    data, feeds = graph_of("joins", 2000)
    (y,) = rnnprim.Model(data).run(None, feeds)
    np.testing.assert_array_equal(y, np.concatenate([feeds["x"], *[-feeds["x"]] * 2000]))


def test_a_loop_may_fill_a_sequence_with_thousands_of_steps():
    text = """(float[T, 2] x, int64 count) => (float[?, 2] y) {
        none = SequenceEmpty()
        all = Loop(count, "", none) <body = step (int64 i, bool go, seq(float[2]) old)
            => (bool more, seq(float[2]) new) {
                more = Identity(go) row = Gather(x, i) new = SequenceInsert(old, row)
            }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
    }"""
    assert_matches(parse(text), {"x": noise(1500, 2), "count": np.array(1500)})


def test_an_output_is_found_without_a_search_through_the_others():
    compared = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(other)
            return str.__eq__(self, other)

    data, feeds = graph_of("outputs", 200)
    model = rnnprim.Model(data)
    assert len(model.run([Name(port.name) for port in model.get_outputs()], feeds)) == 201
    assert len(compared) < 10 * 200
