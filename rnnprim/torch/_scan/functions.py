"""Records a custom `autograd.Function`, whose own backward method is rehearsed in every call.

Its forward method runs with gradients off. So it shows as a tensor that autograd did not see made,
and that yet has a node.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._core.pytorch import private
from ..._core.pytorch.recording import UNTRACKED, VARYING, Slot, with_gradients
from .errors import Forbidden
from .step import FUNCTION, Derivative

if TYPE_CHECKING:
    from .recorder import Recorder


class CustomNode(NamedTuple):
    node: Any
    outputs: list[Tensor]

    def is_like(self, other: CustomNode) -> bool:
        """Whether the two have one backward method, and left it the same numbers."""
        first, second = (
            {k: v for k, v in getattr(each, "__dict__", {}).items() if isinstance(v, int | float)}
            for each in (self.node, other.node)
        )
        return type(self.node) is type(other.node) and first == second


def _name(node: Any) -> str:
    return str(node.name()).removesuffix("Backward")


def _is_custom(node: Any) -> bool:
    """TorchScript too may give a run of operators one node, with a backward of its own."""
    return isinstance(node, BackwardCFunction) or "DifferentiableGraph" in node.name()


def _source(recorder: Recorder, node: Any, position: int) -> Tensor | None:
    """The tensor that an edge of autograd's graph leads to."""
    if hasattr(node, "variable"):
        return node.variable  # type: ignore[no-any-return]
    for tensor in reversed(recorder.tensors):
        if tensor is not None and tensor.grad_fn is node and tensor.output_nr == position:
            return tensor  # type: ignore[no-any-return]
    return None


def adopt(recorder: Recorder, tensor: Tensor, slot: Slot) -> Slot:
    """The slot through which a gradient enters the node that made `tensor`."""
    if (node := tensor.grad_fn) is None or id(tensor) in recorder.outside:
        return slot
    is_followed = not _is_custom(node) or any(each.node is node for each in recorder.nodes)
    if is_followed and not recorder.flags[slot.index] & UNTRACKED:
        return slot
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    sources = [_source(recorder, *edge) for edge in edges]
    if not _is_custom(node) or any(source is None for source in sources):
        recorder.refuse(f"the gradient through {_name(node)} cannot be followed")
        return slot
    inputs = tuple(recorder.slot_of(source, True) for source in sources)
    outputs = {t.output_nr: t for t in recorder.tensors if t is not None and t.grad_fn is node}
    before = tuple(recorder.slot_of(each) for each in outputs.values())
    varying = VARYING if recorder.varies([*outputs.values()]) else 0
    arguments = before, inputs, len(recorder.nodes)
    recorder.write(FUNCTION, (arguments, (), True, varying), [*outputs.values()])
    recorder.nodes.append(CustomNode(node, [*outputs.values()]))
    return recorder.slots[id(tensor)]


def saved_slot(recorder: Recorder, tensor: Tensor) -> Slot | None:
    """Autograd gives a saved tensor back as another object over the same memory."""
    where = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    for known in reversed(recorder.tensors):
        if known is not None and known.data_ptr() == where[0]:
            if (known.shape, known.stride(), known.dtype) == where[1:]:
                return recorder.slots[id(known)]
            recorder.refuse("a custom function saves a view that the step does not have")
    if recorder.watcher.runs_script:
        recorder.refuse("TorchScript computes a tensor without PyTorch's operators")
    return None


def _backward(node: Any, slopes: list[Any]) -> list[Any]:
    """The gradients of those arguments that need one."""
    is_python = isinstance(node, BackwardCFunction)
    found = node.apply(*slopes) if is_python else node(*slopes)
    found = found if isinstance(found, tuple | list) else [found]
    needs = node.needs_input_grad if is_python else [edge[0] for edge in node.next_functions]
    return [found[place] for place, need in enumerate(needs) if need]


def _feeds_unknown_operator(recorder: Recorder) -> bool:
    """Whether a custom function does. Its backward would get one sum of all the steps' slopes."""
    pending = [recorder.tensors[slot.index].grad_fn for slot in recorder.given]
    if not any(pending):
        return False
    seen = {None, *[tensor.grad_fn for tensor in recorder.read_by_unknown]}
    seen.update(recorder.tensors[slot.index].grad_fn for slot in recorder.outside.values())
    while pending:
        if (node := pending.pop()) not in seen:
            if _is_custom(node):
                return True
            seen.add(node)
            pending += [edge[0] for edge in node.next_functions]
    return False


def record_derivatives(recorder: Recorder) -> None:
    """Call it when the step has ended."""
    adopted = [each.node for each in recorder.nodes]
    for index, tensor in enumerate(recorder.tensors):
        if tensor is not None and isinstance(node := tensor.grad_fn, BackwardCFunction):
            is_seen = recorder.flags[index] & UNTRACKED or id(tensor) in recorder.outside
            if not is_seen and node not in adopted:
                recorder.refuse(f"the gradient through {_name(node)} cannot be followed")
    if _feeds_unknown_operator(recorder):
        recorder.refuse("a gradient passes an unknown operator and then a custom function")
    watcher, forward = recorder.watcher, recorder.operations
    rehearsed, effect = watcher.rehearses, watcher.effect
    for node, outputs in recorder.nodes:
        if recorder.refusal:
            break
        watcher.rehearses, watcher.effect = True, None
        recorder.operations, recorder.first_own = [], len(recorder.tensors)
        try:
            recorder.derivatives.append(_derivative(recorder, node, outputs))
        except (Exception, Forbidden) as error:
            recorder.refuse(f"in the backward method of {_name(node)}, {error}")
    watcher.rehearses, watcher.effect, recorder.operations = rehearsed, effect, forward


def _derivative(recorder: Recorder, node: Any, outputs: list[Tensor]) -> Derivative:
    slopes: list[Any] = [None] * len(private.inputs_of_node(node))
    for output in outputs:
        slopes[output.output_nr] = torch.zeros_like(output)
    slots = tuple(recorder.add(slopes[output.output_nr], VARYING) for output in outputs)
    draws = len(recorder.draws)
    found = with_gradients(False, recorder.record, _backward, node, slopes)
    if len(recorder.draws) > draws:
        raise ValueError("the step draws random numbers")
    gradients = tuple(None if each is None else recorder.slot_of(each) for each in found)
    return Derivative(slots, tuple(recorder.operations), gradients)
