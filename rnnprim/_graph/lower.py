"""One function for each primitive, which turns it into native steps."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from .._core.base.targets import Target
from .._core.graph import control, elements
from .._core.graph.maps import Lookup, Reduce
from .._core.graph.program import Program
from .._core.graph.steps import NativeStep
from . import products
from .attention import lower_attention
from .finishing import Chain, chained, lower_chain
from .groups import lower_group, lower_pool
from .layout import LINE, PORTS, Buffer, Place, assign_slots, dense, merged, order_of
from .plan import Draft, Plan, StageDraft
from .planner import NOWHERE, Planner, Scope, check_size
from .primitives import OUT_OF_RANGE, describe
from .schedule import schedule
from .sizes import Sizes, round_up
from .subnormals import delicate
from .tensor import Tensor

_ABSENT = Place(NOWHERE, 0, (0, 0, 0), (0, 0, 0))
_Destinations = Sequence[tuple[Tensor, Place]]


def build_program(
    target: Target,
    sizes: Sizes,
    inputs: Sequence[Tensor],
    reporters: Sequence[Tensor],
    expected: Sequence[bytes | None],
    results: Sequence[Tensor] | None,
    is_careful: bool,
) -> Program:
    """Each reporter ends a stage. The results, if there are any, have one more."""
    ports = []
    for base, tensor in enumerate([*inputs, *(results or ())], PORTS):
        ports.append((tensor, dense(Buffer(base, tensor.dtype.itemsize), tensor.shape)))
    for result in results or ():
        check_size(result.shape)
    planner = Planner(
        target, PORTS + len(ports), delicate([*reporters, *(results or ())]), is_careful
    )
    given, wanted = dict(ports[: len(inputs)]), [[each] for each in reporters]
    order = schedule(wanted if results is None else [*wanted, list(results)], given)
    scope, parts = Scope(planner, given, order), []
    scope.results = set(results or ())
    for scope.stage, groups in enumerate(order.groups):
        scope.drafts, planner.buffers = [], []
        _lower_groups(scope, groups, ports[len(inputs) :] if scope.stage == len(wanted) else [])
        parts.append((scope.drafts, planner.buffers))
    stages = []
    for (drafts, buffers), report in zip(parts, expected, strict=True):
        stages.append(
            StageDraft(drafts, planner.bases, assign_slots(buffers, planner.bases), report)
        )
        planner.bases += len(stages[-1].slots)
    return Plan(target, sizes, stages, planner.bases, results, planner.constants).program()


def _lower_groups(scope: Scope, groups: Sequence[list[Tensor]], results: _Destinations) -> None:
    places: dict[Tensor, list[Place]] = {}
    for result, destination in results:
        places.setdefault(result, []).append(destination)
    scope.result_places = places
    for step in chained(scope, groups):
        tensors = step.tensors if isinstance(step, Chain) else step
        scope.origins = tuple({each.origin: None for each in tensors if each.origin})
        if isinstance(step, Chain):
            lower_chain(scope, step)
        elif step[0].kind == "map":
            lower_group(scope, step)
        else:
            _PRIMITIVES[step[0].kind](scope, step[0])
    for result, destination in results:
        scope.origins = (result.origin,) if result.origin else ()
        scope.deliver(result, destination)


def _lower_body(
    outer: Scope, given: Mapping[Tensor, Place], results: _Destinations, flushes: bool
) -> list[Draft]:
    """What it is given, and the destinations of its results, stay in use throughout."""
    places = [*given.values(), *(destination for _, destination in results)]
    outer.planner.touch(places)
    order = schedule([[result for result, _ in results]], given)
    scope = Scope(outer.planner, given, order, flushes)
    _lower_groups(scope, order.groups[0], results)
    outer.planner.touch(places)
    return scope.drafts


def _reduce(scope: Scope, tensor: Tensor) -> None:
    source = scope.place(tensor.args[0])
    if source.inner_axis < 0:
        source = scope.copied(source)
    order = [axis for axis in order_of(source) if axis < tensor.ndim]
    if source.inner_axis < tensor.ndim:  # windows may be dense along two axes
        order.append(order.pop(order.index(source.inner_axis)))
    scope.places[tensor] = to = scope.planner.room_for(tensor, order)
    shape, (read, written) = merged(tensor.shape, [source.strides, to.strides], order)
    strides = [*(read or [0]), source.strides[-1]], [*(written or [0]), 0]
    walk, name = [*(shape or [1]), source.shape[-1]], f"reduce {source.shape}"
    settings, mode = (tensor.params, tensor.dtype.name), scope.mode_for([tensor])
    scope.emit(Reduce, walk, [source, to], strides, *settings, name=name, mode=mode)


def _lookup(scope: Scope, tensor: Tensor) -> None:
    tables, indices = tensor.args
    scope.places[tensor] = to = scope.planner.room_for(tensor)
    shape, name = (math.prod(tensor.shape[:-1]), tensor.shape[-1]), f"lookup {tensor.shape}"
    places = [scope.flat(indices), scope.flat(tables), to]
    walk = shape, places, [(tables.shape[0], 0), (0, 0), (shape[1], 1)]
    scope.emit(Lookup, *walk, *tables.shape[:2], name=name, mode=scope.mode_for([tensor]))


def _complaint(x: Tensor, what: str, form: str, found: int, low: int, high: int) -> str:
    return form.format(subject=describe(x, what), found=found, low=low, high=high)


def _check(scope: Scope, tensor: Tensor) -> None:
    (x, values), (*bounds, what, form) = tensor.args, tensor.params
    complaint = functools.partial(_complaint, x, what, form)
    walk, scope.places[tensor] = ([values.size, 1], [scope.flat(values)], [(1, 0)]), scope.place(x)
    scope.emit(elements.Check, *walk, complaint, numbers=bounds, name="check")


def _index(scope: Scope, tensor: Tensor) -> None:
    """Takes rows of a table, or scatters rows into a copy of it."""
    table, indices, *updates = tensor.args
    count, width = table.shape[0], math.prod(table.shape[1:])
    scope.places[tensor] = result = scope.planner.room_for(tensor)
    whole, rows = scope.place(table), result
    if updates:
        whole, rows = scope.copy(result, whole), scope.place(updates[0])
    if indices.size:
        whole = scope.reshaped(whole, (count, width), dense_rows=True)
        rows = scope.reshaped(rows, (indices.size, width), dense_rows=True)
        scope.emit(
            elements.Take,
            rows.shape,
            [scope.flat(indices), whole, rows],
            [(1, 0), whole.strides, rows.strides],
            functools.partial(_complaint, indices, "an index", OUT_OF_RANGE),
            tensor.params,
            tensor.dtype.itemsize,
            numbers=(-count, count - 1),
            name=f"{tensor.kind} {rows.shape}",
            mode=scope.mode_for([tensor]),
        )


def _row_by_row(step: type[NativeStep], scope: Scope, tensor: Tensor) -> None:
    """Each dense row of the argument gives one of the result."""
    (x,), shape = tensor.args, (math.prod(tensor.shape[:-1]), tensor.shape[-1])
    rows = scope.reshaped(scope.place(x), shape, dense_rows=True)
    scope.places[tensor] = to = scope.planner.room_for(tensor)
    walk, name = (shape, [rows, to], [rows.strides, (shape[1], 1)]), f"{tensor.kind} {shape}"
    scope.emit(step, *walk, x.dtype.kind == "f", name=name, mode=scope.mode_for([x, tensor]))


def _numbers(scope: Scope, tensor: Tensor) -> None:
    """Writes sizes, or else counts from 0."""
    scope.places[tensor] = to = scope.planner.room_for(tensor)
    is_range, walk = tensor.kind == "range", ([tensor.size, 1], [to], [(1, 0)])
    scope.emit(elements.Numbers, *walk, is_range, numbers=tensor.params or (), name=tensor.kind)


def _outputs(scope: Scope, step: Tensor) -> dict[int, Tensor]:
    """Those results of a primitive with several that anything reads, by their number."""
    return {output.params: output for output in scope.readers.get(step, ())}


def _nonzero(scope: Scope, tensor: Tensor) -> None:
    mask = scope.flat(tensor.args[0])
    written = [scope.planner.allocate(shape, None, 8) for shape in (mask.shape, ())]
    for number, output in _outputs(scope, tensor).items():
        scope.places[output] = written[number]
    scope.emit(elements.Nonzero, [mask.size, 1], [mask, *written], [(1, 0)] * 3, name="nonzero")


def _reached(scope: Scope, tensor: Tensor) -> None:
    """The rows that an earlier stage wrote, which may be more than it first had room for."""
    rows = scope.place(tensor.args[0])
    scope.places[tensor] = dense(rows.buffer, tensor.shape)


def _report(scope: Scope, tensor: Tensor) -> None:
    values = scope.flat(tensor.args[0])
    scope.emit(control.ReportStep, [values.size, 1], [values], [(1, 0)], name="")


def _call(scope: Scope, tensor: Tensor) -> None:
    """The results stay in the arrays that the function gave, each at a base of its own."""
    bases = {}
    for number, output in _outputs(scope, tensor).items():
        bases[number] = base = scope.planner.new_base()
        scope.places[output] = dense(Buffer(base, output.dtype.itemsize), output.shape)
    places = [*map(scope.flat, tensor.args)]
    shapes = [size for arg in tensor.args for size in (arg.ndim, *arg.shape)]
    settings = tensor.params, [arg.dtype for arg in tensor.args], bases
    walk = [1, 1], places, [(0, 0)] * len(places)
    scope.emit(control.PythonCall, *walk, *settings, numbers=shapes, name="call")


def _recurrent(scope: Scope, tensor: Tensor) -> None:
    from .._core.graph.recurrent import Recurrent  # loaded on first need, for a quick start

    net, parts = tensor.params
    if net.isa != scope.planner.target.name:
        raise ValueError(f"a layer is packed for {net.isa}, and its graph for another ISA")
    x, *state = map(scope.place, tensor.args[: 1 + parts])
    (lengths,) = [scope.flat(each) for each in tensor.args[1 + parts :]] or [_ABSENT]
    written = [_ABSENT] * 3
    for number, output in _outputs(scope, tensor).items():
        order = None if number else [*(axis for axis in order_of(x) if axis < 2), 2]
        scope.places[output] = written[number] = scope.settle(output, order)
    first_h, first_c = *state, *[_ABSENT] * (2 - parts)
    places = [x, written[0], first_h, written[1], first_c, written[2], lengths]
    strides = [place.strides if len(place.shape) == 3 else (0, 0, 1) for place in places]
    strides = [
        (*each[:2], 1 if p.shape[-1] == 1 else each[2])
        for p, each in zip(places, strides, strict=True)
    ]
    widths, name = [p.shape[-1] for p in places], f"{net.cell} {x.shape} to {net.hidden_size}"
    scope.emit(Recurrent, x.shape, places, strides, net, numbers=widths, name=name)


def _loop(scope: Scope, tensor: Tensor) -> None:
    planner, body, outputs = scope.planner, tensor.params, _outputs(scope, tensor)
    states, sequences = body.states, body.sequences
    given = dict(zip(body.inputs, map(scope.place, tensor.args), strict=True))
    destinations: list[tuple[Tensor, Place]] = []
    walked: list[Place] = []
    cursors: list[int] = []

    def current(place: Place) -> Place:
        """The row of a place that the loop is at."""
        cursors.append((buffer := planner.cursor(place.buffer)).base)
        return Place(buffer, 0, place.shape[1:], place.strides[1:])

    def walk(place: Place) -> Place:
        if body.reverse:
            place = place.selected(0, body.steps - 1, (-1,), place.shape)
        walked.append(place)
        return current(place)

    for item in body.inputs[states : states + sequences]:
        given[item] = walk(given[item])
    room = body.steps
    for number, output in outputs.items():
        if number >= states:
            if body.conditional:  # its base moves when it grows, so no later buffer may share it
                stacked, room = planner.room_for(output), output.shape[0]
                stacked.buffer.last = math.inf
            else:
                stacked = scope.settle(output, None)
            scope.places[output] = stacked
            destinations.append((body.results[number], walk(stacked)))
    counts = sequences, len(walked) - sequences
    for number, state in enumerate(body.inputs[:states]):
        both = planner.allocate((2, round_up(state.size or 1, LINE)), None, state.dtype.itemsize)
        first = scope.copy(dense(both.buffer, state.shape), given[state])
        walked.append(both := both.laid((2, *first.shape), (both.strides[0], *first.strides)))
        given[state] = current(both)
        destinations.append((body.results[number], current(both)))
        if number in outputs:  # the cursor is left at the last state
            scope.places[outputs[number]] = given[state]

    has_loop = any(each.kind == "output" and each.args[0].kind == "loop" for each in body.results)
    drafts = _lower_body(scope, given, destinations, flushes=states > 0 and not has_loop)
    scope.emit(
        control.Loop,
        [body.steps, 1],
        walked,
        [(place.strides[0], 0) for place in walked],
        cursors,
        *counts,
        body.conditional,
        numbers=[room],
        name="",
        bodies=[drafts],
    )


def _branch(scope: Scope, tensor: Tensor) -> None:
    sides, destinations = tensor.params, {}
    given = dict(zip(sides.inputs, map(scope.place, tensor.args), strict=True))
    for number, output in _outputs(scope, tensor).items():
        scope.places[output] = destinations[number] = scope.settle(output, None)
    bodies = [
        _lower_body(scope, given, [(side[n], to) for n, to in destinations.items()], scope.flushes)
        for side in (sides.yes, sides.no)
    ]
    condition = given[sides.inputs[0]]
    scope.emit(control.Branch, [1, 1], [condition], [(0, 0)], name="", bodies=bodies)


_PRIMITIVES: dict[str, Callable[[Scope, Tensor], None]] = {
    "argsort": functools.partial(_row_by_row, elements.Argsort),
    "attention": lower_attention,
    "branch": _branch,
    "call": _call,
    "check": _check,
    "concat": Scope.join,
    "cumsum": functools.partial(_row_by_row, elements.CumulativeSum),
    "lookup": _lookup,
    "loop": _loop,
    "nonzero": _nonzero,
    "pack": products.lower_pack,
    "pool": lower_pool,
    "product": products.lower_product,
    "range": _numbers,
    "reached": _reached,
    "recurrent": _recurrent,
    "reduce": _reduce,
    "report": _report,
    "scatter": _index,
    "sizes": _numbers,
    "take": _index,
}
