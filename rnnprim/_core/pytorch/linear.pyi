from collections.abc import Sequence

from torch import Tensor

_Tensors = tuple[Tensor | None, ...]

CHECKPOINT_STEPS: int

def is_plain_inference(tensors: _Tensors) -> bool: ...
def scan(tensors: _Tensors, softplus: float | None, trains: bool) -> list[Tensor] | None: ...
def attention(tensors: _Tensors, scale: float | None, trains: bool) -> list[Tensor] | None: ...
def scan_backward(
    tensors: _Tensors,
    softplus: float | None,
    kept: Sequence[Tensor],
    dy: Tensor | None,
    dlast: Tensor | None,
) -> list[Tensor | None]: ...
def attention_backward(
    tensors: _Tensors,
    scale: float | None,
    kept: Sequence[Tensor],
    do: Tensor | None,
    dlast: Tensor | None,
) -> list[Tensor | None]: ...
