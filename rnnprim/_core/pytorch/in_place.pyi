from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...torch._layers.options import ModuleOptions
from ..base.targets import Target

class GradientLedger:
    def close(self) -> list[Tensor]: ...

class InPlaceStepper:
    target: Target
    def __init__(self, target: Target, options: ModuleOptions, order: tuple[int, ...]) -> None: ...
    def forward(
        self, x: Tensor, h: Tensor | None, c: Tensor | None, weights: Sequence[Tensor]
    ) -> tuple[tuple[Tensor, ...], NDArray[np.float32]]: ...
    def backward(
        self,
        saved: Tensor,
        x: Tensor,
        weights: Sequence[Tensor],
        dy: Tensor | None,
        dh: Tensor | None,
        dc: Tensor | None,
        gives_dx: bool,
        gives_dh: bool,
        ledger: GradientLedger | None,
    ) -> list[Tensor | None]: ...
