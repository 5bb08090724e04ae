"""The primitives that only rearrange elements. Each drops or merges what it can as it is made.

The native steps trust their places, so a view that would reach past its source is refused here.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from .sizes import Integer, Shape, is_fixed, same, same_shape
from .tensor import VIEWS, Tensor, listed, node

_MOST_PIECES = 128  # that a slice is passed down through, which bounds its time and recursion
_MOST_MERGED = 32  # parts of a join that the next join lists again, so a chain stays linear


def broadcast(*shapes: Shape) -> Shape:
    """The shape that NumPy would repeat all of these to."""
    whole: Shape = ()
    for shape in shapes:
        if len(shape) > len(whole):
            shape, whole = whole, shape
        for axis in range(-len(shape), 0):
            size = shape[axis]
            if size is not whole[axis] and size != 1:
                if whole[axis] == 1:
                    whole = *whole[:axis], size, *whole[axis:][1:]
                elif size != whole[axis]:
                    raise ValueError(f"shapes {' and '.join(map(str, shapes))} cannot be broadcast")
    return whole


def solid(shape: Shape) -> Shape:
    """The sizes of the axes that have other than one element."""
    return tuple([size for size in shape if size != 1])


def source(x: Tensor) -> Tensor:
    """The tensor whose elements x shows, behind any views."""
    while x.kind in VIEWS:
        x = x.args[0]
    return x


def reshape(x: Tensor, shape: Shape) -> Tensor:
    if x.kind == "reshape":
        x = x.args[0]
    if same_shape(x.shape, shape):
        return x
    view = node("reshape", None, (x,), shape, x.dtype)
    if view.size != x.size:
        raise ValueError(f"an array of shape {x.shape} cannot take the shape {shape}")
    if x.kind == "expand" and not x.is_fixed and same_shape(solid(x.shape), solid(shape)):
        own = (n for n, whole in zip(x.args[0].shape, x.shape, strict=True) if whole != 1)
        return expand(reshape(x.args[0], tuple([n if n == 1 else next(own) for n in shape])), shape)
    return view


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    shape, last = tuple([x.shape[axis] for axis in order]), -1
    if x.kind == "expand" and not x.is_fixed:
        return expand(permute(x.args[0], order), shape)
    if x.kind == "permute":
        x, order = x.args[0], [x.params[axis] for axis in order]
    for axis in order:
        if x.shape[axis] != 1:
            if axis < last:
                return node("permute", tuple(order), (x,), shape, x.dtype)
            last = axis
    return reshape(x, shape)


def inverse(order: Sequence[int]) -> list[int]:
    """The order of axes that undoes this one."""
    return [order.index(axis) for axis in range(len(order))]


def with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else reshape(x, (1,) * (rank - x.ndim) + x.shape)


def expand(x: Tensor, shape: Shape) -> Tensor:
    """Repeats the axes of one element.

    Other views move inside one along an open axis. So a constant that is repeated for each row
    stays in sight, and is folded as it is for a single row.
    """
    x = with_rank(x.args[0] if x.kind == "expand" else x, len(shape))
    if same_shape(x.shape, shape):
        return x
    if broadcast(x.shape, shape) != shape:
        raise ValueError(f"an array of shape {x.shape} cannot be broadcast to {shape}")
    return node("expand", None, (x,), shape, x.dtype)


def select(x: Tensor, axis: int, start: Integer, steps: Shape, sizes: Shape) -> Tensor:
    """Replaces one axis by others, along which the old index goes up by `steps` from `start`.

    With one new axis this is a slice, with none an index, and with two a sliding window.
    """
    shape, is_slice = (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]), len(sizes) == 1
    if not is_slice and (1 in sizes or not sizes):  # a slice, and axes of one element
        steps = tuple([step for step, size in zip(steps, sizes, strict=True) if size != 1])
        return reshape(select(x, axis, start, steps or (1,), solid(sizes) or (1,)), shape)
    if is_slice and sizes[0] == 1:
        steps = (1,)
    if is_slice and same(start, 0) and same(steps[0], 1) and same(sizes[0], x.shape[axis]):
        return x
    if 0 not in shape:
        _check_reach(x.shape[axis], start, steps, sizes)
    if x.pieces <= _MOST_PIECES and (simpler := _simpler(x, axis, start, steps, sizes)) is not None:
        return reshape(simpler, shape)
    return node("select", (axis, start, steps), (x,), shape, x.dtype)


def _simpler(x: Tensor, axis: int, start: Integer, steps: Shape, sizes: Shape) -> Tensor | None:
    """The selection, made from what x is made from."""
    if x.kind == "select" and x.params[0] == axis and len(x.params[2]) == 1:
        _, first, (stride,) = x.params
        strides = tuple([step * stride for step in steps])
        return select(x.args[0], axis, first + start * stride, strides, sizes)
    if x.kind == "reshape" and x.shape[axis] != 1:
        inner = x.args[0]
        if same_shape(solid(x.shape), solid(inner.shape)):  # so that it can meet a concatenation
            axes = [index for index, size in enumerate(inner.shape) if size != 1]
            return select(inner, axes[len(solid(x.shape[:axis]))], start, steps, sizes)
    if len(sizes) != 1:
        return None
    if x.kind == "permute":
        return permute(select(x.args[0], x.params[axis], start, steps, sizes), x.params)
    if x.kind == "select" and x.params[0] > axis:
        other, first, strides = x.params  # outer axes go first, where slices of columns share them
        rows = select(x.args[0], axis, start, steps, sizes)
        return select(rows, other, first, strides, x.shape[other : other + len(strides)])
    if x.kind == "expand" and not x.is_fixed:
        inner = x.args[0]
        inner = inner if inner.shape[axis] == 1 else select(inner, axis, start, steps, sizes)
        return expand(inner, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))
    if not (is_fixed(steps) and steps == (1,) and sizes[0]):
        return None
    if x.kind == "sizes" and is_fixed((start, *sizes)):
        return listed(x.params[start : start + sizes[0]], sizes)
    return _slice_parts(x, axis, start, start + sizes[0]) if x.kind == "concat" else None


def _check_reach(length: Integer, start: Integer, steps: Shape, sizes: Shape) -> None:
    low = high = start
    for step, size in zip(steps, sizes, strict=True):
        reach = step * (size - 1)
        low, high = (low + reach, high) if step < 0 else (low, high + reach)
    if low < 0 or high >= length:
        raise ValueError(f"indices {low} to {high} do not fit an axis of {length}")


def part(x: Tensor, axis: int, start: Integer, stop: Integer) -> Tensor:
    return select(x, axis, start, (1,), (stop - start,))


def _slice_parts(x: Tensor, axis: int, start: Integer, stop: Integer) -> Tensor | None:
    """None unless each bound keeps its distance from the end of some part, as all sizes change.
    Otherwise each set of parts that it might meet would take a plan."""
    if axis != x.params:
        return concat([part(each, axis, start, stop) for each in x.args], x.params)
    if not is_fixed((start, stop)):
        ends = [0, *itertools.accumulate(each.shape[axis] for each in x.args)]
        if not all(any(type(bound - end) is int for end in ends) for bound in (start, stop)):
            return None
    parts, first = [], 0
    for each in x.args:
        low, high = max(start - first, 0), min(stop - first, each.shape[axis])
        if low < high:
            parts.append(part(each, axis, low, high))
        first += each.shape[axis]
    return concat(parts, axis)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The parts have one type, and one shape but for the axis."""
    flat: list[Tensor] = []
    for each in parts:
        if each.shape[axis]:
            merges = each.kind == "concat" and each.params == axis
            flat += each.args if merges and len(each.args) <= _MOST_MERGED else [each]
    if len(flat) < 2:
        return (flat or parts)[0]
    shape = list(flat[0].shape)
    shape[axis] = sum([each.shape[axis] for each in flat])
    return node("concat", axis, flat, tuple(shape), parts[0].dtype)
