"""What rnnprim's default threads cost or gain when the machine has other work.

Each scene is played in new processes, with the default threads and then with one. A ratio below 1
is a gain. The times are means, so that the calls which stall count in full.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import statistics
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import rnnprim

from .engines import build_onnxruntime, build_rnnprim
from .table import Table
from .timing import Call, make_parser, medians, positive, time_steadily
from .workloads import Problem, Workload

# Both are large enough for threads: a batch of some milliseconds, and a piece of a live stream.
BATCH = Workload("lstm", 256, 256, 40, 16)
PIECE = replace(BATCH, steps=12, batch=8)
FRAME = Workload("lstm", 128, 128, 1, 1)
PAUSE = 0.02  # seconds between the pieces

Figures = tuple[float, ...]
Scene = Callable[[float], Figures]  # plays for so many seconds


def warm_call(workload: Workload) -> Call:
    call = build_rnnprim(Problem(workload), "f32", rnnprim.get_num_threads())
    call()
    return call


def steadily(seconds: float) -> Figures:
    return time_steadily(warm_call(BATCH), seconds)[:1]


def confined(seconds: float) -> Figures:
    call, cpu = warm_call(BATCH), min(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [cpu])
    return time_steadily(call, seconds)[:1]


def paced(seconds: float) -> Figures:
    return time_steadily(warm_call(PIECE), seconds, PAUSE)


def taking_turns(seconds: float) -> Figures:
    """The time of a call of each. ONNX Runtime has its default threads, which spin."""
    ours, theirs = warm_call(BATCH), build_onnxruntime(Problem(BATCH), "f32", 0)
    return time_steadily(lambda: (ours(), theirs()), seconds)[:1]


def beside_python(seconds: float) -> Figures:
    """A stream's step beside a thread that never gives up the GIL willingly, and then alone."""
    problem, done = Problem(FRAME), threading.Event()
    stream, frame = problem.network(rnnprim.RNN).stream(), problem.x[0]

    def spin() -> None:
        while not done.is_set():
            pass

    alone, _ = time_steadily(lambda: stream.step(frame), seconds)
    threading.Thread(target=spin, daemon=True).start()
    beside, _ = time_steadily(lambda: stream.step(frame), seconds)
    done.set()
    return beside, alone


def _begin(threads: int | None, barrier: Any) -> None:
    if threads:
        rnnprim.set_num_threads(threads)
    barrier.wait()


def play(scene: Scene, seconds: float, threads: int | None, processes: int) -> list[float]:
    """Each figure in microseconds, as the mean over processes that start together."""
    context = multiprocessing.get_context("spawn")
    given = threads, context.Barrier(processes)
    with ProcessPoolExecutor(processes, context, _begin, given) as pool:
        found = list(pool.map(scene, [seconds] * processes))
    return [1e6 * statistics.fmean(column) for column in zip(*found, strict=True)]


def main() -> None:
    parser = make_parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("--milliseconds", type=positive, default=500, help="of each round")
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    cpus = rnnprim.get_num_threads()

    def measure(scene: Scene, *limits: int | None, processes: int = 1) -> list[float]:
        """The figures under each limit in turn. Rounds alternate between the limits."""
        return medians(
            [f for limit in limits for f in play(scene, args.milliseconds / 1e3, limit, processes)]
            for _ in range(args.rounds)
        )

    def show(table: Table, name: str, first: float, second: float) -> None:
        table.row(name, first, second, first / second)

    print(f"rnnprim on {rnnprim.isa.active()}, with {cpus} threads by default")
    table = Table("microseconds", ("default", ".0f"), ("1 thread", ".0f"), ("ratio", ".2f"))
    show(table, "alone", *measure(steadily, None, 1))
    show(table, "a process for each CPU", *measure(steadily, None, 1, processes=cpus))
    if hasattr(os, "sched_setaffinity"):
        show(table, "confined to one CPU", *measure(confined, None, 1))
    waits_and_cpu = measure(paced, None, 1)
    show(table, "paced calls: the wait", *waits_and_cpu[::2])
    show(table, "paced calls: CPU time", *waits_and_cpu[1::2])
    if all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        show(table, "in turns with ONNX Runtime", *measure(taking_turns, None, 1))
    table = Table("microseconds", ("beside", ".1f"), ("alone", ".1f"), ("ratio", ".2f"))
    show(table, "a step and a Python thread", *measure(beside_python, None))


if __name__ == "__main__":
    main()
