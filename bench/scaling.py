"""How rnnprim's time grows with size and threads, and what it costs before any work is done."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
from dataclasses import replace

import numpy as np

import rnnprim

from .engines import build_rnnprim
from .limits import WEIGHT_BYTES, Machine
from .table import Table, summary
from .timing import Call, make_parser, positive, time_together
from .workloads import WORKLOADS, Array, Problem, Workload

HIDDEN = [8, 16, 24, 32, 40, 48, 64, 65, 96, 100, 128, 129, 200, 256, 257, 384, 500, 512, 768, 1024]
BATCH = [1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 16, 24, 32, 48, 64]
SWEEP_STEPS, STREAM_STEPS = 32, 1000
NOISE = 1.1  # a ratio of times below this means nothing
CLIFF = 1.5  # the fall in the share of the limit, from one size to the next, that is flagged

IMPORT_SCRIPT = """
import time, numpy
start = time.perf_counter()
import rnnprim
imported = time.perf_counter()
weights = numpy.ones((1, 1, 8, 4, 8), "float32")
rnnprim.RNN("lstm", weights, weights)(numpy.ones((1, 8), "float32"))
print(imported - start, time.perf_counter() - start)
"""


def cliffs(seconds: Array, shares: Array) -> Array:
    """Where a size is far less efficient than the one before it, or slower than the one after."""
    flags = np.zeros(seconds.shape, bool)
    for flag, time, share in (flags, seconds, shares), (flags.T, seconds.T, shares.T):
        flag[1:] |= share[1:] * CLIFF < share[:-1]
        flag[:-1] |= time[:-1] > NOISE * time[1:]
    return flags


def sweep(args: argparse.Namespace) -> None:
    print(f"{args.cell}, {SWEEP_STEPS} steps, one thread: percent of the limit; ! marks a cliff")
    machine, (seconds, shares) = Machine(), np.zeros((2, len(args.hidden), len(args.batch)))
    for i, j in np.ndindex(seconds.shape):
        width = args.hidden[i]
        problem = Problem(Workload(args.cell, width, width, SWEEP_STEPS, args.batch[j]))
        (seconds[i, j],) = time_together(args.rounds, build_rnnprim(problem, args.precision, 1))
        shares[i, j] = machine.least_seconds(problem, args.precision) / seconds[i, j]
    flags = cliffs(seconds, shares)
    print("hidden \\ batch", *(f"{batch:3} " for batch in args.batch))
    for hidden, row, marks in zip(args.hidden, shares, flags, strict=True):
        cells = (f"{100 * s:3.0f}{'!' if m else ' '}" for s, m in zip(row, marks, strict=True))
        print(f"{hidden:14}", *cells)
    print(f"cliffs: {flags.sum()}")


def threads(args: argparse.Namespace) -> None:
    def on(count: int, call: Call) -> Call:
        def limited() -> None:
            rnnprim.set_num_threads(count)
            call()

        return limited

    table = Table("microseconds", ("1 thread", ".1f"), ("2 threads", ".1f"), ("speed-up", ".2f"))
    gains = []
    for name in args.only:
        call = build_rnnprim(Problem(WORKLOADS[name]), args.precision, 1)
        one, two = time_together(args.rounds, on(1, call), on(2, call))
        gains.append(one / two)
        table.row(name, one * 1e6, two * 1e6, gains[-1], note="a loss" * (two > NOISE * one))
    print("two threads over one:", summary(gains))


def growth(args: argparse.Namespace) -> None:
    table = Table("time for 10 times the", ("steps", ".1f"), ("batch", ".1f"))
    for name in args.only:
        w = WORKLOADS[name]
        sizes = w, replace(w, steps=10 * w.steps), replace(w, batch=10 * w.batch)
        calls = (build_rnnprim(Problem(size), args.precision, 1) for size in sizes)
        base, *grown = time_together(args.rounds, *calls)
        note = "more than 10" * (max(grown) > NOISE * 10 * base)
        table.row(name, *(seconds / base for seconds in grown), note=note)


def step(args: argparse.Namespace) -> None:
    """The kernel's time is that of a step inside a long chunk, so the overhead is not too low."""

    def measure(width: int) -> list[float]:
        problem = Problem(Workload(args.cell, width, width, STREAM_STEPS, 1))
        stream = problem.network(rnnprim.RNN).astype(args.precision).stream()
        frames = list(problem.x)

        def frame_by_frame() -> None:
            for frame in frames:
                stream.step(frame)

        return time_together(args.rounds, frame_by_frame, lambda: stream(problem.x))

    rnnprim.set_num_threads(1)
    table = Table(
        "microseconds", ("stream.step", ".2f"), ("in a chunk", ".2f"), ("overhead", ".2f")
    )
    for width in 8, 16, 32:  # small, since a chunk of wider frames has a faster input product
        alone, chunked = (1e6 * seconds / STREAM_STEPS for seconds in measure(width))
        table.row(f"hidden {width}", alone, chunked, alone - chunked)


def start(args: argparse.Namespace) -> None:
    command = [sys.executable, "-c", IMPORT_SCRIPT]
    runs = [map(float, subprocess.check_output(command).split()) for _ in range(args.rounds)]
    imported, called = (1e3 * statistics.median(column) for column in zip(*runs, strict=True))
    print(f"after NumPy's import: import {imported:.1f} ms, with the first call {called:.1f} ms")


def main() -> None:
    parts = {part.__name__: part for part in (sweep, threads, growth, step, start)}
    parser = make_parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--precision", choices=WEIGHT_BYTES, default="f32")
    parser.add_argument("--cell", choices=["lstm", "lbr_gru", "vanilla_gru", "rnn"], default="lstm")
    parser.add_argument("--hidden", nargs="+", type=positive, default=HIDDEN, help="for the sweep")
    parser.add_argument("--batch", nargs="+", type=positive, default=BATCH, help="for the sweep")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, metavar="NAME")
    args = parser.parse_args()
    args.hidden, args.batch = sorted(args.hidden), sorted(args.batch)
    print(f"rnnprim on {rnnprim.isa.active()}, {args.precision}")
    for name in args.parts:
        print()
        parts[name](args)


if __name__ == "__main__":
    main()
