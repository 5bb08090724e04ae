"""What a cell's code reads outside the cell: globals, closures, and the attributes of classes."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

PLAIN = (type(None), int, float, complex, str, bytes, np.generic)
_LIBRARIES = "builtins", "torch", "rnnprim"
_MISSING = object()


class Variable(NamedTuple):
    name: str
    get: Callable[[], Any]
    put: Callable[[Any], None]

    def restore(self, value: Any) -> None:
        """To what `get` gave. One that did not exist then is left as it is."""
        if value is not _MISSING:
            self.put(value)


def _package(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]


def _entry(table: dict[str, Any], key: str, name: str) -> Variable:
    get = functools.partial(table.get, key, _MISSING)
    return Variable(name, get, functools.partial(table.__setitem__, key))


def _attribute(owner: Any, key: str, name: str) -> Variable:
    get = functools.partial(vars(owner).get, key, _MISSING)
    return Variable(f"{name}.{key}", get, functools.partial(setattr, owner, key))


def _enclosed(cell: types.CellType, name: str) -> Variable:
    def get() -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # it has not been assigned yet
            return _MISSING

    return Variable(name, get, functools.partial(setattr, cell, "cell_contents"))


@functools.lru_cache(256)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that it and the code within it read; and what may be an attribute or a key."""
    read = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    words = [*code.co_names, *(each for each in code.co_consts if isinstance(each, str))]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            read += _names(inner)[0]
            words += _names(inner)[1]
    return tuple(dict.fromkeys(read)), tuple(dict.fromkeys(words))


def _members(holder: Variable, words: Iterable[str]) -> Iterator[Variable]:
    """The plain values that the code may take from an object, as in `options.scale`."""
    value = holder.get()
    table = value if type(value) is dict else getattr(value, "__dict__", {})
    for word in words:
        if isinstance(table.get(word, _MISSING), PLAIN):
            if table is value:
                yield _entry(table, word, f"{holder.name}[{word!r}]")
            else:
                yield _attribute(value, word, holder.name)


def _function_of(value: Any) -> types.FunctionType | None:
    value = value.fget if isinstance(value, property) else value
    value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    return value if isinstance(value, types.FunctionType) else None


def variables_of(classes: Iterable[type], functions: Iterable[Any]) -> list[Variable]:
    """Those of each class's `forward`, of these functions, and of what those name in turn.

    A function that another one names is followed only if the two belong to one package.
    """
    own = [*dict.fromkeys(b for c in classes for b in c.__mro__ if _package(b) not in _LIBRARIES)]
    found: list[Variable] = []
    reached = dict.fromkeys(f for f in functions if _package(f) not in _LIBRARIES)
    waiting, known = [*reached], set[str]()

    def note(variable: Variable, package: str) -> None:
        found.append(variable)
        function = _function_of(variable.get())
        if function and function not in reached and _package(function) == package:
            reached[function] = None
            waiting.append(function)

    def note_attributes(words: Iterable[str]) -> None:
        for word in (word for word in words if word not in known):
            known.add(word)
            if any(word in vars(kind) for kind in own):  # any other class may come to hide it
                for kind in own:
                    note(_attribute(kind, word, kind.__name__), _package(kind))

    note_attributes(["forward"])
    for function in waiting:  # which grows meanwhile
        code = function.__code__
        read, words = _names(code)
        variables = [_entry(function.__globals__, name, name) for name in read]
        variables += map(_enclosed, function.__closure__ or (), code.co_freevars)
        for variable in variables:
            note(variable, _package(function))
            found.extend(_members(variable, words))
        note_attributes(words)
    return found
