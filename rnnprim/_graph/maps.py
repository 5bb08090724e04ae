"""Turns a group of elementwise tensors into a vector program, and chooses how it walks memory."""

from __future__ import annotations

import operator
from collections.abc import Container, Mapping, Sequence

import numpy as np

from .._core.graph.maps import OPERATIONS, TYPES
from .layout import LINE, Place, merged, order_of
from .primitives import F16
from .sizes import Shape, roughly
from .tensor import BOOL, F32, Tensor, count_uses

_LOAD, _COPY = OPERATIONS["load"], OPERATIONS["copy"]
_FIRSTS = "add", "subtract", "multiply", "maximum"  # some names join one of these and another
_TURNED = {"add": "add", "multiply": "multiply", "subtract": "from"}  # with the operands swapped
_ON_ANY_WORD = "where", "bitwise_and", "bitwise_or", "bitwise_xor"
_IN_WORDS = -1  # in place of the operands' type: they need no widening to 64 bits
_TYPE_OF = {np.dtype(name): code for name, code in TYPES.items()}
_TYPE_OF |= {BOOL: TYPES["uint8"], F16: TYPES["uint16"]}
_PLAIN = 0, 1, -1  # strides along which whole vectors move
_ROW_COST = 3  # starting a row takes about as long as moving this many elements one by one


def copy_code(itemsize: int) -> list[int]:
    """From the first place to the second."""
    return [_LOAD, 0, 0, 0, 0, 1, TYPES[f"int{8 * itemsize}"], _IN_WORDS]


def _instruction(operation: str, tensor: Tensor) -> tuple[int, int]:
    """The number of the operation, and the type of its operands."""
    given = tensor.args[-1 if operation == "where" else 0].dtype
    if operation == "convert":
        if F16 in (given, tensor.dtype):
            return OPERATIONS["from_half" if given == F16 else "to_half"], _IN_WORDS
        if tensor.dtype is F32 and np.can_cast(given, np.int32):
            return OPERATIONS["to_float"], _IN_WORDS
        if tensor.dtype == np.int32 and (given is F32 or np.can_cast(given, np.int32)):
            return OPERATIONS["to_integer" if given is F32 else "copy"], _IN_WORDS
    elif given is F32 or (operation in _ON_ANY_WORD and given.itemsize < 8):
        return OPERATIONS[operation], _IN_WORDS
    return OPERATIONS[operation], _TYPE_OF[given]


def compile_group(
    group: Sequence[Tensor],
    loads: Mapping[Tensor, Place],
    stores: Mapping[Tensor, list[Place]],
    delicate: Container[Tensor],
) -> tuple[list[int], list[Place], int]:
    """The instructions, the places that they name, and how many registers they use."""
    uses = count_uses(group)
    operations = {tensor: (tensor.params, tensor.args) for tensor in group}
    for tensor in group:
        if tensor.params == "logistic" and tensor in delicate:
            operations[tensor] = "gradual_logistic", tensor.args
        for side, first in enumerate(tensor.args if len(tensor.args) == 2 else ()):
            is_free = first in operations and uses[first] == 1 and not stores[first]
            if is_free and first.dtype is F32 and operations[first][0] in _FIRSTS:
                second = _TURNED.get(tensor.params) if side else tensor.params
                if (pair := f"{operations[first][0]}_{second}") in OPERATIONS:
                    operations[tensor] = pair, (*operations.pop(first)[1], tensor.args[1 - side])
                    break

    code: list[int] = []
    places: list[Place] = []
    registers: dict[Tensor, int] = {}
    free: list[int] = []

    def number(place: Place) -> int:
        places.append(place)
        return len(places) - 1

    def new_register(tensor: Tensor) -> int:
        registers[tensor] = free.pop() if free else len(registers)
        return registers[tensor]

    for tensor, (operation, args) in operations.items():
        for arg in args:
            if arg not in registers:
                code += _LOAD, new_register(arg), number(loads[arg]), 0, 0, -1
                code += _TYPE_OF[arg.dtype], _IN_WORDS
        sources = map(registers.__getitem__, (args + args[:1] * 2)[:3])
        # The result gets a register of its own: an operand's may hold one vector for all.
        out, stored = new_register(tensor), [*map(number, stores[tensor])] or [-1]
        (opcode, given), own = _instruction(operation, tensor), _TYPE_OF[tensor.dtype]
        code += opcode, out, *sources, stored[0], own, given
        for store in stored[1:]:
            code += (
                _COPY,
                out,
                out,
                out,
                out,
                store,
                own,
                own if tensor.dtype.itemsize == 8 else _IN_WORDS,
            )
        for arg in args:
            uses[arg] -= 1
        for each in *args, tensor:
            if not uses.get(each) and each in registers:
                free.append(registers.pop(each))
    return code, places, len(free) + len(registers)


def choose_walk(places: Sequence[Place]) -> tuple[Shape, list[Shape], bool]:
    """The shape, each place's strides, and whether a place is transposed in the last two axes.

    The last place is one that is stored.
    """
    stored = places[-1]
    shape, strides = merged(stored.shape, [place.strides for place in places], order_of(stored))
    if len(shape) < 2:
        strides = [[0, *each] if each else [0, 0] for each in strides]
        if not shape:
            strides[-1][1] = 1
        return (1, *(shape or [1])), [*map(tuple, strides)], False
    lengths = [*map(roughly, shape)]
    steps = [[*map(roughly, each)] for each in strides]

    def cost(axis: int) -> float:
        return sum(
            [_ROW_COST / lengths[axis] + (0 if each[axis] in _PLAIN else 1) for each in steps]
        )

    axes = list(range(len(shape)))
    axes.remove(column := min(reversed(axes), key=cost))
    # Rows along which a scattered place is dense let it be transposed in whole squares.
    crossed = [a for each in steps if each[column] not in _PLAIN for a in axes if each[a] == 1]
    crossed = [axis for axis in crossed if lengths[axis] >= LINE]
    row = crossed[0] if crossed else max(reversed(axes), key=lambda axis: min(lengths[axis], LINE))
    axes.remove(row)
    arranged = operator.itemgetter(*axes, row, column)
    return arranged(shape), [*map(arranged, strides)], bool(crossed)
