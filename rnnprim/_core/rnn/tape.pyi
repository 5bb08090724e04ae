from typing import Any

from numpy.typing import ArrayLike

class Recording:
    nbytes: int
    def backward(
        self,
        transposed: list[Any],
        dy: ArrayLike | None,
        dstate: Any,
        gives_dx: bool = True,
        x: ArrayLike | None = None,
        by_unit: bool = False,
    ) -> tuple[Any, Any, Any, list[dict[str, Any]]]: ...
