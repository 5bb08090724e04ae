"""The primitive of a loop, which runs its whole body at each step. loops.py divides bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .primitives import outputs_of
from .sizes import Integer, smallest
from .tensor import F32, Tensor, ancestors, descendants, node, placeholder

# A loop that may stop early starts with room for this many rows, within this many elements.
_FIRST_ROWS, _FIRST_ELEMENTS = 4096, 1 << 18

Tensors = list[Tensor]


class LoopBody:
    """Each input stands for the loop's argument in that position: the states, then a row of each
    sequence, then what stays the same. The results are the new states, then the outputs."""

    def __init__(
        self,
        inputs: Tensors,
        results: Tensors,
        states: int,
        sequences: int,
        steps: Integer,
        reverse: bool,
        conditional: bool,
    ) -> None:
        self.inputs, self.results, self.states, self.sequences = inputs, results, states, sequences
        self.steps, self.reverse, self.conditional = steps, reverse, conditional


def varying_in(inputs: Tensors, results: Tensors) -> Tensors:
    """The inputs, and what the results compute from them, in order."""
    oldest, given = min((each.serial for each in inputs), default=np.inf), set(inputs)
    tensors = ancestors(results, lambda tensor: tensor in given or tensor.serial < oldest)
    varying = descendants(inputs, tensors)
    return [tensor for tensor in tensors if tensor in varying]


def plain_loop(
    inputs: Tensors, results: Tensors, states: Tensors, sequences: Tensors, *settings: Any
) -> Tensors:
    """A loop that runs its whole body at each step. Gives the last states, then the outputs."""
    varying, given = varying_in(inputs, results), set(inputs)
    read = [*results, *(arg for tensor in varying if tensor not in given for arg in tensor.args)]
    given.update(varying)
    fixed = [
        tensor for tensor in dict.fromkeys(read) if not (tensor in given or tensor.is_constant)
    ]
    body = LoopBody([*inputs, *fixed], results, len(states), len(sequences), *settings)
    forms = [(state.shape, state.dtype) for state in states]
    outputs, rows = results[len(states) :], body.steps
    if body.conditional:  # the native loop makes more room when it needs it
        fitting = _FIRST_ELEMENTS // sum([1, *(each.size for each in outputs)])
        rows = smallest(rows, smallest(fitting + 2, _FIRST_ROWS))
    forms += [((rows, *each.shape), each.dtype) for each in outputs]
    return outputs_of(node("loop", body, [*states, *sequences, *fixed], (), F32), forms)


def each_row(body: Callable[[Tensors], Sequence[Tensor]], sequences: Tensors) -> Tensors:
    """The results for each row, stacked. It goes row by row, so its work can stay in cache."""
    items = [placeholder("", each.shape[1:], each.dtype) for each in sequences]
    return plain_loop(items, [*body(items)], [], sequences, sequences[0].shape[0], False, False)
