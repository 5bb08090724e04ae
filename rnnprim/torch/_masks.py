"""Reads `lengths` and `reset`, for the layers and for `scan`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def check_shape(name: str, tensor: object, shape: Sequence[int]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a Tensor")
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {tuple(shape)}")


def _copy(name: str, value: object) -> Tensor:
    """A copy, since backward may read it after the caller has changed it."""
    if isinstance(value, Tensor):
        return value.clone()
    try:
        return torch.tensor(value.copy() if isinstance(value, np.ndarray) else value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as a tensor: {error}") from None


def read_reset(given: object, shape: Sequence[int]) -> Tensor:
    reset = _copy("reset", given)
    if reset.dtype != torch.bool:
        raise TypeError(f"reset is {reset.dtype}; expected booleans, as from `reset != 0`")
    check_shape("reset", reset, shape)
    return reset


def read_lengths(given: object, steps: int, rows: int, batched: bool) -> Tensor:
    lengths = _copy("lengths", given)
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
        raise TypeError(f"lengths is {lengths.dtype}; expected integers from 0 to {steps}")
    lengths = (lengths if batched or lengths.ndim else lengths[None]).long()
    check_shape("lengths", lengths, (rows,))
    return lengths


def check_lengths(lengths: Tensor | None, steps: int) -> list[int] | None:
    """Gives their values, if there are any to read. A tracer cannot."""
    if lengths is None or lengths.is_meta:
        return None
    for row, length in enumerate(values := lengths.tolist()):
        if not 0 <= length <= steps:
            raise ValueError(f"lengths[{row}] is {length}; expected 0 to {steps}")
    return values
