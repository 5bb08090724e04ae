"""A Python function of arrays as a cache of native programs, one for each set of shapes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from .._core.base import targets
from .._core.graph.program import Program, Runner
from .._runtime.checks import Array
from .folding import value_of
from .lower import build_program
from .rewrite import simplify
from .tensor import F32, Tensor, ancestors, constant, engine_type, node, placeholder

MAX_PLANS = 256  # of one function; the one that was used longest ago goes first
MAX_TENSORS = 200_000  # of one plan
MAX_GUARDS = 256  # of one plan, each of which costs a run of the graph so far
_PROFILE_RUNS = 5


class UnknownError(ValueError):
    """A value is needed to plan a loop, and changes within it."""


class _Tracing:
    """One plan in the making, with the values that its guards will expect."""

    def __init__(self, function: Function, arrays: list[Array], seen: Sequence[bytes]) -> None:
        self.target, self.arrays, self.seen = function.target, arrays, seen
        self.inputs = [
            placeholder(name, array.shape, dtype)
            for (name, dtype), array in zip(function.inputs.items(), arrays, strict=True)
        ]
        self.guards: dict[Tensor, Tensor] = {}

    def program(self, guards: Sequence[Tensor], results: Sequence[Any]) -> Program:
        tensors = simplify([*guards, *map(constant, results)])
        if len(ancestors(tensors)) > MAX_TENSORS:
            raise ValueError(f"the graph has more than {MAX_TENSORS} operations")
        return build_program(
            self.target, self.inputs, tensors[: len(guards)], tensors[len(guards) :]
        )

    def value(self, x: Tensor) -> Array:
        if x not in self.guards:
            if (position := len(self.guards)) == MAX_GUARDS:
                raise ValueError(f"shapes and branches depend on more than {MAX_GUARDS} values")
            if not set(self.inputs).issuperset(t for t in ancestors([x]) if t.kind == "input"):
                raise UnknownError("a shape or a branch depends on a value that changes in a loop")
            if position < len(self.seen):
                found = self.seen[position]
            else:
                found = self.program([], [x.astype(F32)]).run(self.arrays)[0].tobytes()
            self.guards[x] = node("guard", (position, found), [x], (), F32)
        return np.frombuffer(self.guards[x].params[1], F32).reshape(x.shape).astype(x.dtype)


_tracing: ContextVar[_Tracing] = ContextVar("tracing")


def known(x: Any) -> Array:
    """The value of x for the arrays that are being planned for. Another value gets another plan."""
    if not isinstance(x, Tensor):
        return np.asarray(x)
    if not x.size:
        return np.zeros(x.shape, x.dtype)
    return value_of(x) if x.is_constant else _tracing.get().value(x)


class Function(Runner):
    """Called with a list of arrays, it gives a list of new ones. Any number of threads may call it.

    `trace` takes a tensor for each of the named inputs, and returns the outputs.
    """

    def __init__(
        self,
        trace: Callable[..., Sequence[Any]],
        inputs: Mapping[str, Any],
        target: targets.Target | None = None,
    ) -> None:
        self.trace, self.target = trace, target or targets.active()
        self.inputs = {name: engine_type(dtype) for name, dtype in inputs.items()}
        super().__init__([f"input {name!r}" for name in inputs], list(self.inputs.values()))
        # By the inputs' shapes and the first few guards' values: a plan that starts so.
        self._programs: OrderedDict[Any, Program] = OrderedDict()
        self._lock = threading.Lock()

    def _plan(self, arrays: list[Array], seen: tuple[bytes, ...]) -> Program:
        """A program for arrays of these shapes whose first guards expect the values `seen`."""
        shapes = tuple([array.shape for array in arrays])
        with self._lock:
            if program := self._programs.get((shapes, seen)):
                self._programs.move_to_end((shapes, seen))
                return program
        token = _tracing.set(tracing := _Tracing(self, arrays, seen))
        try:
            results = self.trace(*tracing.inputs)
            program = tracing.program(list(tracing.guards.values()), results)
        finally:
            _tracing.reset(token)
        with self._lock:
            values = program.plan.values
            for count in range(len(values) + 1):
                self._programs[shapes, values[:count]] = program
            while len(self._programs) > MAX_PLANS:
                self._programs.popitem(last=False)
        return program

    def program(self, arrays: Sequence[Any]) -> Program:
        """The program that these arrays take, found by running them."""
        return self._run(self._read(arrays))[1]

    def profile(self, arrays: Sequence[Any]) -> list[tuple[str, tuple[str, ...], float]]:
        """Each step's name, its origins, and the least seconds that it took in a few runs."""
        program = self.program(arrays)
        times = np.zeros((_PROFILE_RUNS, len(program.plan.steps)), np.int64)
        for row in times:
            program.run(self._read(arrays), len(program.plan.values), row)
        seconds = (1e-9 * times.min(0)).tolist()
        return [
            (*step, time) for step, time in zip(program.plan.steps, seconds, strict=True) if step[0]
        ]
