"""The cells' equations, in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ._autodiff import Array, Value
from ._rounding import Exact

Activation = Callable[[Value], Value]

GATES = {"rnn": 1, "lstm": 4, "vanilla_gru": 3, "lbr_gru": 3, "vanilla_augru": 3, "lbr_augru": 3}


def _logistic(v: Array) -> Array:
    t = np.exp(-np.abs(v))  # Never overflows.
    return np.asarray(np.where(v < 0, t, 1.0) / (1 + t))


def activation(name: str, slope: float = 0.0) -> Activation:
    """The function of that name. `slope` is relu's below zero, and "linear"'s everywhere."""
    hard = 0.2 if name == "hard_sigmoid_0.2" else 1 / 6
    hard_sigmoid = (
        lambda v: np.clip(hard * v + 0.5, 0, 1),
        lambda v, y: np.where((y > 0) & (y < 1), hard, 0),
    )
    table: dict[str, tuple[Callable[[Array], Array], Callable[[Array, Array], Array | float]]] = {
        "tanh": (np.tanh, lambda v, y: 1 - y * y),
        "logistic": (_logistic, lambda v, y: y * (1 - y)),
        "relu": (lambda v: np.where(v > 0, v, slope * v), lambda v, y: np.where(v > 0, 1, slope)),
        "linear": (lambda v: slope * v, lambda v, y: slope),
        "hard_sigmoid_0.2": hard_sigmoid,
        "hard_sigmoid_1/6": hard_sigmoid,
    }
    function, derivative = table[name]

    def apply(v: Value) -> Value:
        y = function(v.data)
        return Value(y, (v, lambda g: g * derivative(v.data, y)))

    return apply


@dataclass
class ReferenceCell:
    """One direction of one layer. Lists run over gates; `act` ends with the LSTM's tanh(c')."""

    kind: str
    w: Sequence[Value]
    u: Sequence[Value]
    b: Sequence[Value]
    peephole: Sequence[Value]
    projection: Value | None
    act: Sequence[Activation]
    rounding: Exact

    def step(self, x: Value, h: Value, c: Value, attention: Value | None) -> tuple[Value, Value]:
        """(h', c'); cells other than the LSTM hand c back."""
        w, u, b, p, act = self.w, self.u, self.b, self.peephole, self.act
        operand = self.rounding.operand
        x, recurrent = x.rounded(operand), h.rounded(operand)

        def z(gate: int) -> Value:
            return x @ w[gate] + recurrent @ u[gate] + b[gate]

        if self.kind == "rnn":
            h = act[0](z(0))
        elif self.kind == "lstm":
            i = act[0](z(0) + c * p[0] if p else z(0))
            f = act[1](z(1) + c * p[1] if p else z(1))
            c = f * c + i * act[2](z(2))
            o = act[3](z(3) + c * p[2] if p else z(3))
            h = o * act[4](c)
            if self.projection is not None:
                h = h.rounded(operand) @ self.projection
        else:
            update, reset = act[0](z(0)), act[1](z(1))
            if self.kind.startswith("lbr"):
                history = reset * (recurrent @ u[2] + b[3])
            else:
                history = (reset * h).rounded(operand) @ u[2]
            candidate = act[2](x @ w[2] + history + b[2])
            if attention is not None:
                update = (1 - attention) * update
            h = update * h + (1 - update) * candidate
        return h.rounded(self.rounding.state), c
