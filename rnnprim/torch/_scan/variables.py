"""Graph tensors that know their derivatives, and the backward pass over them.

A *slope* is the gradient of the loss with respect to a variable. Slopes are built from the shapes
of the plan that is being made, so the backward step serves every size that the forward step does.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import _graph as graph
from ..._graph import indexing
from ..._graph.composites import along
from ..._graph.sizes import same_shape

F32 = np.dtype(np.float32)
Rule = Callable[[Any], Any]  # from a result's slope to an argument's share of it, or to None
_serials = itertools.count()


class SliceSlope(NamedTuple):
    """A slope that is zero outside of a slice."""

    axis: int
    start: Any
    slope: Any


class RowSlopes(NamedTuple):
    """A slope that is zero but for some rows, as that of an embedding is. Rows may repeat."""

    indices: Any
    slope: Any


class Variable:
    """`varies`: its value may differ from step to step. `is_stepwise`: its slope is passed on at
    each step. That of any other variable is summed over the steps first.

    Rules read `value` only when they run, since the backward loop replaces it by a stored one.
    """

    __slots__ = "factors", "is_stepwise", "serial", "sources", "value", "varies", "wants"

    def __init__(self, value: Any, varies: bool = False, wants: bool = False) -> None:
        self.value: Any = graph.constant(value)
        self.varies = self.is_stepwise = varies
        self.wants, self.serial = wants, next(_serials)
        self.sources: list[tuple[Variable, Rule]] = []
        self.factors: tuple[Any, ...] = ()  # if it is the elementwise product of two

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.value.shape  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self.value.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype  # type: ignore[no-any-return]

    def total(self, shares: list[Any]) -> Any:
        """The slope, from the shares that its readers gave."""
        whole = [each for each in shares if type(each) not in (SliceSlope, RowSlopes)]
        whole += _joined([each for each in shares if type(each) is SliceSlope], self.shape)
        slope = sum(whole[1:], whole[0]) if whole else graph.full(self.shape, 0)
        for rows in shares:
            if type(rows) is RowSlopes:
                updates = rows.slope.reshape(rows.indices.size, *self.shape[1:])
                slope = graph.scatter(slope, rows.indices.reshape(-1), updates, "add")
        return slope


def _joined(parts: list[SliceSlope], shape: tuple[Any, ...]) -> list[Any]:
    """Slices that do not overlap become one tensor."""

    def zeros(axis: int, count: Any) -> Any:
        return graph.full((*shape[:axis], count, *shape[axis + 1 :]), 0)

    found = []
    parts = sorted(parts, key=lambda part: (part.axis, graph.present(part.start)))
    while parts:
        axis, end, pieces, rest = parts[0].axis, 0, [], []
        for part in parts:
            if part.axis == axis and part.start >= end:
                pieces += [zeros(axis, part.start - end), part.slope]
                end = part.start + part.slope.shape[axis]
            else:
                rest.append(part)
        found.append(np.concatenate([*pieces, zeros(axis, shape[axis] - end)], axis))
        parts = rest
    return found


def derive(
    value: Any, *sources: tuple[Any, Rule | None], kind: type[Variable] = Variable
) -> Variable:
    """A variable that was computed from those of the sources that are variables."""
    made = kind(value)
    for source, rule in sources:
        if isinstance(source, Variable):
            made.varies |= source.varies
            made.is_stepwise |= source.is_stepwise
            if source.wants and rule is not None and made.value.dtype == F32:
                made.sources.append((source, rule))
    made.wants = bool(made.sources)
    return made


def detached(x: Variable) -> Variable:
    return derive(x.value, (x, None)) if x.wants else x


def value_of(x: Any) -> Any:
    return x.value if isinstance(x, Variable) else x


def reachable(results: Iterable[Variable]) -> list[Variable]:
    """The results and all that their slopes flow to, each before its sources."""
    pending, seen = list(results), set()
    while pending:
        if (variable := pending.pop()) not in seen:
            seen.add(variable)
            pending += [source for source, _ in variable.sources]
    return sorted(seen, key=lambda variable: -variable.serial)


def backward(seeds: Iterable[tuple[Variable, Any]], is_stepwise: bool) -> dict[Variable, list[Any]]:
    """Passes slopes back through the variables of one kind. Gives the shares where they end."""
    shares: dict[Variable, list[Any]] = {}
    for variable, slope in seeds:
        if variable.wants:
            shares.setdefault(variable, []).append(slope)
    for variable in reachable(shares):
        if variable in shares and variable.sources and variable.is_stepwise == is_stepwise:
            slope = variable.total(shares.pop(variable))
            for source, rule in variable.sources:
                if (share := rule(slope)) is not None:
                    shares.setdefault(source, []).append(share)
    return shares


def summed_to(slope: Any, shape: Sequence[Any]) -> Any:
    """Undoes broadcasting."""
    extra = slope.ndim - len(shape)
    axes = [*range(extra)]
    for axis, size in enumerate(shape, extra):
        if size == 1 and slope.shape[axis] != 1:
            axes.append(axis)
    slope = np.sum(slope, tuple(axes), keepdims=True)[(0,) * extra] if axes else slope
    return np.broadcast_to(slope, shape)


def apply(function: Callable[..., Any], rules: Sequence[Any], *args: Any) -> Variable:
    """An elementwise function. `rules[i](slope, result, *args)` gives the share of argument i."""

    def rule_for(arg: Variable, rule: Any) -> Rule:
        return lambda g: summed_to(rule(g, made.value, *map(value_of, args)), arg.shape)

    pairs = itertools.zip_longest(args, rules[: len(args)])
    sources = [(arg, rule and rule_for(arg, rule)) for arg, rule in pairs]
    made: Variable = derive(function(*map(value_of, args)), *sources)
    return made


def add(x: Any, y: Any) -> Variable:
    return apply(np.add, [lambda g, *_: g] * 2, x, y)


def subtract(x: Any, y: Any) -> Variable:
    return apply(np.subtract, [lambda g, *_: g, lambda g, *_: -g], x, y)


def multiply(x: Any, y: Any) -> Variable:
    made = apply(np.multiply, [lambda g, _, x, y: g * y, lambda g, _, x, y: g * x], x, y)
    made.factors = x, y
    return made


def divide(x: Any, y: Any) -> Variable:
    rules = lambda g, _, x, y: g / y, lambda g, z, x, y: -g * (z / y)
    return apply(np.divide, rules, x, y)


def scaled(x: Any, factor: Any) -> Any:
    return x if not isinstance(factor, Variable) and factor == 1 else multiply(x, factor)


def where(condition: Any, yes: Any, no: Any) -> Variable:
    rules = (
        None,
        lambda g, _, condition, *__: np.where(condition, g, F32.type(0)),
        lambda g, _, condition, *__: np.where(condition, F32.type(0), g),
    )
    return apply(np.where, rules, condition, yes, no)


def full(shape: Sequence[Any], value: Any, dtype: Any = F32) -> Variable:
    return Variable(graph.full(tuple(shape), value, dtype))


def cast(x: Variable, dtype: Any) -> Variable:
    return x if x.dtype == dtype else derive(x.value.astype(dtype), (x, None))


def reshape(x: Variable, shape: Sequence[Any]) -> Variable:
    return derive(x.value.reshape(tuple(shape)), (x, lambda g: g.reshape(x.shape)))


def expand_dims(x: Variable, axis: int) -> Variable:
    return reshape(x, np.expand_dims(x.value, axis).shape)


def transpose(x: Variable, order: Sequence[int]) -> Variable:
    order = [axis % x.ndim for axis in order]
    back = [order.index(axis) for axis in range(x.ndim)]
    return derive(np.transpose(x.value, order), (x, lambda g: np.transpose(g, back)))


def moveaxis(x: Variable, source: Any, to: Any) -> Variable:
    return derive(np.moveaxis(x.value, source, to), (x, lambda g: np.moveaxis(g, to, source)))


def broadcast_to(x: Variable, shape: Sequence[Any]) -> Variable:
    if same_shape(x.shape, tuple(shape)):
        return x
    return derive(np.broadcast_to(x.value, tuple(shape)), (x, lambda g: summed_to(g, x.shape)))


def flip(x: Variable, axes: Sequence[int]) -> Variable:
    return derive(np.flip(x.value, tuple(axes)), (x, lambda g: np.flip(g, tuple(axes))))


def _spread(slope: Any, axis: int, start: Any, step: Any) -> SliceSlope:
    """The slope of a slice, with zeros between its elements."""
    if step != 1 and (count := slope.shape[axis]) > 1:
        wide = np.expand_dims(slope, axis + 1)
        gaps = graph.full((*wide.shape[: axis + 1], step - 1, *wide.shape[axis + 2 :]), 0)
        wide = np.concatenate([wide, gaps], axis + 1)
        slope = wide.reshape(*slope.shape[:axis], count * step, *slope.shape[axis + 1 :])
        slope = along(slope, axis, slice((count - 1) * step + 1))
    return SliceSlope(axis, start, slope)


def spaced(x: Variable, axis: int, step: Any) -> Variable:
    """With zeros between its elements along an axis, so that they lie `step` apart."""
    value = _spread(x.value, axis, 0, step).slope
    return derive(value, (x, lambda g: along(g, axis, slice(None, None, step))))


def part(x: Variable, axis: int, start: Any, count: Any, step: Any = 1) -> Variable:
    """`count` elements along an axis, which all lie within it."""
    axis %= x.ndim
    value = along(
        x.value, axis, slice(start, start + ((count - 1) * step + 1 if count else 0), step)
    )
    return derive(value, (x, lambda g: _spread(g, axis, start, step)))


def windows(x: Variable, axis: int, taps: Any, step: Any, gap: Any = 1) -> Variable:
    """All that fit along an axis, `step` apart. Their taps are `gap` apart, and a new last axis."""
    axis %= x.ndim
    count = (x.shape[axis] - gap * (taps - 1) - 1) // step + 1
    rules = [lambda g, t=tap: _spread(g[..., t], axis, gap * t, step) for tap in range(taps)]
    value = indexing.windows(x.value, axis, count, taps, (step, gap))
    return derive(value, *[(x, rule) for rule in rules])


def concatenate(parts: Sequence[Variable], axis: int) -> Variable:
    axis %= parts[0].ndim
    ends = [0, *itertools.accumulate(each.shape[axis] for each in parts)]
    rules = [
        lambda g, span=slice(start, stop): along(g, axis, span)
        for start, stop in itertools.pairwise(ends)
    ]
    value = np.concatenate([each.value for each in parts], axis)
    return derive(value, *zip(parts, rules, strict=True))


def total(x: Variable, axes: Sequence[int]) -> Variable:
    """The sum over these axes, which stay."""
    value = np.sum(x.value, tuple(axes), keepdims=True)
    return derive(value, (x, lambda g: np.broadcast_to(g, x.shape)))


def take(table: Variable, indices: Variable) -> Variable:
    """Rows of the table."""
    value = np.take(table.value, indices.value, 0)
    return derive(value, (table, lambda g: RowSlopes(indices.value, g)), (indices, None))


def scatter(table: Variable, indices: Variable, rows: Variable, adds: bool) -> Variable:
    """The table with these rows added, or put in place of its own. `indices` is a vector."""

    def kept(slope: Any) -> Any:
        return slope if adds else graph.scatter(slope, indices.value, graph.full(rows.shape, 0))

    value = graph.scatter(table.value, indices.value, rows.value, "add" if adds else "copy")
    sources = (table, kept), (rows, lambda g: np.take(g, indices.value, 0)), (indices, None)
    return derive(value, *sources)
