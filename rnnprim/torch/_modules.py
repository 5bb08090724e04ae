"""What the drop-ins share, and how a module of PyTorch's, or of a subclass, becomes one."""

from __future__ import annotations

import abc
import copyreg
import functools
import types
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize

from .._core.pytorch import shortcut
from ._layers.arguments import with_one_step_reset
from ._layers.runner import ModuleRunner

# PyTorch's classes and their drop-ins, and the classes that were made for subclasses.
DROP_INS: dict[type[Any], type[Any]] = {}
_MIXED: dict[type[Any], type[Any]] = {}


class _LikeTheOriginal(abc.ABCMeta):
    """An accelerated class equals PyTorch's, so a table of types has it wherever it has that.

    Tools that count operations or convert layers look them up in such tables. `is` and `isinstance`
    still tell the two apart.
    """

    __instancecheck__, __subclasscheck__ = type.__instancecheck__, type.__subclasscheck__

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get("_rnnprim_original", cls) is other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_rnnprim_original", cls))


class Accelerated(nn.Module, metaclass=_LikeTheOriginal):
    """A module that has a runner."""

    _rnnprim_cell: ClassVar[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__new__(cls)
        equip(module, ModuleRunner())
        return module

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        if not self._rnnprim.frozen:
            state.pop("_rnnprim", None)
        return state

    @functools.cached_property
    def _rnnprim(self) -> ModuleRunner:
        """Only a module that was given this class by hand has none yet."""
        return ModuleRunner()

    def _why_not_rnnprim(self) -> str | None:
        """None if the last call ran in rnnprim. `report` asks any module that has this method."""
        return self._rnnprim.reason

    def _run_call(self: Any, input: Any, hx: Any, **extras: Any) -> Any:
        if is_dynamo_compiling():
            return self._rnnprim.compiled_call(self, input, hx, **extras)
        return self._rnnprim.call(self, input, hx, **extras)


class DropIn(Accelerated):
    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets PyTorch's own forward, or a subclass's, with the same parameters."""
        kind = plain_class(self)
        if issubclass(kind, DropIn):  # a subclass of the drop-in itself
            if kind.forward not in (DropInLayer.forward, DropInCell.forward):
                return self
            kind = next(base for base in DROP_INS if isinstance(self, base))
        plain: nn.Module = object.__new__(kind)
        vars(plain).update(vars(self))
        unequip(plain)
        return plain


class DropInLayer(DropIn):
    def forward(
        self: Any, input: Any, hx: Any = None, *, reset: Any = None, lengths: Any = None
    ) -> Any:
        """As in PyTorch, with two more arguments for a padded `input`.

        `reset` has booleans like `input` without its channels: True starts a new sequence, from a
        state of zero, at this step of this row. `lengths` has the steps of each row: past them
        the output is 0, and the state stands still.
        """
        if reset is not None and lengths is None:
            hx, reset = with_one_step_reset(self, input, hx, reset)
        if reset is not None or lengths is not None:
            return self._run_call(input, hx, reset=reset, lengths=lengths)
        if is_dynamo_compiling():
            result = self._rnnprim.compiled_call(self, input, hx)
        else:
            result = shortcut.forward(self._rnnprim, self, input, hx)
        return super().forward(input, hx) if result is None else result


class DropInCell(DropIn):
    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        if is_dynamo_compiling():
            result = self._rnnprim.compiled_call(self, input, hx)
        else:
            result = shortcut.forward(self._rnnprim, self, input, hx)
        return super().forward(input, hx) if result is None else result


def equip(module: nn.Module, runner: ModuleRunner) -> None:
    vars(module)["_rnnprim"] = runner
    if any(type(module) is kind for kind in DROP_INS.values()):
        # By this name torch.fx and torch.export know a layer to call, and not to trace into.
        vars(module)["__module__"] = nn.RNNBase.__module__


def unequip(module: nn.Module) -> None:
    vars(module).pop("_rnnprim", None)
    vars(module).pop("__module__", None)


def _mixed_class(kind: type[Any]) -> type[Any]:
    """A class that has the methods of `kind`, over those of the drop-in in place of PyTorch's."""
    if issubclass(kind, Accelerated):
        return kind
    if kind in DROP_INS:
        return DROP_INS[kind]
    if kind not in _MIXED:

        def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
            """No module has this class by name, so a pickle names the subclass."""
            build, arguments, *rest = super(_MIXED[kind], self).__reduce_ex__(max(protocol, 2))
            if build is copyreg.__newobj__ and arguments[0] is _MIXED[kind]:  # type: ignore[attr-defined]
                return _blank_module, (kind, *arguments[1:]), *rest
            return build, arguments, *rest

        drop_in = next(DROP_INS[base] for base in kind.__mro__ if base in DROP_INS)
        body = {
            "__module__": kind.__module__,
            "__doc__": kind.__doc__,
            "__reduce_ex__": __reduce_ex__,
            "_rnnprim_original": kind,
        }
        meta: type = _LikeTheOriginal
        if not issubclass(meta, type(kind)):
            meta = type(meta.__name__, (meta, type(kind)), {})
        _MIXED[kind] = meta(kind.__name__, (kind, drop_in), body)
    return _MIXED[kind]


def _blank_module(kind: type[Any], *arguments: Any) -> Any:
    """An accelerated instance of a user's subclass, for a pickle to fill."""
    mixed = _mixed_class(kind)
    return mixed.__new__(mixed, *arguments)


def _changed(module: nn.Module, change: Callable[[type[Any]], type[Any]]) -> type[Any]:
    """Parametrizations are properties of a class of their own, which PyTorch expects on top."""
    kind = type(module)
    if not parametrize.is_parametrized(module):
        return change(kind)
    base = change(kind.__bases__[0])
    if base is kind.__bases__[0]:
        return kind
    return types.new_class(kind.__name__, (base,), None, lambda body: body.update(vars(kind)))


def accelerated_class(module: nn.Module) -> type[Any]:
    return _changed(module, _mixed_class)


def plain_class(module: nn.Module) -> type[Any]:
    return _changed(module, lambda kind: vars(kind).get("_rnnprim_original", kind))
