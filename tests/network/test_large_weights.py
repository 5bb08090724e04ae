"""Weights too large for the caches take their own paths: two steps for one reading, and single
steps that retrace the last one."""

import numpy as np
import pytest
from cases import BOUNDS, Case, error, same_bits

import rnnprim
from rnnprim._core.rnn import leap, schedule

# The recurrent weights pass a size that leap.pxd names, and end inside a block, just after one, or
# with one. The last number is the rows.
LARGE = [
    ("lstm", 96, "f32", 1),
    ("lstm", 123, "f32", 1),
    ("lbr_gru", 137, "f32", 1),
    ("lbr_augru", 160, "f16", 1),
    ("lstm", 171, "bf16", 1),
    ("lbr_gru", 144, "bf16", 1),
    ("lstm", 123, "int16", 1),
    ("lbr_gru", 160, "int16", 1),
    ("lstm", 171, "int8", 1),
    ("lbr_augru", 208, "int8", 1),
    ("lstm", 256, "int8", 1),
    ("lbr_gru", 129, "f32", 1),
    ("rnn", 230, "f32", 2),
    ("lstm", 370, "f32", 2),
    ("lstm", 384, "f32", 1),
    ("lbr_augru", 430, "f32", 3),
    ("rnn", 769, "f32", 2),
    ("lstm", 513, "bf16", 2),
    ("lbr_gru", 600, "f16", 2),
    ("lstm", 730, "f32", 1),
]


def steps_of(net, x, **given):
    stream = net.stream(x.shape[1])
    return np.stack(
        [stream.step(x[t], **{k: v[t] for k, v in given.items()}) for t in range(len(x))]
    )


@pytest.mark.parametrize(("cell", "hidden", "precision", "rows"), LARGE)
def test_whole_sequences_have_the_bits_of_single_steps(isa, cell, hidden, precision, rows):
    rnnprim.set_num_threads(1)  # each member of a team would have too little to leap
    case = Case(cell, 3, hidden, peephole=cell == "lstm")
    net = case.net.astype(precision)
    x, given = case.inputs(steps=7, batch=rows + 1, state=False)
    steps = steps_of(net, x, **given)
    for count in 7, 6, 3:
        leap.take_has_leapt()
        y, _ = net(x[:count, :rows], **{k: v[:count, :rows] for k, v in given.items()})
        assert leap.take_has_leapt()
        assert same_bits(y, steps[:count, :rows])
    assert error(steps, case.reference(x, **given)[0]) < BOUNDS[precision]


@pytest.mark.parametrize("cell", ["lstm", "lbr_gru"])
@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_integers_keep_their_bits_whether_or_not_the_scale_of_h_moves(isa, cell, precision):
    rnnprim.set_num_threads(1)
    case = Case(cell, 3, 208)
    net = case.net.astype(precision)
    x = np.ones((60, 2, 3), np.float32)
    x[20:40] *= 10 * case.uniform(20, 1, 1) ** 3
    x[-3] = np.nan
    leap.take_has_leapt()
    y, _ = net(x[:, :1])
    assert leap.take_has_leapt()
    assert same_bits(y[:-3], steps_of(net, x)[:-3, :1])
    assert np.isnan(y[-3:]).all()


@pytest.mark.parametrize("precision", ["f32", "bf16", "int16"])
@pytest.mark.parametrize("cell", ["lstm", "lbr_augru"])
def test_the_longest_row_goes_on_alone_between_its_resets(cell, precision):
    rnnprim.set_num_threads(1)
    case = Case(cell, 3, 144, layers=2, direction="concat")
    net = case.net.astype(precision)
    x, given = case.inputs(steps=150, batch=2, state=False)
    given["reset"] = np.zeros((150, 2), bool)
    given["reset"][[9, 10, 12, 15, 90], 1] = True
    leap.take_has_leapt()
    y, _ = net(x, lengths=[4, 150], **given)
    assert leap.take_has_leapt()
    assert same_bits(y[:, 1], net(x, **given)[0][:, 1])


@pytest.mark.parametrize("steps", [3, 24, 25, 190])
@pytest.mark.parametrize("direction", ["left2right", "right2left"])
@pytest.mark.parametrize(
    ("cell", "precision"), [("lstm", "int16"), ("lbr_augru", "f32"), ("lstm", "bf16")]
)
def test_a_second_thread_forms_the_input_product_ahead(cell, precision, direction, steps):
    case = Case(cell, 90, 208, direction=direction)
    net = case.net.astype(precision)
    x, given = case.inputs(steps=steps, batch=1)
    given["reset"] = np.arange(steps)[:, None] == 150
    run = net if precision == "int16" else lambda x, **given: net.forward_train(x, **given)[:2]
    rnnprim.set_num_threads(1)
    expected = net(x, **given)
    rnnprim.set_num_threads(2)
    leap.take_has_leapt(), schedule.take_last_shared()
    assert same_bits(net(x, **given), expected)
    assert leap.take_has_leapt()
    assert schedule.take_last_shared()["members"] == 2
    assert same_bits(run(x, **given), expected)


@pytest.mark.parametrize("direction", ["left2right", "right2left"])
@pytest.mark.parametrize(("cell", "hidden"), [("lstm", 520), ("lbr_gru", 850)])
def test_ragged_rows_keep_their_bits_in_any_batch_and_team(cell, hidden, direction):
    case = Case(cell, 3, hidden, layers=2, direction=direction)
    x, given = case.inputs(steps=12, batch=3)
    given["lengths"] = np.array([12, 4, 9])
    rnnprim.set_num_threads(1)
    leap.take_has_leapt()
    y, state = case.net(x, **given)
    assert leap.take_has_leapt()
    assert error((y, state), case.reference(x, **given)) < BOUNDS["f32"]
    for threads in 2, 3:
        rnnprim.set_num_threads(threads)
        schedule.take_last_shared()
        assert same_bits(case.net(x, **given), (y, state))
        assert schedule.take_last_shared()["members"] == threads
        assert leap.take_has_leapt() == (
            cell == "lbr_gru"
        )  # only its weights repay a team's phases
    wide = np.tile(given["state"], (12, 1))
    wide = tuple(wide) if cell == "lstm" else wide
    rnnprim.set_num_threads(1)
    many, _ = case.net(np.tile(x, (12, 1)), wide, lengths=np.tile(given["lengths"], 12))
    assert same_bits(many[:, :3], y)


@pytest.mark.parametrize(
    ("cell", "hidden", "rows"), [("lstm", 370, 2), ("lstm", 96, 1), ("lbr_gru", 112, 1)]
)
def test_training_keeps_what_backward_needs(cell, hidden, rows):
    rnnprim.set_num_threads(1)
    leap.take_has_leapt()
    case = Case(cell, 3, hidden, direction="sum")
    x, given = case.inputs(steps=6, batch=rows)
    dy = case.uniform(6, rows, hidden)
    got, expected = (
        n.forward_train(x, **given)[2].backward(dy) for n in (case.net, case.reference)
    )
    assert leap.take_has_leapt()
    assert error((got.x, got.weights_iter), (expected.x, expected.weights_iter)) < BOUNDS["f32"]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("precision", ["f32", "int8"])
@pytest.mark.parametrize("cell", ["lstm", "vanilla_gru", "lbr_gru"])
def test_single_steps_have_the_same_bits_in_either_order(cell, precision, threads):
    rnnprim.set_num_threads(threads)
    case = Case(cell, 300, 300, layers=2, projection=290 if cell == "lstm" else None)
    net = case.net.astype(precision)
    x, _ = case.inputs(steps=4, batch=1)
    assert same_bits(steps_of(net, x), net(x)[0])
