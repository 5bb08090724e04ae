"""A Python function of arrays as a cache of native programs, one for each set of shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from .._core.base import targets
from .._core.graph.program import Program, Runner
from .._runtime.checks import Array
from .cache import Cache
from .folding import MAX_FOLDED, value_of
from .lower import build_program
from .rewrite import simplify
from .tensor import (
    F32,
    VIEWS,
    Tensor,
    ancestors,
    constant,
    engine_type,
    node,
    placeholder,
    substitute,
)

MAX_TENSORS = 200_000  # of one plan
MAX_GUARDS = 256  # of one plan, each of which costs a run of the graph so far
_PROFILE_RUNS = 5
_FED_OR_MOVED = {"input", "constant", "concat", *VIEWS}
# What a plan takes for each step, and for each tensor, which a check keeps to word its error.
_STEP_BYTES, _TENSOR_BYTES = 1024, 512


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
        self.start, self.tensors = placeholder("", ()).serial, 0

    def program(self, guards: Sequence[Tensor], results: Sequence[Any]) -> Program:
        tensors = simplify([*guards, *map(constant, results)])
        self.tensors = len(ancestors(tensors))
        if self.tensors > MAX_TENSORS:
            raise ValueError(f"the graph has more than {MAX_TENSORS} operations")
        return build_program(
            self.target, self.inputs, tensors[: len(guards)], tensors[len(guards) :]
        )

    def size_of(self, program: Program) -> int:
        """About the bytes that the finished plan holds, besides what earlier ones hold too."""
        plan = program.plan
        own = {each for each in plan.kept if each.serial > self.start}
        constants = sum(each.size * (each.dtype.itemsize + 4) for each in own)  # and as floats
        values = 2 * sum(map(len, plan.values))  # weights that are fed are also packed
        size: int = _STEP_BYTES * (1 + len(plan.steps)) + _TENSOR_BYTES * self.tensors
        return size + constants + values

    def value(self, x: Tensor) -> Array:
        if x not in self.guards:
            if (position := len(self.guards)) == MAX_GUARDS:
                raise ValueError(f"shapes and branches depend on more than {MAX_GUARDS} values")
            tensors = set(ancestors([x]))
            if not set(self.inputs).issuperset(t for t in tensors if t.kind == "input"):
                raise UnknownError("a shape or a branch depends on a value that changes in a loop")
            if position < len(self.seen):
                found = self.seen[position]
            elif all(map(_is_plain, tensors)):
                pairs = zip(self.inputs, self.arrays, strict=True)
                fed = {t: constant(array.astype(t.dtype)) for t, array in pairs if t in tensors}
                found = value_of(*substitute([x], fed)).astype(F32).tobytes()
            else:
                found = self.program([], [x.astype(F32)]).run(self.arrays)[0].tobytes()
            self.guards[x] = node("guard", (position, found), [x], (), F32)
        return np.frombuffer(self.guards[x].params[1], F32).reshape(x.shape).astype(x.dtype)


def _is_plain(tensor: Tensor) -> bool:
    """Whether NumPy gives the bits that a run would, so that a guard needs no program."""
    if tensor.size > MAX_FOLDED:
        return False
    if tensor.kind == "map":
        is_comparison = tensor.params in ("equal", "less", "less_equal")
        return is_comparison and all(arg.dtype != F32 for arg in tensor.args)
    return tensor.kind in _FED_OR_MOVED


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
        self._programs = Cache()

    def _plan(self, arrays: list[Array], seen: tuple[bytes, ...]) -> Program:
        """A program for arrays of these shapes whose first guards expect the values `seen`."""
        if program := self._programs.get((tuple([array.shape for array in arrays]), seen)):
            return program
        token = _tracing.set(tracing := _Tracing(self, arrays, seen))
        try:
            results = self.trace(*tracing.inputs)
            program = tracing.program(list(tracing.guards.values()), results)
        finally:
            _tracing.reset(token)
        self._programs.add(program, tracing.size_of(program))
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
