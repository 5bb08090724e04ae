"""Some of a stream's rows, against a stream of its own for each row."""

import numpy as np
import pytest
from cases import KINDS, Case, arrays, same_bits


def states(streams):
    return [np.hstack(parts) for parts in zip(*(arrays(s.state) for s in streams), strict=True)]


@pytest.mark.parametrize("precision", ["f32", "int8"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [7, 130])
def test_rows_go_on_alone(kind, precision, batch):
    case = Case(**KINDS[kind], layers=2)
    net = case.in_precision(precision)
    stream, alone = net.stream(batch), [net.stream() for _ in range(batch)]
    for count, steps in (3, 1), (batch - 1, 4), (0, 2), (1, 1), (batch, 3), (5, 1):
        rows = case.rng.permutation(batch)[:count]
        x, given = case.inputs(steps, count, state=False, ragged=steps > 1)
        lengths, reset = given.get("lengths", [1] * count), case.rng.random((steps, count)) < 0.2
        if steps == 1:
            own = {name: value[0] for name, value in given.items()}
            y = stream.step(x[0], rows=rows, reset=reset[0], **own)[None]
        else:
            y = stream(x, rows=rows, reset=reset, **given)
        expected = np.zeros_like(y)
        for i, row in enumerate(rows):
            for t in range(lengths[i]):
                if reset[t, i]:
                    alone[row].reset()
                attention = given["attention"][t, i] if "attention" in given else None
                expected[t, i] = alone[row].step(x[t, i], attention=attention)
        assert same_bits((y, stream.state), (expected, states(alone)))


def test_lengths_and_resets_without_rows_are_those_of_a_call():
    case = Case(layers=2, batch_first=True)
    stream, (x, given) = case.net.stream(4), case.inputs(5, 4)
    extra = {"lengths": [2, 5, 0, 3], "reset": case.rng.random((4, 5)) < 0.3}
    stream.state = given["state"]
    y, final = case.net(x, **given, **extra)
    assert same_bits((stream(x, **extra), stream.state), (y, final))
    assert same_bits(stream(x), case.net(x, final)[0])


def test_rows_may_be_a_mask_or_count_from_the_end():
    case = Case()
    x, streams = case.uniform(2, 5), [case.net.stream(4) for _ in range(3)]
    for stream, rows in zip(streams, [(1, 3), [False, True, False, True], [-3, -1]], strict=True):
        assert same_bits(stream.step(x, rows=rows), case.net(x[None])[0][0])
        assert list(stream.state[0].any(axis=(0, 2))) == [False, True, False, True]
    assert streams[0].step(x[0], rows=[2]).shape == (7,)


def test_take_copies_rows_into_a_stream_of_its_own():
    case = Case(layers=2)
    stream, x, rows = case.net.stream(3), case.uniform(2, 3, 5), [2, 0, 2, 2]
    stream.step(x[0])
    before, beams = stream.state, stream.take(rows)
    assert beams.batch == 4 and beams.network is case.net
    assert same_bits(beams.step(x[1, rows]), case.net(x)[0][1, rows])
    assert same_bits(stream.state, before)
    with pytest.raises(ValueError, match="rows is empty"):
        stream.take([])


@pytest.mark.parametrize(
    ("rows", "kind", "message"),
    [
        ([1, -3], ValueError, "rows has row 1 twice"),
        ([0, 4], ValueError, r"rows\[1\] is 4"),
        ([-5, 0], ValueError, r"rows\[0\] is -5"),
        (np.array([0, 2**64 - 1], np.uint64), ValueError, r"rows\[1\]"),
        ([True, True], ValueError, r"mask of shape \(batch,\) = \(4,\)"),
        ([[0, 1]], ValueError, "rows has shape"),
        ([0.0, 1.0], TypeError, "rows must be integers"),
        ([0, 1, 2], ValueError, r"frame has shape \(2, 5\)"),
    ],
)
def test_wrong_rows_are_refused_and_change_nothing(rows, kind, message):
    stream, x = Case().net.stream(4), np.ones((2, 5))
    with pytest.raises(kind, match=message):
        stream.step(x, rows=rows)
    assert not stream.state[0].any()
    assert stream.step(x, rows=[0, 1]).any()
