"""Finds activations that exporters spell out, and that have an instruction of their own."""

from __future__ import annotations

import math

import numpy as np

from .folding import value_of
from .primitives import elementwise
from .tensor import F32, Tensor, constant


def _operand_and_number(tensor: Tensor, operation: str) -> tuple[Tensor, float] | None:
    """x and c, if the tensor is x (operation) c, or the same the other way round."""
    if tensor.kind == "map" and tensor.params == operation:
        orders = [tensor.args] if operation == "divide" else [tensor.args, tensor.args[::-1]]
        for x, number in orders:
            if number.is_constant and number.size == 1 and x.ndim == tensor.ndim:
                return x, float(value_of(number).item())
    return None


def _unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    """x and c, such that the tensor is c x."""
    if (found := _operand_and_number(tensor, "divide")) and found[1]:
        return found[0], 1 / found[1]
    return _operand_and_number(tensor, "multiply") or (tensor, 1.0)


def hard_swish(tensor: Tensor) -> Tensor | None:
    """x clip(slope x + offset, 0, 1), also where it is written as x clip(x + 3, 0, 6) / 6."""
    product, outer = _unscaled(tensor)
    if product.kind != "map" or product.params != "multiply":
        return None
    for x, gate in product.args, product.args[::-1]:
        gate, inner = _unscaled(gate)
        upper = _operand_and_number(gate, "minimum")
        lower = upper and _operand_and_number(upper[0], "maximum")
        line = lower and lower[1] == 0 and _operand_and_number(lower[0], "add")
        if upper and line and upper[1] > 0:
            source, slope = _unscaled(line[0])
            if source is x and math.isclose(outer * inner * upper[1], 1, rel_tol=1e-7):
                numbers = (constant(np.float32(each / upper[1])) for each in (slope, line[1]))
                return elementwise("hard_swish", F32, x, *numbers)
    return None
