"""Gives the results of a group of elementwise tensors their places, and makes its step."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from . import maps
from .layout import Place, dense, order_of
from .planner import NOWHERE, Scope
from .primitives import elementwise
from .tensor import F32, Tensor, count_uses, placeholder


def operands_of(group: Sequence[Tensor]) -> list[Tensor]:
    inside = set(group)
    return [arg for arg in count_uses(group) if arg not in inside]


def stores_of(
    scope: Scope, group: Sequence[Tensor], order: Sequence[int] | None
) -> dict[Tensor, list[Place]]:
    """Where each tensor is written. Those that need room get it with their axes in this order."""
    inside, like, stores = set(group), dense(NOWHERE, group[0].shape, order), {}
    for tensor in group:
        destinations = [scope.fill(each) for each in scope.destinations(tensor, like)]
        suited = [each for each in destinations if each.inner_axis == like.inner_axis]
        is_wanted = tensor in scope.results or not inside.issuperset(scope.readers.get(tensor, ()))
        if is_wanted and not suited and (not destinations or scope.is_read(tensor, inside)):
            destinations.append(scope.room_for(tensor, order))
        stores[tensor] = destinations
        if destinations:
            scope.places[tensor] = (suited or destinations)[-1]
    return stores


def lower_group(scope: Scope, group: list[Tensor]) -> None:
    """The results take the layout of the widest operand."""
    loads = {arg: scope.place(arg).expanded(group[0].shape) for arg in operands_of(group)}
    widest = loads[min(loads, key=lambda arg: (loads[arg].repeats, arg.is_constant))]
    _emit(
        scope, group, loads, stores_of(scope, group, None if widest.repeats else order_of(widest))
    )


def _emit(
    scope: Scope,
    group: list[Tensor],
    loads: Mapping[Tensor, Place],
    stores: Mapping[Tensor, list[Place]],
) -> None:
    program = maps.compile_group(group, loads, stores, scope.planner.delicate)
    scope.emit_map(*program, scope.mode_for(group))


def lower_pool(scope: Scope, pool: Tensor) -> None:
    """One that no convolution's step takes along is a vector program over its taps."""
    (operation, start, window), x = pool.params, scope.place(pool.args[0])
    strides = x.strides[0], window[0] * x.strides[1], window[1] * x.strides[2], x.strides[3]
    loads, group = {start: scope.place(start).expanded(pool.shape)}, [start]
    for line, column in itertools.product(*map(range, window)):
        tap = placeholder("#tap", pool.shape)
        loads[tap] = x.laid(pool.shape, strides, line * x.strides[1] + column * x.strides[2])
        group.append(elementwise(operation, F32, group[-1], tap))
    scope.places[pool] = to = scope.settle(pool, order_of(x))
    stores: dict[Tensor, list[Place]] = {each: [] for each in group} | {group[-1]: [to]}
    _emit(scope, group[1:], loads, stores)
