"""Choose each layer's precision from what it does to the output on real inputs."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._core.base.arrays import as_array
from .._runtime.checks import Array, real
from .._runtime.progress import progress
from .rnn import RNN

_NARROW = ("int8", "bf16", "f16")
# Enough timed calls to outlast a hiccup, few enough to cost less than the search itself.
_TIMED_SAMPLES, _TIMED_ROUNDS = 16, 3


@dataclass(frozen=True)
class CalibrationReport:
    """What `calibrate` chose, and why. It prints as a table. Each tuple has one item per layer.

    Attributes:
        precisions: the chosen precisions, as `RNN.astype` takes them.
        errors: the relative L2 error of y with this layer and those below it as chosen.
        rejected: the error of each narrower precision; infinite where it cannot hold the weights.
        layer_nbytes: the size of the packed weights.
        f32_nbytes: the size of all the packed weights in f32.
        speedup: the f32 network's time over the calibrated one's, measured on the samples.
        tolerance: the error that was allowed.
    """

    precisions: tuple[str, ...]
    errors: tuple[float, ...]
    rejected: tuple[dict[str, float], ...]
    layer_nbytes: tuple[int, ...]
    f32_nbytes: int
    speedup: float
    tolerance: float

    @property
    def error(self) -> float:
        """The relative L2 error of the calibrated network's y on the samples."""
        return self.errors[-1]

    def __str__(self) -> str:
        lines = ["layer  precision  error so far  weight bytes  rejected (error)"]
        layers = zip(self.precisions, self.errors, self.layer_nbytes, self.rejected, strict=True)
        for layer, (precision, error, nbytes, rejected) in enumerate(layers):
            reasons = ", ".join(
                f"{name} ({f'{miss:.1e}' if math.isfinite(miss) else 'overflow'})"
                for name, miss in rejected.items()
            )
            lines.append(f"{layer:5}  {precision:9}  {error:12.1e}  {nbytes:12,}  {reasons or '-'}")
        lines.append(
            f"error {self.error:.1e} (tolerance {self.tolerance:g}), "
            f"{sum(self.layer_nbytes) / self.f32_nbytes:.0%} of the size of f32, "
            f"{self.speedup:.2f} times its speed"
        )
        return "\n".join(lines)


class _Sample(NamedTuple):
    x: Array
    attention: Array | None
    y: Array


def calibrate(
    net: RNN,
    samples: Iterable[ArrayLike],
    *,
    tolerance: float,
    attention: Iterable[ArrayLike] | None = None,
) -> tuple[RNN, CalibrationReport]:
    """Narrow `net` as far as `tolerance` allows; return the new network and a report.

    From the first layer up, each gets the first of int8, bf16, f16 and f32 with which the whole
    network, earlier choices included, keeps y within `tolerance` of its f32 value. The error is
    the relative L2 error over all the samples together.

    Args:
        samples: inputs x like those that the network will meet, of any lengths and batch sizes.
            They are read once and held in memory. For a single input, pass `[x]`.
        attention: for AUGRU cells, one attention array for each sample.
    """
    if not isinstance(net, RNN):
        raise TypeError(f"net is a {type(net).__name__}; expected an rnnprim.RNN")
    if (tolerance := real("tolerance", tolerance)) < 0:
        raise ValueError(f"tolerance is {tolerance}; expected 0 or more")
    inputs = _snapshots("samples", samples)
    if net.precision == "int8" and any(x.dtype in (np.uint8, np.int8) for x in inputs):
        raise TypeError("samples holds 8-bit codes; expected the real values that they stand for")
    best = exact = net.astype("f32")
    cases = _collect(exact, inputs, attention)
    chosen, error = ["f32"] * net.num_layers, 0.0
    errors, rejected = [], []
    for layer in range(net.num_layers):
        misses = {}
        for precision in _NARROW:
            plan = [*chosen[:layer], precision, *chosen[layer + 1 :]]
            try:
                trial = exact.astype(plan)
            except ValueError:  # the weights overflow this precision
                misses[precision] = math.inf
                continue
            trial_error = _error(trial, cases, f"calibrating layer {layer} in {precision}")
            if trial_error <= tolerance:
                best, chosen, error = trial, plan, trial_error
                break
            misses[precision] = trial_error
        errors.append(error)
        rejected.append(misses)
    return best, CalibrationReport(
        precisions=tuple(chosen),
        errors=tuple(errors),
        rejected=tuple(rejected),
        layer_nbytes=best.layer_nbytes,
        f32_nbytes=exact.nbytes,
        speedup=_speedup(exact, best, cases),
        tolerance=tolerance,
    )


def _snapshots(name: str, arrays: Iterable[ArrayLike]) -> list[Array]:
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
        try:
            y = exact(x, attention=scores[index])[0]
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"samples[{index}]: {error}") from None
        if not np.isfinite(y).all():
            raise ValueError(f"samples[{index}] gives an output that is not finite, even in f32")
        if y.size:
            cases.append(_Sample(x, scores[index], y))
    if not cases:
        raise ValueError("samples is empty; expected at least one input with a step and a row")
    if not any(case.y.any() for case in cases):
        raise ValueError("samples give only zeros as output, so no relative error can be measured")
    return cases


def _error(net: RNN, cases: list[_Sample], label: str) -> float:
    miss = total = 0.0
    for x, attention, y in progress(cases, label):
        expected = y.astype(np.float64)
        miss += np.square(net(x, attention=attention)[0].astype(np.float64) - expected).sum()
        total += np.square(expected).sum()
    return math.sqrt(miss / total)


def _speedup(exact: RNN, narrow: RNN, cases: list[_Sample]) -> float:
    def seconds(net: RNN, case: _Sample) -> float:
        start = time.perf_counter()
        net(case.x, attention=case.attention)
        return time.perf_counter() - start

    totals = np.zeros(2)
    for case in progress(cases[:_TIMED_SAMPLES], "measuring the speed"):
        totals += [min(seconds(net, case) for _ in range(_TIMED_ROUNDS)) for net in (exact, narrow)]
    return float(totals[0] / totals[1])
