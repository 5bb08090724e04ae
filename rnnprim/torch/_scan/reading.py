"""Records the operators that give a tensor's value to Python.

A value that is the same at every step is read anew in each call, so the step may do anything with
it. One that varies has to stay in the graph: as an index, or as a condition that has to hold.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._core.pytorch.bytecode import guards_a_raise
from ..._core.pytorch.recording import TorchOperator

if TYPE_CHECKING:
    from .recorder import Recorder

READS_VALUES = "the step reads a tensor's values in Python, as a branch on data does"


def index_items(recorder: Recorder) -> tuple[Any, ...]:
    """What stands between the brackets, if the step is indexing a tensor."""
    if recorder.function not in ("__getitem__", "__setitem__"):
        return ()
    index = recorder.arguments[0][1]
    return index if type(index) is tuple else (index,)


def _is_assertion() -> bool:
    """Whether the Python that asks for the value leads to an error for one of the two answers.

    A wrong guess costs only time: once the answer changes, the call runs as the loop.
    """
    frame: Any = sys._getframe()
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    if guards_a_raise(frame.f_code, frame.f_lasti):
        return True
    while str(frame.f_globals.get("__name__")).startswith("torch.distributions."):
        if frame.f_code.co_name in ("__init__", "_validate_sample"):  # these check constraints
            return True
        frame = frame.f_back
    return False


def _is_index(recorder: Recorder, tensor: Tensor) -> bool:
    """Whether PyTorch reads it to `select` by it. A slice's bound would be read in the same way."""
    items = index_items(recorder)
    if tensor.dtype not in (torch.int64, torch.int32) or not any(tensor is each for each in items):
        return False
    slices = [each for each in items if type(each) is slice]
    return not any(tensor is end for each in slices for end in (each.start, each.stop, each.step))


def run_read(recorder: Recorder, op: TorchOperator, args: Any, keywords: Any) -> Any:
    result, tensors = op.call(*args, **keywords), [a for a in args if isinstance(a, Tensor)]
    if not recorder.varies(tensors):
        recorder.spoil_transcript()
    elif recorder.function == "one_hot":  # it checks the classes, which the engine does too
        given, named = recorder.arguments
        if (given[1] if len(given) > 1 else named.get("num_classes", -1)) < 0:
            recorder.refuse("the engine has no operator for one_hot without num_classes")
    elif len(args) > 1:
        recorder.refuse(READS_VALUES)
    elif _is_index(recorder, args[0]):
        recorder.index = recorder.within(args[0].clone, (), {})  # the step may go on to change it
    elif type(result) is bool and _is_assertion():
        recorder.require(args[0].clone if result else args[0].logical_not)
    else:
        recorder.refuse(READS_VALUES)
    return result
