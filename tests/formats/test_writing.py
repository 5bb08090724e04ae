"""A file is written whole or not at all, whatever happens to the process."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import rnnprim
from rnnprim._storage import saved
from rnnprim._storage.files import replace_atomically

PRELUDE = """
import os, pickle, signal, sys
import numpy as np, rnnprim
def network(width):
    return rnnprim.RNN("rnn", *np.ones((2, 1, 1, width, 1, width), "f4"))
"""


def run(folder, script):
    return subprocess.run([sys.executable, "-c", PRELUDE + script], cwd=folder).returncode


def test_the_safetensors_library_reads_what_is_written():
    arrays = {
        "odd": np.arange(3, dtype="i1"),
        "swapped": np.arange(6, dtype=">f4").reshape(2, 3).T,
        "scalar": np.array(7, "i8"),
        "empty": np.zeros((0, 2), "f2"),
        "flags": np.array([True, False]),
    }
    data = saved.dumps({"a": 1}, arrays)
    settings, ours = saved.loads(data)
    assert settings == {"a": 1}
    for found in (ours, safetensors.numpy.load(data)):
        np.testing.assert_equal(found, arrays)
        assert found["scalar"].shape == ()


def test_a_file_that_was_opened_can_be_replaced(tmp_path):
    """Windows replaces no file that is still open or mapped."""
    path = tmp_path / "net"
    rnnprim.RNN("rnn", *np.ones((2, 1, 1, 3, 1, 3), "f4")).save(path)
    net, tensors = rnnprim.load(path), rnnprim.read_tensors(path)
    net.astype("bf16").save(path)
    assert rnnprim.load(path).precision == "bf16"
    assert tensors and os.listdir(tmp_path) == ["net"]


def test_a_failed_save_over_a_read_only_file_leaves_only_that(tmp_path):
    (path := tmp_path / "old").write_bytes(b"old")
    path.chmod(0o444)
    with pytest.raises(KeyboardInterrupt), replace_atomically(path):
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_bytes()) == (["old"], b"old")


@pytest.mark.posix
@pytest.mark.parametrize("system", ["", "vars(os).pop('O_TMPFILE', 0)"], ids=["this", "plain"])
def test_sigterm_while_saving_leaves_only_the_old_file(tmp_path, system):
    script = f"""{system}
network(1).save("net")
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)
network(2).save("net")
"""
    assert run(tmp_path, script) == -signal.SIGTERM
    assert os.listdir(tmp_path) == ["net"]
    assert saved.loads((tmp_path / "net").read_bytes())[0]["state_size"] == 1


@pytest.mark.linux
def test_a_shortage_of_memory_is_a_memory_error(tmp_path):
    script = """
import resource
rnnprim.set_num_threads(1)
net = network(1024)
actions = lambda: net.save("net"), lambda: pickle.dumps(net), lambda: rnnprim.load("net")
_, most = resource.getrlimit(resource.RLIMIT_AS)
for action in actions:
    action()
    outcomes = set()
    for spare in (1, 5, 9, 13, 17, 25, 200):
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + spare * 2**20, most))
        try:
            action()
            outcomes.add("done")
        except MemoryError:
            outcomes.add("short")
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    assert outcomes == {"done", "short"}, outcomes
"""
    # Without a fixed threshold, glibc keeps freed blocks, and the limit would never bind.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    subprocess.run(
        [sys.executable, "-c", PRELUDE + script], cwd=tmp_path, env=environment, check=True
    )
    assert os.listdir(tmp_path) == ["net"]
