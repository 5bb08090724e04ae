"""Published packages run unchanged under the launcher, in rnnprim, and give the same results."""

import subprocess
import sys

import pytest

from bench import packages

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["silero-vad", "faster-whisper"])
def test_a_package_finds_the_same_speech_under_the_launcher(name):
    ours, theirs = (packages.run(name, 6, is_launched) for is_launched in (True, False))
    assert ours.results == theirs.results
    assert sum(map(len, ours.results)) >= 4
    *_, engine, calls, _ = ours.report.splitlines()[-1].split()
    assert engine == "rnnprim"
    assert int(calls) >= 6


def test_the_benchmark_runs():
    options = "--only", "faster-whisper", "--rounds", "1", "--inputs", "2"
    command = [sys.executable, "-m", "bench.packages", *options]
    lines = subprocess.check_output(command, cwd=packages.ROOT, text=True).splitlines()
    name, *figures = lines[1].split()
    assert (name, len(figures)) == ("faster-whisper", 4)
    assert min(map(float, figures)) >= 0
