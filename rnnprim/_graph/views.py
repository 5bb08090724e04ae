"""The primitives that only rearrange elements. Each drops or merges what it can as it is made."""

from __future__ import annotations

from collections.abc import Sequence

from .tensor import VIEWS, Shape, Tensor, node

_MOST_PIECES = 128  # that a slice is passed down through, which bounds its time and recursion
_MOST_MERGED = 32  # parts of a join that the next join lists again, so that a chain stays linear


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
    return x if x.shape == shape else node("reshape", None, [x], shape, x.dtype)


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    shape = tuple([x.shape[axis] for axis in order])
    if x.kind == "permute":
        x, order = x.args[0], [x.params[axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return node("permute", tuple(order), [x], shape, x.dtype)


def with_rank(x: Tensor, rank: int) -> Tensor:
    return reshape(x, (1,) * (rank - x.ndim) + x.shape)


def expand(x: Tensor, shape: Shape) -> Tensor:
    """Repeats the axes of one element."""
    x = with_rank(x.args[0] if x.kind == "expand" else x, len(shape))
    return x if x.shape == shape else node("expand", None, [x], shape, x.dtype)


def select(x: Tensor, axis: int, start: int, steps: Shape, sizes: Shape) -> Tensor:
    """Replaces one axis by others, along which the old index goes up by `steps` from `start`.

    With one new axis this is a slice, with none an index, and with two a sliding window.
    """
    shape = x.shape[:axis] + sizes + x.shape[axis + 1 :]
    if len(sizes) != 1 and (1 in sizes or not sizes):  # a slice, and axes of one element
        pairs = [pair for pair in zip(steps, sizes, strict=True) if pair[1] != 1] or [(1, 1)]
        return reshape(select(x, axis, start, *zip(*pairs, strict=True)), shape)
    if sizes == (1,):
        steps = (1,)
    if (start, steps, shape) == (0, (1,), x.shape):
        return x
    if x.pieces > _MOST_PIECES:
        return node("select", (axis, start, steps), [x], shape, x.dtype)
    if x.kind == "select" and x.params[0] == axis and len(x.params[2]) == 1:
        _, first, (stride,) = x.params
        strides = tuple(step * stride for step in steps)
        return select(x.args[0], axis, first + start * stride, strides, sizes)
    if len(sizes) == 1 and x.kind == "permute":
        return permute(select(x.args[0], x.params[axis], start, steps, sizes), x.params)
    if len(sizes) == 1 and x.kind == "select" and x.params[0] > axis:
        inner, first, strides = x.params  # outer axes go first, where slices of columns share them
        rows = select(x.args[0], axis, start, steps, sizes)
        return select(rows, inner, first, strides, x.shape[inner : inner + len(strides)])
    if x.kind == "concat" and steps == (1,) and sizes[0]:
        return _slice_parts(x, axis, start, start + sizes[0])
    if x.kind == "reshape" and solid(x.shape) == solid((whole := x.args[0]).shape):
        axes = [index for index, size in enumerate(whole.shape) if size != 1]
        if x.shape[axis] != 1:  # so that the slice can meet a concatenation
            own = axes[len(solid(x.shape[:axis]))]
            return reshape(select(whole, own, start, steps, sizes), shape)
    return node("select", (axis, start, steps), [x], shape, x.dtype)


def part(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return select(x, axis, start, (1,), (stop - start,))


def _slice_parts(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    if axis != x.params:
        return concat([part(each, axis, start, stop) for each in x.args], x.params)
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
    shape[axis] = sum(each.shape[axis] for each in flat)
    return node("concat", axis, flat, tuple(shape), parts[0].dtype)
