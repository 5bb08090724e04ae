"""Chooses a precision for each part of something that has weights, within a tolerance.

Errors are measured, and are the same on every run. Times are measured only for whole contenders,
and decide only where they differ by more than `LEVEL`; a tie goes to the more accurate one.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

from .._runtime.checks import choice, real
from .report import LEVEL, CalibrationReport
from .settings import LayerPrecision, precision_entries
from .timing import Contender, Sample, relative_times

Entry = str | LayerPrecision
Mix = tuple[str, ...]  # a precision for each matrix of each part, in their order
Misses = list[dict[str, float]]  # for each part, the errors of what it was not given

_BY_SIZE = "int8", "bf16", "f16"
_BY_ACCURACY = "f32", "int16", "f16", "bf16", "int8"
_PAIR = "input", "recurrent"
_SLIGHT = 0.1  # a matrix with less than this of the mean work gains less than narrowing costs


class Part(NamedTuple):
    """A layer, or a product. `work` has a number for its one matrix, or for each of its pair.

    That is the matrix's share of the time in f32, in any unit that all the parts have in common.
    """

    name: str
    work: tuple[float, ...]


class Subject(abc.ABC, Generic[Contender, Sample]):
    """What is calibrated: `given` as it came, with the precision of each part, and in f32."""

    parts: Sequence[Part]
    samples: Sequence[Sample]
    given: Contender
    given_precisions: Sequence[Entry]
    exact: Contender

    @abc.abstractmethod
    def build(self, precisions: Sequence[Entry]) -> Contender:
        """From `exact`. It raises ValueError if a precision cannot hold its weights."""

    @abc.abstractmethod
    def run(self, contender: Contender, sample: Sample) -> object:
        """The call that is timed."""

    @abc.abstractmethod
    def error(self, contender: Contender, label: str) -> float:
        """From `exact`, over all the samples. `label` is for `progress`."""

    @abc.abstractmethod
    def nbytes(self, contender: Contender) -> tuple[int, ...]:
        """The size of each part's packed weights."""


def checked_goal(tolerance: float, prefer: str) -> tuple[float, str]:
    if (tolerance := real("tolerance", tolerance)) < 0:
        raise ValueError(f"tolerance is {tolerance}; expected 0 or more")
    return tolerance, choice("prefer", prefer, ("size", "speed"))


class Search(Generic[Contender, Sample]):
    def __init__(self, subject: Subject[Contender, Sample], tolerance: float) -> None:
        self.subject, self.tolerance = subject, tolerance
        self.owners = [k for k, part in enumerate(subject.parts) for _ in part.work]
        self.wide: Mix = ("f32",) * len(self.owners)
        self.given: Mix = tuple(
            entry if isinstance(entry, str) else entry[side]
            for part, entry in zip(subject.parts, subject.given_precisions, strict=True)
            for side in range(len(part.work))
        )
        self.errors = {self.wide: 0.0}

    def result(self, prefer: str) -> tuple[Contender, CalibrationReport]:
        subject = self.subject
        mix, misses, times = self.smallest() if prefer == "size" else self.fastest()
        best, parts = self.build(mix), enumerate(subject.parts)
        if not {self.given, mix} <= times.keys():
            times = self.time([mix, self.given])
        return best, CalibrationReport(
            precisions=self.entries(mix),
            errors=tuple(self.error(self.up_to(mix, k), part.name) for k, part in parts),
            rejected=tuple(misses),
            layer_nbytes=subject.nbytes(best),
            f32_nbytes=sum(subject.nbytes(subject.exact)),
            speedup=1 / times[mix],
            tolerance=self.tolerance,
            speedup_over_given=times[self.given] / times[mix],
        )

    def entries(self, mix: Mix) -> tuple[Entry, ...]:
        names = iter(mix)
        parts = [[next(names) for _ in part.work] for part in self.subject.parts]
        return precision_entries([(own[0], own[-1]) for own in parts])

    def changed(self, mix: Mix, where: Callable[[int], bool], precision: str) -> Mix:
        """With another precision in the matrices that `where` picks by their numbers."""
        return tuple(precision if where(matrix) else old for matrix, old in enumerate(mix))

    def up_to(self, mix: Mix, part: int) -> Mix:
        return self.changed(mix, lambda matrix: self.owners[matrix] > part, "f32")

    def build(self, mix: Mix) -> Contender:
        return self.subject.exact if mix == self.wide else self.subject.build(self.entries(mix))

    def error(self, mix: Mix, label: str) -> float:
        """Infinite if the weights overflow a precision."""
        if mix not in self.errors:
            try:
                trial = self.build(mix)
            except ValueError:
                self.errors[mix] = math.inf
            else:
                self.errors[mix] = self.subject.error(trial, f"calibrating {label}")
        return self.errors[mix]

    def time(self, mixes: Sequence[Mix]) -> dict[Mix, float]:
        """Over that of f32."""
        mixes = list(dict.fromkeys([self.wide, *mixes]))
        built = [self.subject.given if mix == self.given else self.build(mix) for mix in mixes]
        times = relative_times(built, self.subject.samples, self.subject.run)
        return dict(zip(mixes, times, strict=True))

    def smallest(self) -> tuple[Mix, Misses, dict[Mix, float]]:
        """From the first part on, each gets the narrowest precision that keeps the tolerance."""
        mix, misses = self.wide, [dict[str, float]() for _ in self.subject.parts]
        for k, part in enumerate(self.subject.parts):
            for precision in _BY_SIZE:
                owned = zip(self.owners, mix, strict=True)
                trial = tuple(precision if owner == k else old for owner, old in owned)
                if (error := self.error(trial, f"{part.name} in {precision}")) <= self.tolerance:
                    mix = trial
                    break
                misses[k][precision] = error
        return mix, misses, {}

    def fastest(self) -> tuple[Mix, Misses, dict[Mix, float]]:
        """A race of f32, a mixed mix, and any mix of one precision that keeps the tolerance."""
        uniform = {name: self.holdable(name) for name in _BY_ACCURACY}
        times = self.time(list(uniform.values()))
        costs: dict[str, float] = {}
        for name, mix in uniform.items():  # what is level with a more accurate one costs the same
            level = (cost for cost in costs.values() if 1 / LEVEL < times[mix] / cost < LEVEL)
            costs[name] = next(level, times[mix])
        faster = [name for name in _BY_ACCURACY if costs[name] < 1]
        field = [self.wide, self.mixed(costs), *(uniform[name] for name in faster), self.given]
        field = [mix for mix in field if self.error(mix, "the fastest") <= self.tolerance]
        times = self.time([*field, self.given])
        best = functools.reduce(lambda a, b: b if times[b] * LEVEL < times[a] else a, field)

        misses = [dict[str, float]() for _ in self.subject.parts]
        for matrix, owner in enumerate(self.owners):
            side = matrix - self.owners.index(owner)
            prefix = f"{_PAIR[side]} " if len(self.subject.parts[owner].work) > 1 else ""
            for name in reversed(faster):
                if costs[name] < costs[best[matrix]]:
                    misses[owner][prefix + name] = self.error_alone(matrix, name)
        return best, misses, times

    def holdable(self, precision: str) -> Mix:
        """The precision in every matrix whose weights it can hold."""
        mix = (precision,) * len(self.wide)
        if self.error(mix, f"all in {precision}") < math.inf:
            return mix
        return self.changed(
            self.wide, lambda k: self.error_alone(k, precision) < math.inf, precision
        )

    def error_alone(self, matrix: int, precision: str) -> float:
        label = f"{self.subject.parts[self.owners[matrix]].name} in {precision}"
        return self.error(self.changed(self.wide, matrix.__eq__, precision), label)

    def mixed(self, costs: dict[str, float]) -> Mix:
        """Spends the tolerance where it buys the most time, one matrix after another.

        The errors of the matrices are about independent, so their squares add. That ranks the
        moves; a move is kept only if the measured error allows it.
        """
        work = [share for part in self.subject.parts for share in part.work]
        moves = [
            (matrix, name)
            for matrix, share in enumerate(work)
            for name in _BY_ACCURACY
            if costs[name] < 1 and share * len(work) >= _SLIGHT * sum(work)
            if self.error_alone(matrix, name) <= self.tolerance
        ]
        mix = self.wide

        def worth(move: tuple[int, str]) -> float:
            matrix, new = move
            old = mix[matrix]
            added = self.error_alone(matrix, new) ** 2 - self.error_alone(matrix, old) ** 2
            return work[matrix] * (costs[old] - costs[new]) / max(added, 1e-30)

        while moves := [(k, name) for k, name in moves if costs[name] < costs[mix[k]]]:
            matrix, name = move = max(moves, key=worth)
            moves.remove(move)
            trial = self.changed(mix, matrix.__eq__, name)
            if self.error(trial, "a mix") <= self.tolerance:
                mix = trial
        return mix
