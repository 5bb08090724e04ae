from collections.abc import Callable
from types import CodeType
from typing import Any

class Routine:
    def __init__(
        self,
        code: CodeType,
        actions: tuple[tuple[str, int, Any] | None, ...] | None,
        depths: tuple[int, ...] | None,
        on_entry: str | None,
        arguments: int,
        variables: int,
    ) -> None: ...

class Watcher:
    paused: int
    runs_script: bool
    constructing: type | None
    memoized: set[CodeType]
    fresh: dict[int, Any]
    def __init__(
        self, routines: dict[int, Routine], harmless: dict[int, Any], ignored: type
    ) -> None: ...
    def watch(self, function: Callable[..., Any], *arguments: Any) -> Any: ...
