"""Threads that take the levels of a network, piece by piece of its steps."""

import numpy as np
import pytest
from cases import Case, same_bits

import rnnprim
from rnnprim._core.rnn import schedule

CASES = {
    "lstm": {"cell": "lstm", "hidden": 200, "layers": 3},
    "projected": {"cell": "lstm", "hidden": 190, "layers": 2, "projection": 170, "peephole": True},
    "leftwards": {"cell": "vanilla_gru", "hidden": 150, "layers": 5, "direction": "right2left"},
    "attending": {"cell": "lbr_augru", "hidden": 180, "layers": 4},
}


@pytest.mark.parametrize("rows, ragged", [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("name", CASES)
def test_levels_in_a_pipeline_give_the_bits_of_one_thread(isa, precision, name, rows, ragged):
    case = Case(inputs=30, **CASES[name])
    x, given = case.inputs(151, rows)
    given["reset"] = np.arange(151 * rows).reshape(151, rows) % 67 == 66
    if ragged:
        given["lengths"] = np.array([40, 147])
    net = case.in_precision(precision)
    rnnprim.set_num_threads(1)
    expected = net(x, **given)
    for threads in range(2, net.num_layers + 1):
        rnnprim.set_num_threads(threads)
        schedule.take_last_shared()
        assert same_bits(net(x, **given), expected)
        taken = schedule.take_last_shared()
        assert (taken["groups"], taken["members"], taken["threads"]) == (1, 1, threads)


def test_a_stream_takes_long_runs_of_steps_through_the_pipeline():
    case = Case("lstm", 30, 200, layers=3)
    x, _ = case.inputs(200, 1)
    rnnprim.set_num_threads(1)
    y, state = case.net(x)
    rnnprim.set_num_threads(2)
    stream = case.net.stream()
    schedule.take_last_shared()
    assert same_bits((np.concatenate([stream(x[:90]), stream(x[90:])]), stream.state), (y, state))
    assert schedule.take_last_shared()["tasks"] == 3
