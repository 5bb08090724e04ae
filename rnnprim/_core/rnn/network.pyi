from typing import Any

from numpy.typing import ArrayLike, NDArray

from ..._network.settings import Settings

class Network:
    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        attention: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        out: NDArray[Any] | None = None,
    ) -> tuple[NDArray[Any], Any]: ...
    def final_state(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        attention: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> Any: ...
    def trace(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        attention: ArrayLike | None = None,
        reset: ArrayLike | None = None,
    ) -> list[dict[str, NDArray[Any]]]: ...
    def _set_up(self, settings: Settings, layers: list[Any]) -> None: ...
    def _run(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        attention: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        out: NDArray[Any] | None = None,
        trains: bool = False,
        packed: bool = False,
        keeps_x: bool = True,
    ) -> tuple[NDArray[Any], Any, Any]: ...
