"""A `Scan` as one custom operator, with its shapes and gradients, for `torch.compile`."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.pytorch.recording import with_gradients
from .._autograd import issue_ticket, redeem_ticket
from . import native
from .arguments import ScanArguments, call_of, read_masks, time_axis
from .cells import split
from .effects import can_watch
from .errors import RefusalError
from .launch import SHARED, inputs_of, plans_for
from .learning import Lesson, launch_of, learn
from .loop import PythonLoop
from .module import CACHES, ScanCache
from .nests import build, flatten, form_of
from .probe import rehearse

# A graph holds only numbers, so it names by its place here what never changes in a call: the forms
# of x and the state, the options, how many tensors x and the state have, and the rows of y.
_SIGNATURES: list[tuple[Any, ...]] = []
_CALL = "Tensor[] tensors, Tensor? lengths, Tensor? reset, SymInt key, int signature, bool[] wanted"


def run(layer: Any, given: ScanArguments, first: Any) -> tuple[Any, Any] | None:
    """Dynamo traces this. None if the call has to leave the graph."""
    (x_form, x), (form, state) = flatten(given.xs), flatten(first)
    cell, axis, forms = layer.cell, time_axis(given), (x_form, form)
    if forms[0][:2] == ("sequence", torch.nn.utils.rnn.PackedSequence) or not state:
        return None
    if not (x[0].shape[0] and x[0].shape[1] and all(part.is_cpu for part in x + state)):
        return None
    frame = [part.select(axis, 0) for part in x]
    rows = tuple((tuple(map(operator.index, t.shape[1:])), t.dtype) for t in frame + state)
    tensors = [*x, *state, *cell.parameters(), *cell.buffers()]
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    options = *forms, given.batch_first, given.reverse
    if layer._cache.step.cell is not cell:
        return None
    signature = layer._cache.signature(options, len(x), rows, tuple(wanted))
    if signature < 0:
        return None
    lengths, reset = read_masks(given, x, first, x[0].shape[axis], "x")
    # Nothing reads this step's results. It has Dynamo guard all that the cell depends on.
    y, new = split(cell(build(forms[0], frame), first), first)
    (y_form, ys), state_form = flatten(y), form_of(new)
    found = _scan(tensors, lengths, reset, layer._cache.key, signature, wanted)
    return build(y_form, found[1 : 1 + len(ys)]), build(state_form, found[1 + len(ys) :])


def _loop(
    cache: ScanCache, options: Any, parts: Sequence[Tensor], count: int, masks: Any
) -> PythonLoop:
    (x_form, state_form, batch_first, reverse), (lengths, reset) = options, masks
    reset = reset.T if batch_first and reset is not None else reset
    given = ScanArguments(
        build(x_form, parts[:count]), None, None, lengths, reset, batch_first, reverse
    )
    state = build(state_form, parts[count:])
    return PythonLoop(call_of(cache.step, given, state, "x"), state)


def _job(
    cache: ScanCache, loop: PythonLoop, lesson: Lesson, parts: Sequence[Tensor]
) -> tuple[Any, ...]:
    """The job, its tensors, and their places among the operator's where they have any."""
    if lesson.doubt or lesson.start or lesson.steady is None or lesson.steady.locations:
        raise RefusalError(lesson.doubt or "its first step is not like the others")
    call, launch, cell = loop.call, launch_of(loop, lesson), cache.step.cell
    if launch.draws:
        raise RefusalError("the cell draws random numbers, which a pure operator must not")
    known = {id(t): place for place, t in enumerate([*parts, *cell.parameters(), *cell.buffers()])}
    recorder = lesson.steady.recorder
    given = {id(recorder.input(slot)) for slot in recorder.given}
    if any(id(t) not in known and (t.requires_grad or id(t) not in given) for t in launch.held):
        raise RefusalError("the cell reads a tensor that is no parameter or buffer")
    tensors = inputs_of(call, launch, [], slice(0, call.steps)).flat()
    job = native.NativeJob(plans_for(call, launch, SHARED)[0], launch.numbers, call.steps)
    return job, tensors, [known.get(id(tensor)) for tensor in tensors]


def signature_of(cache: ScanCache, options: Any, count: int, rows: Any, wanted: Any) -> int:
    """Negative if a rehearsal on zeros does not show that the engine can run the cell."""
    parts = [torch.zeros(2, *shape, dtype=dtype, device="cpu") for shape, dtype in rows]
    parts[:count] = [part.unsqueeze(1 if options[2] else 0) for part in parts[:count]]
    parts = [part.requires_grad_(wants) for part, wants in zip(parts, wanted, strict=False)]
    if not can_watch():
        return -1

    def attempt() -> Any:
        loop = _loop(cache, options, parts, count, (None, None))
        if (probe := rehearse(loop, separates=True)) is None or probe.trouble() or probe.drift():
            return None
        try:
            job, tensors, _ = _job(
                cache, loop, Lesson([probe], probe, 0, probe.unmasked, [], None), parts
            )
            native.forward(job, tensors)
        except ValueError:
            return None
        return probe.outputs

    outputs = with_gradients(any(wanted), attempt)
    if outputs is None or any(part.shape[:1] != (2,) for part in outputs):
        return -1
    y = [(tuple(part.shape[1:]), part.dtype) for part in outputs]
    if (signature := (options, count, len(rows), y)) not in _SIGNATURES:
        _SIGNATURES.append(signature)
    return _SIGNATURES.index(signature)


def _forward(
    tensors: list[Tensor], lengths: Any, reset: Any, key: int, signature: int, wanted: list[bool]
) -> tuple[Any, list[Tensor]]:
    """What backward needs, and the results."""
    (options, count, carried, _), cache = _SIGNATURES[signature], CACHES[key]

    def prepare() -> tuple[Any, ...]:
        parts = [
            t.detach().requires_grad_(w) for t, w in zip(tensors[:carried], wanted, strict=False)
        ]
        loop = _loop(cache, options, parts, count, (lengths, reset))
        try:
            return _job(cache, loop, learn(loop), parts)
        except RefusalError as error:
            raise cache.history.refusal(f"{error}, and it is in a compiled graph") from None

    with torch.inference_mode(False):  # which lets autograd work inside a custom operator
        job, own, places = with_gradients(any(wanted), prepare)
    own = [t.detach() if place is None else None for t, place in zip(own, places, strict=True)]
    found = native.forward(job, _merged(own, places, tensors))
    cache.history.reason = None
    return (job, own, places, found[job.result_count() :]), [
        *map(torch.from_numpy, found[: job.result_count()])
    ]


def _merged(own: Sequence[Any], places: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t if place is None else tensors[place] for t, place in zip(own, places, strict=True)]


@torch.library.custom_op(
    "rnnprim::scan", mutates_args=(), device_types="cpu", schema=f"({_CALL}) -> Tensor[]"
)
def _scan(*call: Any) -> list[Tensor]:
    """Gives a ticket, y and the last state."""
    left, results = _forward(*call)
    return [issue_ticket(left), *results]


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
    job, own, places, saved = redeem_ticket(ticket) or _forward(tensors, *rest)[0]
    pairs = zip(slopes, job.plans.storage.differentiable, strict=True)
    slopes = [slope if flows else None for slope, flows in pairs]
    found: dict[int, Tensor] = {}
    gradients = native.backward(job, _merged(own, places, tensors), saved, slopes)
    for place, gradient in zip(places, gradients, strict=True):
        if gradient is not None:
            found[place] = found[place] + gradient if place in found else gradient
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
