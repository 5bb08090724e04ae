"""Where tensors lie: buffers, strided places in them, and the buffers' addresses in one arena."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from .tensor import Shape, Tensor

# The first bases of a run's table. The inputs, the outputs and the loops' cursors follow.
ABSOLUTE, ARENA, PORTS = 0, 1, 2
LINE = 16  # floats of a cache line, which is also the widest vector
_MOST_GAPS = 256  # that are tried for one buffer, before it goes to the arena's end


class Buffer:
    """Memory that starts `start` bytes past one of the run's bases.

    A buffer of the arena holds `size` floats, from step `first` to step `last`. A loop's cursor has
    a base of its own, and moves within its `parent`.
    """

    __slots__ = ("base", "first", "last", "parent", "roomy", "size", "start")

    def __init__(
        self, base: int, start: int = 0, roomy: bool = False, parent: Buffer | None = None
    ) -> None:
        self.base, self.start, self.roomy, self.parent = base, start, roomy, parent
        self.size, self.first, self.last = 0, -1, -1


class Place(NamedTuple):
    """An array in a buffer. The offset and strides count floats. An axis of 1 has any stride."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    packed: bool = False  # for the GEMM, so that the last two strides mean nothing

    @property
    def size(self) -> int:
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
        return self.strides[-1] == 1 or self.shape[-1] == 1

    def laid(self, shape: Shape, strides: Shape, shift: int = 0) -> Place:
        return Place(self.buffer, self.offset + shift, shape, strides)

    def permuted(self, order: Sequence[int]) -> Place:
        shape, strides = self.shape, self.strides
        return self.laid(tuple(shape[a] for a in order), tuple(strides[a] for a in order))

    def expanded(self, shape: Shape) -> Place:
        if shape == self.shape:
            return self
        strides = (0 if size == 1 else stride for size, stride in zip(*self[2:4], strict=True))
        return self.laid(shape, (*(0,) * (len(shape) - len(self.shape)), *strides))

    def selected(self, axis: int, start: int, steps: Shape, shape: Shape) -> Place:
        before, (stride, *after) = self.strides[:axis], self.strides[axis:]
        strides = *before, *(step * stride for step in steps), *after
        return self.laid(shape, strides, start * stride)

    def reshaped(self, shape: Shape) -> Place | None:
        """None if no strides give the elements in that shape."""
        runs, (run_strides,) = merged(self.shape, [self.strides])
        strides, stride, left = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, stride = runs.pop(), run_strides.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.laid(shape, tuple(reversed(strides)))

    def viewed(self, view: Tensor) -> Place | None:
        if view.kind == "select":
            return self.selected(*view.params, view.shape)  # type: ignore[call-arg]
        if view.kind == "permute":
            return self.permuted(view.params)
        return self.expanded(view.shape) if view.kind == "expand" else self.reshaped(view.shape)


def merged(
    shape: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """Without the axes of 1, and with those joined that continue each other in every array."""
    sizes: list[int] = []
    kept: list[int] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if kept and all(each[kept[-1]] == each[axis] * size for each in strides):
            sizes[-1], kept[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            kept.append(axis)
    return sizes, [[each[axis] for axis in kept] for each in strides]


def order_of(place: Place) -> list[int]:
    """The axes from the outermost in memory to the innermost. Those that repeat come first."""
    strides = [abs(s) if s and n > 1 else math.inf for n, s in zip(*place[2:4], strict=True)]
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Place:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis]
    return Place(buffer, 0, shape, tuple(strides))


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def assign_addresses(buffers: Sequence[Buffer], floor: int) -> int:
    """Gives each buffer the lowest free room from byte `floor` on, and returns the arena's size."""
    live: list[tuple[int, int, int]] = []  # a heap of each buffer's last step, start and end
    gaps: list[tuple[int, float]] = [(floor, math.inf)]  # in order, and never adjacent
    size = floor
    for buffer in sorted((each for each in buffers if each.first >= 0), key=lambda b: b.first):
        while live and live[0][0] < buffer.first:
            _release(gaps, *heapq.heappop(live)[1:])
        wanted = 4 * buffer.size
        fitting = (i for i, (start, end) in enumerate(gaps[:_MOST_GAPS]) if end - start >= wanted)
        buffer.start, end = gaps[index := next(fitting, len(gaps) - 1)]
        used = buffer.start + wanted
        gaps[index : index + 1] = [(used, end)] * (used < end)
        heapq.heappush(live, (buffer.last, buffer.start, used))
        size = max(size, used)
    return size + 4 * LINE  # so that the last buffer is roomy too


def _release(gaps: list[tuple[int, float]], start: int, end: float) -> None:
    index = bisect.bisect(gaps, (start, end))
    if gaps[index][0] == end:
        end = gaps.pop(index)[1]
    if index and gaps[index - 1][1] == start:
        start = gaps.pop(index := index - 1)[0]
    gaps.insert(index, (start, end))
