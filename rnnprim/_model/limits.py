"""What a model may ask for. docs/models.md states these limits.

NumPy only ever computes small arrays here. Anything larger is a lazy constant of the engine, whose
size is known, and can be refused, before it takes any memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._graph import Integer, Tensor, arange, constant, is_fixed, known
from ..formats._onnx_reader import MAX_NODES as MAX_NODES  # in a plan, as in a file

MAX_NESTING = 16  # of If, Loop and Scan
MAX_RANK = 16
MAX_ELEMENTS = 2**32  # of one value
FREE_BYTES, GROWTH = 1 << 30, 16  # constants may take this much, plus a multiple of what was given
SMALL = 2**16  # elements of the largest result that NumPy computes at once
_WEIGHT = 256  # floats from this many on are lazy, so that all plans share their packed form
_SHAPE = 64  # constant integers up to this many are arrays, on which NumPy is quicker than a trace
_PARTS_OF_A_NODE = 32  # of a join or a sequence, which take about as long to plan as a node


def extent(shape: Sequence[Any]) -> Any:
    """The elements of an array, with 1 for an empty axis, since a reduction can remove that."""
    return math.prod(shape) or math.prod(size or 1 for size in shape)


def growing(x: Any, shape: Sequence[Any]) -> Any:
    """x, ready to be made into an array of this shape."""
    if any(size < 0 for size in shape):
        raise ValueError(f"the shape {tuple(shape)} has a negative size")
    return x if is_fixed(shape) and extent(shape) <= SMALL else constant(x)


def settled(value: Any) -> Any:
    """A constant in the form that operators take."""
    if type(value) is Tensor and value.is_constant and value.dtype.kind != "f":
        return known(value) if value.size <= _SHAPE else value
    if type(value) is not np.ndarray:
        return value
    is_weight = value.dtype.kind == "f" and value.dtype != np.float64
    if extent(value.shape) > (_WEIGHT if is_weight else SMALL):
        return constant(value)
    return value.astype(np.float32) if value.dtype == np.float16 else value


def positions(count: Integer) -> Any:
    """0, 1, ... count - 1, as an array if they are few and fixed."""
    if isinstance(count, int) and count <= SMALL:
        return np.arange(count, dtype=np.int64)
    return arange(count)


class Allowance:
    """What is left of the nodes and the constants of one load, or of one plan."""

    def __init__(self, given_bytes: int) -> None:
        self.given_bytes = given_bytes
        self._nodes, self._bytes = MAX_NODES, FREE_BYTES + GROWTH * self.given_bytes

    def spend_nodes(self, count: int) -> None:
        self._nodes -= count
        if self._nodes < 0:
            raise ValueError(f"the model takes as long to plan as more than {MAX_NODES} nodes")

    def spend_parts(self, count: int) -> None:
        self.spend_nodes(count // _PARTS_OF_A_NODE)

    def admit(self, value: Any) -> None:
        size = value.size or extent(value.shape)
        if size > MAX_ELEMENTS or value.ndim > MAX_RANK:
            raise ValueError(
                f"a value of shape {value.shape} is past the limit of {MAX_ELEMENTS} elements "
                f"or {MAX_RANK} axes"
            )
        if type(value) is Tensor and value.kind == "concat":
            self.spend_parts(len(value.args))
        if type(value) is not Tensor or value.is_constant:
            self._bytes -= size * value.dtype.itemsize
            if self._bytes < 0:
                raise ValueError(
                    f"with a constant of shape {value.shape}, those that the model computes are "
                    f"past the limit of {FREE_BYTES >> 30} GiB plus {GROWTH} times its weights "
                    "and inputs"
                )
