from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from .stage import Stage
from .steps import NativeStep

class Program:
    plan: Any
    def __init__(
        self,
        plan: Any,
        stages: Sequence[Stage],
        steps: Sequence[NativeStep],
        table: NDArray[Any],
        registers: NDArray[Any],
        outputs: Sequence[tuple[Any, NDArray[Any]]] | None,
    ) -> None: ...
    def admits(self, seen: list[bytes]) -> bool: ...
    def run(
        self, arrays: list[NDArray[Any]], seen: list[bytes], times: NDArray[Any] | None = None
    ) -> list[NDArray[Any]] | None: ...

def dense_array(value: Any, name: str, dtype: Any) -> NDArray[Any]: ...

class Runner:
    _programs: tuple[Program, ...]
    threads: int
    def __init__(self, names: list[str], dtypes: list[Any]) -> None: ...
    def __call__(self, arrays: Sequence[Any]) -> list[NDArray[Any]]: ...
    def _read(self, arrays: Sequence[Any]) -> list[NDArray[Any]]: ...
    def _own_program(self, arrays: list[NDArray[Any]]) -> tuple[Program, list[bytes]]: ...
