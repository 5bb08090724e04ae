"""What a cell's code reads outside the cell: globals, closures, and the attributes of those."""

from __future__ import annotations

import contextlib
import dis
import functools
import logging
import random
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from .recorder import UntraceableError

PLAIN = (type(None), int, float, complex, str, bytes, np.generic)
MOST_OBJECTS = 10_000
_LIBRARIES = {"torch", "numpy", "rnnprim", *sys.stdlib_module_names}
_IMPLIED = "forward", "backward", "__call__", "__getattr__", "__getitem__"  # called, yet not named
_MISSING = object()


class Variable(NamedTuple):
    name: str
    get: Callable[[], Any]
    put: Callable[[Any], None]

    def restore(self, value: Any) -> None:
        """To what `get` gave. One that did not exist then is left as it is."""
        if value is not _MISSING and value is not self.get():
            with contextlib.suppress(AttributeError):  # a field of C's may be read-only
                self.put(value)


def _entry(table: dict[str, Any], key: str, name: str) -> Variable:
    get = functools.partial(table.get, key, _MISSING)
    return Variable(name, get, functools.partial(table.__setitem__, key))


def _attribute(owner: Any, key: str, name: str) -> Variable:
    if not isinstance(owner, type):
        return _entry(vars(owner), key, f"{name}.{key}")
    get = functools.partial(vars(owner).get, key, _MISSING)
    return Variable(f"{name}.{key}", get, functools.partial(setattr, owner, key))


def _field(owner: Any, field: Any, name: str) -> Variable:
    """What a descriptor reads from an object's own memory."""

    def get() -> Any:
        try:
            return field.__get__(owner)
        except (AttributeError, ValueError):  # it has not been assigned yet
            return _MISSING

    return Variable(name, get, functools.partial(field.__set__, owner))


def slots_of(owner: Any, name: str) -> list[Variable]:
    """Its `__slots__`, and the like in C, such as the parts of a bound method or a `partial`."""
    slots = [
        _field(owner, field, f"{name}.{key}")
        for kind in type(owner).__mro__
        for key, field in vars(kind).items()
        if isinstance(field, types.MemberDescriptorType) and key != "__dict__"
    ]
    return [slot for slot in slots if slot.get() is slot.get()]  # a C number is made anew each time


@functools.lru_cache(256)
def _names(code: types.CodeType) -> tuple[list[str], list[str], list[str]]:
    """The globals that it and the code within it read, all the names in them, and their strings."""
    read = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    found = read, [*code.co_names], [each for each in code.co_consts if isinstance(each, str)]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for names, more in zip(found, _names(inner), strict=True):
                names += more
    return found


def _package(thing: Any) -> str:
    """That of a module, or the one in which a function or a class was written."""
    if isinstance(thing, types.FunctionType):
        return str(thing.__globals__.get("__name__")).partition(".")[0]
    name = thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__
    return str(name).partition(".")[0]


def _is_installed(package: str) -> bool:
    """Whether it lies in site-packages or dist-packages."""
    return "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))


def _function_of(value: Any) -> types.FunctionType | None:
    value = value.fget if isinstance(value, property) else value
    value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    return value if isinstance(value, types.FunctionType) else None


def _is_namespace(value: Any) -> bool:
    """Whether code can only take attributes from it, as from a program's options."""
    if isinstance(value, type | types.ModuleType):
        return True
    if callable(value) or isinstance(value, Collection | random.Random | logging.Logger):
        return False
    is_open = hasattr(value, "__dict__") and not getattr(type(value), "__slots__", ())
    return is_open and not _is_installed(_package(type(value)))  # whose methods are not followed


def is_followed(value: Any) -> bool:
    """Whether `Reach` finds all that matters of a variable's value, so that no one else need."""
    return _function_of(value) is not None or _is_namespace(value)


class Reach:
    """The variables that some code may read: those that it names, and what those name in turn.

    Of a namespace, only the attributes whose names occur in the code count. So a counter beside a
    program's options causes no new trace. Installed packages are left out, with their private
    caches, unless a part of the cell comes from one.
    """

    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self._packages: set[str] = set()
        self._functions: set[types.FunctionType] = set()
        self._namespaces: dict[int, tuple[Any, str]] = {}
        self._words, self._strings = dict.fromkeys(_IMPLIED), set[str]()
        self._noted: set[tuple[int, str]] = set()

    def add_part(self, part: type | types.FunctionType) -> None:
        """The class of one of the cell's modules, or a function that it holds."""
        self._packages.update(map(_package, getattr(part, "__mro__", [part])))
        self.follow(part, "")

    def follow(self, value: Any, name: str) -> None:
        if function := _function_of(value):
            self._follow_function(function)
        elif isinstance(value, type | types.ModuleType):
            bases: Any = value.__mro__ if isinstance(value, type) else [value]
            for each in filter(self._is_own, bases):
                self._namespaces.setdefault(id(each), (each, each.__name__))
        elif _is_namespace(value):
            self._namespaces.setdefault(id(value), (value, name))
            self.follow(type(value), name)

    def _is_own(self, thing: Any) -> bool:
        package = _package(thing)
        is_foreign = package not in self._packages and _is_installed(package)
        return not (is_foreign or package in _LIBRARIES)

    def _follow_function(self, function: types.FunctionType) -> None:
        if function in self._functions:
            return
        if not self._is_own(function):  # it may be a decorator's wrapper
            self.follow(vars(function).get("__wrapped__"), function.__name__)
            return
        self._functions.add(function)
        code = function.__code__
        read, names, strings = _names(code)
        self._words |= dict.fromkeys(names + strings)
        self._strings.update(strings)
        variables = [_entry(function.__globals__, name, name) for name in dict.fromkeys(read)]
        for cell, name in zip(function.__closure__ or (), code.co_freevars, strict=True):
            variables.append(_field(cell, vars(types.CellType)["cell_contents"], name))
        for key in "__defaults__", "__kwdefaults__":
            if getattr(function, key):
                field = vars(types.FunctionType)[key]
                variables.append(_field(function, field, f"a default of {function.__name__}"))
        self._note(variables)

    def _note(self, variables: list[Variable]) -> None:
        self.variables += variables
        if len(self.variables) > MOST_OBJECTS:
            raise UntraceableError(f"the cell's code reaches over {MOST_OBJECTS} variables")
        for variable in variables:
            self.follow(variable.get(), variable.name)

    def extend(self) -> None:
        """Notes the attributes that the code found so far names, of the namespaces found so far."""
        for owner, name in [*self._namespaces.values()]:
            # One that is absent may come to hide that of a class, or the default of a `getattr`.
            kind = owner if isinstance(owner, type) else type(owner)
            keys = {key for base in filter(self._is_own, kind.__mro__) for key in vars(base)}
            keys |= set() if kind is owner else self._strings
            named = [word for word in self._words if word in keys or word in vars(owner)]
            new = [word for word in named if (id(owner), word) not in self._noted]
            self._noted.update((id(owner), word) for word in new)
            self._note([_attribute(owner, word, name) for word in new])
