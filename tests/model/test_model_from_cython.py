"""A model's stream through rnnprim.api."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cases import same_bits
from onnx_models import detector, detector_feeds, noise, parse
from onnxruntime.transformers.float16 import convert_float_to_float16

import rnnprim

FEEDS = detector_feeds()


@pytest.fixture
def api(consumer):
    """The functions without their prefix, taking a stream, and arrays or None with their sizes."""

    def wrap(function):
        def call(stream, *arguments):
            handle = consumer.model_stream_of(stream) if hasattr(stream, "step") else stream
            pairs = [(a,) if type(a) is int else (0, 0) if a is None else (a.ctypes.data, a.size)
                     for a in arguments]  # fmt: skip
            return function(handle, *(part for pair in pairs for part in pair))

        return call

    names = "size", "step", "reset", "get_state", "set_state"
    functions = {name: wrap(getattr(consumer, f"model_{name}")) for name in names}
    return SimpleNamespace(**functions, **consumer.CONSTANTS, handle=consumer.model_stream_of)


def test_steps_have_the_bits_of_pythons_and_share_their_state(api, isa):
    model = rnnprim.Model(detector())
    stream, twin = (model.stream({"h": "next"}, h=FEEDS["h"]) for _ in range(2))
    stream.prepare(x=FEEDS["x"])
    assert [api.size(stream, which) for which in range(4)] == [37, 6, 48, api.BAD_VALUE]
    y, state = np.empty((2, 3), np.float32), np.empty((1, 2, 24), np.float32)
    for step, x in enumerate(noise(5, 2, 2, 9)):
        if step == 2:
            (y[:],) = stream.step(x=x, gain=0.5)
        else:
            assert api.step(stream, np.append(x, np.float32(0.5)), y) == api.OK
        assert api.get_state(stream, state) == api.OK
        assert same_bits([y, state], [twin.step(x=x, gain=0.5), twin.state["h"]])
    assert api.step(stream, noise(37), None) == api.reset(stream) == api.OK
    assert same_bits(stream.state["h"], FEEDS["h"])
    assert api.set_state(stream, state) == api.OK
    assert same_bits(stream.state["h"], state)


def test_float16_passes_as_floats(api, isa):
    model = rnnprim.Model(convert_float_to_float16(detector()))
    stream, twin = (model.stream({"h": "next"}, h=FEEDS["h"], gain=0.5) for _ in range(2))
    stream.prepare(x=FEEDS["x"])
    y, state = np.empty((2, 3), np.float32), noise(1, 2, 24)
    twin.state = {"h": state}
    assert api.set_state(stream, state) == api.OK
    for x in noise(3, 2, 2, 9):
        assert api.step(stream, x, y) == api.get_state(stream, state) == api.OK
        assert np.array_equal(y, twin.step(x=x)[0])
        assert np.array_equal(state, twin.state["h"])


def test_a_step_that_fails_writes_nothing(api):
    text = """(int64 i, bool flag, float[3] total) => (float[3] row, float[3] next) {
        row = Gather(table, i)
        next = If(flag) <then_branch = yes () => (float[3] a) { a = Sub(total, row) },
                         else_branch = no () => (float[3] b) { b = Add(total, row) }>
    }"""
    stream = rnnprim.Model(parse(text, table=noise(4, 3))).stream({"total": "next"})
    y = np.zeros(3, np.float32)
    for x, status in [
        ([4, 0], api.BAD_VALUE),
        ([0.5, 0], api.BAD_VALUE),
        ([np.nan, 0], api.BAD_VALUE),
        ([1, 1], api.NOT_PLANNED),
        ([1], api.BAD_SIZE),
    ]:
        assert api.step(stream, np.float32(x), y) == status
    assert api.step(stream, np.float32([1, 0]), y[:2]) == api.BAD_SIZE
    assert api.get_state(stream, y[:2]) == api.BAD_SIZE
    assert api.step(0, y, y) == api.reset(0) == api.size(0, 0) == api.NULL_POINTER
    assert not y.any() and not stream.state["total"].any()
    assert api.step(stream, np.float32([-1, 0]), y) == api.OK
    assert same_bits([y, stream.state["total"]], [noise(4, 3)[-1]] * 2)


def test_a_handle_needs_a_plan_and_loses_it_with_the_shape_of_the_state(api):
    stream = rnnprim.Model(detector()).stream({"h": "next"}, h=FEEDS["h"], gain=1)
    with pytest.raises(TypeError, match=r"must be an rnnprim\.ModelStream"):
        api.handle(stream.model)
    with pytest.raises(ValueError, match=r"input 'x'.* not fixed"):
        api.handle(stream)
    stream.prepare(x=FEEDS["x"])
    handle, stream.state = api.handle(stream), {"h": noise(1, 5, 24)}
    assert api.step(handle, FEEDS["x"], None) == api.reset(handle) == api.NOT_PLANNED


def test_a_stream_is_prepared_for_a_new_size_by_its_old_plan(api):
    model = rnnprim.Model(parse("(float[T] x, float sum) => (float[T] y, float next) {"
                                "y = Add(x, sum) next = ReduceSum<keepdims = 0>(y) }"))  # fmt: skip
    stream, twin = (model.stream({"sum": "next"}) for _ in range(2))
    for length in 5, 9, 3, 30:
        stream.prepare(x=noise(length))
        assert api.step(stream, noise(length), y := np.empty(length, np.float32)) == api.OK
        assert same_bits(y, twin.step(x=noise(length)))
    assert model._whole.plans_made == 1


def test_integers_pass_as_floats_only_where_those_hold_them(api):
    text = "(uint8[2] x, int64 total) => (int32[2] y, int64 next) {"
    text += "y = Cast<to = 6>(x) sum = ReduceSum<keepdims = 0>(y) wide = Cast<to = 7>(sum)"
    stream = rnnprim.Model(parse(text + "next = Add(total, wide) }")).stream({"total": "next"})
    y, state = np.zeros(2, np.float32), np.float32([2**24])
    assert api.step(stream, np.float32([256, 0]), y) == api.BAD_VALUE
    assert api.set_state(stream, np.float32([0.5])) == api.BAD_VALUE
    assert api.set_state(stream, state) == api.step(stream, np.float32([255, 0]), y) == api.OK
    assert (y.tolist(), stream.state["total"]) == ([255, 0], 2**24 + 255)
    assert api.get_state(stream, state) == api.BAD_VALUE
    assert api.step(stream, np.float32([1, 0]), y) == api.get_state(stream, state) == api.OK
    assert state == 2**24 + 256


COUNTING = """
from cases import PRECISIONS
from onnx_models import detector
for rows in 1, 3000:
    for precision in PRECISIONS:
        stream = rnnprim.Model(detector(rows)).astype(precision).stream({"h": "next"})
        print(*consumer.count_model_allocations(counter, stream, room.ctypes.data))
"""


@pytest.mark.linux
def test_a_step_allocates_nothing(count_allocations):
    assert count_allocations(COUNTING, Path(__file__).parent) == "0 0\n" * 10
