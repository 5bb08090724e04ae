"""Floats that the engine does not compute in: float16, and doubles that follow from shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._graph import Tensor, UnknownError, call, known
from .._runtime.checks import Array
from .graph import Graph, Node

if TYPE_CHECKING:
    from .scope import BoundNode

_FLOAT, _HALF, _DOUBLE = 1, 10, 11  # ONNX's codes
_MOVES = {
    *("Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"),
    *("ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}
_KEEPING_HALVES = _MOVES | {"Cast", "CastLike", "If", "IsInf", "IsNaN", "Loop", "Scan"}
_TYPE_ATTRIBUTES = "to", "dtype", "output_datatype", "output_dtype"
# The input whose type the outputs have, where that is not the first.
_TYPED_BY = {
    **dict.fromkeys(["CastLike", "DequantizeLinear", "SequenceInsert", "Where"], 1),
    **dict.fromkeys(["EmbedLayerNormalization", "MatMulIntegerToFloat", "OneHot"], 2),
}
# NumPy computes these in the type of their operands.
_IN_DOUBLES = {
    *("Abs", "Add", "Ceil", "Clip", "Concat", "Cos", "Div", "Exp", "Floor", "Gather", "Identity"),
    *("Log", "Max", "Min", "Mod", "Mul", "Neg", "Pow", "Reciprocal", "ReduceMax", "ReduceMin"),
    *("ReduceProd", "ReduceSum", "Reshape", "Round", "Sin", "Slice", "Sqrt", "Squeeze", "Sub"),
    *("Unsqueeze", "Where"),
}
_FROM_DOUBLES = {"Cast", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_MOST_DOUBLES = 2**24  # of one value


def nodes_in_f32(graph: Graph) -> list[Node]:
    """As in ONNX Runtime, a cast to float16 does not round if only arithmetic reads it."""
    casts = [n for n in graph.nodes if n.operator == "Cast" and n.attributes.get("to") == _HALF]
    if not casts:
        return graph.nodes
    kept = {name for n in graph.nodes if n.operator in _KEEPING_HALVES for name in n.reads}
    kept.update(port.name for port in graph.outputs)
    widened = {node.name for node in casts if kept.isdisjoint(node.outputs)}
    return [n._replace(attributes={"to": _FLOAT}) if n.name in widened else n for n in graph.nodes]


def halves_in(graph: Graph, given: Collection[str] = ()) -> set[str]:
    """The values that ONNX types as float16, if they are floats at all. Those `given` are such."""
    found = {*given, *(port.name for port in graph.inputs if port.type == "tensor(float16)")}
    found.update(name for name, array in graph.constants.items() if array.dtype == np.float16)
    for node in graph.nodes:
        found.update(itertools.compress(node.outputs, _gives_halves(node, found)))
    return found


def _gives_halves(node: Node, halves: set[str]) -> list[bool]:
    """For each output. Most have the type of one input, unless an attribute names another."""
    if node.graphs:
        body = node.graphs[0]
        pairs = zip(body.inputs, node.inputs, strict=False)
        given = {port.name for port, name in pairs if name in halves}
        inner = halves_in(body, given | halves.intersection(body.captured))
        outputs = body.outputs[1:] if node.operator == "Loop" else body.outputs
        return [port.name in inner for port in outputs]
    if codes := [code for key in _TYPE_ATTRIBUTES if (code := node.attributes.get(key))]:
        return [codes[0] == _HALF]
    if node.operator in ("Constant", "ConstantOfShape"):
        return [getattr(value, "dtype", None) == np.float16 for value in node.attributes.values()]
    name = node.operator.rpartition(".")[2]
    is_half = not halves.isdisjoint(node.inputs[_TYPED_BY.get(name, 0) :][:1])
    if name.endswith("LayerNormalization") and name != "EmbedLayerNormalization":
        return [is_half, False, False, is_half]  # the mean and the deviation are float
    return [is_half] * len(node.outputs)


class Doubles:
    """What NumPy will compute in each call, from tensors that follow from the shapes."""

    dtype = np.dtype(np.float64)

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.function, self.arguments = function, arguments

    def _parts(self) -> tuple[list[Doubles], list[Tensor]]:
        """Its steps in order, and the tensors that they read."""
        steps: dict[Doubles, None] = {}
        pending = [self]
        while pending:
            waiting = [x for x in pending[-1].arguments if type(x) is Doubles and x not in steps]
            if waiting:
                pending += waiting
            else:
                steps[pending.pop()] = None
        tensors = {x: None for step in steps for x in step.arguments if type(x) is Tensor}
        return list(steps), list(tensors)

    def _evaluate(self, arrays: Sequence[Array]) -> list[Array]:
        steps, tensors = self._parts()
        values: dict[Any, Array] = dict(zip(tensors, arrays, strict=True))
        for step in steps:
            given = [values[x] if type(x) in (Doubles, Tensor) else x for x in step.arguments]
            if _most_elements(given) > _MOST_DOUBLES:
                raise ValueError(
                    f"arithmetic in double is past the limit of {_MOST_DOUBLES} elements"
                )
            with np.errstate(all="ignore"):
                values[step] = known(step.function(*given))
        return [values[self]]

    def pinned(self) -> Array:
        """Its value now. Other shapes get another plan."""
        return self._evaluate([*map(known, self._parts()[1])])[0]

    def computed(self) -> Any:
        """As a tensor, if its last step leaves the doubles."""
        tensors = self._parts()[1]
        try:
            (y,) = call(self._evaluate, tensors)
        except UnknownError:
            return self.pinned()
        return y.reshape([*map(int, y.shape)]) if all(x.is_fixed for x in tensors) else y


def _most_elements(arguments: Sequence[Any]) -> int:
    """Of what an operator can give by joining, broadcasting or indexing these."""
    shapes = [np.shape(x) for x in arguments]
    sizes = [*map(math.prod, shapes)]
    is_flat = len({shape for shape, size in zip(shapes, sizes, strict=True) if size > 1}) < 2
    is_flat = is_flat and all(x.dtype.kind != "i" or x.size < 2 for x in arguments if x is not None)
    return sum(sizes) if is_flat else math.prod(size or 1 for size in sizes)


def pinned(value: Any) -> Any:
    return value.pinned() if type(value) is Doubles else value


def with_doubles(node: BoundNode, arguments: list[Any]) -> Any:
    """The result of a node, if it reads Doubles and can wait for their values. Else None."""
    if Doubles not in map(type, arguments):
        return None
    result = Doubles(node.function, arguments)
    if node.operator in _IN_DOUBLES or node.attributes.get("to") == _DOUBLE:
        return result
    return result.computed() if node.operator in _FROM_DOUBLES else None
