"""Packs a layer's weights for the kernels, and reads them back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._core.base.arrays import DTYPES
from .._core.base.targets import Target
from .._core.product.matrix import DOTS, Matrix
from .._core.product.reorder import find_largest
from .._runtime.checks import Array, floats
from .quantization import channel_norms, dynamic_multipliers, norm_multipliers
from .settings import LayerPrecision, Settings, precision_of
from .weights import LayerWeights

MATRICES = ("weights_layer", "weights_iter", "weights_projection")
STORED_TYPES = {name: DTYPES[dot.type] for name, dot in DOTS.items()}

Matrices = tuple[Matrix, Matrix, Matrix | None, Matrix | None]  # input, recurrent, late, projection


class PackedCell(NamedTuple):
    """One direction of one layer."""

    matrices: Matrices
    bias: Array | None
    peephole: Array | None


def largest_magnitudes(name: str, weights: Array, precision: str) -> Array:
    """Of each output channel of (inputs, gates, units) weights, if the precision can hold them."""
    largest = find_largest(weights)
    peak = float(largest.max())
    if not np.isfinite(peak):
        raise ValueError(f"{name} holds {peak}; {precision} needs finite weights")
    if peak >= (DOTS[precision].overflow or np.inf):
        raise ValueError(
            f"{name} holds a weight of magnitude {peak:g}, which overflows {precision}"
        )
    return largest


def pack_parts(
    name: str,
    weights: Array,
    parts: Sequence[int],
    precision: str,
    target: Target,
    *,
    multipliers: Array | None = None,
    scales: Array | None = None,
) -> list[Matrix]:
    """Packs (inputs, gates, units) weights, as one matrix for each part's count of gates.

    In a scaled precision, weights with `scales` are integers already. Others are quantized with
    `multipliers`, by default those that fill each channel's range. Both are (gates, units).
    """
    dot = DOTS[precision]
    if 0 < dot.max_depth < len(weights):
        raise ValueError(
            f"{name} has {len(weights)} inputs; {precision} takes at most {dot.max_depth}"
        )
    if scales is not None:
        multipliers = None
        if dot.max_norm:
            weights = floats(name, weights)
            if (norm := channel_norms(weights).max()) > dot.max_norm:
                raise ValueError(
                    f"{name} has an output channel of norm {norm:.0f}; sums in {precision} need "
                    f"at most {dot.max_norm}"
                )
    elif dot.max_norm:
        weights = floats(name, weights)
        largest = largest_magnitudes(name, weights, precision)
        factors = norm_multipliers(weights, largest, dot.max_norm)
        weights *= factors
        scales = np.float32(1) / factors
    elif STORED_TYPES[precision] != np.float32:
        if weights.itemsize == 1:
            weights = floats(name, weights)
        if dot.scaled:
            if multipliers is None:
                multipliers = dynamic_multipliers(largest_magnitudes(name, weights, precision))
            scales = np.float32(1) / multipliers
    matrices, first = [], 0
    for count in parts:
        part = slice(first, first := first + count)
        matrices.append(
            Matrix(
                target,
                precision,
                weights[:, part].swapaxes(0, 1),
                scales=None if scales is None else scales[part],
                multipliers=None if multipliers is None else multipliers[part],
            )
        )
    if any(matrix.has_extremes for matrix in matrices):
        largest_magnitudes(name, weights, precision)  # raises, unless the precision holds them
    return matrices


def unpack_parts(matrices: Sequence[Matrix], out: Array) -> Array | None:
    """Writes the stored values to `out`, (inputs, gates, units), and returns any scales."""
    values = np.empty(out.shape, np.float32) if out.dtype == np.int16 else out
    first = 0
    for matrix in matrices:
        matrix.unpack(values[:, first : (first := first + matrix.gates)])
    if values is not out:  # the kernels have no views of int16
        out[...] = values
    scales = [scales for matrix in matrices if (scales := matrix.scales) is not None]
    return np.concatenate(scales) if scales else None


def pack_layer(
    settings: Settings, layer: int, weights: LayerWeights, precision: LayerPrecision, target: Target
) -> list[PackedCell]:
    """A cell for each direction. An entry "NAME.scales" says that NAME is integer already."""
    fixed = settings.quantization

    def pack(name: str, direction: int, *parts: int) -> list[Matrix]:
        values, scales = weights[name][direction], weights.get(f"{name}.scales")
        multipliers = fixed.weights_multipliers if fixed else None
        if name == "weights_projection":
            values, multipliers = values[:, None], fixed.projection_multipliers if fixed else None
        return pack_parts(
            f"{name}[{layer}]",
            values,
            [count for count in parts if count],
            precision_of(name, precision),
            target,
            multipliers=multipliers,
            scales=None if scales is None else scales[direction],
        )

    def vectors(name: str, direction: int) -> Array | None:
        if name not in weights:
            return None
        values = floats(name, weights[name][direction])
        narrow = [each for each in precision if STORED_TYPES[each] != np.float32]
        if narrow and not np.isfinite(values).all():
            raise ValueError(f"{name}[{layer}] is not finite; {narrow[0]} needs finite weights")
        return values

    cells = []
    for d in range(settings.directions):
        (input_,) = pack("weights_layer", d, settings.gates)
        early = settings.early_gates
        recurrent, *late = pack("weights_iter", d, early, settings.gates - early)
        projection = pack("weights_projection", d, 1) if "weights_projection" in weights else []
        matrices = input_, recurrent, next(iter(late), None), next(iter(projection), None)
        cells.append(PackedCell(matrices, vectors("bias", d), vectors("weights_peephole", d)))
    return cells


def _parts(cell: PackedCell, name: str) -> list[Matrix]:
    input_, recurrent, late, projection = cell.matrices
    groups: list[list[Matrix | None]] = [[input_], [recurrent, late], [projection]]
    parts = groups[MATRICES.index(name)]
    return [matrix for matrix in parts if matrix is not None]


def unpack_layer(
    cells: Sequence[PackedCell], precision: LayerPrecision | None = None
) -> LayerWeights:
    """The weight arguments as f32 or, given the layer's precision, as they are stored."""
    weights: LayerWeights = {}
    for name in MATRICES:
        if not (parts := _parts(cells[0], name)):
            continue
        shape = len(cells), parts[0].rows, sum(part.gates for part in parts), parts[0].columns
        values = np.empty(
            shape, STORED_TYPES[precision_of(name, precision) if precision else "f32"]
        )
        unpacked = [unpack_parts(_parts(cell, name), values[d]) for d, cell in enumerate(cells)]
        if scales := [scales for scales in unpacked if scales is not None]:
            if precision:
                weights[f"{name}.scales"] = np.stack(scales)
            else:
                values *= np.stack(scales)[:, None]
        weights[name] = values[:, :, 0] if name == "weights_projection" else values
    for name, rows in (
        ("bias", [cell.bias for cell in cells if cell.bias is not None]),
        ("weights_peephole", [cell.peephole for cell in cells if cell.peephole is not None]),
    ):
        if rows:
            weights[name] = np.stack(rows)
    return weights


def repacking(
    cells: list[PackedCell], old: LayerPrecision, new: LayerPrecision
) -> LayerWeights | list[PackedCell]:
    """What takes a layer to another precision. A matrix that keeps its own is not rounded again."""
    if old == new:
        return cells
    weights = unpack_layer(cells)
    kept = [name for name in MATRICES if precision_of(name, old) == precision_of(name, new)]
    if any(DOTS[precision_of(name, old)].scaled for name in kept):
        stored = unpack_layer(cells, old)
        weights |= {key: array for key, array in stored.items() if key.split(".")[0] in kept}
    return weights


def transposed(matrix: Matrix, precision: str) -> Matrix:
    """The matrix that takes the gradient of this one's product back to its left operand."""
    values = np.empty((matrix.rows, matrix.gates, matrix.columns), np.float32)
    matrix.unpack(values)
    return Matrix(matrix.target, precision, values.transpose(1, 2, 0), stacked=True)
