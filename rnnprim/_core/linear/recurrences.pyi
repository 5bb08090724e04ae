from collections.abc import Sequence

from ..._runtime.checks import Array

_Arrays = tuple[Array | None, ...]

CHECKPOINT_STEPS: int

def scan(arrays: _Arrays, softplus: float | None, trains: bool) -> list[Array] | None: ...
def attention(arrays: _Arrays, scale: float | None, trains: bool) -> list[Array] | None: ...
def scan_backward(
    arrays: _Arrays,
    softplus: float | None,
    kept: Sequence[Array | None],
    dy: Array | None,
    dlast: Array | None,
) -> _Arrays: ...
def attention_backward(
    arrays: _Arrays,
    scale: float | None,
    kept: Sequence[Array | None],
    do: Array | None,
    dlast: Array | None,
) -> _Arrays: ...
