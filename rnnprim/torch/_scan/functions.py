"""Functions for which PyTorch has no decomposition that can be traced, in its simpler ones.

They take the place of PyTorch's above autograd, which therefore finds their derivatives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:  # it depends on the values
        return functional.one_hot(tensor)
    classes = torch.arange(num_classes)
    return (functional.embedding(tensor, classes[:, None]) == classes).long()  # this checks them


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    halves = torch.unflatten(functional.linear(input2, weight.flatten(0, 1)), -1, weight.shape[:2])
    y = (halves * input1[..., None, :]).sum(-1)
    return y if bias is None else y + bias


def _conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    stride, padding, dilation = (
        each[0] if isinstance(each, tuple | list) else each for each in (stride, padding, dilation)
    )
    span = dilation * (weight.shape[2] - 1)
    named = {"same": (span // 2, span - span // 2), "valid": (0, 0)}
    x = functional.pad(input, named.get(padding, (padding, padding)))
    starts, count = range(0, span + 1, dilation), x.shape[-1] - span
    windows = torch.stack([x.narrow(-1, start, count)[..., ::stride] for start in starts], -1)
    windows = torch.unflatten(windows, -3, (groups, weight.shape[1]))
    if weight.shape[:2] == (groups, 1):  # a product for each channel would be too small to pay
        y = (windows.squeeze(-3) * weight).sum(-1)
    else:
        filters = torch.unflatten(weight, 0, (groups, -1))
        y = torch.einsum("...gclk,gock->...gol", windows, filters).flatten(-3, -2)
    return (y if bias is None else y + bias[:, None]).contiguous()


FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    functional.one_hot: _one_hot,
    functional.bilinear: _bilinear,
    functional.conv1d: _conv1d,
}
