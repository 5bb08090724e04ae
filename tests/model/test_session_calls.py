"""`Model` takes the arguments of ONNX Runtime's session, and has its methods."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import (
    assert_close,
    assert_matches,
    detector,
    detector_feeds,
    noise,
    parse,
    session,
)

import rnnprim

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
FEEDS = detector_feeds()


def fields(ports):
    return [(port.name, port.shape, port.type) for port in ports]


def relatives(model, tmp_path):
    """The model, and those that must describe themselves as it does."""
    model.save(tmp_path / "saved")
    saved, pickled = rnnprim.Model(tmp_path / "saved"), pickle.loads(pickle.dumps(model))
    return [model, saved, pickled, model.astype("f32")]


@pytest.mark.parametrize(
    "keywords",
    [
        {"sess_options": onnxruntime.SessionOptions(), "providers": [CPU]},
        {"providers": []},
        {"providers": ((CUDA, {"device_id": 0}), CPU)},
        {"providers": [CUDA, CPU], "provider_options": [{}, {}]},
    ],
)
def test_a_model_takes_the_arguments_of_a_session(keywords):
    model, theirs = rnnprim.Model(path_or_bytes=detector(), **keywords), session(detector())
    got = model.run(output_names=[], input_feed=FEEDS, run_options=onnxruntime.RunOptions())
    assert_close(got, theirs.run(None, FEEDS))
    assert model.get_providers() == [CPU]
    assert model.get_provider_options() == {CPU: {}}


@pytest.mark.parametrize(
    "keywords, kind, message",
    [
        ({"providers": [CUDA]}, ValueError, "providers names.*CUDA.*CPU"),
        ({"providers": [(CUDA, {})]}, ValueError, "providers names"),
        ({"providers": CPU}, TypeError, "providers is"),
        ({"providers": [3]}, TypeError, "providers holds 3"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, ValueError, "provider_options has 2"),
        ({"providers": [CPU], "provider_options": [1]}, TypeError, "provider_options is"),
        ({"sess_options": [CPU]}, TypeError, "sess_options is a list"),
        ({"sess_options": SimpleNamespace(intra_op_num_threads="1")}, TypeError, "intra_op"),
    ],
)
def test_a_wrong_argument_is_named(keywords, kind, message):
    with pytest.raises(kind, match=message):
        rnnprim.Model(detector(), **keywords)


def test_run_options_can_stop_a_call():
    model, options = rnnprim.Model(detector()), onnxruntime.RunOptions()
    options.terminate = True
    with pytest.raises(ValueError, match="terminate"):
        model.run(None, FEEDS, options)
    with pytest.raises(TypeError, match="run_options is a dict"):
        model.run(None, FEEDS, {})


@pytest.mark.linux
def test_the_options_cap_the_threads_of_that_model_alone(tmp_path):
    text = "(float[N, 256] x) => (float[N, 256] y) { y = MatMul(x, w) }"
    onnx.save(parse(text, w=noise(256, 256)), tmp_path / "m.onnx")
    script = """
import os, pickle, sys, types, numpy as np, rnnprim
rnnprim.set_num_threads(4)
rnnprim._core.base.team.insist_on_threads(True)
feeds, before = {"x": np.ones((512, 256), np.float32)}, len(os.listdir("/proc/self/task"))
for threads in 1, 2, 0:
    model = rnnprim.Model(sys.argv[1], types.SimpleNamespace(intra_op_num_threads=threads))
    for each in model, model.astype("bf16"), pickle.loads(pickle.dumps(model)):
        each.run(["y"], feeds), each.stream({}).step(**feeds), each.profile(feeds)
    print(len(os.listdir("/proc/self/task")) - before)
"""
    command = [sys.executable, "-c", script, tmp_path / "m.onnx"]
    one, two, free = map(int, subprocess.check_output(command, text=True).split())
    assert one == 0 < two <= 2 < free  # the pool and OpenMP may each have a worker


def test_lists_and_ort_values_are_fed_as_in_onnx_runtime():
    text = """(float[N, 2] x, int32[N] i, bool[N] b) => (float[N, 2] y, int32[N] j, bool[N] c) {
        y = Neg(x) j = Neg(i) c = Not(b)
    }"""
    arrays = {"x": noise(2, 2), "i": np.array([3, -4], np.int32), "b": np.array([True, False])}
    assert_matches(
        parse(text),
        {name: array.tolist() for name, array in arrays.items()},
        {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in arrays.items()},
        {"x": [[1, 2], np.ones(2)], "i": [3.0, -4.5], "b": [2, 0.0]},
        arrays | {"unused": None},
    )
    for wrong in [2**31, 0], [2**63, 0], [2**70, 0], [np.nan, 0], ["a", "b"], [[1], 2]:
        with pytest.raises((ValueError, TypeError), match="input 'i'"):
            rnnprim.Model(parse(text)).run(None, arrays | {"i": wrong})


def test_a_scalar_input_is_used_as_it_comes():
    text = "(int64 rate) => (int64 twice) { twice = Add(rate, rate) }"
    assert_matches(parse(text), *({"rate": np.full(shape, 8)} for shape in [(), 1, (1, 1), 3]))


def test_a_scalar_stands_for_shape_1():
    text = "(float[2] x, float[1] last) => (float[3] y) { y = Concat<axis = 0>(x, last) }"
    model = rnnprim.Model(parse(text))
    assert model.run(None, {"x": [1, 2], "last": np.float32(3)})[0].tolist() == [1, 2, 3]
    assert model.stream({}, last=3).step(x=[1, 2])[0].tolist() == [1, 2, 3]


def with_defaults():
    text = """(float[N, 3] x, float[3, 3] w, float[M] h, int64[2] shape)
        => (float[A, B] y, float[M] next) {
        product = MatMul(x, w)
        twice = Add(h, h)
        next = Identity(twice)
        sum = Add(product, twice)
        y = Reshape(sum, shape)
    }"""
    return parse(text, w=noise(3, 3), h=noise(3), shape=[-1, 3])


def test_an_input_with_a_default_may_be_fed(tmp_path):
    theirs = session(with_defaults())
    both = {"w": noise(3, 3, seed=1), "shape": np.array([3, -1])}
    extras = [{}, {"h": noise(1)}, both, {"h": None}, {}]
    for model in relatives(rnnprim.Model(with_defaults()), tmp_path):
        assert fields(model.get_inputs()) == fields(theirs.get_inputs())
        assert fields(model.get_overridable_initializers()) == fields(
            theirs.get_overridable_initializers()
        )
        for extra in extras:
            feeds = {"x": noise(2, 3)} | extra
            assert_close(model.run(None, feeds), theirs.run(None, feeds))
            assert_close(model.run(["next"], feeds), theirs.run(["next"], feeds))
    with pytest.raises(ValueError, match=r"input 'w' has shape \(2, 3\)"):
        model.run(None, {"x": noise(2, 3), "w": noise(2, 3)})
    with pytest.raises(ValueError, match="lack the input 'x'"):
        model.run(None, {"h": noise(3)})


def test_a_narrow_model_takes_weights_in_place_of_its_own():
    feeds = {"x": noise(2, 3), "w": noise(3, 3, seed=1)}
    got = rnnprim.Model(with_defaults()).astype("int8").run(None, feeds)
    assert_close(got, session(with_defaults()).run(None, feeds), 0.02)


def test_calibration_takes_the_feeds_that_a_call_takes():
    feeds = [{"x": noise(2, 3), "h": None}, {"x": noise(2, 3).tolist(), "shape": [3.0, 2.0]}]
    small, _ = rnnprim.calibrate(rnnprim.Model(with_defaults()), feeds, tolerance=0.05)
    assert_close(small.run(None, feeds[0]), session(with_defaults()).run(None, feeds[0]), 0.05)


def test_a_stream_starts_at_the_default():
    stream = rnnprim.Model(with_defaults()).stream({"h": "next"})
    stream.step(x=noise(2, 3))
    assert np.array_equal(pickle.loads(pickle.dumps(stream)).state["h"], 2 * noise(3))


def test_an_old_file_lists_initializers_that_cannot_be_fed():
    proto = with_defaults()
    proto.ir_version = 3
    model = rnnprim.Model(proto)
    assert model.get_overridable_initializers() == session(proto).get_overridable_initializers()
    with pytest.raises(ValueError, match="no input 'h'"):
        model.run(None, {"x": noise(2, 3), "h": noise(3)})


@pytest.mark.parametrize("is_described", [False, True])
def test_metadata_is_onnx_runtimes(is_described, tmp_path):
    proto = detector()
    if is_described:
        onnx.helper.set_model_props(proto, {"rate": "16000", "alphabet": "aé\n語"})
        proto.producer_name, proto.domain, proto.model_version = "maker", "org.example", 0
        proto.doc_string, proto.graph.doc_string = "of the model", "of the graph"
    theirs = session(proto).get_modelmeta()
    expected = {name: getattr(theirs, name) for name in dir(theirs) if not name.startswith("_")}
    for model in relatives(rnnprim.Model(proto), tmp_path):
        model.get_modelmeta().custom_metadata_map.clear()
        assert model.get_modelmeta()._asdict() == expected
