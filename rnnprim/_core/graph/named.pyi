from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

class NamedRunner:
    _names: tuple[str, ...]
    _whole: Any
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[NDArray[Any]]: ...

def fed_array(value: Any, name: str, dtype: Any) -> NDArray[Any]: ...
