"""Gives tensors their places, and collects the steps that fill them. lower.py has each primitive.

A view costs nothing until a reader needs other strides than its source has. A tensor's *homes* are
the places where it must end up: an output, a loop's next state, its part of a concatenation. The
step that computes it writes straight into them where it can.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.base.targets import Target
from .._core.graph import steps
from .._core.graph.layers import granule_of
from . import maps
from .folding import MAX_FOLDED, value_of
from .layout import (
    ABSOLUTE,
    ARENA,
    LINE,
    Buffer,
    Place,
    assign_addresses,
    dense,
    order_of,
    round_up,
    table_of,
    touch,
)
from .schedule import Readers
from .tensor import F32, MAX_INTEGER, VIEWS, Shape, Tensor
from .views import inverse

MAX_ELEMENTS = 2**31  # of one array in memory
_COPIED_FLOATS = 1 << 16  # larger constants are read where they are
_MOST_HOPS = 32  # through views and joins in search of a home; a copy bridges any more
NOWHERE = Buffer(ABSOLUTE)


def check_size(shape: Shape) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"an array of shape {shape} is past the limit of {MAX_ELEMENTS} elements")


class Draft(NamedTuple):
    """A step whose buffers have no addresses yet."""

    step: Any
    shape: Sequence[int]
    places: Sequence[Place]
    strides: Sequence[Sequence[int]]
    settings: Sequence[Any]
    name: str
    origins: tuple[str, ...]
    body: list[Draft] | None = None


class Plan:
    """What all the scopes of one program share."""

    def __init__(self, target: Target, bases: int, values: Sequence[bytes]) -> None:
        self.target, self.granule, self.bases = target, granule_of(target), bases
        self.values = tuple(values)  # that its guards expect
        self.kept: list[Tensor] = []  # the constants that the steps point into
        self.steps: list[tuple[str, tuple[str, ...]]] = []  # each one's name and origins
        self.buffers: list[Buffer] = []
        self.time = 0

    def allocate(self, shape: Shape, order: Sequence[int] | None = None) -> Place:
        check_size(shape)
        self.buffers.append(buffer := Buffer(ARENA, roomy=True))
        buffer.size = round_up(math.prod(shape), LINE)
        return dense(buffer, shape, order)

    def cursor(self, parent: Buffer) -> Buffer:
        self.bases += 1
        return Buffer(self.bases - 1, 0, parent.roomy, parent)

    def touch(self, places: Sequence[Place]) -> None:
        self.time += 1
        touch(places, self.time)

    def finish(self, drafts: Sequence[Draft]) -> tuple[list[steps.Step], int]:
        """The native steps, and the size of their arena."""
        size = assign_addresses(self.buffers, round_up(8 * self.bases, 4 * LINE))
        self.buffers = []
        return [self._build(draft) for draft in drafts], size

    def _build(self, draft: Draft) -> steps.Step:
        table = table_of(draft.shape, draft.places, draft.strides)
        body = [] if draft.body is None else [[self._build(each) for each in draft.body]]
        self.steps.append((draft.name, draft.origins))
        step: steps.Step = draft.step(
            len(self.steps) - 1, len(draft.shape), table, *body, *draft.settings
        )
        return step


class Scope:
    """The steps of a program, or of one loop's body."""

    def __init__(
        self,
        plan: Plan,
        given: Mapping[Tensor, Place],
        targets: Mapping[Tensor, list[Place]],
        readers: Readers,
    ) -> None:
        self.plan, self.places, self.targets, self.readers = plan, dict(given), targets, readers
        self.drafts: list[Draft] = []
        self.origins: tuple[str, ...] = ()
        self._joined: dict[Tensor, Place] = {}  # concatenations, from their first part on
        self._parts: dict[Tensor, dict[Tensor, list[Place]]] = {}  # and the parts' homes in them
        self._filled: set[tuple[Buffer, int, int]] = set()  # homes

    def emit(
        self,
        step: Any,
        shape: Sequence[int],
        places: Sequence[Place],
        strides: Sequence[Sequence[int]],
        *settings: Any,
        name: str,
        body: list[Draft] | None = None,
    ) -> None:
        self.plan.touch(places)
        self.drafts.append(Draft(step, shape, places, strides, settings, name, self.origins, body))

    def emit_map(self, code: list[int], places: Sequence[Place], registers: int) -> None:
        shape, strides, tile = maps.choose_walk(places, registers)
        name = f"{'map' if registers else 'copy'} {places[-1].shape}"
        self.emit(steps.Map, shape, places, strides, code, *tile, name=name)

    def copy(self, to: Place, source: Place) -> Place:
        if to.size:
            self.emit_map(maps.COPY_CODE, [source.expanded(to.shape), to], 0)
        return to

    def place(self, tensor: Tensor) -> Place:
        if place := self.places.get(tensor):
            return place
        views = []
        while tensor not in self.places and tensor.size and _is_lazy(tensor):
            views.append(tensor)
            tensor = tensor.args[0]
        if tensor not in self.places:
            self.places[tensor] = self._constant(tensor)
        place = self.places[tensor]
        for view in reversed(views):
            self.places[view] = place = place.viewed(view) or self.reshaped(place, view.shape)
        return place

    def reshaped(self, place: Place, shape: Shape, *, dense_rows: bool = False) -> Place:
        """The place in another shape: a view if there is one, and else a copy."""
        view = place.reshaped(shape) if place.size else dense(NOWHERE, shape)
        if view is None or (dense_rows and not view.has_dense_rows):
            view = self.plan.allocate(shape)
            self.copy(dense(view.buffer, place.shape), place)
        return view

    def flat(self, tensor: Tensor) -> Place:
        return self.reshaped(self.place(tensor), (tensor.size,), dense_rows=True)

    def _constant(self, tensor: Tensor) -> Place:
        if not tensor.size:
            return dense(NOWHERE, tensor.shape)
        if "floats" not in tensor.kept:
            tensor.kept.setdefault("floats", _as_floats(tensor))  # another thread's may be in use
        self.plan.kept.append(tensor)
        place: Place = tensor.kept["floats"][1]
        return place

    def homes(self, tensor: Tensor, like: Place, hops: int = 0) -> list[Place]:
        """`like` has the layout that suits the tensor. A concatenation takes it, if it has none."""
        found = list(self.targets.get(tensor, ()))
        for reader in self.readers.get(tensor, ()) if hops < _MOST_HOPS else ():
            if reader.kind == "concat":
                axis = reader.params
                is_sliver = tensor.shape[axis] == 1 and reader.shape[axis] > len(reader.args)
                if reader in self._joined or not is_sliver:
                    found += self._lay_parts(reader, order_of(like), hops + 1)[tensor]
            elif reader.kind in ("reshape", "permute") and (turned := like.viewed(reader)):
                for home in self.homes(reader, turned, hops + 1):
                    if reader.kind == "permute":
                        found.append(home.permuted(inverse(reader.params)))
                    elif back := home.reshaped(tensor.shape):
                        found.append(back)
        return found

    def is_read(self, tensor: Tensor, inside: Container[Tensor] = frozenset()) -> bool:
        """Whether a step computes with it, apart from those `inside` its own."""
        readers = [reader for reader in self.readers.get(tensor, ()) if reader not in inside]
        for reader in readers:
            if reader.kind in ("reshape", "permute"):
                readers += self.readers.get(reader, ())
            elif reader.kind != "concat":
                return True
        return False

    def settle(self, tensor: Tensor, order: Sequence[int] | None, hops: int = 0) -> Place:
        """The place for a result that is written once, with any strides: a home that suits it."""
        like = dense(NOWHERE, tensor.shape, order)
        homes = self.homes(tensor, like, hops)
        suited = [home for home in homes if home.inner_axis == like.inner_axis]
        if homes := suited if suited or self.is_read(tensor) else homes:
            return self.fill(homes[0])
        return self.plan.allocate(tensor.shape, order)

    def fill(self, home: Place) -> Place:
        """Notes that a home needs no copy."""
        self._filled.add((home.buffer, home.offset, home.size))
        return home

    def deliver(self, tensor: Tensor, home: Place) -> None:
        if not home.size or (home.buffer, home.offset, home.size) in self._filled:
            return
        self.fill(home)
        if tensor.kind == "reshape" and tensor not in self.places and _is_lazy(tensor):
            source = tensor.args[0]  # so that elements which must move do so once
            if back := home.reshaped(source.shape):
                tensor, home = source, back
        self.copy(home, self.place(tensor))

    def _lay_parts(
        self, concat: Tensor, order: Sequence[int], hops: int = 0
    ) -> dict[Tensor, list[Place]]:
        if concat not in self._joined:
            self._joined[concat] = whole = self.settle(concat, order, hops)
            start, homes = 0, self._parts.setdefault(concat, {})
            for part in concat.args:
                home = whole.selected(concat.params, start, (1,), part.shape)
                homes.setdefault(part, []).append(home)
                start += part.shape[concat.params]
        return self._parts[concat]

    def join(self, concat: Tensor) -> None:
        order: Sequence[int] = ()
        if concat not in self._joined:
            largest = max(concat.args, key=lambda part: (not part.is_constant, part.size))
            order = order_of(self.place(largest))
        for part, homes in self._lay_parts(concat, order).items():
            for home in homes:
                self.deliver(part, home)
        self.places[concat] = self._joined[concat]


def _is_lazy(tensor: Tensor) -> bool:
    """Views of constants are folded, except for those that would grow them."""
    return tensor.kind == "expand" or (tensor.kind in VIEWS and not tensor.is_constant)


def _as_floats(tensor: Tensor) -> tuple[Any, Place]:
    """A constant's values, dense, and their place."""
    values = value_of(tensor)
    if (
        tensor.dtype.kind in "iu"
        and not -MAX_INTEGER <= values.min() <= values.max() <= MAX_INTEGER
    ):
        raise ValueError(
            f"a constant integer of {max(int(values.min()), int(values.max()), key=abs)} "
            f"meets a computed array; integers there must be within ±{MAX_INTEGER}"
        )
    if tensor.size > MAX_FOLDED and not values.flags.c_contiguous:
        raise ValueError(f"a constant of shape {tensor.shape} is past the limit of {MAX_FOLDED}")
    if tensor.size > _COPIED_FLOATS:
        floats = np.require(values, F32, ["C", "A"])
        return floats, dense(Buffer(ABSOLUTE, floats.ctypes.data), tensor.shape)
    floats = np.zeros(tensor.size + 2 * LINE, F32)
    skipped = -(address := floats.ctypes.data) // 4 % LINE
    floats[skipped : skipped + tensor.size] = values.reshape(-1)
    return floats, dense(Buffer(ABSOLUTE, address + 4 * skipped, roomy=True), tensor.shape)
