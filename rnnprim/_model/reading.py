"""An `onnx.ModelProto` as plain data. Nothing else in this package needs the onnx package."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from .._runtime.checks import Array
from ..formats._guards import Budget, require
from ..formats._onnx_graph import TensorReader
from .graph import (
    TYPE_NAMES,
    Document,
    Graph,
    Metadata,
    Node,
    Port,
    check_size,
    make_graph,
    type_name,
)

_STANDARD = "", "ai.onnx"
_READABLE = {*TYPE_NAMES[1:14], "bfloat16"} - {"string"}


def parse(data: bytes) -> Any:
    return require("onnx", "onnx").load_model_from_string(data)


def read(model: Any, folder: Path | None, size: int) -> tuple[Document, list[str]]:
    """The model, and what it holds that cannot be read. External data is in `folder`."""
    if not model.HasField("graph"):
        raise ValueError("it is truncated or not ONNX: it has no graph")
    opsets = {each.version for each in model.opset_import if each.domain in _STANDARD}
    reader = _Reader(TensorReader(folder, Budget(size)))
    graph = reader.graph(model.graph, 0)
    used = {node.operator for node in graph.walk()} if model.functions else set()
    local = [name for each in model.functions if (name := _qualified(each, each.name)) in used]
    if not opsets and any("." not in node.operator for node in graph.nodes):
        raise ValueError("it is truncated or damaged: it does not give its opset")
    # Before version 4 every initializer had to be listed as an input, so none is meant as one.
    listed = model.graph.input if model.ir_version >= 4 else ()
    defaults = [_port(value) for value in listed if value.name in graph.constants]
    document = Document(graph, max(opsets, default=1), defaults, _metadata(model))
    return document, reader.problems + [f"local function {n}" for n in local]


def _metadata(model: Any) -> Metadata:
    metadata = Metadata(
        custom_metadata_map={str(entry.key): str(entry.value) for entry in model.metadata_props},
        producer_name=str(model.producer_name),
        graph_name=str(model.graph.name),
        graph_description=str(model.graph.doc_string),
        domain=str(model.domain),
        description=str(model.doc_string),
    )
    has_version = model.HasField("model_version")
    return metadata._replace(version=model.model_version) if has_version else metadata


def _qualified(proto: Any, name: str) -> str:
    return name if proto.domain in _STANDARD else f"{proto.domain}.{name}"


def _trimmed(names: Any) -> list[str]:
    """Without those at the end that are left out."""
    kept = list(map(str, names))
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _port(value: Any) -> Port:
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind not in (None, "tensor_type"):
        return Port(str(value.name), kind.removesuffix("_type"), None)
    shape = [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else
        str(axis.dim_param) or None
        for axis in tensor.shape.dim
    ]  # fmt: skip
    name = f"tensor({type_name(tensor.elem_type)})"
    return Port(str(value.name), name, shape if tensor.HasField("shape") else None)


class _Reader:
    def __init__(self, read: TensorReader) -> None:
        self._read, self._count = read, 0
        self._value = require("onnx", "onnx").helper.get_attribute_value
        self._names: set[str] = set()
        self.problems: list[str] = []

    def graph(self, proto: Any, depth: int) -> Graph:
        self._count += len(proto.node)
        check_size(self._count, depth)
        constants = {str(tensor.name): self._tensor(tensor) for tensor in proto.initializer}
        constants |= {str(t.values.name): self._sparse(t) for t in proto.sparse_initializer}
        inputs = [_port(value) for value in proto.input if value.name not in constants]
        nodes = [self._node(node, depth) for node in proto.node]
        return make_graph(inputs, list(map(_port, proto.output)), constants, nodes)

    def _node(self, proto: Any, depth: int) -> Node:
        name = str(proto.name or next(filter(None, proto.output), proto.op_type))
        while name in self._names:
            name = f"{name}#{len(self._names)}"
        self._names.add(name)
        attributes = {str(each.name): self._attribute(each, depth) for each in proto.attribute}
        operator = _qualified(proto, str(proto.op_type))
        return Node(name, operator, _trimmed(proto.input), _trimmed(proto.output), attributes)

    def _attribute(self, proto: Any, depth: int) -> Any:
        """A kind that no operator takes comes as None, and so is refused by name."""
        if proto.type == proto.GRAPH:
            return self.graph(proto.g, depth + 1)
        if proto.type == proto.TENSOR:
            return self._tensor(proto.t)
        if proto.type == proto.SPARSE_TENSOR:
            return self._sparse(proto.sparse_tensor)
        if proto.type == proto.STRING:
            return proto.s.decode(errors="replace")
        if proto.type == proto.STRINGS:
            return [text.decode(errors="replace") for text in proto.strings]
        is_numeric = proto.type in (proto.INT, proto.INTS, proto.FLOAT, proto.FLOATS)
        return self._value(proto) if is_numeric else None

    def _sparse(self, proto: Any) -> Array:
        """Its indices are places in the flattened tensor, or rows of coordinates."""
        values, indices, shape = self._tensor(proto.values), self._tensor(proto.indices), proto.dims
        name = f"sparse tensor {proto.values.name!r}"
        bounds = [*shape] if indices.ndim == 2 else [math.prod(shape)]
        fits = indices.dtype.kind == "i" and indices.shape in (
            values.shape,
            (values.size, len(shape)),
        )
        if min(shape, default=0) < 0 or values.ndim != 1 or not fits:
            raise ValueError(f"the indices of {name} do not fit its values or its shape")
        self._read.budget.spend(math.prod(shape) * values.itemsize, name)
        coordinates = indices.reshape(values.size, len(bounds))
        if ((coordinates < 0) | (coordinates >= bounds)).any():
            raise ValueError(f"{name} has an index that is out of range")
        array = np.zeros(bounds, values.dtype)
        array[tuple(coordinates.T)] = values
        return array.reshape(shape)

    def _tensor(self, proto: Any) -> Array:
        if (name := type_name(proto.data_type)) not in _READABLE:
            self.problems.append(f"a constant of type {name}")
            return np.zeros(0)
        if min(proto.dims, default=0) < 0:
            raise ValueError(f"tensor {proto.name!r} has a negative size")
        array = self._read(proto)
        self._read.budget.spend(array.nbytes, f"tensor {proto.name!r}")
        return array
