"""A stream's state, and the forms of its frames and chunks. test_same_bits.py has its numbers."""

import copy

import numpy as np
import pytest
from cases import Case, guarded, same_bits

import rnnprim


def test_a_new_stream_starts_from_zero(isa):
    case = Case("lstm", layers=2, projection=4)
    stream = case.net.stream(3)
    assert isinstance(stream, rnnprim.Stream)
    assert (stream.network, stream.batch) == (case.net, 3)
    assert same_bits(stream.state, (np.zeros((2, 3, 4), "f4"), np.zeros((2, 3, 7), "f4")))
    assert repr(stream) == f"Stream({case.net!r}, batch=3)"


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_stream_of_one_row_takes_frames_and_chunks_with_or_without_it(isa, batch_first):
    case = Case("lbr_augru", batch_first=batch_first)
    x, scores = case.uniform(6, 5), case.uniform(6, 1)
    y, _ = case.net(x, attention=scores)
    stream, batched = case.net.stream(), np.s_[None] if batch_first else np.s_[:, None]
    assert same_bits(stream.step(x[0], attention=scores[0]), y[0])
    assert same_bits(stream.step(x[1:2], attention=scores[1:2]), y[1:2])
    assert same_bits(stream(x[2:4], attention=scores[2:4]), y[2:4])
    assert same_bits(stream(x[4:][batched], attention=scores[4:][batched]), y[4:][batched])


def test_out_takes_y_in_its_own_type(isa):
    case = Case("lstm", hidden=21)
    x, stream = guarded(case.uniform(3, 2, 5)), case.net.stream(2)
    y, _ = case.net(x)
    for frame, expected, dtype in zip(x, y, [np.float32, np.float16, np.float64], strict=True):
        out = guarded(np.empty((2, 21), dtype))
        assert stream.step(frame, out=out) is out
        assert same_bits(out, expected.astype(dtype))
    stream.reset()
    assert same_bits(stream(x, out=guarded(np.empty_like(y))), y)


def test_the_running_state_stays_f32_under_f16_frames(isa):
    case = Case("lbr_gru")
    x, stream = np.float16(case.uniform(9, 5)), case.net.stream()
    frames = np.stack([stream.step(frame) for frame in x])
    y, h = case.net(x)
    assert same_bits((frames, stream.state), (y, h[:, None]))


@pytest.mark.parametrize(
    ("rows", "picked"),
    [
        (None, [0, 1, 2]),
        (1, [1]),
        (-1, [2]),
        ([0, 2], [0, 2]),
        ((0, 2), [0, 2]),
        (range(2), [0, 1]),
        (slice(1, None), [1, 2]),
        (np.array([False, True, False]), [1]),
        ([], []),
    ],
)
@pytest.mark.parametrize("steps", [1, 2])
def test_reset_zeroes_the_rows_picked_and_no_others(rows, picked, steps):
    case = Case("lstm", layers=2)
    stream = case.net.stream(3)
    for frame in case.uniform(steps, 3, 5):
        stream.step(frame)
    h, c = stream.state
    h[:, picked] = c[:, picked] = 0
    stream.reset(rows)
    assert same_bits(stream.state, (h, c))
    x = case.uniform(2, 3, 5)
    assert same_bits(stream(x), case.net(x, (h, c))[0])


def test_the_state_is_copied_out_and_in(isa):
    case = Case("lbr_gru", layers=2)
    stream, h = case.net.stream(), case.uniform(2, 1, 7)
    for form in h, h[:, 0], h[:, None], np.float16(h), h.tolist():
        stream.state = form
        assert same_bits(stream.state, np.float32(form).reshape(2, 1, 7))
    kept = h.copy()
    stream.state = h
    h[...] = stream.state[...] = 9
    assert same_bits(stream.state, kept)
    stream.state = None
    assert not stream.state.any()


def test_an_unbatched_c_alone_sets_the_state():
    case = Case("lstm", layers=2)
    stream, c = case.net.stream(), case.uniform(2, 7)
    stream.state = None, c
    assert same_bits(stream.state, (np.zeros((2, 1, 7), np.float32), c[:, None]))


def test_a_refused_call_leaves_the_state_as_it_was():
    case = Case("lstm")
    stream, x = case.net.stream(2), case.uniform(3, 2, 5)
    stream.step(x[0])
    h, c = stream.state
    with pytest.raises(ValueError, match="state c"):
        stream.state = h + 1, c[..., 1:]
    with pytest.raises(ValueError, match="out"):
        stream.step(x[1], out=np.empty((2, 6), np.float32))
    assert same_bits(stream(x[1:]), case.net(x)[0][1:])


def test_a_copy_goes_on_alone_and_keeps_its_network_alive():
    case = Case("lstm")
    x, stream = case.uniform(4, 5), case.in_precision("f32").stream()
    stream(x[:2])
    twin = copy.copy(stream)
    stream(-x)
    del stream
    assert same_bits(twin(x[2:]), case.net(x)[0][2:])


@pytest.mark.parametrize(
    "intrude",
    [
        lambda stream: stream.step(np.ones(5), attention=[0.5]),
        lambda stream: stream.reset(),
        lambda stream: setattr(stream, "state", None),
    ],
)
def test_a_stream_refuses_changes_in_the_middle_of_a_call(intrude):
    stream = Case("lbr_augru").net.stream()

    class Attention:
        def __array__(self, dtype=None, copy=None):
            with pytest.raises(RuntimeError, match="one thread at a time"):
                intrude(stream)
            return np.zeros(1)

    assert stream.step(np.ones(5), attention=Attention()).any()
