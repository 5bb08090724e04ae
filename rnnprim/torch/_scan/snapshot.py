"""All that a cell holds or reads, so that a change which its trace would miss is noticed."""

from __future__ import annotations

import contextlib
import itertools
import logging
import operator
import os
import random
import threading
import types
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from .recorder import UntraceableError
from .variables import MOST_OBJECTS, PLAIN, Reach, Variable, is_followed, slots_of

_OPAQUE = types.BuiltinFunctionType, logging.Logger
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
# What every module has, but for what a step can read.
_UNREAD = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules", *_HOOKS}
_DEEPEST = 5  # objects within objects, other than submodules, whose attributes are followed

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
    """The attributes of a cell and of its submodules, with the containers and objects in them;
    and in the same way the variables that their code reads.

    Cells with equal `key`s run the same code, each on its own `tensors`.
    """

    def __init__(self, cell: nn.Module) -> None:
        self.cell = cell
        self.tensors: list[Tensor] = []
        self.hooked = ""  # the name of a module that has hooks
        self.generators: list[Any] = []  # of random numbers
        self._containers: list[tuple[str, Any, Any]] = []  # a name, the container and a copy
        self._arrays: list[tuple[str, Any, bytes]] = []
        self._slots: list[Variable] = []
        self._places: dict[int, int] = {}
        self._reach = reach = Reach()
        found = [self._describe(cell, "cell", 0)]
        while True:  # each variable may lead to more code, and that to more variables
            reach.extend()
            if not (new := reach.variables[len(found) - 1 :]):
                break
            for name, get, _ in new:
                value = get()
                found.append(_Same(value) if is_followed(value) else self._describe(value, name, 0))
        self.key: Hashable = tuple(found)
        self._variables = [(each, each.get()) for each in reach.variables + self._slots]
        self._getters = [(each.get, value) for each, value in self._variables]
        self._views = [_items(container) for _, container, _ in self._containers]
        self._views.append([object()])  # marks the end, so that a longer or shorter run differs
        self._values = list(itertools.chain(*self._views))

    def _describe(self, value: Any, name: str, depth: int) -> Any:
        if isinstance(value, PLAIN):
            return type(value), repr(value) if isinstance(value, float) else value
        if id(value) in self._places:
            return self._places[id(value)]
        if not isinstance(value, tuple | frozenset):
            self._places[id(value)] = len(self._places)
        if len(self._places) > MOST_OBJECTS:
            raise UntraceableError(f"the cell holds over {MOST_OBJECTS} objects, as in {name}")
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return Tensor
        if isinstance(value, np.ndarray):
            self._arrays.append((name, value, value.tobytes()))
            return value.shape, value.dtype, self._arrays[-1][2]
        if isinstance(value, dict | list | set | deque):
            self._containers.append((name, value, value.copy()))
        if isinstance(value, dict):
            return tuple((k, self._describe(v, f"{name}.{k}", depth)) for k, v in value.items())
        if isinstance(value, tuple | frozenset | list | set | deque):
            return type(value), *[self._describe(item, name, depth) for item in value]
        if isinstance(value, nn.Module):
            return self._describe_module(value, name, depth)
        is_ours = type(value).__module__.partition(".")[0] == "rnnprim"
        if isinstance(value, types.FunctionType):
            self._reach.add_part(value)
        elif isinstance(value, type | types.ModuleType):
            self._reach.follow(value, name)
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif not (is_ours or isinstance(value, _OPAQUE) or depth == _DEEPEST):
            self._reach.follow(type(value), name)
            self._slots += (slots := slots_of(value, name))
            held = getattr(value, "__dict__", None), *[slot.get() for slot in slots]
            return _Same(value), self._describe(held, name, depth + 1)
        return _Same(value)

    def _describe_module(self, module: nn.Module, name: str, depth: int) -> Any:
        attributes = vars(module)
        self._reach.add_part(type(module))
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
        for get, value in self._getters:
            if get() is not value:
                return False
        return same and not (self._arrays and any(a.tobytes() != b for _, a, b in self._arrays))

    def changes(self) -> list[str]:
        """The names of what makes it no longer current."""
        return _changes(self._containers, self._variables, self._arrays)

    @contextlib.contextmanager
    def installed(self, stand_ins: Mapping[int, Tensor]) -> Iterator[list[str]]:
        """Makes the cell as it was, with stand-ins for the tensors of these ids, for a while.

        Whatever the cell does to itself meanwhile is undone, and then named in the list.
        """
        changed: list[str] = []
        with lock:
            before = (
                [(name, container, container.copy()) for name, container, _ in self._containers],
                [(variable, variable.get()) for variable, _ in self._variables],
                [(name, array, array.tobytes()) for name, array, _ in self._arrays],
            )
            wanted = (
                [(name, it, _replaced(items, stand_ins)) for name, it, items in self._containers],
                [(variable, stand_ins.get(id(it), it)) for variable, it in self._variables],
                self._arrays,
            )
            try:
                _restore(*wanted)
                yield changed
            finally:
                changed += _changes(*wanted)
                _restore(*before)


def _replaced(items: Any, stand_ins: Mapping[int, Tensor]) -> Any:
    def new(item: Any) -> Any:
        if type(item) is weakref.ref and id(item()) in stand_ins:  # as `nn.LSTM` has to its weights
            return weakref.ref(stand_ins[id(item())])
        return stand_ins.get(id(item), item)

    if isinstance(items, dict):
        return {key: new(item) for key, item in items.items()}
    return [*map(new, items)] if isinstance(items, list) else items


def _changes(containers: Any, variables: Any, arrays: Any) -> list[str]:
    keys = [(name, _difference(container, items)) for name, container, items in containers]
    names = [name + key for name, key in keys if key is not None]
    names += [variable.name for variable, value in variables if variable.get() is not value]
    return names + [name for name, array, data in arrays if array.tobytes() != data]


def _restore(containers: Any, variables: Any, arrays: Any) -> None:
    for _, container, items in containers:
        if _difference(container, items) is not None:
            _fill(container, items)
    for variable, value in variables:
        variable.restore(value)
    for _, array, data in arrays:
        if array.tobytes() != data and array.flags.writeable and not array.dtype.hasobject:
            array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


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


class _Same:
    """Stands in a key for one object, and keeps it alive so that no other takes its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value
