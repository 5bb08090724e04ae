"""Fixtures that compile primitives/consumer.pyx, a user of rnnprim.api, once for all tests."""

import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import rnnprim

TESTS, SITE = Path(__file__).parent, Path(rnnprim.__file__).parents[1]
COUNTING = """
import ctypes, numpy as np, consumer, rnnprim
counter = ctypes.addressof(ctypes.c_long.in_dll(ctypes.CDLL(None), "allocations"))
room = np.zeros(1 << 20, np.float32)
rnnprim.set_num_threads(2)
"""


def compile_library(source, target):
    include = sysconfig.get_paths()["include"]
    compiler = shlex.split(os.environ.get("CC", "cc"))
    if sys.platform == "darwin":  # Python's symbols are found when the module is loaded
        compiler += ["-undefined", "dynamic_lookup"]
    subprocess.run([*compiler, "-shared", "-fPIC", "-I", include, source, "-o", target], check=True)
    return target


def build_consumer(folder):
    source = folder / "consumer.c"
    cython = [sys.executable, "-m", "cython", "-I", SITE, "-X", "binding=False"]
    subprocess.run([*cython, TESTS / "primitives" / "consumer.pyx", "-o", source], check=True)
    return compile_library(source, source.with_suffix(".so"))


@pytest.fixture(scope="session")
def consumer(tmp_path_factory):
    """RNNPRIM_CONSUMER names one that is built already, for a system with no compiler."""
    library = os.getenv("RNNPRIM_CONSUMER") or build_consumer(tmp_path_factory.mktemp("consumer"))
    library = os.path.abspath(library)
    spec = importlib.util.spec_from_file_location("consumer", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def count_allocations(consumer, tmp_path):
    """Gives what a script prints. It follows COUNTING, and may import from the given folders."""
    counter = compile_library(TESTS / "primitives" / "count_allocations.c", tmp_path / "counter.so")

    def run(script, *folders):
        path = Path(consumer.__file__).parent, TESTS, *folders, SITE, os.getenv("PYTHONPATH", "")
        environment = os.environ | {
            "LD_PRELOAD": f"{os.getenv('LD_PRELOAD', '')} {counter}",
            "PYTHONPATH": os.pathsep.join(map(str, path)),
        }
        command = [sys.executable, "-c", COUNTING + script]
        return subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)

    return run
