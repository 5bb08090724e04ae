"""How every benchmark here takes a time."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

Call = Callable[[], Any]
ROUND_SECONDS = 0.02


def time_once(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_round(call: Call) -> float:
    """The median time of a short burst of calls, less the first, which warms the caches.

    Their number is even, so that calls which alternate between two inputs stay in step.
    """
    times: list[float] = []
    end = time.perf_counter() + ROUND_SECONDS
    while len(times) < 2 or len(times) % 2 or time.perf_counter() < end:
        times.append(time_once(call))
    return statistics.median(times[1:])


def medians(rows: Iterable[Iterable[float]]) -> list[float]:
    """Of each column, where a row has the figures of one round."""
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def time_together(rounds: int, *calls: Call) -> list[float]:
    """Each call's median time. Rounds alternate between them, so that drift hits all alike."""
    return medians([time_round(call) for call in calls] for _ in range(rounds))


def time_steadily(call: Call, seconds: float, pause: float = 0.0) -> tuple[float, float]:
    """The mean wait for a call, and this process's CPU time for each, with pauses between them.

    Unlike a median, these count the rare calls that stall.
    """
    waits: list[float] = []
    end, used = time.perf_counter() + seconds, time.process_time()
    while not waits or time.perf_counter() < end:
        waits.append(time_once(call))
        if pause:
            time.sleep(pause)
    return statistics.fmean(waits), (time.process_time() - used) / len(waits)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=positive, default=7, help="bursts of calls per figure")
    return parser
