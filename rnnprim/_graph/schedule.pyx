# cython: boundscheck=True, cdivision=False, nonecheck=True, wraparound=True
"""Puts a graph's tensors in the order of their steps, with elementwise chains fused into groups."""

from .._core.graph.steps import REGISTERS
from .tensor import VIEWS, Tensor

from rnnprim._graph.tensor cimport Node, ancestors

Readers = dict[Tensor, list[Tensor]]


cdef bint fuses(Node first, Node second) except -1:
    return first.kind == "map" and second.kind == "map" and first.shape == second.shape


def schedule(results, given):
    """Groups that each become a step, and who reads each tensor.

    Guards lead the results. Each runs, with all that it needs, before anything that relies on it.
    """
    cdef list groups = [], known
    cdef dict readers = {}
    cdef set done = set()
    cdef Node tensor

    def is_there(Node tensor):
        return tensor.is_constant or tensor in given or tensor in done or not tensor.size

    guards = [[result] for result in results if result.kind == "guard"]
    for wanted in [*guards, results]:
        tensors = [tensor for tensor in ancestors(wanted, is_there) if not is_there(tensor)]
        for tensor in tensors:
            for arg in tensor.args:
                known = readers.setdefault(arg, [])
                if not known or known[-1] is not tensor:
                    known.append(tensor)
        groups += grouped(tensors, depths_of(tensors))
        done.update(tensors)
    return groups, readers


cdef dict depths_of(list tensors):
    """How many steps must follow each tensor's. Equal depths that are connected share a step.

    Every tensor comes as late as it can, except that a map moves up to join a map that it reads.
    """
    cdef dict depths = dict.fromkeys(tensors, 0)
    cdef Node tensor, arg
    cdef Py_ssize_t depth
    for tensor in reversed(tensors):
        depth = depths[tensor]
        for arg in tensor.args:
            if arg in depths:
                depths[arg] = max(<Py_ssize_t>depths[arg], depth + (not fuses(arg, tensor)))
    for tensor in tensors:
        if joined := [depths[a] for a in tensor.args if fuses(a, tensor) and a in depths]:
            others = [depths[a] for a in tensor.args if a in depths and not fuses(a, tensor)]
            if not others or min(others) > min(joined):
                depths[tensor] = min(joined)
    return depths


cdef object leader(dict leaders, tensor):
    while leaders[tensor] is not tensor:
        leaders[tensor] = leaders[leaders[tensor]]
        tensor = leaders[tensor]
    return tensor


cdef list grouped(list tensors, dict depths):
    """Views, and the results of a primitive that has several, need no step."""
    cdef Node tensor, arg
    tensors = [tensor for tensor in tensors if tensor.kind not in VIEWS and tensor.kind != "output"]
    cdef dict leaders = {tensor: tensor for tensor in tensors}, connected = {}
    for tensor in tensors:
        for arg in tensor.args:
            if fuses(arg, tensor) and depths.get(arg) == depths[tensor]:
                leaders[leader(leaders, arg)] = leader(leaders, tensor)
    for tensor in tensors:
        connected.setdefault(leader(leaders, tensor), []).append(tensor)

    cdef list groups = []
    for members in sorted(connected.values(), key=lambda members: -depths[members[0]]):
        values = set()
        for tensor in members:
            if not values or len(values) + 4 > REGISTERS:
                groups.append([])
                values.clear()
            groups[-1].append(tensor)
            values.update(tensor.args, (tensor,))
    return groups
