"""Compares the speed of a few contenders, on a machine that may be busy with other work."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from .._runtime.progress import progress

Sample = TypeVar("Sample")
Contender = TypeVar("Contender")

_MOST_SAMPLES = 16
_PASS_SECONDS = 0.02  # of the samples that are timed: short, so that a round sees one machine
_TURN_SECONDS = 0.001  # a turn repeats short passes for this long, and keeps the best
_MOST_ROUNDS, _FEWEST_ROUNDS, _ALL_SECONDS = 9, 3, 4.0


def relative_times(
    contenders: Sequence[Contender],
    samples: Sequence[Sample],
    run: Callable[[Contender, Sample], object],
) -> list[float]:
    """Each contender's time on some of the samples, over that of the first.

    They take turns in rounds, so that a spell of load slows them alike. Each round gives a ratio,
    and the median of those ignores the rounds in which the load changed.
    """
    if len(contenders) == 1:
        return [1.0]
    clock = _clock()

    def seconds(contender: Contender, some: Sequence[Sample]) -> float:
        start = clock()
        for sample in some:
            run(contender, sample)
        return max(clock() - start, 1e-9)

    timed, length = [], 0.0
    for sample in samples[:: -(-len(samples) // _MOST_SAMPLES)]:
        timed.append(sample)
        if (length := length + seconds(contenders[0], [sample])) > _PASS_SECONDS:
            break

    def turn(contender: Contender) -> float:
        passes = [seconds(contender, timed)]  # this one also brings the weights into the cache
        while passes[0] < _PASS_SECONDS and sum(passes[1:]) < _TURN_SECONDS:
            passes.append(seconds(contender, timed))
        return min(passes)

    rounds: list[list[float]] = []
    for first in progress(range(_MOST_ROUNDS), "measuring the speed"):
        order = [(first + k) % len(contenders) for k in range(len(contenders))]
        times = {index: turn(contenders[index]) for index in order}
        rounds.append([times[index] for index in sorted(times)])
        if len(rounds) >= _FEWEST_ROUNDS and np.sum(rounds) > _ALL_SECONDS:
            break
    table = np.array(rounds)
    return [float(ratio) for ratio in np.median(table / table[:, :1], axis=0)]


def _clock() -> Callable[[], float]:
    """This thread's CPU time, which stops while others have its core, unless it moves in ticks.

    The thread takes its share of any parallel work, so its time follows that of the whole call.
    """
    readings = {time.thread_time() for _ in range(64)}
    return time.thread_time if len(readings) > 4 else time.perf_counter
