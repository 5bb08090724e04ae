"""The running state of a model's stream. The compiled base takes the steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core.graph.carrier import Carrier
from .._core.graph.named import fed_array
from .._graph import Function
from .._runtime.checks import Array
from .graph import DTYPES, Graph, Port, fitted
from .limits import FREE_BYTES, extent


def _copy(port: Port, given: Mapping[str, Any]) -> Array:
    """The given value of an input as the engine reads it, or else zeros."""
    if port.name in given:
        array = fed_array(given[port.name], f"input {port.name!r}", DTYPES[port.type])
        return np.array(fitted(port, array))
    sizes = [size for size in port.shape or () if type(size) is int]
    if sizes != port.shape:
        raise ValueError(
            f"input {port.name!r} has the shape {port.shape}, which is not fixed; pass a value"
        )
    if 4 * extent(sizes) > FREE_BYTES:
        raise ValueError(f"input {port.name!r} is too large to start at zero; pass a value")
    return np.zeros(sizes, DTYPES[port.type])


class RunningState(Carrier):
    """`function` gives all outputs of the graph. `carry` and `held` are `Model.stream`'s."""

    def __init__(
        self, graph: Graph, function: Function, carry: dict[str, str], held: Mapping[str, Any]
    ) -> None:
        self._carry = carry
        self._ports = {port.name: port for port in graph.inputs}
        outputs = [port.name for port in graph.outputs]
        for name, source in carry.items():
            wanted, given = self._ports[name].type, graph.outputs[outputs.index(source)].type
            if given in DTYPES and given != wanted:
                raise ValueError(f"input {name!r} is a {wanted}, but output {source!r} a {given}")
        kept = {*carry, *held}
        self._first = {
            name: _copy(port, held) for name, port in self._ports.items() if name in kept
        }
        sources = {name: outputs.index(source) for name, source in carry.items()}
        super().__init__(function, self._first, sources, len(outputs))

    @property
    def state(self) -> dict[str, Array]:
        """A copy of each state, by its input's name. Assigning copies in those that it names."""
        return self._states()

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"state is a {type(state).__name__}; expected a dict of arrays by name")
        if unknown := [name for name in state if name not in self._carry]:
            raise ValueError(f"the stream has no state {unknown[0]!r}; it has {list(self._carry)}")
        self._assign({name: _copy(self._ports[name], state) for name in state})

    def reset(self) -> None:
        """Goes back to the first state."""
        self._assign({name: self._first[name] for name in self._carry})

    def prepare(self, /, **feeds: Any) -> None:
        """Plans for feeds like these, without taking a step. One of fixed shape may be left out.

        `rnnprim.api` takes its steps by that plan.
        """
        fed = [port for name, port in self._ports.items() if name not in self._first]
        self._prepare({port.name: _copy(port, feeds) for port in fed} | feeds)
