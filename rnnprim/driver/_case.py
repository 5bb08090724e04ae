"""A problem's tensors, and how to run them through rnnprim or through the reference."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import rnnprim
from rnnprim._core.base.arrays import BF16

from ._autodiff import Array
from ._cells import GATES
from ._problem import CFGS, DATA_TAGS, WEIGHTS_TAGS, Problem
from ._rounding import round_to
from .reference import Reference

# By benchdnn's name of the tensor and, for weights, the layer.
Tensors = dict[tuple[str, int | None], Array]

_GRIDS = {"u8": (63.5, 28.0), "s8": (32.0, 0.0)}  # benchdnn's data scale and shift.
_RELU_SLOPE = 0.9


def _stored(kind: str, values: Array) -> Array:
    """f32 values rounded to a cfg's floating type; bf16 as tagged words, without ml_dtypes."""
    if kind == "bf16":
        words = round_to(kind, values).astype(np.float32).view(np.uint32) >> 16
        return words.astype(np.uint16).view(BF16)
    return values.astype(np.float16) if kind == "f16" else values


def widened(array: Array) -> Array:
    """An array of any cfg's type as float64; 8-bit codes stay codes."""
    if array.dtype == BF16:
        array = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64)


def linear_scales(problem: Problem) -> tuple[list[float], float]:
    """benchdnn's gate scales and cell scale for test mode: multiples of a power of two."""
    gates, s, lstm = GATES[problem.cell], problem.descriptor, problem.cell == "lstm"
    terms = gates * (max(gates, s.dhc, s.mb) if problem.prop == "BWD_DW" else 1)
    unit = 0.5 ** (max((terms + lstm) * (2 if problem._quantized else 1), 2) - 1).bit_length()
    return [(gate + 1) * unit for gate in range(gates)], (gates + 1) * unit if lstm else 1.0


def weight_scales(policy: str, channels: int) -> Array | float:
    """benchdnn's weight multipliers."""
    return 64.0 if policy == "common" else np.float32(64) + np.arange(channels) * 64 / channels


def _laid_out(array: Array, order: Sequence[int] | None, padded: bool = False) -> Array:
    """The same values with the axes in `order` in memory, and perhaps a gap after each row."""
    order = order or range(array.ndim)
    *outer, width = (array.shape[axis] for axis in order)
    memory = np.empty((*outer, width + 1 if padded else width), array.dtype)
    memory.view(np.uint8).fill(255)  # NaN in any floating type: reading a gap spoils the result.
    view = memory[..., :width].transpose(np.argsort(order))
    view[...] = array
    return view


def _each(function: Callable[[Array], Array], state: Any) -> Any:
    """Apply a function to an array, or to both parts of an LSTM's state."""
    return tuple(map(function, state)) if isinstance(state, tuple) else function(state)


class Case:
    """Seeded random tensors, whose values depend on the problem's maths but not on its layouts.

    Weights are dense, so that each one counts, and small enough for errors to fade over time.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self._rng = problem, np.random.default_rng(0)
        s, types, d = problem.descriptor, CFGS[problem.cfg], problem._directions
        tags = problem.tag.split(":")
        src, weights, dst = tags if len(tags) == 3 else tags * 3
        gates = GATES[problem.cell]

        def matrix(gain: float, rows: int, *columns: int) -> Array:
            values = self._draw((d, rows, *columns), scale=gain * math.sqrt(3 / rows))
            transposed = WEIGHTS_TAGS.get(weights) == WEIGHTS_TAGS["ldgoi"]
            return _laid_out(values, (0, *range(2, values.ndim), 1)) if transposed else values

        def data(kind: str, tag: str, *shape: int) -> Array:
            padded = not problem.trivial_strides
            return _laid_out(self._draw(shape, kind), DATA_TAGS.get(tag), padded)

        def state(h_type: str, c_type: str, width: int) -> Any:
            h = data(h_type, "any", s.l * d, s.mb, width)
            return (h, data(c_type, "any", s.l * d, s.mb, s.dhc)) if problem.cell == "lstm" else h

        bias_rows = gates + 1 if problem.cell.startswith("lbr") else gates
        layers, bias_shape = range(s.l), (d, bias_rows, s.dhc)
        self.weights = {
            "weights_layer": [matrix(0.8, s.dic if k else s.slc, gates, s.dhc) for k in layers],
            "weights_iter": [matrix(0.5, s.sic, gates, s.dhc) for _ in layers],
            "bias": [widened(self._draw(bias_shape, types.c, 0.5)) for _ in layers],
        }
        if problem.with_peephole:
            self.weights["weights_peephole"] = [
                self._draw((d, 3, s.dhc), scale=0.5) for _ in layers
            ]
        if problem.with_projection:
            self.weights["weights_projection"] = [matrix(1.0, s.dhc, s.dic) for _ in layers]
        self.x = data(types.x, src, s.t, s.mb, s.slc)
        self.state = state(types.h, types.c, s.sic)
        self.attention = None
        if "augru" in problem.cell:
            kind = "f32" if problem._quantized else types.x
            self.attention = _stored(kind, self._rng.random((s.t, s.mb, 1), np.float32))
        y_shape = (s.t, s.mb, s.dic * (2 if problem.direction == "concat" else 1))
        if problem.prop == "FWD_I":
            self.out = data(types.y, dst, *y_shape)
        elif problem.prop == "BWD_DW":
            self.seeds = (data("f32", dst, *y_shape), state("f32", "f32", s.dic))

    def _draw(self, shape: tuple[int, ...], kind: str = "f32", scale: float = 1.0) -> Array:
        """Uniform over all codes of an 8-bit type, or else over ±scale."""
        if kind in _GRIDS:
            codes: Array = self._rng.integers(0, 256, shape, np.uint8)
            return codes if kind == "u8" else codes.view(np.int8)
        values = self._rng.random(shape, np.float32)
        values -= 0.5
        values *= 2 * scale
        return _stored(kind, values)

    def build(self, network_type: Callable[..., Any]) -> Any:
        """The problem's network, as an `rnnprim.RNN` or as a `Reference`."""
        p, s = self.problem, self.problem.descriptor
        options: dict[str, Any] = {"direction": p.direction, "stacking": "separate"}
        if p.cell == "rnn":  # oneDNN's other cells ignore the activation.
            options["activation"] = p.activation.lower()
            options["alpha"] = _RELU_SLOPE if p.activation == "RELU" else 0.0
        if s.sic != s.dic:
            options["state_size"] = s.sic
        net = network_type(p.cell, **self.weights, **options)
        if p.skip_nonlinear:
            net = net.linearized(*linear_scales(p))
        if not p._quantized:
            return net if p.precision == "f32" else net.astype(p.precision)
        multiplier, shift = _GRIDS[p.precision]
        projection = weight_scales(p.scaling_proj, s.dic) if p.with_projection else None
        return net.quantize(
            data=p.precision,
            data_multiplier=multiplier,
            data_shift=shift,
            weights_multipliers=weight_scales(p.scaling, GATES[p.cell] * s.dhc),
            projection_multipliers=projection,
        )

    def _forward(self, net: Any) -> Callable[[], Any]:
        if self.problem.prop != "FWD_I":
            return partial(net.forward_train, self.x, self.state, attention=self.attention)
        return partial(net, self.x, self.state, attention=self.attention, out=self.out)

    def _backward(self, tape: Any) -> Callable[[], Any]:
        """Without the flag O, each call adds its weight gradients to those of the calls before."""
        into = None if self.problem.flags == "O" else tape.backward(*self.seeds)
        return partial(tape.backward, *self.seeds, into=into)

    def timed_call(self) -> Callable[[], Any]:
        """What `--mode=P` times. As in benchdnn, BWD_DW is the backward pass alone."""
        forward = self._forward(self.build(rnnprim.RNN))
        return self._backward(forward()[2]) if self.problem.prop == "BWD_DW" else forward

    def actual(self) -> Tensors:
        """rnnprim's results. Weight gradients that were added up twice come halved."""
        y, state, *tape = self._forward(self.build(rnnprim.RNN))()
        gradients = self._backward(*tape)() if self.problem.prop == "BWD_DW" else None
        y = self.out if self.problem.prop == "FWD_I" else y
        return self._named(y, state, gradients, 1.0 if self.problem.flags == "O" else 0.5)

    def expected(self, net: Reference, blur: Callable[[Array], Array] = np.asarray) -> Tensors:
        """The reference's results as real numbers: dequantized, and before any final rounding.

        The incoming gradients pass through `blur`.
        """
        x, state = self._real(self.x), _each(self._real, self.state)
        attention = None if self.attention is None else widened(self.attention)
        if self.problem.prop != "BWD_DW":
            return self._named(*net(x, state, attention=attention), None)
        y, state, tape = net.forward_train(x, state, attention=attention)
        return self._named(y, state, tape.backward(*(_each(blur, seed) for seed in self.seeds)))

    def _real(self, array: Array) -> Array:
        multiplier, shift = _GRIDS[self.problem.precision] if array.itemsize == 1 else (1.0, 0.0)
        return (widened(array) - shift) / multiplier

    def _named(self, y: Array, state: Any, gradients: Any, share: float = 1.0) -> Tensors:
        def states(kind: str, state: Any) -> Tensors:
            parts = state if isinstance(state, tuple) else (state,)
            return dict(zip([(kind, None), (kind + "_C", None)], parts, strict=False))

        tensors: Tensors = {("DST_LAYER", None): y, **states("DST_ITER", state)}
        if gradients is not None:
            tensors["DIFF_SRC_LAYER", None] = gradients.x
            tensors |= states("DIFF_SRC_ITER", gradients.state)
            if self.attention is not None:
                tensors["DIFF_AUGRU_ATTENTION", None] = gradients.attention
            for name in self.weights:
                for layer, gradient in enumerate(getattr(gradients, name)):
                    tensors[f"DIFF_{name.upper()}", layer] = share * gradient
        return tensors
