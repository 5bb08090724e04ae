"""Finds the integers behind constant weights that a file stores quantized, to pack them as such."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._runtime.checks import Array
from .folding import KINDS, value_of
from .tensor import F32, VIEWS, Tensor

_MOST_HOPS = 16
MOST_INTEGER_DEPTH = 2**31 // 255**2  # at which the sums of int8 and of int16 stay exact


class Quantized(NamedTuple):
    """The weights are (codes - zeros) * scales. The last two broadcast to the codes' shape."""

    codes: Array  # int8 or uint8
    zeros: Array
    scales: Array


def quantized(x: Tensor, hops: int = _MOST_HOPS) -> Quantized | None:
    """The form of a constant, if it is 8-bit integers that were shifted, scaled and rearranged."""
    operation = x.params if x.kind == "map" else x.kind
    if not hops or operation not in ("convert", "subtract", "multiply", *VIEWS) or x.dtype != F32:
        return None
    first = x.args[0]
    if operation == "convert":
        is_narrow = first.dtype.kind in "iu" and first.dtype.itemsize == 1
        return (
            Quantized(value_of(first), np.zeros((), F32), np.ones((), F32)) if is_narrow else None
        )
    if (x.kind == "map" and first.shape != x.shape) or not (inner := quantized(first, hops - 1)):
        return None
    if operation == "multiply":
        return inner._replace(scales=inner.scales * value_of(x.args[1]))
    if operation == "subtract":
        return inner._replace(zeros=value_of(x.args[1])) if first.params == "convert" else None
    viewed = [
        each.reshape(())
        if index and each.size == 1
        else KINDS[x.kind](x, np.broadcast_to(each, first.shape))
        for index, each in enumerate(inner)
    ]
    return Quantized(*viewed)


def by_columns(x: Tensor) -> Quantized | None:
    """The same for matrices, as int8 codes, if each column has one scale and one whole zero point.

    `zeros` and `scales` then have the shape of the codes without their last axis but one.
    """
    if (found := quantized(x)) is None:
        return None
    codes, columns = found.codes, []
    for each in found.zeros, found.scales:
        whole = np.broadcast_to(each, codes.shape)
        if whole.strides[-2] and (whole != whole[..., :1, :]).any():
            return None
        columns.append(whole[..., 0, :])
    zeros, scales = columns
    if codes.dtype == np.uint8:
        codes, zeros = (codes ^ 128).view(np.int8), zeros - 128
    fits = (np.clip(np.rint(zeros), -128, 127) == zeros).all() and np.isfinite(scales).all()
    return Quantized(codes, zeros.astype(np.int32), scales) if fits else None
