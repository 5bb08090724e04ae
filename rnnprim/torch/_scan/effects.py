"""Tells, from what a step's Python does, whether it changes anything but PyTorch's tensors.

A write to a fresh object is no side effect. A write to an attribute, an item or a variable is noted
as a location, which may turn out to be state. Whatever else is not known to be pure is an effect.
"""

from __future__ import annotations

import functools
import importlib._bootstrap
import inspect
import operator
import types
from collections.abc import Container, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, FunctionCtx

from ..._core.pytorch import private
from ..._core.pytorch.bytecode import routine_of
from ..._core.pytorch.watcher import Routine, Watcher
from . import purity
from .errors import Forbidden
from .locations import ClosureVariable, ContainerItem, Location

# These modules change nothing that a later step could notice. The Python that they call is still
# watched. Where they call a function of the user's, which may be compiled, `_ON_ENTRY` judges it.
_TRUSTED_MODULES = {
    *("abc", "typing", "torch._tensor", "torch._ops", "torch._VF", "torch._jit_internal"),
    *("torch._functorch.utils", "torch.functional", "torch.overrides", "torch.nn.functional"),
    *("torch.autograd.function", "torch.autograd.grad_mode"),
}
_TRUSTED_FUNCTIONS = {
    "torch.nn.modules.module": ("_wrapped_call_impl", "__getattr__"),
    "weakref": ("remove",),  # the garbage collector calls these, at any moment
    "_weakrefset": ("_remove",),
}
_ON_ENTRY = {
    nn.Module.__setattr__.__code__: "on_module_attribute",
    torch.overrides.handle_torch_function.__code__: "on_torch_function",
    Tensor.__hash__.__code__: "on_hash",
    vars(torch.autograd.Function)["apply"].__func__.__code__: "on_custom_forward",
    BackwardCFunction.apply.__code__: "on_custom_backward",
    inspect.unwrap(torch.autocast.__enter__).__code__: "on_autocast",
    inspect.unwrap(torch.autocast.__exit__).__code__: "on_autocast",
    torch.profiler.record_function.__enter__.__code__: "",
    torch.profiler.record_function.__exit__.__code__: "",
    # A module or an operator is set up when it is first used, whoever uses it.
    vars(importlib._bootstrap)["_find_and_load"].__code__: "",
    type(torch.ops.aten).__getattr__.__code__: "",
    type(torch.ops.aten.add).__getattr__.__code__: "",
}
_BOUND = types.BuiltinFunctionType, types.MethodWrapperType
_UNBOUND = types.MethodDescriptorType, types.WrapperDescriptorType
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

_routines: dict[int, Routine] = {}
_harmless: dict[int, Any] = {}  # by id, functions that are pure whatever they are given


def _is_python(kind: type, method: str) -> bool:
    return isinstance(getattr(kind, method, None), types.FunctionType)


def _native_base(kind: type) -> type:
    """The first of its classes that is not written in Python."""
    for base in kind.__mro__:
        is_mutable = base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        if not is_mutable or any(type(each) in _UNBOUND for each in vars(base).values()):
            return base
    return object


def _has_own_dict(thing: Any) -> bool:
    kind = type(thing)
    return kind is types.FunctionType or (
        bool(kind.__dictoffset__) and _native_base(kind) is object
    )


class Effects(Watcher):
    """`effect` names the first side effect. A rehearsal ends with `Forbidden` before any write."""

    def __init__(self, rehearses: bool = False) -> None:
        super().__init__(_routines, _harmless, Tensor)
        self.rehearses = rehearses
        self.effect: str | None = None
        self.aliases: Container[int] = ()  # the ids of tensors that stand in for others
        self.locations: dict[Hashable, Location] = {}

    def note_effect(self, what: str) -> None:
        self.effect = self.effect or f"the step has a side effect: it {what}"
        if self.rehearses:
            raise Forbidden(self.effect)

    def _note_location(self, location: Location) -> None:
        if self.rehearses:
            self.note_effect(f"changes {location.name}")
        self.locations.setdefault(location.identity, location)

    def _is_fresh(self, thing: Any) -> bool:
        """Not if it only shows the contents of another object."""
        if isinstance(thing, FunctionCtx):
            return True  # it belongs to one call of a function, and no other step sees it
        if id(thing) not in self.fresh:
            return type(thing) is dict and any(
                vars(owner) is thing for owner in self.fresh.values() if _has_own_dict(owner)
            )
        if isinstance(thing, np.ndarray):
            return thing.base is None or self._is_fresh(thing.base)
        plain = *purity.CONTAINERS, BaseException, property, types.FunctionType, types.GeneratorType
        return isinstance(thing, plain) or _native_base(type(thing)) is object

    def read(self, code: types.CodeType, variables: dict[str, Any]) -> Routine:
        module = str(variables.get("__name__"))
        is_trusted = module in _TRUSTED_MODULES or module.startswith("rnnprim.torch")
        is_trusted = is_trusted or code.co_name in _TRUSTED_FUNCTIONS.get(module, ())
        is_loader = module == "torch._library.simple_registry"  # every operator asks it for a rule
        return routine_of(code, is_trusted, "" if is_loader else _ON_ENTRY.get(code))

    def on_unreadable(self, *_: Any) -> bool:
        self.note_effect("runs bytecode that cannot be followed")
        return True

    def on_lost(self) -> None:
        self.note_effect("sets a trace function, as a debugger does")

    def on_torch_function(self, function: Any, *_: Any) -> bool:
        return getattr(function, "__module__", None) in _TRUSTED_MODULES

    def on_custom_forward(self, kind: Any, *_: Any) -> bool:
        self._judge(kind.forward, ())
        return False

    def on_custom_backward(self, node: Any, *_: Any) -> bool:
        self._judge(private.function_of_node(node).backward, ())
        return False

    def on_autocast(self, manager: Any, *_: Any) -> bool:
        """Autocast is off when a step starts, so only turning it on for the CPU matters."""
        return not private.is_autocast_on(manager) or manager.device != "cpu"

    def on_identity(self, _: None, first: Any, second: Any) -> None:
        if isinstance(first, Tensor):
            self.on_hash(first)
            self.on_hash(second)

    def on_hash(self, tensor: Any) -> bool:
        """An alias would not answer as its original does."""
        if id(tensor) in self.aliases:
            self.note_effect("asks which tensor its state is")
        return True

    def on_module_attribute(self, module: nn.Module, name: str, _: Any) -> bool:
        if isinstance(getattr(type(module), name, None), property):
            return False
        if not self._is_fresh(module):
            self._note_location(Location(module, name, f"{type(module).__name__}.{name}"))
        return True

    def on_attribute(self, name: str, owner: Any) -> None:
        if not _is_python(type(owner), "__setattr__"):
            self._set_attribute(owner, name)

    def _set_attribute(self, owner: Any, name: str) -> None:
        descriptor = getattr(type(owner), name, None)
        if isinstance(descriptor, property) or _is_python(type(descriptor), "__set__"):
            return
        if not self._is_fresh(owner):
            label = getattr(owner, "__name__", None) if callable(owner) else None
            self._note_location(Location(owner, name, f"{label or type(owner).__name__}.{name}"))

    def on_item(self, stores: bool, owner: Any, key: Any) -> None:
        kind = type(owner)
        if not _is_python(kind, "__setitem__" if stores else "__delitem__"):
            self._set_item(owner, key, stores)

    def _set_item(self, owner: Any, key: Any, stores: bool = True) -> None:
        if isinstance(owner, Tensor) or self._is_fresh(owner):
            return
        if stores and isinstance(owner, list) and type(key) is int and owner:
            self._note_location(ContainerItem(owner, key % len(owner), "an item of a list"))
        elif stores and isinstance(owner, dict) and type(key).__hash__ is not None:
            self._note_location(ContainerItem(owner, key, f"the item {key!r:.40} of a dict"))
        else:
            self.on_change(None, owner)

    def on_lookup(self, _: None, table: dict[Any, Any], key: Any) -> None:
        """In a `defaultdict`."""
        if not self._is_fresh(table) and isinstance(key, Hashable) and key not in table:
            self.on_cache_miss()

    def on_cache_miss(self) -> None:
        self.note_effect("fills a cache")

    def on_global(self, name: str, variables: dict[str, Any]) -> None:
        self._note_location(ContainerItem(variables, name, name))

    def on_variable(self, name: str, cell: types.CellType) -> None:
        if id(cell) not in self.fresh:
            self._note_location(ClosureVariable(cell, "", name))

    def on_own_variable(self, _: str, cell: types.CellType) -> None:
        self.fresh[id(cell)] = cell

    def on_change(self, _: None, owner: Any, *__: Any) -> None:
        is_harmless = isinstance(owner, Tensor) or self._is_fresh(owner)
        if not is_harmless and not _is_python(type(owner), "__setitem__"):
            self.note_effect(f"changes a {type(owner).__name__}")

    def on_augmented(self, _: None, owner: Any, __: Any) -> None:
        if isinstance(owner, (Tensor, *purity.IMMUTABLE)) or self._is_fresh(owner):
            return
        methods = [getattr(type(owner), name, None) for name in ("__iadd__", "__ior__")]
        if any(isinstance(method, _UNBOUND) for method in methods):
            self.note_effect(f"changes a {type(owner).__name__}")

    def on_with(self, _: None, manager: Any) -> None:
        if not _is_python(type(manager), "__enter__") and id(manager) not in self.fresh:
            self.note_effect(f"enters a {type(manager).__name__}")

    def on_iterator(self, iterator: Any) -> None:
        self.note_effect(f"uses an iterator, a {type(iterator).__name__}")

    def on_call(self, form: str, function: Any, *arguments: Any) -> None:
        if form == "named":
            arguments = arguments[:-1]
        elif form == "starred":
            given, *named = arguments
            given = given if isinstance(given, tuple | list) else ()
            arguments = *given, *(value for each in named for value in each.values())
            self._find_iterators(arguments)
        self._judge(function, arguments)

    def _find_iterators(self, values: Sequence[Any]) -> None:
        """For those that reach a function without passing over the stack."""
        for each in values:
            if hasattr(type(each), "__next__") and id(each) not in self.fresh:
                self.on_iterator(each)

    def _judge(self, function: Any, arguments: Sequence[Any]) -> None:
        kind = type(function)
        if kind is types.FunctionType or isinstance(function, purity.PURE_CALLABLES):
            return
        if kind is types.MethodType:
            return self._judge(function.__func__, (function.__self__, *arguments))
        if kind is purity.MEMOIZER:
            if type(function.__wrapped__) is types.FunctionType:
                return self.memoized.add(function.__wrapped__.__code__)
            return self._judge(function.__wrapped__, arguments)
        if kind is functools.partial:
            given = *function.args, *arguments, *function.keywords.values()
            self._find_iterators(given)
            return self._judge(function.func, given)
        if isinstance(function, type):
            return self._judge_class(function, arguments)
        if _is_python(kind, "__call__"):
            return
        if purity.is_pure_script(function):
            if self.aliases:  # only a second step shows whether it hides an operator
                self.note_effect("calls TorchScript")
            self.runs_script = True
            return
        if kind in _UNBOUND:
            is_tensors = issubclass(Tensor, owner := function.__objclass__) and owner is not object
            if is_tensors or function.__name__ in purity.READING_METHODS:
                _harmless[id(function)] = function
            elif arguments:
                self._judge_method(arguments[0], function.__name__, arguments[1:])
            elif not issubclass(owner, purity.IMMUTABLE):
                self.note_effect(f"calls {function.__qualname__}")
            return
        owner = getattr(function, "__self__", None) if kind in _BOUND else None
        if owner is not None and not purity.is_namespace(owner):
            return self._judge_method(owner, function.__name__, arguments)
        self._judge_function(function, arguments)

    def _judge_class(self, kind: type, arguments: Sequence[Any]) -> None:
        base = _native_base(kind)
        if base is object or issubclass(base, (BaseException, property, *purity.CONTAINERS)):
            if not _is_python(kind, "__new__"):
                self.constructing = kind
        elif not issubclass(kind, FunctionCtx):
            self._judge_function(Tensor if issubclass(kind, Tensor) else base, arguments)

    def _judge_function(self, function: Any, arguments: Sequence[Any]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        module = getattr(function, "__module__", None) or ""
        if function in (setattr, delattr) and len(arguments) > 1:
            self.on_attribute(arguments[1], arguments[0])
        elif function in (id, operator.is_, operator.is_not):
            if self.aliases:
                self.note_effect("may ask which tensor its state is")
        elif purity.is_numpys(function):
            count = function.nin if isinstance(function, np.ufunc) else 1
            self._judge_arrays(name, arguments[:count], arguments[count:])
        elif isinstance(function, (type, *_BOUND)) and purity.is_pure(function):
            if name in purity.CALLERS and not module.startswith("torch"):
                self._judge_callables(arguments)
            elif function not in (next, setattr, delattr):
                _harmless[id(function)] = function
            elif not arguments:  # another function calls it, with whatever that has
                self.note_effect(f"calls {name}")
        elif not module.startswith("rnnprim._core.pytorch"):
            self.note_effect(f"calls {getattr(function, '__qualname__', name)}")

    def _judge_callables(self, arguments: Sequence[Any]) -> None:
        for each in arguments:
            if callable(each):
                self._judge(each, ())
            elif isinstance(each, tuple | list):
                self._find_iterators(each)

    def _judge_arrays(self, name: str, read: Sequence[Any], rest: Sequence[Any]) -> None:
        """An array among the `rest` may be where the result goes."""
        arrays = [each for each in rest if isinstance(each, np.ndarray)]
        is_writer = name in purity.ARRAY_WRITERS
        if not all(map(self._is_fresh, [*read[:1], *arrays] if is_writer else arrays)):
            self.note_effect(f"may change an array, in {name}")

    def _judge_method(self, owner: Any, name: str, arguments: Sequence[Any]) -> None:
        if name in ("__setattr__", "__delattr__") and arguments:
            self._set_attribute(owner, arguments[0])
        elif name == "__setitem__" and arguments:
            self._set_item(owner, arguments[0])
        elif isinstance(owner, (Tensor, *purity.IMMUTABLE)) or name in purity.READING_METHODS:
            pass
        elif isinstance(owner, np.ndarray):
            self._judge_arrays(name, [owner], arguments)
        elif isinstance(owner, np.ufunc):
            self._judge_arrays(name, arguments[:1], arguments[1:])
        elif isinstance(owner, type) and name in purity.CLASS_METHODS:
            self._judge_callables(arguments if name in purity.CALLERS else ())
        elif self._is_fresh(owner) or (
            name in ("__next__", "__exit__") and id(owner) in self.fresh
        ):
            if name in purity.CALLERS:
                self._judge_callables(arguments)
        else:
            self.note_effect(f"calls {type(owner).__name__}.{name}")


@functools.cache
def can_watch() -> bool:
    """Whether the watcher understands this version of Python: it must see just these writes."""
    count, box, items = 0, types.SimpleNamespace(), [0]

    def sample(*arguments: int, **named: int) -> None:
        nonlocal count
        own = [each for each in sorted(arguments, reverse=True)]  # noqa: C416
        own.append(named.pop("last"))
        count = box.value = items[0] = max(*own)
        items.reverse()

    # With this module's globals it would be trusted.
    watcher, stranger = (
        Effects(),
        types.FunctionType(sample.__code__, {}, closure=sample.__closure__),
    )
    watcher.watch(functools.partial(stranger, 1, last=2))
    owners = [type(location.owner) for location in watcher.locations.values()]
    return owners == [types.CellType, type(box), list] and "list.reverse" in str(watcher.effect)
