"""One plan in the making, and the values that it has to learn from the call.

A call runs in *stages*. Each ends with a *report*: some bytes, such as the count of true elements,
from which the next stage takes its sizes. The first stage takes them from the inputs' shapes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from .._core.base.targets import Target
from .._core.graph.program import Program
from .._runtime.checks import Array
from .folding import KINDS, value_of
from .lower import build_program
from .primitives import outputs_of
from .rearranging import rearranged
from .rewrite import simplify
from .sizes import Integer, Sizes, present
from .tensor import F32, INT64, Tensor, ancestors, constant, node, placeholder

MAX_TENSORS = 200_000  # of one plan
MAX_REPORTS = 256  # of one plan, each of which may cost a run of the graph so far
_PLAIN_ELEMENTS = 1 << 22  # of an array that NumPy computes to spare such a run
# NumPy has other last bits for these.
_ROUNDED = {"exp", "expm1", "log", "tanh", "logistic", "erf", "sin", "cos", "arctan"}
_ROUNDED |= {"float_power", "fused_multiply_add", "hard_swish"}


class UnknownError(ValueError):
    """A value is needed to plan a loop or a branch, and is computed within it."""


class Doubt(Exception):
    """The graph so far has met a value that is not finite, and needs a careful plan."""


class Tracing:
    """`seen` has the reports that this call is known to give, the first stage's at least."""

    def __init__(
        self,
        target: Target,
        inputs: Mapping[str, Any],
        is_open: Callable[[int, int], bool],
        arrays: list[Array],
        seen: list[bytes],
    ) -> None:
        self.target, self.arrays, self.seen, self.sizes = target, arrays, seen, Sizes()
        marks: list[bool] = []
        for index, array in enumerate(arrays):
            marks += False, *(is_open(index, axis) for axis in range(array.ndim))
        *values, self.is_careful = self.sizes.read(_integers(seen[0]), [*marks, False])
        self.inputs = [
            placeholder(name, shape, dtype)
            for (name, dtype), shape in zip(inputs.items(), _shapes(values), strict=True)
        ]
        self.expected: list[bytes | None] = [None]  # the report, for a stage that serves only one
        self.is_undecided = False
        self._reporters: list[Tensor] = []
        self._answers: dict[Tensor, Any] = {}
        self._simplified: dict[Tensor, Tensor] = {}

    def program(self, results: Sequence[Any] | None) -> Program:
        """Without results, it stops at its last report."""
        if results is not None:
            results = simplify([*map(constant, results)], done=self._simplified)
            results = rearranged(results, self._reporters)
        if len(self._simplified) > MAX_TENSORS:
            raise ValueError(f"the graph has more than {MAX_TENSORS} operations")
        return build_program(
            self.target,
            self.sizes,
            self.inputs,
            self._reporters,
            self.expected,
            results,
            bool(self.is_careful),
        )

    def _report(self, reporter: Tensor) -> bytes:
        """Ends a stage. What it computes is settled, so that every plan gives it the same bits."""
        if len(self._reporters) == MAX_REPORTS:
            raise ValueError(f"shapes and branches depend on more than {MAX_REPORTS} values")
        tensors = ancestors(reporter.args)
        sources = [tensor for tensor in tensors if tensor.kind == "input"]
        if self.is_undecided or not set(self.inputs).issuperset(sources):
            raise UnknownError("a shape or a branch depends on a value that changes in a loop")
        self._reporters += simplify([reporter], done=self._simplified)
        if len(self.seen) == len(self._reporters):
            if reporter.kind == "report" and all(map(_is_plain, tensors)):
                fed = dict(zip(self.inputs, self.arrays, strict=True))
                self.seen.append(value_of(reporter.args[0], fed).tobytes())
            else:
                self._run_so_far()
        return self.seen[len(self._reporters)]

    def _run_so_far(self) -> None:
        before = self.seen[:]
        self.program(None).run(self.arrays, self.seen)
        if self.seen[:-1] != before:
            raise Doubt

    def value(self, x: Tensor) -> Array:
        if (reporter := node("report", "bytes", [x], (), F32)) not in self._answers:
            shape = [*map(int, x.shape)]
            self.expected.append(found := self._report(reporter))
            self.sizes.read([])
            self._answers[reporter] = np.frombuffer(found, x.dtype).reshape(shape)
        answer: Array = self._answers[reporter]
        return answer

    def integers(self, x: Tensor) -> list[Integer]:
        if (reporter := node("report", "sizes", [x.astype(INT64)], (), F32)) not in self._answers:
            self._answers[reporter] = self.sizes.read(_integers(self._report(reporter)))
            self.expected.append(None)
        return list(self._answers[reporter])

    def call(self, function: Callable[..., Any], args: Sequence[Tensor]) -> list[Tensor]:
        """Its report has the number of results, and the type, the rank and the shape of each."""
        step = node("call", function, args, (), F32)
        count, *found = _integers(self._report(step))
        marks = [False] * (1 + count)
        for shape in _shapes(found[count:]):
            marks += False, *[True] * len(shape)
        shapes = _shapes(self.sizes.read([count, *found], marks)[1 + count :])
        self.expected.append(None)
        return outputs_of(step, [*zip(shapes, map(np.dtype, map(chr, found[:count])), strict=True)])


def _integers(report: bytes) -> list[int]:
    return list(np.frombuffer(report, INT64).tolist())


def _shapes(values: Sequence[Any]) -> list[tuple[Any, ...]]:
    """From a rank and then its sizes, again and again."""
    rest = iter(values)
    return [tuple([next(rest) for _ in range(rank)]) for rank in rest]


def _is_plain(tensor: Tensor) -> bool:
    """Whether NumPy gives the bits that a run would, so that a report needs no program."""
    if tensor.kind == "input" or tensor.is_constant:
        return True
    if tensor.kind not in KINDS or present(tensor.size) > _PLAIN_ELEMENTS:
        return False
    if tensor.kind in ("reduce", "product"):
        return tensor.dtype != F32
    return tensor.kind != "map" or tensor.params not in _ROUNDED


current: ContextVar[Tracing] = ContextVar("tracing")


@contextlib.contextmanager
def undecided() -> Iterator[None]:
    """What is traced in the block may never run, so no plan can rely on its values."""
    if (tracing := current.get(None)) is None:
        yield
        return
    before, tracing.is_undecided = tracing.is_undecided, True
    try:
        yield
    finally:
        tracing.is_undecided = before


def call(function: Callable[[list[Array]], list[Array]], args: Sequence[Any]) -> list[Tensor]:
    """The results of a Python function of arrays. Their shapes may differ from call to call."""
    return current.get().call(function, [*map(constant, args)])
