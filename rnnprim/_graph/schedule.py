"""Puts a graph's tensors in the order of their steps, with elementwise chains fused into groups."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from .._core.graph.maps import REGISTERS
from .sizes import same_shape
from .tensor import VIEWS, Tensor, ancestors


class Ordering(NamedTuple):
    groups: list[list[list[Tensor]]]  # for each stage, those that each become a step
    readers: dict[Tensor, list[Tensor]]
    stages: dict[Tensor, int]


def schedule(wanted: Sequence[Sequence[Tensor]], given: Container[Tensor]) -> Ordering:
    """Each stage computes what is wanted of it, and all that this still needs."""
    found = Ordering([], {}, {})

    def is_there(tensor: Tensor) -> bool:
        return tensor.is_constant or tensor in given or tensor in found.stages or not tensor.size

    for stage, results in enumerate(wanted):
        tensors = [tensor for tensor in ancestors(results, is_there) if not is_there(tensor)]
        for tensor in tensors:
            for arg in tensor.args:
                readers = found.readers.setdefault(arg, [])
                if not readers or readers[-1] is not tensor:
                    readers.append(tensor)
        found.stages.update(dict.fromkeys(tensors, stage))
        fused = {tensor: _fusing(tensor) for tensor in tensors if tensor.kind == "map"}
        found.groups.append(_grouped(tensors, _depths_of(tensors, fused), fused))
    return found


def _fusing(tensor: Tensor) -> dict[Tensor, None]:
    """The arguments of a map that may share its step."""
    return {a: None for a in tensor.args if a.kind == "map" and same_shape(a.shape, tensor.shape)}


def _depths_of(tensors: list[Tensor], fused: dict[Tensor, dict[Tensor, None]]) -> dict[Tensor, int]:
    """How many steps must follow each tensor's. Equal depths that are connected share a step.

    Every tensor comes as late as it can, except that a map moves up to join a map that it reads.
    """
    depths = dict.fromkeys(tensors, 0)
    for tensor in reversed(tensors):
        depth, partners = depths[tensor], fused.get(tensor, ())
        for arg in tensor.args:
            if arg in depths:
                depths[arg] = max(depths[arg], depth if arg in partners else depth + 1)
    for tensor, partners in fused.items():
        if joined := [depths[arg] for arg in partners if arg in depths]:
            others = [depths[arg] for arg in tensor.args if arg in depths and arg not in partners]
            if not others or min(others) > min(joined):
                depths[tensor] = min(joined)
    return depths


def _grouped(
    tensors: list[Tensor], depths: dict[Tensor, int], fused: dict[Tensor, dict[Tensor, None]]
) -> list[list[Tensor]]:
    """Views, and the results of a primitive that has several, need no step."""
    leaders = {t: t for t in tensors if t.kind not in VIEWS and t.kind != "output"}

    def leader(tensor: Tensor) -> Tensor:
        while leaders[tensor] is not tensor:
            leaders[tensor] = leaders[leaders[tensor]]
            tensor = leaders[tensor]
        return tensor

    for tensor, partners in fused.items():
        for arg in partners:
            if depths.get(arg) == depths[tensor]:
                leaders[leader(arg)] = leader(tensor)
    connected: dict[Tensor, list[Tensor]] = {}
    for tensor in leaders:
        connected.setdefault(leader(tensor), []).append(tensor)

    groups: list[list[Tensor]] = []
    for members in sorted(connected.values(), key=lambda members: -depths[members[0]]):
        values: set[Tensor] = set()
        for tensor in members:
            if not values or len(values) + 4 > REGISTERS:
                groups.append([])
                values.clear()
            groups[-1].append(tensor)
            values.update(tensor.args, (tensor,))
    return groups
