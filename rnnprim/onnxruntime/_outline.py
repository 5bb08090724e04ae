"""An ONNX file's operators and sizes, found by stepping over its weights.

The protobuf library copies all of a file, which takes about as long as ONNX Runtime needs to open
it. An outline only chooses the engine: what runs is read by formats/_onnx_reader.py, over that
library. The numbers are those of the fields in onnx.proto.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple

Fields = defaultdict[int, list[Any]]
"""The values of a message's fields by number: integers, or views of their bytes."""

_INTEGER, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_MODEL_GRAPH, _MODEL_TRAINING, _MODEL_FUNCTION, _FUNCTION_NODE = 7, 20, 25, 7
_GRAPH_NODE, _GRAPH_NAME, _GRAPH_INITIALIZER, _GRAPH_DOC = 1, 2, 5, 10
_GRAPH_INPUT, _GRAPH_OUTPUT, _GRAPH_SPARSE, _SPARSE_VALUES, _VALUE_NAME = 11, 12, 15, 1, 1
_NODE_INPUT, _NODE_OUTPUT, _NODE_OPERATOR, _NODE_ATTRIBUTE = 1, 2, 4, 5
_ATTRIBUTE_TENSOR, _ATTRIBUTE_GRAPH = 5, 6
_TENSOR_DIMS, _TENSOR_NAME, _TENSOR_EXTERNAL, _ENTRY_KEY, _ENTRY_VALUE = 1, 8, 13, 1, 2
LOOPS = "Loop", "Scan"


class OutlineNode(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    is_in_loop: bool


class Outline:
    """Of all the graphs and functions in a file. A damaged one raises some `Exception`."""

    def __init__(self, data: memoryview) -> None:
        self.nodes: list[OutlineNode] = []
        self.shapes: dict[str, list[int]] = {}  # of the constants
        self.external_files: set[str] = set()
        self._model = _fields(data)
        (self._graph,) = map(_fields, self._model[_MODEL_GRAPH])
        self._add_graph(self._graph, is_in_loop=False)
        for function in map(_fields, self._model[_MODEL_FUNCTION]):
            for node in function[_FUNCTION_NODE]:
                self._add_node(_fields(node), is_in_loop=False)

    def weights(self, name: str) -> int:
        """How many numbers a constant has; 0 for any other value."""
        return math.prod(self.shapes.get(name, [0]))

    def empty_model(self) -> bytes:
        """A model with the same inputs, versions and metadata, and no nodes."""
        graph = self._graph
        sparse = [_fields(each)[_SPARSE_VALUES][0] for each in graph[_GRAPH_SPARSE]]
        constants = {_name(each, _TENSOR_NAME) for each in graph[_GRAPH_INITIALIZER] + sparse}
        inputs = [each for each in graph[_GRAPH_INPUT] if _name(each, _VALUE_NAME) not in constants]
        kept = {number: graph[number] for number in (_GRAPH_NAME, _GRAPH_DOC)}
        empty = _message(kept | {_GRAPH_INPUT: inputs, _GRAPH_OUTPUT: inputs[:1]})
        changes = {_MODEL_GRAPH: [empty], _MODEL_TRAINING: [], _MODEL_FUNCTION: []}
        return _message(self._model | changes)

    def _add_graph(self, graph: Fields, is_in_loop: bool) -> None:
        for tensor in map(_fields, graph[_GRAPH_INITIALIZER]):
            self._add_constant(_text(tensor[_TENSOR_NAME][-1]), tensor)
        for node in graph[_GRAPH_NODE]:
            self._add_node(_fields(node), is_in_loop)

    def _add_node(self, fields: Fields, is_in_loop: bool) -> None:
        inputs, outputs = map(_text, fields[_NODE_INPUT]), map(_text, fields[_NODE_OUTPUT])
        node = OutlineNode(_text(fields[_NODE_OPERATOR][-1]), [*inputs], [*outputs], is_in_loop)
        self.nodes.append(node)
        if node.operator not in ("Constant", "If", *LOOPS):
            return
        for attribute in map(_fields, fields[_NODE_ATTRIBUTE]):
            for tensor in attribute[_ATTRIBUTE_TENSOR]:
                self._add_constant(node.outputs[0], _fields(tensor))
            for graph in attribute[_ATTRIBUTE_GRAPH]:
                self._add_graph(_fields(graph), is_in_loop or node.operator in LOOPS)

    def _add_constant(self, name: str, tensor: Fields) -> None:
        self.shapes[name] = [size for dims in tensor[_TENSOR_DIMS] for size in _unpacked(dims)]
        for entry in map(_fields, tensor[_TENSOR_EXTERNAL]):
            if entry[_ENTRY_KEY] == [b"location"]:
                self.external_files.update(map(_text, entry[_ENTRY_VALUE]))


def _fields(data: memoryview) -> Fields:
    fields: Fields = defaultdict(list)
    place, end = 0, len(data)
    while place < end:
        key, place = _integer(data, place)
        number, wire_type = key >> 3, key & 7
        if wire_type == _BYTES:
            size, start = _integer(data, place)
            place = start + size
            fields[number].append(data[start:place])
        elif wire_type == _INTEGER and number:
            value, place = _integer(data, place)
            fields[number].append(value)
        else:  # a float, which is of no use here; or damage, which has no size
            place += _FIXED_SIZES[wire_type]
    if place > end:
        raise ValueError("the file is truncated")
    return fields


def _integer(data: memoryview, place: int) -> tuple[int, int]:
    """The integer that starts here, seven bits to a byte, and the place after it."""
    if (value := data[place]) < 0x80:
        return value, place + 1
    value = 0
    for index, byte in enumerate(data[place : place + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, place + index + 1
    raise ValueError("an integer has no end")


def _unpacked(field: int | memoryview) -> list[int]:
    """A repeated field has its integers one by one, or packed as bytes."""
    if isinstance(field, int):
        return [field]
    values, place = [], 0
    while place < len(field):
        value, place = _integer(field, place)
        values.append(value)
    return values


def _text(data: memoryview) -> str:
    return str(data, "utf-8")


def _name(message: memoryview, number: int) -> str:
    return _text(_fields(message)[number][-1])


def _message(fields: dict[int, list[Any]]) -> bytes:
    parts = []
    for number, values in fields.items():
        for value in values:
            if isinstance(value, int):
                parts += [_encoded(number << 3 | _INTEGER), _encoded(value)]
            else:
                parts += [_encoded(number << 3 | _BYTES), _encoded(len(value)), value]
    return b"".join(parts)


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
