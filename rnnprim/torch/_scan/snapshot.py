"""All that a cell holds or reads, so that a change which its trace would miss is noticed."""

from __future__ import annotations

import contextlib
import itertools
import logging
import operator
import os
import threading
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from .recorder import UntraceableError
from .variables import PLAIN, variables_of

_OPAQUE = (type, types.ModuleType, types.FunctionType, logging.Logger)
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
# What every module has, but for what a step can read.
_UNREAD = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules", *_HOOKS}
_MOST_OBJECTS = 10_000
_DEEPEST = 3  # objects within objects, other than submodules, whose attributes are followed

lock = threading.RLock()  # held while a cell is not as its owner left it
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _fill(container: Any, items: Any) -> None:
    if isinstance(container, dict):  # other threads may be reading it, so it is never emptied
        container.update(items)
        for key in container.keys() - items.keys():
            del container[key]
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


class Snapshot:
    """The attributes of a cell and of its submodules, with the containers and objects in them.

    Cells with equal `key`s run the same code, each on its own `tensors`.
    """

    def __init__(self, cell: nn.Module) -> None:
        self.cell = cell
        self.tensors: list[Tensor] = []
        self.hooked = ""  # the name of a module that has hooks
        self._containers: list[tuple[str, Any, Any]] = []  # a name, the container and a copy
        self._readings: list[tuple[Callable[[], Any], Any]] = []  # of arrays and of slots
        self._places: dict[int, int] = {}
        self._classes: list[type] = []
        self._functions: list[types.FunctionType] = []
        held = self._describe(cell, "cell", 0)
        self._variables = variables_of(self._classes, self._functions)
        self._outside = [(each.get, each.get()) for each in self._variables]
        self.key: Hashable = held, *[_stand_in(value) for _, value in self._outside]
        self._views = [_items(container) for _, container, _ in self._containers]
        self._views.append([object()])  # marks the end, so that a longer or shorter run differs
        self._values = list(itertools.chain(*self._views))

    def _describe(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, PLAIN):
            return _stand_in(value)
        if id(value) in self._places:
            return self._places[id(value)]
        if not isinstance(value, tuple | frozenset):
            self._places[id(value)] = len(self._places)
        if len(self._places) > _MOST_OBJECTS:
            raise UntraceableError(f"the cell holds over {_MOST_OBJECTS} objects, as in {name}")
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return Tensor
        if isinstance(value, np.ndarray):
            self._readings.append((value.tobytes, value.tobytes()))
            return value.shape, value.dtype, self._readings[-1][1]
        if isinstance(value, dict | list | set | deque):
            self._containers.append((name, value, value.copy()))
        if isinstance(value, dict):
            return tuple((k, self._describe(v, f"{name}.{k}", depth)) for k, v in value.items())
        if isinstance(value, tuple | frozenset | list | set | deque):
            return type(value), *[self._describe(item, name, depth) for item in value]
        if isinstance(value, nn.Module):
            return self._describe_module(value, name, depth)
        if isinstance(value, types.FunctionType):
            self._functions.append(value)
        is_ours = type(value).__module__.partition(".")[0] == "rnnprim"
        if is_ours or isinstance(value, _OPAQUE) or depth == _DEEPEST:
            return _Same(value)
        slots = getattr(type(value), "__slots__", ())

        def read() -> list[_Same]:
            return [_Same(getattr(value, slot, None)) for slot in slots]

        self._readings += [(read, read())] if slots else []
        held = getattr(value, "__dict__", None), *[each.value for each in read()]
        return _Same(value), self._describe(held, name, depth + 1)

    def _describe_module(self, module: nn.Module, name: str, depth: int) -> Any:
        attributes = vars(module)
        self._classes.append(type(module))
        self._containers.append((name, attributes, attributes.copy()))
        if any(attributes.get(hooks) for hooks in _HOOKS):
            self.hooked = self.hooked or name
        return type(module), *[
            (key, self._describe(value, name if key[:1] == "_" else f"{name}.{key}", depth))
            for key, value in attributes.items()
            if key not in _UNREAD
        ]

    def is_current(self) -> bool:
        """Whether the cell holds the very same objects as it did. It runs at every call."""
        try:
            same = all(map(operator.is_, itertools.chain.from_iterable(self._views), self._values))
        except RuntimeError:  # another thread changed the size of a container
            return False
        for get, value in self._outside:
            if get() is not value:
                return False
        return same and not (self._readings and any(read() != old for read, old in self._readings))

    @contextlib.contextmanager
    def installed(self, stand_ins: Mapping[int, Tensor]) -> Iterator[list[str]]:
        """Makes the cell as it was, with stand-ins for the tensors of these ids, for a while.

        Whatever the cell does to itself meanwhile is undone, and then named in the list.
        """
        changed: list[str] = []
        with lock:
            undo = []
            for name, container, items in self._containers:
                if isinstance(items, dict):
                    items = {key: stand_ins.get(id(item), item) for key, item in items.items()}
                elif isinstance(items, list):
                    items = [stand_ins.get(id(item), item) for item in items]
                undo.append((name, container, items, container.copy()))
                if _difference(container, items) is not None:
                    _fill(container, items)
            outside = [(variable, variable.get()) for variable in self._variables]
            try:
                yield changed
            finally:
                for variable, value in outside:
                    if variable.get() is not value:
                        changed.append(variable.name)
                        variable.restore(value)
                for name, container, items, before in undo:
                    if (key := _difference(container, items)) is not None:
                        changed.append(name + key)
                    if _difference(container, before) is not None:
                        _fill(container, before)


def _difference(container: Any, items: Any) -> str | None:
    """None if both hold the same objects; else a key where they differ, if they have keys."""
    if isinstance(items, dict):
        keys = (
            k for k in (*items, *container) if container.get(k, _fill) is not items.get(k, _fill)
        )
        return next((f".{key}" for key in keys), None)
    if isinstance(items, set):
        return None if container == items else ""
    return None if len(container) == len(items) and all(map(operator.is_, container, items)) else ""


def _stand_in(value: Any) -> Any:
    """For a key: a plain value counts by what it is, and any other by which object it is."""
    if not isinstance(value, PLAIN):
        return _Same(value)
    return type(value), repr(value) if isinstance(value, float) else value


class _Same:
    """Stands in a key for one object, and keeps it alive so that no other takes its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value
