from collections.abc import Container, Sequence
from typing import TypeAlias

from .tensor import Tensor

Readers: TypeAlias = dict[Tensor, list[Tensor]]

def schedule(
    results: Sequence[Tensor], given: Container[Tensor]
) -> tuple[list[list[Tensor]], Readers]: ...
