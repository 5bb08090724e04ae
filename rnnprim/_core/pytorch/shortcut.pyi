from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ...torch._layers.arguments import Returned
from ...torch._layers.options import ModuleOptions
from ...torch._layers.runner import ModuleRunner
from ..rnn.network import Network
from .in_place import InPlaceStepper

IN_TORCH: int
PER_CALL: int
KEPT: int
IN_PLACE: int
SHORT: str

class WeightStamp:
    def __init__(self, weights: Iterable[Tensor]) -> None: ...
    def matches(self, weights: list[Tensor]) -> bool: ...

class KeptNetwork:
    network: Network
    def __init__(
        self,
        network: Network,
        dtype: torch.dtype,
        weights: list[Tensor],
        trusts: bool,
        compares: bool,
    ) -> None: ...
    def holds(self, weights: list[Tensor], dtype: torch.dtype) -> bool: ...

class ModuleSetup:
    options: ModuleOptions
    stepper: InPlaceStepper | None
    ways: dict[tuple[int, int, bool], int]
    def __init__(
        self,
        module: nn.Module,
        names: Iterable[str],
        options: ModuleOptions,
        stepper: InPlaceStepper | None,
    ) -> None: ...
    def fits(self, attributes: dict[str, object]) -> bool: ...

def forward(
    runner: ModuleRunner, module: nn.Module, input: object, hx: object
) -> Returned | None: ...
