"""Runs a record on variables, in which nothing can change in place.

A write to a view gives its root a new value, and other views of that root are then taken again.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

from ... import _graph as graph
from ..._core.pytorch.recording import SCALAR, Slot
from . import variables as v
from .catalog import TYPES, label
from .errors import RefusalError
from .fed import FedNumbers
from .operators import OPERATORS, PROMOTING, context, moves
from .step import FUNCTION, GIVEN, NOISE, Derivative, Operation
from .variables import Variable

Name = tuple[int, int]  # of a value that may be stored: its operation, and a count within that
Keeper = Callable[[Name, Variable], None]


class _Junction(Variable):
    """Where the slopes of a custom function's results meet. Its own is a dict of them."""

    __slots__ = ()

    def total(self, shares: list[Any]) -> Any:
        return dict(shares)


class Interpreter:
    """`keeper` is shown each value that varies, and may replace it. `checks` must all be true."""

    def __init__(
        self, derivatives: Sequence[Derivative], numbers: FedNumbers, keeper: Keeper | None
    ) -> None:
        self.derivatives, self.numbers, self.keeper = derivatives, numbers, keeper
        self.values: dict[Slot, Variable | None] = {}
        self.checks: list[Any] = []
        self._views: dict[Slot, tuple[Operation, Slot]] = {}  # how each was taken, and its root
        self._stale: set[Slot] = set()
        self._position = self._kept = self._oldest = 0

    def keep(self, variable: Variable) -> Variable:
        self._kept += 1
        if self.keeper is not None and variable.varies:
            if variable.serial < self._oldest:  # at other sizes the operator may make a new one
                variable = v.derive(variable.value, (variable, lambda slope: slope))
            self.keeper((self._position, self._kept), variable)
        return variable

    def require(self, condition: Any) -> None:
        self.checks.append(graph.constant(condition))

    def read(self, slot: Slot) -> Variable:
        if slot in self._stale:
            self._take_view(self._views[slot][0])
        if (found := self.values[slot]) is None:
            raise RefusalError("the step uses a result that an operator has only for autograd")
        return found

    def run(self, operations: Sequence[Operation]) -> None:
        token = context.current.set(self)
        try:
            for operation in operations:
                self._position, self._kept = self._position + 1, 0
                self._oldest = Variable(0).serial
                self._run(operation)
        finally:
            context.current.reset(token)

    def _run(self, operation: Operation) -> None:
        op, args, _, results, _, _ = operation
        if op is GIVEN or op is NOISE:
            return
        try:
            with graph.origin(op.name):
                if op is FUNCTION:
                    self._apply_function(operation)
                elif op.is_view:
                    self._take_view(operation)
                elif op.mutates:
                    old = self.read(args[0])
                    (new,) = self._compute(operation, [old.dtype])
                    self._write(args[0], self.keep(v.broadcast_to(new, old.shape)), operation[5])
                else:
                    found = self._compute(operation, [TYPES.get(each) for each in operation[4]])
                    for slot, value in zip(results, found, strict=False):
                        self.values[slot] = value and self.keep(value)
        except RefusalError:
            raise
        except (TypeError, ValueError, IndexError) as error:
            raise RefusalError(f"the engine cannot run {label(op)} here: {error}") from error

    def _value(self, value: Any, role: int | None = None) -> Any:
        if type(value) is tuple:
            return tuple([self._value(item) for item in value])
        if type(value) is not Slot:
            return Variable(value) if role == SCALAR and value is not None else value
        if value.kind == "tensor":
            return self.read(value)
        return value if value.kind == "size" else self.numbers.scalar(value)

    def _arguments(self, operation: Operation) -> tuple[list[Any], dict[str, Any]]:
        op, args, keywords = operation[:3]
        given = [self._value(arg, op.roles.get(place)) for place, arg in enumerate(args)]
        named = {name: self._value(value, op.roles.get(name)) for name, value in keywords}
        named = {name: self.numbers.nested(value, None) for name, value in named.items()}
        return self.numbers.resolve(op.name, given), named

    def _compute(self, operation: Operation, dtypes: list[Any]) -> list[Any]:
        name, tracks = operation[0].name, operation[5]
        args, named = self._arguments(operation)
        if name in PROMOTING:
            args, values = _cast((args, [*named.values()]), dtypes[0])
            named = dict(zip(named, values, strict=True))
        found = OPERATORS[name](*args, **named)
        found = found if isinstance(found, list | tuple) else [found]
        return [
            each and v.cast(each if tracks else v.detached(each), dtype)
            for each, dtype in zip(found, dtypes, strict=False)
        ]

    def _take_view(self, operation: Operation) -> None:
        parent, results = operation[1][0], operation[3]
        root = self._views[parent][1] if parent in self._views else parent
        found = self._compute(operation, [TYPES[each] for each in operation[4]])
        for slot, value in zip(results, found, strict=True):
            self.values[slot], self._views[slot] = value, (operation, root)
            self._stale.discard(slot)

    def _write(self, target: Slot, value: Variable, tracks: bool) -> None:
        slot, new = target, value
        while slot in self._views:
            operation = self._views[slot][0]
            name, which = operation[0].name, operation[3].index(slot)
            (base, *args), named = self._arguments(operation)
            if name in moves.INVERSES:
                new = moves.INVERSES[name](base, new, which, *args)
            else:
                new = moves.put_back(base, new, _view_by(name, args, named))
            slot = operation[1][0]
        self._stale.update(view for view, (_, root) in self._views.items() if root is slot)
        if not tracks and (old := self.read(slot)).wants:  # autograd goes on as if it were the old
            self.values[slot] = v.derive(new.value, (new, None), (old, lambda slope: slope))
            return
        self._stale.discard(target)
        self.values[slot], self.values[target] = new, value

    def _apply_function(self, operation: Operation) -> None:
        outputs, inputs, index = operation[1]
        derivative, found = self.derivatives[index], dict[int, list[Any]]()

        def share(place: int, source: Variable) -> v.Rule:
            def rule(slopes: dict[int, Any]) -> Any:
                if id(slopes) not in found:
                    found.clear()
                    found[id(slopes)] = [*self._differentiate(derivative, outputs, slopes), slopes]
                gradient = found[id(slopes)][place]
                return None if gradient is None else v.summed_to(gradient, source.shape)

            return rule

        sources = [(each, share(place, each)) for place, each in enumerate(map(self.read, inputs))]
        junction = v.derive(v.F32.type(0), *sources, kind=_Junction)
        junction.is_stepwise = True  # its backward need not be linear in the slope
        for place, (old, new) in enumerate(zip(outputs, operation[3], strict=True)):
            source = self.read(old)
            rule = lambda slope, place=place: (place, slope)  # noqa: E731
            self.values[new] = v.derive(source.value, (source, None), (junction, rule))

    def _differentiate(self, derivative: Derivative, outputs: Any, slopes: Any) -> list[Any]:
        inner = copy.copy(self)
        inner.values, inner._views = dict(self.values), dict(self._views)
        inner.keeper, inner._stale, inner.checks = None, set(self._stale), []
        for place, (slot, output) in enumerate(zip(derivative.slopes, outputs, strict=True)):
            zeros = graph.full(self.read(output).shape, 0)
            inner.values[slot] = Variable(slopes.get(place, zeros), varies=True)
        inner.run(derivative.operations)
        return [slot and v.cast(inner.read(slot), v.F32).value for slot in derivative.gradients]


def _view_by(name: str, args: Any, named: Any) -> Callable[[Variable], Variable]:
    return lambda base: OPERATORS[name](base, *args, **named)


def _cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, Variable):
        return v.cast(value, dtype)
    is_nest = type(value) in (tuple, list)
    return type(value)(_cast(item, dtype) for item in value) if is_nest else value
