"""Opening, calling, narrowing, profiling and saving a model."""

import copy
import gc
import json
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from cases import error, same_bits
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

each = pytest.mark.parametrize
FEEDS = detector_feeds()


@pytest.fixture(scope="module")
def model():
    return rnnprim.Model(detector())


def test_it_runs_on_the_isa_that_was_active_when_it_was_made(isa):
    model = assert_matches(detector(), FEEDS, detector_feeds(37))
    with rnnprim.isa.use("generic"):
        assert_matches(detector(), FEEDS)
        later = model.astype("f32").run(None, FEEDS)
    assert model.isa == isa
    assert same_bits(later, model.run(None, FEEDS))


def test_every_kind_of_source_gives_the_same_model(model, tmp_path):
    onnx.save(detector(), tmp_path / "whole.onnx")
    onnx.save(detector(), tmp_path / "parts.onnx", save_as_external_data=True, size_threshold=0)
    model.save(saved := tmp_path / "saved")
    files = tmp_path / "whole.onnx", str(tmp_path / "parts.onnx"), saved
    for source in *files, saved.read_bytes(), detector().SerializeToString():
        assert same_bits(rnnprim.Model(source).run(None, FEEDS), model.run(None, FEEDS))
    with pytest.raises(TypeError, match="path_or_bytes is a int"):
        rnnprim.Model(3)
    with pytest.raises(FileNotFoundError):
        rnnprim.Model(tmp_path / "absent.onnx")


def test_read_tensors_gives_the_initializers_of_every_graph(tmp_path):
    text = """(bool flag) => (float[1] y) {
        y = If(flag) <then_branch = yes () => (float[1] a) <float[1] w = {1}> { a = Neg(w) },
                      else_branch = no () => (float[1] b) <float[1] w = {2}> { b = Neg(w) }>
    }"""
    proto = parse(text, table=noise(20, 30), words=np.array(["a"], object))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True)
    tensors = rnnprim.read_tensors(tmp_path / "m.onnx")
    assert list(tensors) == ["table", "w", "w#4"]
    assert same_bits(list(tensors.values()), [noise(20, 30), np.float32([1]), np.float32([2])])
    assert all(array.flags.writeable for array in tensors.values())


def test_inputs_and_outputs_are_described_as_onnx_runtime_does(model):
    theirs = session(detector())
    for method in "get_inputs", "get_outputs":
        lists = [[(p.name, p.shape, p.type) for p in getattr(m, method)()] for m in (model, theirs)]
        assert lists[0] == lists[1]
    model.get_inputs()[0].shape.clear()
    assert model.get_inputs()[0].shape == ["N", 2, 9]


def test_outputs_come_as_asked_and_are_new(model):
    y, state = model.run(None, FEEDS)
    twice = model.run(["next", "y", "next"], FEEDS)
    assert same_bits(twice, [state, y, state])
    assert not np.shares_memory(twice[0], twice[2])
    assert same_bits(model.run([], FEEDS), [y, state])


def test_inputs_and_constants_that_are_outputs_are_copied_and_keep_their_types():
    text = "(int32[2] x) => (int32[2] x, int64[2] big, bool[2] same) { same = Equal(x, x) }"
    model, x = rnnprim.Model(parse(text, big=[2**20 + 1, -1])), np.int32([1, 2])
    for _ in range(2):
        results = model.run(None, {"x": x})
        assert same_bits(results, [np.int32([1, 2]), np.int64([2**20 + 1, -1]), np.ones(2, bool)])
        for array in results:
            array[...] = 0


def test_nodes_that_the_outputs_do_not_need_do_not_run():
    text = "(float[3] x, int64 i) => (float[3] a, float b) { a = Neg(x) b = Gather(x, i) }"
    model, feeds = rnnprim.Model(parse(text)), {"x": noise(3), "i": np.array(3)}
    assert same_bits(model.run(["a"], feeds), [-noise(3)])
    with pytest.raises(ValueError, match="index from input 'i' is 3; expected -3 to 2"):
        model.run(None, feeds)


def test_feeds_may_have_any_strides_and_be_float64(model):
    x = np.asfortranarray(FEEDS["x"][::-1], np.float64)[::-1]
    feeds = {"gain": 0.5, "x": x, "h": FEEDS["h"].astype(">f4")}
    assert same_bits(model.run(None, feeds), model.run(None, FEEDS))


def test_a_batch_may_be_empty_and_nan_stays_in_its_row(model):
    assert [y.shape for y in model.run(None, detector_feeds(0))] == [(0, 3), (1, 0, 24)]
    feeds = detector_feeds()
    feeds["x"][0, 0, 0] = np.nan
    y = model.run(None, feeds)[0]
    assert np.isnan(y[0]).all()
    assert same_bits(y[1], model.run(None, FEEDS)[0][1])


@each(
    "names, feeds, kind, message",
    [
        (None, {"x": 0, "h": 0}, ValueError, "lack the input 'gain'"),
        (None, FEEDS | {"z": 0}, ValueError, "no input 'z'; it has 'x', 'h', 'gain'"),
        (
            None,
            FEEDS | {"x": noise(2, 9)},
            ValueError,
            r"'x' has shape \(2, 9\); expected \(N, 2, 9",
        ),
        (None, FEEDS | {"x": noise(2, 2, 8)}, ValueError, r"input 'x' has shape \(2, 2, 8\)"),
        (None, FEEDS | {"h": noise(1, 3, 24)}, ValueError, r"\(GRU\).*'h' \(1, 3, 24\)"),
        (None, FEEDS | {"x": "text"}, TypeError, "input 'x'"),
        (None, list(FEEDS.values()), TypeError, "input_feed is a list"),
        (["last"], FEEDS, ValueError, "no output 'last'; it has 'y', 'next'"),
        ("y", FEEDS, TypeError, "output_names must be a list"),
    ],
)
def test_a_wrong_call_names_its_fault(model, names, feeds, kind, message):
    with pytest.raises(kind, match=message):
        model.run(names, feeds)


def test_threads_share_a_model_and_its_plans():
    model, calls = rnnprim.Model(detector()), [detector_feeds(1 + i % 5, i) for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feeds: model.run(None, feeds), calls))
    assert same_bits(results, [model.run(None, feeds) for feeds in calls])


def test_a_model_is_freed_without_the_collector():
    gc.disable()
    try:
        model = rnnprim.Model(detector())
        model.run(["y"], FEEDS)
        reference, model = weakref.ref(model), None
        assert reference() is None
    finally:
        gc.enable()


def test_astype_narrows_every_product(isa, precision):
    model = rnnprim.Model(detector())
    narrow = model.astype(precision)
    assert narrow.precisions == dict.fromkeys(["features", "sequence", "scores"], precision)
    miss = error(narrow.run(None, FEEDS), model.run(None, FEEDS))
    assert miss == 0 if precision == "f32" else 0 < miss < 0.03
    assert same_bits(narrow.astype("f32").run(None, FEEDS), model.run(None, FEEDS))


def test_astype_narrows_the_products_that_it_names(model):
    (y, state), (exact_y, exact_state) = (
        m.run(None, FEEDS) for m in (model.astype({"scores": "int8"}), model)
    )
    assert same_bits(state, exact_state)
    assert 0 < error(y, exact_y) < 0.03
    for wrong, message in [("f8", "precision must be one of"), ({"y": "f16"}, "names 'y'"),
                           ({"scores": "f8"}, "precision of 'scores'")]:  # fmt: skip
        with pytest.raises(ValueError, match=message):
            model.astype(wrong)


def test_a_profile_covers_the_nodes_that_compute(model):
    profile = model.profile(FEEDS)
    assert {name for row in profile for name in row.nodes} >= {"features", "sequence", "y"}
    assert sum(row.share for row in profile) == pytest.approx(1)
    assert len(str(profile).splitlines()) == len(profile) + 2


def test_saving_and_pickling_keep_the_bits_and_the_precisions(model, tmp_path):
    narrow = model.astype({"sequence": ("f32", "bf16"), "scores": "int8"})
    narrow.save(tmp_path / "model")
    for again in rnnprim.Model(tmp_path / "model"), pickle.loads(pickle.dumps(narrow)):
        assert (again.precisions, again.get_inputs()) == (narrow.precisions, narrow.get_inputs())
        assert same_bits(again.run(None, FEEDS), narrow.run(None, FEEDS))
    assert copy.deepcopy(narrow) is narrow


def test_the_file_of_version_2_still_opens(isa):
    """It is this model, saved. The check of an installed wheel runs it too."""
    text = """(float[T, N, 3] x, bool flag) => (float[T, 1, N, 4] y) {
        y = If(flag) <
            then_branch = yes () => (float[T, 1, N, 4] a) { a = RNN<hidden_size = 4>(x, w, r) },
            else_branch = no () => (float[1, 1, 1, 4] b) {
                b = Constant<value = float[1, 1, 1, 4] {1, 2, 3, 4}>()
            }>
    }"""
    w, r = (np.sin(np.arange(4 * n, dtype="f8")).astype("f").reshape(1, 4, n) for n in (3, 4))
    theirs = session(parse(text, w=w, r=r))
    saved = rnnprim.Model(Path(__file__).with_name("version2.safetensors"))
    for flag in True, False:
        feeds = {"x": noise(5, 2, 3), "flag": np.array(flag)}
        assert_close(saved.run(None, feeds), theirs.run(None, feeds))


def test_a_saved_model_runs_without_onnx(model, tmp_path):
    model.save(tmp_path / "model")
    np.savez(tmp_path / "feeds.npz", **FEEDS)
    script = """import sys; sys.modules["onnx"] = None; import numpy as np, rnnprim
assert "rnnprim._graph" not in sys.modules
np.save("y.npy", rnnprim.Model("model").run(["y"], np.load("feeds.npz"))[0])"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert same_bits(np.load(tmp_path / "y.npy"), model.run(None, FEEDS)[0])


def test_saved_networks_and_saved_models_are_told_apart(model, tmp_path):
    model.save(tmp_path / "model")
    rnnprim.RNN("rnn", *np.ones((2, 1, 1, 2, 1, 2))).save(tmp_path / "network")
    with pytest.raises(ValueError, match=r"whole model; open it with rnnprim\.Model"):
        rnnprim.load(tmp_path / "model")
    with pytest.raises(ValueError, match=r"network.*open it with rnnprim\.load"):
        rnnprim.Model(tmp_path / "network")


@each(
    "old, new, message",
    [
        ('"2"', '"3"', "version is 3.*newer rnnprim"),
        ("Sigmoid", "eval", "operator eval"),
        ("hidden_size", "scope", "GRU attribute scope"),
        (': \\"dense\\"', ': \\"bias\\"', "'bias' is missing, complex, or used twice"),
        ('[\\"scores\\"], [\\"y\\"]', '[\\"y\\"], [\\"y\\"]', "cycle"),
        ('[\\"scores\\"], [\\"y\\"]', '[3], [\\"y\\"]', "node 'y' is damaged"),
        ("2, 9]", "2, [9]]", "input or output 'x' is damaged"),
        ("nodes", "knots", "damaged"),
        ("f32", "f8", "precision of 'features'"),
    ],
)
def test_a_saved_file_is_not_trusted(model, tmp_path, old, new, message):
    model.save(path := tmp_path / "model")
    with safetensors.safe_open(path, "numpy") as file:
        text = json.dumps(file.metadata())
    assert old in text
    metadata = json.loads(text.replace(old, new))
    with pytest.raises(ValueError, match=message):
        rnnprim.Model(safetensors.numpy.save(safetensors.numpy.load_file(path), metadata))


def test_a_file_that_ends_early_is_refused(model, tmp_path):
    model.save(path := tmp_path / "model")
    for data in path.read_bytes(), detector().SerializeToString():
        for size in [*range(0, len(data), 997), len(data) - 1, len(data) - 6]:
            path.write_bytes(data[:size])
            for source in path, data[:size]:
                with pytest.raises(ValueError, match=r"truncated|damaged"):
                    rnnprim.Model(source)
