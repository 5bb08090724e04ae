from collections.abc import Callable
from typing import Any, TypeVar

from .tensor import Shape

_Function = TypeVar("_Function", bound=Callable[..., Any])

def offers(*functions: Any) -> Callable[[_Function], _Function]: ...
def axes_of(given: Any, rank: int) -> Shape: ...
def with_ones(shape: Shape, axis: Any) -> Shape: ...
