"""Turns a group of elementwise tensors into a vector program, and chooses how it walks memory."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

from .._core.graph.steps import OPERATIONS, REGISTER_FLOATS
from .layout import LINE, Place, merged, order_of, round_up
from .tensor import Shape, Tensor, count_uses

_LOAD, _COPY = OPERATIONS["load"], OPERATIONS["copy"]
_PAIRS = OPERATIONS.keys() - {"less_equal"}  # some names join those of two operations
_TURNED = {"add": "add", "multiply": "multiply", "subtract": "from"}  # with the operands swapped
COPY_CODE = [_LOAD, 0, 0, 0, 0, 1]  # from the first place to the second
# Floats of a tile, and of all that are in use together. Longer ones are decoded less often; the
# registers and the operands that stream past them share L1.
_TILE, _NEAR_FLOATS = 1024, REGISTER_FLOATS // 2
_COPY_TILE = 1 << 14  # a plain copy has no registers, and is cut only for the threads' sake
_PLAIN = 0, 1, -1  # strides along which whole vectors move
_ROW_COST = 3  # starting a row takes about as long as moving this many elements one by one


def compile_group(
    group: Sequence[Tensor], loads: Mapping[Tensor, Place], stores: Mapping[Tensor, list[Place]]
) -> tuple[list[int], list[Place], int]:
    """The instructions, the places that they name, and how many registers they use."""
    uses = count_uses(group)
    operations = {tensor: (tensor.params, tensor.args) for tensor in group}
    for tensor in group:
        for side, first in enumerate(tensor.args if len(tensor.args) == 2 else ()):
            if first in operations and uses[first] == 1 and not stores[first]:
                second = _TURNED.get(tensor.params) if side else tensor.params
                if (pair := f"{operations[first][0]}_{second}") in _PAIRS:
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
        sources = map(registers.__getitem__, (args + args[:1] * 2)[:3])
        # The result gets a register of its own: an operand's may hold one vector for all.
        out, stored = new_register(tensor), [*map(number, stores[tensor])] or [-1]
        code += OPERATIONS[operation], out, *sources, stored[0]
        for store in stored[1:]:
            code += _COPY, out, out, out, out, store
        for arg in args:
            uses[arg] -= 1
        for each in *args, tensor:
            if not uses.get(each) and each in registers:
                free.append(registers.pop(each))
    return code, places, len(free) + len(registers)


def choose_walk(
    places: Sequence[Place], registers: int
) -> tuple[Shape, list[Shape], tuple[int, int, int]]:
    """The shape, each place's strides, and the tile's rows, columns and room in a register.

    The last place is one that is stored.
    """
    stored = places[-1]
    shape, strides = merged(stored.shape, [place.strides for place in places], order_of(stored))
    if len(shape) < 2:
        shape = [1, *shape] if shape else [1, 1]
        strides = [[0, *each] if each else [0, 0] for each in strides]
        if shape[1] == 1:
            strides[-1][1] = 1

    def cost(axis: int) -> float:
        return sum([_ROW_COST / shape[axis] + (each[axis] not in _PLAIN) for each in strides])

    axes = list(range(len(shape)))
    column = min(reversed(axes), key=cost) if shape[-2] > 1 else axes[-1]
    axes.remove(column)
    # Rows along which a scattered place is dense let it be transposed in whole squares.
    crossed = [a for each in strides if each[column] not in _PLAIN for a in axes if each[a] == 1]
    crossed = [axis for axis in crossed if shape[axis] >= LINE]
    row = crossed[0] if crossed else max(reversed(axes), key=lambda axis: min(shape[axis], LINE))
    axes.remove(row)
    axes += row, column

    floats = _COPY_TILE
    if registers:
        floats = min(_TILE, max(_NEAR_FLOATS // registers // LINE * LINE, LINE * LINE))
    columns = _even_part(shape[column], max(floats // LINE, LINE) if crossed else floats, LINE)
    # Rows are padded to whole vectors of 4, 8 or 16 floats, if they fill one.
    width = columns if columns < 4 else round_up(columns, min(LINE, 1 << columns.bit_length() - 1))
    rows = _even_part(shape[row], floats // width, LINE if floats // width >= LINE else 1)
    tile = rows, columns, round_up(rows * width, LINE)
    arranged = operator.itemgetter(*axes)
    return arranged(shape), [*map(arranged, strides)], tile


def _even_part(size: int, limit: int, unit: int) -> int:
    """The length, in whole units, that cuts `size` about evenly into parts within the limit."""
    if size <= limit:
        return size
    limit = limit // unit * unit
    return round_up(-(-size // -(-size // limit)), unit)
