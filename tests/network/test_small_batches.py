"""Small layers with many rows run with the rows in the lanes, and keep the bits of one row."""

import numpy as np
import pytest
from cases import BOUNDS, CELLS, Case, error, same_bits

import rnnprim
from rnnprim._core.rnn import scan


def row_of(given, row):
    """The arguments of a call, for one row."""

    def cut(name, value):
        if isinstance(value, tuple):
            return tuple(cut(name, part) for part in value)
        return value[row : row + 1] if name == "lengths" else value[:, row : row + 1]

    return {name: cut(name, value) for name, value in given.items()}


def check(case, x, given):
    rnnprim.set_num_threads(1)
    scan.take_has_turned()
    y, state = case.net(x, **given)
    assert scan.take_has_turned()
    for row in 0, 17, x.shape[1] - 1:
        alone = case.net(x[:, row : row + 1], **row_of(given, row))
        assert same_bits(alone, tuple(row_of({"y": y, "state": state}, row).values()))
    return y, state


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    "inputs, hidden, rows", [(1, 3, 48), (7, 9, 95), (18, 17, 64), (5, 33, 160)]
)
def test_rows_in_the_lanes(isa, cell, inputs, hidden, rows):
    case = Case(cell, inputs, hidden, layers=2)
    x, given = case.inputs(19, rows)
    assert error(check(case, x, given), case.reference(x, **given)) < BOUNDS["f32"]


@pytest.mark.parametrize("cell", ["lstm", "vanilla_augru", "lbr_gru"])
@pytest.mark.parametrize("direction", ["left2right", "right2left", "concat"])
def test_rows_end_and_are_reset(isa, cell, direction):
    case = Case(cell, 4, 9, layers=2, direction=direction)
    x, given = case.inputs(30, 80, ragged=True)
    given["reset"] = np.arange(30 * 80).reshape(30, 80) % 331 == 17
    check(case, x, given)


def test_a_nan_stays_in_its_row(isa):
    case = Case("lstm", 3, 9)
    x, given = case.inputs(10, 45)
    x[4, 44, 1] = np.nan
    y, _ = check(case, x, given)
    assert np.isnan(y[4:, 44]).all() and np.isnan(y).sum() == y[4:, 44].size


def test_a_streams_steps_have_the_bits_of_the_whole(isa):
    case = Case("lstm", 6, 3, layers=2)
    x, _ = case.inputs(5, 47)
    stream = case.net.stream(47)
    scan.take_has_turned()
    steps = np.stack([stream.step(frame) for frame in x])
    assert scan.take_has_turned()
    assert same_bits((steps, stream.state), case.net(x))
