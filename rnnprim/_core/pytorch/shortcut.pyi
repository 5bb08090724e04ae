from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

IN_TORCH: int
PACKED_ANEW: int
KEPT: int
IN_PLACE: int
SHORT: str

class Stamp:
    def __init__(self, weights: Iterable[Tensor]) -> None: ...
    def matches(self, weights: list[Tensor]) -> bool: ...

class Kept:
    network: Any
    def __init__(
        self, network: Any, dtype: torch.dtype, weights: list[Tensor], trusts: bool, compares: bool
    ) -> None: ...
    def holds(self, weights: list[Tensor], dtype: torch.dtype) -> bool: ...

class Setup:
    form: Any
    stepper: Any
    ways: dict[tuple[int, int, bool], int]
    def __init__(
        self, module: nn.Module, names: Iterable[str], form: Any, stepper: Any
    ) -> None: ...
    def fits(self, attributes: dict[str, Any]) -> bool: ...

def forward(runner: Any, module: nn.Module, input: Any, hx: Any) -> Any: ...
