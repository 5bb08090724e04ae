"""ONNX's recurrent cells as the body of a loop, for the nodes that no network can run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._graph import Tensor, checked, loop, matmul, positions
from ..scope import Value
from .activations import Activation
from .table import plus, total


class NodeDirection(NamedTuple):
    """One direction of a node. The weights are in ONNX's layouts and order of gates."""

    operator: str
    w: Value
    r: Value
    b: Value | None
    p: Value | None
    activations: Sequence[Activation]
    clip: float | None
    input_forget: int
    linear_before_reset: int
    precisions: Sequence[str]  # of the products with x, and with h

    def run(
        self, x: Value, state: list[Value], lengths: Value | None, reverse: bool
    ) -> list[Value]:
        """[y, *the last state]. Past a row's length its state stands still, and y is zero."""
        steps, sequences = x.shape[0], [x]
        if lengths is not None:
            lengths = checked(lengths.astype(np.int64), 0, steps, "a sequence's length")
            sequences.append((positions(steps)[:, None] < lengths)[..., None])
        advance: Any = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}[self.operator]

        def body(old: list[Tensor], items: list[Tensor]) -> tuple[list[Any], list[Any], list[Any]]:
            new = advance(matmul(items[0], self.w.T, self.precisions[0]), *old)
            if lengths is None:
                return new, new[:1], []
            kept = [np.where(items[1], *pair) for pair in zip(new, old, strict=True)]
            return kept, [np.where(items[1], new[0], 0)], []

        last, (y,), _ = loop(body, state, sequences, steps, reverse=reverse)
        return [y, *last]

    def _biases(self) -> Sequence[Value | None]:
        return [None, None] if self.b is None else _parts(self.b, 2)

    def _sums(self, from_x: Value, h: Value) -> Value:
        bias = None if self.b is None else total(_parts(self.b, 2))
        return plus(from_x, bias) + matmul(h, self.r.T, self.precisions[1])

    def _activated(self, number: int, sums: Value) -> Value:
        clipped = sums if self.clip is None else np.clip(sums, -self.clip, self.clip)
        return self.activations[number](clipped)

    def _rnn(self, from_x: Value, h: Value) -> list[Value]:
        return [self._activated(0, self._sums(from_x, h))]

    def _gru(self, from_x: Value, h: Value) -> list[Value]:
        x_bias, h_bias = self._biases()
        from_x, split = plus(from_x, x_bias), 2 * h.shape[1]

        def recurrent(rows: Value, gates: slice) -> Value:
            sums = matmul(rows, self.r[gates].T, self.precisions[1])
            return sums if h_bias is None else sums + h_bias[gates]

        update, reset = _parts(
            self._activated(0, from_x[:, :split] + recurrent(h, slice(split))), 2
        )
        if self.linear_before_reset:
            from_h = reset * recurrent(h, slice(split, None))
        else:
            from_h = recurrent(reset * h, slice(split, None))
        return [(1 - update) * self._activated(1, from_x[:, split:] + from_h) + update * h]

    def _lstm(self, from_x: Value, h: Value, c: Value) -> list[Value]:
        """As in ONNX Runtime, the gates' sums are clipped, and c is not."""
        sums = _parts(self._sums(from_x, h), 4)  # input, output, forget, candidate

        def gate(number: int, cell: Value) -> Value:
            peephole = None if self.p is None else _parts(self.p, 3)[number] * cell
            return self._activated(0, plus(sums[number], peephole))

        admitted = gate(0, c)
        kept = 1 - admitted if self.input_forget else gate(2, c)
        c = kept * c + admitted * self._activated(1, sums[3])
        return [gate(1, c) * self.activations[2](c), c]


def _parts(x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [x[..., k * width : (k + 1) * width] for k in range(count)]
