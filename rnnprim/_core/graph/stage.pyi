from typing import Any

from .steps import StepList

INSTRUCTIONS: dict[str, int]

class Stage:
    def __init__(self, steps: StepList, *settings: Any) -> None: ...
