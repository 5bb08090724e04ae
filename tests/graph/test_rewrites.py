"""Each rewrite takes the cases that it is for, and passes over their neighbours."""

import numpy as np
import pytest
from cases import error
from random_graphs import plain_loop
from test_engine import compiled, noise, run, steps

from rnnprim import _graph as graph
from rnnprim._graph import primitives
from rnnprim._graph.loops import summands_of
from rnnprim._graph.subnormals import delicate


def each(cases):
    return pytest.mark.parametrize("name", cases)


def assert_right(function, *arrays):
    want = function(*(a.astype(np.float64) if a.dtype.kind == "f" else a for a in arrays))
    assert error(run(function, *arrays), want) < 1e-5


# Every axis has one length, so that a vector also fits the axes that it is not meant for.
X, OTHER = noise(4, 4, 4), noise(4, 4, 4, seed=1)
W, U, BIAS, SCALE = noise(4, 4), noise(4, 4, seed=1), noise(4), noise(4, seed=1)
# A function of x and y, and how many maps it leaves beside its products.
SUMS_AND_SCALES = {
    "bias": (lambda x, y: x @ W + BIAS, 0),
    "bias subtracted": (lambda x, y: x @ W - BIAS, 0),
    "subtracted from a bias": (lambda x, y: BIAS - x @ W, 1),
    "two biases": (lambda x, y: x @ W + BIAS + SCALE, 0),
    "fed addend": (lambda x, y: y + x @ W, 0),
    "chain of products": (lambda x, y: (x @ W + BIAS) + y @ U, 0),
    "addend of more axes": (lambda x, y: x[0] @ W + y, 1),
    "one scale": (lambda x, y: x @ W * 3, 0),
    "scale of columns": (lambda x, y: x @ W * SCALE, 0),
    "scale after a bias": (lambda x, y: (x @ W + BIAS) * SCALE + BIAS, 0),
    "scale after a fed addend": (lambda x, y: (x @ W + y) * SCALE, 1),
    "scale of rows": (lambda x, y: x @ W * SCALE[:, None], 1),
    "scale of matrices": (lambda x, y: x @ W * SCALE[:, None, None], 1),
    "scale of elements": (lambda x, y: x @ W * U, 1),
    "fed scale": (lambda x, y: x @ W * y[0, 0], 1),
    "scale of fed weights": (lambda x, y: x @ y * SCALE, 1),
    "scale through a transpose": (
        lambda x, y: (x @ W).transpose(2, 0, 1) * SCALE[:, None, None],
        0,
    ),
    "bias through a transpose": (lambda x, y: (x @ W).transpose(1, 2, 0) + BIAS, 0),
    "bias through a reshape": (lambda x, y: (x @ W).reshape(16, 4) + BIAS, 0),
    "bias across a reshape": (lambda x, y: (x @ W).reshape(4, 16) + U.reshape(16), 1),
    "bias through new axes": (lambda x, y: (x @ W)[:, None] + BIAS[:, None], 0),
    "product with two readers": (lambda x, y: (z := x @ W) * SCALE + np.tanh(z), 1),
}


@each(SUMS_AND_SCALES)
def test_sums_and_constant_scales_of_columns_move_into_a_product(name):
    formula, maps = SUMS_AND_SCALES[name]
    assert_right(function := lambda x, y: [formula(x, y)], X, OTHER)
    found = steps(function, X, OTHER)
    assert (found.count("map"), found.count("product")) == (maps, 2 if "chain" in name else 1)


@pytest.mark.parametrize("factor", [1e30, 1e-30])
def test_no_scale_takes_weights_out_of_range(factor):
    x, weights = X / np.float32(factor) * 1e-5 if factor > 1 else X * 1e30, W * np.float32(factor)
    assert_right(lambda x: [x @ weights * np.float32(factor)], np.float32(x))


def test_a_scale_does_not_move_into_fed_weights_or_past_a_fed_addend():
    assert steps(lambda x, y: [x @ y * SCALE], X, OTHER)[-1] == "map"
    assert steps(lambda x, y: [(x @ W + y) * SCALE], X, OTHER)[-1] == "map"


def test_sealed_weights_take_no_sum():
    weights = graph.sealed(graph.constant(W.copy() * 2))
    assert steps(lambda x: [x @ weights + BIAS], X) == ["product", "map"]


ROWS = {
    "the last": (lambda x, y: (x @ W + BIAS)[:, -1:], (4, 1, 4)),
    "every other": (lambda x, y: (x @ W)[1::2], (2, 4, 4)),
    "columns": (lambda x, y: (x @ W)[..., 1:], (4, 4, 4)),
    "of a sum": (lambda x, y: (x @ W + y)[1:], (4, 4, 4)),
    "of several matrices": (lambda x, y: (x @ y)[1:], (4, 4, 4)),
}


@each(ROWS)
def test_a_product_computes_only_the_rows_that_are_read(name):
    formula, rows = ROWS[name]
    assert_right(function := lambda x, y: [formula(x, y)], X, OTHER)
    fixed = graph.Function(function, dict.fromkeys("xy", np.float32), is_open=lambda *_: False)
    assert any(step.startswith(f"product {rows}") for step, *_ in fixed.profile([X, OTHER]))


def swish(x, slope=1 / 6, offset=0.5, low=0, high=1):
    return x * np.minimum(np.maximum(x * slope + offset, low), high)


SWISHES = {
    "plain": (swish, True),
    "other line": (lambda x: swish(x, 0.2, 0.3), True),
    "by six": (lambda x: x * np.minimum(np.maximum(x + 3, 0), 6) / 6, True),
    "gate by six": (lambda x: np.minimum(np.maximum(3 + x, 0), 6) / 6 * x, True),
    "by five": (lambda x: x * np.minimum(np.maximum(x + 3, 0), 6) / 5, False),
    "six by it": (lambda x: 6 / (x * np.minimum(np.maximum(x + 30, 0), 6)), False),
    "other floor": (lambda x: swish(x, low=0.2), False),
    "negative ceiling": (lambda x: swish(x, high=-1) * -1, False),
    "other gate": (lambda x: x * np.minimum(np.maximum(np.abs(x) + 0.5, 0), 1), False),
}


@each(SWISHES)
def test_a_hard_swish_that_is_spelt_out_becomes_one_instruction(name):
    formula, is_found = SWISHES[name]
    assert_right(lambda x: [formula(x)], 4 * X)
    (y,) = graph.simplify([formula(graph.placeholder("x", (3,)))])
    assert (y.params == "hard_swish") == is_found


ZERO = np.zeros((), np.float32)
# A term of x, of its outer product g, and of the fixed w; and whether it is linear in those two.
TERMS = {
    "sum": (lambda x, g, w: x + g, True),
    "difference": (lambda x, g, w: x - g, True),
    "view": (lambda x, g, w: x.T[1:], True),
    "join": (lambda x, g, w: np.pad(x, [(0, 1), (0, 0)]), True),
    "factor": (lambda x, g, w: w * x, True),
    "divisor": (lambda x, g, w: x / w, True),
    "mask": (lambda x, g, w: np.where(w > 0, x, ZERO), True),
    "product of a gradient": (lambda x, g, w: (g * 2) @ w, True),
    "rows of a gradient": (lambda x, g, w: np.sum(g, 0), True),
    "offset": (lambda x, g, w: x + w, False),
    "join with ones": (lambda x, g, w: np.pad(x, [(0, 1), (0, 0)], constant_values=1), False),
    "square": (lambda x, g, w: x * g, False),
    "dividend": (lambda x, g, w: w / np.exp(x), False),
    "changing mask": (lambda x, g, w: np.where(x > 0, g, ZERO), False),
    "mask with a filler": (lambda x, g, w: np.where(w > 0, x, w), False),
    "maximum of a gradient": (lambda x, g, w: np.max(g, 0), False),
    "product of an item": (lambda x, g, w: x @ w, False),
    "factor that grows it": (lambda x, g, w: x * w[:, None], False),
    "product with an addend": (lambda x, g, w: graph.simplify([g @ w + w])[0], False),
}


@each(TERMS)
def test_a_loop_sums_first_only_what_a_term_is_linear_in(name):
    formula, is_linear = TERMS[name]
    w, x = graph.placeholder("w", (4, 4)), graph.placeholder("x", (4, 4))
    term = formula(x, g := x.T @ x, w)
    summands = summands_of([term], [x])
    assert summands and set(summands) <= ({x, g} if is_linear else {term})

    def total(loop, x, w):
        def body(_, items):
            return [], [], [formula(items[0], items[0].T @ items[0], w)]

        return loop(body, [], [x], len(x))[2]

    if "addend" not in name:
        want = total(plain_loop, X.astype(np.float64), W.astype(np.float64))
        assert error(run(lambda *arrays: total(graph.loop, *arrays), X, W), want) < 1e-5


def test_a_term_that_never_changes_may_be_a_factor_of_another():
    def totals(loop, x, w):
        return loop(lambda _, items: ([], [], [w, w * items[0]]), [], [x], len(x))[2]

    assert error(run(lambda *x: totals(graph.loop, *x), X, W), totals(plain_loop, X, W)) < 1e-5


def test_a_sum_does_not_draw_the_product_with_an_item_into_the_loop():
    def function(x):
        def body(states, items):
            return (new := [np.tanh(items[0] @ W + states[0])]), new, []

        return graph.loop(body, [x[0]], [x], len(x))[1]

    assert compiled(function, X).profile([X])[0][0].startswith(f"product {X.shape}")


# A condition on the step t and a fed n, and the steps that it allows for n = 7.
CONDITIONS = {
    "less": (lambda t, n: t + 1 < n, 7),
    "at most": (lambda t, n: t <= n, 9),
    "by threes": (lambda t, n: 3 * t < n, 4),
    "downwards": (lambda t, n: n - t > 2, 6),
    "negated": (lambda t, n: ~(t >= n), 8),
    "negated strictly": (lambda t, n: ~(t > n), 9),
    "unequal": (lambda t, n: t != n, 8),
    "both": (lambda t, n: (t < n) & (t < 3), 4),
    "neither": (lambda t, n: ~((t == n) | (t > 9)), 8),
    "false at once": (lambda t, n: t < -n, 1),
    "either": (lambda t, n: (t < n) | (t < 3), None),
    "never met": (lambda t, n: t != -n, None),
    "stepped over": (lambda t, n: 2 * t != n, None),
    "rising": (lambda t, n: t > n, None),
    "square": (lambda t, n: t * (t + 1) < n, None),
    "wrapping": (lambda t, n: t.astype(np.int8).astype(np.int64) < 30 * n, None),
}


@each(CONDITIONS)
def test_a_condition_on_the_step_becomes_a_count(name):
    condition, count = CONDITIONS[name]

    def function(n):
        t = graph.placeholder("", (), np.int64)
        found = graph.steps_until_false(condition(t, n), t, [])
        return [graph.constant(-1 if found is None else found)]

    assert run(function, np.array(7)) == [count or -1]


PATHS = {
    "logarithm": (np.log, True),
    "divisor": (lambda z: 1 / z, True),
    "power": (lambda z: z**0.3, True),
    "through a view and a factor": (lambda z: np.log(z.T * 2), True),
    "past too small an epsilon": (lambda z: np.log(z + np.float32(1e-45)), True),
    "dividend": (lambda z: z / 3, False),
    "past an epsilon": (lambda z: np.log(z + 1e-9), False),
    "past a floor": (lambda z: 1 / np.sqrt(np.maximum(z, 1e-9)), False),
    "past a floor below zero": (lambda z: np.log(np.maximum(z, -1)), True),
    "past an exponential": (lambda z: np.log(np.exp(z)), False),
}


@each(PATHS)
def test_a_product_keeps_subnormals_only_where_one_could_become_infinite(name):
    formula, is_kept = PATHS[name]
    z = graph.placeholder("x", (4, 4)) @ W
    assert (z in delicate([formula(z)])) == is_kept


def test_a_slice_of_an_item_leaves_the_loop():
    def function(loop, x):
        def body(states, items):
            return (new := [states[0] / 2 + np.tanh(items[0][1:3])]), new, []

        return loop(body, [x[0, :2]], [x], len(x))[1]

    assert error(run(lambda x: function(graph.loop, x), X), function(plain_loop, X)) < 1e-6


def padded(rows, filler):
    return np.pad(rows, [(0, 0), (1, 0), (0, 0)], constant_values=filler)


# What stands between the rows of a table and a product, and whether it may move into the table.
LOOKUPS = {
    "zeros": (lambda rows: padded(rows, 0), True),
    "ones": (lambda rows: padded(rows, 1), False),
    "a vector": (lambda rows: rows + noise(16), True),
    "a vector for each place": (lambda rows: rows + noise(3, 16), False),
    "a factor for each place": (lambda rows: rows * noise(3, 1), False),
    "pairs of rows": (lambda rows: rows.reshape(3, 32), True),
    "rows and a half": (lambda rows: rows.reshape(4, 24), False),
}


@each(LOOKUPS)
def test_only_work_that_is_the_same_for_each_row_moves_into_a_table(name):
    between, is_moved = LOOKUPS[name]

    def function(ids):
        table = noise(9, 16) if isinstance(ids, np.ndarray) else graph.constant(noise(9, 16))
        rows = between(np.take(table, ids, 0))
        return [rows @ noise(rows.shape[-1], 20)]

    assert_right(function, ids := np.array([[1, -2, 8], [0, 3, 3]]))
    fixed = graph.Function(function, {"ids": np.int64}, is_open=lambda *_: False)
    assert any(step.startswith("product") for step, *_ in fixed.profile([ids])) != is_moved


def test_a_product_with_a_table_keeps_an_addend_that_it_has_taken():
    def function(ids, y):
        rows = np.take(graph.constant(W), ids, 0)
        return graph.simplify([primitives.product(rows, graph.constant(U), y)])

    ids = np.array([3, 0, 1, 1])
    assert error(run(function, ids, W), [W[ids] @ U + W]) < 1e-5


@pytest.mark.parametrize("is_wanted", [False, True])
def test_pairs_go_row_by_row_along_any_axis_unless_they_are_wanted(is_wanted):
    def function(q, k):
        pairs = np.tanh(q[:, :, :, None] + k[:, :, None])
        return [np.sum(pairs, -1), pairs] if is_wanted else [np.sum(pairs, -1)]

    assert_right(function, *(arrays := (noise(2, 3, 30, 32), noise(2, 3, 40, 32))))
    names = [step for step, *_ in compiled(function, *arrays).profile(arrays)]
    assert [name for name in names if "reduce" in name] == [
        f"reduce {(2, 3, 30, 40, 32) if is_wanted else (2, 3, 40, 32)}"
    ]
