from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

class NamedRunner:
    _names: tuple[str, ...]
    _whole: Any
    def run(
        self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]
    ) -> list[NDArray[Any]]: ...
