"""A graph as the JSON and the arrays of a saved file. docs/loading.md has the layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from .._runtime.checks import Array
from .._storage import saved
from .._storage.tensors import open_safetensors
from .graph import Document, Graph, Metadata, Node, Port, check_size, make_graph


def encode(document: Document, precisions: Mapping[str, Any]) -> saved.Contents:
    """The settings and the arrays of a file."""
    arrays: dict[str, Array] = {}
    settings = document._asdict()
    settings |= {"graph": _encode(document.graph, arrays), "metadata": document.metadata._asdict()}
    return settings | {"precision": precisions}, arrays


def read(source: bytes | BinaryIO) -> tuple[Document, Any]:
    """What `encode` was given, from a file that anyone may have written."""
    if isinstance(source, bytes):
        settings, arrays = saved.loads(source, whole=True)
    else:
        source.seek(0)
        settings, arrays = saved.read(*open_safetensors(source), whole=True)
    graph = _Decoder(arrays).model(settings["graph"])
    defaults = _ports(settings.get("defaults", []))
    names = [port.name for port in defaults]
    if len(graph.constants.keys() & names) != len(names):
        raise ValueError("an input with a default has no constant, or is listed twice")
    metadata = Metadata(**settings.get("metadata", {"custom_metadata_map": {}}))
    _, *texts, version = metadata
    if (
        not _is_list_of([*metadata.custom_metadata_map.values(), *texts], str)
        or type(version) is not int
    ):
        raise ValueError("its metadata is damaged")
    return Document(graph, int(settings["opset"]), defaults, metadata), settings["precision"]


def _encode(graph: Graph, arrays: dict[str, Array]) -> dict[str, Any]:
    """The graph's JSON. Its arrays are added to `arrays`, under their own names where they can."""

    def stored(name: str, array: Array) -> str:
        while name in arrays or name == "__metadata__":  # safetensors keeps that one for itself
            name = f"{name}#{len(arrays)}"
        arrays[name] = array
        return name

    def attribute(node: Node, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return {"tensor": stored(node.name, value)}
        return {"graph": _encode(value, arrays)} if isinstance(value, Graph) else value

    return {
        "inputs": graph.inputs,
        "outputs": graph.outputs,
        "constants": {name: stored(name, array) for name, array in graph.constants.items()},
        "nodes": [
            node._replace(attributes={k: attribute(node, v) for k, v in node.attributes.items()})
            for node in graph.nodes
        ],
    }


def _is_list_of(values: Any, *kinds: type) -> bool:
    return type(values) is list and all(type(value) in kinds for value in values)


def _ports(data: Any) -> list[Port]:
    ports = [Port(*port) for port in data]
    for name, kind, shape in ports:
        has_shape = shape is None or _is_list_of(shape, int, str, type(None))
        if not (has_shape and _is_list_of([name, kind], str)):
            raise ValueError(f"the input or output {name!r:.80} is damaged")
    return ports


class _Decoder:
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._unused, self._count = dict(arrays), 0

    def model(self, data: Any) -> Graph:
        graph = self._graph(data, 0)
        if self._unused:
            raise ValueError(f"the tensor {min(self._unused)!r} belongs to no node")
        return graph

    def _array(self, key: str) -> Array:
        if key not in self._unused or self._unused[key].dtype.kind not in "biuf":
            raise ValueError(f"the tensor {key!r} is missing, complex, or used twice")
        return self._unused.pop(key)

    def _graph(self, data: Any, depth: int) -> Graph:
        self._count += len(data["nodes"])
        check_size(self._count, depth)
        inputs, outputs = _ports(data["inputs"]), _ports(data["outputs"])
        constants = {name: self._array(key) for name, key in data["constants"].items()}
        nodes = [self._node(Node(*fields), depth) for fields in data["nodes"]]
        return make_graph(inputs, outputs, constants, nodes)

    def _node(self, node: Node, depth: int) -> Node:
        names = [node.name, node.operator], node.inputs, node.outputs
        if not all(_is_list_of(each, str) for each in names):
            raise ValueError(f"the node {node.name!r:.80} is damaged")
        for key, value in node.attributes.items():
            if type(value) is dict and "graph" in value:
                node.attributes[key] = self._graph(value["graph"], depth + 1)
            elif type(value) is dict:
                node.attributes[key] = self._array(value["tensor"])
        return node
