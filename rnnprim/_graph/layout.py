"""Where tensors lie: buffers, strided places in them, and the slots that buffers share."""

from __future__ import annotations

import bisect
import heapq
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from .sizes import Integer, Shape, divides, largest, present, roughly, same, same_shape
from .tensor import Tensor

# The first bases of a run's table: 0, for addresses; then the inputs and the outputs. The slots and
# the loops' cursors follow.
ABSOLUTE, PORTS = 0, 1
LINE = 16  # floats of a cache line, which is also the widest vector


class Buffer:
    """Memory for elements of `itemsize` bytes, which starts `start` bytes past one of the bases.

    A buffer of the arena holds `size` bytes from step `first` to step `last`, and gets its base
    from its slot. A loop's cursor has a base of its own, and moves within its `parent`. In a
    `padded` buffer a vector may be read from any element on, even the last.
    """

    __slots__ = "base", "first", "itemsize", "last", "padded", "parent", "size", "start"

    def __init__(
        self,
        base: int,
        itemsize: int,
        *,
        start: int = 0,
        padded: bool = False,
        parent: Buffer | None = None,
    ) -> None:
        self.base, self.itemsize, self.start = base, itemsize, start
        self.padded, self.parent = padded, parent
        self.size: Integer = 0
        self.first: int | None = None
        self.last: float = 0


class Place:
    """An array in a buffer. The offset and strides count elements. An axis of 1 has any stride.

    One that is `packed` for the GEMM has no meaning in its last two strides.
    """

    __slots__ = "buffer", "offset", "packed", "shape", "strides"

    def __init__(
        self, buffer: Buffer, offset: Integer, shape: Shape, strides: Shape, packed: bool = False
    ) -> None:
        self.buffer, self.offset, self.shape, self.strides = buffer, offset, shape, strides
        self.packed = packed

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def inner_axis(self) -> int:
        """The axis along which elements are adjacent, or -1."""
        for axis in reversed(range(len(self.shape))):
            if self.strides[axis] == 1 and self.shape[axis] > 1:
                return axis
        return -1

    @property
    def has_dense_rows(self) -> bool:
        return bool(self.strides[-1] == 1 or self.shape[-1] == 1)

    @property
    def repeats(self) -> int:
        """The number of axes along which an element is repeated."""
        axes = zip(self.shape, self.strides, strict=True)
        return len([size for size, stride in axes if not stride and size > 1])

    def laid(self, shape: Shape, strides: Shape, shift: Integer = 0) -> Place:
        return Place(self.buffer, self.offset + shift, shape, strides)

    def permuted(self, order: Sequence[int]) -> Place:
        shape = tuple([self.shape[axis] for axis in order])
        return Place(self.buffer, self.offset, shape, tuple([self.strides[a] for a in order]))

    def expanded(self, shape: Shape) -> Place:
        if same_shape(shape, self.shape):
            return self
        own = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return Place(self.buffer, self.offset, shape, (0,) * (len(shape) - len(own)) + tuple(own))

    def selected(self, axis: int, start: Integer, steps: Shape, shape: Shape) -> Place:
        before, stride, after = self.strides[:axis], self.strides[axis], self.strides[axis + 1 :]
        return self.laid(
            shape, (*before, *[step * stride for step in steps], *after), start * stride
        )

    def reshaped(self, shape: Shape) -> Place | None:
        """None if no strides give the elements in that shape."""
        runs, (run_strides,) = merged(self.shape, (self.strides,))
        strides: list[Integer] = []
        left: Any = 1
        stride: Any = 1
        for size in reversed(shape):
            if size != 1:
                if left == 1:
                    left, stride = runs.pop(), run_strides.pop()
                if same(left, size):
                    left = 1
                elif divides(size, left):
                    left //= size
                else:
                    return None
            strides.append(stride)
            stride *= size
        return Place(self.buffer, self.offset, shape, tuple(reversed(strides)))

    def viewed(self, view: Tensor) -> Place | None:
        if view.kind == "select":
            axis, start, steps = view.params
            return self.selected(axis, start, steps, view.shape)
        if view.kind == "permute":
            return self.permuted(view.params)
        return self.expanded(view.shape) if view.kind == "expand" else self.reshaped(view.shape)


def merged(
    shape: Sequence[Any], strides: Sequence[Sequence[Any]], order: Iterable[int] | None = None
) -> tuple[list[Any], list[list[Any]]]:
    """Without the axes of 1, and with those joined that continue each other in every array.

    With an `order`, it takes those axes alone, in that order.
    """
    sizes: list[Any] = []
    kept: list[int] = []
    for axis in range(len(shape)) if order is None else order:
        if (size := shape[axis]) == 1:
            continue
        if kept and _continues(strides, kept[-1], axis, size):
            sizes[-1], kept[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            kept.append(axis)
    return sizes, [[each[axis] for axis in kept] for each in strides]


def _continues(strides: Sequence[Sequence[Any]], outer: int, inner: int, size: Integer) -> bool:
    return all(same(each[outer], each[inner] * size) for each in strides)


def order_of(place: Place) -> list[int]:
    """The axes from the outermost in memory to the innermost. Those that repeat come first."""
    axes = zip(map(present, place.shape), map(present, place.strides), strict=True)
    reaches = [-abs(stride) if stride and size > 1 else -math.inf for size, stride in axes]
    return sorted(range(len(reaches)), key=reaches.__getitem__)


def spread(floats: Integer) -> Integer:
    """Room for a row. An odd count of cache lines keeps long rows off each other's cache sets."""
    return floats + LINE if type(floats) is int and floats % (4 * LINE) == 0 else floats


def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Place:
    strides: list[Integer] = [0] * len(shape)
    stride: Any = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis]
    return Place(buffer, 0, shape, tuple(strides))


def touch(places: Iterable[Place], time: int) -> None:
    """Notes that the buffers of these places are in use at this step."""
    for place in places:
        buffer = place.buffer
        while buffer.parent is not None:
            buffer = buffer.parent
        if buffer.padded and buffer.base != ABSOLUTE:  # constants are shared by all plans
            buffer.first = time if buffer.first is None else buffer.first
            buffer.last = max(buffer.last, time)


def assign_slots(buffers: Iterable[Buffer], first_base: int) -> list[Integer]:
    """Lets buffers that never live at once share a base, and gives the bytes of each such slot.

    A buffer takes the smallest free slot that holds it at the present sizes, or else the largest.
    Each call makes a slot as large as its largest buffer then is.
    """
    slots: list[Integer] = []
    live: list[tuple[float, int]] = []  # a heap of each busy slot's last step and number
    free: list[tuple[int, int]] = []  # each free slot's bytes and number, in order
    used = [buffer for buffer in buffers if buffer.first is not None]
    for buffer in sorted(used, key=operator.attrgetter("first")):
        assert buffer.first is not None
        while live and live[0][0] < buffer.first:
            slot = heapq.heappop(live)[1]
            bisect.insort(free, (roughly(slots[slot]), slot))
        if free:
            slot = free.pop(min(bisect.bisect(free, (roughly(buffer.size), -1)), len(free) - 1))[1]
            slots[slot] = largest(slots[slot], buffer.size)
        else:
            slot = len(slots)
            slots.append(buffer.size)
        buffer.base = first_base + slot
        heapq.heappush(live, (buffer.last, slot))
    return slots
