"""Reverse-mode differentiation of float64 arrays, just enough for the reference's equations.

The reference states only the forward maths, so its gradients cannot share a slip of the pen
with the hand-derived ones in the kernels.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Pullback = Callable[[Array], Array]

_serials = itertools.count()


class Value:
    """An array and, if it depends on a tracked one, how its gradient flows to its operands."""

    __slots__ = ("data", "serial", "sources", "tracked")

    def __init__(self, data: Array, *sources: tuple[Value, Pullback], tracked: bool = False):
        self.data = data
        self.sources = [source for source in sources if source[0].tracked]
        self.tracked: bool = tracked or bool(self.sources)
        self.serial = next(_serials)

    def __add__(self, other: Value) -> Value:
        return Value(self.data + other.data, (self, lambda g: g), (other, lambda g: g))

    def __mul__(self, other: Value) -> Value:
        a, b = self.data, other.data
        return Value(a * b, (self, lambda g: g * b), (other, lambda g: g * a))

    def __matmul__(self, other: Value) -> Value:
        a, b = self.data, other.data
        return Value(a @ b, (self, lambda g: g @ b.T), (other, lambda g: a.T @ g))

    def __rsub__(self, constant: float) -> Value:
        return Value(constant - self.data, (self, lambda g: -g))

    def __getitem__(self, index: Any) -> Value:
        def scatter(gradient: Array) -> Array:
            whole = np.zeros(self.data.shape)
            whole[index] = gradient
            return whole

        return Value(np.ascontiguousarray(self.data[index]), (self, scatter))

    def rounded(self, rounding: Callable[[Array], Array]) -> Value:
        """The rounded array; its gradient passes straight through."""
        data = rounding(self.data)
        return self if data is self.data else Value(data, (self, lambda g: g))


def where(mask: Array, chosen: Value, other: Value) -> Value:
    """`chosen` in the rows that `mask` (N, 1) marks, else `other`."""
    if mask.all():
        return chosen
    return Value(
        np.where(mask, chosen.data, other.data),
        (chosen, lambda g: np.where(mask, g, 0.0)),
        (other, lambda g: np.where(mask, 0.0, g)),
    )


def concatenate(left: Value, right: Value) -> Value:
    """Two (N, C) arrays side by side."""
    split = left.data.shape[1]
    data = np.concatenate([left.data, right.data], axis=1)
    return Value(data, (left, lambda g: g[:, :split]), (right, lambda g: g[:, split:]))


def differentiate(seeds: Iterable[tuple[Value, Array]]) -> Callable[[Value], Array]:
    """From the gradients of the results, a function that gives the gradient of any leaf."""
    gradients: dict[Value, Array] = {}
    pending: list[tuple[int, Value]] = []  # Latest first, so that each sum is whole when used.

    def add(value: Value, gradient: Array) -> None:
        if gradient.ndim > value.data.ndim:  # A bias, broadcast over rows.
            gradient = gradient.sum(axis=0)
        elif gradient.shape != value.data.shape:  # Attention, broadcast over channels.
            gradient = gradient.sum(axis=1, keepdims=True)
        if value in gradients:
            gradient = gradients[value] + gradient
        elif value.sources:
            heapq.heappush(pending, (-value.serial, value))
        gradients[value] = gradient

    for value, gradient in seeds:
        add(value, gradient)
    while pending:
        _, value = heapq.heappop(pending)
        gradient = gradients.pop(value)
        for source, pullback in value.sources:
            add(source, pullback(gradient))
    return lambda leaf: gradients.get(leaf, np.zeros(leaf.data.shape))
