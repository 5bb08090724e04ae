"""A choice between two computations, of which each call runs only one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .primitives import outputs_of
from .rewrite import simplify
from .tensor import BOOL, F32, Tensor, ancestors, constant, node, placeholder
from .tracing import UnknownError, undecided


class Sides:
    """Each input stands for the branch's argument in that position; the first is the condition."""

    def __init__(self, inputs: list[Tensor], yes: list[Tensor], no: list[Tensor]) -> None:
        self.inputs, self.yes, self.no, self.results = inputs, yes, no, yes + no


def branch(
    condition: Any,
    yes: Callable[[], Sequence[Any]],
    no: Callable[[], Sequence[Any]],
    given: Iterable[Tensor] | None = None,
) -> list[Tensor]:
    """The results of `yes` if the condition is true, and else those of `no`. Both are called once.

    Whatever they read but `given` and its ancestors is computed inside the branch, so it cannot
    fail in a call that goes the other way. By default all tensors that exist already are given.
    """
    condition, start = constant(condition).reshape(()).astype(BOOL), placeholder("", ()).serial
    with undecided():
        first, second = ([*map(constant, side())] for side in (yes, no))
    forms = [(each.shape, each.dtype) for each in first]
    if forms != [(each.shape, each.dtype) for each in second]:
        raise UnknownError("the results of two branches differ in their shapes or types")
    outer = None if given is None else set(ancestors([condition, *given]))

    def is_outside(tensor: Tensor) -> bool:
        is_given = tensor.serial < start if outer is None else tensor in outer
        return is_given or tensor.is_constant

    first, second = (simplify(side, stop=is_outside) for side in (first, second))
    read = [t for t in ancestors(first + second, is_outside) if is_outside(t) and not t.is_constant]
    inputs = list(dict.fromkeys([condition, *read]))
    return outputs_of(node("branch", Sides(inputs, first, second), inputs, (), F32), forms)
