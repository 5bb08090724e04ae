from typing import Any

from numpy.typing import ArrayLike, NDArray

from ..._network.rnn import RNN

class Stream:
    state: Any
    def __init__(self, network: RNN, batch: int = 1) -> None: ...
    @property
    def network(self) -> RNN: ...
    @property
    def batch(self) -> int: ...
    def __call__(
        self,
        chunk: ArrayLike,
        *,
        attention: ArrayLike | None = None,
        out: NDArray[Any] | None = None,
    ) -> NDArray[Any]: ...
    def step(
        self,
        frame: ArrayLike,
        *,
        attention: ArrayLike | None = None,
        out: NDArray[Any] | None = None,
    ) -> NDArray[Any]: ...
    def reset(self, rows: ArrayLike | None = None) -> None: ...
