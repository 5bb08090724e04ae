"""Measure this machine's peak arithmetic and streaming rates, which bound any engine's speed."""

from __future__ import annotations

import argparse
import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from .table import Table
from .timing import positive, time_once
from .workloads import Array, Problem

WEIGHT_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int16": 2, "int8": 1}
PAGE = 4096
# A limit is the best of many trials, since a neighbour may slow the core for a while. Each is long
# beside the time that threads take to start. Streaming is measured at many sizes, so it gets fewer.
PEAK_TRIALS, STREAMING_TRIALS, TRIAL_SECONDS = 50, 8, 0.005


def aligned_bytes(size: int) -> Array:
    block = np.full(size + PAGE, 0, np.uint8)  # written, so that every page is a real one
    return block[-block.ctypes.data % PAGE :][:size]


def _compile_probe(avx2: bool) -> ctypes.CDLL:
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    flags = ["-O2", "-ffp-contract=fast", "-shared", "-fPIC", "-march=haswell" if avx2 else native]
    compiler, source = shlex.split(os.environ.get("CC", "cc")), Path(__file__).with_name("probe.c")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*compiler, *flags, source, "-o", f"{folder}/probe.so"], check=True)
        return ctypes.CDLL(f"{folder}/probe.so")


class Machine:
    """Rates of `threads` cores at work together, each measured when first asked for."""

    def __init__(self, threads: int = 1, avx2: bool = False) -> None:
        self._threads, self._probe = threads, _compile_probe(avx2)
        self.peak = functools.cache(self._peak)
        self.streaming = functools.cache(self._streaming)

    def least_seconds(self, problem: Problem, precision: str, training: bool = False) -> float:
        """The larger of the arithmetic time and the time to stream the weights.

        A call reads all the weights once. Each further step reads one recurrent matrix again,
        from whichever cache holds it; or half of it, if the step has no second product and so can
        leap. Training does three times the products, in two passes.
        """
        w, width = problem.workload, WEIGHT_BYTES[precision]
        everything, matrix = width * problem.weight_count, width * problem.weights_iter[0][0].size
        repeated = matrix * (w.steps - 1) * w.layers * w.directions
        repeated //= 1 if w.cell.startswith("vanilla_") else 2
        streaming = everything / self.streaming(everything) + repeated / self.streaming(matrix)
        arithmetic = problem.operations / self.peak(precision)
        return max(3 * arithmetic, 2 * streaming) if training else max(arithmetic, streaming)

    def _peak(self, precision: str) -> float:
        """Operations per second, with exact sums. Infinite where the probe does not know."""
        probe = self._function("peak_f32" if precision == "f16" else f"peak_{precision}")
        return self._best_rate([probe] * self._threads, PEAK_TRIALS) or np.inf

    def _streaming(self, size: int) -> float:
        """Bytes per second from a working set of `size` bytes, shared out among the threads."""
        share, probe = max(PAGE, size // self._threads), self._function("stream")
        parts = [aligned_bytes(share) for _ in range(self._threads)]
        return max(
            self._best_rate(
                [functools.partial(probe, p.ctypes, ctypes.c_int64(share), zigzag) for p in parts],
                STREAMING_TRIALS,
            )
            for zigzag in (False, True)
        )

    def _function(self, name: str) -> Callable[..., float]:
        function = self._probe[name]
        function.restype = ctypes.c_double
        return function

    @staticmethod
    def _best_rate(probes: list[Callable[..., float]], trials: int) -> float:
        """Run the probes side by side (ctypes releases the GIL); give their work per second."""
        repeats, work = 2, 0.0
        with ThreadPoolExecutor(len(probes)) as pool:

            def trial() -> None:
                nonlocal work
                count = ctypes.c_int64(repeats)
                others = [pool.submit(probe, count) for probe in probes[1:]]
                work = probes[0](count) + sum(other.result() for other in others)

            rates: list[float] = []
            while len(rates) < trials:
                seconds = time_once(trial)
                if work and seconds < TRIAL_SECONDS:
                    repeats *= 2
                else:
                    rates.append(work / seconds)
            return max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=positive, default=1)
    machine = Machine(parser.parse_args().threads)
    table = Table("arithmetic", ("GOP/s", ".1f"))
    for precision in WEIGHT_BYTES:
        table.row(precision, machine.peak(precision) / 1e9)
    table = Table("streaming", ("GB/s", ".1f"))
    for kibibytes in (16 * 4**k for k in range(8)):
        table.row(f"{kibibytes} KiB", machine.streaming(kibibytes << 10) / 1e9)


if __name__ == "__main__":
    main()
