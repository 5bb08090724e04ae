"""Weights too large for the caches take their own paths: two steps for one reading, and single
steps that retrace the last one."""

import numpy as np
import pytest
from cases import BOUNDS, Case, error, same_bits

import rnnprim
from rnnprim._core.rnn import leap, schedule

# The recurrent weights pass 192 KiB or 2 MiB, and end inside a block, just after one, or with one.
LARGE = [
    ("lstm", 128, "f32"),
    ("lbr_gru", 129, "f32"),
    ("rnn", 230, "f32"),
    ("lstm", 170, "bf16"),
    ("lstm", 370, "f32"),
    ("lstm", 384, "f32"),
    ("lbr_augru", 430, "f32"),
    ("rnn", 769, "f32"),
    ("lstm", 513, "bf16"),
    ("lbr_gru", 600, "f16"),
]


@pytest.mark.parametrize(("cell", "hidden", "precision"), LARGE)
def test_whole_sequences_have_the_bits_of_single_steps(isa, cell, hidden, precision):
    rnnprim.set_num_threads(1)  # each member of a team would have too little to leap
    case = Case(cell, 3, hidden, peephole=cell == "lstm")
    net = case.net.astype(precision)
    x, given = case.inputs(steps=7, batch=2, state=False)
    stream = net.stream(2)
    steps = [stream.step(x[t], **{k: v[t] for k, v in given.items()}) for t in range(7)]
    for count in 7, 6, 3:
        leap.take_has_leapt()
        y, _ = net(x[:count], **{k: v[:count] for k, v in given.items()})
        assert leap.take_has_leapt()
        assert same_bits(y, np.stack(steps[:count]))
    assert error(np.stack(steps), case.reference(x, **given)[0]) < BOUNDS[precision]


@pytest.mark.parametrize("direction", ["left2right", "right2left"])
@pytest.mark.parametrize(("cell", "hidden"), [("lstm", 520), ("lbr_gru", 740)])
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
        assert leap.take_has_leapt() or threads == 3  # a third of the GRU's weights is too little
    wide = np.tile(given["state"], (12, 1))
    wide = tuple(wide) if cell == "lstm" else wide
    rnnprim.set_num_threads(1)
    many, _ = case.net(np.tile(x, (12, 1)), wide, lengths=np.tile(given["lengths"], 12))
    assert same_bits(many[:, :3], y)


def test_training_keeps_what_backward_needs():
    rnnprim.set_num_threads(1)
    leap.take_has_leapt()
    case = Case("lstm", 3, 370)
    x, given = case.inputs(steps=6, batch=2)
    dy = case.uniform(6, 2, 370)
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
    stream = net.stream()
    assert same_bits(np.stack([stream.step(frame) for frame in x]), net(x)[0])
