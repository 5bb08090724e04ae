"""What an ONNX graph says about its values without being run: constants, and who uses what."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .._runtime.checks import Array
from .._storage.tensors import Tensors, Unreadable
from ._guards import Budget, check_nesting, require

Node = Any  # onnx.NodeProto

_SHAPE_READERS = {"Shape", "Size"}
# Operators whose output holds only elements of their first input, or for Concat of any.
_MOVERS = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_STEP_COST = 256  # bytes of budget per node visited, which bounds graphs that share their inputs


def attributes(node: Node) -> dict[str, Any]:
    value = require("onnx", "onnx").helper.get_attribute_value
    return {attribute.name: value(attribute) for attribute in node.attribute}


def operator_of(node: Node) -> str:
    """Another domain's operator keeps its domain, since it may share only a name with ONNX's."""
    is_standard = node.domain in ("", "ai.onnx")
    is_standard |= (node.domain, node.op_type) == ("com.microsoft", "DequantizeLinear")
    return str(node.op_type) if is_standard else f"{node.domain}.{node.op_type}"


def _subgraphs(node: Node) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _widened_bfloat16(tensor: Any) -> Array:
    """onnx 1.17 and 1.18 would give bit patterns, and 1.17 ignores `raw_data`."""
    bits = np.frombuffer(tensor.raw_data, "<u2") if tensor.raw_data else np.array(tensor.int32_data)
    words = bits.astype(np.uint32).reshape(tensor.dims)
    words <<= 16
    return words.view(np.float32)


class TensorReader:
    """Reads tensors, from the model itself or from files in its folder."""

    def __init__(self, folder: Path | None, budget: Budget) -> None:
        self.budget = budget
        self._folder = folder
        self._files: set[Path] = set()

    def __call__(self, tensor: Any) -> Array:
        onnx = require("onnx", "onnx")
        if tensor.data_location == tensor.EXTERNAL:
            data = self._external(tensor)
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
            del data
        try:
            if tensor.data_type == tensor.BFLOAT16:
                return _widened_bfloat16(tensor)
            array: Array = onnx.numpy_helper.to_array(tensor)
        except ValueError as error:
            raise ValueError(f"a tensor's data does not fit its shape ({error})") from error
        # onnx 1.17 and 1.18 give floats of 8 or 4 bits as integers, in a type with one named field.
        if array.dtype.names and not array.dtype.names[0].endswith("int4"):
            kind = tensor.DataType.Name(tensor.data_type)
            raise ValueError(f"a tensor is {kind}; to read that, install onnx 1.19 or later")
        return array

    def _external(self, tensor: Any) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self._folder is None:
            raise ValueError(f"the data in {location!r} is not loaded; use rnnprim.load(path)")
        path = (self._folder / location).resolve()
        if not path.is_relative_to(self._folder.resolve()):
            raise ValueError(f"external data {location!r} lies outside the model's folder")
        if not path.is_file():
            raise ValueError(f"external data {location!r} is missing")
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ValueError(f"tensor {tensor.name!r} claims more data than {location!r} holds")
        if path not in self._files:
            self._files.add(path)
            self.budget.add_file(size)
        with path.open("rb") as file:
            file.seek(offset)
            return bytes(file.read(length))


def initializers(graph: Any, read: TensorReader) -> Tensors:
    """Those of a graph and of all inside it. Two branches may each have one of the same name."""
    tensors: Tensors = {}

    def copy(tensor: Any) -> Array:
        array = read(tensor)
        read.budget.spend(array.nbytes, repr(tensor.name))
        return np.require(array, requirements="W")

    for each in (graphs := [graph]):
        graphs += [inner for node in each.node for inner in _subgraphs(node)]
        for tensor in each.initializer:
            name = f"{tensor.name}#{len(tensors) + 1}" if tensor.name in tensors else tensor.name
            is_plain = 0 < tensor.data_type <= tensor.BFLOAT16 and tensor.data_type != tensor.STRING
            tensors[name] = partial(copy, tensor) if is_plain else Unreadable(name, "not numeric")
    return tensors


class Graph:
    """One graph, which also sees the values of the graphs around it."""

    def __init__(self, proto: Any, read: TensorReader, outer: Graph | None = None) -> None:
        self.nodes: Sequence[Node] = proto.node
        self._read, self._outer = read, outer
        # Each value is a node's output, an initializer, or None for an input.
        self._sources: dict[str, Any] = {value.name: None for value in proto.input}
        self._sources |= {tensor.name: tensor for tensor in proto.initializer}
        self._sources |= {name: node for node in proto.node for name in node.output if name}
        declared = (*proto.input, *proto.value_info)
        self._shapes = {value.name: value.type.tensor_type.shape for value in declared}
        self._users: dict[str, list[Node | None]] = {value.name: [None] for value in proto.output}
        for node in proto.node:
            for name in node.input if node.op_type not in _SHAPE_READERS else ():
                self._users.setdefault(name, []).append(node)

    def with_subgraphs(self) -> list[Graph]:
        """This graph and all inside it. Protobuf has already bounded their nesting."""
        graphs = [self]
        for proto in (proto for node in self.nodes for proto in _subgraphs(node)):
            inner = Graph(proto, self._read, self)
            graphs += inner.with_subgraphs()
            for name in inner._users.keys() - inner._sources.keys():
                self._users.setdefault(name, []).append(None)
        return graphs

    def only_user(self, name: str) -> Node | None:
        """The node that reads the elements of `name`, unless anything else does too."""
        self._read.budget.spend(_STEP_COST, "the graph")
        users = self._users.get(name, [])
        return users[0] if name and len(users) == 1 else None

    def declared_shape(self, name: str) -> list[int]:
        """The extents that the model states, with 0 for one that varies."""
        return [axis.dim_value for axis in self._shapes[name].dim] if name in self._shapes else []

    def _source(self, name: str) -> Any:
        self._read.budget.spend(_STEP_COST, "the graph")
        graph: Graph | None = self
        while graph and name not in graph._sources:
            graph = graph._outer
        if graph is None:
            raise ValueError(f"the value {name!r} is missing")
        return graph._sources[name]

    def constant(self, name: str, given: Mapping[str, Array] = {}, depth: int = 0) -> Array:
        """The value of `name`, if it follows from the model's constants and those `given`."""
        if name in given:
            return given[name]
        check_nesting(depth)
        source = self._source(name)
        if source is None:
            raise ValueError(f"it depends on the input {name!r}, so the model does not hold it")
        if not hasattr(source, "op_type"):
            value = self._read(source)
            self._read.budget.spend(value.nbytes, repr(name))
            return value
        options = attributes(source)
        if operator_of(source) == "Constant":
            (value,) = options.values()
            value = self._read(value) if "value" in options else np.array(value)
            self._read.budget.spend(value.nbytes, repr(name))
            return value
        inputs = [self.constant(i, given, depth + 1) if i else None for i in source.input]
        return _evaluate(operator_of(source), inputs, options)

    def ancestors(self, name: str, only_moved: bool = False) -> Iterator[tuple[str, Any]]:
        """The values whose elements go into `name`, or only move into it, and their sources."""
        seen, waiting = {"", name}, [name] if name else []
        while waiting:
            name = waiting.pop()
            source = self._source(name)
            yield name, source
            operator = getattr(source, "op_type", None)
            if operator is None or operator in _SHAPE_READERS:
                continue
            count = None if not only_moved or operator == "Concat" else int(operator in _MOVERS)
            fresh = set(source.input[:count]) - seen
            seen |= fresh
            waiting += fresh

    def varies(self, name: str) -> bool:
        """Whether the elements of `name` depend on the elements of an input."""
        return any(
            source is None or (hasattr(source, "op_type") and _subgraphs(source))
            for _, source in self.ancestors(name)
        )

    def holds_nonzero_constant(self, name: str) -> bool:
        """Whether some of `name` is fixed by the model, and not plainly zero."""
        for part, source in self.ancestors(name, only_moved=True):
            operator = getattr(source, "op_type", "Constant")
            if source is None or operator in _MOVERS:
                continue
            if operator == "ConstantOfShape":
                nonzero = any(self._read(value).any() for value in attributes(source).values())
            elif operator == "Constant":
                nonzero = bool(self.constant(part).any())
            else:
                nonzero = not self.varies(part)
            if nonzero:
                return True
        return False


def dequantize(values: Array, scale: Array, zero_point: Array) -> Array:
    result = np.subtract(values, zero_point, dtype=np.float32)
    result *= scale
    return result


def _evaluate(operator: str, inputs: list[Any], options: dict[str, Any]) -> Array:
    """The operators with which exporters arrange, prune and normalize weights, and get shapes.

    None gives more elements than it takes, so a model cannot inflate itself here.
    """

    def argument(index: int, name: str, default: Any = None) -> Any:
        """Later opsets moved these from attributes to inputs."""
        value = inputs[index] if index < len(inputs) else None
        return options.get(name, default) if value is None else tuple(value.ravel().tolist())

    data: Array = inputs[0] if inputs else np.empty(0)
    match operator:
        case "Identity":
            return data
        case "Cast":
            return data.astype(
                require("onnx", "onnx").helper.tensor_dtype_to_np_dtype(options["to"])
            )
        case "Transpose":
            return data.transpose(options.get("perm"))
        case "Squeeze":
            axes = argument(1, "axes")
            return data.squeeze(axes and tuple(axes))
        case "Unsqueeze":
            return np.expand_dims(data, tuple(argument(1, "axes")))
        case "Reshape":
            shape = argument(1, "shape")
            return data.reshape([extent or data.shape[i] for i, extent in enumerate(shape)])
        case "Concat":
            return np.concatenate(inputs, options["axis"])
        case "Slice":
            starts, ends = argument(1, "starts"), argument(2, "ends")
            axes = argument(3, "axes", range(len(starts)))
            steps = argument(4, "steps", [1] * len(starts))
            index = [slice(None)] * data.ndim
            for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
                index[axis] = slice(*bounds)
            return data[tuple(index)]
        case "Shape":
            return np.array(data.shape[options.get("start") : options.get("end")])
        case "Gather" if data.ndim == 1:
            return np.asarray(data[inputs[1]])
        case "Mul" | "Add" | "Sub" | "Div" if np.broadcast(*inputs).size <= max(
            map(np.size, inputs)
        ):
            if operator != "Div" or data.dtype.kind == "f":
                with np.errstate(all="ignore"):  # RNN refuses what is not finite
                    return np.asarray(_ARITHMETIC[operator](*inputs))
        case "ReduceL2" if not options.get("noop_with_empty_axes"):
            axes, keep = tuple(argument(1, "axes", ())) or None, bool(options.get("keepdims", 1))
            squares = np.square(data, dtype=np.float64).sum(axes, keepdims=keep)
            return np.asarray(np.sqrt(squares), data.dtype)
        case "DequantizeLinear" if not options.get("block_size"):
            axis = options.get("axis", 1) % data.ndim
            shape = [-1 if i == axis else 1 for i in range(data.ndim)]
            zero_point = np.reshape(argument(2, "", 0), shape)
            return dequantize(data, inputs[1].reshape(shape), zero_point)
    raise ValueError(f"it is computed by a {operator} node; fold the model's constants first")
