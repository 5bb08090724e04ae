"""The reference's networks and tapes: layers, directions and steps around the cells."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._autodiff import Array, Value, concatenate, differentiate, where
from ._cells import GATES, Activation, ReferenceCell, activation
from ._rounding import Exact, Floating, Quantization

_Layers = Sequence[ArrayLike] | Array
_State = Array | tuple[Array, Array]
_MATRICES = ("weights_layer", "weights_iter", "weights_projection")
_WEIGHTS = (*_MATRICES, "bias", "weights_peephole")


@dataclass
class Gradients:
    """One gradient per input, None where there is no such input; weights as per-layer lists.

    `state` is always there: without an initial state it is the gradient at zero.
    """

    x: Array
    state: _State
    attention: Array | None
    weights_layer: list[Array]
    weights_iter: list[Array]
    bias: list[Array] | None = None
    weights_peephole: list[Array] | None = None
    weights_projection: list[Array] | None = None


@dataclass(frozen=True, eq=False)
class Reference:
    """A recurrent network in float64. Results are float64, but 8-bit x or h gives 8-bit y or h."""

    cell: str
    weights_layer: _Layers = field(repr=False)
    weights_iter: _Layers = field(repr=False)
    bias: _Layers | None = field(default=None, repr=False)
    _: KW_ONLY
    weights_peephole: _Layers | None = field(default=None, repr=False)
    weights_projection: _Layers | None = field(default=None, repr=False)
    direction: str = "left2right"
    stacking: str = "joined"
    activation: str = "tanh"
    alpha: float = 0.0
    gate_activation: str = "logistic"
    batch_first: bool = False
    state_size: int | None = None
    gate_scales: Sequence[float] | None = None
    cell_scale: float = 1.0
    rounding: Exact = field(default_factory=Exact)

    def linearized(self, gate_scales: Sequence[float], cell_scale: float = 1.0) -> Reference:
        """Test mode: gate g is v -> gate_scales[g]*v, and the LSTM's tanh(c') is cell_scale*c'."""
        return replace(self, gate_scales=gate_scales, cell_scale=cell_scale)

    def astype(self, precision: str) -> Reference:
        """Round weights to "f32", "f16" or "bf16"; "bf16" also rounds forward products' data."""
        if precision not in ("f32", "f16", "bf16"):
            raise ValueError(f"precision is {precision!r}; expected 'f32', 'f16' or 'bf16'")
        return replace(self, rounding=Floating(precision))

    def quantize(
        self,
        *,
        data_multiplier: float,
        data_shift: float = 0.0,
        weights_multipliers: ArrayLike,
        projection_multipliers: ArrayLike | None = None,
        data: str = "u8",
    ) -> Reference:
        """Static 8-bit arithmetic. The result's `rounding.encode` is Q, and `.decode` is DQ."""
        scales = (data_multiplier, data_shift, weights_multipliers, projection_multipliers)
        return replace(self, rounding=Quantization(*scales, data))

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        attention: ArrayLike | None = None,
    ) -> tuple[Array, _State]:
        """(y, state), shaped as by `rnnprim.RNN`."""
        run = Tape(self, x, state, lengths, attention, tracked=False)
        return run.y, run.state

    def forward_train(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        attention: ArrayLike | None = None,
    ) -> tuple[Array, _State, Tape]:
        """(y, state, tape), where `tape.backward` gives the true derivatives."""
        run = Tape(self, x, state, lengths, attention, tracked=True)
        return run.y, run.state, run

    def _activations(self, kind: str) -> list[Activation]:
        if self.gate_scales is not None:
            return [activation("linear", s) for s in (*self.gate_scales, self.cell_scale)]
        gate, main = activation(self.gate_activation), activation(self.activation, self.alpha)
        return [main] if kind == "rnn" else [gate, gate, main, gate, main]


class Tape:
    """One forward pass, made by `Reference`, with what its gradients need."""

    def __init__(
        self, net: Reference, x: Any, state: Any, lengths: Any, attention: Any, *, tracked: bool
    ) -> None:
        self._net, self._tracked = net, tracked
        kind = net.cell.lower()
        self._kind = {"vanilla_rnn": "rnn", "vanilla_lstm": "lstm"}.get(kind, kind)
        self._unbatched = np.ndim(x) == 2
        self._weights = {
            name: [self._weight(name, layer) for layer in getattr(net, name)]
            for name in _WEIGHTS
            if getattr(net, name) is not None
        }
        inputs = self._time_major(x)
        steps, batch, self._input_size = inputs.shape
        ends = np.full(batch, steps) if lengths is None else np.reshape(lengths, batch)
        self._live = np.arange(steps)[:, None, None] < ends[:, None]  # (T, N, 1)
        self._x = self._leaves(np.where(self._live, inputs, 0.0))
        self._attention = None
        if attention is not None:
            self._attention = self._leaves(np.where(self._live, self._time_major(attention), 0.0))

        directions, recurrent, _, hidden = self._weights["weights_iter"][0].data.shape
        self._cells = len(net.weights_layer) * directions
        h, c = self._state_parts(state, (net.state_size or recurrent, hidden))
        self._h, self._c = self._leaves(h), self._leaves(c)
        self._final: list[tuple[Value, Value]] = []
        self._y = self._stack(directions)

        h, c = (np.stack([pair[part].data for pair in self._final]) for part in (0, 1))
        width = h.shape[2] * (2 if net.direction == "concat" else 1)
        self.y = self._like(x, self._sequence([v.data for v in self._y], width))
        given_h = state[0] if self._kind == "lstm" and state is not None else state
        self.state = self._state(self._like(given_h, h), c)

    def backward(self, dy: ArrayLike | None, dstate: Any = None) -> Gradients:
        """The gradients of sum(y*dy) + sum(state*dstate). None, or a None part, counts as 0."""
        dh, dc = self._state_parts(dstate, [value.data.shape[1] for value in self._final[0]])
        seeds = [] if dy is None else list(zip(self._y, self._time_major(dy), strict=True))
        for (h, c), h_seed, c_seed in zip(self._final, dh, dc, strict=True):
            seeds += [(h, h_seed), (c, c_seed)]
        gradient = differentiate(seeds)

        def of(leaves: list[Value]) -> list[Array]:
            return [gradient(leaf) for leaf in leaves]

        return Gradients(
            self._sequence(of(self._x), self._input_size),
            self._state(np.stack(of(self._h)), np.stack(of(self._c))),
            None if self._attention is None else self._sequence(of(self._attention), 1),
            **{name: of(layers) for name, layers in self._weights.items()},
        )

    def _stack(self, directions: int) -> list[Value]:
        """Run every layer and direction, and give y step by step."""
        net = self._net
        merge: Callable[[Value, Value], Value]
        merge = concatenate if net.direction == "concat" else Value.__add__
        sequences, layers = [self._x] * directions, len(net.weights_layer)
        for layer in range(layers):
            sequences = [self._scan(layer, d, inputs) for d, inputs in enumerate(sequences)]
            if directions == 2 and (net.stacking == "joined" or layer == layers - 1):
                sequences = [list(map(merge, *sequences))] * 2
        return sequences[0]

    def _scan(self, layer: int, direction: int, inputs: list[Value]) -> list[Value]:
        """Run one cell over time. Past a row's length its state stands still and y is 0."""
        cell = self._cell(layer, direction)
        h = self._h[len(self._final)].rounded(cell.rounding.state)
        c = self._c[len(self._final)]
        order = -1 if direction == 1 or self._net.direction == "right2left" else 1
        outputs = []
        for t in range(len(inputs))[::order]:
            new_h, new_c = cell.step(
                inputs[t], h, c, self._attention[t] if self._attention else None
            )
            h, c = where(self._live[t], new_h, h), where(self._live[t], new_c, c)
            outputs.append(where(self._live[t], h, Value(np.zeros(()))))
        self._final.append((h, c))
        return outputs[::order]

    def _cell(self, layer: int, direction: int) -> ReferenceCell:
        own = {name: layers[layer][direction] for name, layers in self._weights.items()}
        gates = range(GATES[self._kind])

        def rows(name: str) -> list[Value]:
            return [own[name][row] for row in range(len(own[name].data))] if name in own else []

        return ReferenceCell(
            self._kind,
            [own["weights_layer"][:, gate] for gate in gates],
            [own["weights_iter"][:, gate] for gate in gates],
            rows("bias") or [Value(np.zeros(()))] * 4,
            rows("weights_peephole"),
            own.get("weights_projection"),
            self._net._activations(self._kind),
            self._net.rounding,
        )

    # Between the caller's shapes and types, and float64 in (T, N, C) or (L*D, N, C).

    def _weight(self, name: str, layer: ArrayLike) -> Value:
        values = np.array(layer, np.float64)
        stored = self._net.rounding.weights(name, values) if name in _MATRICES else values
        return Value(stored, tracked=self._tracked)

    def _leaves(self, array: Array) -> list[Value]:
        return [Value(part, tracked=self._tracked) for part in array]

    def _grid(self, given: Any) -> Quantization | None:
        """The quantization, if `given` holds its codes."""
        rounding = self._net.rounding
        coded = np.asarray(given).dtype in (np.uint8, np.int8)
        return rounding if coded and isinstance(rounding, Quantization) else None

    def _real(self, given: Any) -> Array:
        grid = self._grid(given)
        return grid.decode(given) if grid else np.array(given, np.float64)

    def _like(self, given: Any, values: Array) -> Array:
        grid = self._grid(given)
        return grid.encode(values) if grid else values

    def _time_major(self, given: Any) -> Array:
        values = self._real(given)
        if self._unbatched:
            return values[:, None]
        return values.swapaxes(0, 1) if self._net.batch_first else values

    def _sequence(self, steps: list[Array], width: int) -> Array:
        values = np.array(steps, np.float64).reshape(*self._live.shape[:2], width)
        if self._unbatched:
            return values[:, 0]
        return values.swapaxes(0, 1) if self._net.batch_first else values

    def _state_parts(self, state: Any, widths: Sequence[int]) -> list[Array]:
        parts = state if self._kind == "lstm" and state is not None else (state, None)
        shapes = [(self._cells, self._live.shape[1], width) for width in widths]
        return [
            np.zeros(shape) if part is None else self._real(part).reshape(shape)
            for part, shape in zip(parts, shapes, strict=True)
        ]

    def _state(self, h: Array, c: Array) -> _State:
        if self._unbatched:
            h, c = h[:, 0], c[:, 0]
        return (h, c) if self._kind == "lstm" else h
