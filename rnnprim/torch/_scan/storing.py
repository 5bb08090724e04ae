"""Chooses, once for all sizes, which values of a step the backward loop reads from storage.

It stores the states and the results of products and sums, and computes the rest again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ... import _graph as graph
from ..._graph import Tensor, present
from . import variables as v
from .body import NEW, OLD, StepGraph
from .interpreter import Keeper, Name
from .variables import Variable

_THIN = 4  # a product or a reduction over this many elements is cheaper to repeat than to store


class StoredValues(NamedTuple):
    stored: tuple[Name, ...]
    delayed: tuple[int, ...]  # parts of the state that are read from the stack of their new values
    aliases: dict[Name, Name]  # further names of stored values
    moving: tuple[bool, ...]  # the parts of the state that need a gradient at some step
    differentiable: tuple[bool, ...]  # the parts of y, and of the last state
    connected: tuple[bool, ...]  # the inputs to which a gradient may flow


def reached(seeds: Iterable[Variable], body: StepGraph) -> set[Variable]:
    """All that the slopes of these results flow to, in this step or in any earlier one."""
    found = set(v.reachable(seeds))
    while True:
        pairs = zip(body.inputs.state, body.new, strict=True)
        if not (more := [new for old, new in pairs if old in found and new not in found]):
            return found
        found.update(v.reachable(more))


def shares_of(shares: Iterable[Any]) -> list[Tensor]:
    """The tensors in shares of a slope."""
    return [
        t
        for each in shares
        for t in (each if isinstance(each, tuple) else [each])
        if type(t) is Tensor
    ]


class _Values:
    """A keeper that puts a placeholder in the place of each value, and notes how it is computed."""

    def __init__(self) -> None:
        self.names: dict[Tensor, list[Name]] = {}
        self.formulas: dict[Tensor, Tensor] = {}
        self.by_name: dict[Name, Tensor] = {}
        self._seen: set[Variable] = set()

    def __call__(self, name: Name, variable: Variable) -> None:
        """Only one variable has several names, since two may be equal at these sizes alone."""
        if not variable.varies:
            return
        if name[0] == OLD:
            self.names[variable.value] = []
        elif variable not in self._seen:
            formula = variable.value
            variable.value = graph.placeholder("", formula.shape, formula.dtype)
            self.formulas[variable.value], self.names[variable.value] = formula, []
        self._seen.add(variable)
        self.names[variable.value].append(name)
        self.by_name[name] = variable.value

    def read_by(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [each for each in graph.ancestors(tensors) if each in self.names]


def _is_costly(formula: Tensor, moving: set[Tensor]) -> bool:
    for tensor in graph.descendants(moving, graph.ancestors([formula])):
        if tensor.kind in ("product", "reduce") and present(tensor.args[0].shape[-1]) > _THIN:
            return True
        if tensor.kind in ("argsort", "cumsum"):
            return True
    return False


def _worth_storing(values: _Values, read: list[Tensor], free: set[Tensor], moving: Any) -> Any:
    """`read` is what the backward step reads. Each of the `free` values is stored anyway."""
    readers: dict[Tensor, set[Tensor | None]] = {each: {None} for each in read}
    sources: dict[Tensor, list[Tensor]] = {}
    pending, stored = [*read], set()
    while pending:
        value = pending.pop()
        formula = values.formulas.get(value)
        if formula is None or value in free or _is_costly(formula, moving):
            stored.add(value)
        elif value not in sources:
            sources[value] = values.read_by([formula])
            pending += sources[value]
            for source in sources[value]:
                readers.setdefault(source, set()).add(value)
    # What alone reads some stored values, as a sum of two products does, is stored in their place.
    for value in sorted(sources, key=lambda each: each.serial):
        parts = sources[value]
        is_alone = bool(parts) and all(
            p in stored and p not in free and len(readers[p]) == 1 for p in parts
        )
        if is_alone and present(value.size) <= sum(present(part.size) for part in parts):
            stored = stored.difference(parts) | {value}
    return stored


def choose_storage(make: Callable[[Keeper], StepGraph], wanted: Sequence[bool]) -> StoredValues:
    """In a body from `make` every state of floats wants a gradient. `wanted` is the truth."""
    body = make(values := _Values())
    state, results = body.inputs.state, body.y + body.new
    sources = {each for each in body.inputs.x + body.inputs.held if each.wants}
    sources.update(part for part, wants in zip(state, wanted, strict=True) if wants)
    flows = [not sources.isdisjoint(reached([result], body)) for result in results]
    seeds = [
        (r, graph.placeholder("", r.shape)) for r, has in zip(results, flows, strict=True) if has
    ]
    shares = v.backward(seeds, True)
    read = values.read_by(shares_of(each for group in shares.values() for each in group))

    moving = {*values.names, *[each.value for each in body.inputs.sequences()]}
    stored = _worth_storing(values, read, set(), moving)
    olds = {place: values.by_name[OLD, place] for place in range(len(state))}
    pairs = [(p, values.by_name.get((NEW, p))) for p, old in olds.items() if old in stored]
    news = {place: new for place, new in pairs if new is not None and new in values.formulas}
    stored = _worth_storing(values, read, {*olds.values(), *news.values()}, moving)
    # A state that is needed both as it enters and as it leaves is stored once.
    delayed = [place for place, new in news.items() if new in stored and olds[place] in stored]
    stored -= {olds[place] for place in delayed}
    groups = [values.names[each] for each in sorted(stored, key=lambda each: each.serial)]
    return StoredValues(
        tuple(names[0] for names in groups),
        tuple(delayed),
        {name: names[0] for names in groups for name in names},
        tuple(wants or has for wants, has in zip(wanted, flows[len(body.y) :], strict=True)),
        tuple(flows),
        tuple(map(reached(results, body).__contains__, body.inputs.flat())),
    )
