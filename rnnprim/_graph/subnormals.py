"""Finds the tensors in which a subnormal number must not be flushed to zero.

Products, and the steps of a loop, flush: weights and decaying states are often subnormal, and some
CPUs then take a hundred cycles for each operation. But a logarithm or a division would turn that
zero into an infinity or a NaN.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from .folding import value_of
from .tensor import F32, Tensor, ancestors

# Their results are the same for a subnormal argument as for zero.
_BLUNT = "exp", "logistic", "less", "less_equal", "equal", "not_equal"


def delicate(results: Sequence[Tensor], wanted: Iterable[Tensor] = ()) -> set[Tensor]:
    """Those from which a subnormal can reach a logarithm, a power, a divisor or the `wanted`."""
    found, outputs = set(wanted), dict[Tensor, set[int]]()
    for tensor in reversed(ancestors(results, lambda tensor: tensor.is_constant)):
        if tensor.kind in ("loop", "branch"):
            found |= _within(tensor, outputs.get(tensor, set()))
        elif tensor.kind == "output" and tensor in found:
            outputs.setdefault(tensor.args[0], set()).add(tensor.params)
        elif tensor.kind != "map":
            found.update(tensor.args if tensor in found else ())
        elif tensor in found and tensor.params not in _BLUNT and not _is_offset(tensor):
            found.update(tensor.args)
        elif tensor.params == "float_power" and not _is_safe(tensor.args[0]):
            found.update([tensor, tensor.args[0]])
        elif tensor.params in ("log", "divide") and not _is_safe(tensor.args[-1]):
            found.update([tensor, tensor.args[-1]])
    return found


def _within(step: Tensor, outputs: set[int]) -> set[Tensor]:
    """Those in a loop or a branch, and its arguments that are."""
    body, found = step.params, set[Tensor]()
    count = len(body.results) // 2 if step.kind == "branch" else len(body.results)
    wanted = {result for n, result in enumerate(body.results) if n % count in outputs}
    states = range(body.states if step.kind == "loop" else 0)
    while True:
        found = delicate(body.results, wanted)
        if not (more := {body.results[n] for n in states if body.inputs[n] in found} - wanted):
            return found | {
                a for a, each in zip(step.args, body.inputs, strict=True) if each in found
            }
        wanted |= more


def _is_offset(tensor: Tensor) -> bool:
    """Whether it adds or bounds by a constant beside which a subnormal is lost, as epsilon is."""
    if tensor.kind != "map" or tensor.params not in ("add", "subtract", "maximum"):
        return False
    small = [arg for arg in tensor.args if arg.is_constant and arg.size == 1 and arg.dtype == F32]
    values = [value_of(arg).item() for arg in small]
    return any((v if tensor.params == "maximum" else np.abs(v)) > 1e-30 for v in values)


def _is_safe(tensor: Tensor) -> bool:
    if tensor.kind == "map" and tensor.params in ("sqrt", "convert"):
        return tensor.params == "convert" or _is_offset(tensor.args[0])
    if tensor.is_constant:
        return tensor.size != 1 or not 0 < abs(value_of(tensor).item()) < np.finfo(F32).tiny
    return _is_offset(tensor)
