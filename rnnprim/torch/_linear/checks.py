"""Says what is wrong with the arguments of a linear recurrence. `torch.compile` traces all this."""

from __future__ import annotations

import numbers
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64


def flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if not isinstance(value, (int, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name} is a {type(value).__name__}; expected True or False")
    return bool(value)


def number(name: str, value: float) -> float:
    if type(value) is not float and (
        isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymFloat))
    ):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a number or None")
    if not -3.4e38 < value < 3.4e38:
        raise ValueError(f"{name} is {value}; expected a number that is finite in float32")
    return float(value)


def _dense_floats(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.dtype not in _DTYPES:
        raise TypeError(
            f"{name} has type {tensor.dtype}; expected float32, bfloat16, float16 or float64"
        )
    if tensor.device.type != "cpu":
        raise ValueError(f"{name} is on {tensor.device}; expected a tensor on the CPU")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse, nested or opaque; expected a dense tensor")
    return tensor


def _check(name: str, given: object, sizes: dict[str, int], *forms: str) -> None:
    """The tensor has one of these lists of axes. Those that are new to `sizes` are added."""
    tensor = _dense_floats(name, given)
    for form in forms:
        axes = form.split()
        if len(axes) == tensor.ndim:
            found = dict(zip(axes, tensor.shape, strict=True))
            if all(sizes[axis] == found[axis] for axis in axes if axis in sizes):
                sizes.update(found)
                return
    expected = " or ".join(_spelled(form.split(), sizes) for form in forms)
    raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {expected}")


def _spelled(axes: list[str], sizes: Mapping[str, int]) -> str:
    names, values = ", ".join(axes), ", ".join(str(sizes.get(axis, axis)) for axis in axes)
    return f"({names})" if names == values else f"({names}) = ({values})"


def _check_shared(name: str, count: int, what: str, among: int, whose: str) -> None:
    if count != among and (count == 0 or among % count):
        raise ValueError(f"{name} has {count} {what}; expected a divisor of {whose}, {among}")


def check_scan(*tensors: Tensor | None) -> None:
    u, delta, A, B, C, D, z, bias, state = tensors
    sizes: dict[str, int] = {}
    _check("u", u, sizes, "N channels T")
    _check("delta", delta, sizes, "N channels T")
    _check("A", A, sizes, "channels S")
    for name, factor in ("B", B), ("C", C):
        _check(name, factor, sizes, "N S T", "N groups S T", "channels S")
        _check_shared(name, sizes.pop("groups", 1), "groups", sizes["channels"], "the channels")
    for name, tensor, form in (
        ("D", D, "channels"),
        ("z", z, "N channels T"),
        ("delta_bias", bias, "channels"),
        ("initial_state", state, "N channels S"),
    ):
        if tensor is not None:
            _check(name, tensor, sizes, form)


def check_attention(*tensors: Tensor | None) -> None:
    q, k, v, decay, beta, state = tensors
    sizes: dict[str, int] = {}
    _check("q", q, sizes, "N T heads dk")
    q_heads = sizes.pop("heads")
    _check("k", k, sizes, "N T heads dk")
    _check("v", v, sizes, "N T H dv")
    for name, heads in ("q", q_heads), ("k", sizes["heads"]):
        _check_shared(name, heads, "heads", sizes["H"], "v's heads")
    if decay is not None:
        _check("decay", decay, sizes, "N T H", "N T H dk")
    if beta is not None:
        _check("beta", beta, sizes, "N T H")
    if state is not None:
        _check("initial_state", state, sizes, "N H dk dv")
