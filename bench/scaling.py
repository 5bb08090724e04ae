"""How rnnprim's time grows with size and threads, and what it costs before any work is done."""

from __future__ import annotations

import argparse
import pickle
import statistics
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np

import rnnprim

from .engines import build_rnnprim
from .limits import WEIGHT_BYTES, Machine
from .models import MODELS
from .table import Table, summary
from .timing import Call, make_parser, positive, time_together
from .workloads import WORKLOADS, Array, Problem, Workload

HIDDEN = [8, 16, 24, 32, 40, 48, 64, 65, 96, 100, 128, 129, 200, 256, 257, 384, 500, 512, 768, 1024]
BATCH = [1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 16, 24, 32, 48, 64]
SWEEP_STEPS, STREAM_STEPS = 32, 1000
NOISE = 1.1  # a ratio of times below this means nothing
CLIFF = 1.5  # the fall in the share of the limit, from one size to the next, that is flagged

# Graphs of any size, in ONNX's text form. Each has a start, a link that is repeated, and an end.
# A link makes b from the a before it, has weights w of its own, and may give an output z.
GRAPHS = {
    "chain": ("Neg(x)", "{b} = Tanh({a})", "Neg({last})"),
    "products": ("Neg(x)", "{b} = MatMul({a}, {w})", "Neg({last})"),
    "fan": ("Neg(x)", "{b} = Mul(x, {w})", "Sum({all})"),
    "outputs": ("Neg(x)", "{z} = Mul(x, {w})", "Neg(x)"),
    "joins": ("Neg(x)", "{b} = Concat<axis = 0>({a}, x)", "Neg({last})"),
    "sequence": (
        "SequenceConstruct(x)",
        "{b} = SequenceInsert({a}, x)",
        "ConcatFromSequence<axis = 0>({last})",
    ),
    "constants": ("Neg(cell)", "{b} = Neg({a}) {z} = MatMul(x, {b})", "Neg(x)"),
    "unrolled": (
        "Neg(x)",
        "{b}_in = Concat<axis = 1>({w}, {a}) {b}_sum = Gemm<transB = 1>({b}_in, cell) "
        "{b} = Tanh({b}_sum)",
        "Concat<axis = 0>({all})",
    ),
}
GRAPH_WIDTH, GRAPH_LINKS = 16, 100
SCAN_STEPS, SCAN_ROWS, SCAN_WIDTH = 50, 4, 64
AUDIO = [name for name, model in MODELS.items() if model.size > 1]  # those that take any amount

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


def growth_row(table: Table, name: str, rounds: int, *pairs: tuple[Call, Call]) -> None:
    """Each pair is a call, and the same for ten times as much."""
    ratios = [large / small for small, large in (time_together(rounds, *pair) for pair in pairs)]
    table.row(name, *ratios, note="more than 10" * (max(ratios) > NOISE * 10))


def growth(args: argparse.Namespace) -> None:
    table = Table("time for 10 times the", ("steps", ".1f"), ("batch", ".1f"))
    for name in args.only:
        w = WORKLOADS[name]
        sizes = w, replace(w, steps=10 * w.steps), replace(w, batch=10 * w.batch)
        base, *grown = (build_rnnprim(Problem(size), args.precision, 1) for size in sizes)
        growth_row(table, name, args.rounds, *((base, call) for call in grown))


def graph_of(kind: str, links: int) -> tuple[bytes, dict[str, Array]]:
    """The file of one of `GRAPHS`, and its feeds."""
    import onnx

    (start, link, end), rng = GRAPHS[kind], np.random.default_rng(0)
    values, square = [f"v{i}" for i in range(links + 1)], (GRAPH_WIDTH, GRAPH_WIDTH)
    lines = [link.format(a=values[i], b=values[i + 1], w=f"w{i}", z=f"z{i}") for i in range(links)]
    outputs = "".join(f", float[?, ?] z{i}" for i in range(links) if "{z}" in link)
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]> graph (float[?, ?] x)
        => (float[?, ?] y{outputs}) {{
            v0 = {start} {" ".join(lines)} y = {end.format(last=values[-1], all=", ".join(values))}
        }}"""
    )
    shapes = {f"w{i}": square for i in range(links) if "{w}" in link}
    for name, shape in (shapes | {"cell": (GRAPH_WIDTH, 2 * GRAPH_WIDTH)}).items():
        weights = rng.normal(0, shape[1] ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model.SerializeToString(), {"x": rng.standard_normal(square, np.float32)}


def life_of(data: bytes, feeds: dict[str, Array]) -> list[Call]:
    """Loading a model; that and its first call; a later call; and saving it."""
    model = rnnprim.Model(data)
    model.run(None, feeds)
    return [
        partial(rnnprim.Model, data),
        lambda: rnnprim.Model(data).run(None, feeds),
        partial(model.run, None, feeds),
        partial(pickle.dumps, model),
    ]


def nodes(args: argparse.Namespace) -> None:
    rnnprim.set_num_threads(1)
    columns = ((title, ".1f") for title in ("load", "and first call", "later call", "save"))
    table = Table("time for 10 times the nodes", *columns)
    for kind in GRAPHS:
        small, large = (life_of(*graph_of(kind, n)) for n in (args.links, 10 * args.links))
        growth_row(table, kind, args.rounds, *zip(small, large, strict=True))


def audio(args: argparse.Namespace) -> None:
    rnnprim.set_num_threads(1)
    table = Table("time for 10 times the audio", ("call", ".1f"))
    for name in args.models:
        published = MODELS[name]
        model, sizes = rnnprim.Model(published.path()), (published.size, 10 * published.size)
        small, large = (partial(model.run, None, published.feeds(size=n)) for n in sizes)
        growth_row(table, name, args.rounds, (small, large))


def scan(args: argparse.Namespace) -> None:
    import torch

    from rnnprim.torch import Scan

    from .cells import call_of
    from .zoo import LayerNormLSTM

    rnnprim.set_num_threads(1)
    torch.set_num_threads(1)
    layer = Scan(cell := LayerNormLSTM(SCAN_WIDTH), strict=True)
    sizes = (SCAN_STEPS, SCAN_ROWS), (10 * SCAN_STEPS, SCAN_ROWS), (SCAN_STEPS, 10 * SCAN_ROWS)
    table = Table("time for 10 times the", ("steps", ".1f"), ("batch", ".1f"))
    for name, trains in ("Scan", False), ("Scan, training", True):
        base, *grown = (
            call_of(layer, torch.randn(steps, rows, SCAN_WIDTH), cell.first_state(rows), trains)
            for steps, rows in sizes
        )
        growth_row(table, name, args.rounds, *((base, call) for call in grown))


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
    parts = {
        part.__name__: part for part in (sweep, threads, growth, nodes, audio, scan, step, start)
    }
    parser = make_parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--precision", choices=WEIGHT_BYTES, default="f32")
    parser.add_argument("--cell", choices=["lstm", "lbr_gru", "vanilla_gru", "rnn"], default="lstm")
    parser.add_argument("--hidden", nargs="+", type=positive, default=HIDDEN, help="for the sweep")
    parser.add_argument("--batch", nargs="+", type=positive, default=BATCH, help="for the sweep")
    parser.add_argument("--links", type=positive, default=GRAPH_LINKS, help="of the smaller graphs")
    parser.add_argument("--models", nargs="+", choices=AUDIO, default=AUDIO, help="for the audio")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, metavar="NAME")
    args = parser.parse_args()
    args.hidden, args.batch = sorted(args.hidden), sorted(args.batch)
    print(f"rnnprim on {rnnprim.isa.active()}, {args.precision}")
    for name in args.parts:
        print()
        parts[name](args)


if __name__ == "__main__":
    main()
