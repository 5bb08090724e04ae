"""Compares rnnprim's results with the reference's.

No fixed tolerance suits every problem: errors grow with depth, and a value beside a rounding tie
or relu's kink may rightly fall on either side. So the reference runs again with its values
shaken by several times what f32 arithmetic can do to them, and its own movement sets the bound.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ._autodiff import Array
from ._case import Case, Tensors, widened
from ._cells import GATES
from ._problem import CFGS, Problem, Settings
from ._rounding import Exact, Quantization
from .reference import Reference

_ROUNDOFF = {"f32": 2.0**-24, "f16": 2.0**-11, "bf16": 2.0**-8}
_MARGIN = 3  # Tolerance over the reference's movement; more would hide faults, less raise alarms.
_SMALL = 32 << 20  # Bytes that a problem may need to run; its results are a sixteenth at most.
_SHOWN = 5  # Wrong elements printed for each tensor.


@dataclass
class _Shaken(Exact):
    """Another rounding, with data pushed up or down before it and weights scaled after it."""

    inner: Exact
    data_noise: float
    weight_noise: float
    rng: np.random.Generator

    def _signs(self, like: Array) -> Array:
        return np.copysign(1.0, self.rng.random(like.shape) - 0.5)

    def _pushed(self, values: Array) -> Array:
        push = self.data_noise * np.abs(values).max(initial=0.0)
        return np.asarray(values + push * self._signs(values))

    def blurred(self, values: Array) -> Array:
        return np.asarray(values * (1 + self.weight_noise * self._signs(values)))

    def weights(self, name: str, values: Array) -> Array:
        return self.blurred(self.inner.weights(name, values))

    def operand(self, values: Array) -> Array:
        return self.inner.operand(self._pushed(values))

    def state(self, values: Array) -> Array:
        return self.inner.state(self._pushed(values))


class _Expectation(NamedTuple):
    values: Tensors
    tolerances: Tensors
    rounding: Exact


class Verdict(NamedTuple):
    """How many elements are wrong, of how many, with a line for each of the first few."""

    errors: int
    total: int
    details: list[str]


def _noise(problem: Problem) -> float:
    """The relative error allowed to one cell step: more for longer f32 sums."""
    s = problem.descriptor
    terms = s.wc + s.sic
    if problem.prop == "BWD_DW":
        terms = max(terms, GATES[problem.cell] * s.dhc, s.t * s.mb)
    return _ROUNDOFF["f32"] * (8 + math.sqrt(terms))


def _largest(values: Array, by_row: bool = False) -> Array:
    axes = (0, 2) if by_row else None
    return np.asarray(np.abs(values).max(axis=axes, keepdims=by_row, initial=0.0))


def _expectation(problem: Problem) -> _Expectation:
    case, noise, s = Case(problem), _noise(problem), problem.descriptor
    net = case.build(Reference)
    values = case.expected(net)
    # The reference does not round the gradients that enter a bf16 product, so it is shaken more.
    coarse = problem.precision == "bf16" and problem.prop == "BWD_DW"
    blur = _ROUNDOFF["bf16"] if coarse else noise / 4
    ties = problem.precision not in ("f32", "f16") and not coarse
    moved = dict.fromkeys(values, np.zeros(()))
    # Opposite pushes, so that one of the two crosses any tie. Narrow rows need more samples.
    for seed in range(1 if min(s.sic, s.slc, s.dhc, s.dic) >= 16 else 4):
        for sign in (1, -1):
            shaken = _Shaken(net.rounding, sign * noise, sign * blur, np.random.default_rng(seed))
            for key, twin in case.expected(replace(net, rounding=shaken), shaken.blurred).items():
                moved[key] = np.maximum(moved[key], _largest(twin - values[key], by_row=ties))
    if ties:  # A crossed tie spoils its own row alone, but may show in any of that row's outputs.
        moved = dict.fromkeys(values, np.max(list(moved.values()), axis=0))
    floor = max(noise, blur)
    tolerances = {key: _MARGIN * moved[key] + floor * _largest(values[key]) for key in values}
    return _Expectation(values, tolerances, net.rounding)


# The reference takes nearly all of the time, and a run's lists repeat the same maths many times.
_recall_small, _recall_large = (lru_cache(count)(_expectation) for count in (256, 1))


def _recall(problem: Problem) -> _Expectation:
    maths = replace(
        problem,
        settings=Settings(),
        prop="BWD_DW" if problem.prop == "BWD_DW" else "FWD_D",
        tag="any",
        trivial_strides=True,
        flags="",
        attr_fpmath="strict" if problem.precision == "f32" else problem.attr_fpmath,
    )
    return (_recall_small if maths._memory < _SMALL else _recall_large)(maths)


def check(problem: Problem) -> Verdict:
    """Run the problem, and compare every element of every result."""
    expectation = _recall(problem)
    errors, total, details = 0, 0, []
    for (kind, layer), got in Case(problem).actual().items():
        expected, tolerance = expectation.values[kind, layer], expectation.tolerances[kind, layer]
        total += expected.size
        if got.shape != expected.shape:
            errors += expected.size
            details.append(f"[{kind}] has shape {got.shape}; expected {expected.shape}")
            continue
        if got.dtype.kind in "iu" and isinstance(expectation.rounding, Quantization):
            expected = expectation.rounding.encode(expected)
            tolerance = np.floor(tolerance * expectation.rounding.data_multiplier)
        elif got.dtype.itemsize == 2:  # Half a unit in the last place; f16 has subnormals.
            tolerance = tolerance + _ROUNDOFF[CFGS[problem.cfg].x] * (np.abs(expected) + 2.0**-14)
        got, tolerance = widened(got), np.broadcast_to(tolerance, got.shape)
        wrong = np.argwhere(~(np.abs(got - expected) <= tolerance))  # NaN is wrong.
        errors += len(wrong)
        for index in map(tuple, wrong[:_SHOWN]):
            if layer is not None:
                shown = (layer, *index)
            elif "ITER" in kind:  # (L*D, N, C) as (L, D, N, C).
                shown = (*divmod(index[0], problem._directions), *index[1:])
            else:
                shown = index
            details.append(
                f"[{kind}][{':'.join(map(str, shown))}] expected:{expected[index]:.9g} "
                f"got:{got[index]:.9g} tolerance:{tolerance[index]:.3g}"
            )
    return Verdict(errors, total, details)
