"""Finds a model's recurrent modules, to change them or to report on them."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from .._network.rnn import RNN
from .._runtime.checks import flag
from . import _keras, _modules
from ._layers.arguments import obstacle
from ._layers.options import Precision
from ._layers.runner import ModuleRunner
from ._scan import reports

_Module = TypeVar("_Module", bound=nn.Module)


def _named_modules(model: nn.Module) -> Iterator[tuple[str, Any]]:
    if not isinstance(model, nn.Module):
        is_keras = isinstance(model, getattr(sys.modules.get("keras"), "Layer", ()))
        hint = ", which Keras's layers are only with KERAS_BACKEND=torch" if is_keras else ""
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module{hint}")
    waiting, seen = [("", model)], set()
    while waiting:
        name, module = waiting.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield name, module
            children = [(layer.name, layer) for layer in _keras.sublayers(module)]
            children += module.named_children()
            waiting += [(f"{name}.{own}" if name else own, child) for own, child in children[::-1]]


def _refusal(module: nn.Module) -> str | None:
    """Why `accelerate` must leave this module as it is, if it is a recurrent one that it must."""
    if _keras.is_recurrent(module):
        settings = _keras.settings_of(module)
        return settings if isinstance(settings, str) else None
    if _is_candidate(module):
        try:
            _modules.accelerated_class(module)
        except TypeError as error:
            return f"its class cannot be subclassed: {error}"
        return None
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return "its class has a forward of its own, and not that of one of PyTorch's"
    names = {kind.__name__ for kind in _modules.DROP_INS}
    if isinstance(module, torch.jit.ScriptModule) and getattr(module, "original_name", "") in names:
        return "it is compiled to TorchScript: accelerate the Python model"
    if type(module).__module__.startswith("torch.ao.") and type(module).__name__ in names:
        return "it is quantized: accelerate the float model, with frozen=True and precision='int8'"
    return None


def _is_candidate(module: nn.Module) -> bool:
    return _keras.is_recurrent(module) or isinstance(
        module, (*_modules.DROP_INS, _modules.Accelerated)
    )


def _check_precision(precision: Precision, levels: int) -> None:
    weights = np.ones((levels, 1, 1, 1, 1))
    RNN("rnn", weights, weights).astype(precision)


def accelerate(
    model: _Module, *, frozen: bool = False, precision: Precision | None = None
) -> _Module:
    """Has rnnprim run every recurrent layer and cell in `model`, and returns `model`.

    The modules stay the same objects, with their parameters and hooks, so an existing optimizer
    goes on working. Subclasses keep their own methods.

    `frozen` is for inference: the weights are packed once, and again only if one is replaced or is
    changed by an operation that autograd sees, which a write through `.data` is not. `precision` is
    one of `RNN.astype`'s, and needs `frozen`.
    """
    modules, frozen = list(_named_modules(model)), flag("frozen", frozen)
    if precision is not None and not frozen:
        raise ValueError(f"precision is {precision!r:.80}, which needs frozen=True")
    refusals = {name: reason for name, module in modules if (reason := _refusal(module))}
    chosen = {name: m for name, m in modules if _is_candidate(m) and name not in refusals}
    if precision is not None:
        for levels in {getattr(module, "num_layers", 1) for module in chosen.values()}:
            _check_precision(precision, levels)

    for name, module in chosen.items():
        runner = ModuleRunner(frozen, precision)
        if _keras.is_recurrent(module):
            settings: Any = _keras.settings_of(module)
            vars(module)["inner_loop"] = _keras.InnerLoop(module, settings, runner)
        else:
            module.__class__ = _modules.accelerated_class(module)
            _modules.equip(module, runner)
            weight = next(module.parameters(), None)
            if weight is not None and (reason := obstacle("a weight", weight)):
                refusals[name] = reason
    others = [
        m for name, m in modules if name not in chosen and hasattr(type(m), "_why_not_rnnprim")
    ]
    if not others and chosen.keys() <= refusals.keys():
        found = "; ".join(f"{name or 'the model'}: {reason}" for name, reason in refusals.items())
        none = "It has no RNN, LSTM or GRU layer or cell of torch.nn or Keras"
        warnings.warn(f"accelerate found nothing to speed up. {found or none}", stacklevel=2)
    return model


def restore(model: _Module) -> _Module:
    """Undoes `accelerate`, gives every drop-in PyTorch's own class, and returns `model`."""
    for _, module in list(_named_modules(model)):
        if isinstance(vars(module).get("inner_loop"), _keras.InnerLoop):
            del vars(module)["inner_loop"]
        elif isinstance(module, _modules.Accelerated):
            module.__class__ = _modules.plain_class(module)
            _modules.unequip(module)
    return model


class ModuleRow(NamedTuple):
    name: str
    kind: str
    in_rnnprim: bool
    reason: str | None


class ModuleReport(tuple[ModuleRow, ...]):
    """A row for each recurrent module. It prints as a table."""

    def __repr__(self) -> str:
        lines = [("module", "class", "in rnnprim", "why not")] + [
            (
                row.name or "(the model)",
                row.kind,
                "yes" if row.in_rnnprim else "no",
                row.reason or "",
            )
            for row in self
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


Row, Report = ModuleRow, ModuleReport  # the names in pickles of 0.2.0


def report(model: nn.Module | None = None) -> ModuleReport:
    """Each recurrent module of `model`, whether its last call ran in rnnprim, and if not, why.

    With no model, it has a row for each step that `scan` has run lately. The latest comes last.
    """
    if model is None:
        return ModuleReport(
            ModuleRow(h.name, h.kind, h.reason is None, h.reason) for h in reports.latest()
        )
    rows: list[ModuleRow] = []
    for name, module in _named_modules(model):
        if rows and rows[-1].in_rnnprim and name.startswith(rows[-1].name and f"{rows[-1].name}."):
            continue  # a part of the module that ran, such as the cell of a `Scan`
        if hasattr(type(module), "_why_not_rnnprim"):
            reason = module._why_not_rnnprim()
        elif isinstance(loop := vars(module).get("inner_loop"), _keras.InnerLoop):
            reason = loop.runner.reason
        elif not (reason := _refusal(module)):
            if not _is_candidate(module):
                continue
            reason = "accelerate has not been called on it"
        rows.append(ModuleRow(name, type(module).__name__, reason is None, reason))
    return ModuleReport(rows)
