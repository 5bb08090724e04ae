"""Finds the instructions of a function that can change an object, for the watcher."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from types import CodeType
from typing import Any

from .watcher import Routine

Action = tuple[str, int, Any]  # see Routine
_ENDS = {  # the next instruction does not follow these
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
}


def _call(name: str, count: int) -> Action | None:
    """Below its arguments a call has the function, and perhaps an entry for `self`."""
    if name in ("CALL", "CALL_METHOD"):
        return "on_call", count + 2, "plain"
    if name == "CALL_FUNCTION":
        return "on_call", count + 1, "plain"
    if name in ("CALL_KW", "CALL_FUNCTION_KW"):
        return "on_call", count + (3 if name == "CALL_KW" else 2), "named"
    if name != "CALL_FUNCTION_EX":
        return None
    if sys.version_info >= (3, 14):
        return "on_call", 4, "starred"
    return "on_call", (3 if sys.version_info >= (3, 11) else 2) + (count & 1), "starred"


def _action(code: CodeType, instruction: dis.Instruction) -> Action | None:
    name, count, label = instruction.opname, instruction.arg or 0, instruction.argval
    if name in ("STORE_ATTR", "DELETE_ATTR"):
        return "on_attribute", 1, label
    if name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
        return "on_item", 2, name == "STORE_SUBSCR"
    if name == "STORE_SLICE":
        return "on_change", 3, None
    if name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
        return "on_global", 0, label
    if name in ("STORE_DEREF", "DELETE_DEREF"):
        index = count if sys.version_info >= (3, 11) else code.co_nlocals + count
        return "on_variable" if label in code.co_freevars else "on_own_variable", ~index, label
    if name.startswith("INPLACE_") or (name == "BINARY_OP" and instruction.argrepr.endswith("=")):
        return "on_augmented", 2, None
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return "on_property", 1, label
    if name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
        return "on_lookup", 2, None
    if name == "IS_OP":
        return "on_identity", 2, None
    if name in ("SETUP_WITH", "BEFORE_WITH"):
        return "on_with", 1, None
    return _call(name, count)


def _depths(code: CodeType) -> tuple[int, ...] | None:
    """The depth of the stack before each instruction, as the compiler counts it.

    None if two paths disagree, or leave the frame's room.
    """
    bytecode = dis.Bytecode(code)
    instructions = [*bytecode]
    places = {each.offset: place for place, each in enumerate(instructions)}
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    pending = [(0, 0), *[(places[h.target], h.depth + (2 if h.lasti else 1)) for h in handlers]]
    found: dict[int, int] = {}
    while pending:
        place, depth = pending.pop()
        each = instructions[place]
        if found.get(each.offset, depth) != depth or not 0 <= depth <= code.co_stacksize:
            return None
        if each.offset in found:
            continue
        found[each.offset] = depth
        if each.opcode in dis.hasjrel:
            effect = dis.stack_effect(each.opcode, each.arg, jump=True)
            pending.append((places[each.argval], depth + effect))
        if each.opname == "RETURN_GENERATOR":  # it goes on with the value that it is sent
            pending.append((place + 1, depth + 1))
        elif each.opname not in _ENDS:
            pending.append((place + 1, depth + dis.stack_effect(each.opcode, each.arg, jump=False)))
    return tuple(found.get(offset, 0) for offset in range(0, len(code.co_code), 2))


@functools.lru_cache(256)
def guards_a_raise(code: CodeType, offset: int) -> bool:
    """Whether the next branch from this instruction on has a side that does nothing but raise."""
    instructions = [*dis.get_instructions(code)]

    def end_of_block(start: int) -> dis.Instruction:
        later = (each for each in instructions if each.offset >= start)
        return next(e for e in later if e.opname in _ENDS or e.opcode in dis.hasjrel + dis.hasjabs)

    # While an instruction runs, a frame may point at the inline cache that follows it.
    branch = end_of_block(max(each.offset for each in instructions if each.offset <= offset))
    if not branch.opname.startswith("POP_JUMP"):
        return False
    sides = end_of_block(branch.offset + 1), end_of_block(branch.argval)
    return any(side.opname == "RAISE_VARARGS" for side in sides)


def routine_of(code: CodeType, is_trusted: bool, on_entry: str | None = None) -> Routine:
    starred = [f for f in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS) if code.co_flags & f]
    arguments = code.co_argcount + code.co_kwonlyargcount + len(starred)
    cells = [name for name in code.co_cellvars if name not in code.co_varnames]
    own_cells = cells if sys.version_info >= (3, 11) else code.co_cellvars
    variables = code.co_nlocals + len(own_cells) + len(code.co_freevars)
    if is_trusted:
        return Routine(code, None, None, on_entry, arguments, variables)
    actions: list[Action | None] = [None] * (len(code.co_code) // 2)
    prefixes: list[int] = []  # some versions have one event for an instruction and its prefixes
    for instruction in dis.get_instructions(code):
        prefixes.append(instruction.offset // 2)
        if instruction.opname != "EXTENDED_ARG":
            for place in prefixes:
                actions[place] = _action(code, instruction)
            prefixes.clear()
    depths = None
    if (3, 12) <= sys.version_info < (3, 14) and (depths := _depths(code)) is None:
        return Routine(code, None, None, "on_unreadable", arguments, variables)
    return Routine(code, tuple(actions), depths, on_entry, arguments, variables)
