"""Lowers a convolution, or a large product, with the elementwise work and the pool that follow it.

They share one step, so the sums never leave the cache. No bit depends on that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._core.graph.convolution import WAYS, Convolution
from .._core.graph.maps import HELD, OPERATIONS
from .._core.graph.steps import GRADUAL
from .._core.product.matrix import Matrix
from . import maps, products
from .convolutions import Filtering, Taps
from .groups import lower_group, operands_of, stores_of
from .layout import LINE, Buffer, Place, merged, order_of
from .planner import NOWHERE, Scope
from .sizes import Integer, Shape, roughly, same_shape
from .tensor import Tensor, constant
from .views import solid

_FEWEST_SUMS = 1 << 14  # of a product; fewer stay in cache as it is
_FEWEST_ROWS = 48  # at one stride, to repay fetching the weights
_WIDEST = 2048  # longer rows leave the cache before a block of them is done
_Axes = list[int | None]  # for each axis of a tensor, the one that a view of it has there


class Chain(NamedTuple):
    """What one step computes. The `group` may be empty, and reads the sums as `view`."""

    sums: Tensor
    group: list[Tensor]
    view: Tensor
    pool: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        return [self.sums, *self.group, *([] if self.pool is None else [self.pool])]


class _Finish(NamedTuple):
    code: list[int]
    places: list[Place]  # in the shape of the sums
    registers: int


def chained(scope: Scope, groups: Sequence[list[Tensor]]) -> list[list[Tensor] | Chain]:
    """The groups, with each chain in place of its last one."""
    steps: dict[Tensor, list[Tensor] | Chain] = {group[0]: group for group in groups}
    free = {tensor: group for group in groups for tensor in group}
    for sums, *_ in groups:
        if sums.kind in ("convolution", "depthwise") or _is_large_product(sums):
            chain = _chain_of(scope, sums, free)
            if chain.group or sums.kind != "product":
                for tensor in chain.tensors:
                    last = free.pop(tensor)[0]
                    steps[last] = []
                steps[last] = chain
    return [step for step in steps.values() if step]


def _is_large_product(tensor: Tensor) -> bool:
    if tensor.kind != "product" or len(solid(tensor.shape[:-1])) > 3:
        return False
    b = tensor.args[1]
    has_weights = b.is_constant and b.ndim == 2 and 1 < b.shape[1] <= _WIDEST
    return has_weights and roughly(tensor.size) >= _FEWEST_SUMS


def _is_turn(view: Tensor) -> bool:
    """Whether it only reorders axes, or adds or drops those of 1."""
    if view.kind == "reshape":
        return same_shape(solid(view.shape), solid(view.args[0].shape))
    return view.kind == "permute"


def _sole_view(scope: Scope, tensor: Tensor) -> Tensor | None:
    """The one turn of it that anything reads, unless it has to be stored in any case."""
    while tensor not in scope.results and tensor not in scope.result_places:
        readers = scope.readers.get(tensor, [])
        if len(readers) != 1 or not _is_turn(readers[0]):
            return tensor
        tensor = readers[0]
    return None


def _axes_in(view: Tensor, tensor: Tensor) -> _Axes:
    axes = [axis if size != 1 else None for axis, size in enumerate(view.shape)]
    while view is not tensor:
        source = view.args[0]
        if view.kind == "permute":
            axes = [axes[view.params.index(axis)] for axis in range(view.ndim)]
        else:
            kept = (axis for axis in axes if axis is not None)
            axes = [None if size == 1 else next(kept) for size in source.shape]
        view = source
    return axes


def _chain_of(scope: Scope, sums: Tensor, free: dict[Tensor, list[Tensor]]) -> Chain:
    if (view := _sole_view(scope, sums)) is None or not (readers := scope.readers.get(view)):
        return Chain(sums, [], sums, None)
    group = free.get(readers[0], [])
    fits = readers[0].kind == "map" and same_shape(readers[0].shape, view.shape)
    is_narrow = all(each.dtype.itemsize <= 4 for t in group for each in (t, *t.args))
    if not (fits and is_narrow and set(group).issuperset(readers)):
        group, view = [], sums
    result, inside = group[-1] if group else sums, set(group)
    is_sole = all(
        each not in scope.results
        and each not in scope.result_places
        and inside.issuperset(scope.readers.get(each, ()))
        for each in group[:-1]
    )
    if sums.kind != "product" and is_sole and (x := _sole_view(scope, result)) is not None:
        pool, *others = scope.readers.get(x, [x])
        if pool.kind == "pool" and pool in free and not others:
            onwards = _axes_in(x, result)
            axes = [None if axis is None else onwards[axis] for axis in _axes_in(view, sums)]
            if axes == _axes_in(sums, sums):
                return Chain(sums, group, view, pool)
    return Chain(sums, group, view, None)


def _program_of(scope: Scope, chain: Chain, order: Sequence[int]) -> _Finish:
    """`order` has the axes of the sums, from the outermost in memory."""
    sums, group, view, pool = chain
    held = Place(Buffer(HELD, 4, padded=True), 0, view.shape, (0,) * view.ndim)
    if not group and pool is not None:
        return _Finish([], [], 0)
    if not group:
        scope.places[sums] = scope.settle(sums, order)
        return _Finish(maps.copy_code(4), [held, scope.places[sums]], 0)
    axes = _axes_in(view, sums)
    loads = {
        arg: held if arg is view else scope.place(arg).expanded(view.shape)
        for arg in operands_of(group)
    }
    if pool is None:
        inner = [own for axis in order if (own := axes[axis]) is not None]
        stores = stores_of(scope, group, [*(a for a in range(view.ndim) if a not in inner), *inner])
    else:
        stores = {each: [] for each in group} | {group[-1]: [held]}
    code, places, registers = maps.compile_group(group, loads, stores, scope.planner.delicate)
    places = [
        place.laid(sums.shape, tuple(0 if axis is None else place.strides[axis] for axis in axes))
        for place in places
    ]
    return _Finish(code, places, registers)


def lower_chain(scope: Scope, chain: Chain) -> None:
    if chain.sums.kind == "product":
        _lower_product(scope, chain)
        return
    sums, pool, how = chain.sums, chain.pool, chain.sums.params
    x = scope.place(sums.args[0])
    if not (x.has_dense_rows and x.buffer.padded):
        x = scope.copied(x)
    weights: list[Matrix] = []
    if how.way == "depthwise":
        start, pitch = scope.flat(sums.args[1]), sums.args[1].shape[1]
    else:
        bias = constant(np.pad(sums.args[2], [(0, -sums.shape[3] % LINE)]))
        start, pitch = scope.flat(bias), 0
        if how.way == "tiles":
            weights += products.tile_weights(scope, sums.args[1], how.axes[0].number)
        if how.way == "windows" or scope.planner.is_careful:
            weights += products.packed_weights(scope, sums.args[1], how.precision)
    program = _program_of(scope, chain, range(4))
    shape, pooled = sums.shape, Place(NOWHERE, 0, sums.shape, (0, 0, 0, 0))
    if pool is not None:
        scope.places[pool] = pooled = scope.room_for(pool)
        high, wide = pool.params[2]
        shape = shape[0], high * pool.shape[1], wide * pool.shape[2], shape[3]
    places = [x, start.laid(shape, (0, 0, pitch, 1)), pooled, *program.places]
    kind, taps = sums.kind, tuple(axis.number for axis in how.axes)
    name = f"{kind} {x.shape} to {sums.shape} by {'tiles of ' if how.way == 'tiles' else ''}{taps}"
    walk = shape, places, [place.strides for place in places]
    _emit(scope, chain, walk, x.shape, how, weights, program, f"{name} in {how.precision}")


def _lower_product(scope: Scope, chain: Chain) -> None:
    """As a convolution with one tap, over its rows, if its operands lie well for that."""
    (left, right, *addend), shape = chain.sums.args, chain.sums.shape
    lead, addend = shape[:-1], addend or [constant(np.zeros(shape[-1], np.float32))]
    a = scope.place(left).expanded((*lead, left.shape[-1]))
    start = scope.place(addend[0]).expanded(shape)
    order = [axis for axis in order_of(a) if axis < len(lead)]
    runs = merged(lead, [a.strides, start.strides], order)[0]
    is_readable = all(each.has_dense_rows and each.buffer.padded for each in (a, start))
    if not (is_readable and runs and roughly(runs[-1]) >= _FEWEST_ROWS):
        products.lower_product(scope, chain.sums)
        lower_group(scope, chain.group)
        return
    program = _program_of(scope, chain, [*order, len(lead)])
    places = [a, start, Place(NOWHERE, 0, shape, (0,) * len(shape)), *program.places]
    sizes, steps = merged(lead, [place.strides for place in places], order)
    ones = 3 - len(sizes)
    strides = [
        (*[0] * ones, *own, place.strides[-1]) for own, place in zip(steps, places, strict=True)
    ]
    lead, how = (*[1] * ones, *sizes), Filtering("rows", (Taps(), Taps()))
    weights = products.packed_weights(scope, right, chain.sums.params)
    walk, name = ((*lead, shape[-1]), places, strides), products.name_of(chain.sums)
    _emit(scope, chain, walk, (*lead, left.shape[-1]), how, weights, program, name)


def _emit(
    scope: Scope,
    chain: Chain,
    walk: tuple[Shape, Sequence[Place], Sequence[Sequence[Integer]]],
    picture: Shape,
    how: Filtering,
    weights: list[Matrix],
    program: _Finish,
    name: str,
) -> None:
    operation, _, window = ("", None, (1, 1)) if chain.pool is None else chain.pool.params
    numbers = [picture[3]]
    for size, taps, pooled in zip(picture[1:3], how.axes, window, strict=True):
        numbers += size, *taps, pooled
    extras = [word for word, has in (("map", chain.group), ("pool", operation)) if has]
    scope.emit(
        Convolution,
        *walk,
        WAYS[how.way],
        weights,
        program.code,
        program.registers,
        scope.mode_for(chain.tensors[1:]) == GRADUAL,
        OPERATIONS.get(operation),
        numbers=numbers,
        name=", ".join([name, *extras]),
        mode=scope.mode_for([chain.sums], flushes=True),
    )
