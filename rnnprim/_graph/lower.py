"""One function for each primitive, which turns it into native steps."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .._core.base.targets import Target
from .._core.graph import layers, steps
from .._core.graph.program import Program
from . import maps, products
from .layout import LINE, PORTS, Buffer, Place, dense, merged, order_of, round_up
from .planner import NOWHERE, Draft, Plan, Scope, check_size
from .primitives import describe, full
from .schedule import schedule
from .tensor import MAX_INTEGER, Tensor, count_uses

_ABSENT = Place(NOWHERE, 0, (0, 0, 0), (0, 0, 0))


def build_program(
    target: Target, inputs: Sequence[Tensor], guards: Sequence[Tensor], results: Sequence[Tensor]
) -> Program:
    tensors = [*inputs, *results]
    for result in results:
        check_size(result.shape)
    plan = Plan(target, PORTS + len(tensors), [guard.params[1] for guard in guards])
    ports = [(each, dense(Buffer(PORTS + i), each.shape)) for i, each in enumerate(tensors)]
    native, size = plan.finish(
        _lower(plan, dict(ports[: len(inputs)]), ports[len(inputs) :], guards)
    )
    outputs = [(result.shape, result.dtype) for result in results]
    return Program(target, native, [each.shape for each in inputs], outputs, size, plan)


def _lower(
    plan: Plan,
    given: Mapping[Tensor, Place],
    results: Sequence[tuple[Tensor, Place]],
    guards: Sequence[Tensor] = (),
) -> list[Draft]:
    targets: dict[Tensor, list[Place]] = {}
    for result, home in results:
        targets.setdefault(result, []).append(home)
    groups, readers = schedule([*guards, *targets], given)
    scope = Scope(plan, given, targets, readers)
    for group in groups:
        tensor = group[0]
        scope.origins = tuple({each.origin: None for each in group if each.origin})
        if tensor.kind == "map":
            _map(scope, group)
        else:
            _PRIMITIVES[tensor.kind](scope, tensor)
    for result, home in results:
        scope.origins = (result.origin,) if result.origin else ()
        scope.deliver(result, home)
    return scope.drafts


def _map(scope: Scope, group: list[Tensor]) -> None:
    """The results take the layout of the widest operand."""
    shape, inside = group[0].shape, set(group)
    loads = {
        arg: scope.place(arg).expanded(shape) for arg in count_uses(group) if arg not in inside
    }
    widest = loads[min(loads, key=lambda arg: (loads[arg].repeats, arg.is_constant))]
    order = None if widest.repeats else order_of(widest)
    like, stores = dense(NOWHERE, shape, order), {}
    for tensor in group:
        homes = [scope.fill(home) for home in scope.homes(tensor, like)]
        suited = [home for home in homes if home.inner_axis == like.inner_axis]
        is_wanted = not inside.issuperset(scope.readers.get(tensor, ()))
        if is_wanted and not suited and (not homes or scope.is_read(tensor, inside)):
            homes.append(scope.plan.allocate(shape, order))
        stores[tensor] = homes
        if homes:
            scope.places[tensor] = (suited or homes)[-1]
    scope.emit_map(*maps.compile_group(group, loads, stores))


def _reduce(scope: Scope, tensor: Tensor) -> None:
    source = scope.place(tensor.args[0])
    if source.inner_axis < 0:
        source = scope.copy(scope.plan.allocate(source.shape), source)
    order = [axis for axis in order_of(source) if axis < tensor.ndim]
    if source.inner_axis < tensor.ndim:  # windows may be dense along two axes
        order.append(order.pop(order.index(source.inner_axis)))
    scope.places[tensor] = to = scope.plan.allocate(tensor.shape, order)
    shape, (read, written) = merged(tensor.shape, [source.strides, to.strides], order)
    strides = [*(read or [0]), source.strides[-1]], [*(written or [0]), 0]
    walk, name = [*(shape or [1]), source.shape[-1]], f"reduce {source.shape}"
    scope.emit(steps.Reduce, walk, [source, to], strides, tensor.params, name=name)


def _depthwise(scope: Scope, tensor: Tensor) -> None:
    x, (taps, hops, dilations) = scope.place(tensor.args[0]), tensor.params
    if not x.has_dense_rows:
        x = scope.copy(scope.plan.allocate(x.shape), x)
    offsets, inner = np.zeros(1, np.intp), x.strides[1:-1]
    for count, dilation, stride in zip(taps, dilations, inner, strict=True):
        offsets = np.add.outer(offsets, np.arange(count) * dilation * stride).ravel()
    weights = scope.flat(tensor.args[1])
    scope.places[tensor] = to = scope.plan.allocate(tensor.shape)
    read = x.strides[0], *map(operator.mul, hops, inner)
    shape, strides = merged(tensor.shape[:-1], [read, to.strides[:-1]])
    order = sorted(range(len(shape)), key=shape.__getitem__)  # the longest axis gives the rows
    shape, *strides = ([each[axis] for axis in order] or [1] for each in (shape, *strides))
    strides = [*([*each, 1] for each in strides), [0] * (len(shape) + 1)]
    walk, name = [*shape, tensor.shape[-1]], f"depthwise {tensor.shape} by {taps}"
    scope.emit(steps.Depthwise, walk, [x, to, weights], strides, offsets, name=name)


def _check(scope: Scope, tensor: Tensor) -> None:
    (x,), (low, high, what) = tensor.args, tensor.params
    subject = functools.partial(describe, tensor, what)
    values, scope.places[tensor] = scope.flat(x), scope.place(x)
    scope.emit(steps.Check, [x.size, 1], [values], [(1, 0)], low, high, subject, name="check")


def _guard(scope: Scope, tensor: Tensor) -> None:
    values = scope.flat(tensor.args[0])
    scope.emit(steps.Guard, [values.size, 1], [values], [(1, 0)], *tensor.params, name="guard")


def _index(scope: Scope, tensor: Tensor) -> None:
    """Takes rows of a table, or scatters rows into a copy of it."""
    table, indices, *updates = tensor.args
    count, width = len(table), table.size // max(len(table), 1) if updates else None
    width = tensor.size // indices.size if width is None else width
    if count > MAX_INTEGER:
        raise ValueError(f"an indexed axis has {count} elements; the limit is {MAX_INTEGER}")
    scope.places[tensor] = result = scope.plan.allocate(tensor.shape)
    whole, rows = scope.place(table), result
    if updates:
        whole, rows = scope.copy(result, whole), scope.place(updates[0])
    if indices.size:
        whole = scope.reshaped(whole, (count, width), dense_rows=True)
        rows = scope.reshaped(rows, (indices.size, width), dense_rows=True)
        places, strides = [scope.flat(indices), whole, rows], [(1, 0), whole.strides, rows.strides]
        settings = -count, count - 1, functools.partial(describe, indices, "an index")
        name = f"{tensor.kind} {rows.shape}"
        scope.emit(steps.Take, rows.shape, places, strides, *settings, tensor.params, name=name)


def _argsort(scope: Scope, tensor: Tensor) -> None:
    if (width := tensor.shape[-1]) > MAX_INTEGER:
        raise ValueError(f"a sorted axis has {width} elements; the limit is {MAX_INTEGER}")
    shape = tensor.size // width, width
    rows = scope.reshaped(scope.place(tensor.args[0]), shape, dense_rows=True)
    scope.places[tensor] = order = scope.plan.allocate(tensor.shape)
    scope.emit(
        steps.Argsort, shape, [rows, order], [rows.strides, (width, 1)], name=f"sort {shape}"
    )


def _outputs(scope: Scope, step: Tensor) -> dict[int, Tensor]:
    """Those results of a primitive with several that anything reads, by their number."""
    return {output.params: output for output in scope.readers[step]}


def _recurrent(scope: Scope, tensor: Tensor) -> None:
    net, parts = tensor.params
    if net.isa != scope.plan.target.name:
        raise ValueError(f"a layer is packed for {net.isa}, and its graph for another ISA")
    x, *state = map(scope.place, tensor.args[: 1 + parts])
    lengths = [scope.flat(each) for each in tensor.args[1 + parts :]]
    written = [_ABSENT] * 3
    for number, output in _outputs(scope, tensor).items():
        order = None if number else [*(axis for axis in order_of(x) if axis < 2), 2]
        scope.places[output] = written[number] = scope.settle(output, order)
    scratch = scope.plan.allocate((layers.scratch_floats(net, *x.shape[:2]),))
    first_h, first_c = *state, *[_ABSENT] * (2 - parts)
    places = [
        x,
        written[0],
        first_h,
        written[1],
        first_c,
        written[2],
        *(lengths or [_ABSENT]),
        scratch,
    ]
    strides = [place.strides if len(place.shape) == 3 else (0, 0, 1) for place in places]
    strides = [
        (*each[:2], 1 if p.shape[-1] == 1 else each[2])
        for p, each in zip(places, strides, strict=True)
    ]
    widths, name = (
        [place.shape[-1] for place in places],
        f"{net.cell} {x.shape} to {net.hidden_size}",
    )
    scope.emit(layers.Recurrent, x.shape, places, strides, net, widths, name=name)


def _loop(scope: Scope, tensor: Tensor) -> None:
    plan, body, outputs = scope.plan, tensor.params, _outputs(scope, tensor)
    states, sequences = body.states, body.sequences
    given = dict(zip(body.inputs, map(scope.place, tensor.args), strict=True))
    homes: list[tuple[Tensor, Place]] = []
    walked: list[Place] = []
    cursors: list[int] = []

    def current(place: Place) -> Place:
        """The row of a place that the loop is at."""
        cursors.append((buffer := plan.cursor(place.buffer)).base)
        return Place(buffer, 0, place.shape[1:], place.strides[1:])

    def walk(place: Place) -> Place:
        if body.reverse:
            place = place.selected(0, body.steps - 1, (-1,), place.shape)
        walked.append(place)
        return current(place)

    for item in body.inputs[states : states + sequences]:
        given[item] = walk(given[item])
    for number, output in outputs.items():
        if number >= states:
            scope.places[output] = stacked = scope.settle(output, None)
            if body.conditional:
                scope.copy(stacked, scope.place(full((), 0)))
            homes.append((body.results[number], walk(stacked)))
    count = len(walked)
    for number, state in enumerate(body.inputs[:states]):
        both = plan.allocate((2, round_up(max(state.size, 1), LINE)))
        first = scope.copy(dense(both.buffer, state.shape), given[state])
        walked.append(both := both.laid((2, *first.shape), (both.strides[0], *first.strides)))
        given[state] = current(both)
        homes.append((body.results[number], current(both)))
        if number in outputs:  # the cursor is left at the last state
            scope.places[outputs[number]] = given[state]

    plan.touch([*walked, *given.values()])
    drafts = _lower(plan, given, homes)
    plan.touch(list(given.values()))
    strides = [(place.strides[0], 0) for place in walked]
    settings = cursors, count, body.conditional
    scope.emit(steps.Loop, [body.steps, 1], walked, strides, *settings, name="", body=drafts)


_PRIMITIVES: dict[str, Callable[[Scope, Tensor], None]] = {
    "argsort": _argsort,
    "check": _check,
    "concat": Scope.join,
    "depthwise": _depthwise,
    "guard": _guard,
    "loop": _loop,
    "pack": products.lower_pack,
    "product": products.lower_product,
    "recurrent": _recurrent,
    "reduce": _reduce,
    "scatter": _index,
    "take": _index,
}
