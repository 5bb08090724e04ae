"""If, Loop and Scan, whose attributes are graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._graph import (
    FOR_EVER,
    Tensor,
    UnknownError,
    ancestors,
    branch,
    constant,
    known,
    largest,
    listed,
    loop,
    placeholder,
    positions,
    smallest,
    steps_until_false,
    substitute,
)
from ..graph import Port
from ..scope import Body, BoundNode, Value, ValueScope, truth
from ..sequences import TensorSequence, rows_joined
from ..stepping import run_by_steps
from .indexing import Gather
from .table import ANY_NUMBER, Ints, define, integer


@define(outputs=ANY_NUMBER)
def If(
    condition: Value, /, *, then_branch: Body, else_branch: Body, scope: ValueScope
) -> list[Value]:
    """A plan holds one branch; or both, with a native choice, if a loop's state decides."""
    try:
        taken = then_branch if known(truth(condition)) else else_branch
    except UnknownError as unknown:
        read = [scope.values[name] for name in then_branch.captured | else_branch.captured]
        given = [part for x in read for part in getattr(x, "runs", [x]) if type(part) is Tensor]
        sides = (lambda: scope.run(then_branch)), (lambda: scope.run(else_branch))
        try:
            return list(branch(condition, *sides, given))
        except ValueError as error:  # step by step it will show whether that branch is ever taken
            raise unknown from error
    return scope.run(taken)


@define(outputs=ANY_NUMBER)
def Loop(
    count: Value | None = None,
    condition: Value | None = None,
    /,
    *states: Value,
    body: Body,
    scope: ValueScope,
    cache: dict[Any, Any],
) -> list[Value]:
    """The body takes (step, condition, *states), and gives (condition, *states, *outputs)."""
    if len(body.inputs) != 2 + len(states) or len(body.outputs) <= len(states):
        takes = f"takes {len(body.inputs)} inputs and gives {len(body.outputs)} outputs"
        raise ValueError(f"its body {takes}, for {len(states)} states")
    count = np.array(FOR_EVER) if count is None else count.reshape(())
    going = np.array(True) if condition is None else truth(condition)
    try:
        return _NativeLoop(scope, body, states).run(count, going)
    except UnknownError:
        return run_by_steps(scope, body, [count, going], states, cache)


class _NativeLoop:
    """A Loop as one native step. It carries only the states that need it.

    One that the body passes through is a constant, and one that it adds a constant to is a function
    of the step. What it only appends to a state is an output like the others.
    """

    def __init__(self, scope: ValueScope, body: Body, states: Sequence[Value]) -> None:
        self.scope, self.whole, self.states = scope, body, states
        numbers = [k for k in range(len(states)) if k not in body.passed_through]
        self.increments = {k: n for k in numbers if (n := self._increment(k)) is not None}
        self.appends = {k: node for k in numbers if (node := self._append(k)) is not None}
        while True:  # until no state that is to be appended to is read
            ports = list(body.graph.outputs)
            for k, node in self.appends.items():
                ports[1 + k] = Port(node.inputs[1], "", None)
            self.body = body.giving(ports)
            if not (read := [k for k in self.appends if body.inputs[2 + k] in self.body.reads]):
                break
            del self.appends[read[0]]
        self.carried = [k for k in numbers if k not in self.increments and k not in self.appends]

    def _update(self, number: int, *operators: str) -> BoundNode | None:
        """The node that gives a state its new value, if it is one of these with two inputs."""
        node = self.whole.makers.get(self.whole.source(self.whole.outputs[1 + number]))
        return node if node and node.operator in operators and len(node.inputs) == 2 else None

    def _increment(self, number: int) -> int | None:
        body, first, node = self.whole, self.states[number], self._update(number, "Add", "Sub")
        if node is None or isinstance(first, TensorSequence) or first.dtype.kind != "i":
            return None
        names = [*map(body.source, node.inputs)]
        for old, other in (names, names[::-1]) if node.operator == "Add" else [names]:
            value = body.constants.get(other)
            if old != body.inputs[2 + number] or type(value) is not np.ndarray:
                continue
            if value.size == 1 and value.ndim <= first.ndim:
                return int(value.item()) * (1 if node.operator == "Add" else -1)
        return None

    def _append(self, number: int) -> BoundNode | None:
        node = self._update(number, "Concat", "SequenceInsert")
        is_own = node and self.whole.source(node.inputs[0]) == self.whole.inputs[2 + number]
        return node if is_own else None

    def _counters(self, step: Value) -> dict[int, Value]:
        steps = constant(step)
        return {
            k: self.states[k] + (steps * increment).astype(self.states[k].dtype)
            for k, increment in self.increments.items()
        }

    def _trace(self) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """On placeholders for the step and the carried states: the condition, and the results.

        Those are the new states, what is appended, and the outputs.
        """
        if any(isinstance(self.states[k], TensorSequence) for k in self.carried):
            raise UnknownError("a sequence changes in a loop")
        step = placeholder("", (), np.int64)
        old = {k: placeholder("", self.states[k].shape, self.states[k].dtype) for k in self.carried}
        given = dict(enumerate(self.states)) | self._counters(step) | old
        going, *found = self.scope.turn(self.body, step, list(given.values()))
        chosen = [*(found[k] for k in [*old, *self.appends]), *found[len(self.states) :]]
        results = [*map(constant, chosen)]
        if any(new.shape != each.shape for new, each in zip(results, old.values(), strict=False)):
            raise UnknownError("a state changes its shape in a loop")
        return constant(going), [step, *old.values()], results

    def _no_step(self) -> list[Value]:
        try:
            rows = self._trace()[2][len(self.carried) + len(self.appends) :]
        except ValueError:  # a body that never runs need not make sense
            rows = []
        return [*self.states, *self.whole.empty_stacks(rows)]

    def run(self, count: Value, starts: Value) -> list[Value]:
        try:
            most, is_certain = smallest(largest(integer(count), 0), FOR_EVER), True
            if not (most and known(starts)):
                return self._no_step()
        except UnknownError:  # the state of a loop around it decides
            most, is_certain, starts = FOR_EVER, False, starts & (count > 0)
        going, inputs, results = self._trace()
        first, cut = [self.states[k] for k in self.carried], len(self.carried)
        steps = steps_until_false(going, inputs[0], inputs[1:]) if is_certain else None
        if steps is not None:
            done = smallest(steps, most)
            reads_step = inputs[0] in set(ancestors(results, lambda x: x.serial < inputs[0].serial))

            def counted(old: list[Tensor], items: list[Tensor]) -> Any:
                given = dict(zip(inputs[::-1], (items + old)[::-1], strict=False))
                found = substitute(results, given)
                return found[:cut], found[cut:], []

            finals, stacks, _ = loop(counted, first, [positions(done)] if reads_step else [], done)
        else:
            going = going if is_certain else going & (inputs[0] + 1 < count)

            def conditional(old: list[Tensor], _: list[Tensor]) -> Any:
                more, *found = substitute(
                    [going, *results], dict(zip(inputs, old[1:], strict=True))
                )
                return [more, old[1] + 1, *found[:cut]], found[cut:], []

            first = [np.array(True) if is_certain else starts, np.array(0, np.int64), *first]
            (_, done, *finals), stacks, _ = loop(conditional, first, [], most, conditional=True)
        last = dict(enumerate(self.states)) | self._counters(done)
        last |= zip(self.carried, finals, strict=True)
        for (k, node), rows in zip(self.appends.items(), stacks, strict=False):
            last[k] = _appended(self.states[k], rows, node)
        return [*last.values(), *stacks[len(self.appends) :]]


def _appended(first: Value, rows: Tensor, node: BoundNode) -> Any:
    if isinstance(first, TensorSequence):
        return first.inserted(rows, first.length)
    axis = node.attributes["axis"]
    return np.concatenate([first, rows_joined(rows, axis)], axis)


def _as_loop(body: Body, sequences: list[str]) -> Body:
    """A Scan's body as a Loop's, which picks its items from the values of these names."""
    step, going = Port("#step", "", []), Port("#going", "", [])
    states, items = body.graph.inputs[: -len(sequences)], body.inputs[-len(sequences) :]
    picks = [
        BoundNode(item, "Gather", Gather, [name, step.name], [item], [name, step.name], {}, False)
        for name, item in zip(sequences, items, strict=True)
    ]
    graph = body.graph._replace(inputs=[step, going, *states], outputs=[going, *body.graph.outputs])
    return Body(graph, [*picks, *body.nodes], body.constants)


@define(outputs=ANY_NUMBER, since=9)
def Scan(
    first: Value,
    /,
    *rest: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    scope: ValueScope,
    cache: dict[Any, Any],
) -> list[Value]:
    """The body takes (*states, *items), and gives (*states, *outputs)."""
    inputs = [constant(x) for x in (first, *rest)]
    if not 0 < num_scan_inputs <= len(inputs):
        raise ValueError(f"num_scan_inputs is {num_scan_inputs}, but it has {len(inputs)} inputs")
    states, sequences = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]

    def each(values: Sequence[Value], axes: Ints, directions: Ints) -> Any:
        zeros = [0] * len(values)
        return zip(
            values, axes or zeros, [-1 if d else 1 for d in directions or zeros], strict=True
        )

    def turn(old: list[Tensor], items: list[Tensor]) -> Any:
        results = scope.run(body, [*old, *items])
        return results[: len(old)], results[len(old) :], []

    given = each(sequences, scan_input_axes, scan_input_directions)
    sequences = [np.moveaxis(x, axis, 0)[::way] for x, axis, way in given]
    lengths = [x.shape[0] for x in sequences]
    if lengths.count(lengths[0]) < len(lengths):
        raise ValueError(f"its sequences have the lengths {lengths}")
    finals: Sequence[Value]
    stacked: Sequence[Value]
    try:
        finals, stacked, _ = loop(turn, states, sequences, lengths[0])
    except UnknownError:
        named = {f"#sequence {number}": x for number, x in enumerate(sequences)}
        inner = ValueScope(scope.allowance, scope.values | named)
        start = listed((lengths[0],), ()), np.array(True)
        results = run_by_steps(inner, _as_loop(body, list(named)), start, states, cache)
        finals, stacked = results[: len(states)], results[len(states) :]
    made = each(stacked, scan_output_axes, scan_output_directions)
    return [*finals, *(np.moveaxis(y[::way], 0, axis) for y, axis, way in made)]
