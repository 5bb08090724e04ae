"""If, Loop and Scan, whose attributes are graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._graph import MAX_INTEGER, Tensor, UnknownError, constant, full, known, loop
from ..limits import positions
from ..scope import Body, Scope, Value
from .table import ANY_NUMBER, Ints, define, integer

_TRUE = np.array(True)
_FOR_EVER = 2**62
_ROOM_STEPS = 4096  # a loop that may stop early has room for this many outputs, or counts first


class _Varies(Exception):
    """A loop's state changes its shape, so the loop cannot be one native step."""


def _form(value: Value) -> Any:
    return None if isinstance(value, tuple) else value.shape


def _truth(condition: Value) -> Value:
    return condition.reshape(()).astype(np.bool_)


@define(outputs=ANY_NUMBER)
def If(condition: Value, /, *, then_branch: Body, else_branch: Body, scope: Scope) -> list[Value]:
    """A plan holds one branch. Only if a loop's state decides do both run."""
    condition = _truth(condition)
    try:
        branch = then_branch if known(condition) else else_branch
    except UnknownError as unknown:
        try:
            pairs = list(zip(scope.run(then_branch), scope.run(else_branch), strict=True))
        except ValueError as error:  # unrolling will tell whether that branch is ever taken
            raise unknown from error
        if any(_form(yes) is None or _form(yes) != _form(no) for yes, no in pairs):
            raise
        return [np.where(condition, yes, no) for yes, no in pairs]
    return scope.run(branch)


@define(outputs=ANY_NUMBER)
def Loop(
    count: Value = None, condition: Value = None, /, *states: Value, body: Body, scope: Scope
) -> list[Value]:
    """The body takes (step, condition, *states), and gives (condition, *states, *outputs)."""
    if len(body.outputs) <= len(states):
        raise ValueError(f"its body gives {len(body.outputs)} outputs for {len(states)} states")
    steps = _FOR_EVER if count is None else min(max(integer(count), 0), _FOR_EVER)
    going = np.array(True) if condition is None else _truth(condition)
    if all(not isinstance(state, tuple) for state in states):
        try:
            return _native_loop(scope, body, steps, going, states)
        except (UnknownError, _Varies):
            pass
    return _unrolled_loop(scope, body, steps, going, states)


def _turn(scope: Scope, body: Body, step: Value, states: Sequence[Value]) -> Any:
    """One run of a loop's body: the condition, the new states, and the outputs."""
    going, *results = scope.run(body, [step, _TRUE, *states])
    return (
        going if going is _TRUE else _truth(going),
        results[: len(states)],
        results[len(states) :],
    )


def _native_loop(
    scope: Scope, body: Body, steps: int, going: Value, states: Sequence[Value]
) -> list[Value]:
    has_outputs, reads_step = len(body.outputs) > 1 + len(states), body.inputs[0] in body.reads

    def turn(step: Value, old: Sequence[Value]) -> Any:
        going, new, outputs = _turn(scope, body, step, old)
        if list(map(_form, new)) != list(map(_form, old)):
            raise _Varies
        return going, new, outputs

    def counted(old: list[Value], items: list[Value]) -> Any:
        going, new, outputs = turn(items[0] if items else np.array(0), old)
        if type(going) is Tensor or not going:
            raise StopIteration
        return new, outputs, []

    most = MAX_INTEGER if reads_step else _FOR_EVER - 1
    if type(going) is not Tensor and going and steps <= most:
        try:  # as a plain count, the engine can take the steps' own work out of the loop
            finals, stacked, _ = loop(counted, states, [positions(steps)] * reads_step, steps)
            return [*finals, *stacked]
        except StopIteration:
            pass

    def run(steps: int, keeps_outputs: bool) -> Any:
        def conditional(old: list[Value], _: list[Value]) -> Any:
            going, new, outputs = turn(old[1], old[2:])
            step = old[1] + 1 if has_outputs or reads_step else old[1]
            return [going, step, *new], outputs * keeps_outputs, []

        first = [going, np.array(0, np.int64), *states]
        (_, done, *finals), stacked, _ = loop(conditional, first, [], steps, conditional=True)
        return done, finals, stacked

    if has_outputs and steps > _ROOM_STEPS:
        steps = integer(run(steps, False)[0])
    done, finals, stacked = run(steps, True)
    return [*finals, *(rows[: integer(done)] for rows in stacked)]


def _unrolled_loop(
    scope: Scope, body: Body, steps: int, going: Value, states: Sequence[Value]
) -> list[Value]:
    rows: list[list[Value]] = []
    while len(rows) < steps and known(going):
        going, states, outputs = _turn(scope, body, np.array(len(rows), np.int64), states)
        rows.append(list(map(constant, outputs)))
        if type(going) is Tensor:  # to know it, all steps so far run again
            scope.allowance.spend_nodes(len(rows) * len(body.steps))
        elif going is _TRUE:  # the body only passes it on, so every step will come
            scope.allowance.check_nodes((steps - len(rows)) * len(body.steps))
    if not rows:
        return [*states, *[full((0,), 0)] * (len(body.outputs) - 1 - len(states))]
    return [*states, *map(np.stack, zip(*rows, strict=True))]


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
    scope: Scope,
) -> list[Value]:
    """The body takes (*states, *items), and gives (*states, *outputs)."""
    inputs = [constant(x) for x in (first, *rest)]
    if not 0 < num_scan_inputs <= len(inputs):
        raise ValueError(f"num_scan_inputs is {num_scan_inputs}, but it has {len(inputs)} inputs")
    states, sequences = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]

    def each(values: list[Value], axes: Ints, directions: Ints) -> Any:
        zeros = [0] * len(values)
        return zip(
            values, axes or zeros, [-1 if d else 1 for d in directions or zeros], strict=True
        )

    def turn(old: list[Value], items: list[Value]) -> Any:
        results = scope.run(body, [*old, *items])
        return results[: len(old)], results[len(old) :], []

    given = each(sequences, scan_input_axes, scan_input_directions)
    sequences = [np.moveaxis(x, axis, 0)[::way] for x, axis, way in given]
    if len(lengths := {len(x) for x in sequences}) > 1:
        raise ValueError(f"its sequences have the lengths {sorted(lengths)}")
    finals, stacked, _ = loop(turn, states, sequences, len(sequences[0]))
    made = each(stacked, scan_output_axes, scan_output_directions)
    return [*finals, *(np.moveaxis(y[::way], 0, axis) for y, axis, way in made)]
