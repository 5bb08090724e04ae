"""The interpreter. It runs once for each set of shapes, on tensors, and so builds their graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._graph import Tensor, UnknownError, constant, origin
from .limits import SMALL, Allowance, extent, settled

# An array where the values are known, else a Tensor; or a `_Sequence` of those.
Value = Any
# What NumPy and Python raise when an operator is given values that do not fit it.
_FAULTS = ValueError, TypeError, LookupError, ArithmeticError, AttributeError


class _Sequence(tuple[Value, ...]):
    """An ONNX sequence. NumPy would stack a plain tuple into one array, past all limits."""

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("it is given a sequence where it takes a tensor")


class Step(NamedTuple):
    """A node, with its attributes bound to its operator's function."""

    name: str
    operator: str
    function: Callable[..., Any]
    inputs: list[str]
    outputs: list[str]
    reads: list[str]  # with what its bodies capture
    has_bodies: bool


class Body:
    """A graph that is ready to run: the steps and constants that its outputs need."""

    def __init__(
        self, inputs: list[str], outputs: list[str], steps: list[Step], constants: dict[str, Value]
    ) -> None:
        self.inputs, self.outputs, self.reads = inputs, outputs, set(outputs)
        self.steps: list[Step] = []
        for step in reversed(steps):
            if not self.reads.isdisjoint(step.outputs):
                self.steps.append(step)
                self.reads.update(step.reads)
        self.steps.reverse()
        self.constants = {name: constants[name] for name in self.reads if name in constants}
        own = {*inputs, *self.constants, *(name for step in self.steps for name in step.outputs)}
        self.captured = self.reads - own


class Scope:
    """The values of one run of one body."""

    def __init__(self, allowance: Allowance, values: dict[str, Value]) -> None:
        self.allowance, self.values = allowance, values

    def run(self, body: Body, arguments: Sequence[Value] = ()) -> list[Value]:
        """The outputs of a body that lies inside this scope."""
        if len(arguments) != len(body.inputs):
            raise ValueError(f"its body takes {len(body.inputs)} inputs, not {len(arguments)}")
        self.allowance.spend_nodes(1 + len(body.steps))
        values = {name: self.values[name] for name in body.captured} | body.constants
        values.update(zip(body.inputs, arguments, strict=True))
        inner = Scope(self.allowance, values)
        for step in body.steps:
            values.update(inner.apply(step))
        return [values[name] for name in body.outputs]

    def apply(self, step: Step) -> Iterable[tuple[str, Value]]:
        """The outputs of a step, by name."""
        arguments = [self.values[name] if name else None for name in step.inputs]
        try:
            with origin(step.name):
                if step.has_bodies:
                    results = step.function(*arguments, scope=self)
                else:
                    results = self._compute(step.function, arguments)
            if len(results) < len(step.outputs):
                raise ValueError(f"it gives {len(results)} outputs, not {len(step.outputs)}")
        except _FAULTS as error:
            kind = UnknownError if isinstance(error, UnknownError) else ValueError
            cause = error if isinstance(error, ValueError) else _misfit(arguments, error)
            raise kind(f"node {step.name!r} ({step.operator}): {cause}") from error
        return zip(step.outputs, results, strict=False)

    def _compute(self, function: Callable[..., Any], arguments: list[Value]) -> list[Value]:
        if _may_grow(arguments):  # the lazy form tells the size, and takes no memory
            results = _listed(function(constant(arguments[0]), *arguments[1:]))
            if all(map(_is_small_and_exact, results)):
                results = _listed(function(*arguments))
        else:
            results = _listed(function(*arguments))
        for index, result in enumerate(results):
            if isinstance(result, tuple):
                self.allowance.admit_sequence(result, next(iter(arguments), None))
                results[index] = _Sequence(result)
            else:
                if type(result) is not Tensor:
                    result = results[index] = settled(np.asarray(result))
                self.allowance.admit(result)
        return results


def _misfit(arguments: list[Value], error: Exception) -> str:
    """Python's own words, such as "index out of range", do not say what was wrong."""
    given = [
        "a sequence" if isinstance(x, tuple) else "nothing" if x is None else f"{x.dtype} {x.shape}"
        for x in arguments
    ]
    return f"it cannot take {', '.join(given):.200} with its attributes ({error})"


def _listed(results: Any) -> list[Value]:
    return results if type(results) is list else [results]


def _may_grow(arguments: list[Value]) -> bool:
    """Whether NumPy would compute on these, and broadcasting or indexing could give too much."""
    size = 1
    for argument in arguments:
        if type(argument) is np.ndarray:
            size = min(size * extent(argument.shape), SMALL + 1)
        elif argument is not None:
            return False
    return size > SMALL


def _is_small_and_exact(result: Value) -> bool:
    """Integers stay in NumPy where they can, which has all 64 bits of them."""
    return type(result) is Tensor and result.dtype.kind != "f" and extent(result.shape) <= SMALL
