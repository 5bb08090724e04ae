"""What the reader of ONNX files gives, with its tensors read and its nodes in order."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._runtime.checks import Array
from ..formats._onnx_reader import StoredGraph, StoredModel, StoredNode
from ..formats._onnx_tensors import NARROW_BITS, NUMERIC_TYPES, StoredTensor
from .graph import Document, Graph, Node, check_size, make_graph

_READABLE = NUMERIC_TYPES - {"complex64", "complex128"}


def read(model: StoredModel) -> tuple[Document, list[str]]:
    """The model, and what it holds that cannot be read."""
    loader = _Loader()
    graph = loader.graph(model.graph, 0)
    if "" not in model.opsets and any("." not in node.operator for node in graph.walk()):
        raise ValueError("it is truncated or damaged: it does not give its opset")
    # Before version 4 every initializer had to be listed as an input, so none is meant as one.
    listed = model.graph.inputs if model.ir_version >= 4 else []
    defaults = list({p.name: p for p in listed if p.name in graph.constants}.values())
    document = Document(graph, model.opsets.get("", 1), defaults, model.metadata)
    return document, [*loader.problems, *_narrow_uses(model.graph, ChainMap())]


def _narrow_uses(graph: StoredGraph, outer: ChainMap[str, str]) -> Iterator[str]:
    """A constant of a type such as int4 has been widened, so nothing may depend on its type."""
    types = {name: tensor.type for name, tensor in graph.initializers.items()}
    for node in graph.nodes:
        for value in node.attributes.values():
            if isinstance(value, StoredTensor):
                types |= dict.fromkeys(node.outputs, value.type)
    own = {name: kind for name, kind in types.items() if kind in NARROW_BITS}
    narrow = outer.new_child(own) if own else outer
    has_any = bool(narrow)
    for node in graph.nodes:
        if has_any and node.operator.rpartition(".")[2] not in ("Cast", "DequantizeLinear"):
            typed = node.inputs[1:] if node.operator == "CastLike" else node.inputs
            yield from (f"{node.operator} on type {narrow[n]}" for n in typed if n in narrow)
        for inner in node.graphs:
            yield from _narrow_uses(inner, narrow)
    yield from (f"an output of type {narrow[p.name]}" for p in graph.outputs if p.name in narrow)


class _Loader:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self.problems: list[str] = []

    def graph(self, stored: StoredGraph, depth: int) -> Graph:
        check_size(len(stored.nodes), depth)
        constants = {name: self._array(tensor) for name, tensor in stored.initializers.items()}
        inputs = [port for port in stored.inputs if port.name not in constants]
        nodes = [self._node(node, depth) for node in stored.nodes]
        return make_graph(inputs, stored.outputs, constants, nodes)

    def _node(self, node: StoredNode, depth: int) -> Node:
        name = node.name
        while name in self._names:
            name = f"{name}#{len(self._names)}"
        self._names.add(name)
        attributes = {key: self._value(value, depth) for key, value in node.attributes.items()}
        return Node(name, node.operator, node.inputs, node.outputs, attributes)

    def _value(self, value: Any, depth: int) -> Any:
        if type(value) is StoredGraph:
            return self.graph(value, depth + 1)
        return self._array(value) if isinstance(value, StoredTensor) else value

    def _array(self, tensor: StoredTensor) -> Array:
        if tensor.type not in _READABLE:
            self.problems.append(f"a constant of type {tensor.type}")
            return np.zeros(0)
        return tensor.read()
