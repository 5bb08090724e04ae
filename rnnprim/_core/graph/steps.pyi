from collections.abc import Sequence
from typing import Any

from ..base.targets import Target

ANY_MODE: int
FLUSHING: int
GRADUAL: int

class NativeStep:
    def __init__(self, target: Target, form: tuple[int, ...], table: Any, *_: Any) -> None: ...

class StepList:
    def __init__(self, steps: Sequence[NativeStep]) -> None: ...
