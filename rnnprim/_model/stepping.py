"""A Loop whose shapes change from step to step. Python drives it, and each step is a call of one
`Function`, whose few plans serve all those shapes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._core.base import targets
from .._graph import Function, Tensor, call, constant
from .._runtime.checks import Array
from .._runtime.isas import using
from .limits import MAX_ELEMENTS, Allowance, settled
from .scope import Body, Value, ValueScope
from .sequences import Ragged, TensorSequence

_MOST_KEPT = 16  # drivers of one node, which differ in the constants that their bodies read
_REPLACED, _UNCHANGED = -1, -2  # what a step does to a state, if it does not append along an axis


def run_by_steps(
    scope: ValueScope,
    body: Body,
    start: Sequence[Value],
    states: Sequence[Value],
    cache: dict[Any, Any],
) -> list[Value]:
    """The last states and the stacked outputs. `start` has the most steps, and the condition."""
    values = {name: scope.values[name] for name in sorted(body.captured)}
    values |= {body.inputs[2 + k]: states[k] for k in body.passed_through}
    fixed = {name: constant(x) for name, x in values.items() if _is_constant(x)}
    fed = {name: x for name, x in values.items() if name not in fixed}
    moving = [k for k in range(len(states)) if k not in body.passed_through]
    given = [*(states[k] for k in moving), *fed.values()]
    forms = tuple((isinstance(x, TensorSequence), x.dtype) for x in given)
    key = (*fixed, *(x.serial for x in fixed.values()), *forms)
    if (driver := cache.get(key)) is None:
        if len(cache) >= _MOST_KEPT:
            cache.clear()
        driver = cache[key] = _Driver(body, scope.allowance, fixed, moving, list(fed), forms)
    results = iter(call(driver, [*start, *_flat(given)]))
    finals = dict(zip(moving, _values(results, forms[: len(moving)]), strict=True))
    return [*(finals.get(k, state) for k, state in enumerate(states)), *results]


def _is_constant(x: Value) -> bool:
    return x.is_constant if type(x) is Tensor else not isinstance(x, TensorSequence)


def _flat(values: Sequence[Value]) -> list[Tensor]:
    ragged = [x.ragged() if isinstance(x, TensorSequence) else x for x in values]
    parts = [(x.elements, x.table) if isinstance(x, Ragged) else [x] for x in ragged]
    return [constant(part) for each in parts for part in each]


def _values(tensors: Iterator[Tensor], forms: Sequence[tuple[bool, Any]]) -> list[Any]:
    return [
        Ragged(next(tensors), next(tensors)) if is_list else next(tensors) for is_list, _ in forms
    ]


class _Driver:
    def __init__(
        self,
        body: Body,
        allowance: Allowance,
        fixed: dict[str, Tensor],
        moving: list[int],
        fed: list[str],
        forms: Sequence[tuple[bool, Any]],
    ) -> None:
        dtypes = [[dtype, np.int64] if is_list else [dtype] for is_list, dtype in forms]
        self._carried = carried = sum(map(len, dtypes[: len(moving)]))
        self._body, target, size = body, targets.active(), allowance.given_bytes

        def trace(step: Tensor, *inputs: Tensor) -> list[Any]:
            names = [*(body.inputs[2 + k] for k in moving), *fed]
            values = {name: settled(x) for name, x in fixed.items()}
            values |= zip(names, _values(iter(inputs), forms), strict=True)
            states = [values[name] for name in body.inputs[2:]]
            with using(target), np.errstate(all="ignore"):
                going, *results = ValueScope(Allowance(size), values).turn(body, step, states)
            new = _flat([results[k] for k in moving])
            changes = [_change(*pair) for pair in zip(inputs[:carried], new, strict=True)]
            kinds = np.array([kind for kind, _ in changes], np.int64)
            return [going, kinds, *(x for _, x in changes), *results[len(states) :]]

        types = [np.int64, *(dtype for each in dtypes for dtype in each)]
        self._function = Function(
            trace, {f"#{index}": each for index, each in enumerate(types)}, target
        )

    def __call__(self, arrays: list[Array]) -> list[Array]:
        most, going, *rest = arrays
        states, fed = [_Growing(x) for x in rest[: self._carried]], rest[self._carried :]
        stacks = [_Growing(empty) for empty in self._body.empty_stacks()]
        step = 0
        while going and step < most:
            values = [np.array(step), *[state.value for state in states], *fed]
            going, kinds, *results = self._function(values)
            for state, kind, result in zip(states, kinds.tolist(), results, strict=False):
                state.change(kind, result)
            for stack, row in zip(stacks, results[len(states) :], strict=True):
                if step and row.shape != stack.value.shape[1:]:
                    shapes = f"{stack.value.shape[1:]} to {row.shape}"
                    raise ValueError(f"an output of a loop changes its shape from {shapes}")
                stack.change(0 if step else _REPLACED, row[None])
            step += 1
        return [each.value for each in states + stacks]


def _change(old: Tensor, new: Tensor) -> tuple[int, Any]:
    """What a step does to a state, and the array that it does that with."""
    new = new.astype(old.dtype)
    if new is old:
        return _UNCHANGED, np.zeros(0, old.dtype)
    if new.kind == "concat" and new.args[0] is old:
        return new.params, np.concatenate(new.args[1:], new.params)
    return _REPLACED, new


class _Growing:
    """An array that may grow. Its room doubles, so that all the steps together take linear time."""

    def __init__(self, value: Array) -> None:
        self.value = self._room = value
        self._axis = _REPLACED

    def change(self, axis: int, new: Array) -> None:
        if axis == _REPLACED:
            self.value, self._room, self._axis = new, new, axis
        elif axis != _UNCHANGED:
            before, length = (slice(None),) * axis, self.value.shape[axis]
            total = length + new.shape[axis]
            if axis != self._axis or total > self._room.shape[axis]:
                if self.value.size + new.size > MAX_ELEMENTS // 4:
                    raise ValueError(
                        f"a value grows past the limit of {MAX_ELEMENTS // 4} elements"
                    )
                shape = *new.shape[:axis], 2 * total, *new.shape[axis + 1 :]
                self._room, self._axis = np.empty(shape, new.dtype), axis
                self._room[(*before, slice(length))] = self.value
            self._room[(*before, slice(length, total))] = new
            self.value = self._room[(*before, slice(total))]
