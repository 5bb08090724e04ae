"""Operators on sequences of tensors."""

import numpy as np

from ..._graph import constant, listed
from ..._graph.composites import along
from ..graph import type_name
from ..scope import Value
from ..sequences import Runs, TensorSequence
from .shapes import Split
from .table import Flag, axis_of, define, integer


def _sequence(value: object) -> TensorSequence:
    if not isinstance(value, TensorSequence):
        raise ValueError("its input is not a sequence")
    return value


@define()
def SequenceEmpty(*, dtype: int = 1) -> TensorSequence:
    return Runs([], np.dtype("float32" if dtype == 1 else type_name(dtype)))


@define()
def SequenceConstruct(first: Value, /, *rest: Value) -> TensorSequence:
    return Runs([constant(x)[None] for x in (first, *rest)], first.dtype)


@define()
def SequenceLength(sequence: TensorSequence, /) -> Value:
    return listed((_sequence(sequence).length,), ())


@define()
def SequenceAt(sequence: TensorSequence, position: Value, /) -> Value:
    return _sequence(sequence).at(position)


@define()
def SequenceInsert(
    sequence: TensorSequence, x: Value, position: Value | None = None, /
) -> TensorSequence:
    length = _sequence(sequence).length
    place = length if position is None else integer(position)
    if not -length <= place <= length:
        raise ValueError(f"position {place} is not in a sequence of {length}")
    return sequence.inserted(constant(x)[None], place + length if place < 0 else place)


@define()
def SequenceErase(sequence: TensorSequence, position: Value | None = None, /) -> TensorSequence:
    length, place = _sequence(sequence).length, -1 if position is None else integer(position)
    if not -length <= place < length:
        raise ValueError(f"position {place} is not in a sequence of {length}")
    return sequence.without(place + length if place < 0 else place)


@define()
def SplitToSequence(
    x: Value, split: Value | None = None, /, *, axis: int = 0, keepdims: Flag = 1
) -> TensorSequence:
    """ONNX Runtime heeds `keepdims` beside a scalar split, and exports of `unbind` rely on that."""
    if split is not None and split.ndim:
        return SequenceConstruct(*Split(x, split, axis=axis, outputs=0))
    x, axis, size = constant(x), axis_of(axis, x.ndim), 1 if split is None else integer(split)
    if size < 1 or (size > 1 and not keepdims):
        raise ValueError(f"an axis cannot be split into parts of {size} with keepdims={keepdims}")
    before, (length, *after) = x.shape[:axis], x.shape[axis:]
    count = length // size
    whole = along(x, axis, slice(count * size))
    whole = whole.reshape((*before, count, *([size] if keepdims else []), *after))
    rest = along(x, axis, slice(count * size, None))
    return Runs([np.moveaxis(whole, axis, 0), *([rest[None]] if length % size else [])], x.dtype)


@define()
def ConcatFromSequence(sequence: TensorSequence, /, *, axis: int, new_axis: Flag = 0) -> Value:
    return _sequence(sequence).joined(axis, bool(new_axis))
