from collections.abc import Sequence
from typing import Any

from ..base.targets import Target

ANY_MODE: int
FLUSHING: int
GRADUAL: int

class Step:
    def __init__(self, target: Target, form: tuple[int, ...], table: Any, *_: Any) -> None: ...

class Steps:
    def __init__(self, steps: Sequence[Step]) -> None: ...
