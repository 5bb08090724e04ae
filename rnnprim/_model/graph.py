"""A model as plain data, which is the same from an ONNX file and from a saved one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._runtime.checks import Array
from ..formats._onnx_reader import Metadata as Metadata
from ..formats._onnx_reader import Port as Port
from ..formats._onnx_tensors import type_name as type_name
from .limits import MAX_NESTING, MAX_NODES, MAX_RANK

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# Those that a value may have at run time, as ONNX Runtime spells them.
DTYPES: dict[str, np.dtype[Any]] = {
    f"tensor({name})": np.dtype("float32" if name == "float" else name)
    for name in ("float", "float16", "bool", *_INTEGERS)
}


def _check_rank(name: str, rank: int) -> None:
    """NumPy's `take` ends the process if its result would have more axes than NumPy allows."""
    if rank > MAX_RANK:
        raise ValueError(f"{name!r} has {rank} axes, which is past the limit of {MAX_RANK} axes")


def fitted(port: Port, x: Any) -> Any:
    """A fed value, if it has the declared shape. As in ONNX Runtime, a scalar input takes any."""
    shape = x.shape
    _check_rank(port.name, len(shape))
    if not port.shape:
        return x
    if port.shape == [1] and not shape:
        return x.reshape(1)
    pairs = zip(shape, port.shape, strict=False)
    if len(shape) != len(port.shape) or any(type(b) is int and a != b for a, b in pairs):
        expected = ", ".join(str("any" if size is None else size) for size in port.shape)
        raise ValueError(f"input {port.name!r} has shape {shape}; expected ({expected})")
    return x


class Node(NamedTuple):
    name: str  # unique in the model
    operator: str
    inputs: list[str]  # "" stands for one that is left out
    outputs: list[str]
    attributes: dict[str, Any]  # numbers, strings, lists of those, arrays and graphs

    @property
    def graphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *(name for g in self.graphs for name in g.captured)]


class Graph(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    constants: dict[str, Array]
    nodes: list[Node]  # each after those that it reads
    captured: list[str]  # the values that it reads from the graphs around it

    def sources(self) -> dict[str, str]:
        """For the output of each Identity node, the value that it is, behind any others."""
        found: dict[str, str] = {}
        for node in self.nodes:
            if node.operator == "Identity" and node.outputs:
                found[node.outputs[0]] = found.get(node.inputs[0], node.inputs[0])
        return found

    def passed_through(self) -> set[int]:
        """The numbers of the states that it gives back as they came, as the body of a Loop.

        That takes (step, condition, *states), and gives (condition, *states, *outputs).
        """
        sources, pairs = self.sources(), zip(self.inputs[2:], self.outputs[1:], strict=False)
        return {
            k for k, (old, new) in enumerate(pairs) if sources.get(new.name, new.name) == old.name
        }

    def walk(self) -> Iterator[Node]:
        """Its nodes, and those of all graphs inside it."""
        for node in self.nodes:
            yield node
            for graph in node.graphs:
                yield from graph.walk()


class Document(NamedTuple):
    """All that a file holds."""

    graph: Graph
    opset: int
    defaults: list[Port]  # the constants of the graph that a call may replace
    metadata: Metadata

    def feeding(self, names: Collection[str]) -> Document:
        """With these defaults as plain inputs, after the others."""
        graph = self.graph._replace(
            inputs=self.graph.inputs + [port for port in self.defaults if port.name in names],
            constants={k: array for k, array in self.graph.constants.items() if k not in names},
        )
        defaults = [port for port in self.defaults if port.name not in names]
        return self._replace(graph=graph, defaults=defaults)


def check_size(nodes: int, depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"its graphs are nested more than {MAX_NESTING} deep")
    if nodes > MAX_NODES:
        raise ValueError(f"it has more than {MAX_NODES} nodes")


def make_graph(
    inputs: list[Port], outputs: list[Port], constants: dict[str, Array], nodes: list[Node]
) -> Graph:
    """Puts the nodes in order, and finds the values that come from outside."""
    for name, array in constants.items():
        _check_rank(name, array.ndim)
    places = dict.fromkeys(constants, -1)  # the node that gives each value
    named = [(port.name, -1) for port in inputs]
    named += [(name, index) for index, node in enumerate(nodes) for name in node.outputs if name]
    for name, index in named:
        if name in places:
            raise ValueError(f"the value {name!r} is defined twice")
        places[name] = index
    reads = [node.reads for node in nodes]
    wanted = [name for names in [*reads, [port.name for port in outputs]] for name in names]
    captured = [name for name in dict.fromkeys(wanted) if name not in places]
    sources = {i: [places.get(name, -1) for name in names] for i, names in enumerate(reads)}
    if any(source >= index for index, each in sources.items() for source in each):
        nodes = [nodes[index] for index in _sorted(sources, nodes) if index >= 0]
    return Graph(inputs, outputs, constants, nodes, captured)


def _sorted(sources: dict[int, list[int]], nodes: list[Node]) -> Iterable[int]:
    import graphlib  # few files need it

    try:
        return list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"node {nodes[error.args[1][0]].name!r} is part of a cycle") from None
