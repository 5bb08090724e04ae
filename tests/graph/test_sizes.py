"""Sizes: their arithmetic is that of integers in every call that meets the conditions."""

import gc
import operator
import threading
import tracemalloc

import numpy as np
import pytest
from cases import same_bits
from test_engine import compiled, noise

from rnnprim import _graph as graph
from rnnprim._graph import function

each = pytest.mark.parametrize
ARITHMETIC = operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod
COMPARISONS = operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge


def formulas(seed, given):
    """Random arithmetic and choices. They do the same on integers as on sizes."""
    rng, values = np.random.default_rng(seed), list(given)
    for _ in range(14):
        pool = [*values, *rng.integers(-4, 9, 3).tolist()]
        a, b, c = (pool[index] for index in rng.integers(len(pool), size=3))
        kind, which = rng.integers(9), rng.integers(30)
        if kind < 5:
            is_division = ARITHMETIC[kind] in (operator.floordiv, operator.mod)
            made = ARITHMETIC[kind](a, b) if not is_division or b else a * b
        elif kind < 7:
            made = (graph.largest, graph.smallest)[kind - 5](a, b)
        elif kind == 7:
            made = c if COMPARISONS[which % 6](a, b) else -c
        else:
            made = a * b // b if b else abs(a)
        values.append(made if abs(made) < 2**20 else made % 1000)
    return values


@each("first", range(0, 200, 50))
def test_a_plan_computes_what_python_would_from_any_sizes(first):
    shared = 0
    for seed in range(first, first + 50):

        def trace(x, fed, seed=seed):
            values = formulas(seed, [*x.shape, *graph.sizes_of(fed)])
            return [graph.listed(tuple(values), (len(values),))]

        call = graph.Function(trace, {"x": np.float32, "fed": np.int64}, is_open=lambda i, _: not i)
        for *shape, fed in np.random.default_rng(seed).integers([0, 0, -9], 30, (12, 3)).tolist():
            (got,) = call([np.zeros(shape, np.float32), [fed]])
            assert got.tolist() == formulas(seed, [*shape, fed]), seed
        shared += 12 - call.plans_made
    assert shared > 200


def test_a_thousand_lengths_take_a_few_plans_and_no_more_memory():
    call = compiled(lambda x: [np.tanh(x[1:] @ noise(3, 5)).T[:, ::2]], noise(1))
    for length in 1, 2, 3, 4, 5, 40, 1000:
        call([noise(length, 3)])
    made = call.plans_made
    tracemalloc.start()
    try:
        for length in range(1, 1001):
            assert call([np.zeros((length, 3), "f")])[0].shape == (5, length // 2)
        assert tracemalloc.get_traced_memory()[0] < 10_000
    finally:
        tracemalloc.stop()
    assert call.plans_made == made <= 7


def test_axes_that_are_equal_at_first_may_differ_later():
    call = compiled(lambda x, y: [x[:, None] * y], noise(1), noise(1))
    for rows, columns in (4, 4), (4, 6), (5, 5), (7, 3):
        x, y = noise(rows), noise(columns, seed=1)
        assert same_bits(call([x, y]), np.outer(x, y))
    assert call.plans_made == 2


def test_int_pins_a_size():
    call = compiled(lambda x: [x * float(len(x))], noise(1))
    for length in 3, 4, 3:
        assert call([np.ones(length, "f")])[0].tolist() == [length] * length
    assert call.plans_made == 2


def test_shapes_from_data_need_no_plan_for_each_value():
    def trace(x):
        places = graph.nonzero(x > 0)
        (last,) = graph.sizes_of(np.max(places))
        return [np.take(x, places, 0), x[:last]]

    call = compiled(trace, noise(1))
    for seed in range(30):
        x = noise(50, seed=seed)
        assert same_bits(call([x]), [x[x > 0], x[: np.flatnonzero(x > 0)[-1]]])
    assert call.plans_made <= 3


def test_a_python_function_may_give_any_shapes_and_raise():
    def unique(arrays):
        if (arrays[0] < 0).any():
            raise KeyError("negative")
        return [np.unique(arrays[0])]

    call = compiled(lambda x: [graph.call(unique, [x * 2])[0] + 1], np.array(0))
    for values in [3, 1, 3], [5, 4, 3, 3, 2], [7, 7]:
        assert call([values])[0].tolist() == sorted({2 * value + 1 for value in values})
    with pytest.raises(KeyError, match="negative"):
        call([[1, -1, 2]])


def test_sizes_past_64_bits_are_refused():
    call = compiled(lambda n: [graph.arange(graph.sizes_of(n)[0] * 2**40)], np.array(0))
    assert call([0])[0].size == 0
    with pytest.raises(ValueError, match=r"too large|limit"):
        call([2**40])


@each("limit", ["MOST_PLANS", "MOST_BYTES"])
def test_the_plans_that_were_used_longest_ago_go(monkeypatch, limit):
    monkeypatch.setattr(function, limit, function.FEWEST_PLANS)
    call = compiled(lambda x: [x + graph.known(x)], noise(1))
    for value in range(20):
        assert call([[value]])[0] == 2 * value
        assert call([[0]])[0] == 0  # in use, so it stays
    assert (call.plans_made, len(call._programs)) == (20, function.FEWEST_PLANS)


def test_plans_share_their_weights():
    weights = noise(40, 40)
    call = compiled(lambda x: [x @ (graph.constant(weights).T * 2)], weights)
    for rows in 1, 2, 500:
        call([noise(rows, 40)])
    gc.collect()
    assert len(call._programs) == 3
    assert len({id(program.plan.constants[0]) for program in call._programs}) == 1


def test_a_plan_serves_a_thread_while_another_is_in_it():
    inside, done, results = threading.Event(), threading.Event(), []

    def wait(arrays):
        if len(arrays[0]) == 5:
            inside.set()
            done.wait(60)
        return arrays

    call = compiled(lambda x: [graph.call(wait, [-x])[0] * x], noise(1))
    call([noise(3)])
    thread = threading.Thread(target=lambda: results.extend(call([noise(5)])))
    thread.start()
    assert inside.wait(60)
    results += call([noise(4)])
    done.set()
    thread.join()
    assert same_bits(results, [-noise(4) * noise(4), -noise(5) * noise(5)])
    assert call.plans_made == 1
