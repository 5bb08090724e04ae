"""A model's stream carries its state from step to step."""

import pickle

import numpy as np
import pytest
from cases import same_bits
from onnx_models import detector, detector_feeds, noise, parse

import rnnprim

FEEDS = detector_feeds()
FRAMES = noise(4, 2, 2, 9)


@pytest.fixture
def stream():
    return rnnprim.Model(detector()).stream({"h": "next"}, h=FEEDS["h"], gain=0.5)


def test_steps_have_the_bits_of_calls(isa, stream):
    for _ in range(2):
        h = FEEDS["h"]
        for x in FRAMES:
            y, h = stream.model.run(None, FEEDS | {"x": x, "h": h})
            assert same_bits(stream.step(x=x), [y])
        assert same_bits(stream.state["h"], h)
        stream.reset()


def test_a_state_of_fixed_shape_starts_at_zero():
    stream = rnnprim.Model(detector(rows=2)).stream({"h": "next"})
    assert same_bits(stream.state["h"], np.zeros((1, 2, 24), np.float32))
    assert len(stream.step(x=FRAMES[0], gain=1)) == 1
    with pytest.raises(ValueError, match=r"'h' has the shape \[1, 'N', 24\], which is not fixed"):
        rnnprim.Model(detector()).stream({"h": "next"})
    with pytest.raises(ValueError, match="'h' is too large to start at zero"):
        rnnprim.Model(detector(rows=10**9)).stream({"h": "next"})


def test_states_are_copied_in_and_out(stream):
    h = FEEDS["h"].copy()
    other = stream.model.stream({"h": "next"}, h=h, gain=0.5)
    h[:] = other.state["h"][:] = 9
    assert same_bits(other.step(x=FRAMES[0]), stream.step(x=FRAMES[0]))
    other.reset()
    other.state = state = stream.state
    state["h"][:] = 9
    third = pickle.loads(pickle.dumps(stream))
    expected = stream.step(x=FRAMES[1])
    assert same_bits([other.step(x=FRAMES[1]), third.step(x=FRAMES[1])], [expected] * 2)


def test_a_state_may_count_and_grow():
    text = """(float[1] x, float[N] seen, int32 count) => (float[?] all, int32 next, float[1] top) {
        all = Concat<axis = 0>(seen, x)
        next = Add(count, one)
        top = ReduceMax(all)
    }"""
    model = rnnprim.Model(parse(text, one=np.int32(1)))
    stream = model.stream({"seen": "all", "count": "next"}, seen=[])
    assert [stream.step(x=[x])[0] for x in (1, 3, 2)] == [1, 3, 3]
    assert same_bits(list(stream.state.values()), [np.float32([1, 3, 2]), np.int32(3)])
    with pytest.raises(ValueError, match="'seen' changes its shape"):
        stream.prepare()
    with pytest.raises(ValueError, match=r"'count' is a tensor\(int32\), but output 'top'"):
        model.stream({"count": "top"})


@pytest.mark.parametrize(
    "fault, message",
    [
        (lambda s: s.step(), r"got the inputs \[\]; expected \['x'\]"),
        (lambda s: s.step(x=FRAMES[0], gain=1), r"got the inputs \['x', 'gain'\]"),
        (lambda s: s.step(x=FRAMES), "input 'x' has shape"),
        (lambda s: setattr(s, "state", {"gain": 1}), "no state 'gain'"),
        (lambda s: setattr(s, "state", {"h": noise(2, 24)}), "input 'h' has shape"),
        (lambda s: s.model.stream({"c": "next"}), "no input 'c'"),
        (lambda s: s.model.stream({"h": "last"}), "no output 'last'"),
        (lambda s: s.model.stream({}, rate=1), "no input 'rate'"),
    ],
)
def test_a_fault_is_named_and_leaves_the_state(stream, fault, message):
    with pytest.raises(ValueError, match=message):
        fault(stream)
    assert same_bits(stream.state["h"], FEEDS["h"])
