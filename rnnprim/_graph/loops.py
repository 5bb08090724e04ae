"""Loops, and the rewrite that leaves in one only what the state needs.

What does not depend on the state moves before the loop, and what the state does not depend on moves
after it, for a chunk of steps at once. So products with the input, and weight gradients, become
large products with no rule about either.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import views
from .batching import can_batch, with_steps
from .bodies import Tensors, plain_loop, varying_in
from .folding import is_zero
from .primitives import elementwise, full, product, reduce, unpacked
from .rewrite import simplify
from .shapes import sizes_of
from .sizes import Integer, largest, present, smallest
from .tensor import (
    F32,
    INT64,
    VIEWS,
    Tensor,
    ancestors,
    constant,
    descendants,
    node,
    placeholder,
    substitute,
    with_new_args,
)

# Up to this size, an elementwise step costs mostly its start, which a chunk pays only once.
_SMALL_FLOATS = 2048
# A chunk's arrays should stay in L2, yet have enough rows to pay for fetching a matrix.
_CHUNK_FLOATS, _CHUNK_ROWS = 1 << 14, 256


def loop(
    body: Callable[[Tensors, Tensors], tuple[Sequence[Any], Sequence[Any], Sequence[Any]]],
    states: Sequence[Any],
    sequences: Sequence[Any],
    steps: Integer,
    *,
    reverse: bool = False,
    conditional: bool = False,
) -> tuple[Tensors, Tensors, Tensors]:
    """The last states, each output stacked over the steps, and each term summed over them.

    `body(states, items)` gives the new states, the outputs and the terms of one step. It is called
    once, and may read any other tensor. Row t of a sequence or of a stack belongs to step t, in
    either direction. A `conditional` loop goes forwards, and ends early once its first state, a
    boolean, is false. Its stacks have a row for each step that ran.
    """
    first, sequences = [*map(constant, states)], [*map(constant, sequences)]
    if any(each.shape[:1] != (steps,) for each in sequences):
        shapes = ", ".join(str(each.shape) for each in sequences)
        raise ValueError(f"sequences of shapes {shapes} do not each have {steps} steps")
    if conditional and (first[0].size != 1 or first[0].dtype != bool or reverse):
        raise ValueError("a loop's condition is not one boolean, or the loop goes backwards")
    old = [placeholder("", state.shape, state.dtype) for state in first]
    items = [placeholder("", each.shape[1:], each.dtype) for each in sequences]
    start = min((each.serial for each in old + items), default=np.inf)
    new, outputs, terms = ([*map(constant, part)] for part in body(list(old), list(items)))
    if (shapes_now := [each.shape for each in new]) != (before := [each.shape for each in old]):
        raise ValueError(f"a loop's states change their shapes from {before} to {shapes_now}")
    new = [each.astype(state.dtype) for each, state in zip(new, old, strict=True)]
    if steps <= 0:
        stacked = [full((0, *each.shape), 0, each.dtype) for each in outputs]
        return first, stacked, [full(term.shape, 0) for term in terms]

    count, is_counted = len(first), conditional and bool(outputs)
    if is_counted:
        first.append(constant(np.zeros((), INT64)))
        old.append(placeholder("", (), INT64))
        new.append(old[-1] + 1)
    summands = terms if conditional else summands_of(terms, old + items)
    results = simplify([*new, *outputs, *summands], old, lambda tensor: tensor.serial < start)
    step = _DividedBody(
        old, items, _prepare_products(old, items, results), len(outputs), conditional
    )
    finals, stacked = step.run(
        [*first, *(full(s.shape, 0) for s in summands)], sequences, steps, reverse
    )
    totals = finals[len(first) :]
    if not conditional:
        totals = substitute(terms, dict(zip(summands, totals, strict=True)))
    if is_counted:
        (done,) = sizes_of(finals[count])
        stacked = [node("reached", None, [y], (done, *y.shape[1:]), y.dtype) for y in stacked]
    return finals[:count], stacked, totals


def summands_of(terms: Tensors, inputs: Tensors) -> Tensors:
    """What has to be summed at each step. The terms are linear in these, so they follow once."""
    varying = varying_in(inputs, terms)
    changes, linear = set(varying), set()
    of_weights = set()  # linear in weight gradients, and so as large as a weight
    for tensor in varying:
        moving = [arg for arg in tensor.args if arg in changes]
        operation = tensor.params if tensor.kind in ("map", "reduce") else tensor.kind
        parts = tensor.args[1:] if operation == "where" else tensor.args
        if tensor.kind == "reduce" or operation == "product":
            is_sum = operation in ("add", "product") and len(tensor.args) < 3
            is_linear = is_sum and len(moving) == 1 and moving[0] in of_weights
            if is_sum and len(moving) == 2:
                of_weights.add(tensor)
        elif operation in ("multiply", "divide"):
            is_factor = operation == "multiply" or tensor.args[1] not in changes
            is_linear = is_factor and len(moving) == 1
            is_linear &= tensor.size == moving[0].size or moving[0] in of_weights
        else:
            is_linear = operation in ("add", "subtract", "concat", "where", *VIEWS)
            is_linear &= all(part in changes or is_zero(part) for part in parts)
            is_linear &= operation != "where" or tensor.args[0] not in changes
        if is_linear:
            linear.add(tensor)
            of_weights.update([tensor] if of_weights.issuperset(moving) else [])

    found = ancestors(terms, lambda tensor: tensor not in linear)
    summands = [t for t in found if t not in linear and (t in changes or t in set(terms))]
    # A term that never changes may also be a factor in another, and then keeps its own sum.
    return terms if any(t not in changes for t in summands) else summands


def _prepare_products(old: Tensors, items: Tensors, results: Tensors) -> Tensors:
    """Packs each fixed b outside, and cuts a product of which the state needs only some columns."""
    varying = varying_in(old + items, results)
    changes, needed = set(varying), set(varying_in(old + items, results[: len(old)]))
    readers: dict[Tensor, Tensors] = {result: [result] for result in results}
    for tensor in varying:
        for arg in tensor.args:
            readers.setdefault(arg, []).append(tensor)

    def is_cut(whole: Tensor) -> bool:
        if whole.kind != "product" or len(whole.args) > 2 or whole not in needed:
            return False
        parts, form = readers[whole], (whole.ndim - 1, (1,))
        are_columns = all(part.kind == "select" and part.params[::2] == form for part in parts)
        return are_columns and not needed.issuperset(parts)

    new: dict[Tensor, Tensor] = {}
    for tensor in varying:
        made = with_new_args(tensor, new)
        whole = tensor.args[0] if tensor.kind == "select" and is_cut(tensor.args[0]) else tensor
        if whole.kind == "product":
            a, b, *start = (new.get(arg, arg) for arg in whole.args)
            if whole is not tensor:
                first = tensor.params[1]
                b = views.part(unpacked(b), b.ndim - 1, first, first + tensor.shape[-1])
            is_ready = b.is_constant or b.kind == "pack" or whole.params == "dots"
            if not (is_ready or whole.args[1] in changes):
                b = node("pack", None, [b], b.shape, F32)
            made = node("product", whole.params, [a, b, *start], tensor.shape, F32)
            made.origin = whole.origin
        new[tensor] = made
    return [new.get(result, result) for result in results]


class _DividedBody:
    """A loop's body, divided into what runs before a chunk of steps, in each step, and after."""

    def __init__(
        self, old: Tensors, items: Tensors, results: Tensors, outputs: int, conditional: bool
    ) -> None:
        self.old, self.items, self.conditional = old, items, conditional
        self.new, self.outputs = results[: len(old)], results[len(old) : len(old) + outputs]
        self.summands = results[len(old) + outputs :]
        self.varying = varying_in(old + items, results)
        self.before: set[Tensor] = set()
        self.after: set[Tensor] = set()
        if not conditional:
            self._divide()

    def _divide(self) -> None:
        changes, early = set(self.varying), set(self.items)
        for tensor in self.varying:
            sources = [arg for arg in tensor.args if arg in changes]
            if sources and early.issuperset(sources) and can_batch(tensor, changes):
                early.add(tensor)
        pinned = [tensor for tensor in self.varying if not can_batch(tensor, changes)]
        inside = set(varying_in(self.old + self.items, [*self.new, *pinned]))
        late = [tensor for tensor in self.varying if tensor not in inside and tensor not in early]
        computed = [t for t in self.varying if t.kind not in VIEWS and t.kind != "product"]
        if all(tensor.size <= _SMALL_FLOATS for tensor in computed):
            self.before, self.after = early, set(late)
            return
        # Large elementwise work is better left where it fuses, and needs no room for a chunk.
        products = [tensor for tensor in [*early, *late] if tensor.kind == "product"]
        operands = [views.source(arg) for tensor in products for arg in tensor.args]
        self.before = set(varying_in(self.items, [t for t in products + operands if t in early]))
        stacked = {
            views.source(arg) for tensor in products if tensor not in early for arg in tensor.args
        }
        sums = [t for t in late if t.kind == "reduce" and views.source(t.args[0]) in stacked]
        self.after = descendants([t for t in products + sums if t not in early], late)

    def _chunks(self, steps: Any) -> tuple[Any, Any]:
        """How many whole chunks there are, and their steps. The rest has a body of its own."""
        moved = [t for t in self.before | self.after if t.kind not in VIEWS and t.kind != "input"]
        if not moved:
            return 1, steps
        floats, rows, changes = 1, _CHUNK_ROWS, set(self.varying)
        for tensor in sorted(moved, key=lambda each: each.serial):
            is_gradient = tensor in set(self.summands) and tensor.kind == "product"
            for each in tensor.args if is_gradient else [tensor]:
                floats = largest(floats, each.size)
            # Only a matrix that the steps share is fetched once for a chunk.
            if tensor.kind == "product" and (is_gradient or tensor.args[1] not in changes):
                a = tensor.args[0]
                rows = smallest(rows, a.shape[-1] if is_gradient else a.shape[-2])
        wanted = largest(_CHUNK_FLOATS // floats, (_CHUNK_ROWS - 1) // largest(rows, 1) + 1)
        # With two chunks or more, of two steps or more, and such a rest, no count is ever special.
        wanted = largest(wanted, 2)
        # Unless sums have to keep their bits, one chunk and several each serve lengths well past
        # the one at which the other is chosen, so that a program seldom needs both plans.
        is_short = not self.summands and present(steps) < 4 * present(wanted)
        if steps < (16 * wanted if is_short else 2 * wanted + 2):
            return 1, steps
        return (steps - 2) // wanted, wanted

    def run(
        self, states: Tensors, sequences: Tensors, steps: Any, reverse: bool
    ) -> tuple[Tensors, Tensors]:
        """The running sums travel as further states."""
        count, size = self._chunks(steps)
        rest = steps - count * size
        low = rest if reverse else 0
        main = [views.part(each, 0, low, low + count * size) for each in sequences]
        if count == 1:
            states, stacked = self._chunk(states, main, size, reverse)
        else:
            old = [placeholder("", each.shape, each.dtype) for each in states]
            main = [views.reshape(each, (count, size, *each.shape[1:])) for each in main]
            items = [placeholder("", each.shape[1:], each.dtype) for each in main]
            new, outputs = self._chunk(old, items, size, reverse)
            results = plain_loop(old + items, new + outputs, states, main, count, reverse, False)
            states, stacked = results[: len(old)], results[len(old) :]
            stacked = [views.reshape(each, (count * size, *each.shape[2:])) for each in stacked]
        if rest:
            low = 0 if reverse else steps - rest
            tails = [views.part(each, 0, low, low + rest) for each in sequences]
            states, tails = self._chunk(states, tails, rest, reverse)
            pairs = zip(stacked, tails, strict=True)
            stacked = [views.concat(pair[::-1] if reverse else pair, 0) for pair in pairs]
        return states, stacked

    def _chunk(
        self, states: Tensors, sequences: Tensors, steps: Integer, reverse: bool
    ) -> tuple[Tensors, Tensors]:
        changes, moved = set(self.varying), self.before | self.after
        stacks = dict(zip(self.items, sequences, strict=True))

        def stack(tensors: Tensors) -> None:
            for tensor in ancestors(tensors, lambda t: t in stacks or t not in changes):
                if tensor in changes and tensor not in stacks:
                    stacks[tensor] = with_steps(tensor, stacks, steps)

        def is_moved(tensor: Tensor) -> bool:
            return tensor in moved or (tensor.kind in VIEWS and not self.conditional)

        totals = dict(zip(self.summands, states[len(self.old) :], strict=True))
        later = [each for each in totals if each in moved]
        within = [each for each in totals if each not in moved]
        wanted = ancestors([*self.outputs, *later], lambda t: t not in changes or not is_moved(t))
        kept = [t for t in wanted if t in changes and not is_moved(t) and t not in stacks]
        kept += [output for output in self.outputs if output not in changes]
        if self.conditional:  # even a sequence's own rows end with the loop
            kept = list(dict.fromkeys(self.outputs))
        sums = [placeholder("", each.shape) for each in within]
        results = [*self.new, *(a + b for a, b in zip(sums, within, strict=True)), *kept]

        def is_given(tensor: Tensor) -> bool:
            return tensor in stacks or (tensor in self.before and tensor.kind not in VIEWS)

        oldest = min((each.serial for each in self.old + self.items), default=np.inf)
        read = ancestors(results, lambda tensor: is_given(tensor) or tensor.serial < oldest)
        stack(items := [tensor for tensor in read if is_given(tensor)])
        first = [*states[: len(self.old)], *(totals[each] for each in within)]
        settings = [stacks[item] for item in items], steps, reverse, self.conditional
        results = plain_loop([*self.old, *sums, *items], results, first, *settings)
        totals.update(zip(within, results[len(self.old) :], strict=False))
        collected = dict(zip(kept, results[len(first) :], strict=True))
        stacks.update({each: rows for each, rows in collected.items() if each in changes})

        for summand in later:
            a, b, *start = (*summand.args, summand, summand)[: max(len(summand.args), 2)]
            if summand.kind == "product" and not start and changes.issuperset([a, b]):
                stack([a, b])
                totals[summand] = _product_over_steps(stacks[a], stacks[b], totals[summand])
            else:
                stack([summand])
                total = reduce(
                    "add", views.permute(stacks[summand], [*range(1, summand.ndim + 1), 0])
                )
                totals[summand] = elementwise("add", F32, totals[summand], total)
        stack(self.outputs)
        finals = [*results[: len(self.old)], *(totals[each] for each in self.summands)]
        collected |= stacks
        return finals, [collected[output] for output in self.outputs]


def _product_over_steps(a: Any, b: Any, start: Tensor) -> Tensor:
    """start + the sum of a[t] @ b[t], as one product whose depth runs over the steps too."""
    a, b = np.moveaxis(a, 0, -2), np.moveaxis(b, 0, -3)
    depth = b.shape[-3] * b.shape[-2]
    a = views.reshape(a, (*a.shape[:-2], depth))
    b = views.reshape(b, (*b.shape[:-3], depth, b.shape[-1]))
    return product(a, b, start)
