"""Lays out a product's operands for the GEMM, and packs its right one."""

from __future__ import annotations

import math

import numpy as np

from .._core.graph import layers
from .._core.product.matrix import Matrix
from .._network.packing import pack_parts
from .folding import MAX_FOLDED, value_of
from .layout import LINE, Place, dense, merged, order_of, round_up
from .planner import NOWHERE, Scope
from .tensor import Shape, Tensor

_FEW_ROWS = 24  # up to this many use a computed b too little to repay packing it
_NEAR_FLOATS = 8192  # an a up to this size stays in L1, so it may be read down its columns
_MOST_GROUPS = 1 << 14  # constant matrices of one product that are packed ahead, each by Python
_WIDENED = "f32", "f16"  # the precisions that read a as it is


def _weights(scope: Scope, b: Tensor, precision: str) -> list[Matrix]:
    """Each matrix of a constant, packed once for all plans."""
    target = scope.plan.target
    if (key := (target.name, precision)) not in b.kept:
        padded = b.size // b.shape[-1] * round_up(b.shape[-1], LINE)
        if padded > 4 * MAX_FOLDED or math.prod(b.shape[:-2]) > _MOST_GROUPS:
            raise ValueError(
                f"weights of shape {b.shape} are past the limit of {4 * MAX_FOLDED} elements, or "
                f"of {_MOST_GROUPS} matrices in a narrow precision"
            )
        values, name = np.asarray(value_of(b), np.float32), f"the weights of {scope.origins}"
        b.kept[key] = [
            pack_parts(name, values[index][:, None], [1], precision, target)[0]
            for index in np.ndindex(b.shape[:-2])
        ]
    scope.plan.kept.append(b)
    return list(b.kept[key])


def _pack(scope: Scope, b: Place) -> Place:
    *outer, depth, columns = b.shape
    columns = round_up(columns, scope.plan.granule)
    to = scope.plan.allocate((*outer, 1, layers.packed_floats(depth, columns)))
    strides = [
        [1 if size == 1 else stride for size, stride in zip(b.shape, b.strides, strict=True)],
        to.strides,
    ]
    scope.emit(layers.Pack, b.shape, [b, to], strides, columns, name=f"pack {b.shape}")
    return Place(to.buffer, 0, b.shape, (*to.strides[:-2], 0, 0), packed=True)


def lower_pack(scope: Scope, tensor: Tensor) -> None:
    scope.places[tensor] = _pack(scope, scope.place(tensor.args[0]))


def _result(scope: Scope, tensor: Tensor, order: list[int], columns: int) -> Place:
    """The GEMM writes dense rows of whole granules."""
    if columns == tensor.shape[-1]:
        for home in scope.homes(tensor, dense(NOWHERE, tensor.shape, order)):
            if home.has_dense_rows:
                return scope.fill(home)
    # An odd count of cache lines in long rows keeps a tile's rows off each other's cache sets.
    is_tall = tensor.size > tensor.shape[-1] * LINE and columns % (16 * LINE) == 0
    padded = scope.plan.allocate((*tensor.shape[:-1], columns + LINE * is_tall), order)
    return padded.laid(tensor.shape, padded.strides)


def _left(scope: Scope, a: Place, narrows: bool) -> Place:
    if a.has_dense_rows:
        is_fit = a.buffer.roomy or not narrows or a.shape[-1] % LINE == 0
    else:
        is_fit = not narrows and a.strides[-1] != 0 and math.prod(a.shape[-2:]) <= _NEAR_FLOATS
    if is_fit:
        return a
    order = [*(axis for axis in order_of(a) if axis < len(a.shape) - 1), len(a.shape) - 1]
    return scope.copy(scope.plan.allocate(a.shape, order), a)


def _along_rows(place: Place, shape: Shape) -> list[int]:
    """The strides along the axes of a product's result, but the last."""
    return list(place.expanded((*shape[:-1], place.shape[-1])).strides[:-1])


def lower_product(scope: Scope, tensor: Tensor) -> None:
    left, right, *addend = tensor.args
    shape, depth, narrows = tensor.shape, left.shape[-1], tensor.params not in _WIDENED
    columns = round_up(shape[-1], scope.plan.granule)
    a = _left(scope, scope.place(left), narrows)
    order = order_of(a.expanded((*shape[:-1], depth)))
    order.remove(last := len(shape) - 1)
    scope.places[tensor] = c = _result(scope, tensor, [*order, last], columns)

    weights, row_stride = [], 0
    if right.is_constant and (
        tensor.params != "f32" or math.prod(right.shape[:-2]) <= _MOST_GROUPS
    ):
        weights, b = (
            _weights(scope, right, tensor.params),
            dense(NOWHERE, (*right.shape[:-2], 1, 1)),
        )
    else:
        b = scope.place(right)
        is_plain = not b.packed and b.has_dense_rows and (b.buffer.roomy or columns == shape[-1])
        if is_plain and b.strides[-2] and tensor.size * depth <= _FEW_ROWS * b.size:
            row_stride = b.strides[-2]
        elif not b.packed:
            b = _pack(scope, b)
        b = b.laid((*b.shape[:-2], 1, 1), b.strides)

    start = c
    if addend:
        start = scope.place(addend[0]).expanded(shape)
        if not (start.has_dense_rows and (start.buffer.roomy or columns == shape[-1])):
            start = scope.copy(c, start)

    places = [a, b, c, start]
    along = [_along_rows(place, shape) for place in places]
    sizes, strides = merged(shape, along, order)
    # The GEMM's rows are the longest run that shares one b.
    shared = [axis for axis in range(len(sizes)) if not strides[1][axis]]
    row = max(reversed(shared), key=sizes.__getitem__, default=None)
    for each, end in zip([sizes, *strides], [1, 0, 0, 0, 0], strict=True):
        each.append(end if row is None else each.pop(row))
    for each, step in zip(
        strides, [1 if a.has_dense_rows else a.strides[-1], 0, 1, 1], strict=True
    ):
        each.append(step)
    if narrows:
        places.append(scope.plan.allocate((layers.band_floats(sizes[-1], depth),)))
        strides.append([0] * (len(sizes) + 1))
    settings = depth, weights, row_stride, bool(addend)
    name = f"product {left.shape} by {right.shape} in {tensor.params}"
    scope.emit(layers.Product, [*sizes, columns], places, strides, *settings, name=name)
