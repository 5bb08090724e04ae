"""Files and pickles that released versions wrote open whole, and give the results they gave.

Each folder beside this file holds what one format version saved. They are never made again.
"""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import things
import torch
from cases import error
from torch import nn

import rnnprim
import rnnprim.torch

FOLDER = Path(__file__).with_name("version1")
RESULTS = dict(np.load(FOLDER / "results.npz"))
X = RESULTS["x"]
SECOND = FOLDER.with_name("version2")
each = pytest.mark.parametrize


def unpickled(name, folder=FOLDER):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


@each("name", ["f32", "bf16", "f16", "int8", "u8"])
def test_a_saved_file(name, isa):
    net = rnnprim.load(FOLDER / f"{name}.safetensors")
    assert net.precision == name.replace("u8", "int8")
    assert error(net(X)[0], RESULTS[name]) < 1e-5


@each(("name", "precision"), [("int16", "int16"), ("pairs", (("f32", "int16"), ("int8", "f16")))])
def test_a_saved_file_of_version_2(name, precision, isa):
    net = rnnprim.load(SECOND / f"{name}.safetensors")
    assert net.precision == precision
    with np.load(SECOND / "results.npz") as results:  # an ISA's norms may round an operand apart
        assert error(net(results["x"])[0], results[name]) < 1e-4


def test_a_pickled_network(isa):
    net = unpickled("network")
    assert net.precision == ("f16", "int8")
    assert error(net(X)[0], RESULTS["network"]) < 1e-5


@pytest.mark.recent
def test_a_pickled_stream_goes_on_from_its_state(isa):
    assert error(unpickled("stream")(X), RESULTS["stream"]) < 1e-5


@pytest.mark.recent
@each("name", ["f32", "bf16", "f16", "int8"])
def test_a_pickled_linear(name, isa):
    layer = unpickled(f"linear_{name}")
    assert (type(layer), layer.precision) == (rnnprim.Linear, name)
    assert error(layer(X), RESULTS[f"linear_{name}"]) < 1e-5


@each("kind", ["RNN", "LSTM", "GRU", "AUGRU"])
def test_a_pickled_drop_in(kind):
    name, x = f"torch_{kind.lower()}", torch.from_numpy(X)
    module = unpickled(name)
    assert type(module) is getattr(rnnprim.torch, kind)
    y = module(x, x[..., :1].abs())[0] if kind == "AUGRU" else module(x)[0]
    assert error(y.detach(), RESULTS[name]) < 1e-5


@pytest.mark.recent
def test_pickled_gradients_and_reports():
    gradients, report = unpickled("gradients"), unpickled("report")
    assert (type(gradients), type(report)) == (rnnprim.Gradients, rnnprim.CalibrationReport)
    assert gradients.x.shape == (5, 2, 3) and gradients.weights_iter[0].shape == (1, 3, 4, 3)
    assert report.tolerance == 0.01 and f"    0  {report.precisions[0]}" in str(report)


class Doubled(nn.GRU):
    """A pickle of version 2 names this class."""

    def forward(self, x):
        return 2 * super().forward(x)[0], None


def _torch(module, *state):
    return module(torch.from_numpy(X), *state)[0].detach()


CALLS = {
    "network": lambda net: net(X)[0],
    "stream": lambda stream: stream(X),
    "linear": lambda layer: layer(X),
    "model": lambda model: model.run(["y"], {"x": X, "h": np.ones((1, X.shape[1], 4))})[0],
    "model_stream": lambda stream: stream.step(x=X)[0],
    "torch_cell": lambda cell: cell(torch.from_numpy(X[0]))[0].detach(),
    "torch_frozen": _torch,
    "torch_subclass": _torch,
    "torch_scan": lambda layer: _torch(layer, torch.ones(X.shape[1], 4)),
}


@pytest.mark.recent
@each("name", CALLS)
def test_a_pickle_of_version_2(name):
    thing = unpickled(name, SECOND)
    with np.load(SECOND / "pickles.npz") as results:
        assert error(CALLS[name](thing), results[name]) < 1e-4
    if name.startswith("torch"):
        assert rnnprim.torch.report(thing)[0].in_rnnprim


@pytest.mark.recent
@each(
    ("folder", "name"),
    [("version1", name) for name in things.FIRST]
    + [("version2", name) for name in things.FIRST | things.SECOND],
)
def test_each_kind_of_object(folder, name):
    data, expected = unpickled("things", FOLDER.with_name(folder))[name]
    assert expected
    np.testing.assert_allclose(things.results(name, pickle.loads(data)), expected, 1e-4, 1e-5)


@pytest.mark.recent
def test_a_pickle_names_no_private_module():
    objects = [unpickled(name, SECOND) for name in CALLS]
    data = pickle.dumps([*objects, unpickled("gradients"), unpickled("report")], 2)
    names = {name for code, name, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    modules = {name.split()[0] for name in names if name.startswith("rnnprim")}
    assert modules == {"rnnprim", "rnnprim.torch"}


def test_the_loader_knows_the_class_of_an_accelerated_subclass(tmp_path):
    torch.save(rnnprim.torch.accelerate(Doubled(3, 4, batch_first=True)), tmp_path / "whole.pt")
    with pytest.warns(UserWarning, match="Doubled is not a PyTorch class"):
        assert rnnprim.load(tmp_path / "whole.pt").batch_first
