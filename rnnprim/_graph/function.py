"""A Python function of arrays as a few native programs, each of which serves many sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._core.base import targets
from .._core.graph.program import Program, Runner
from .._runtime.checks import Array
from . import tracing
from .primitives import F16
from .tensor import F32, engine_type

# The plan that was used longest ago goes first. Those for fed weights hold a copy of them.
MOST_PLANS, FEWEST_PLANS, MOST_BYTES = 64, 8, 32 << 20
_PROFILE_RUNS = 5


class Function(Runner):
    """Called with a list of arrays, it gives a list of new ones. Any number of threads may call it.

    `trace` takes a tensor for each of the named inputs, and returns the outputs. It is called again
    whenever no plan so far fits. `is_open(input, axis)` tells which axes are expected to vary.
    An input of float16 comes to `trace` as f32.
    """

    def __init__(
        self,
        trace: Callable[..., Sequence[Any]],
        inputs: Mapping[str, Any],
        target: targets.Target | None = None,
        is_open: Callable[[int, int], bool] | None = None,
    ) -> None:
        self.trace, self.target = trace, target or targets.active()
        self.inputs = {
            name: F16 if dtype == F16 else engine_type(dtype) for name, dtype in inputs.items()
        }
        self.is_open = is_open or (lambda *_: True)
        self.plans_made = 0
        super().__init__([f"input {name!r}" for name in inputs], list(self.inputs.values()))

    def _plan(self, arrays: list[Array], seen: list[bytes]) -> None:
        """Adds a program for a call that gives the reports `seen`, or else corrects those."""
        state = tracing.Tracing(self.target, self.inputs, self.is_open, arrays, seen)
        token = tracing.current.set(state)
        try:
            inputs = [x.astype(F32) if x.dtype == F16 else x for x in state.inputs]
            program = state.program(self.trace(*inputs))
        except tracing.Doubt:
            return
        finally:
            tracing.current.reset(token)
        if not program.admits(seen):
            raise ValueError("the size of an array is past the limit of 64 bits")
        self.plans_made += 1
        self._programs = _recent([program, *self._programs])

    def profile(self, arrays: Sequence[Any]) -> list[tuple[str, tuple[str, ...], float]]:
        """Each step's name, its origins, and the least seconds that it took in a few runs."""
        fresh = Function(self.trace, self.inputs, self.target, self.is_open)  # names these sizes
        program, seen = fresh._own_program(arrays := self._read(arrays))
        steps = program.plan.names
        times = np.zeros((_PROFILE_RUNS, len(steps)), np.int64)
        for row in times:
            program.run(arrays, seen, row)
        seconds = (1e-9 * times.min(0)).tolist()
        return [(*step, time) for step, time in zip(steps, seconds, strict=True) if step[0]]


def _recent(programs: list[Program]) -> tuple[Program, ...]:
    totals = itertools.accumulate(program.plan.expected_bytes for program in programs)
    fitting = sum(total <= MOST_BYTES for total in totals)
    return tuple(programs[: min(max(fitting, FEWEST_PLANS), MOST_PLANS)])
