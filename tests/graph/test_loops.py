"""A loop gives the plain loop's results, with only what the state needs left inside it."""

import signal

import numpy as np
import pytest
from cases import error, same_bits
from random_graphs import plain_loop
from test_engine import compiled, noise, run

from rnnprim import _graph as graph

each = pytest.mark.parametrize


def cell(loop, reverse, x, h, weights):
    """It has each kind of work that can leave the loop, forward and backward."""

    def body(states, items):
        (h,), (x,), inputs = states, items, items[0].shape[1]
        joined = np.concatenate([np.tanh(x), h], -1)
        z = np.tanh(joined @ weights + weights[0])
        back = z @ weights.T
        new = back[:, inputs:] - np.mean(h, -1, keepdims=True) / 4
        terms = [(z.T @ joined).T * 2, np.sum(z, 0) + np.sum(z * z, 0), x]
        return [new], [new, back[:, :inputs], h, np.exp(x), weights[1]], terms

    return [value for part in loop(body, [h], [x], len(x), reverse=reverse) for value in part]


def arrays(steps, rows, width):
    return noise(steps, rows, 5), noise(rows, width), noise(5 + width, width) / (2 * width**0.5)


@each("reverse", [False, True])
@each("sizes", [(1, 1, 3), (7, 2, 16), (997, 1, 40), (37, 33, 70), (24, 64, 48)], ids=str)
def test_states_outputs_and_sums_are_those_of_the_plain_loop(sizes, reverse, isa):
    given = arrays(*sizes)
    want = cell(plain_loop, reverse, *(array.astype(np.float64) for array in given))
    assert error(run(lambda *x: cell(graph.loop, reverse, *x), *given), want) < 1e-5


def test_a_rows_bits_depend_neither_on_the_batch_nor_on_the_steps():
    x, h, weights = arrays(30, 70, 48)
    whole = run(lambda *x: cell(graph.loop, False, *x), x, h, weights)
    alone = run(lambda *x: cell(graph.loop, False, *x), x[:9, 3:4], h[3:4], weights)
    assert same_bits(alone[1:3], [stack[:9, 3:4] for stack in whole[1:3]])


@each("rows", [2, 64])
def test_only_products_with_the_state_stay_in_the_loop(rows):
    given = arrays(4, rows, 48)
    names = [
        row[0] for row in compiled(lambda *x: cell(graph.loop, False, *x), *given).profile(given)
    ]
    assert sorted(name.partition(" by")[0][8:] for name in names if "product" in name) == sorted(
        map(str, [(4, rows, 5), (rows, 48), (rows, 48), (4, rows, 48), (48, 4 * rows)])
    )


def test_what_is_linear_in_a_weights_gradient_follows_the_loop():
    def total(loop, x, h, weights):
        def body(states, items):
            slope = items[0].T @ (new := np.tanh(states[0] + items[0] @ weights[:5]))
            padded = np.concatenate([slope, np.broadcast_to(np.float32(0), (16, 16))])
            kept = np.where(weights > 0, padded / (2 + weights), np.float32(0))
            return [new], [], [weights * np.sum(kept * weights, 0), kept @ weights.T]

        return loop(body, [h], [x], len(x))[2]

    given = arrays(9, 3, 16)
    want = total(plain_loop, *(array.astype(np.float64) for array in given))
    assert error(run(lambda *x: total(graph.loop, *x), *given), want) < 1e-5
    steps = compiled(lambda *x: total(graph.loop, *x), *given).profile(given)
    assert any(name.startswith(f"product {(5, 9 * 3)}") for name, *_ in steps)


def test_loops_nest_and_may_have_no_steps():
    def function(loop, x):
        def outer(states, rows):
            (total,), _, _ = loop(lambda s, i: ([s[0] * x[0, 0] + i[0]], [], []), states, rows, 3)
            return [total], [total], []

        return loop(outer, [np.float32(1)], [x], len(x))[1]

    x = noise(4, 3)
    assert error(run(lambda x: function(graph.loop, x), x), function(plain_loop, x)) < 1e-6
    empty = run(lambda x: graph.loop(lambda s, i: (s, i, []), [], [x], 0)[1], x[:0])
    assert empty[0].shape == (0, 3)


def halving(x, most):
    def body(states, _):
        return [states[1] > 2, states[1] / 2], [states[1]] * (most != 2**62), []

    finals, stacks, _ = graph.loop(body, [x > 1, x], [], most, conditional=True)
    return [finals[1], *stacks]


def test_a_conditional_loop_ends_early():
    call = compiled(lambda x: halving(x, 5), noise(1))
    assert [each.tolist() for each in call([6.0])] == [0.75, [6, 3, 1.5]]
    assert [each.tolist() for each in call([1.0])] == [1, []]


def test_the_outputs_of_a_conditional_loop_outgrow_their_first_room():
    def function(count, row):
        def body(states, _):
            return [states[1] + 1 < count, states[1] + 1], [states[1], row * states[1]], []

        return graph.loop(body, [True, np.array(0)], [], 2**61, conditional=True)[1]

    call = compiled(function, np.array(0), row := noise(70))
    for count in 5, 20_000, 3, 4096, 9000:
        steps, rows = call([count, row])
        assert np.array_equal(steps, np.arange(count))
        assert np.array_equal(rows, row * steps[:, None].astype(np.float32))
    assert call.plans_made <= 2


def test_only_the_branch_that_is_taken_runs():
    def function(x, places):
        def body(states, items):
            sides = (lambda: [np.take(x, items[0], 0)]), (lambda: [-states[0]])
            return (new := graph.branch(items[0] < x.shape[0], *sides)), new, []

        return graph.loop(body, [x[0]], [places], places.shape[0])[1]

    x = noise(3, 2)
    assert same_bits(run(function, x, np.array([2, 7, 1, 3])), np.stack([x[2], -x[2], x[1], -x[1]]))


@pytest.mark.posix
def test_ctrl_c_ends_an_endless_loop(request):
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGVTALRM, before))
    call = compiled(lambda x: halving(x, 2**62), noise(1))
    assert call([2.0]) == [1]
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)  # of CPU time, so that the loop has begun
    with pytest.raises(KeyboardInterrupt):
        call([np.inf])


def test_a_value_that_changes_in_a_loop_cannot_be_known():
    with pytest.raises(graph.UnknownError):
        run(lambda x: graph.loop(lambda s, _: ([graph.known(s[0])], [], []), [x], [], 2), noise(1))
