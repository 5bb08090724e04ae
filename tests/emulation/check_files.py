"""Files from the x86 host, written by write_files.py, mean the same on the emulated machine."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from cases import BOUNDS, Case, error, same_bits

import rnnprim
from rnnprim.driver.reference import Reference

FOLDER = Path(os.environ["RNNPRIM_HOST_FILES"])
CHECKPOINTS = ["float32.pt", "float64.pt", "bfloat16.pt", "float16.pt", "legacy.pt", "lstm.npz"]


def tensors(path):
    return [array for _, array in sorted(rnnprim.read_tensors(path).items())]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_pytorch_checkpoint_gives_pytorchs_output(name):
    with np.load(FOLDER / "expected.npz") as expected:
        assert error(rnnprim.load(FOLDER / name)(expected["x"])[0], expected["y"]) < 5e-6


@pytest.mark.parametrize("precision", BOUNDS)
def test_a_network_is_saved_as_the_host_saves_it(precision, tmp_path):
    case, theirs = Case(hidden=9, seed=1), FOLDER / f"{precision}.safetensors"
    x, _ = case.inputs()
    net = case.net.astype(precision)
    net.save(tmp_path / "ours")
    assert same_bits(tensors(tmp_path / "ours"), tensors(theirs))
    assert same_bits(rnnprim.load(theirs)(x), net(x))
    assert same_bits(pickle.loads(pickle.dumps(net))(x), net(x))


def test_a_saved_model_opens():
    path = Path(__file__).parents[1] / "model" / "version2.safetensors"
    x = np.sin(np.arange(30, dtype=np.float32)).reshape(5, 2, 3)
    w, r = (np.sin(np.arange(4 * n)).reshape(4, n).T.reshape(1, 1, n, 1, 4) for n in (3, 4))
    (y,) = rnnprim.Model(path).run(None, {"x": x, "flag": True})
    assert error(y[:, 0], Reference("rnn", w, r)(x)[0]) < 5e-6


@pytest.mark.parametrize("precision, bound", [("f32", 5e-6), ("int16", 1e-3)])
def test_a_whole_model_gives_onnx_runtimes_output(precision, bound):
    with np.load(FOLDER / "detector.npz") as arrays:
        feeds = dict(arrays)
    expected, model = feeds.pop("y"), rnnprim.Model(FOLDER / f"detector-{precision}.safetensors")
    assert error(model.run(["y"], feeds)[0], expected) < bound


def test_the_file_of_version_1_opens():
    net = rnnprim.load(Path(__file__).parents[1] / "formats" / "version1.safetensors")
    x = np.sin(np.arange(48, dtype=np.float32)).reshape(4, 4, 3)
    weights = net.weights
    assert net.precision == ("f32", "bf16", "f16", "int8")
    for layer, values in enumerate(weights["weights_layer"]):  # the formula that made the file
        expected = np.sin(5 * (layer * values.size + np.arange(values.size))) / 2
        np.testing.assert_allclose(values.ravel(), expected, atol=2e-3)
    assert error(net(x), Reference("lstm", **weights, direction="sum", batch_first=True)(x)) < 0.02
