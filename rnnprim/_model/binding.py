"""Ties each node to its operator's function, and computes what depends on constants alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._graph import Tensor
from .._network.settings import PRECISIONS, layer_precision, precision_entries
from .._runtime.checks import choice
from .floats import nodes_in_f32
from .graph import Graph, Node
from .lifting import lifted
from .limits import Allowance, settled
from .operators import OPERATORS
from .scope import Body, BoundNode, Value, ValueScope
from .sequences import Runs

Watch = Callable[..., Any] | None
LAYERS = "RNN", "GRU", "LSTM", "com.microsoft.DynamicQuantizeLSTM"  # whose precision may be a pair


def weight_bytes(graph: Graph) -> int:
    """The size of the arrays in a graph, and in those inside it."""
    values = [value for node in graph.nodes for value in node.attributes.values()]
    inner = sum(weight_bytes(value) for value in values if isinstance(value, Graph))
    arrays = [*graph.constants.values(), *(v for v in values if isinstance(v, np.ndarray))]
    return inner + sum(array.nbytes for array in arrays)


class Binder:
    """Makes the bodies of one model, whose nodes support.py has accepted.

    `watch(name, function, *arguments)`, if given, is called in place of each product's function.
    """

    def __init__(
        self, opset: int, precisions: Mapping[str, Any], allowance: Allowance, watch: Watch = None
    ) -> None:
        self._opset, self._given, self._allowance, self._watch = opset, precisions, allowance, watch
        self.precisions: dict[str, Any] = {}  # of each node that multiplies by constant weights
        self._starts: dict[str, str] = {}  # the precisions of those that a quantizer has written

    def body(
        self, graph: Graph, outer: Mapping[str, Value] | None = None, states: Sequence[str] = ()
    ) -> Body:
        """`outer` has the constants around it, and `states` the names of a Loop's first states."""
        graph, starts = lifted(graph)
        self._starts |= starts
        names = {name: name for name in graph.captured}
        names |= {
            graph.inputs[2 + k].name: states[k] for k in graph.passed_through() if k < len(states)
        }
        constants = {own: outer[name] for own, name in names.items() if outer and name in outer}
        constants |= {name: settled(array) for name, array in graph.constants.items()}
        scope, unfolded = ValueScope(self._allowance, constants), []
        for node in nodes_in_f32(graph):
            bound = self._bound(node, constants)
            if not _fold(bound, scope, is_certain=outer is None):
                unfolded.append(bound)
                operator = OPERATORS[node.operator]
                factors = node.inputs[:1] + node.inputs[operator.weights :][:1]
                if "precision" in operator.context and not constants.keys().isdisjoint(factors):
                    self.precisions[node.name] = self._precision(node)
        return Body(graph, unfolded, constants)

    def _precision(self, node: Node) -> Any:
        start = self._starts.get(node.name, OPERATORS[node.operator].precision)
        given = self._given.get(node.name, start)
        if node.operator in LAYERS and isinstance(given, list | tuple):
            return precision_entries([layer_precision(given)])[0]
        return choice(f"the precision of {node.name!r}", given, PRECISIONS)

    def _bound(self, node: Node, constants: Mapping[str, Value]) -> BoundNode:
        operator = OPERATORS[node.operator]
        keywords, reads = dict(node.attributes), list(filter(None, node.inputs))
        for name, value in node.attributes.items():
            if isinstance(value, Graph):
                states = node.inputs[2:] if node.operator == "Loop" else []
                keywords[name] = body = self.body(value, constants, states)
                reads += body.captured
        if operator.context:
            facts = {"opset": self._opset, "outputs": len(node.outputs), "cache": {}}
            facts["precision"] = self._precision(node)
            keywords |= {name: facts[name] for name in operator.context if name != "scope"}
        function = partial(operator.function, **keywords) if keywords else operator.function
        if self._watch and "precision" in operator.context:
            function = partial(self._watch, node.name, function)
        has_bodies = "scope" in operator.context
        names = node.inputs, node.outputs, reads
        return BoundNode(node.name, node.operator, function, *names, node.attributes, has_bodies)


def _fold(node: BoundNode, scope: ValueScope, is_certain: bool) -> bool:
    """Adds a node's results to the scope, if they are constants. A branch may never be taken."""
    if node.has_bodies or not all(name in scope.values for name in node.reads):
        return False
    try:
        with np.errstate(all="ignore"):
            results = dict(scope.apply(node))
    except ValueError:
        if is_certain:
            raise
        return False
    parts = [p for x in results.values() for p in (x.runs if isinstance(x, Runs) else [x])]
    if any(type(part) is Tensor and not part.is_constant for part in parts):
        return False
    scope.values |= results
    return True
