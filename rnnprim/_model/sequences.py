"""ONNX's sequences of tensors, in two forms that both consist of tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from .._graph import Integer, Tensor, call, constant, from_sizes, listed, positions, sizes_of
from .._runtime.checks import Array
from .limits import MAX_RANK

_OFFSET, _RANK, _SIZES = range(3)  # the first columns of a ragged sequence's table


class TensorSequence:
    dtype: Any

    @property
    def length(self) -> Any:
        raise NotImplementedError

    def at(self, position: Any) -> Tensor:
        raise NotImplementedError

    def inserted(self, items: Tensor, position: Integer) -> TensorSequence:
        """With the rows of `items` as new items, from a position between 0 and its length on."""
        raise NotImplementedError

    def without(self, position: Integer) -> TensorSequence:
        raise NotImplementedError

    def joined(self, axis: int, is_new: bool) -> Tensor:
        raise NotImplementedError

    def ragged(self) -> Ragged:
        raise NotImplementedError

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("it is given a sequence where it takes a tensor")


class Runs(TensorSequence):
    """The rows of a few tensors, one after another. The number of rows may vary in each."""

    def __init__(self, runs: Sequence[Tensor], dtype: Any, start: Runs | None = None) -> None:
        """The runs follow those of `start`."""
        earlier, length = (start.runs, start.length) if start else ([], 0)
        self.runs: list[Tensor] = earlier + [run for run in runs if run.shape[0]]
        self.dtype = self.runs[0].dtype if self.runs else dtype
        self._length = length + sum(run.shape[0] for run in runs)

    @property
    def length(self) -> Any:
        return self._length

    def at(self, position: Any) -> Tensor:
        position, shapes = constant(position).reshape(()), [run.shape[1:] for run in self.runs]
        if from_sizes(position) is None and shapes and shapes.count(shapes[0]) == len(shapes):
            return constant(np.take(np.concatenate(self.runs), position, 0))
        (place,), length = sizes_of(position), self.length
        if not -length <= place < length:
            raise ValueError(f"position {place} is not in a sequence of {length}")
        place = place + length if place < 0 else place
        for run in self.runs[:-1]:
            if place < run.shape[0]:
                return run[place]
            place -= run.shape[0]
        return self.runs[-1][place]

    def inserted(self, items: Tensor, position: Any) -> Runs:
        for index, run in enumerate(self.runs if position != self.length else ()):
            if position < run.shape[0]:
                middle = run[:position], items, run[position:]
                return Runs([*self.runs[:index], *middle, *self.runs[index + 1 :]], self.dtype)
            position -= run.shape[0]
        return Runs([items], self.dtype, self)

    def without(self, position: Any) -> Runs:
        runs: list[Tensor] = []
        for run in self.runs:
            is_here = 0 <= position < run.shape[0]
            runs += [run[:position], run[position + 1 :]] if is_here else [run]
            position -= run.shape[0]
        return Runs(runs, self.dtype)

    def joined(self, axis: int, is_new: bool) -> Tensor:
        if not self.runs:
            raise ValueError("its sequence is empty")
        return constant(np.concatenate([rows_joined(run, axis, is_new) for run in self.runs], axis))

    def ragged(self) -> Ragged:
        nothing = np.zeros(0, self.dtype), np.zeros((0, _SIZES + MAX_RANK), np.int64)
        whole = Ragged(*map(constant, nothing))
        for run in self.runs:
            whole = whole.inserted(run, whole.length)
        return whole


def rows_joined(rows: Any, axis: int, is_new: bool = False) -> Any:
    """The concatenation of a tensor's rows along one of their axes, or along a new one."""
    rank = rows.ndim if is_new else rows.ndim - 1
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} does not fit an array of {rank} axes")
    rows = np.moveaxis(rows, 0, axis := axis % rank)
    before, merged, after = rows.shape[:axis], rows.shape[axis : axis + 2], rows.shape[axis + 2 :]
    return rows if is_new else rows.reshape((*before, math.prod(merged), *after))


class Ragged(TensorSequence):
    """Items of any shapes, as a loop leaves them: their `elements` in the order in which they came,
    and a `table` with each one's offset, rank and sizes. Adding one at the end only appends."""

    def __init__(self, elements: Tensor, table: Tensor) -> None:
        self.elements, self.table, self.dtype = elements, table, elements.dtype

    @property
    def length(self) -> Any:
        return self.table.shape[0]

    def at(self, position: Any) -> Tensor:
        row = sizes_of(np.take(self.table, constant(position).reshape(()), 0))
        offset, shape = row[_OFFSET], row[_SIZES : _SIZES + int(row[_RANK])]
        return self.elements[offset : offset + math.prod(shape)].reshape(shape)

    def inserted(self, items: Tensor, position: Integer) -> Ragged:
        count, *shape = items.shape
        row = self.elements.size, len(shape), *shape, *[0] * (MAX_RANK - len(shape))
        onwards = listed((math.prod(shape), *[0] * (len(row) - 1)), (len(row),))
        rows = listed(row, (1, len(row))) + positions(count)[:, None] * onwards
        return Ragged(
            constant(np.concatenate([self.elements, items.astype(self.dtype).reshape(items.size)])),
            constant(np.concatenate([self.table[:position], rows, self.table[position:]])),
        )

    def without(self, position: Integer) -> Ragged:
        rows = self.table[:position], self.table[position + 1 :]
        return Ragged(self.elements, constant(np.concatenate(rows)))

    def joined(self, axis: int, is_new: bool) -> Tensor:
        return call(partial(_join, axis, is_new), [self.elements, self.table])[0]

    def ragged(self) -> Ragged:
        return self


def _join(axis: int, is_new: bool, arrays: list[Array]) -> list[Array]:
    elements, table = arrays
    shapes = [(row[_OFFSET], row[_SIZES : _SIZES + row[_RANK]]) for row in table.tolist()]
    items = [elements[offset:][: math.prod(shape)].reshape(shape) for offset, shape in shapes]
    return [np.stack(items, axis) if is_new else np.concatenate(items, axis)]
