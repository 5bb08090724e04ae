"""Odd, deep and wide graphs give NumPy's results, and are planned in linear time."""

import sys

import numpy as np
import pytest
from cases import error
from random_graphs import check_seed, plain_loop
from test_engine import check, compiled, noise, run

import rnnprim
from rnnprim import _graph as graph
from rnnprim._graph import loops, planner

each = pytest.mark.parametrize


@each("count", [15, pytest.param(120, marks=pytest.mark.slow)])
def test_random_functions_are_exact(count, isa, monkeypatch):
    first, exact = count * rnnprim.isa.available().index(isa), 0
    for seed in range(first, first + count):
        rnnprim.set_num_threads(1 + seed % 3)
        with monkeypatch.context() as patch:
            if seed % 2:  # so that short loops are cut into chunks, with a rest
                patch.setattr(loops, "_CHUNK_FLOATS", 4)
                patch.setattr(loops, "_CHUNK_ROWS", 2)
                patch.setattr(loops, "_SMALL_FLOATS", 2048 * (seed % 4 == 1))
            exact += check_seed(seed, 300_000 if seed % 50 == 49 else 4000)
    assert exact > 0.8 * count


def test_booleans_and_narrow_integers_follow_numpy():
    def function(x, flags, small):
        folded = np.uint8([3, 200]) if isinstance(x, np.ndarray) else graph.constant(small_values)
        return [
            (flags + flags) * x,
            *(fold(part, 0) for fold in (np.any, np.all) for part in (x, x[:0])),
            np.sum(flags[:0], 0),
            small % np.uint8(201),
            x @ noise(2, 2) - folded,
            x @ noise(2, 2) + folded + folded,
        ]

    small_values = np.uint8([3, 200])
    check(function, np.float32([[-2, 0], [-3, 5]]), np.array([True, False]), small_values)
    with pytest.raises(ValueError, match="cannot be multiplied"):
        run(lambda x: [x[:, :1] @ x], np.ones((2, 2), int))


def test_an_integer_zero_has_no_sign():
    assert run(lambda x: [1 / (-x).astype(np.float32)], np.array(0)) == [np.inf]


def test_scattered_integers_wrap_in_their_type():
    for operation, table, updates in [
        ("add", np.array([2**62, 0]), [-7, 2**62 + 8]),
        ("add", np.array([True]), [True]),
        ("add", np.int8([100]), [100]),
        ("multiply", np.int32([70_001]), [70_001]),
        ("maximum", np.uint64([5]), [2**63 + 1, 7]),
    ]:
        places, updates = [0] * len(updates), np.array(updates, table.dtype)
        (got,) = run(lambda x, new: [graph.scatter(x, places, new, operation)], table, updates)  # noqa: B023
        getattr(np, operation).at(table, places, updates)
        np.testing.assert_array_equal(got, table, strict=True)


def test_a_small_constant_is_not_changed_through_another_graph():
    theirs = np.float32([1.5, 2.5, 77])
    _alive = graph.constant(theirs)
    theirs[0] = 0
    assert run(lambda x: [x + np.float32([1.5, 2.5, 77])], np.zeros(3, "f"))[0][0] == 1.5


def test_a_constant_that_two_threads_lay_out_at_once_serves_both(monkeypatch):
    weights, plain = graph.constant(noise(50)), planner._in_memory
    first, second = (compiled(lambda x: [x + weights], noise(50)) for _ in range(2))

    def overtaken(tensor):
        monkeypatch.undo()
        second([noise(50)])
        overtaken.memory = tensor.kept["memory"]
        return plain(tensor)

    monkeypatch.setattr(planner, "_in_memory", overtaken)
    assert np.array_equal(first([noise(50)]), [2 * noise(50)])
    assert weights.kept["memory"] is overtaken.memory


def nested(loop, inner_items, weights_of, x, h, w):
    """The inner loop's product leaves it, with its weights packed, and meets the outer one."""

    def outer(states, items):
        (h,), (x,), weights = states, items, weights_of(w, items[0])
        rows = inner_items(x, h)
        _, (products,), _ = loop(lambda _, row: ([], [row[0] @ weights], []), [], [rows], 3)
        return [np.tanh(h + x)], [products], []

    return loop(outer, [h], [x], len(x))[1]


@each("weights_of", [lambda w, _: w, lambda w, x: w * x[0, 0]])
@each("inner_items", [lambda *parts: np.concatenate(parts, -1), lambda x, h: np.tanh(x @ h.T @ h)])
def test_weights_that_an_inner_loop_packed_survive_the_outer_loops_rewrites(
    inner_items, weights_of
):
    x, h = noise(5, 3, 1, 4)[:, :, 0], noise(3, 4)
    w = noise(inner_items(x[0], h).shape[-1], 20)
    got = run(lambda *given: nested(graph.loop, inner_items, weights_of, *given), x, h, w)
    assert error(got, nested(plain_loop, inner_items, weights_of, x, h, w)) < 1e-5


def test_a_fixed_table_may_also_be_a_loops_output():
    def function(loop, table, indices):
        return loop(lambda _, i: ([], [table, np.take(table, i[0], 0)], []), [], [indices], 3)[1]

    given = noise(4, 2), np.array([3, 0, 1])
    assert (
        error(run(lambda *x: function(graph.loop, *x), *given), function(plain_loop, *given)) == 0
    )


def test_a_conditional_loop_passes_on_only_the_rows_that_it_reached():
    def function(x):
        def body(states, items):
            return [items[0] < 2], items, []

        return graph.loop(body, [True], [x], 4, conditional=True)[1]

    assert run(function, np.float32([1, 2, 3, 4]))[0].tolist() == [1, 2]


def test_a_product_may_have_very_many_constant_matrices():
    check(lambda x: [x @ noise(20_000, 1, 2)], noise(3, 1))
    with pytest.raises(ValueError, match="16384 matrices"):
        run(lambda x: [graph.matmul(x, noise(20_000, 1, 2), "int8")], noise(3, 1))


def turned(x, count):
    y = np.tanh(x)
    for _ in range(count):
        y = y.T.reshape(2, 3)
    return [y[1], y]


def framed(x, count):
    y = np.tanh(x)
    for step in range(count):
        y = np.concatenate([y[None], y[None]], 0).reshape(4, 3)[1:3] if step % 2 else y[::-1]
    z = np.tanh(x)
    for step in range(count // 4):
        z = np.pad(z, [(step % 2, 0), (0, 1 - step % 2)])
    return [y, z[1:, 1:]]


def stacked(x, count):
    whole = np.stack([x * float(step) for step in range(count)])
    return [np.concatenate([whole[step] + 1 for step in reversed(range(count))])]


def summed(x, count):
    halves = [sum(x * float(i) @ noise(3, 3, seed=s) for i in range(count // 2)) for s in (1, 2)]
    return [halves[0] + halves[1]]


def remembered(x, count):
    values = [x]
    for _ in range(count):
        values.append(np.tanh(values[-1].T))
    for value in values[-2::-1]:
        values[-1] = values[-1].T + value
    return values[-1:]


@pytest.mark.slow
@each("function", [turned, framed, stacked, summed, remembered])
def test_planning_takes_linear_work_and_no_deep_recursion(function):
    def calls(count):
        counted = []
        sys.setprofile(lambda *_: counted.append(0))
        try:
            check(lambda x: function(x, count), noise(2, 3), bound=1e-4)
        finally:
            sys.setprofile(None)
        return len(counted)

    assert calls(600) < 4.5 * calls(150)
