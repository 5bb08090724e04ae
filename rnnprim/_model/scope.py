"""The interpreter. It runs once for each plan, on tensors, and so builds their graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._graph import Size, Tensor, UnknownError, constant, origin
from .._runtime.checks import Array
from .floats import Doubles, pinned, with_doubles
from .graph import DTYPES, Graph, Port
from .limits import SMALL, Allowance, extent, settled
from .sequences import Runs, TensorSequence

# An array where the values are known, else a Tensor. A graph's values may also be sequences and
# doubles. Only a few operators take those, and the others raise.
Value = Tensor | Array
# What NumPy and Python raise when an operator is given values that do not fit it.
_FAULTS = ValueError, TypeError, LookupError, ArithmeticError, AttributeError


class BoundNode(NamedTuple):
    """A node, with its attributes bound to its operator's function."""

    name: str
    operator: str
    function: Callable[..., Any]
    inputs: list[str]
    outputs: list[str]
    reads: list[str]  # with what its bodies capture
    attributes: Mapping[str, Any]
    has_bodies: bool


class Body:
    """A graph that is ready to run: the nodes and constants that its outputs need."""

    def __init__(self, graph: Graph, nodes: list[BoundNode], constants: dict[str, Value]) -> None:
        self.graph, self._sources = graph, graph.sources()
        self.passed_through = graph.passed_through()
        inputs, outputs = ([port.name for port in ports] for ports in (graph.inputs, graph.outputs))
        self.inputs, self.outputs, self.reads = inputs, outputs, set(outputs)
        self.nodes: list[BoundNode] = []
        for node in reversed(nodes):
            if not self.reads.isdisjoint(node.outputs):
                self.nodes.append(node)
                self.reads.update(node.reads)
        self.nodes.reverse()
        self.constants = {name: constants[name] for name in self.reads if name in constants}
        own = {*inputs, *self.constants, *(name for node in self.nodes for name in node.outputs)}
        self.captured = self.reads - own

    def giving(self, outputs: list[Port]) -> Body:
        """The part of it that these other outputs need."""
        return Body(self.graph._replace(outputs=outputs), self.nodes, self.constants)

    @functools.cached_property
    def makers(self) -> dict[str, BoundNode]:
        return {name: node for node in self.nodes for name in node.outputs}

    def source(self, name: str) -> str:
        return self._sources.get(name, name)

    def empty_stacks(self, rows: Sequence[Value] = ()) -> list[Array]:
        """A Loop's stacked outputs after no step. As in ONNX Runtime, an open axis has no elements.

        `rows` are those of a step, if one could be traced. They stand in for shape inference.
        """
        stacks = []
        for port, row in itertools.zip_longest(self.graph.outputs[len(self.inputs) - 1 :], rows):
            declared, dtype = port.shape, DTYPES.get(port.type, np.dtype(np.float32))
            if row is not None:
                fits = declared is not None and len(declared) == row.ndim
                pairs = zip(
                    declared if declared and fits else [None] * row.ndim, row.shape, strict=True
                )
                declared = [
                    a if type(b) is Size or (type(a) is str and b < 2) else b for a, b in pairs
                ]
                dtype = row.dtype
            stacks.append(
                np.zeros([0, *(n if type(n) is int else 0 for n in declared or ())], dtype)
            )
        return stacks


class ValueScope:
    """The values of one run of one body."""

    def __init__(self, allowance: Allowance, values: dict[str, Value]) -> None:
        self.allowance, self.values = allowance, values

    def run(self, body: Body, arguments: Sequence[Value] = ()) -> list[Value]:
        """The outputs of a body that lies inside this scope."""
        if len(arguments) != len(body.inputs):
            raise ValueError(f"its body takes {len(body.inputs)} inputs, not {len(arguments)}")
        self.allowance.spend_nodes(1 + len(body.nodes))
        values = {name: self.values[name] for name in body.captured} | body.constants
        values.update(zip(body.inputs, arguments, strict=True))
        inner = ValueScope(self.allowance, values)
        for node in body.nodes:
            values.update(inner.apply(node))
        return [pinned(values[name]) for name in body.outputs]

    def turn(self, body: Body, step: Value, states: Sequence[Value]) -> list[Value]:
        """One step of a Loop. Its number and its condition have the rank that the body declares."""
        given = zip((step, np.array(True)), body.graph.inputs, strict=False)
        start = [x.reshape([1] * len(port.shape or ())) for x, port in given]
        going, *results = self.run(body, [*start, *states])
        return [truth(going), *results]

    def apply(self, node: BoundNode) -> Iterable[tuple[str, Value]]:
        """The outputs of a node, by name."""
        arguments = [self.values[name] if name else None for name in node.inputs]
        try:
            with origin(node.name):
                if (deferred := with_doubles(node, arguments)) is not None:
                    results = [deferred]
                elif node.has_bodies:
                    results = node.function(*map(pinned, arguments), scope=self)
                else:
                    results = self._compute(node.function, [*map(pinned, arguments)])
            if len(results) < len(node.outputs):
                raise ValueError(f"it gives {len(results)} outputs, not {len(node.outputs)}")
        except _FAULTS as error:
            kind = UnknownError if isinstance(error, UnknownError) else ValueError
            cause = error if isinstance(error, ValueError) else _misfit(arguments, error)
            raise kind(f"node {node.name!r} ({node.operator}): {cause}") from error
        return zip(node.outputs, results, strict=False)

    def _compute(self, function: Callable[..., Any], arguments: list[Value]) -> list[Value]:
        if _may_grow(arguments):  # the lazy form tells the size, and takes no memory
            results = _listed(function(constant(arguments[0]), *arguments[1:]))
            if all(map(_is_small_and_exact, results)):
                results = _listed(function(*arguments))
        else:
            results = _listed(function(*arguments))
        for index, result in enumerate(results):
            if isinstance(result, Runs):
                self.allowance.spend_parts(len(result.runs))
            elif not isinstance(result, TensorSequence | Doubles):
                self.allowance.admit(result if type(result) is Tensor else np.asarray(result))
                results[index] = settled(result if type(result) is Tensor else np.asarray(result))
        return results


def truth(condition: Value) -> Value:
    return condition.reshape(()).astype(np.bool_)


def _misfit(arguments: Sequence[Value | None], error: Exception) -> str:
    """Python's own words, such as "index out of range", do not say what was wrong."""
    return f"it cannot take {', '.join(map(_form, arguments)):.200} with its attributes ({error})"


def _form(x: Value | TensorSequence | Doubles | None) -> str:
    if isinstance(x, TensorSequence):
        return "a sequence"
    if isinstance(x, Doubles):
        return "doubles"
    return "nothing" if x is None else f"{x.dtype} {x.shape}"


def _listed(results: Any) -> list[Value]:
    return results if type(results) is list else [results]


def _may_grow(arguments: list[Value]) -> bool:
    """Whether NumPy would compute on these, and broadcasting or indexing could give too much."""
    size = 1
    for argument in arguments:
        if type(argument) is np.ndarray:
            size = min(size * extent(argument.shape), SMALL + 1)
        elif argument is not None:
            return False
    return size > SMALL


def _is_small_and_exact(result: Value) -> bool:
    """Integers stay in NumPy where they can, since operators take shapes from them."""
    return type(result) is Tensor and result.dtype.kind != "f" and extent(result.shape) <= SMALL
