"""How every benchmark here takes a time, and how it sums up many."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Collection
from typing import Any

Call = Callable[[], Any]
ROUND_SECONDS = 0.02


def time_round(call: Call) -> float:
    """The median time of a short burst of calls, less the first, which warms the caches.

    Their number is even, so that calls which alternate between two inputs stay in step.
    """
    times: list[float] = []
    end = time.perf_counter() + ROUND_SECONDS
    while len(times) < 2 or len(times) % 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def time_together(rounds: int, *calls: Call) -> list[float]:
    """Each call's median time. Rounds alternate between them, so that drift hits all alike."""
    table = [[time_round(call) for call in calls] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*table, strict=True)]


def summary(ratios: Collection[float]) -> str:
    if not ratios:
        return "nothing to compare with"
    return f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=positive, default=7, help="bursts of calls per figure")
    return parser
