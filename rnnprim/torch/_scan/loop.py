"""The Python loop. It takes the first steps of a scan, and runs what the engine cannot."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import masks as masking
from .effects import Effects
from .locations import Location
from .masks import Masks
from .nests import (
    NONE,
    Form,
    aligned,
    build,
    check_tensors,
    flatten,
    form_of,
    has_objects,
    outline,
    tensors_of,
)


class ScanCall(NamedTuple):
    """Everything about a call but its state."""

    step: Callable[[Any, Any], Any]
    until: Callable[[Any, Any], Any] | None
    x_form: Form
    x: list[Tensor]
    steps: int
    axis: int  # of time, in x and y
    reverse: bool
    masks: Masks | None

    def is_empty(self) -> bool:
        """Whether no row has a step."""
        live = self.masks and self.masks.live
        return not self.steps or (live is not None and not live.is_meta and not live.any())

    def mask_kinds(self) -> tuple[bool, bool]:
        """Whether it has lengths, and whether it has resets."""
        masks = self.masks
        return (
            (False, False) if masks is None else (masks.live is not None, masks.clear is not None)
        )

    def any_frame(self) -> Any:
        """The first step of x, or zeros if no row has one."""
        axis = self.axis
        if self.is_empty():
            frame = [part.new_zeros(part.shape[:axis] + part.shape[axis + 1 :]) for part in self.x]
            return build(self.x_form, frame)
        return build(self.x_form, [part.select(axis, 0) for part in self.x])

    def time(self, count: int) -> int:
        """The index of the step that comes after so many."""
        return self.steps - 1 - count if self.reverse else count

    def span(self, start: int, stop: int) -> slice:
        """The indices of the steps that come after `start` of them, and up to `stop`."""
        return slice(self.steps - stop, self.steps - start) if self.reverse else slice(start, stop)


def pair_of(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        found = outline(form_of(result))
        raise ValueError(f"the step's result is {found}; expected a pair of y and the state")
    return result[0], result[1]


def join(runs: Sequence[Sequence[Tensor]], axis: int) -> Sequence[Tensor]:
    """y, from that of each run of steps."""
    if len(runs) == 1:
        return runs[0]
    return [torch.cat(each, min(axis, each[0].ndim - 1)) for each in zip(*runs, strict=True)]


def changes(locations: Sequence[Location]) -> tuple[list[Location], str | None]:
    """The locations that have new tensors, and the side effect if any other has changed."""
    carried, effect = [], None
    for location in locations:
        (old_form, before), (form, after) = flatten(location.before), flatten(location.get())
        if form == old_form and [*map(id, before)] == [*map(id, after)]:
            continue
        if after and not has_objects(form):
            carried.append(location)
        else:
            effect = effect or f"the step has a side effect: it changes {location.name}"
    return carried, effect


def _fitting(old: Sequence[Tensor | None], new: Sequence[Tensor]) -> list[Tensor | None]:
    """Those of the old tensors that can stand for the new ones."""
    return [
        a
        if a is not None and a.ndim == b.ndim and a.shape[1:] == b.shape[1:] and a.numel()
        else None
        for a, b in zip(old, new, strict=True)
    ]


class PythonLoop:
    """A call in progress. It *carries* a list of the state and of what its `locations` hold."""

    def __init__(self, call: ScanCall, state: Any) -> None:
        self.call, self.state, self.count, self.has_stopped = call, state, 0, False
        self.locations: list[Location] = []
        self.ys: list[list[Tensor]] = []
        self.y_form: Form | None = None
        self._first_state = state
        self._firsts: dict[Hashable, Any] = {}  # what each location held before the call
        self._unmasked: dict[Hashable, Any] = {}  # and before this step

    @functools.cached_property
    def _spares(self) -> list[Tensor]:
        call = self.call
        return call.masks.spare_frame(call.x, call.axis) if call.masks else []

    def has_ended(self) -> bool:
        return self.has_stopped or self.count == self.call.steps

    def carried(self) -> list[Any]:
        return [self.state, *[location.get() for location in self.locations]]

    def carry(self, values: Sequence[Any]) -> None:
        self.state = values[0]
        for location, value in zip(self.locations, values[1:], strict=True):
            location.set(value)

    def firsts(self, form: Form, like: Sequence[Tensor]) -> list[Tensor | None]:
        """For each carried tensor, the one that the caller gave, if any."""
        values = [
            self._first_state,
            *[self._firsts[location.identity] for location in self.locations],
        ]
        return _fitting(aligned(values, form), like)

    def spares(self, form: Form, like: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        masks = self.call.masks
        if masks is None or masks.live is None:
            return [], []
        pairs = zip(self.firsts(form, like), like, strict=True)
        state = [torch.zeros_like(b) if a is None else a.expand_as(b) for a, b in pairs]
        return self._spares, masks.spare_state(state)

    def begin(self, frame: Sequence[Tensor] | None = None) -> tuple[Sequence[Tensor], Any]:
        """The tensors of the next step's x, and its state."""
        call, time = self.call, self.call.time(self.count)
        frame = [part.select(call.axis, time) for part in call.x] if frame is None else frame
        if call.masks is None:
            return frame, self.state
        (live, clear), values = call.masks.at(time), self.carried()
        self._unmasked = {p.identity: v for p, v in zip(self.locations, values[1:], strict=True)}
        form, tensors = flatten(values)
        spare_frame, spare_state = self.spares(form, tensors)
        state, *rest = build(
            form, masking.where(live, masking.cleared(clear, tensors), spare_state)
        )
        self.carry([self.state, *rest])
        return masking.where(live, frame, spare_frame), state

    def finish(self, y: Any, state: Any, locations: Sequence[Location] = ()) -> Any:
        """Takes the step's results, and gives y as `until` is to see it."""
        call, old, self.locations = self.call, self.state, [*locations]
        for location in locations:
            self._firsts.setdefault(location.identity, location.before)
        tensors, self.state = self.conform(y), state
        if call.masks is not None:
            self.check_rows(tensors, tensors_of(state))
        if call.masks is not None and call.masks.live is not None:
            live = call.masks.live[call.time(self.count)]
            olds = [
                old,
                *[self._unmasked.get(location.identity, location.before) for location in locations],
            ]
            carried, new = flatten(self.carried())
            self.carry(
                build(carried, masking.where(live, new, _fitting(aligned(olds, carried), new)))
            )
            y = build(self.y_form or NONE, tensors := masking.where(live, tensors))
        self.ys.append(tensors)
        self.count += 1
        return y

    def conform(self, y: Any) -> list[Tensor]:
        """The tensors of y, in the order of the first step's."""
        form, tensors = flatten(y)
        if form == self.y_form:
            return tensors
        check_tensors(form, "y")
        if self.y_form is None:
            self.y_form = form
            return tensors
        if outline(form) != outline(self.y_form):
            raise ValueError(f"y is {outline(form)}; expected {outline(self.y_form)}, as at first")
        return [each for each in aligned(y, self.y_form) if each is not None]

    def check_rows(self, y: Sequence[Tensor], state: Sequence[Tensor]) -> None:
        if self.call.masks is None:
            return
        rows = self.call.masks.rows()
        for name, tensor in [("y", part) for part in y] + [("the state", part) for part in state]:
            if not masking.has_rows(tensor, rows):
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}; expected (batch, ...) = "
                    f"({rows}, ...), as lengths and reset need"
                )

    def decide(self, flag: Any) -> None:
        self.has_stopped = bool(flag.all() if isinstance(flag, Tensor) else flag)

    def run(self, watches: bool = False) -> None:
        """Takes all the steps that are left. It `watches` them to find the locations to mask."""
        call, span = self.call, self.call.span(self.count, self.call.steps)
        if self.has_ended():
            return
        parts = [part.narrow(call.axis, span.start, span.stop - span.start) for part in call.x]
        frames = [*zip(*[part.unbind(call.axis) for part in parts], strict=True)]
        while not self.has_ended():
            frame, state = self.begin(frames[call.time(self.count) - span.start] if parts else [])
            if watches:
                watcher = Effects()
                y, state = pair_of(watcher.watch(call.step, build(call.x_form, frame), state))
                y = self.finish(y, state, changes([*watcher.locations.values()])[0])
            else:
                y = self.finish(*pair_of(call.step(build(call.x_form, frame), state)))
            if call.until is not None:
                self.decide(call.until(y, self.state))

    def stacked(self, count: int, later: Sequence[Sequence[Tensor]] = ()) -> Any:
        """y of the first `count` steps, and then of some runs of later ones."""
        axis, order = self.call.axis, -1 if self.call.reverse else 1
        steps = zip(*self.ys[:count][::order], strict=True)
        runs = [[torch.stack(each, min(axis, each[0].ndim)) for each in steps]] if count else []
        assert self.y_form is not None
        return build(self.y_form, join([*runs, *later][::order], axis))
