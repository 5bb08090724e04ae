"""rnnprim's own file."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from cases import GATES

import rnnprim
import rnnprim.formats._native
from rnnprim.driver.reference import Reference

FIXTURE = Path(__file__).with_name("version1.safetensors")
X = np.sin(np.arange(48, dtype=np.float32)).reshape(4, 4, 3)


def arguments(cell="lstm", layers=4):
    """Weights from a formula, which no library's random generator can change, and settings."""

    def wave(*shape):
        return np.sin(np.arange(np.prod(shape)) * len(shape)).reshape(shape).astype("f4") / 2

    gates, hidden = GATES[cell], 5 if cell == "lstm" else 3
    weights = {
        "weights_layer": wave(layers, 2, 3, gates, hidden),
        "weights_iter": wave(layers, 2, 3, gates, hidden)[..., ::-1],
        "bias": wave(layers, 2, gates + cell.startswith("lbr"), hidden),
    }
    if cell == "lstm":
        weights["weights_peephole"] = wave(layers, 2, 3, hidden)
        weights["weights_projection"] = wave(layers, 2, hidden, 3)
    return weights | {"direction": "sum", "batch_first": True}


def assert_same_bits(a, b):
    assert repr(a) == repr(b)
    attention = X[..., :1] if "augru" in a.cell else None
    np.testing.assert_equal(a(X, attention=attention), b(X, attention=attention))


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "net.safetensors"
    rnnprim.RNN("lstm", **arguments()).save(path)
    return path


def edit(path, change):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    arrays = safetensors.numpy.load(path.read_bytes())
    change(metadata, arrays)
    safetensors.numpy.save_file(arrays, path, metadata)


@pytest.mark.parametrize("cell", GATES)
def test_a_saved_network_keeps_its_bits_in_every_precision(path, isa, cell):
    net = rnnprim.RNN(cell, **arguments(cell))
    precisions = ["f32", "bf16", "f16", "int8"]
    scales = {"data_multiplier": 60.0, "weights_multipliers": 200.0}
    if cell == "lstm":
        scales["projection_multipliers"] = np.linspace(100, 200, 3)
    for each in (
        *map(net.astype, [*precisions, precisions]),
        net.quantize(data_shift=64.5, **scales),
        net.quantize(data="s8", **scales),
        net.linearized([0.25] * GATES[cell]),
    ):
        each.save(path)
        assert_same_bits(rnnprim.load(path), each)
        assert_same_bits(pickle.loads(pickle.dumps(each)), each)


def test_every_setting_is_kept(path):
    settings = {"stacking": "separate", "activation": "relu", "alpha": 0.1, "bias": None}
    net = rnnprim.RNN("lstm", **arguments() | settings, gate_activation="hard_sigmoid_1/6")
    net.save(path)
    assert_same_bits(rnnprim.load(path), net)


def test_a_state_of_another_width_is_kept(path):
    weights = {name: arguments("rnn", 1)[name] for name in ("weights_layer", "weights_iter")}
    weights["weights_iter"] = weights["weights_iter"][:, :, :2]
    net = rnnprim.RNN("rnn", **weights, direction="sum", state_size=2).astype("int8")
    net.save(path)
    np.testing.assert_equal(rnnprim.load(path)(X[:1], X[:2, :, :2]), net(X[:1], X[:2, :, :2]))


def test_a_file_opens_on_another_isa(path, isa):
    with rnnprim.isa.use("generic"):
        net = rnnprim.RNN("lstm", **arguments()).astype(["f32", "bf16", "f16", "int8"])
    net.save(path)
    loaded = rnnprim.load(path)
    assert_same_bits(loaded, net.to_isa(rnnprim.isa.active()))


def test_the_version_1_fixture_still_opens(isa):
    """It was saved on x86-64, and must never be written again."""
    net = rnnprim.load(FIXTURE)
    assert net.precision == ("f32", "bf16", "f16", "int8")
    assert_same_bits(net, rnnprim.RNN("lstm", **arguments()).astype(net.precision))
    np.testing.assert_allclose(net(X)[0], Reference("lstm", **arguments())(X)[0], atol=0.01)


def static(network_type):
    """With the first fixture, it gives every field and array of version 1 a value of its own."""
    settings = {"stacking": "separate", "activation": "relu", "alpha": 0.25}
    net = network_type(
        "lstm", **arguments(layers=2), **settings, gate_activation="hard_sigmoid_0.2"
    )
    return net.linearized([0.5, 0.25, 1.0, 0.75], 1.5).quantize(
        data_multiplier=60.0,
        data_shift=100.5,
        weights_multipliers=np.linspace(150, 250, 20),
        projection_multipliers=[100, 150, 200],
    )


def test_the_static_version_1_fixture_still_opens(isa):
    """It too must never be written again."""
    net = rnnprim.load(FIXTURE.with_stem("version1_static"))
    assert_same_bits(net, static(rnnprim.RNN))
    np.testing.assert_allclose(net(X)[0], static(Reference)(X)[0], atol=1.01 / 60)


def test_an_unknown_setting_is_refused(path):
    def add_clip(metadata, _):
        metadata["rnnprim.settings"] = '{"clip": 3, ' + metadata["rnnprim.settings"][1:]

    edit(path, add_clip)
    with pytest.raises(ValueError, match=r"net\.safetensors: the setting 'clip' is unknown"):
        rnnprim.load(path)


def test_pickled_bytes_that_are_no_network_are_refused():
    for data in (FIXTURE.read_bytes()[:-1], safetensors.numpy.save({"x": X})):
        with pytest.raises(ValueError, match=r"truncated|did not write"):
            rnnprim.formats._native.loads(data)


def test_keywords_apply_or_are_refused(path):
    y, _ = rnnprim.load(path, batch_first=False)(X.swapaxes(0, 1))
    np.testing.assert_array_equal(y.swapaxes(0, 1), rnnprim.load(path)(X)[0])
    with pytest.raises(ValueError, match="applies to a plain RNN"):
        rnnprim.load(path, nonlinearity="relu")
    with pytest.raises(ValueError, match="no recurrent layer named 'encoder'"):
        rnnprim.load(path, "encoder")


@pytest.mark.parametrize("entry", ["int8", "int16", ("f32", "f16")])
def test_a_file_is_of_version_2(entry, path):
    rnnprim.RNN("lstm", **arguments()).astype([entry] * 4).save(path)
    seen = {}
    edit(path, lambda metadata, _: seen.update(metadata))
    assert seen["rnnprim.version"] == "2"


def test_int16_weights_whose_sums_could_overflow_are_refused(path):
    rnnprim.RNN("lstm", **arguments()).astype("int16").save(path)
    name = "0.weights_layer"
    edit(path, lambda _, arrays: arrays.update({name: np.full_like(arrays[name], 32767)}))
    with pytest.raises(ValueError, match=r"weights_layer\[0\] has an output channel of norm"):
        rnnprim.load(path)


def test_a_newer_version_is_refused(path):
    edit(path, lambda metadata, _: metadata.update({"rnnprim.version": "3"}))
    with pytest.raises(ValueError, match=r"net\.safetensors: .*version is 3.*newer rnnprim"):
        rnnprim.load(path)


def test_each_missing_or_misshapen_array_is_refused(path):
    def damages(name):
        yield lambda _, arrays: arrays.pop(name)
        yield lambda _, arrays: arrays.update({name: arrays[name][..., 1:].copy()})
        yield lambda _, arrays: arrays.update({name: arrays[name].astype(np.int64)})

    for name in rnnprim.read_tensors(FIXTURE):
        for damage in damages(name):
            path.write_bytes(FIXTURE.read_bytes())
            edit(path, damage)
            with pytest.raises(ValueError, match=r"net\.safetensors: "):
                rnnprim.load(path)


@pytest.mark.parametrize(
    "settings", ["", "[]", "{}", json.dumps({"cell": "lstm"}), "[" * 10**5], ids=len
)
def test_damaged_settings_are_refused(path, settings):
    edit(path, lambda metadata, _: metadata.update({"rnnprim.settings": settings}))
    with pytest.raises(ValueError, match=r"net\.safetensors: "):
        rnnprim.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*net\.safetensors"):
        rnnprim.RNN("rnn", **arguments("rnn")).save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_saving_takes_only_a_path(path):
    with path.open("rb") as file, pytest.raises(TypeError, match="path is a BufferedReader"):
        rnnprim.load(path).save(file)


@pytest.mark.posix
def test_saving_follows_a_link_and_keeps_permissions(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o640)
    rnnprim.RNN("rnn", **arguments("rnn")).save(link)
    assert link.is_symlink()
    assert (rnnprim.load(path).cell, path.stat().st_mode & 0o777) == ("rnn", 0o640)
