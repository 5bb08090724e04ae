"""A scan as one custom operator, with its shapes and gradients, for `torch.compile`."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _tickets
from .._arguments import check_lengths
from .._unfused import is_exporting
from . import native
from .cache import CACHES, Cache
from .export import run_for_export
from .loop import Arguments
from .nests import Results, build, split
from .recorder import UntraceableError

# A graph holds only numbers, so it names by its place here what never changes in a call: the first
# four `Arguments`, how many tensors x and the state have, and the rows of y.
_SIGNATURES: list[tuple[Any, ...]] = []
_CALL = "Tensor[] tensors, Tensor? lengths, Tensor? reset, SymInt key, int signature, bool[] wanted"


def run(layer: Any, given: Arguments, x: list[Tensor], state: list[Tensor]) -> Results | None:
    """Dynamo traces this. None if the call has to leave the graph."""
    cell, steps = layer.cell, x[0].shape[given.batch_first]
    if is_exporting():
        return run_for_export(cell, given.call(steps), x, state)
    frame = [part.select(int(given.batch_first), 0) for part in x] if steps else []
    if not (frame and state[0].shape[0] and all(part.is_cpu for part in x + state)):
        return None
    rows = tuple((tuple(map(operator.index, t.shape[1:])), t.dtype) for t in frame + state)
    tensors = [*x, *state, *cell.parameters(), *cell.buffers()]
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    options = given.x_form, given.state_form, given.batch_first, given.reverse
    signature = _signature(layer._cache, cell, options, len(x), rows, tuple(wanted))
    if signature < 0:
        return None
    # Nothing reads this step's results. It has Dynamo guard all that the cell depends on.
    result = cell(build(given.x_form, frame), build(given.state_form, state))
    y_form, y, state_form, _ = split(result, given.state_form)
    found = _scan(tensors, given.lengths, given.reset, layer._cache.key, signature, wanted)
    return y_form, found[1 : 1 + len(y)], state_form, found[1 + len(y) :]


def _prepare(
    cache: Cache,
    given: Arguments,
    x: Sequence[Tensor],
    state: Sequence[Tensor],
    wanted: Sequence[bool],
) -> tuple[native.Job, list[int]]:
    """The job, and the places of its tensors among the operator's."""
    cell, parts = cache.cell, [*x, *state]
    parts = [part.detach().requires_grad_(w) for part, w in zip(parts, wanted, strict=False)]
    call = given.call(x[0].shape[given.batch_first])
    with torch.set_grad_enabled(any(wanted)):
        job, tensors = cache.prepare(cell, call, parts[: len(x)], parts[len(x) :])
    if job.plans.step.draws:
        raise UntraceableError("the cell draws random numbers, which a pure operator must not")
    places = {id(t): place for place, t in enumerate([*parts, *cell.parameters(), *cell.buffers()])}
    if not all(id(tensor) in places for tensor in tensors):
        raise UntraceableError("the cell reads a tensor that is no parameter or buffer")
    return job, [places[id(tensor)] for tensor in tensors]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _signature(cache: Cache, cell: Any, options: Any, count: int, rows: Any, wanted: Any) -> int:
    """Runs while the call is traced. It is negative if the engine cannot run the cell."""
    parts = [torch.zeros(2, *shape, dtype=dtype, device="cpu") for shape, dtype in rows]
    x, cache.cell = [part.unsqueeze(int(options[2])) for part in parts[:count]], cell
    try:
        job, _ = _prepare(cache, Arguments._make([*options, None, None]), x, parts[count:], wanted)
    except UntraceableError:
        return -1
    y = [(part.shape[1:], getattr(torch, part.dtype.name)) for part in job.plans.body.y]
    if (signature := (options, count, len(rows), y)) not in _SIGNATURES:
        _SIGNATURES.append(signature)
    return _SIGNATURES.index(signature)


def _forward(
    tensors: list[Tensor], lengths: Any, reset: Any, key: int, signature: int, wanted: list[bool]
) -> tuple[Any, list[Tensor]]:
    """What backward needs, and the results."""
    (options, count, carried, _), cache = _SIGNATURES[signature], CACHES[key]
    given, x = Arguments._make([*options, lengths, reset]), tensors[:count]
    check_lengths(lengths, x[0].shape[given.batch_first])
    job, places = _prepare(cache, given, x, tensors[count:carried], wanted)
    results, saved = native.forward(job, [tensors[place] for place in places])
    # The graph may reuse y's memory as soon as it has read it.
    stored = len(job.plans.stored)
    saved[stored:] = [array.copy() for array in saved[stored:]]
    cache.reason = None
    return (job, places, saved), [*map(torch.from_numpy, results)]


@torch.library.custom_op(
    "rnnprim::scan", mutates_args=(), device_types="cpu", schema=f"({_CALL}) -> Tensor[]"
)
def _scan(*call: Any) -> list[Tensor]:
    """Gives a ticket, y and the last state."""
    left, results = _forward(*call)
    return [_tickets.issue(left), *results]


@_scan.register_fake
def _shapes(tensors: list[Tensor], _: Any, __: Any, ___: int, signature: int, *____: Any) -> Any:
    (_, count, carried, rows), x = _SIGNATURES[signature], tensors[0]
    y = [x.new_empty(*x.shape[:2], *shape, dtype=dtype) for shape, dtype in rows]
    state = [part.new_empty(part.shape) for part in tensors[count:carried]]
    return [x.new_empty(1, dtype=torch.int64), *y, *state]


@torch.library.custom_op(
    "rnnprim::scan_backward",
    mutates_args=(),
    device_types="cpu",
    schema=f"(Tensor ticket, Tensor?[] slopes, {_CALL}) -> Tensor[]",
)
def _scan_backward(ticket: Tensor, slopes: list[Any], tensors: list[Tensor], *rest: Any) -> Any:
    """Gives only the gradients that are wanted."""
    job, places, saved = _tickets.redeem(ticket) or _forward(tensors, *rest)[0]
    gradients = native.backward(job, [tensors[place] for place in places], saved, slopes)
    found = {place: g for place, g in zip(places, gradients, strict=True) if g is not None}
    wanted = itertools.compress(enumerate(tensors), rest[-1])
    return [found[place] if place in found else t.new_zeros(t.shape) for place, t in wanted]


@_scan_backward.register_fake
def _gradient_shapes(_: Tensor, __: list[Any], tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in itertools.compress(tensors, rest[-1])]


def _remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, lengths, reset, *ctx.options = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[0], lengths, reset, *tensors)


def _differentiate(ctx: Any, slopes: Sequence[Tensor | None]) -> tuple[Any, ...]:
    ticket, lengths, reset, *tensors = ctx.saved_tensors
    found = iter(_scan_backward(ticket, list(slopes[1:]), tensors, lengths, reset, *ctx.options))
    return [next(found) if wants else None for wants in ctx.options[-1]], *[None] * 5


_scan.register_autograd(_differentiate, setup_context=_remember)
