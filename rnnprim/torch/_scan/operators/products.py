"""Products of matrices, each turned so that it and its slopes run well in a loop."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import variables as v
from ..variables import F32, Variable, derive


def _product(a: Any, b: Any, a_varies: bool, b_varies: bool) -> Any:
    """What is the same at every step goes on the right, where it is packed once."""
    if b_varies and not a_varies:
        return (b.swapaxes(-1, -2) @ a.swapaxes(-1, -2)).swapaxes(-1, -2)
    return a @ b


def filtered(filters: Variable, planes: Variable) -> Variable:
    """filters @ planes as it stands, so that the columns of the planes stay in the lanes."""
    turned = v.transpose(filters, [*range(filters.ndim - 2), -1, -2])
    sources = (
        (turned, lambda g: planes.value @ g.swapaxes(-1, -2)),
        (planes, lambda g: turned.value @ g),
    )
    return derive(filters.value @ planes.value, *sources)


def matmul(a: Variable, b: Variable) -> Variable:
    """Both have two axes, or both have the same further ones."""

    # A product with one column would fill one lane in all, and keep a stack of a for its gradient.
    is_score = b.ndim == 2 and not b.varies and type(b.shape[1]) is int and b.shape[1] == 1

    def of_a(slope: Any) -> Any:
        if is_score:
            return slope * b.value[:, 0]
        if b.varies and not a.varies:
            return (b.value @ slope.swapaxes(-1, -2)).swapaxes(-1, -2)
        return slope @ b.value.swapaxes(-1, -2)

    def of_b(slope: Any) -> Any:
        if is_score:
            return np.sum(a.value * slope, 0)[:, None]
        return _product(a.value.swapaxes(-1, -2), slope, a.varies, True)

    if is_score and a.varies:  # by a vector, it is summed along the lanes
        value = (a.value @ b.value[:, 0])[:, None]
    else:
        value = _product(a.value, b.value, a.varies, b.varies)
    return derive(value, (a, of_a), (b, of_b))


def weighted_sum(x: Variable, axis: int) -> Variable | None:
    """The sum over an axis as a product, if x is a memory times a vector, as attention has it."""
    if x.ndim != 3 or x.dtype != F32 or not axis:
        return None
    factors = [each for each in x.factors if isinstance(each, Variable) and each.ndim == 3]
    if len(factors) != 2 or factors[0].varies == factors[1].varies:
        return None
    memory, vector = factors if factors[1].varies else factors[::-1]
    if vector.shape[3 - axis] != 1 or vector.shape[axis] != memory.shape[axis]:
        return None
    memory, vector = (
        v.broadcast_to(each, (x.shape[0], *each.shape[1:])) for each in (memory, vector)
    )
    return (
        matmul(memory, v.transpose(vector, [0, 2, 1]))
        if axis == 2
        else matmul(v.transpose(vector, [0, 2, 1]), memory)
    )
