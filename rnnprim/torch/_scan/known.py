"""Calls whose step has been learnt for the very same shapes, and need not be recorded again."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.base import targets
from ..._core.pytorch.transcript import Mismatch, TranscriptReader, kind_of
from .effects import Effects
from .errors import Forbidden
from .launch import Launch, NativeRun
from .loop import ScanCall, join, pair_of
from .nests import Form, build, flatten
from .plans import Plans
from .probe import Probe

_MOST_SHAPES = 64  # of one step, which bounds the memory of its transcripts
_LONGEST_PAUSE = 64


def key_of(call: ScanCall, form: Form, state: list[Tensor]) -> Hashable:
    """All about a call's arguments but their values and the number of steps."""
    axis, frames = call.axis, []
    for kind, shape, strides in map(kind_of, call.x):
        is_dense = strides is not None and strides[-1] == 1
        frames.append((kind, shape[:axis], shape[axis + 1 :], is_dense and strides[axis + 1 :]))
    return (
        *(call.x_form, form, axis, call.reverse, call.until is None, *frames, *map(kind_of, state)),
        *(call.mask_kinds(), targets.active()),
        *(torch.is_grad_enabled(), torch.get_default_dtype()),
    )


class KnownLaunch(NamedTuple):
    """A launch from the first step, without its tensors."""

    launch: Launch
    plans: Plans
    y_form: Form
    state_form: Form

    def run(self, call: ScanCall, state: list[Tensor], held: list[Tensor]) -> tuple[Any, Any]:
        masks = call.masks
        spares = masks.spare_frame(call.x, call.axis) + masks.spare_state(state) if masks else []
        launch = self.launch._replace(state=state, held=held, spares=spares)
        last = (native := NativeRun(call, launch, self.plans, call.steps)).finish()
        return build(self.y_form, join(native.ys, call.axis)), build(self.state_form, last)[0]


def known_of(launch: Launch, plans: Plans, steady: Probe) -> KnownLaunch:
    blank = launch._replace(state=[], held=[], spares=[], drawn=[])
    return KnownLaunch(blank, plans, steady.y_form, steady.exit_form)


class _ReaderMode(TranscriptReader, torch.overrides.TorchFunctionMode):
    """PyTorch's own code expects every mode to be of its class."""


class Transcript:
    """`held` has the place of each tensor that the launch holds, among those from outside."""

    def __init__(self, lines: list[Any], count: int, known: KnownLaunch, held: list[int]) -> None:
        self.lines, self.known, self.held = lines, known, held
        self.tokens = [torch.empty(0, device="cpu") for _ in range(count)]
        self.own = {id(token): place for place, token in enumerate(self.tokens)}

    def check(self, call: ScanCall, form: Form, count: int) -> list[Tensor] | None:
        """Rehearses the step. Gives the tensors that it holds, if it does as it did."""
        reader, watcher = _ReaderMode(self.lines, self.tokens, self.own), Effects(rehearses=True)
        x, state = self.tokens[: len(call.x)], self.tokens[len(call.x) :][:count]
        watcher.aliases = {*map(id, state)}
        try:
            result = reader.follow(watcher, call.step, build(call.x_form, x), build(form, state))
            y, new = pair_of(result)
            (y_form, ys), (state_form, news) = flatten(y), flatten([new])
            reader.expect(None, (ys, news), {})
            if call.until is not None:
                reader.expect(None, reader.follow(watcher, call.until, y, new), {})
        except (Exception, Forbidden, Mismatch):
            return None
        if (y_form, state_form) != (self.known.y_form, self.known.state_form):
            return None
        return [reader.outside[place] for place in self.held]


class Backoff:
    """Whether to try what may be in vain. Each failure in a row doubles the pause, in calls."""

    def __init__(self, wait: int = 0) -> None:
        self._pause = self._wait = wait

    def is_due(self) -> bool:
        self._wait -= 1
        return self._wait < 0

    def count(self, has_worked: bool) -> None:
        self._wait = 0 if has_worked else self._pause
        self._pause = 0 if has_worked else min(2 * self._pause + 1, _LONGEST_PAUSE)


class ShapeHistory:
    """What is known of one step for one key. A transcript is written if the key comes again."""

    def __init__(self) -> None:
        self.transcript: Transcript | None = None
        self.writing = Backoff(1)

    def run(self, call: ScanCall, form: Form, state: list[Tensor]) -> tuple[Any, Any] | None:
        if (transcript := self.transcript) is None:
            return None
        held = None if any(map(vars, state)) else transcript.check(call, form, len(state))
        self.writing.count(held is not None)
        if held is None:
            self.transcript = None
            return None
        return transcript.known.run(call, state, held)

    def keep(self, launch: Launch, plans: Plans, steady: Probe) -> None:
        recorder, writer = steady.recorder, steady.recorder.writer
        if writer is None:
            return
        places = {id(tensor): place for place, tensor in enumerate(writer.outside)}
        # A custom function's backward method, which no transcript shows, may have changed.
        is_whole = not (recorder.given or recorder.has_untracked or recorder.nodes)
        if writer.lines is None or not is_whole or any(id(t) not in places for t in launch.held):
            self.writing.count(False)
            return
        known, held = known_of(launch, plans, steady), [places[id(t)] for t in launch.held]
        self.transcript = Transcript(writer.lines, len(writer.tensors), known, held)


def shapes_for(table: dict[Hashable, ShapeHistory], key: Hashable) -> ShapeHistory:
    if (found := table.get(key)) is None:
        if len(table) >= _MOST_SHAPES:
            table.clear()
        found = table[key] = ShapeHistory()
    return found
