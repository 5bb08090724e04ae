"""Chooses how a call runs: in the engine, as the Python loop, or as an exporter wants to see it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..._core.pytorch import private
from ..._core.pytorch.tensors import transform_in_force
from .effects import can_watch
from .errors import FailedCheckError, Forbidden, RefusalError
from .export import run_for_export
from .frozen import Frozen
from .known import key_of, shapes_for
from .launch import SHARED, NativeRun, plans_for
from .learning import Lesson, check_masks, launch_of, learn
from .locations import TensorContents
from .loop import PythonLoop, ScanCall, pair_of
from .nests import NONE, build, flatten
from .probe import Probe, rehearse_call
from .recorder import Recorder
from .reports import History


def is_exported() -> bool:
    """Whether the call is being written down, to run elsewhere or as part of another step."""
    return (
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch.compiler.is_compiling()
        or isinstance(private.current_dispatch_mode(), Recorder)
    )


def _hindrance(tool: str | None) -> str | None:
    if tool:
        return f"it runs under {tool}"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on, and the engine computes in float32"
    return None if can_watch() else "this version of Python does not show what a step changes"


def run(call: ScanCall, state: Any, history: History, strict: bool, frozen: Frozen | None) -> Any:
    """y and the last state."""
    tool = transform_in_force()
    if tool and is_exported():
        history.reason = f"it ran under {tool}"
        if isinstance(outer := private.current_dispatch_mode(), Recorder):
            outer.spoil_transcript()
        return run_for_export(call, state)
    if call.is_empty():
        history.reason = "no row had a step"
        return _run_no_step(call, state)
    reason, loop, lesson, failure = _hindrance(tool), PythonLoop(call, state), None, None
    if not reason:
        try:
            form, parts = flatten(state)
            key = key_of(call, form, parts)
            shapes = shapes_for(history.shapes, key)
            if found := (frozen and frozen.run(call, key, parts)) or shapes.run(call, form, parts):
                history.count_plans(False)
                history.reason = None
                return found
            rehearses = bool(parts) and history.rehearsals.is_due()
            lesson = learn(loop, rehearses, rehearses and shapes.writing.is_due())
            if rehearses:
                history.rehearsals.count(has_worked=not loop.count)
            return _run_natively(loop, lesson, history, frozen, key)
        except RefusalError as error:
            reason = str(error)
        except FailedCheckError as error:
            reason, failure = f"the engine failed: {error}", error
    if failure:
        loop.run(watches=call.masks is not None)  # it raises the step's own error, if there is any
        if failure.has_drawn:
            raise ValueError(f"with this seed's random numbers, {history.name} fails: {failure}")
    history.reason = reason
    if strict:
        raise history.refusal(reason) from failure
    loop.run(watches=call.masks is not None and can_watch())
    check_masks(loop, lesson, False)
    history.warn_of_loop(reason)
    return loop.stacked(loop.count), loop.state


def _run_natively(
    loop: PythonLoop, lesson: Lesson, history: History, frozen: Frozen | None, key: Hashable
) -> Any:
    call, steady = loop.call, lesson.steady
    if lesson.doubt:
        raise RefusalError(lesson.doubt)
    check_masks(loop, lesson, True)
    if steady is None:
        history.reason = "it ended before any step stood for the others"
        return loop.stacked(loop.count), loop.state
    launch = launch_of(loop, lesson)
    if frozen is not None and frozen.admits(call, launch):
        plans, are_new = frozen.plans_for(call, launch, lesson, key)
    else:
        plans, are_new = plans_for(call, launch, SHARED)
        shapes_for(history.shapes, key).keep(launch, plans, steady)
    history.count_plans(are_new)
    native = NativeRun(call, launch, plans, loop.count if loop.has_ended() else call.steps)
    last = native.finish()
    history.reason = None
    given = loop.state
    loop.carry(build(steady.exit_form, _written_back(steady, last)))
    # A container that the step changes in place and gives back has been filled as a location.
    is_refilled = (
        loop.count
        and given is steady.state
        and any(location.owner is given for location in loop.locations)
    )
    if steady.y_form != loop.y_form:  # a dict has its keys in another order
        native.ys = [loop.conform(build(steady.y_form, run)) for run in native.ys]
    return loop.stacked(launch.start, native.ys), given if is_refilled else loop.state


def _written_back(steady: Probe, last: list[Tensor]) -> list[Tensor]:
    """A tensor that the step changes in place gets its last values, and stays the one it is."""
    changed = {id(each.owner): each for each in steady.locations if type(each) is TensorContents}
    values = dict(zip(map(id, steady.exit), last, strict=True))
    for key, contents in changed.items():
        contents.set(values[key])
    return [old if id(old) in changed else new for old, new in zip(steady.exit, last, strict=True)]


def _run_no_step(call: ScanCall, state: Any) -> Any:
    """A rehearsal on zeros shows what y would be like."""
    try:
        y, new = pair_of(rehearse_call(call.step, call.any_frame(), state))
    except Forbidden as effect:
        if not call.steps:
            message = f"there is no step to take, and none can be tried for y's shape: {effect}"
            raise ValueError(message) from None
        (loop := PythonLoop(call, state)).run(watches=can_watch())
        y, new = build(loop.y_form or NONE, map(Tensor.detach, loop.ys[0])), loop.state
    form, parts = flatten(y)
    for place, part in enumerate(parts):
        zero, axis = part.flatten()[:0].sum().to(part.dtype), min(call.axis, part.ndim)
        # It is a sum of nothing, so it is zero and yet can be differentiated.
        parts[place] = zero.expand(*part.shape[:axis], call.steps, *part.shape[axis:]).contiguous()
    is_made = state is None and call.steps > 0
    state_form, tensors = flatten(new if is_made else state)
    return build(form, parts), build(
        state_form, map(torch.zeros_like if is_made else Tensor.clone, tensors)
    )
