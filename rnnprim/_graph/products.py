"""Lays out a product's operands for the driver that all products share, and packs a constant."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core.base.targets import Target
from .._core.graph import layers
from .._core.product.matrix import DOTS, Matrix
from .._network.packing import pack_parts
from .._runtime.checks import Array
from .folding import MAX_FOLDED, value_of
from .integers import MOST_INTEGER_DEPTH, by_columns, quantized
from .layout import LINE, Place, dense, merged, order_of
from .planner import NOWHERE, Scope
from .sizes import Shape, roughly, round_up, same
from .tensor import F32, Tensor

_FEW_ROWS = 24  # up to this many use a computed b too little to repay packing it
_FEWEST_INTEGERS = 32  # along the depth, to repay rounding a row for weights that came quantized
_MOST_GROUPS = 1 << 14  # constant matrices of one product that are packed ahead, each by Python


def _precision_for(b: Tensor, precision: str) -> str:
    depth, columns = b.shape[-2:]
    if precision in ("f32", "dots"):
        return "f32"
    return "f32" if (depth < _FEWEST_INTEGERS or columns == 1) and quantized(b) else precision


def packed_weights(scope: Scope, b: Tensor, precision: str) -> list[Matrix]:
    """Each matrix of a constant, packed once for all plans."""
    target, precision = scope.planner.target, _precision_for(b, precision)
    if (key := (target.name, precision)) not in b.kept:
        padded = b.size // b.shape[-1] * round_up(b.shape[-1], LINE)
        if padded > 4 * MAX_FOLDED or math.prod(b.shape[:-2]) > _MOST_GROUPS:
            raise ValueError(
                f"weights of shape {b.shape} are past the limit of {4 * MAX_FOLDED} elements, or "
                f"of {_MOST_GROUPS} matrices in a narrow precision"
            )
        b.kept[key] = list(_packed(b, precision, target, f"the weights of {scope.origins}"))
    scope.planner.constants.append(b)
    return list(b.kept[key])


def tile_weights(scope: Scope, b: Tensor, lines: int) -> list[Matrix]:
    """A matrix for each element of Winograd's tile, from filters of `lines` by 3 taps."""
    target = scope.planner.target
    if (key := (target.name, "tiles")) not in b.kept:
        g = value_of(b).reshape(lines, 3, -1, b.shape[-1])
        with np.errstate(all="ignore"):
            rows = _four_taps(g) if lines == 3 else [g[0]]
            tiles = [each for row in rows for each in _four_taps(row)]
        b.kept[key] = [pack_parts("", each[:, None], [1], "f32", target)[0] for each in tiles]
    scope.planner.constants.append(b)
    return list(b.kept[key])


def _four_taps(g: Array) -> list[Array]:
    """graph/windows.h has the algebra."""
    ends = g[0] + g[2]
    return [g[0], (ends + g[1]) * 0.5, (ends - g[1]) * 0.5, g[2]]


def _packed(b: Tensor, precision: str, target: Target, name: str) -> Iterator[Matrix]:
    if DOTS[precision].scaled and b.shape[-2] <= MOST_INTEGER_DEPTH and (own := by_columns(b)):
        for index in np.ndindex(b.shape[:-2]):
            codes, zeros, scales = (each[index] for each in own)
            if precision == "int8":
                yield Matrix(target, precision, [codes], scales=scales, zeros=zeros)
            else:
                yield Matrix(
                    target, precision, [np.subtract(codes, zeros, dtype=F32)], scales=scales
                )
        return
    values = np.asarray(value_of(b), F32)
    for index in np.ndindex(b.shape[:-2]):
        yield pack_parts(name, values[index][:, None], [1], precision, target)[0]


def _pack(scope: Scope, b: Place) -> Place:
    """A panel has a line for each step of the depth, and may have one more."""
    *outer, depth, columns = b.shape
    to = scope.planner.allocate((*outer, 1, (depth + 1) * round_up(columns, LINE)))
    strides = [
        [1 if size == 1 else stride for size, stride in zip(b.shape, b.strides, strict=True)],
        to.strides,
    ]
    scope.emit(layers.Pack, b.shape, [b, to], strides, name=f"pack {b.shape}")
    return Place(to.buffer, 0, b.shape, (*to.strides[:-2], 0, 0), packed=True)


def lower_pack(scope: Scope, tensor: Tensor) -> None:
    scope.places[tensor] = _pack(scope, scope.place(tensor.args[0]))


def _result(scope: Scope, tensor: Tensor, order: list[int], columns: Any) -> Place:
    """Dense rows, with room for this many columns."""
    if same(columns, tensor.shape[-1]):
        for destination in scope.destinations(tensor, dense(NOWHERE, tensor.shape, order)):
            if destination.has_dense_rows:
                return scope.fill(destination)
    # An odd count of cache lines in long rows keeps a tile's rows off each other's cache sets.
    if (
        type(columns) is int
        and columns % (16 * LINE) == 0
        and roughly(tensor.size) > columns * LINE
    ):
        columns += LINE
    padded = scope.planner.allocate((*tensor.shape[:-1], columns), order)
    return padded.laid(tensor.shape, padded.strides)


def _along_rows(place: Place, shape: Shape) -> list[Any]:
    """The strides along the axes of a product's result, but the last."""
    return list(place.expanded((*shape[:-1], place.shape[-1])).strides[:-1])


def _column_stride(place: Place) -> Any:
    return 1 if place.shape[-1] == 1 else place.strides[-1]


def _right(scope: Scope, tensor: Tensor) -> tuple[Place, list[Matrix], bool]:
    """Where b is, its packed matrices if it is a constant, and whether to sum by dots."""
    right = tensor.args[1]
    precision, columns = _precision_for(right, tensor.params), right.shape[-1]
    has_dots = tensor.params == "dots" or (right.is_constant and precision == "f32")
    has_dots = has_dots and columns == 1
    if has_dots or not right.is_constant:
        return scope.place(right), [], has_dots
    if precision == "f32" and math.prod(right.shape[:-2]) > _MOST_GROUPS:
        return scope.place(right), [], False
    numbers = dense(NOWHERE, (*right.shape[:-2], 1, 1)).strides
    weights = packed_weights(scope, right, precision)
    return Place(NOWHERE, 0, right.shape, numbers, True), weights, False


def lower_product(scope: Scope, tensor: Tensor) -> None:
    (left, _, *addend), shape = tensor.args, tensor.shape
    a, (b, weights, has_dots) = scope.place(left), _right(scope, tensor)
    order = order_of(a.expanded((*shape[:-1], a.shape[-1])))
    order.remove(last := len(shape) - 1)
    if not (b.packed or has_dots) and _is_reread(a, b, shape, order):
        b = _pack(scope, b)
    # The GEMM writes whole granules, and the driver would take a ragged end through scratch.
    columns = round_up(shape[-1], scope.planner.granule) if b.packed else shape[-1]
    scope.places[tensor] = c = _result(scope, tensor, [*order, last], columns)
    start = c
    if addend:
        start = scope.place(addend[0]).expanded(shape)
        is_readable = same(columns, shape[-1]) or (start.has_dense_rows and start.buffer.padded)
        start = start if is_readable else scope.copy(c, start)

    places = [a, b.laid((*b.shape[:-2], 1, 1), b.strides), c, start]
    sizes, strides = merged(shape, [_along_rows(place, shape) for place in places], order)
    # The GEMM's rows are the longest run that shares one b.
    shared = [axis for axis in range(len(sizes)) if not strides[1][axis]]
    row = max(reversed(shared), key=lambda axis: roughly(sizes[axis]), default=None)
    for each, end in zip([sizes, *strides], [1, 0, 0, 0, 0], strict=True):
        each.append(end if row is None else each.pop(row))
    for each, place in zip(strides, [a, b, c, start], strict=True):
        each.append(_column_stride(place))
    scope.emit(
        layers.ProductStep,
        [*sizes, columns],
        places,
        strides,
        weights,
        b.packed,
        has_dots,
        bool(addend),
        numbers=[a.shape[-1], 4 * (1 if b.shape[-2] == 1 else b.strides[-2])],
        name=name_of(tensor),
        mode=scope.mode_for([tensor], flushes=True),
    )


def name_of(product: Tensor) -> str:
    a, b = product.args[:2]
    return f"product {a.shape} by {b.shape} in {product.params.replace('dots', 'f32')}"


def _is_reread(a: Place, b: Place, shape: Shape, order: list[int]) -> bool:
    """Whether one b meets several runs of many rows, for each of which the driver would pack it."""
    matrices = b.laid((*b.shape[:-2], 1, 1), b.strides)
    sizes, (_, steps) = merged(shape, [_along_rows(a, shape), _along_rows(matrices, shape)], order)
    shared = [roughly(size) for size, step in zip(sizes, steps, strict=True) if not step]
    return len(shared) > 1 and math.prod(shared) > _FEW_ROWS
