"""From a call's first steps to a launch, which takes those steps again where it can."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .catalog import obstacle
from .errors import RefusalError
from .launch import Launch
from .loop import PythonLoop
from .masks import has_rows
from .matching import Match
from .nests import build, flatten, tensors_of
from .probe import Probe, probe_steps, rehearse


class Lesson(NamedTuple):
    """What the first steps have shown. Without a `steady` one, the loop has taken all there are."""

    probes: list[Probe]
    steady: Probe | None
    start: int  # the first step that is the steady one
    state: list[Tensor]  # from which it starts
    drawn: list[list[Tensor]]
    doubt: str | None


def _own_noise(probe: Probe) -> list[Tensor]:
    return [*map(probe.recorder.input, probe.recorder.draws)]


def _only_step(loop: PythonLoop, probe: Probe) -> Lesson:
    if probe.recorder.changed:
        return Lesson([probe], None, 1, [], [], probe.trouble())
    probe.find_entry()
    if not probe.drift():
        return Lesson([probe], probe, 0, probe.unmasked, [_own_noise(probe)], probe.trouble())
    # It has made its own state. A second step, if it is harmless, shows what that stands for.
    second = None if probe.locations or probe.trouble() or loop.call.until else rehearse(loop)
    if second is not None and not second.doubt([probe]) and (match := Match(probe, second)).holds:
        return Lesson([probe], second, 0, _state_for(loop, match), [match.noise()], None)
    return Lesson([probe], None, 1, [], [], probe.trouble())


def _state_for(loop: PythonLoop, match: Match) -> list[Tensor]:
    """Before any masks. A part that the step does not read is what the caller gave, or zeros."""
    earlier, steady = match.earlier, match.steady
    unmasked = dict(zip(map(id, earlier.entry), earlier.unmasked, strict=True))
    found = [None if part is None else unmasked.get(id(part), part) for part in match.entry()]
    if all(part is not None for part in found):
        return found  # type: ignore[return-value]
    state = []
    firsts = loop.firsts(steady.exit_form, steady.exit)
    for read, given, like in zip(found, firsts, steady.exit, strict=True):
        fits = given is not None and (given.shape, given.dtype) == (like.shape, like.dtype)
        state.append(read if read is not None else given if fits else torch.zeros_like(like))
    return state  # type: ignore[return-value]


def _rehearsed(loop: PythonLoop, writes: bool) -> Lesson | None:
    """One step is enough if it has no effect at all, and cannot tell its state from any other."""
    call = loop.call
    state = tensors_of(loop.state)
    if not state or (call.until is not None and call.masks is not None):
        return None
    if any(type(part) is not Tensor or vars(part) for part in state):
        return None
    if (probe := rehearse(loop, True, writes)) is None or not probe.is_proof():
        return None
    try:
        loop.conform(build(probe.y_form, probe.outputs))
        loop.check_rows(probe.outputs, probe.exit)
    except (TypeError, ValueError):  # a real step will raise it
        return None
    return Lesson([probe], probe, 0, probe.unmasked, [], None)


def learn(loop: PythonLoop, rehearses: bool = True, writes: bool = False) -> Lesson:
    if rehearses and (lesson := _rehearsed(loop, writes)):
        return lesson
    probes, doubt = probe_steps(loop)
    steady, start = probes[-1], len(probes) - 1
    if not start:
        return _only_step(loop, steady)
    if steady.drift():
        is_early = loop.has_ended() and len(probes) == 2  # a third step might have been steady
        return Lesson(probes, None, len(probes), [], [], steady.trouble() if is_early else doubt)
    if loop.has_ended():  # nothing follows that could differ
        doubt = steady.trouble()
    if any(probe.recorder.changed for probe in probes):  # what they started from is overwritten
        return Lesson(probes, steady, len(probes), [*map(Tensor.clone, steady.exit)], [], doubt)
    state, drawn = steady.unmasked, [_own_noise(steady)]
    entry: list[Tensor | None] = [*steady.entry]
    while start and (match := Match(probes[start - 1], steady)).holds:
        pairs = zip(entry, probes[start].entry, strict=False)
        if len(entry) != len(probes[start].entry) or any(
            a is not b for a, b in pairs if a is not None
        ):
            break  # the next step does not start from what this one leaves
        start, entry = start - 1, match.entry()
        state, drawn = _state_for(loop, match), [match.noise(), *drawn]
    return Lesson(probes, steady, start, state, drawn, doubt)


def check_masks(loop: PythonLoop, lesson: Lesson | None, is_native: bool) -> None:
    """Raises where a row might not start as the loop would start it on its own."""
    call, masks = loop.call, loop.call.masks
    if masks is None or not loop.count:
        return
    explicit, firsts = tensors_of(loop.state), loop.firsts(*flatten(loop.carried()))
    has_start = lesson is not None and lesson.steady is not None and not lesson.start
    live, clear = masks.at(call.time(0))
    if loop.locations and clear is not None and not (is_native and has_start):
        held = [part for part in firsts[len(explicit) :] if part is not None]
        if any(has_rows(part, len(clear)) and part[clear].any() for part in held):
            raise ValueError(
                "reset is true at the first step, which has already read the state in "
                f"{loop.locations[0].name}; clear that before the call"
            )
    restarts = masks.clear is not None and bool(
        masks.clear.sum() > (0 if has_start else clear.sum())
    )
    if call.steps == 1 or not (restarts or (live is not None and not live.all())):
        return
    is_read = [True] * len(firsts)
    if lesson is not None and len((last := lesson.probes[-1]).entry) == len(firsts):
        read = last.slots_read()
        is_read = [last.recorder.outside.get(id(part)) in read for part in last.entry]
    for place, given in enumerate(firsts):
        if given is None and is_read[place]:
            made = lesson.state[place] if lesson and has_start else None
            if made is None or made.any() or (made.requires_grad and not _is_leaf(made)):
                raise ValueError(
                    "the step makes its own first state, which is not known to be zeros as lengths "
                    "and reset would take it; give the state"
                )


def _is_leaf(tensor: Tensor) -> bool:
    return tensor.grad_fn is None and not isinstance(tensor, torch.nn.Parameter)


def launch_of(loop: PythonLoop, lesson: Lesson) -> Launch:
    steady = lesson.steady
    assert steady is not None
    step, recorder = steady.step(), steady.recorder
    for name, tensors in ("the state", lesson.state), ("y", steady.outputs):
        if why := next(filter(None, map(obstacle, tensors)), None):
            recorder.refuse(f"{name} is {why}")
    if recorder.refusal:
        raise RefusalError(recorder.refusal)
    spare_frame, spare_state = loop.spares(steady.exit_form, steady.exit)
    held, draws = [*map(recorder.input, step.held)], [*recorder.draws.values()]
    drawn = lesson.drawn if draws else []
    spares = spare_frame + spare_state
    return Launch(step, recorder.numbers, lesson.start, lesson.state, held, spares, draws, drawn)
