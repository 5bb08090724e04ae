"""Time rnnprim beside its peers; print its lead over the fastest and its share of the limit.

Suites f32, bf16 and int8 are inference; int16 is measured against the peers' f32, and f16 against
our own. `train` is forward and backward, and `torch` the same through the drop-in modules. Results
are checked against float64 after the timing: an engine that is off is shown with `!` and not
counted. The limit is the larger of this machine's arithmetic time and weight-streaming time.
"""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import os
import signal
import statistics
import sys
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from . import engines
from .limits import Machine
from .table import Table, summary
from .timing import Call, make_parser, positive, time_round
from .workloads import TINY, TRAINING, WORKLOADS, Array, Problem, Workload, distance

# Relative L2 errors allowed to rnnprim. A peer counts with up to PEER_ALLOWANCE times as much.
TOLERANCE = {
    "f32": 5e-6,
    "bf16": 1e-2,
    "f16": 2e-3,
    "int16": 1e-3,
    "int8": 2.5e-2,
    "train": 5e-6,
    "torch": 5e-6,
}
PEER_ALLOWANCE, GRADIENT_TOLERANCE = 3, 1e-4
PEERS = ["onednn", "onnxruntime", "openvino", "pytorch"]
CAPPED_PEERS = ["onednn", "openvino"]  # those that can be held to AVX2
PEERS_SUITE = {"int16": "f32"}  # no peer has it: they run this instead, on its workloads
KNOWN = WORKLOADS | TINY


def offers(workload: str, suite: str) -> bool:
    return PEERS_SUITE.get(suite, suite) in KNOWN[workload].suites.split()


def plain(array: Any) -> Array:
    return np.array(array.detach().float().numpy() if hasattr(array, "detach") else array, float)


def in_full(y: Any, state: Any, gradients: Call | None = None) -> list[Array]:
    """y, h and perhaps dx and the weight gradients, sorted so that their layout does not matter."""
    results = [plain(y), plain(state[0] if isinstance(state, tuple) else state)]
    if gradients:
        dx, matrices = gradients()
        results += [plain(dx), np.sort(np.concatenate([plain(m).ravel() for m in matrices]))]
    return results


def expected(p: Problem, suite: str, second_call: bool) -> list[Array]:
    """What `in_full` should give. Every second call has -x, or in `torch` halved weights."""
    from rnnprim.driver.reference import Reference

    x = -p.x if second_call and suite != "torch" else p.x
    net = p.network(Reference, 0.5 if second_call and suite == "torch" else 1)
    if suite not in TRAINING:
        return in_full(*net(x, p.state, lengths=p.lengths, attention=p.attention))
    y, state, tape = net.forward_train(x, p.state, lengths=p.lengths, attention=p.attention)
    g = tape.backward(p.dy)
    return in_full(y, state, lambda: (g.x, g.weights_layer + g.weights_iter))


def serve(engine: str, threads: int, pipe: Connection) -> None:
    """Answer a (suite, workload) with whether it is offered, then "time" and "check" about it."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    while request := pipe.recv():
        try:
            if request == "version":
                pipe.send(engines.version(engine))
            elif isinstance(request, tuple):
                suite, workload = request
                if engine != "rnnprim" and suite in PEERS_SUITE:
                    suite = PEERS_SUITE[suite]
                call = engines.BUILDERS[engine](Problem(workload), suite, threads)
                pipe.send(bool(time_round(call)))
            elif request == "time":
                pipe.send(time_round(call))
            else:
                ours = engine == "rnnprim"
                pipe.send([in_full(*call()) if ours else [plain(call()[0])] for _ in range(2)])
        except (ImportError, NotImplementedError):
            if engine == "rnnprim":
                raise
            pipe.send(None)


class Worker:
    """An engine in its own process, stopped between requests so that no thread pool spins."""

    def __init__(self, engine: str, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(engine, threads, theirs), name=engine)
        self.process.start()
        theirs.close()

    def ask(self, request: str | tuple[str, Workload]) -> Any:
        assert self.process.pid
        os.kill(self.process.pid, signal.SIGCONT)
        self.pipe.send(request)
        try:
            answer = self.pipe.recv()
        except EOFError:
            sys.exit(f"error: {self.process.name} failed")
        os.kill(self.process.pid, signal.SIGSTOP)
        return answer


def measure(
    workload: Workload, suite: str, workers: dict[str, Worker], rounds: int, machine: Machine
) -> dict[str, Any]:
    """One row of results. The lead is the median of the rounds' own ratios."""
    names = [name for name, worker in workers.items() if worker.ask((suite, workload))]
    samples = [{name: workers[name].ask("time") for name in names} for _ in range(rounds)]
    seconds = {name: statistics.median(s[name] for s in samples) for name in names}
    problem, training = Problem(workload), suite in TRAINING
    limit = machine.least_seconds(problem, "f32" if training else suite, training)

    results = {name: workers[name].ask("check") for name in names}
    wanted = [expected(problem, suite, second_call) for second_call in (False, True)]
    pairs = zip(results.pop("rnnprim"), wanted, strict=True)
    errors = np.array([list(map(distance, got, want)) for got, want in pairs])
    error, allowed = float(errors[:, :2].max()), TOLERANCE[suite]
    peer_errors = {name: distance(calls[0][0], wanted[0][0]) for name, calls in results.items()}
    right = [name for name in results if peer_errors[name] <= PEER_ALLOWANCE * allowed]
    peer = min(right, key=seconds.__getitem__, default=None)
    lead = None
    if error <= allowed and (errors[:, 2:] <= GRADIENT_TOLERANCE).all():
        right.append("rnnprim")
        lead = statistics.median(s[peer] / s["rnnprim"] for s in samples) if peer else None
    wrong = [name for name in names if name not in right]
    return {"seconds": seconds, "wrong": wrong, "lead": lead, "limit": limit, "error": error}


def cells(row: dict[str, Any], engines: Iterable[str]) -> list[Any]:
    times = {k: f"{t * 1e6:.1f}{'!' * (k in row['wrong'])}" for k, t in row["seconds"].items()}
    share = row["limit"] / row["seconds"]["rnnprim"]
    return [*map(times.get, engines), row["lead"], row["limit"] * 1e6, share, row["error"]]


def run_suite(suite: str, args: argparse.Namespace, machine: Machine) -> list[dict[str, Any]]:
    workers, versions, rows = {}, {}, {}
    print(f"\n{suite}, {args.threads} thread(s)")
    with ExitStack() as cleanup:
        for engine in ["rnnprim", *(["own-f32"] if suite == "f16" else args.peers)]:
            worker = Worker(engine, args.threads)
            cleanup.callback(worker.process.kill)
            if version := worker.ask("version"):
                workers[engine], versions[engine] = worker, version
            else:
                print(f"skipping {engine}: not installed")
        print(", ".join(f"{engine} {version}" for engine, version in versions.items()))
        figures = ("lead", ".2f"), ("limit", ".1f"), ("share", ".0%"), ("error", ".1e")
        table = Table("microseconds", *((engine, "") for engine in workers), *figures)
        for name in args.only:
            if offers(name, suite):
                rows[name] = measure(KNOWN[name], suite, workers, args.rounds, machine)
                table.row(name, *cells(rows[name], workers))
    print("lead over the fastest other:", summary([r["lead"] for r in rows.values() if r["lead"]]))
    print(
        "share of the limit:",
        summary([r["limit"] / r["seconds"]["rnnprim"] for r in rows.values()]),
    )
    return list(rows.values())


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("suites", nargs="+", choices=TOLERANCE)
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--avx2", action="store_true", help="cap at AVX2; drops peers that cannot")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--only", nargs="+", choices=KNOWN, default=WORKLOADS, metavar="NAME")
    parser.add_argument("--tiny", action="store_const", dest="only", const=TINY, help="tiny cells")
    args = parser.parse_args()
    for suite in args.suites:
        if not any(offers(name, suite) for name in args.only):
            parser.error(f"suite {suite} has none of these workloads: {', '.join(args.only)}")

    threadpool_limits(1, "blas")  # the float64 check must leave no threads spinning
    os.environ.update(OMP_NUM_THREADS=str(args.threads), ORT_DISABLE_TELEMETRY="1")
    if args.avx2:
        os.environ.update(RNNPRIM_ISA="avx2", ONEDNN_MAX_CPU_ISA="AVX2")
        args.peers = [peer for peer in args.peers if peer in CAPPED_PEERS]
    machine = Machine(args.threads, args.avx2)
    rows = [row for suite in args.suites for row in run_suite(suite, args, machine)]
    if any("rnnprim" in row["wrong"] for row in rows):
        sys.exit("error: rnnprim gave a wrong result")


if __name__ == "__main__":
    main()
