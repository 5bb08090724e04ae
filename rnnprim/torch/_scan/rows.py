"""Checks that a step keeps the rows of a batch apart, by following each element to its row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._graph import Tensor, ancestors, constant
from ..._graph.folding import value_of
from ..._graph.tensor import F32, VIEWS, node
from .recorder import UntraceableError


def check_rows(inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Row i of each result must read no other row of the inputs than i.

    A tensor's labels give the row that each element comes from, or NaN if it comes from none.
    """
    labels = {tensor: _own_rows(tensor) for tensor in inputs}
    for tensor in ancestors(results):
        if any(arg in labels for arg in tensor.args):
            args = [labels.get(a, np.broadcast_to(np.float32("nan"), a.shape)) for a in tensor.args]
            labels[tensor] = np.broadcast_to(_labels(tensor, args), tensor.shape)
    for tensor in results:
        if tensor in labels:
            _common(tensor, np.stack([labels[tensor], _own_rows(tensor)]), 0)


def _own_rows(tensor: Tensor) -> Any:
    rows = np.arange(len(tensor), dtype=F32).reshape(-1, *[1] * (tensor.ndim - 1))
    return np.broadcast_to(rows, tensor.shape)


def _common(tensor: Tensor, labels: Any, axis: Any) -> Any:
    low, high = (f.reduce(labels, axis, initial=np.nan) for f in (np.fmin, np.fmax))
    if (low < high).any():
        raise UntraceableError(f"the cell mixes the rows of a batch, in aten::{tensor.origin}")
    return low


def _labels(tensor: Tensor, args: list[Any]) -> Any:
    if tensor.kind in VIEWS or tensor.kind == "concat":
        return value_of(node(tensor.kind, tensor.params, [*map(constant, args)], tensor.shape, F32))
    if tensor.kind == "reduce":
        return _common(tensor, args[0], -1)
    if tensor.kind == "product":
        args[:2] = (
            _common(tensor, args[0], -1)[..., None],
            _common(tensor, args[1], -2)[..., None, :],
        )
    if tensor.kind == "scatter":  # any update may land anywhere
        args[1:] = _common(tensor, args[1], 0), _common(tensor, args[2], 0)
    if tensor.kind == "take":
        args = [_common(tensor, args[0], 0), args[1][(..., *[None] * (args[0].ndim - 1))]]
    return _common(tensor, np.stack(np.broadcast_arrays(*args)), 0)
