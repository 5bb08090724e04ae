from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from numpy.typing import NDArray

from ..base.targets import Target

DOTS: dict[str, SimpleNamespace]

class Matrix:
    target: Target
    rows: int
    columns: int
    gates: int
    nbytes: int
    has_extremes: bool
    def __init__(
        self,
        target: Target,
        precision: str,
        gates: Iterable[NDArray[Any]],
        *,
        scales: NDArray[Any] | None = None,
        zeros: Any = None,
        multipliers: NDArray[Any] | None = None,
        stacked: bool = False,
        transient: bool = False,
    ) -> None: ...
    @property
    def scales(self) -> NDArray[Any] | None: ...
    @property
    def column_sums(self) -> NDArray[Any]: ...
    def release(self) -> None: ...
    def unpack(self, out: NDArray[Any]) -> None: ...
