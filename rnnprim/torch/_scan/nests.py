"""Tensors in containers: tuples, lists, dicts, and whatever else PyTorch's pytrees know.

A nest is its tensors and its *form*, which has all the rest and can be compared.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core.pytorch.private import pytree

Form = tuple[Any, ...]  # a kind, a detail, and the form of each item
TENSOR: Form = "tensor", None
NONE: Form = "value", None
_PLAIN = bool, int, float, str, bytes, torch.device, torch.Size


class _Opaque:
    """Any other object. It equals only itself, since its own `==` may mean anything."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Opaque) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


class _Spec:
    """A pytree's structure, which not every version of PyTorch can hash."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Spec) and other.spec == self.spec

    def __hash__(self) -> int:
        return hash(self.spec.type)


def flatten(nest: Any) -> tuple[Form, list[Tensor]]:
    tensors: list[Tensor] = []
    return _flatten(nest, tensors), tensors


def form_of(nest: Any) -> Form:
    return _flatten(nest, [])


def tensors_of(nest: Any) -> list[Tensor]:
    return flatten(nest)[1]


def _flatten(nest: Any, tensors: list[Tensor]) -> Form:
    if isinstance(nest, Tensor):
        tensors.append(nest)
        return TENSOR
    kind = type(nest)
    if nest is None:
        return NONE
    if kind in _PLAIN:
        return "value", (kind, nest)
    if kind is tuple or kind is list or (isinstance(nest, tuple) and hasattr(kind, "_fields")):
        return "sequence", kind, *[_flatten(item, tensors) for item in nest]
    if kind is dict:
        return "dict", tuple(nest), *[_flatten(item, tensors) for item in nest.values()]
    items, spec = pytree.tree_flatten(nest)
    if len(items) == 1 and items[0] is nest:
        return "object", _Opaque(nest)
    return "tree", _Spec(spec), *[_flatten(item, tensors) for item in items]


def build(form: Form, tensors: Iterable[Any]) -> Any:
    return _build(form, iter(tensors))


def _build(form: Form, tensors: Iterator[Any]) -> Any:
    kind, detail = form[0], form[1]
    if kind == "tensor":
        return next(tensors)
    if kind == "value":
        return None if detail is None else detail[1]
    if kind == "object":
        return detail.value
    items = [_build(item, tensors) for item in form[2:]]
    if kind == "sequence":
        return detail(items) if detail is tuple or detail is list else detail(*items)
    if kind == "dict":
        return dict(zip(detail, items, strict=True))
    return pytree.tree_unflatten(items, detail.spec)


def check_tensors(form: Form, name: str) -> None:
    """The nest may hold nothing but tensors and None."""
    if form[0] == "object" or (form[0] == "value" and form[1] is not None):
        kind = type(_build(form, iter(()))).__name__
        raise TypeError(f"{name} has a {kind}; expected a tensor or a nest of tensors")
    for item in form[2:]:
        check_tensors(item, name)


def outline(form: Form) -> str:
    """The same for a tuple and a list of the same items."""
    if form[0] in ("tensor", "value", "object"):
        return "tensor" if form == TENSOR else "None" if form == NONE else "value"
    items = [outline(item) for item in form[2:]]
    if form[0] == "dict":
        pairs = sorted(f"{key!r}: {item}" for key, item in zip(form[1], items, strict=True))
        return f"{{{', '.join(pairs)}}}"
    return f"({', '.join(items)})"


def count(form: Form) -> int:
    return 1 if form == TENSOR else sum(map(count, form[2:]))


def aligned(old: Any, form: Form) -> list[Tensor | None]:
    """For each tensor of the form, the one in that place of an older nest, if it has any there."""
    if form == TENSOR:
        return [old if isinstance(old, Tensor) else None]
    items: list[Any] = []
    if form[0] == "dict" and isinstance(old, dict):
        items = [old.get(key) for key in form[1]]
    elif form[0] == "sequence" and isinstance(old, (tuple, list)):
        items = [*old]
    elif form[0] == "tree":
        items = pytree.tree_leaves(old)
    if len(items) != len(form) - 2:
        return [None] * count(form)
    return [each for pair in zip(items, form[2:], strict=True) for each in aligned(*pair)]


def has_objects(form: Form) -> bool:
    return form[0] == "object" or any(map(has_objects, form[2:]))
