"""What an ONNX graph says about its values without being run: constants, and who uses what."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._runtime.checks import Array
from ._guards import Budget, check_nesting
from ._onnx_reader import StoredGraph, StoredNode
from ._onnx_tensors import NUMPY_TYPES, StoredTensor, type_name

Source = StoredNode | StoredTensor | None  # of a value; None for an input

_SHAPE_READERS = {"Shape", "Size"}
# Operators whose output holds only elements of their first input, or for Concat of any.
_MOVERS = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_SYNONYMS = {f"com.microsoft.{name}": name for name in ("QuantizeLinear", "DequantizeLinear")}
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_STEP_COST = 256  # bytes of budget per node visited, which bounds graphs that share their inputs


def operator_of(source: Source) -> str:
    """That of a node, "Constant" for an initializer, and "" for an input."""
    if not isinstance(source, StoredNode):
        return "" if source is None else "Constant"
    return _SYNONYMS.get(source.operator, source.operator)


class LayerGraph:
    """One graph, which also sees the values of the graphs around it."""

    def __init__(
        self, stored: StoredGraph, budget: Budget, outer: LayerGraph | None = None
    ) -> None:
        self.nodes, self._budget, self._outer = stored.nodes, budget, outer
        self._sources: dict[str, Source] = {port.name: None for port in stored.inputs}
        self._sources |= stored.initializers
        self._sources |= {name: node for node in self.nodes for name in node.outputs if name}
        self._shapes = stored.declared_shapes()
        self._users: dict[str, list[StoredNode | None]] = {p.name: [None] for p in stored.outputs}
        for node in self.nodes:
            for name in node.inputs if node.operator not in _SHAPE_READERS else ():
                self._users.setdefault(name, []).append(node)

    def with_subgraphs(self) -> list[LayerGraph]:
        """This graph and all inside it. The reader has already bounded their nesting."""
        graphs = [self]
        for stored in (stored for node in self.nodes for stored in node.graphs):
            inner = LayerGraph(stored, self._budget, self)
            graphs += inner.with_subgraphs()
            for name in inner._users.keys() - inner._sources.keys():
                self._users.setdefault(name, []).append(None)
        return graphs

    def only_user(self, name: str) -> StoredNode | None:
        """The node that reads the elements of `name`, unless anything else does too."""
        self._budget.spend(_STEP_COST, "the graph")
        users = self._users.get(name, [])
        return users[0] if name and len(users) == 1 else None

    def declared_shape(self, name: str) -> list[int]:
        """The extents that the model states, with 0 for one that varies."""
        return [size if isinstance(size, int) else 0 for size in self._shapes.get(name) or ()]

    def _source(self, name: str) -> Source:
        self._budget.spend(_STEP_COST, "the graph")
        graph: LayerGraph | None = self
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
        if not isinstance(source, StoredNode):
            return source.read()
        if source.operator == "Constant":
            (value,) = source.attributes.values()
            if isinstance(value, StoredTensor):
                return value.read()
            self._budget.spend(8 * np.size(value), repr(name))
            return np.array(value)
        if operator_of(source) == "QuantizeLinear" and len(source.inputs) > 2:
            self._check_zero_point(source.inputs[2])
        inputs = [self.constant(i, given, depth + 1) if i else None for i in source.inputs]
        return _evaluate(operator_of(source), inputs, source.attributes)

    def _check_zero_point(self, name: str) -> None:
        """Its type gives the range of a QuantizeLinear node, and must not have been widened."""
        for _, source in self.ancestors(name):
            stored = source.attributes.values() if isinstance(source, StoredNode) else [source]
            for tensor in stored:
                if isinstance(tensor, StoredTensor) and tensor.type not in NUMPY_TYPES:
                    raise ValueError(
                        f"it is quantized to {tensor.type} by a node; fold the model's constants "
                        "first"
                    )

    def ancestors(self, name: str, only_moved: bool = False) -> Iterator[tuple[str, Source]]:
        """The values whose elements go into `name`, or only move into it, and their sources."""
        seen, waiting = {"", name}, [name] if name else []
        while waiting:
            name = waiting.pop()
            source = self._source(name)
            yield name, source
            if not isinstance(source, StoredNode) or source.operator in _SHAPE_READERS:
                continue
            if not only_moved or source.operator == "Concat":
                read = source.inputs
            else:
                read = source.inputs[:1] if self._moves(source) else []
            fresh = set(read) - seen
            seen |= fresh
            waiting += fresh

    def _moves(self, source: Source) -> bool:
        """Rounding to integers and back counts as moving: it keeps zeros, and loses little."""
        operator = operator_of(source)
        if operator == "DequantizeLinear" and isinstance(source, StoredNode) and source.inputs:
            return operator_of(self._source(source.inputs[0])) == "QuantizeLinear"
        return operator in _MOVERS or operator == "QuantizeLinear"

    def varies(self, name: str) -> bool:
        """Whether the elements of `name` depend on the elements of an input."""
        return any(
            source is None or (isinstance(source, StoredNode) and source.graphs)
            for _, source in self.ancestors(name)
        )

    def holds_nonzero_constant(self, name: str) -> bool:
        """Whether some of `name` is fixed by the model, and not plainly zero."""
        for part, source in self.ancestors(name, only_moved=True):
            if source is None or self._moves(source):
                continue
            if isinstance(source, StoredNode) and source.operator == "ConstantOfShape":
                nonzero = any(value.read().any() for value in source.attributes.values())
            elif self.varies(part):
                nonzero = False
            elif operator_of(source) in ("Constant", "DequantizeLinear"):
                nonzero = bool(self.constant(part).any())
            else:
                nonzero = True
            if nonzero:
                return True
        return False


def _spread(parameter: Array, data: Array, options: Mapping[str, Any]) -> Array:
    """A scale or zero point, which is for all of `data`, along an axis, or for blocks along it."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = range(data.ndim)[options.get("axis", 1)]
    if block := options.get("block_size", 0):
        spread = parameter.take(np.arange(data.shape[axis]) // block, axis)
    else:
        spread = parameter.reshape([-1 if i == axis else 1 for i in range(data.ndim)])
    return np.broadcast_to(spread, data.shape)


def _quantize(data: Array, scale: Array, zero_point: Array) -> Array:
    limits = np.iinfo(zero_point.dtype)
    with np.errstate(all="ignore"):
        steps = np.rint(np.divide(data, scale, dtype=np.float32)) + zero_point
        return np.asarray(steps.clip(limits.min, limits.max).astype(zero_point.dtype))


def dequantize(values: Array, scale: Array, zero_point: Array) -> Array:
    with np.errstate(all="ignore"):  # RNN refuses what is not finite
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
        case "Cast" if (kind := type_name(options["to"])) in NUMPY_TYPES:
            with np.errstate(all="ignore"):
                return data.astype(NUMPY_TYPES[kind])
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
        case "DequantizeLinear" | "QuantizeLinear":
            kind = type_name(options.get("output_dtype") or 2)  # that of QuantizeLinear, or uint8
            zero = inputs[2] if len(inputs) > 2 else np.zeros((), NUMPY_TYPES.get(kind, "f4"))
            scale, zero = (_spread(each, data, options) for each in (inputs[1], zero))
            if operator == "DequantizeLinear":
                return dequantize(data, scale, zero)
            if zero.dtype.kind in "iu":
                return _quantize(data, scale, zero)
    raise ValueError(f"it is computed by a {operator} node; fold the model's constants first")
