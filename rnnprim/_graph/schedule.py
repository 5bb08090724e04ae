"""Puts a graph's tensors in the order of their steps, with elementwise chains fused into groups."""

from __future__ import annotations

from collections.abc import Container, Sequence

from .._core.graph.steps import REGISTERS
from .tensor import Tensor, ancestors

Readers = dict[Tensor, list[Tensor]]


def _fuses(first: Tensor, second: Tensor) -> bool:
    return first.kind == second.kind == "map" and first.shape == second.shape


def schedule(
    results: Sequence[Tensor], given: Container[Tensor]
) -> tuple[list[list[Tensor]], Readers]:
    """Groups that each become a step, and who reads each tensor.

    Guards lead the results. Each runs, with all that it needs, before anything that relies on it.
    """
    groups: list[list[Tensor]] = []
    readers: Readers = {}
    done: set[Tensor] = set()

    def is_there(tensor: Tensor) -> bool:
        return tensor.is_constant or tensor in given or tensor in done or not tensor.size

    guards = [[result] for result in results if result.kind == "guard"]
    for wanted in [*guards, results]:
        tensors = [tensor for tensor in ancestors(wanted, is_there) if not is_there(tensor)]
        for tensor in tensors:
            for arg in dict.fromkeys(tensor.args):
                readers.setdefault(arg, []).append(tensor)
        groups += _grouped(tensors, _depths(tensors))
        done.update(tensors)
    return groups, readers


def _depths(tensors: list[Tensor]) -> dict[Tensor, int]:
    """How many steps must follow each tensor's. Equal depths that are connected share a step.

    Every tensor comes as late as it can, except that a map moves up to join a map that it reads.
    """
    depths = dict.fromkeys(tensors, 0)
    for tensor in reversed(tensors):
        for arg in tensor.args:
            if arg in depths:
                depths[arg] = max(depths[arg], depths[tensor] + (not _fuses(arg, tensor)))
    for tensor in tensors:
        if joined := [depths[a] for a in tensor.args if a in depths and _fuses(a, tensor)]:
            others = [depths[a] for a in tensor.args if a in depths and not _fuses(a, tensor)]
            if all(depth > min(joined) for depth in others):
                depths[tensor] = min(joined)
    return depths


def _grouped(tensors: list[Tensor], depths: dict[Tensor, int]) -> list[list[Tensor]]:
    leaders = {tensor: tensor for tensor in tensors}

    def leader(tensor: Tensor) -> Tensor:
        while leaders[tensor] is not tensor:
            leaders[tensor] = leaders[leaders[tensor]]
            tensor = leaders[tensor]
        return tensor

    for tensor in tensors:
        for arg in tensor.args:
            if depths.get(arg) == depths[tensor] and _fuses(arg, tensor):
                leaders[leader(arg)] = leader(tensor)
    connected: dict[Tensor, list[Tensor]] = {}
    for tensor in tensors:
        connected.setdefault(leader(tensor), []).append(tensor)

    groups: list[list[Tensor]] = []
    for members in sorted(connected.values(), key=lambda members: -depths[members[0]]):
        values: set[Tensor] = set()
        for tensor in members:
            if not values or len(values) + 4 > REGISTERS:
                groups.append([])
                values.clear()
            groups[-1].append(tensor)
            values.update(tensor.args, [tensor])
    return groups
