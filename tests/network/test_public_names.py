"""Public names last for ever, so none may appear by accident."""

import importlib
import pkgutil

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
        *("final_state", "stream", "forward_train", "save"),
        *("with_weights", "astype", "quantize", "linearized", "to_isa"),
    }
    assert public(rnnprim.Stream) == {"network", "batch", "state", "step", "reset"}
