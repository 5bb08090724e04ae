from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from ..base.targets import Target

class Ledger:
    def close(self) -> list[Tensor]: ...

class Stepper:
    target: Target
    def __init__(self, target: Target, form: Any, order: tuple[int, ...]) -> None: ...
    def forward(
        self, x: Tensor, h: Tensor | None, c: Tensor | None, weights: Sequence[Tensor]
    ) -> tuple[tuple[Tensor, ...], NDArray[Any]]: ...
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
        ledger: Ledger | None,
    ) -> list[Tensor | None]: ...
