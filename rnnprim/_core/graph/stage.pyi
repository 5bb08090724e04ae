from typing import Any

from .steps import Steps

INSTRUCTIONS: dict[str, int]

class Stage:
    def __init__(self, steps: Steps, *settings: Any) -> None: ...
