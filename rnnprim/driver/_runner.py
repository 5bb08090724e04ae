"""`rnnprim bench`: runs each problem in its mode, and reports as benchdnn does."""

import csv
import io
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import rnnprim
from rnnprim._core.base.memory import physical_memory
from rnnprim._runtime.progress import progress

from ._case import Case
from ._check import check
from ._options import GLOBALS, LISTS, choices, default, parse
from ._problem import Problem, Settings

_DEMO_OPTIONS = ("--mode=P", "--max-ms-per-prb=100", "--alg=VANILLA_LSTM,LBR_GRU")
_DEMO_PROBLEMS = ("t1mb1sic128nframe", "t100mb1sic128nsequence", "l2t30mb32sic256nbatch")
_COUNTS = ("passed", "skipped", "mistrusted", "unimplemented", "invalid_arguments", "failed")
_COLUMNS = ("isa", "threads", "min_ms", "avg_ms", "gop_per_s")
_USAGE = """\
usage: rnnprim bench [OPTION | DESCRIPTOR]...

Check (--mode=C), time (--mode=P) or list (--mode=L) problems written as for benchdnn --rnn.
Options apply to the descriptors after them. With no problem, time a small built-in set.

  rnnprim bench --alg=VANILLA_LSTM,LBR_GRU --prop=FWD_I,BWD_DW l2t30mb16sic64
  rnnprim bench --mode=P --perf-template=csv --cfg=f32,bf16 --batch=shapes.txt

A descriptor has l layers, t steps, mb rows, and the widths sic (incoming state), slc (input),
dhc (hidden) and dic (outgoing state), then perhaps n and a name. Only sic is required.

  --batch=FILE  read options and descriptors from a file
  --reset       restore the defaults of the options that take lists
"""


def _usage() -> str:
    lines = [_USAGE]
    for title, options in (("Single values", GLOBALS), ("Comma-separated lists", LISTS)):
        lines.append(f"{title}, default first:")
        for name, option in options.items():
            other = "SRC:WEIGHTS:DST" if name == "--tag" else "NUMBER"
            lines.append(f"  {name}={' | '.join(choices(option) or (str(default(option)), other))}")
        lines.append("")
    return "\n".join(lines)


@contextmanager
def _machine(settings: Settings) -> Iterator[None]:
    """Apply the ISA and the thread count, and put them back afterwards."""
    name, threads = settings.isa or rnnprim.isa.active(), rnnprim.get_num_threads()
    if settings.cpu_isa_hints == "prefer_ymm" and name.startswith("avx512"):
        name = next(other for other in rnnprim.isa.available() if "avx512" not in other)
    rnnprim.set_num_threads(settings.threads or threads)
    try:
        with rnnprim.isa.use(name):
            yield
    finally:
        rnnprim.set_num_threads(threads)


def _machine_memory() -> int:
    """Physical memory, or the container's limit if that is less."""
    size = physical_memory()
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # Control groups v2 and v1.
        with suppress(OSError, ValueError):  # No such file, or "max".
            size = min(size, int(Path("/sys/fs/cgroup", limit).read_bytes()))
    return size


def _measure(problem: Problem) -> tuple[float, float]:
    """The least and the mean milliseconds of a call, after one call to warm up."""
    call, settings = Case(problem).timed_call(), problem.settings
    call()
    runs, least, total = 0, math.inf, 0.0
    while True:
        start = time.perf_counter()
        call()
        taken = 1e3 * (time.perf_counter() - start)
        runs, least, total = runs + 1, min(least, taken), total + taken
        fixed = settings.fix_times_per_prb
        if runs == fixed or (not fixed and total >= settings.max_ms_per_prb):
            return least, total / runs


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, quoted or not."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


class _Printer:
    """Runs problems and prints their lines. CSV has standard output to itself."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.counts = Counter[str]()
        self.csv = any(
            (p.settings.mode, p.settings.perf_template) == ("P", "csv") for p in problems
        )
        self.headed = False
        self.memory = _machine_memory()

    def say(self, line: str) -> None:
        print(line, file=sys.stderr if self.csv else sys.stdout, flush=True)

    def run(self, problem: Problem) -> None:
        try:
            status, note = self._outcome(problem)
        except MemoryError:
            status, note = "skipped", "there is not enough memory"
        except (ValueError, TypeError) as error:  # rnnprim refused a sound problem.
            status, note = "failed", f"{type(error).__name__}: {error}"
        if status != "passed" or problem.settings.mode != "P":
            note = f" ({note})" if note else ""
            self.say(f"{self.counts.total()}:{status.upper()}{note} __REPRO: {problem}")
        self.counts[status] += 1

    def _outcome(self, problem: Problem) -> tuple[str, str]:
        if problem.settings.mode == "L":
            return "listed", ""
        if problem.skip_reason:
            return "skipped", problem.skip_reason
        if problem._memory > self.memory:
            needed, there = (f"{size / 2**30:.3g} GiB" for size in (problem._memory, self.memory))
            return "skipped", f"it needs about {needed} of memory, and this machine has {there}"
        with _machine(problem.settings):
            if problem.settings.mode == "P":
                self._timing(problem, *_measure(problem))
                return "passed", ""
            errors, total, details = check(problem)
        for line in details:
            self.say(line)
        return ("failed", f"errors:{errors} total:{total}") if errors else ("passed", "")

    def _timing(self, problem: Problem, least: float, mean: float) -> None:
        rate = problem.operations / least / 1e6 if least else math.inf
        figures = (round(least, 6), round(mean, 6), round(rate, 3))
        row = (rnnprim.isa.active(), rnnprim.get_num_threads(), *figures)
        if self.csv:
            writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
            if not self.headed:
                writer.writerow((*_COLUMNS, "name", "problem"))
            # Without its leading dashes, the repro line is not taken for a formula either.
            name, line = _as_text(problem.descriptor.name), f"rnnprim bench {problem}"
            writer.writerow((*row, name, line))
            sys.stdout.flush()
        else:
            if not self.headed:
                self.say("{:<11} {:>7} {:>11} {:>11} {:>9}  problem".format(*_COLUMNS))
            self.say(
                "{:<11} {:>7} {:>11.4f} {:>11.4f} {:>9.1f}  {}".format(*row, problem._arguments)
            )
        self.headed = True

    def close(self) -> int:
        """Print benchdnn's closing line, and give the exit status."""
        counts = " ".join(f"{name}:{self.counts[name]}" for name in (*_COUNTS, "listed"))
        self.say(f"tests:{self.counts.total()} {counts}")
        return 1 if self.counts["failed"] else 0


def main(argv: list[str]) -> int:
    """Run `rnnprim bench` with these arguments. Gives 0, 1 if a test failed, or 2 for bad input."""
    if "--help" in argv or "-h" in argv:
        print(_usage(), end="")
        return 0
    try:
        problems = parse(argv)
        if not problems:
            if batches := [word for word in argv if word.startswith("--batch=")]:
                raise ValueError(f"no problem descriptor in {' '.join(batches)}")
            problems = parse([*_DEMO_OPTIONS, *argv, *_DEMO_PROBLEMS])
    except ValueError as error:
        print(f"rnnprim bench: {error}", file=sys.stderr)
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may be more than the locale can show.
        sys.stdout.reconfigure(errors="backslashreplace")
    report = _Printer(problems)
    for problem in progress(problems, "problem"):
        report.run(problem)
    return report.close()
