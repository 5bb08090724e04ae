"""Gives tensors their places, and collects the steps that fill them. lower.py has each primitive.

A view costs nothing until a reader needs other strides than its source has. A tensor's
*destinations* are the places where it must end up: an output, a loop's next state, its part of a
concatenation. The step that computes it writes straight into them where it can.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from .._core.base.targets import Target
from .._core.graph.layers import granule_of
from .._core.graph.maps import Map
from .._core.graph.steps import ANY_MODE, FLUSHING, GRADUAL
from . import maps
from .folding import MAX_FOLDED, value_of
from .layout import ABSOLUTE, LINE, Buffer, Place, dense, order_of, spread, touch
from .plan import Draft
from .schedule import Ordering
from .sizes import Integer, Shape, present, roughly
from .tensor import VIEWS, Tensor
from .views import inverse

MAX_ELEMENTS = 2**31  # of one array in memory
_COPIED_ELEMENTS = 1 << 16  # larger constants are read where they are
_MOST_HOPS = 32  # through views and joins to a destination; a copy bridges any more
_NO_BASE = -1  # yet
NOWHERE = Buffer(ABSOLUTE, 4)


def check_size(shape: Shape) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise ValueError(f"an array of shape {shape} is past the limit of {MAX_ELEMENTS} elements")


class Planner:
    """What all the scopes of one program share."""

    def __init__(
        self, target: Target, bases: int, delicate: Container[Tensor], is_careful: bool
    ) -> None:
        self.target, self.granule, self.bases = target, granule_of(target), bases
        self.delicate = delicate
        self.is_careful = is_careful  # for a call in which Winograd's tiles were not finite
        self.constants: list[Tensor] = []  # those that the steps point into
        self.buffers: list[Buffer] = []  # of the stage in hand
        self.time = 0

    def allocate(
        self, shape: Shape, order: Sequence[int] | None = None, itemsize: int = 4
    ) -> Place:
        check_size(shape)
        self.buffers.append(buffer := Buffer(_NO_BASE, itemsize, padded=True))
        buffer.size = math.prod(shape) * itemsize
        return dense(buffer, shape, order)

    def room_for(self, tensor: Tensor, order: Sequence[int] | None = None) -> Place:
        return self.allocate(tensor.shape, order, tensor.dtype.itemsize)

    def new_base(self) -> int:
        self.bases += 1
        return self.bases - 1

    def cursor(self, parent: Buffer) -> Buffer:
        return Buffer(self.new_base(), parent.itemsize, padded=parent.padded, parent=parent)

    def touch(self, places: Sequence[Place]) -> None:
        self.time += 1
        touch(places, self.time)


class Scope:
    """The steps of a program, or of one body in it. A loop's step through time `flushes`."""

    def __init__(
        self,
        planner: Planner,
        given: Mapping[Tensor, Place],
        schedule: Ordering,
        flushes: bool = False,
    ) -> None:
        self.planner, self.places, self.flushes = planner, dict(given), flushes
        self.readers, self._stages, self.stage = schedule.readers, schedule.stages, 0
        self.result_places: Mapping[Tensor, list[Place]] = {}  # which only the last stage has
        self.results: Container[Tensor] = ()  # of the program, which any stage may compute
        self.drafts: list[Draft] = []
        self.origins: tuple[str, ...] = ()
        self._joined: dict[Tensor, Place] = {}  # concatenations, from their first part on
        self._parts: dict[Tensor, dict[Tensor, list[Place]]] = {}  # and their parts' places
        self._filled: set[tuple[Buffer, int, int]] = set()  # destinations

    def emit(
        self,
        step: Any,
        shape: Sequence[Integer],
        places: Sequence[Place],
        strides: Sequence[Sequence[Integer]],
        *settings: Any,
        name: str,
        numbers: Sequence[Integer] = (),
        mode: int = ANY_MODE,
        bodies: Sequence[list[Draft]] = (),
    ) -> None:
        self.planner.touch(places)
        walk = shape, places, strides
        self.drafts.append(Draft(step, *walk, numbers, settings, mode, name, self.origins, bodies))

    def mode_for(self, tensors: Sequence[Tensor], flushes: bool = False) -> int:
        """Whether the step that computes these keeps subnormals. subnormals.py has the reasons."""
        may_flush = flushes or self.flushes
        is_delicate = any(tensor in self.planner.delicate for tensor in tensors)
        return FLUSHING if may_flush and not is_delicate else GRADUAL

    def emit_map(
        self, code: list[int], places: Sequence[Place], registers: int, mode: int = ANY_MODE
    ) -> None:
        shape, strides, is_crossed = maps.choose_walk(places)
        name = f"{'map' if registers else 'copy'} {places[-1].shape}"
        self.emit(Map, shape, places, strides, code, registers, is_crossed, name=name, mode=mode)

    def copy(self, to: Place, source: Place) -> Place:
        if to.size:
            self.emit_map(maps.copy_code(to.buffer.itemsize), [source.expanded(to.shape), to], 0)
        return to

    def copied(self, source: Place, order: Sequence[int] | None = None) -> Place:
        return self.copy(self.planner.allocate(source.shape, order, source.buffer.itemsize), source)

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
            view = self.planner.allocate(shape, None, place.buffer.itemsize)
            self.copy(dense(view.buffer, place.shape), place)
        return view

    def flat(self, tensor: Tensor) -> Place:
        return self.reshaped(self.place(tensor), (tensor.size,), dense_rows=True)

    def _constant(self, tensor: Tensor) -> Place:
        if not tensor.size:
            return dense(NOWHERE, tensor.shape)
        if "memory" not in tensor.kept:
            tensor.kept.setdefault("memory", _in_memory(tensor))  # another thread's may be in use
        self.planner.constants.append(tensor)
        place: Place = tensor.kept["memory"][1]
        return place

    def destinations(self, tensor: Tensor, like: Place, hops: int = 0) -> list[Place]:
        """`like` has the layout that suits the tensor. A concatenation takes it, if it has none."""
        found = list(self.result_places.get(tensor, ()))
        for reader in self.readers.get(tensor, ()) if hops < _MOST_HOPS else ():
            if self._stages[reader] != self.stage:  # its sizes may not be known yet
                continue
            if reader.kind == "concat":
                axis = reader.params
                is_sliver = tensor.shape[axis] == 1 and roughly(reader.shape[axis]) > len(
                    reader.args
                )
                if reader in self._joined or not is_sliver:
                    found += self._lay_parts(reader, order_of(like), hops + 1)[tensor]
            elif reader.kind in ("reshape", "permute") and (turned := like.viewed(reader)):
                for destination in self.destinations(reader, turned, hops + 1):
                    if reader.kind == "permute":
                        found.append(destination.permuted(inverse(reader.params)))
                    elif back := destination.reshaped(tensor.shape):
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
        """The place for a result that is written once, with any strides: a suitable destination."""
        like = dense(NOWHERE, tensor.shape, order)
        if order and order[-1] == tensor.ndim - 1 and roughly(tensor.shape[-1]) >= LINE:
            reshapes = [each for each in self.readers.get(tensor, ()) if each.kind == "reshape"]
            if not all(map(like.viewed, reshapes)):  # whole rows move freely, and spare it a copy
                like, order = dense(NOWHERE, tensor.shape), None
        destinations = self.destinations(tensor, like, hops)
        suited = [each for each in destinations if each.inner_axis == like.inner_axis]
        if destinations := suited if suited or self.is_read(tensor) else destinations:
            return self.fill(destinations[0])
        return self.room_for(tensor, order)

    def room_for(self, tensor: Tensor, order: Sequence[int] | None = None) -> Place:
        """A depthwise convolution reads many pixels at once, which must not share cache sets."""
        shape, readers = list(tensor.shape), list(self.readers.get(tensor, ()))
        for reader in readers:
            if reader.kind in ("reshape", "permute"):
                readers += self.readers.get(reader, ())
            elif reader.kind == "depthwise":
                inner = order[-1] if order else -1
                shape[inner] = spread(tensor.shape[inner])
        room = self.planner.allocate(tuple(shape), order, tensor.dtype.itemsize)
        return room.laid(tensor.shape, room.strides)

    def fill(self, destination: Place) -> Place:
        """Notes that a destination needs no copy."""
        self._filled.add(_identity(destination))
        return destination

    def deliver(self, tensor: Tensor, destination: Place) -> None:
        if not destination.size or _identity(destination) in self._filled:
            return
        self.fill(destination)
        if tensor.kind == "reshape" and tensor not in self.places and _is_lazy(tensor):
            source = tensor.args[0]  # so that elements which must move do so once
            if back := destination.reshaped(source.shape):
                tensor, destination = source, back
        self.copy(destination, self.place(tensor))

    def _lay_parts(
        self, concat: Tensor, order: Sequence[int], hops: int = 0
    ) -> dict[Tensor, list[Place]]:
        if concat not in self._joined:
            self._joined[concat] = whole = self.settle(concat, order, hops)
            start, destinations = 0, self._parts.setdefault(concat, {})
            for part in concat.args:
                destination = whole.selected(concat.params, start, (1,), part.shape)
                destinations.setdefault(part, []).append(destination)
                start += part.shape[concat.params]
        return self._parts[concat]

    def join(self, concat: Tensor) -> None:
        order: Sequence[int] = ()
        if concat not in self._joined:
            largest = max(concat.args, key=lambda part: (not _is_filler(part), roughly(part.size)))
            order = order_of(self.place(largest))
        for part, destinations in self._lay_parts(concat, order).items():
            for destination in destinations:
                self.deliver(part, destination)
        self.places[concat] = self._joined[concat]


def _is_lazy(tensor: Tensor) -> bool:
    """Views of constants are folded, except for those that would grow them."""
    return tensor.kind == "expand" or (tensor.kind in VIEWS and not tensor.is_constant)


def _is_filler(tensor: Tensor) -> bool:
    return tensor.is_constant or (tensor.kind == "expand" and tensor.args[0].is_constant)


def _identity(destination: Place) -> tuple[Buffer, int, int]:
    """Destinations never overlap, so those that agree in this call are one."""
    return destination.buffer, present(destination.offset), present(destination.size)


def _in_memory(tensor: Tensor) -> tuple[Any, Place]:
    """A constant's values, dense, and their place."""
    values, itemsize = value_of(tensor), tensor.dtype.itemsize
    if tensor.size > MAX_FOLDED and not values.flags.c_contiguous:
        raise ValueError(f"a constant of shape {tensor.shape} is past the limit of {MAX_FOLDED}")
    if tensor.size > _COPIED_ELEMENTS:
        values = np.require(values, tensor.dtype, ["C", "A"])
        return values, dense(Buffer(ABSOLUTE, itemsize, start=values.ctypes.data), tensor.shape)
    line = 4 * LINE // itemsize
    room = np.zeros(tensor.size + 2 * line, tensor.dtype)
    skipped = -(address := room.ctypes.data) // itemsize % line
    room[skipped : skipped + tensor.size] = values.reshape(-1)
    buffer = Buffer(ABSOLUTE, itemsize, start=address + itemsize * skipped, padded=True)
    return room, dense(buffer, tensor.shape)
