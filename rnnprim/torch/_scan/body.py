"""Chooses, from a traced step, what the two loops compute and what passes between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..._graph import Tensor, ancestors, descendants, full, placeholder, simplify, substitute
from ..._graph.folding import is_zero
from ..._graph.loops import summands_of
from ..._graph.tensor import with_args
from .trace import Step

_THIN = 4  # a product or a reduction over this many elements is cheaper to repeat than to store


def like(tensor: Tensor) -> Tensor:
    return placeholder("", tensor.shape, tensor.dtype)


def where(rows: Tensor | None, yes: Any, no: Any) -> Any:
    """`yes` in these rows, or in all if there is no mask."""
    if rows is None:
        return yes
    rank = max(np.ndim(yes), np.ndim(no))
    dtype = (yes if isinstance(yes, Tensor) else no).dtype
    yes, no = (each if isinstance(each, Tensor) else dtype.type(each) for each in (yes, no))
    return np.where(rows.reshape(-1, *[1] * (rank - 1)), yes, no)


def cleared(rows: Tensor | None, tensor: Tensor) -> Any:
    return tensor if rows is None else where(rows, 0, tensor)


class Body:
    """One step with its masks, over placeholders, for one batch size.

    `wanted` tells which of x, the state and the cell's tensors need a gradient.
    """

    def __init__(
        self, step: Step, rows: int, ragged: bool, resets: bool, wanted: Sequence[bool]
    ) -> None:
        (x, state, self.held, slopes), y, new, gradients = step.replay(rows)
        self.x, self.state, self.slopes = ([*map(like, each)] for each in (x, state, slopes))
        live, clear = (placeholder("", (rows,), bool) if has else None for has in (ragged, resets))
        self.masks = [mask for mask in (live, clear) if mask is not None]
        self.spares = [placeholder("", t.shape[1:], t.dtype) for t in x + state if ragged]

        entering = self.x + [cleared(clear, old) for old in self.state]
        if ragged:
            entering = [where(live, *pair) for pair in zip(entering, self.spares, strict=True)]
        entering += [where(live, slope, 0) for slope in self.slopes]
        masked = dict(zip(x + state + slopes, entering, strict=True))
        self.y = [where(live, each, 0) for each in substitute(y, masked)]
        pairs = zip(substitute(new, masked), self.state, strict=True)
        self.new = [where(live, *pair) for pair in pairs]
        self.saved: list[Tensor] = []
        if not any(wanted):
            return

        gradients, count, carried = substitute(gradients, masked), len(x), len(x + state)
        chosen = [g if w else full(g.shape, 0) for g, w in zip(gradients, wanted, strict=True)]
        dx = [g if is_zero(g) else where(live, g, 0) for g in chosen[:count]]
        pairs = zip(gradients[count:carried], self.slopes[len(y) :], strict=True)
        dstate = [where(live, cleared(clear, g), passed) for g, passed in pairs]

        # Only what the loop sums is simplified, or two gradients of one weight would merge.
        dheld, moving = chosen[carried:], self.x + self.state + self.masks + self.slopes
        summands = summands_of([g for g in dheld if not is_zero(g)], moving)
        groups = self.y, self.new, dx, dstate, summands
        simple = iter(simplify([t for group in groups for t in group], self.state + self.slopes))
        self.y, self.new, self.dx, self.dstate, simpler = (
            [next(simple) for _ in group] for group in groups
        )
        self.dheld = substitute(dheld, dict(zip(summands, simpler, strict=True)))
        forward = descendants(self.x + self.state, ancestors(self.y + self.new))
        self.saved = _worth_saving(forward, self.y, self.dx + self.dstate + self.dheld)


def _worth_saving(forward: set[Tensor], y: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    """The tensors of the forward step that the backward step should read, and not compute again.

    They include the parts of x and of the state that it needs.
    """
    dear = {t for t in forward if t.kind in ("product", "reduce") and t.args[0].shape[-1] > _THIN}
    fixed = {t for t in forward if t.kind == "input"} | forward.intersection(y)
    dear |= fixed
    needed = ancestors(results, dear.__contains__)
    readers: dict[Tensor, set[Tensor | None]] = {tensor: set() for tensor in needed}
    for tensor in results:
        readers[tensor].add(None)
    for tensor in needed:
        for arg in () if tensor in dear else tensor.args:
            readers[arg].add(tensor)
    # What alone reads some saved tensors, as a sum of two products does, is saved in their place.
    saved = {tensor: tensor for tensor in needed if tensor in dear}
    for tensor in needed:
        args = {arg for arg in tensor.args if arg in forward}
        if (
            tensor not in forward
            or tensor in dear
            or tensor.kind not in ("map", "reshape", "permute")
        ):
            continue
        is_alone = all(arg in saved and arg not in fixed and len(readers[arg]) == 1 for arg in args)
        if is_alone and tensor.size <= sum(arg.size for arg in args):
            replaced = [saved.pop(arg) for arg in args]
            saved[tensor] = tensor if tensor.kind == "map" else replaced[0]
    return list(saved.values())


def without(results: Sequence[Tensor], zeros: Iterable[Tensor]) -> list[Tensor]:
    """The results, given that some gradients are absent.

    Autograd skips what only those reach, whereas a zero times an infinite slope would be NaN.
    """
    new: dict[Tensor, Any] = {tensor: full(tensor.shape, 0) for tensor in zeros}
    absent = set(new)
    for tensor in ancestors(results):
        if tensor in new or not any(arg in new for arg in tensor.args):
            continue
        args, gone = [new.get(arg, arg) for arg in tensor.args], [a in absent for a in tensor.args]
        operation = tensor.params if tensor.kind == "map" else tensor.kind
        result = with_args(tensor, args)
        if operation in ("multiply", "product") and any(gone[:2]):
            result = args[2] if len(args) == 3 else full((), 0)
        elif operation in ("divide", "reduce", "copy") and gone[0]:
            result = full((), 0)
        elif operation in ("concat", "where") and any(gone):
            result = full((), 0) if all(map(is_zero, args[operation == "where" :])) else result
        elif operation in ("add", "subtract") and gone[1]:
            result = args[0]
        elif operation == "add" and gone[0]:
            result = args[1]
        new[tensor] = np.broadcast_to(result, tensor.shape)
        if any(gone) and is_zero(new[tensor]):
            absent.add(tensor)
    return [new.get(result, result) for result in results]
