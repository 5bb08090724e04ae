"""Says, once for each of PyTorch's operators, how the recorder treats it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._core.pytorch import private
from ..._core.pytorch.recording import SCALAR, SIZE, TorchOperator
from .operators import OPERATORS, linalg

TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("float32", "bool", "uint8", "int8", "int16", "int32", "int64")
}
# Scalars of these names are only computed with. Any other may decide what is computed.
_OPERANDS = "self", "other", "value", "min", "max", "fill_value", "s", "weight"
_HANDLERS = {
    "native_batch_norm": "run_batch_norm",
    "select": "run_select",
    "lift_fresh": "run_literal",
    "sym_size": "run_unseen",
    "is_same_size": "run_unseen",
}


def obstacle(tensor: Tensor) -> str | None:
    """What the engine cannot take about a tensor."""
    if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
        return f"a {type(tensor).__name__}"
    if not tensor.is_cpu:
        return f"on {tensor.device}"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "not dense"
    return None if tensor.dtype in TYPES else f"{tensor.dtype}, not float32"


def invented(
    name: str, call: Callable[..., Any] | None = None, is_view: bool = False
) -> TorchOperator:
    """An operator that PyTorch does not have."""
    made = TorchOperator()
    made.name, made.call, made.roles, made.is_view = name, call, {}, is_view
    return made


def _roles(schema: Any) -> dict[int | str, int]:
    roles: dict[int | str, int] = {}
    for place, argument in enumerate(schema.arguments):
        kind, key = str(argument.real_type), argument.name if argument.kwarg_only else place
        is_count = argument.name in ("split_sizes", "shape", "size", "start", "end")
        if "SymInt" in kind or ("int" in kind and is_count):
            roles[key] = SIZE
        elif kind == "Tensor" or ("number" in kind and argument.name in _OPERANDS):
            roles[key] = SCALAR
    return roles


def _key(name: str, overload: str) -> str | None:
    return next((key for key in (f"{name}.{overload}", name) if key in OPERATORS), None)


def _handler(made: TorchOperator, name: str) -> str | None:
    overload = made.overload
    if private.has_kernel_for(overload.name(), private.COMPOSITE):
        return "run_composite"
    if name in linalg.ELIMINATIONS:
        return "run_elimination"
    if name in _HANDLERS:
        return _HANDLERS[name]
    if torch.Tag.nondeterministic_seeded in overload.tags and made.name is None:
        return "run_draw"
    if torch.Tag.data_dependent_output in overload.tags:
        return "run_read"
    if torch.Tag.inplace_view in overload.tags:
        return "run_reshaping"
    if private.schema_of(overload).is_mutable:
        return "run_in_place" if name.endswith("_") else "run_unknown_write"
    return None if made.name else "run_unknown"


def describe(overload: Any) -> TorchOperator:
    made = TorchOperator()
    made.overload, made.call, made.roles = (
        overload,
        getattr(overload, private.OVERLOAD_BUILTIN, overload),
        {},
    )
    namespace = getattr(overload, "namespace", "")
    if namespace not in ("aten", "prims"):
        made.handler = "run_unseen" if namespace == "profiler" else "run_foreign"
        return made
    schema = private.schema_of(overload)
    name = schema.name.partition("::")[2]
    if namespace == "aten":
        made.name = _key(name.removesuffix("_"), private.overload_name_of(overload))
    made.roles, made.detaches = _roles(schema), name == "detach"
    made.mutates = schema.is_mutable
    made.is_view = not made.mutates and any(each.alias_info for each in schema.returns)
    made.handler = _handler(made, name)
    return made


def pure_form(op: TorchOperator) -> Any:
    """The overload that gives what an operator in place would write, if there is one."""
    packet = getattr(torch.ops.aten, private.schema_of(op.overload).name[len("aten::") : -1], None)
    names = (private.overload_name_of(op.overload) or "default"), "default", "int"
    return next((getattr(packet, name) for name in names if hasattr(packet, name)), None)


def label(op: TorchOperator) -> str:
    schema = getattr(op.overload, private.OVERLOAD_SCHEMA, None)
    return str(op.name or op.overload) if schema is None else str(schema.name)
