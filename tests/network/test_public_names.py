"""Public names last for ever, so none may appear by accident."""

import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rnnprim

MODULES = ["rnnprim"] + [
    module.name
    for module in pkgutil.walk_packages(rnnprim.__path__, "rnnprim.")
    if "._" not in module.name
]


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


@pytest.mark.parametrize("name", MODULES)
def test_a_public_module_shows_no_name_outside_its_all(name):
    module = importlib.import_module(name)
    listed = set(getattr(module, "__all__", ()))
    assert all(hasattr(module, each) for each in listed)
    extra = public(module) - listed - {"annotations"}
    assert {each for each in extra if f"{name}.{each}" not in MODULES} == set()


def test_the_package_shows_only_its_all_and_its_modules():
    assert public(rnnprim) - set(rnnprim.__all__) <= {name.partition(".")[2] for name in MODULES}
    with pytest.raises(AttributeError, match="has no attribute 'LSTM'"):
        _ = rnnprim.LSTM


def test_the_members_of_networks_and_streams():
    assert public(rnnprim.RNN) == {
        *("cell", "direction", "stacking", "batch_first", "num_layers", "precision", "isa"),
        *("input_size", "hidden_size", "output_size", "nbytes", "layer_nbytes", "weights"),
        *("activation", "alpha", "gate_activation"),
        *("final_state", "trace", "stream", "forward_train", "save"),
        *("with_weights", "astype", "quantize", "linearized", "to_isa"),
    }
    assert public(rnnprim.Stream) == {"network", "batch", "state", "step", "reset", "take"}


def test_the_members_of_models_and_their_streams():
    model = rnnprim.Model(Path(__file__).parents[1] / "model" / "version2.safetensors")
    assert public(model) == {
        *("get_modelmeta", "get_overridable_initializers", "get_providers", "get_provider_options"),
        *("run", "stream", "profile", "get_inputs", "get_outputs"),
        *("astype", "precisions", "isa", "save"),
    }
    assert public(model.stream({})) == {"model", "state", "step", "prepare", "reset"}
    assert public(model.get_inputs()[0]) - public(()) == {"name", "type", "shape"}


def test_a_network_can_be_built_again_from_its_members():
    settings = {
        "cell": "lstm",
        "direction": "sum",
        "stacking": "separate",
        "activation": "relu",
        "alpha": 0.25,
        "gate_activation": "hard_sigmoid_1/6",
        "batch_first": True,
    }
    w, x = np.random.default_rng(0).normal(size=(2, 2, 3, 4, 3)), np.ones((2, 5, 3))
    net = rnnprim.RNN(weights_layer=w, weights_iter=w, **settings)
    assert {name: getattr(net, name) for name in settings} == settings
    assert np.array_equal(rnnprim.RNN(**net.weights, **settings)(x)[0], net(x)[0])
    tape = net.forward_train(x)[2]
    assert repr(tape) == f"Tape(nbytes={tape.nbytes})"


@pytest.mark.slow
def test_pytorch_is_imported_only_when_its_modules_are_asked_for():
    script = (
        "import inspect, sys, rnnprim; from rnnprim import *; inspect.getmembers(rnnprim);"
        "assert 'torch' not in sys.modules; print(rnnprim.torch.LSTM(2, 3))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "LSTM(2, 3)\n"
