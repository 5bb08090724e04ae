"""Where a step leaves a value for the next one: an attribute, an item, a variable or a tensor."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

MISSING = object()


class Location:
    """`before` is what it held when the step first wrote to it."""

    def __init__(self, owner: Any, key: Any, name: str) -> None:
        self.owner, self.key, self.name = owner, key, name
        self.identity: tuple[type, int, Any] = type(self), id(owner), key
        self.before = self.get()

    def get(self) -> Any:
        return getattr(self.owner, self.key, MISSING)

    def set(self, value: Any) -> None:
        """Does only the write itself: any `__setattr__` in Python has led to this location."""
        if isinstance(self.owner, nn.Module):
            nn.Module.__setattr__(self.owner, self.key, value)
            return
        for kind in type(self.owner).__mro__:
            write = vars(kind).get("__setattr__")
            if type(write) is type(object.__setattr__):
                write(self.owner, self.key, value)
                return


class ContainerItem(Location):
    """Of a dict, which may be a module's globals, or of a list."""

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return dict.get(self.owner, self.key, MISSING)
        return self.owner[self.key] if self.key < len(self.owner) else MISSING

    def set(self, value: Any) -> None:
        self.owner[self.key] = value


class ClosureVariable(Location):
    """Of an enclosing function. The owner is its cell."""

    def get(self) -> Any:
        try:
            return self.owner.cell_contents
        except ValueError:
            return MISSING

    def set(self, value: Any) -> None:
        self.owner.cell_contents = value


class TensorContents(Location):
    """Of a tensor that the step changes in place, which is the owner.

    `version` is what it had before, if autograd has to learn of the change.
    """

    def __init__(self, tensor: Tensor, name: str, version: int | None) -> None:
        super().__init__(tensor, "", f"{name} in place")
        self.version = version

    def get(self) -> Any:
        return self.owner

    def set(self, value: Any) -> None:
        """Where no gradient flows it adds no version, since the first steps may have saved it."""
        if value is not self.owner:
            (self.owner if value.requires_grad else self.owner.data).copy_(value)
