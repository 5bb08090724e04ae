"""What an operator may ask of the step that it is part of."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Protocol

from ..variables import Variable


class Context(Protocol):
    def keep(self, variable: Variable) -> Variable: ...
    def require(self, condition: Any) -> None: ...


current: ContextVar[Context] = ContextVar("current")


def keep(variable: Variable) -> Variable:
    """Offers a new inner value for the backward pass to store. Sizes must not decide the offer."""
    return current.get().keep(variable)


def require(condition: Any) -> None:
    """PyTorch would raise an error unless all of these booleans are true."""
    current.get().require(condition)
