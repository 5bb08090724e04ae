"""What a model may ask for. docs/models.md states these limits.

NumPy only ever computes small arrays here. Anything larger is a lazy constant of the engine, whose
size is known, and can be refused, before it takes any memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._graph import MAX_INTEGER, Tensor, constant
from .._runtime.checks import Array

MAX_NESTING = 16  # of If, Loop and Scan
MAX_NODES = 100_000  # in a file, and in a plan once its loops are unrolled
MAX_RANK = 16
MAX_ELEMENTS = 2**32  # of one value
FREE_BYTES, GROWTH = 1 << 30, 16  # constants may take this much, plus a multiple of what was given
SMALL = 2**16  # elements of the largest result that NumPy computes at once
_WEIGHT = 256  # floats from this many on are lazy, so that all plans share their packed form
# What takes about as long to plan as a node: parts of a join, new items of a sequence, and items
# that a sequence only takes over from another.
_PARTS_OF_A_NODE, _NEW_ITEMS_OF_A_NODE, _OLD_ITEMS_OF_A_NODE = 32, 8, 512


def extent(shape: Sequence[int]) -> int:
    """The elements of an array, with 1 for an empty axis, since a reduction can remove that."""
    return math.prod(shape) or math.prod(size or 1 for size in shape)


def growing(x: Any, shape: Sequence[int]) -> Any:
    """x, ready to be made into an array of this shape."""
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape {tuple(shape)} has a negative size")
    return constant(x) if extent(shape) > SMALL else x


def settled(value: Any) -> Any:
    """A constant in the form that operators take."""
    if type(value) is not np.ndarray:
        return value
    is_large = extent(value.shape) > (_WEIGHT if value.dtype.kind == "f" else SMALL)
    return constant(value) if is_large else value


def positions(count: int) -> Array:
    """0, 1, ... count - 1."""
    if count > MAX_INTEGER:
        raise ValueError(f"a range of {count} numbers is past the limit of {MAX_INTEGER}")
    return np.arange(count, dtype=np.int64)


class Allowance:
    """What is left of the nodes and the constants of one load, or of one plan."""

    def __init__(self, given_bytes: int) -> None:
        self._nodes, self._bytes = MAX_NODES, FREE_BYTES + GROWTH * given_bytes

    def spend_nodes(self, count: int) -> None:
        self.check_nodes(count)
        self._nodes -= count

    def check_nodes(self, count: int) -> None:
        if count > self._nodes:
            raise ValueError(f"with its loops unrolled, the model has more than {MAX_NODES} nodes")

    def admit_sequence(self, items: tuple[Any, ...], source: Any) -> None:
        old = len(source) if isinstance(source, tuple) else 0
        self.spend_nodes((len(items) - old) // _NEW_ITEMS_OF_A_NODE + old // _OLD_ITEMS_OF_A_NODE)

    def admit(self, value: Any) -> None:
        size = value.size or extent(value.shape)
        if size > MAX_ELEMENTS or value.ndim > MAX_RANK:
            raise ValueError(
                f"a value of shape {value.shape} is past the limit of {MAX_ELEMENTS} elements "
                f"or {MAX_RANK} axes"
            )
        if type(value) is Tensor and value.kind == "concat":
            self.spend_nodes(len(value.args) // _PARTS_OF_A_NODE)
        if type(value) is not Tensor or value.is_constant:
            self._bytes -= size * value.dtype.itemsize
            if self._bytes < 0:
                raise ValueError(
                    f"with a constant of shape {value.shape}, those that the model computes are "
                    f"past the limit of {FREE_BYTES >> 30} GiB plus {GROWTH} times its weights "
                    "and inputs"
                )
