"""A network as the subject of the search for precisions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._core.base.arrays import as_array
from .._runtime.checks import Array, blaming
from .._runtime.progress import progress
from .report import CalibrationReport
from .rnn import RNN
from .search import Entry, Part, Search, Subject


class _Sample(NamedTuple):
    x: Array
    attention: Array | None
    y: Array


def calibrate_network(
    net: RNN,
    samples: Iterable[Any],
    attention: Iterable[ArrayLike] | None,
    tolerance: float,
    prefer: str,
) -> tuple[RNN, CalibrationReport]:
    inputs = _snapshots("samples", samples)
    if net.precision == "int8" and any(x.dtype in (np.uint8, np.int8) for x in inputs):
        raise TypeError("samples holds 8-bit codes; expected the real values that they stand for")
    return Search(_Layers(net, inputs, attention), tolerance).result(prefer)


class _Layers(Subject[RNN, _Sample]):
    """Its parts are its layers. Every weight is used once a step, so sizes stand for work."""

    def __init__(
        self, net: RNN, inputs: list[Array], attention: Iterable[ArrayLike] | None
    ) -> None:
        self.given, self.given_precisions, self.exact = net, net._precisions, net.astype("f32")
        self.samples = _collect(self.exact, inputs, attention)
        self.parts = []
        for layer, cells in enumerate(self.exact._layers):
            first, *others = (matrix.nbytes if matrix else 0 for matrix in cells[0].matrices)
            self.parts.append(Part(f"layer {layer}", (first, sum(others))))

    def build(self, precisions: Sequence[Entry]) -> RNN:
        return self.exact.astype(list(precisions))

    def run(self, contender: RNN, sample: _Sample) -> Array:
        return contender(sample.x, attention=sample.attention)[0]

    def error(self, contender: RNN, label: str) -> float:
        miss = total = 0.0
        for sample in progress(self.samples, label):
            expected = sample.y.astype(np.float64)
            miss += np.square(self.run(contender, sample).astype(np.float64) - expected).sum()
            total += np.square(expected).sum()
        return math.sqrt(miss / total)

    def nbytes(self, contender: RNN) -> tuple[int, ...]:
        return contender.layer_nbytes


def _snapshots(name: str, arrays: Iterable[Any]) -> list[Array]:
    """Copies, since a generator may fill one buffer again and again."""
    if not isinstance(arrays, Iterable):
        raise TypeError(f"{name} is a {type(arrays).__name__}; expected an iterable of arrays")
    return [as_array(array, f"{name}[{index}]").copy() for index, array in enumerate(arrays)]


def _collect(
    exact: RNN, inputs: list[Array], attention: Iterable[ArrayLike] | None
) -> list[_Sample]:
    """Each sample with its f32 output."""
    scores = [None] * len(inputs) if attention is None else _snapshots("attention", attention)
    if len(scores) != len(inputs):
        raise ValueError(
            f"attention has {len(scores)} arrays; expected one for each of {len(inputs)} samples"
        )
    cases = []
    for index, x in enumerate(progress(inputs, "running the samples in f32")):
        with blaming(f"samples[{index}]"):
            y = exact(x, attention=scores[index])[0]
        if not np.isfinite(y).all():
            raise ValueError(f"samples[{index}] gives an output that is not finite, even in f32")
        if y.size:
            cases.append(_Sample(x, scores[index], y))
    if not cases:
        raise ValueError("samples is empty; expected at least one input with a step and a row")
    if not any(case.y.any() for case in cases):
        raise ValueError("samples give only zeros as output, so no relative error can be measured")
    return cases
