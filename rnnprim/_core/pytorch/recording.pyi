from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .transcript import TranscriptWriter
from .watcher import Watcher

_Result = TypeVar("_Result")

FIXED: int
SIZE: int
SCALAR: int
VARYING: int
UNTRACKED: int

class Slot:
    kind: str
    index: int

class TorchOperator:
    overload: Any
    call: Any
    name: Any
    handler: str | None
    roles: dict[int | str, int]
    is_view: bool
    detaches: bool
    mutates: bool

def with_gradients(enabled: bool, function: Callable[..., _Result], *arguments: Any) -> _Result: ...

class RecorderCore:
    operations: list[Any]
    tensors: list[Any]
    roots: list[int]
    flags: list[int]
    numbers: dict[str, list[Any]]
    slots: dict[int, Slot]
    watcher: Watcher
    trains: bool
    has_untracked: bool
    function: str | None
    arguments: Any
    writer: TranscriptWriter | None
    def __init__(
        self,
        watcher: Watcher,
        operators: dict[int, TorchOperator],
        monitored: dict[str, str],
        dtypes: frozenset[torch.dtype],
    ) -> None: ...
    def record(self, function: Any, *arguments: Any) -> Any: ...
    def within(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any: ...
    def add(self, tensor: Tensor, flags: int, root: int = -1) -> Slot: ...
    def flags_of(self, tensor: Slot) -> int: ...
    def slot_of(self, tensor: Any, tracks: bool = False) -> Slot: ...
    def encoded(
        self, op: TorchOperator, args: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[Any, Any, bool, int]: ...
    def write(
        self, op: TorchOperator, encoded: tuple[Any, Any, bool, int], result: Any
    ) -> tuple[Slot, ...]: ...

class FunctionMonitor: ...
