"""Reads a pickle as plain data.

Nothing is imported and nothing is called: where the pickle asks for a call, a `Unmade` records it.
`pickle.Unpickler` with a restricted `find_class` would still hash nested tuples without bound and
size its memo by a number in the file.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

MAX_INSTRUCTIONS = 5_000_000  # a tensor takes about 30, a word of a vocabulary 3

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"),
}


@dataclass(frozen=True)
class Global:
    """A class or function, by name."""

    module: str
    name: str


@dataclass(eq=False, repr=False)
class Unmade:
    """An object that was not made: its constructor, arguments, items and attributes."""

    function: Any
    arguments: Any
    items: dict[str, Any] = field(default_factory=dict)
    state: Any = None


def read_pickle(stream: Any, persistent: Callable[[Any], Any] = lambda _: None) -> Any:
    """The next pickle of `stream`, whose `read(n)` must not allocate more than it holds.

    Sets become lists, and keys strings. `persistent` resolves references to outside data.
    """
    machine = _Machine(persistent)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > MAX_INSTRUCTIONS:
                raise ValueError(f"it is over the limit of {MAX_INSTRUCTIONS:,} instructions")
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        raise ValueError(f"the checkpoint's index is truncated or damaged: {error}") from error


class _Machine:
    def __init__(self, persistent: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[str, Any] = {}  # string keys, since a file can make integers collide
        self._persistent = persistent

    def _pop(self, count: int | None = None) -> list[Any]:
        """The top `count` values, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("an instruction lacks its operands")
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[str(len(self._memo) if argument is None else argument)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[str(argument)])
            case "NONE" | "NEWTRUE" | "NEWFALSE":
                stack.append(_CONSTANTS[opcode])
            case "MARK":
                self._marks.append(len(stack))
            case "POP" | "POP_MARK":
                self._pop(1 if opcode == "POP" else None)
            case "EMPTY_TUPLE" | "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(self._pop(int(opcode[-1])))
            case "TUPLE" | "LIST" | "FROZENSET":
                stack.append(self._pop())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._pop(1 if opcode == "APPEND" else None)
                if isinstance(stack[-1], Unmade):
                    items = stack[-1].items
                    items.update({str(i): value for i, value in enumerate(values, len(items))})
                else:
                    stack[-1].extend(values)
            case "SETITEM" | "SETITEMS":
                values = self._pop(2 if opcode == "SETITEM" else None)
                items = stack[-1].items if isinstance(stack[-1], Unmade) else stack[-1]
                for key, value in zip(values[::2], values[1::2], strict=True):
                    items[str(key) if isinstance(key, str | int) else f"#{len(items)}"] = value
            case "GLOBAL" | "STACK_GLOBAL":
                module, name = self._pop(2) if argument is None else argument.split(" ", 1)
                if not (isinstance(module, str) and isinstance(name, str)):
                    raise ValueError("a class has no name")
                stack.append(Global(module, name))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                stack.append(Unmade(*self._pop(3 if opcode == "NEWOBJ_EX" else 2)[:2]))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                stack.append(self._persistent(stack.pop()))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"torch.save does not write the pickle instruction {opcode}")
