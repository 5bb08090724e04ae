"""Finds the number of steps in a loop's condition, such as `i < n`, before the loop runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .shapes import exact, from_sizes, known, sizes_of
from .sizes import Integer, largest, smallest
from .tensor import F32, Tensor, ancestors, descendants

FOR_EVER = 2**62
_MOST_TENSORS = 64  # of a condition that is looked into
_Line = tuple[int, Any]  # a slope and an offset: the value at step t is slope * t + offset


class _Uncountable(Exception):
    pass


def steps_until_false(going: Tensor, step: Tensor, states: Sequence[Tensor]) -> Integer | None:
    """The steps of a loop that starts, and goes on while `going` is true after a step.

    `step` and `states` are the body's placeholders. None if the answer needs more than the step.
    """
    oldest = min(each.serial for each in (step, *states))
    tensors = ancestors([going], lambda tensor: tensor.serial < oldest)
    counter = _Counter(step, descendants([step], tensors))
    if going in descendants(states, tensors) or len(counter.moving) > _MOST_TENSORS:
        return None
    try:
        last = counter.first_false(going)
    except _Uncountable:
        return None
    for (slope, offset), dtype in counter.lines:  # nothing on the way may round or wrap
        if exact([offset, slope * last + offset], dtype) is None:
            return None
    steps: Integer = smallest(last + 1, FOR_EVER)
    return steps


class _Counter:
    def __init__(self, step: Tensor, moving: set[Tensor]) -> None:
        self.step, self.moving = step, moving
        self.lines: list[tuple[_Line, Any]] = []

    def first_false(self, x: Tensor, is_negated: bool = False) -> Any:
        """The first step after which x, or its negation, is false."""
        if x not in self.moving:
            return FOR_EVER if bool(known(x)) != is_negated else 0
        if x.kind == "reshape":
            return self.first_false(x.args[0], is_negated)
        operation = x.params if x.kind == "map" and x.size == 1 else None
        if operation == "bitwise_xor" and from_sizes(x.args[1]) == [1]:
            return self.first_false(x.args[0], not is_negated)
        if operation == ("bitwise_or" if is_negated else "bitwise_and"):
            return smallest(*(self.first_false(arg, is_negated) for arg in x.args))
        if operation not in ("less", "less_equal", "not_equal", "equal"):
            raise _Uncountable
        (a_slope, a), (b_slope, b) = map(self.line, x.args)
        slope, gap = b_slope - a_slope, b - a
        if operation == ("equal" if is_negated else "not_equal") and abs(slope) == 1:
            slope, gap = -1, -slope * gap
            if gap >= 0:
                return gap
        elif operation in ("less", "less_equal"):  # as: gap + slope * t > 0
            gap = gap + 1 if operation == "less_equal" else gap
            slope, gap = (-slope, 1 - gap) if is_negated else (slope, gap)
            if slope < 0:
                return largest((gap - 1) // -slope + 1, 0)
        raise _Uncountable

    def line(self, x: Tensor) -> _Line:
        if x is self.step:
            return 1, 0
        if x not in self.moving and (values := from_sizes(x)) is not None:
            return 0, values[0]
        if x not in self.moving and x.dtype != F32:
            return 0, sizes_of(x)[0]
        operation = x.params if x.kind == "map" else x.kind
        if operation not in ("reshape", "convert", "add", "subtract", "multiply"):
            raise _Uncountable
        (slope, offset), *others = map(self.line, x.args)
        for other_slope, other in others:
            if operation != "multiply":
                sign = 1 if operation == "add" else -1
                slope, offset = slope + sign * other_slope, offset + sign * other
            elif slope and other_slope:
                raise _Uncountable
            else:
                slope, offset = int(slope * other + other_slope * offset), offset * other
        self.lines.append(((slope, offset), x.dtype))
        return slope, offset
