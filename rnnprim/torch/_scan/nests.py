"""Tensors in tuples: x, the state and y are each a tensor, or a tuple or list of such nests."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

Form = tuple[Any, ...] | None  # None for a tensor; else the type, and then each item's form
Results = tuple[Form, list[Tensor], Form, list[Tensor]]  # of y, and then of the state


def flatten(nest: Any, tensors: list[Tensor], name: str) -> Form:
    """Appends the nest's tensors to `tensors`."""
    if isinstance(nest, Tensor):
        tensors.append(nest)
        return None
    if not isinstance(nest, tuple | list) or not nest:
        found = "is empty" if isinstance(nest, tuple | list) else f"has a {type(nest).__name__}"
        raise TypeError(f"{name} {found}; expected a tensor or a tuple of tensors")
    return type(nest), *[flatten(item, tensors, name) for item in nest]


def build(form: Form, tensors: Iterable[Any]) -> Any:
    return _build(form, iter(tensors))


def _build(form: Form, tensors: Iterator[Any]) -> Any:
    if form is None:
        return next(tensors)
    kind, items = form[0], [_build(item, tensors) for item in form[1:]]
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def _outline(form: Form) -> Any:
    return "tensor" if form is None else f"({', '.join(map(_outline, form[1:]))})"


def split(result: Any, state: Form) -> Results:
    """The form and the tensors of y, and those of the new state, in what a cell returned."""
    tensors: list[Tensor] = []
    form, expected = flatten(result, tensors, "the cell's result"), _outline(state)
    if _outline(form) == expected:
        return None, tensors[:1], form, tensors
    if form is None or len(form) != 3 or _outline(form[2]) != expected:
        raise ValueError(
            f"the cell's result is {_outline(form)}; expected a state like the given one, "
            f"{expected}, or a pair of y and such a state"
        )
    count = len(tensors) - expected.count("tensor")
    return form[1], tensors[:count], form[2], tensors[count:]
