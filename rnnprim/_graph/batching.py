"""A primitive of a loop's body, for many steps at once: its arguments get a leading axis."""

from __future__ import annotations

from collections.abc import Container, Mapping

from . import views
from .sizes import Integer
from .tensor import VIEWS, Tensor, node, origin

_ROW_BY_ROW = VIEWS | {"map", "reduce", "concat", "product", "check", "argsort", "cumsum"}


def can_batch(tensor: Tensor, varying: Container[Tensor]) -> bool:
    if any(arg.kind == "pack" and arg in varying for arg in tensor.args):
        return False  # an inner loop's packed matrix, which cannot be stacked
    has_table = tensor.kind in ("take", "lookup") and tensor.args[0] not in varying
    return has_table or tensor.kind in _ROW_BY_ROW


def with_steps(tensor: Tensor, stacks: Mapping[Tensor, Tensor], steps: Integer) -> Tensor:
    """`stacks` has the arguments that change from step to step."""
    kind, params, shape = tensor.kind, tensor.params, (steps, *tensor.shape)
    args = [stacks.get(arg, arg) for arg in tensor.args]
    with origin(tensor.origin):
        if kind == "reshape":
            return views.reshape(args[0], shape)
        if kind == "permute":
            return views.permute(args[0], [0, *(axis + 1 for axis in params)])
        if kind == "select":
            axis, start, strides = params
            sizes = tensor.shape[axis : axis + len(strides)]
            return views.select(args[0], axis + 1, start, strides, sizes)
        if kind == "concat":
            pairs = zip(args, tensor.args, strict=True)
            return views.concat(
                [views.expand(a, (steps, *old.shape)) for a, old in pairs], params + 1
            )
        if kind in ("map", "product"):  # these broadcast, from the last axis
            args = [
                views.reshape(arg, (steps, *[1] * (tensor.ndim - old.ndim), *old.shape))
                if old in stacks
                else arg
                for arg, old in zip(args, tensor.args, strict=True)
            ]
        return node(kind, params, args, shape, tensor.dtype)
