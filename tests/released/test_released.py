"""Files and pickles that released versions wrote open whole, and give the results they gave.

Each folder beside this file holds what one format version saved. They are never made again.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import error

import rnnprim
import rnnprim.torch

FOLDER = Path(__file__).with_name("version1")
RESULTS = dict(np.load(FOLDER / "results.npz"))
X = RESULTS["x"]
each = pytest.mark.parametrize


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@each("name", ["f32", "bf16", "f16", "int8", "u8"])
def test_a_saved_file(name, isa):
    net = rnnprim.load(FOLDER / f"{name}.safetensors")
    assert net.precision == name.replace("u8", "int8")
    assert error(net(X)[0], RESULTS[name]) < 1e-5


@each(("name", "precision"), [("int16", "int16"), ("pairs", (("f32", "int16"), ("int8", "f16")))])
def test_a_saved_file_of_version_2(name, precision, isa):
    folder = FOLDER.with_name("version2")
    net = rnnprim.load(folder / f"{name}.safetensors")
    assert net.precision == precision
    with np.load(folder / "results.npz") as results:  # an ISA's norms may round an operand apart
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
