"""Choose each layer's precision from what it does to the output on real inputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from .._core.base.arrays import as_array
from .._runtime.checks import Array, blaming
from .._runtime.progress import progress
from .report import CalibrationReport
from .rnn import RNN
from .search import Entry, Part, Search, Subject, checked_goal

__all__ = ["CalibrationReport", "calibrate"]


class _Sample(NamedTuple):
    x: Array
    attention: Array | None
    y: Array


class _Whole(Protocol):
    """`rnnprim.Model`, which lies on a floor above, and is its own subject."""

    def _calibrate(self, feeds: Iterable[Any], tolerance: float, prefer: str) -> Any: ...


_Calibrated = TypeVar("_Calibrated", bound=RNN | _Whole)


def calibrate(
    net: _Calibrated,
    samples: Iterable[ArrayLike] | Iterable[Mapping[str, Any]],
    *,
    tolerance: float,
    prefer: str = "size",
    attention: Iterable[ArrayLike] | None = None,
) -> tuple[_Calibrated, CalibrationReport]:
    """Narrow `net` as far as `tolerance` allows; return the new network and a report.

    The whole network keeps y within `tolerance` of its f32 value, as the relative L2 error over
    all the samples together. For a `Model` the samples are dicts of feeds, each product gets a
    precision, and every floating output keeps the tolerance.

    Args:
        samples: inputs x like those that the network will meet, of any lengths and batch sizes.
            They are read once and held in memory. For a single input, pass `[x]`.
        prefer: with "size", each layer from the first up gets the first of int8, bf16, f16 and f32
            that keeps the tolerance. "speed" also tries int16, and a precision for each matrix,
            and gives the choice that is fastest on these samples and this CPU, which may be f32.
        attention: for AUGRU cells, one attention array for each sample.
    """
    if not (isinstance(net, RNN) or hasattr(type(net), "_calibrate")):
        raise TypeError(f"net is a {type(net).__name__}; expected an rnnprim.RNN or a Model")
    tolerance, prefer = checked_goal(tolerance, prefer)
    if not isinstance(net, RNN):
        if attention is not None:
            raise TypeError("attention is for a network; a Model takes all its inputs as feeds")
        return cast(
            tuple[_Calibrated, CalibrationReport], net._calibrate(samples, tolerance, prefer)
        )
    inputs = _snapshots("samples", samples)
    if net.precision == "int8" and any(x.dtype in (np.uint8, np.int8) for x in inputs):
        raise TypeError("samples holds 8-bit codes; expected the real values that they stand for")
    best, report = Search(_Network(net, inputs, attention), tolerance).result(prefer)
    return cast(_Calibrated, best), report


class _Network(Subject[RNN, _Sample]):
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
