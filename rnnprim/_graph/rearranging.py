"""The last rewrites of a whole program. They change no bit, and so may depend on its sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from . import views
from .pairs import by_rows
from .primitives import product
from .sizes import same, same_shape
from .tensor import Tensor, ancestors, origin, with_new_args

_FEWEST = 4  # products that are worth merging


def rearranged(results: list[Tensor], done: Sequence[Tensor]) -> list[Tensor]:
    """What is `done` by earlier stages stays as it is."""
    new = {tensor: tensor for tensor in ancestors(done)}

    def is_settled(tensor: Tensor) -> bool:
        return tensor.is_constant or tensor in new

    tensors = [tensor for tensor in ancestors(results, is_settled) if not is_settled(tensor)]
    if not (better := _merged_products(tensors) | by_rows(tensors, [*new, *results])):
        return results
    for tensor in tensors:
        for each in ancestors([own := better.get(tensor, tensor)], is_settled):
            if not is_settled(each):
                new[each] = with_new_args(each, new)
        new[tensor] = new[own]
    return [new.get(result, result) for result in results]


def _merged_products(tensors: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Exporters write cells out step by step. If most x[t] meet one b, x[t] · b is (x · b)[t]."""
    groups: dict[Any, dict[Tensor, int]] = {}
    for tensor in tensors:
        if tensor.kind == "product" and (step := _step_of(tensor)) is not None:
            (axis, first, _), (_, *others) = step.params, tensor.args
            key = step.args[0], axis, tensor.params, *others
            groups.setdefault(key, {})[tensor] = first
    merged: dict[Tensor, Tensor] = {}
    for (x, axis, precision, b, *start), steps in groups.items():
        low, high, one = min(steps.values()), max(steps.values()) + 1, next(iter(steps))
        are_alike = all(same_shape(tensor.shape, one.shape) for tensor in steps)
        if are_alike and len(steps) >= _FEWEST and 2 * len(steps) > high - low:
            rows: Any = views.part(x, axis, low, high)
            with origin(one.origin):
                rows = views.reshape(np.moveaxis(rows, axis, 0), (high - low, *one.args[0].shape))
                whole = product(rows, b, next(iter(start), None), precision)
            merged |= {tensor: whole[first - low] for tensor, first in steps.items()}
    return merged


def _step_of(tensor: Tensor) -> Tensor | None:
    """The slice of one step that a product's rows are, if its other operands are constant."""
    a, b, *start = tensor.args
    step = a.args[0] if a.kind == "reshape" else a
    if step.kind != "select" or not (b.is_constant and b.ndim == 2):
        return None
    axis, first, hops = step.params
    is_step = len(hops) == 1 and type(first) is int and same(step.shape[axis], 1)
    return step if is_step and all(each.is_constant and each.ndim < 2 for each in start) else None
