"""Builds the example. It needs no ISA, OpenMP or link flags, and no headers of rnnprim or NumPy."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import setup

import rnnprim

# Cython looks for rnnprim/api.pxd on sys.path, where an editable install may not be.
include_path = [str(Path(rnnprim.__file__).parents[1])]
setup(
    name="frames",
    py_modules=[],
    ext_modules=cythonize("frames.pyx", include_path=include_path, build_dir="build"),
)
