"""An ONNX file as plain data, for `Model` and the loaders, with its local functions inlined.

Tensors are read only when they are asked for. Nothing here knows what an operator means.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .._storage.files import PROTOBUF_LIMIT
from ._guards import MAX_NESTING
from ._onnx_parser import contents, parse
from ._onnx_tensors import DenseTensor, SparseTensor, StoredTensor, TensorSource, type_name

MAX_NODES = 100_000  # of a model, with each call of a function and all nodes that it stands for
MAX_INLINED_ITEMS = 2_000_000  # names and numbers in those nodes, which is seconds of work
_STANDARD = "", "ai.onnx"
_LONGEST_PREFIX = 200  # characters of a call's name that go before those of its nodes
# The kinds of attributes, by their codes.
_FLOAT, _INT, _STRING, _TENSOR, _GRAPH, _FLOATS, _INTS, _STRINGS = range(1, 9)
_SPARSE_TENSOR = 11


class Port(NamedTuple):
    """An input or output. An axis that varies has a name or None in place of its size."""

    name: str
    type: str
    shape: list[int | str | None] | None  # None if even the rank is not declared


class Metadata(NamedTuple):
    """What a file says about itself, under ONNX Runtime's names."""

    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 2**63 - 1  # as in ONNX Runtime, if the file gives none


class StoredNode(NamedTuple):
    name: str  # its own, or else its first output's
    operator: str  # after its domain, unless that is ONNX's own
    inputs: list[str]  # "" stands for one that is left out, and is never the last
    outputs: list[str]
    # Numbers, strings, lists of those, tensors and graphs; None for any other kind.
    attributes: dict[str, Any]

    @property
    def graphs(self) -> list[StoredGraph]:
        return [value for value in self.attributes.values() if type(value) is StoredGraph]


class StoredGraph(NamedTuple):
    inputs: list[Port]  # those with an initializer too
    outputs: list[Port]
    initializers: dict[str, StoredTensor]
    nodes: list[StoredNode]
    annotations: dict[str, Any]  # the messages that describe other values

    def declared_shapes(self) -> dict[str, list[int | str | None] | None]:
        ports = [*self.inputs, *itertools.starmap(_port, self.annotations.items())]
        return {port.name: port.shape for port in ports}

    def with_subgraphs(self) -> list[StoredGraph]:
        """This graph and all inside it, the outer ones first."""
        for graph in (graphs := [self]):
            graphs += [inner for node in graph.nodes for inner in node.graphs]
        return graphs


class StoredModel(NamedTuple):
    graph: StoredGraph
    ir_version: int
    opsets: dict[str, int]  # by domain, with "" for ONNX's own
    metadata: Metadata
    storage: TensorSource


def read_file(file: BinaryIO, head: bytes = b"") -> StoredModel:
    """From an open file, of which the `head` has been read."""
    data = contents(file, head)
    return _read(parse(data), TensorSource(file.name, len(data)))


def read_bytes(data: bytes) -> StoredModel:
    return _read(parse(data), TensorSource(None, len(data)))


def read_proto(model: Any) -> StoredModel:
    """From an `onnx.ModelProto`. Its size is costly to measure, but inlining needs the bound."""
    return _read(model, TensorSource(None, model.ByteSize() if model.functions else PROTOBUF_LIMIT))


def external_files(file: BinaryIO) -> list[Path]:
    """All that a model names as its data, even where it is missing, unused or not allowed."""
    model, storage = parse(contents(file)), TensorSource(file.name, 0)
    tensors = list(_tensors_in(model.graph, storage))
    for function in model.functions:
        attributes = [*function.attribute_proto, *_attributes_of(function.node)]
        tensors += _tensors_of(attributes, storage)
    locations = dict.fromkeys(location for tensor in tensors for location in tensor.locations)
    return list(dict.fromkeys(map(storage.locate, locations)))


def _attributes_of(nodes: Iterable[Any]) -> list[Any]:
    return [attribute for node in nodes for attribute in node.attribute]


def _tensors_in(graph: Any, storage: TensorSource) -> Iterator[StoredTensor]:
    yield from (DenseTensor(tensor, storage) for tensor in graph.initializer)
    yield from (SparseTensor(tensor, storage) for tensor in graph.sparse_initializer)
    yield from _tensors_of(_attributes_of(graph.node), storage)


def _tensors_of(attributes: Iterable[Any], storage: TensorSource) -> Iterator[StoredTensor]:
    for attribute in attributes:
        if attribute.type == _TENSOR:
            yield DenseTensor(attribute.t, storage)
        elif attribute.type == _SPARSE_TENSOR:
            yield SparseTensor(attribute.sparse_tensor, storage)
        elif attribute.type == _GRAPH:
            yield from _tensors_in(attribute.g, storage)


def _read(model: Any, storage: TensorSource) -> StoredModel:
    if not model.HasField("graph"):
        raise ValueError("it is truncated or not ONNX: it has no graph")
    graph = _Reader(model.functions, storage).graph(model.graph, _Frame({}, {}), 0)
    # A function's operators must mean the same in the model's opset, if the model has one.
    opsets = _opsets(each for function in model.functions for each in function.opset_import)
    opsets |= _opsets(model.opset_import)
    return StoredModel(graph, model.ir_version, opsets, _metadata(model), storage)


def _opsets(imports: Iterable[Any]) -> dict[str, int]:
    ordered = sorted(imports, key=lambda each: each.version)
    return {"" if each.domain in _STANDARD else each.domain: each.version for each in ordered}


def _metadata(model: Any) -> Metadata:
    metadata = Metadata(
        custom_metadata_map={_text(each.key): _text(each.value) for each in model.metadata_props},
        producer_name=_text(model.producer_name),
        graph_name=_text(model.graph.name),
        graph_description=_text(model.graph.doc_string),
        domain=_text(model.domain),
        description=_text(model.doc_string),
    )
    has_version = model.HasField("model_version")
    return metadata._replace(version=model.model_version) if has_version else metadata


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def _qualified(domain: str, name: str) -> str:
    return _text(name) if domain in _STANDARD else f"{_text(domain)}.{_text(name)}"


def _port(name: str, value: Any) -> Port:
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind not in (None, "tensor_type"):
        return Port(name, kind.removesuffix("_type"), None)
    shape = [_size(axis) for axis in tensor.shape.dim] if tensor.HasField("shape") else None
    return Port(name, f"tensor({type_name(tensor.elem_type)})", shape)


def _size(axis: Any) -> int | str | None:
    if axis.HasField("dim_value") and axis.dim_value >= 0:
        return int(axis.dim_value)
    return _text(axis.dim_param) or None


class _Frame(NamedTuple):
    """What the names in a function's body mean in one call of it; or nothing, outside of any."""

    values: Mapping[str, str]  # the caller's names for its inputs and outputs
    attributes: Mapping[str, tuple[Any, _Frame]]  # each with the frame that it was written in
    callers: tuple[tuple[str, str], ...] = ()  # the functions that are being inlined
    prefix: str = ""  # for the names of its nodes
    suffix: str = ""  # for those of its other values

    def rename(self, name: str) -> str:
        name = _text(name)
        return self.values.get(name, name + self.suffix) if name else ""

    def rename_all(self, names: Iterable[str]) -> list[str]:
        """Without those at the end that are left out."""
        renamed = list(map(self.rename if self.callers else _text, names))
        while renamed and not renamed[-1]:
            renamed.pop()
        return renamed

    def entering(self, graph: Any) -> _Frame:
        """For a graph in the body, whose own values hide the function's inputs and outputs."""
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(each.values.name for each in graph.sparse_initializer)
        own.update(name for node in graph.node for name in node.output)
        return self._replace(values={k: v for k, v in self.values.items() if k not in own})


class _Reader:
    def __init__(self, functions: Iterable[Any], storage: TensorSource) -> None:
        self._storage = storage
        self._functions = {_signature(each, each.name): each for each in functions}
        self._nodes = self._items = 0
        self._calls = itertools.count(1)

    def graph(self, proto: Any, frame: _Frame, depth: int) -> StoredGraph:
        if frame.callers:
            frame = frame.entering(proto)
        rename, storage = frame.rename, self._storage
        inputs = [_port(rename(value.name), value) for value in proto.input]
        outputs = [_port(rename(value.name), value) for value in proto.output]
        tensors: dict[str, StoredTensor] = {}
        tensors |= {rename(each.name): DenseTensor(each, storage) for each in proto.initializer}
        for each in proto.sparse_initializer:
            tensors[rename(each.values.name)] = SparseTensor(each, storage)
        graph = StoredGraph(inputs, outputs, tensors, [], {})
        axes = sum(1 + len(port.shape or ()) for port in inputs + outputs)
        self._count_items(axes + len(tensors) + len(frame.values))
        self._add_body(graph, proto, frame, depth)
        return graph

    def _count_items(self, count: int) -> None:
        self._items += count
        if self._functions and self._items > MAX_INLINED_ITEMS:
            raise ValueError(
                f"with its functions inlined it has more than {MAX_INLINED_ITEMS} names and numbers"
            )

    def _add_body(self, graph: StoredGraph, body: Any, frame: _Frame, depth: int) -> None:
        """Adds the nodes of a graph's message, or of a function's."""
        self._nodes += len(body.node)
        if self._nodes > MAX_NODES:
            raise ValueError(f"it has more than {MAX_NODES} nodes")
        if depth > MAX_NESTING:
            raise ValueError(f"its graphs and functions are nested more than {MAX_NESTING} deep")
        annotations = getattr(body, "value_info", ())  # onnx 1.15's functions have none
        graph.annotations.update((frame.rename(value.name), value) for value in annotations)
        self._count_items(len(annotations))
        for proto in body.node:
            inputs, outputs = frame.rename_all(proto.input), frame.rename_all(proto.output)
            name = proto.name or next(filter(None, proto.output), proto.op_type)
            operator = _qualified(proto.domain, proto.op_type)
            node = StoredNode(frame.prefix + _text(name), operator, inputs, outputs, {})
            given = _resolved(proto.attribute, frame)
            if self._functions:
                self._count_items(len(proto.input) + len(proto.output) + len(proto.attribute))
                if (signature := _signature(proto, proto.op_type)) in self._functions:
                    self._inline(graph, node, signature, given, frame, depth + 1)
                    continue
            for key, (attribute, written_in) in given.items():
                if written_in is not frame:  # it is read again at every use
                    self._storage.budget.spend(attribute.ByteSize(), f"the attribute {key!r}")
                node.attributes[key] = value = self._attribute(attribute, written_in, depth)
                if type(value) is list:
                    self._count_items(len(value))
            graph.nodes.append(node)

    def _inline(
        self,
        graph: StoredGraph,
        call: StoredNode,
        signature: tuple[str, str],
        given: dict[str, tuple[Any, _Frame]],
        caller: _Frame,
        depth: int,
    ) -> None:
        function = self._functions[signature]
        if signature in caller.callers:
            raise ValueError(f"the function {call.operator} calls itself")
        inputs, outputs = list(map(_text, function.input)), list(map(_text, function.output))
        if len(call.inputs) > len(inputs) or len(call.outputs) > len(outputs):
            raise ValueError(
                f"node {call.name!r} has more inputs or outputs than the function {call.operator}"
            )
        self._storage.budget.spend(function.ByteSize(), f"the function {call.operator}")
        values = dict(itertools.zip_longest(inputs, call.inputs, fillvalue=""))
        copies = []  # an output that is also an input, or another output, needs a node of its own
        for formal, actual in zip(outputs, call.outputs, strict=False):
            if actual and values.setdefault(formal, actual) != actual:
                copies.append((values[formal], actual))
        prefix, suffix = f"{call.name[-_LONGEST_PREFIX:]}/", f"@{next(self._calls)}"
        frame = _Frame(values, {}, (*caller.callers, signature), prefix, suffix)
        defaults = _resolved(function.attribute_proto, frame)
        frame = frame._replace(attributes=defaults | given)
        self._count_items(len(inputs) + len(outputs) + len(defaults))
        self._add_body(graph, function, frame, depth)
        for source, name in copies:
            graph.nodes.append(StoredNode(name, "Identity", [source], [name], {}))

    def _attribute(self, proto: Any, frame: _Frame, depth: int) -> Any:
        kind = proto.type
        if kind == _INT:
            return proto.i
        if kind == _INTS:
            return list(proto.ints)
        if kind == _TENSOR:
            return DenseTensor(proto.t, self._storage)
        if kind == _FLOAT:
            return proto.f
        if kind == _FLOATS:
            return list(proto.floats)
        if kind == _STRING:
            return _text(proto.s)
        if kind == _STRINGS:
            return list(map(_text, proto.strings))
        if kind == _GRAPH:
            return self.graph(proto.g, frame, depth + 1)
        return SparseTensor(proto.sparse_tensor, self._storage) if kind == _SPARSE_TENSOR else None


def _signature(proto: Any, name: str) -> tuple[str, str]:
    """What ties a node to a function. onnx 1.15 has no overloads."""
    return _qualified(proto.domain, name), getattr(proto, "overload", "")


def _resolved(attributes: Iterable[Any], frame: _Frame) -> dict[str, tuple[Any, _Frame]]:
    """By name. One that refers to an attribute which the call lacks is left out."""
    found = {}
    for attribute in attributes:
        if not (referred := attribute.ref_attr_name):
            found[_text(attribute.name)] = attribute, frame
        elif not frame.callers:
            raise ValueError(
                f"the attribute {attribute.name!r} refers to a function's, outside one"
            )
        elif _text(referred) in frame.attributes:
            found[_text(attribute.name)] = frame.attributes[_text(referred)]
    return found
