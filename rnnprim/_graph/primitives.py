"""The primitives that compute. Each becomes one kind of native step; bodies.py has the last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .sizes import Integer, Shape, is_fixed
from .tensor import BOOL, F32, INT64, Tensor, ancestors, constant, node
from .views import broadcast, expand, reshape

if TYPE_CHECKING:
    from .._network.rnn import RNN

F16 = np.dtype(np.float16)
OUT_OF_RANGE = "{subject} is {found}; expected {low} to {high}"


def full(shape: Sequence[Integer], value: Any, dtype: Any = F32) -> Tensor:
    return expand(constant(np.array(value, dtype)), tuple(shape))


def arange(count: Integer) -> Tensor:
    """0, 1, ... count - 1."""
    return node("range", None, (), (count,), INT64)


def _for_one_row(tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """If they are constants that repeat along open axes: the same with one element in each."""
    if not all(x.is_constant or (x.kind == "expand" and x.args[0].is_constant) for x in tensors):
        return None

    def shrunk(x: Tensor) -> Tensor:
        sizes = zip(x.shape, x.args[0].shape, strict=True)
        return expand(x, tuple([size if type(size) is int else own for size, own in sizes]))

    return [x if x.is_constant else shrunk(x) for x in tensors]


def elementwise(operation: str, dtype: Any, *args: Tensor) -> Tensor:
    """One operation of the vector interpreter, with NumPy's broadcasting."""
    shape = broadcast(*[arg.shape for arg in args])
    if not is_fixed(shape) and (rows := _for_one_row(args)):
        return expand(elementwise(operation, dtype, *rows), shape)
    return node("map", operation, args, shape, dtype)


def as_half(x: Any) -> Tensor:
    """x rounded to float16. Such a tensor can only be an output, or be converted again."""
    return elementwise("convert", F16, constant(x).astype(F32))


def reduce(operation: str, x: Tensor) -> Tensor:
    """Folds the last axis by "add", "multiply", "maximum" or "minimum".

    It is not empty, and x is f32, int32 or int64.
    """
    if x.shape[-1] == 1:
        return reshape(x, x.shape[:-1])
    return node("reduce", operation, [x], x.shape[:-1], x.dtype)


def product(a: Tensor, b: Tensor, start: Tensor | None = None, precision: str = "f32") -> Tensor:
    """start + a @ b, for operands of two axes or more. Only a constant b can be narrower.

    The precision "dots" is f32 for a b that has one column at any sizes, and so may be summed in
    several chains.
    """
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    shape = shape if start is None else broadcast(shape, start.shape)
    if a.shape[-1] == 0:
        return full(shape, 0) if start is None else expand(start, shape)
    args = [a, b] if start is None else [a, b, start]
    if not is_fixed(shape) and is_fixed((*a.shape[-1:], *b.shape)) and (rows := _for_one_row(args)):
        return expand(product(*rows), shape)  # type: ignore[arg-type]
    is_kept = b.is_constant or precision == "dots"
    return node("product", precision if is_kept else "f32", args, shape, F32)


def multiply_add(a: Any, b: Any, c: Any) -> Tensor:
    """a * b + c, rounded as in the sums of products and convolutions."""
    return elementwise("fused_multiply_add", F32, *map(constant, (a, b, c)))


def unpacked(b: Tensor) -> Tensor:
    """A loop packs a product's right operand beforehand. Only products can read that form."""
    return b.args[0] if b.kind == "pack" else b


def describe(x: Tensor, what: str) -> str:
    """`what`, with the inputs that x comes from. Users do not know those named "#..."."""
    names = [each.params for each in ancestors([x]) if each.kind == "input"]
    names = [name for name in names if name and not name.startswith("#")]
    return f"{what} from input {', '.join(map(repr, dict.fromkeys(names)))}" if names else what


def checked(x: Any, low: Integer, high: Integer, what: str) -> Any:
    """The integers x themselves. A call in which any is out of these bounds raises ValueError."""
    if isinstance(x, Tensor):
        return node(
            "check", (low, high, what, OUT_OF_RANGE), [x, x.astype(INT64)], x.shape, x.dtype
        )
    values = np.ravel(x)
    for found in map(int, (values.min(), values.max()) if len(values) > 1 else values):
        if not low <= found <= high:
            raise ValueError(OUT_OF_RANGE.format(subject=what, found=found, low=low, high=high))
    return x


def divisor(x: Tensor) -> Tensor:
    """The integers x themselves. A call in which any is 0 raises ValueError."""
    zeros: Any = x == 0
    params = 0, 0, "an integer", "{subject} is divided by zero"
    return node("check", params, [x, zeros.astype(INT64)], x.shape, x.dtype)


def take(table: Tensor, indices: Tensor) -> Tensor:
    """table[indices]. Negative indices count from the end, and all are checked."""
    if indices.kind == "range" and indices.size <= table.shape[0]:
        return table[: indices.size]
    shape = indices.shape + table.shape[1:]
    return node("take", None, [table, indices.astype(INT64)], shape, table.dtype)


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
    dtype, updates = table.dtype, updates.astype(table.dtype)
    if operation != "copy":
        if dtype == BOOL and operation == "add":
            operation = "maximum"
        is_order = operation in ("maximum", "minimum")
        table, updates = (in_order(x) if is_order else widened(x) for x in (table, updates))
    args = [table, indices.astype(INT64), updates]
    result = node("scatter", operation, args, table.shape, table.dtype)
    return (
        from_order(result, dtype) if operation in ("maximum", "minimum") else result.astype(dtype)
    )


def widened(x: Tensor) -> Tensor:
    """As f32 or int64, the types that the steps which go element by element take."""
    return x if x.dtype == F32 else x.astype(INT64)


def in_order(x: Any) -> Any:
    """Like `widened`, but in the same order, which uint64 would lose."""
    return widened(x ^ np.uint64(2**63) if x.dtype == np.uint64 else x)


def from_order(x: Any, dtype: Any) -> Any:
    return x.astype(dtype) ^ np.uint64(2**63) if dtype == np.uint64 else x.astype(dtype)


def argsort(x: Tensor) -> Tensor:
    """Along the last axis, stable, with NaN last."""
    return node("argsort", None, [in_order(x)], x.shape, INT64)


def cumulative_sum(x: Tensor) -> Tensor:
    """Along the last axis, which is not empty, from its first element to its last."""
    return node("cumsum", None, [wide := widened(x)], x.shape, wide.dtype).astype(x.dtype)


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
    shapes = [(net.num_layers * directions, rows, width) for width in net._state_widths]
    if (given := [part.shape for part in state]) != shapes:
        raise ValueError(f"the state has shapes {given}; expected {shapes}")
    args = [x, *state]
    if lengths is not None:
        if (lengths := constant(lengths)).shape != (rows,):
            raise ValueError(f"the lengths have shape {lengths.shape}; expected ({rows},)")
        args.append(checked(lengths.astype(INT64), 0, steps, "a sequence's length"))
    step = node("recurrent", (net, len(state)), args, (), F32)
    return outputs_of(step, [(shape, F32) for shape in [(steps, rows, net.output_size), *shapes]])
