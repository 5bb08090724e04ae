"""The primitives that compute. Each becomes one kind of native step; loops.py has the last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .layout import LINE
from .tensor import BOOL, F32, INT64, MAX_INTEGER, Shape, Tensor, ancestors, constant, node
from .views import broadcast, expand, reshape

if TYPE_CHECKING:
    from .._network.rnn import RNN


def full(shape: Sequence[int], value: Any, dtype: Any = F32) -> Tensor:
    return expand(constant(np.array(value, dtype)), tuple(shape))


def elementwise(operation: str, dtype: Any, *args: Tensor) -> Tensor:
    """One operation of the vector interpreter, with NumPy's broadcasting."""
    return node("map", operation, args, broadcast(*[arg.shape for arg in args]), dtype)


def reduce(operation: str, x: Tensor) -> Tensor:
    """Folds the last axis by "add", "multiply", "maximum" or "minimum". It is not empty."""
    if x.shape[-1] == 1:
        return reshape(x, x.shape[:-1])
    return node("reduce", operation, [x], x.shape[:-1], x.dtype)


def product(a: Tensor, b: Tensor, start: Tensor | None = None, precision: str = "f32") -> Tensor:
    """start + a @ b, for operands of two axes or more. Only a constant b can be narrower."""
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    shape = shape if start is None else broadcast(shape, start.shape)
    if a.shape[-1] == 0:
        return full(shape, 0) if start is None else expand(start, shape)
    args = [a, b] if start is None else [a, b, start]
    return node("product", precision if b.is_constant else "f32", args, shape, F32)


def depthwise(x: Any, weights: Any, taps: Shape, strides: Shape, dilations: Shape) -> Tensor:
    """A convolution of each channel of x, (N, *sizes, channels), on its own, with no padding.

    There are 16 channels or more. `weights` has a row of them for the bias, and one for each tap.
    """
    axes = zip(x.shape[1:-1], taps, strides, dilations, strict=True)
    sizes = [(size - (k - 1) * dilation - 1) // stride + 1 for size, k, stride, dilation in axes]
    shape, fits = (len(x), *sizes, x.shape[-1]), (1 + math.prod(taps), x.shape[-1])
    if min(*sizes, *taps, *strides, *dilations) < 1 or shape[-1] < LINE or weights.shape != fits:
        raise ValueError(f"weights of shape {weights.shape} do not fit an array of shape {x.shape}")
    return node("depthwise", (taps, strides, dilations), [x, weights], shape, F32)


def unpacked(b: Tensor) -> Tensor:
    """A loop packs a product's right operand beforehand. Only products can read that form."""
    return b.args[0] if b.kind == "pack" else b


def describe(x: Tensor, what: str) -> str:
    """`what`, with the inputs that x comes from."""
    names = [each.params for each in ancestors([x]) if each.kind == "input" and each.params]
    return f"{what} from input {', '.join(map(repr, dict.fromkeys(names)))}" if names else what


def checked(x: Any, low: int, high: int, what: str) -> Any:
    """x itself. A call in which any value is out of these bounds raises ValueError."""
    if not isinstance(x, Tensor):
        values = np.ravel(x)
        for found in (values.min(), values.max()) if len(values) > 1 else values.tolist():
            if not low <= found <= high:
                raise ValueError(f"{what} is {found}; expected {low} to {high}")
        return x
    return node("check", (low, high, what), [x], x.shape, x.dtype)


def exact(x: Tensor) -> Tensor:
    """Integers must stay within what both f32 and their own type hold."""
    if x.dtype.kind not in "iu":
        return x
    bounds = np.iinfo(x.dtype)
    low, high = max(bounds.min, -MAX_INTEGER), min(bounds.max, MAX_INTEGER)
    result: Tensor = checked(x, low, high, "an integer computed")
    return result


def take(table: Tensor, indices: Tensor) -> Tensor:
    """table[indices]. Negative indices count from the end, and all are checked."""
    return node("take", None, [table, indices], indices.shape + table.shape[1:], table.dtype)


def scatter(table: Any, indices: Any, updates: Any, operation: str = "copy") -> Any:
    """A copy of table with `updates[i]` put at `indices[i]`, in order of i, checked as by `take`.

    The operation may also be "add", "multiply", "maximum" or "minimum".
    """
    table, indices, updates = map(constant, (table, indices, updates))
    if indices.ndim != 1 or updates.shape != indices.shape + table.shape[1:]:
        raise ValueError(
            f"updates of shape {updates.shape} do not fit indices of shape {indices.shape} "
            f"into an array of shape {table.shape}"
        )
    if table.dtype == BOOL and operation == "add":
        operation = "maximum"
    result = node("scatter", operation, [table, indices, updates], table.shape, table.dtype)
    if table.dtype.kind == "i" and operation == "add":  # then no partial sum was rounded
        old, new = (elementwise("absolute", INT64, each) for each in (table, updates))
        bound = exact(node("scatter", operation, [old, indices, new], table.shape, INT64))
        result = elementwise("where", table.dtype, bound, result, bound)
    return exact(result) if operation in ("add", "multiply") else result


def argsort(x: Tensor) -> Tensor:
    """Along the last axis, stable, with NaN last."""
    return node("argsort", None, [x], x.shape, INT64)


def outputs_of(step: Tensor, like: Sequence[tuple[Shape, Any]]) -> list[Tensor]:
    """The results of a primitive that has several."""
    return [node("output", index, [step], *form) for index, form in enumerate(like)]


def recurrent(net: RNN, x: Any, state: Sequence[Any], lengths: Any = None) -> list[Tensor]:
    """[y, h] or [y, h, c] of a network without attention, for x of shape (steps, batch, inputs).

    `state` is [h] or [h, c], each (layers * directions, batch, width), and `lengths` is (batch,).
    """
    x, state = constant(x), [constant(part) for part in state]
    if x.ndim != 3 or x.shape[2] != net.input_size:
        raise ValueError(f"x has shape {x.shape}; expected (steps, batch, {net.input_size})")
    steps, rows, _ = x.shape
    directions = 2 if net.direction in ("concat", "sum") else 1
    widths = net.output_size // (1 + (net.direction == "concat")), net.hidden_size
    shapes = [(net.num_layers * directions, rows, width) for width in widths]
    shapes = shapes[: 1 + (net.cell == "lstm")]
    if (given := [part.shape for part in state]) != shapes:
        raise ValueError(f"the state has shapes {given}; expected {shapes}")
    args = [x, *state]
    if lengths is not None:
        if (lengths := constant(lengths)).shape != (rows,):
            raise ValueError(f"the lengths have shape {lengths.shape}; expected ({rows},)")
        args.append(checked(lengths, 0, steps, "a sequence's length"))
    step = node("recurrent", (net, len(state)), args, (), F32)
    return outputs_of(step, [(shape, F32) for shape in [(steps, rows, net.output_size), *shapes]])
