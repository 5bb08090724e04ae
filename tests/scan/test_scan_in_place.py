"""Steps that change their state, or another tensor from outside, in place."""

import copy
import types

import pytest
import torch
from scanning import H, X, like_the_loop
from torch import nn

from rnnprim.torch import scan

LONG = torch.cat([X, -X, X / 2])


def _adds(own, x, h):
    own.total += x * h
    return own.total.tanh(), h / 2 + x


def _changes_its_state(own, x, h):
    return h.add_(x).mul_(0.5) + 1, h


def _averages(own, x, h):
    with torch.no_grad():
        own.total.lerp_(h, 0.25)
    return h, (x + h - own.total).tanh()


def _starts_from_a_number(own, x, h):
    own.penalty += h.square().mean()
    return h, (x + h).tanh()


def _writes_at_a_counter(own, x, h):
    own.rows[:, own.time] = h
    earlier = own.rows[:, own.time - 1]
    own.time += 1
    return h, (x + earlier).tanh()


@pytest.mark.parametrize("steps", [1, 2, 3, len(LONG)])
@pytest.mark.parametrize(
    "step", [_adds, _changes_its_state, _averages, _starts_from_a_number, _writes_at_a_counter]
)
def test_the_very_tensor_ends_with_the_loops_values_and_gradients(step, steps):
    x = LONG[:steps].clone().requires_grad_()

    def program(scan):
        own = types.SimpleNamespace(total=torch.zeros(2, 3), penalty=0, time=torch.tensor(0))
        own.rows, first = torch.zeros(2, len(LONG), 3), H * x[0]
        total = own.total
        y, last = scan(lambda x, h: step(own, x, h), x, first)
        assert own.total is total and (last is first) == (step is _changes_its_state)
        return y, last, first, vars(own)

    for _ in range(2):
        like_the_loop(program, [x])


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_are_the_loops(kind):
    norm, x = kind(3, track_running_stats=True), torch.randn(9, 4, 3, 5, requires_grad=True)

    def program(scan):
        own = copy.deepcopy(norm)
        return scan(lambda x, h: (h, own(x + h).tanh()), x, torch.ones(4, 3, 5)), own.state_dict()

    like_the_loop(program, [x])


def test_a_flag_that_is_set_in_place_stops_the_loop():
    def program(scan):
        def step(x, state):
            h, done = state
            done |= h[:, 0] > 3
            return h, (h + 1, done)

        first = H, torch.zeros(2, dtype=torch.bool)
        return scan(step, None, first, steps=50, until=lambda y, state: state[1]), first

    like_the_loop(program)


@pytest.mark.parametrize("y_is_the_state", [False, True])
def test_a_step_may_change_the_state_that_it_replaces(y_is_the_state):
    def step(x, h):
        h[h > 1] = 0
        h = h / 2 + x
        return h if y_is_the_state else h.tanh(), h

    x = LONG.clone().requires_grad_()
    program = lambda scan: (scan(step, x, first := H * 2), first)  # noqa: E731
    if y_is_the_state:  # the next step changes it in the loop's list
        with pytest.warns(UserWarning, match="something shares its memory"):
            like_the_loop(program, [x], strict=False)
    else:
        like_the_loop(program, [x])


def _shared_with_y(total):
    return lambda x, h: (total.add_(x), h)


def _shared_with_a_view(total):
    row = total[0]
    return lambda x, h: (total.add_(x) + row, h)


def _shared_with_numpy(total):
    array = total.numpy()
    return lambda x, h: (total.add_(x) + float(array[0, 0]), h)


def _shared_with_an_unknown_operator(total):
    row = total[0]
    return lambda x, h: (total.add_(x) + row.erfc(), h)


@pytest.mark.parametrize(
    "make",
    [_shared_with_y, _shared_with_a_view, _shared_with_numpy, _shared_with_an_unknown_operator],
)
def test_memory_that_shows_elsewhere_runs_as_the_loop(make):
    with pytest.warns(UserWarning, match="in place, and something shares its memory"):
        like_the_loop(lambda scan: scan(make(torch.zeros(2, 3)), LONG, H), strict=False)


def test_a_change_that_autograd_does_not_see_runs_as_the_loop():
    x = LONG.clone().requires_grad_()

    def program(scan):
        gain = torch.ones(3)
        return scan(lambda x, h: (h, gain.data.mul_(0.9) is None or x * gain + h), x, H)

    with pytest.warns(UserWarning, match="behind the back of autograd"):
        like_the_loop(program, [x], strict=False)


def test_a_tensor_of_no_axes_is_an_index():
    table = torch.randn(2, len(LONG), 3, requires_grad=True)

    def step(x, state):
        h, time = state
        return table[1, time], ((h + table[:, -1 - time]).tanh(), time + 1)

    for _ in range(3):
        like_the_loop(lambda scan: scan(step, LONG, (H, torch.tensor(0))), [table])
    with pytest.raises(IndexError, match="out of bounds"):
        scan(step, LONG, (H, torch.tensor(3)))
