"""Run by the Python of an environment that holds only the wheel, from an empty folder.

It takes the path of silero_vad.onnx, if that is at hand.
"""

import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np

import rnnprim
from rnnprim.driver.reference import Reference

package = Path(rnnprim.__file__).parent
assert package.is_relative_to(sys.prefix), package
for name in "py.typed", "api.pxd":
    assert (package / name).is_file(), f"the wheel lacks {name}"

rng = np.random.default_rng(0)
weights = rng.uniform(-0.3, 0.3, (2, 2, 1, 24, 4, 24)).astype(np.float32)
x = rng.standard_normal((5, 3, 24), np.float32)
rnnprim.RNN("lstm", *weights).save("model.safetensors")
np.save("x.npy", x)

command = Path(sysconfig.get_path("scripts"), "rnnprim")
subprocess.run([command, "info"], check=True)
subprocess.run([command, "run", "model.safetensors", "x.npy", "-o", "y.npy"], check=True)
np.testing.assert_allclose(np.load("y.npy"), Reference("lstm", *weights)(x)[0], atol=2e-6)

assert not any(map(importlib.util.find_spec, ["onnx", "onnxruntime"]))
saved = Path(__file__).resolve().parents[1] / "tests" / "model" / "version2.safetensors"
x, tensors = x[..., :3], rnnprim.read_tensors(saved)
w, r = (tensors[name].swapaxes(1, 2)[None, :, :, None] for name in "wr")
(y,) = rnnprim.Model(saved).run(None, {"x": x, "flag": True})
np.testing.assert_allclose(y[:, 0], Reference("rnn", w, r)(x)[0], atol=1e-5)

for detector in sys.argv[1:]:  # Silero's voice detector, as silero-vad 6.3 has it
    frame = np.sin(np.arange(576, dtype=np.float32) ** 2 / 500)[None] / 4
    feeds = {"input": frame, "state": np.zeros((2, 1, 128)), "sr": 16000}
    speech, state = rnnprim.Model(detector).run(None, feeds)
    from_onnx_runtime = 0.6134937, 4.176564
    np.testing.assert_allclose([speech.item(), np.linalg.norm(state)], from_onnx_runtime, 1e-4)
print(f"the results are right on Python {sys.version.split()[0]} with NumPy {np.__version__}")
