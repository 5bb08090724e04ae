"""Run by the Python of an environment that holds only the wheel, from an empty folder."""

import subprocess
import sys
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

command = Path(sys.executable).with_name("rnnprim")
subprocess.run([command, "info"], check=True)
subprocess.run([command, "run", "model.safetensors", "x.npy", "-o", "y.npy"], check=True)
np.testing.assert_allclose(np.load("y.npy"), Reference("lstm", *weights)(x)[0], atol=2e-6)
print(f"rnnprim run is right on Python {sys.version.split()[0]} with NumPy {np.__version__}")
