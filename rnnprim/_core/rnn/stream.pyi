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
        rows: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        attention: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        out: NDArray[Any] | None = None,
    ) -> NDArray[Any]: ...
    def step(
        self,
        frame: ArrayLike,
        *,
        rows: ArrayLike | None = None,
        attention: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        out: NDArray[Any] | None = None,
    ) -> NDArray[Any]: ...
    def take(self, rows: ArrayLike) -> Stream: ...
    def reset(self, rows: ArrayLike | None = None) -> None: ...
