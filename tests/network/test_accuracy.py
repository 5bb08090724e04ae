"""Every cell, option and precision against float64, on buffers that end at a guard page."""

import functools
import itertools

import numpy as np
import pytest
from cases import BOUNDS, DIRECTIONS, KINDS, Case, error, guarded

import rnnprim

# Around vectors of 4, 8 and 16 lanes, a panel of 16, and tiles of one to sixteen panels.
WIDTHS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 128, 129]
# Around one, two and three tiles of 2 to 6 rows.
BATCHES = [1, 2, 3, 4, 5, 6, 7, 11, 12, 13, 17, 18, 19]

# Each reaches one part of the schedule or one cache block: (steps, batch, Case's keywords).
LARGE = {
    "many chunks of one row": (700, 1, {"cell": "lbr_gru", "inputs": 9, "hidden": 40, "layers": 2}),
    "many chunks of few rows": (130, 5, {"hidden": 33, "layers": 2, "direction": "right2left"}),
    "groups of rows": (3, 201, {"cell": "lbr_augru", "inputs": 30, "hidden": 40, "layers": 2}),
    "groups in two directions": (4, 99, {"hidden": 36, "layers": 4, "direction": "concat"}),
    "groups that are summed": (
        9,
        98,
        {"cell": "rnn", "hidden": 90, "layers": 3, "direction": "sum"},
    ),
    "a team": (5, 1, {"inputs": 20, "hidden": 390, "layers": 2, "peephole": True}),
    "a team on few rows": (4, 3, {"cell": "lbr_gru", "hidden": 370, "direction": "right2left"}),
    "a team with a late gate": (4, 3, {"cell": "vanilla_augru", "hidden": 370, "layers": 2}),
    "a team with a projection": (4, 2, {"hidden": 600, "projection": 165, "direction": "sum"}),
    "a team for one step": (1, 1, {"inputs": 260, "hidden": 370}),
    "blocks of depth": (2, 9, {"cell": "rnn", "inputs": 1025, "hidden": 513}),
    "one whole block of depth": (2, 7, {"cell": "rnn", "inputs": 512, "hidden": 256}),
    "blocks of rows": (30, 20, {"cell": "rnn", "inputs": 1100, "hidden": 17}),
    "one row of wide tiles": (3, 1, {"cell": "rnn", "inputs": 257, "hidden": 257}),
}


@functools.cache
def problem(steps, batch, ragged, **keywords):
    """The slow reference is worked out once for all ISAs and precisions."""
    case = Case(**keywords)
    case.weights = guarded(case.weights)
    x, given = guarded(case.inputs(steps, batch, ragged=ragged))
    return case, x, given, case.reference(x, **given), case.reference.astype("f16")(x, **given)


@pytest.fixture(scope="module", autouse=True)
def _forget_problems():
    yield
    problem.cache_clear()


def check(precision, steps, batch, ragged=False, threads=(1,), **keywords):
    case, x, given, exact, with_f16_weights = problem(steps, batch, ragged, **keywords)
    net = case.in_precision(precision)
    for count in threads:
        rnnprim.set_num_threads(count)
        got = net(x, **given, out=guarded(np.full(exact[0].shape, np.nan, np.float32)))
        context = steps, batch, ragged, count, keywords
        assert error(got, exact) < BOUNDS[precision], context
        if precision == "f16":
            assert error(got, with_f16_weights) < BOUNDS["f32"], context


@pytest.mark.parametrize("kind", KINDS)
def test_directions_and_stackings(isa, precision, kind):
    layouts = [(direction, "joined") for direction in DIRECTIONS]
    layouts += [("concat", "separate"), ("sum", "separate")]
    for direction, stacking in layouts:
        options = dict(KINDS[kind], direction=direction, stacking=stacking)
        check(precision, 3, 5, True, inputs=11, hidden=21, layers=3, **options)
        check(precision, 4, 3, False, hidden=18, bias=False, batch_first=True, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_widths_around_each_tile_edge(isa, precision, kind):
    for index, hidden in enumerate(WIDTHS):
        inputs, batch = WIDTHS[-1 - index], BATCHES[-1 - index % len(BATCHES)]
        check(precision, 3, batch, inputs=inputs, hidden=hidden, **KINDS[kind])


def test_projections_around_each_tile_edge(isa, precision):
    for hidden, outputs in zip(WIDTHS[::-1], WIDTHS, strict=True):
        check(precision, 3, 4, hidden=hidden, projection=outputs, peephole=True, layers=2)


def test_every_tile_shape(isa, precision):
    """A plain RNN's products are as wide as its state, and as tall as the batch."""
    for hidden in [*range(4, 64, 4), *range(64, 128, 8), *range(128, 288, 16)]:
        case = Case("rnn", inputs=9, hidden=hidden)
        net, (x, given) = case.in_precision(precision), case.inputs(1, max(BATCHES))
        expected, _ = case.reference(x, **given)
        for rows in BATCHES:
            y, _ = net(x[:, :rows], given["state"][:, :rows])
            assert error(y, expected[:, :rows]) < BOUNDS[precision], (hidden, rows)


@pytest.mark.parametrize("name", LARGE)
def test_each_schedule_and_cache_block(isa, precision, name):
    steps, batch, keywords = LARGE[name]
    check(precision, steps, batch, threads=(1, 3), **keywords)
    if batch > 1:
        check(precision, steps, batch, ragged=True, threads=(2,), **keywords)


@pytest.mark.parametrize("kind", KINDS)
def test_activations(isa, precision, kind):
    mains = [("tanh", 0.0), ("logistic", 0.0), ("relu", 0.0), ("relu", 0.25), ("relu", -0.5)]
    gates = ["logistic"] + ["hard_sigmoid_0.2", "hard_sigmoid_1/6"] * (kind != "rnn")
    for (activation, alpha), gate in itertools.product(mains, gates):
        options = dict(KINDS[kind], activation=activation, alpha=alpha, gate_activation=gate)
        check(precision, 3, 4, inputs=9, hidden=19, **options)


@pytest.mark.parametrize("kind", ["rnn", "lstm", "projection"])
def test_a_single_step_reads_a_state_of_another_width(isa, precision, kind):
    for state_size in 3, 50:
        check(precision, 1, 7, hidden=20, state_size=state_size, layers=2, **KINDS[kind])


def test_f32_keeps_its_precision_on_every_isa(isa):
    case = Case("lstm", inputs=64, hidden=64)
    x, given = case.inputs(10, 8)
    assert error(case.net(x, **given), case.reference(x, **given)) < 1e-6
