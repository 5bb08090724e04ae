"""Rewrites that move sums and constant factors into the product or convolution before them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from . import views
from .activations import hard_swish
from .folding import value_of
from .lookups import by_tables
from .primitives import elementwise, product, unpacked
from .sizes import is_fixed, same, same_shape
from .tensor import F32, Tensor, ancestors, constant, count_uses, origin, with_args, with_new_args

_MOST_CHAINED = 16
_MOST_SCALE = 2.0**32
_SUMS = "product", "convolution"
_ABSORBING = *_SUMS, "permute", "reshape"  # or what may be a view of those


def sealed(weights: Tensor) -> Tensor:
    """Marks a constant, so that no later sum or factor is moved into a product with it.

    Such a move changes the rounding, and does not reach into a loop. So a product that is in a loop
    only for some sizes needs this mark, to give the same bits for all.
    """
    weights.kept["sealed"] = True
    return weights


def simplify(
    results: Sequence[Tensor],
    states: Iterable[Tensor] = (),
    stop: Callable[[Tensor], bool] | None = None,
    done: dict[Tensor, Tensor] | None = None,
) -> list[Tensor]:
    """Equal results in fewer steps, not looking past `stop`.

    In a loop's body, no product comes to depend on the `states` that did not before. `done` has
    what earlier calls have made of each tensor, and gets more.
    """
    new = {} if done is None else done

    def is_settled(tensor: Tensor) -> bool:
        return tensor.is_constant or tensor in new or (stop is not None and stop(tensor))

    tensors = [tensor for tensor in ancestors(results, is_settled) if not is_settled(tensor)]
    uses, rewriter = count_uses(tensors), _Rewriter(set(states))
    for result in results:
        uses[result] = uses.get(result, 0) + 1
    for tensor in tensors:
        new[tensor] = made = rewriter.visit(with_new_args(tensor, new))
        if uses[tensor] == 1:
            rewriter.unshared.add(made)
        else:
            rewriter.unshared.discard(made)
    return [new.get(result, result) for result in results]


class _Rewriter:
    def __init__(self, late: set[Tensor]) -> None:
        self.late = late  # what depends on a loop's state
        self.unshared: set[Tensor] = set()  # what has one reader

    def note(self, tensor: Tensor) -> Tensor:
        if not self.late.isdisjoint(tensor.args):
            self.late.add(tensor)
        self.unshared.add(tensor)
        return tensor

    def visit(self, tensor: Tensor) -> Tensor:
        if tensor.kind == "product":
            made = self.by_table(tensor)
            return self.split(tensor) if made is None else made
        if tensor.kind == "select" and (made := self.fewer_rows(tensor)) is not None:
            return made
        if tensor.kind == "map" and tensor.dtype is F32 and len(tensor.args) == 2:
            operation, (first, second) = tensor.params, tensor.args
            if operation in ("multiply", "divide") and (made := hard_swish(tensor)) is not None:
                made.origin = tensor.origin
                return self.note(made)
            if second.is_constant and operation == "subtract":
                operation, second = "add", -second.astype(F32)
            is_absorbable = first.kind in _ABSORBING or second.kind in _ABSORBING
            if operation in ("add", "multiply") and is_absorbable:
                pair = sorted([first, second], key=lambda each: (each in self.late, each.serial))
                for whole, other in pair[::-1], pair:
                    fits = same_shape(whole.shape, tensor.shape)
                    if fits and (made := self.absorb(operation, whole, other)) is not None:
                        return made
        return self.note(tensor)

    def by_table(self, tensor: Tensor) -> Tensor | None:
        a, b, *start = tensor.args
        if start or tensor.params != "f32" or not b.is_constant or b.ndim > 2:
            return None
        with origin(tensor.origin):
            made = by_tables(a, b)
        self.late.update([made] if made is not None and a in self.late else [])
        return None if made is None else self.note(made)

    def fewer_rows(self, rows: Tensor) -> Tensor | None:
        """A product of which only some rows are read computes only those."""
        (whole,), (axis, first, steps) = rows.args, rows.params
        if whole.kind != "product" or whole not in self.unshared or axis == whole.ndim - 1:
            return None
        a, b, *start = whole.args
        sizes, length = rows.shape[axis : axis + len(steps)], whole.shape[axis]
        is_fewer = is_fixed(sizes) and (type(length) is not int or math.prod(sizes) < length)
        if not is_fewer or b.ndim > 2 or any(each.ndim > 1 for each in start):
            return None
        a = self.note(views.select(a, axis, first, steps, sizes))
        with origin(whole.origin):
            return self.note(product(a, b, next(iter(start), None), whole.params))

    def split(self, tensor: Tensor) -> Tensor:
        """[x h] · b = x · b[:k] + h · b[k:], so that the first half can leave the loop."""
        joined, b, *start = tensor.args
        is_joined = joined.kind == "concat" and joined.params == joined.ndim - 1
        if not is_joined or len({part in self.late for part in joined.args}) < 2 or b in self.late:
            return self.note(tensor)
        ends = itertools.accumulate(part.shape[-1] for part in joined.args)
        with origin(tensor.origin):
            for part, end in sorted(
                zip(joined.args, ends, strict=True), key=lambda p: p[0] in self.late
            ):
                rows = views.part(unpacked(b), b.ndim - 2, end - part.shape[-1], end)
                start = [self.note(product(part, rows, next(iter(start), None), tensor.params))]
        return start[0]

    def absorb(self, operation: str, whole: Tensor, other: Tensor) -> Tensor | None:
        """`whole` plus or times `other`, if it is a product, or a view of one, that can take it."""
        if whole not in self.unshared or (other in self.late and whole not in self.late):
            return None
        if whole.kind == "product":
            with origin(whole.origin):
                return self.into_product(operation, whole, other)
        if whole.kind == "convolution":
            return self.into_convolution(operation, whole, other)
        if whole.kind not in ("permute", "reshape") or not _leads_to_product(whole):
            return None
        source, turned = whole.args[0], views.with_rank(other, whole.ndim)
        if whole.kind == "permute":
            turned = views.permute(turned, views.inverse(whole.params))
        elif same_shape(other.shape, whole.shape):
            turned = views.reshape(other, source.shape)
        elif same_shape(views.solid(whole.shape), views.solid(source.shape)):
            sizes = (
                size for size, full in zip(turned.shape, whole.shape, strict=True) if full != 1
            )
            turned = views.reshape(other, tuple(n if n == 1 else next(sizes) for n in source.shape))
        elif all(x.ndim and same(x.shape[-1], other.size) for x in (whole, source, turned)):
            turned = views.reshape(other, (other.size,))
        else:
            return None
        if other in self.late:
            self.late.add(turned)
        made = self.absorb(operation, source, turned)
        return None if made is None else self.note(with_args(whole, [made]))

    def into_convolution(self, operation: str, whole: Tensor, other: Tensor) -> Tensor | None:
        x, w, bias = whole.args
        if not _is_constant_row(other):
            return None
        other = views.reshape(other, (other.size,))
        if operation == "add":
            return self.note(with_args(whole, [x, w, constant(bias + other)]))
        if not _is_moderate(other):
            return None
        return self.note(with_args(whole, [x, constant(w * other), constant(bias * other)]))

    def into_product(self, operation: str, whole: Tensor, other: Tensor) -> Tensor | None:
        a, b, *starts = whole.args
        start = starts[0] if starts else None
        if b.is_constant and "sealed" in b.kept:
            return None
        if operation == "multiply":
            are_constant = b.is_constant and (start is None or start.is_constant)
            if not (are_constant and _is_constant_row(other) and _is_moderate(other)):
                return None
            other = views.reshape(other, other.shape[-1:])
            b, start = b * other, None if start is None else start * other
        elif start is None:
            start = other
        elif start.is_constant and other.is_constant:
            start = elementwise("add", F32, start, other)
        else:
            may_chain = same_shape(other.shape, whole.shape) and not _starts_deep(start)
            if not may_chain or (start := self.absorb("add", other, start)) is None:
                return None
        return self.note(product(a, constant(b), start, whole.params))


def _is_constant_row(tensor: Tensor) -> bool:
    """Whether it is one number, or one for each column."""
    return tensor.is_constant and tensor.size == math.prod(tensor.shape[-1:])


def _is_moderate(factors: Tensor) -> bool:
    """Whether weights stay far from the ends of the floats' range when these scale them."""
    return bool(1 / _MOST_SCALE <= np.abs(value_of(factors)).max(initial=0) <= _MOST_SCALE)


def _starts_deep(start: Tensor) -> bool:
    """Whether it is a long sum of products. Joining two of those would recurse through both."""
    for _ in range(_MOST_CHAINED):
        if start.kind not in _ABSORBING:
            return False
        start = start.args[-1]
    return True


def _leads_to_product(view: Tensor) -> bool:
    """Through three views at most, which bounds the recursion."""
    for _ in range(3):
        if view.kind in ("permute", "reshape"):
            view = view.args[0]
    return view.kind in _SUMS
