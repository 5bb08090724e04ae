"""Loading holds two copies of the weights at most: the plain one and the packed one."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import safetensors.torch
import torch

import rnnprim

WIDTH = 768
# The peak is reset first, so that the imports' own temporaries do not hide any of the load's.
SCRIPT = """
import re, sys, pathlib, safetensors, rnnprim.formats

if sys.argv[1].endswith(".onnx"):
    import onnx
elif sys.argv[1].endswith((".keras", ".h5")):
    import h5py

def memory(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

rnnprim.RNN
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = memory("VmRSS")
rnnprim.load(sys.argv[1])
print(memory("VmHWM") - before)
"""


def write(path):
    """A bidirectional GRU, whose gates must be both reordered and stacked. Gives its size."""
    module = torch.nn.GRU(WIDTH, WIDTH, bidirectional=True)
    state = module.state_dict()
    match path.name:
        case "with_optimizer.pt":
            torch.save({"model": state, "moments": [v.clone() for v in state.values()]}, path)
        case "one_storage.pth":
            sizes = [value.numel() for value in state.values()]
            parts = torch.cat([value.ravel() for value in state.values()]).split(sizes)
            views = {key: part.view_as(state[key]) for key, part in zip(state, parts, strict=True)}
            torch.save(views, path, _use_new_zipfile_serialization=False)
        case "torch.safetensors":
            safetensors.torch.save_file(state, path)
        case "native.safetensors":
            rnnprim.from_torch(module).save(path)
        case "model.npz":
            np.savez(path, **state)
        case "model.onnx":
            torch.onnx.export(module, (torch.zeros(1, 1, WIDTH),), path, dynamo=False)
        case _:
            layer = keras.layers.GRU(WIDTH, recurrent_initializer="zeros")
            keras.Sequential([keras.Input((1, WIDTH)), keras.layers.Bidirectional(layer)]).save(
                path
            )
    return sum(value.nbytes for value in state.values())


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        *("with_optimizer.pt", "one_storage.pth", "torch.safetensors", "native.safetensors"),
        *("model.npz", "model.onnx", "model.keras", "model.h5"),
    ],
)
def test_loading_needs_about_twice_the_weights(tmp_path, name):
    size = write(tmp_path / name)
    peak = int(subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path / name]))
    # One of the four matrices may be on its way, which makes 2.25. A second one would make 2.5.
    assert 1 <= peak / size < 2.45
