"""A scan as exporters see it: PyTorch's own operators, for any number of steps where they allow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

from .loop import Call, Stepper, run_loop
from .nests import Results
from .recorder import Recorder
from .snapshot import Snapshot


def is_exported() -> bool:
    """Whether the call is being written down, to run elsewhere or as part of another cell."""
    return (
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch.compiler.is_compiling()
        or isinstance(_get_current_dispatch_mode(), Recorder)
    )


def run_for_export(cell: nn.Module, call: Call, x: list[Tensor], state: list[Tensor]) -> Results:
    """For a fixed number of steps the loop is written out, which every exporter can take."""
    if not isinstance(x[0].shape[call.batch_first], torch.SymInt):
        return run_loop(cell, call, x, state)
    if not torch.onnx.is_in_onnx_export():
        return _run_as_one_operator(cell, call, x, state)
    # ONNX has no use for gradients, and PyTorch fails to prepare them for an open batch size.
    snapshot, x, state = Snapshot(cell), [*map(Tensor.detach, x)], [*map(Tensor.detach, state)]
    with snapshot.installed({id(tensor): tensor.detach() for tensor in snapshot.tensors}):
        return _run_as_one_operator(cell, call, x, state)


def _run_as_one_operator(
    cell: nn.Module, call: Call, x: list[Tensor], state: list[Tensor]
) -> Results:
    """By PyTorch's own `scan`, which becomes ONNX's."""
    from torch._higher_order_ops.scan import scan

    step = Stepper(cell, call, x, state)
    y_form, _, form, _ = step([each[0] for each in step.sequences], state, call.state_form)

    def advance(old: list[Tensor], items: list[Tensor]) -> Any:
        _, y, _, new = step(items, old, call.state_form)
        return _copies(new), _copies(y)

    last, y = scan(advance, _copies(state), _copies(step.sequences), reverse=call.reverse)
    return y_form, [part.transpose(0, 1) if call.batch_first else part for part in y], form, last


def _copies(parts: list[Tensor]) -> list[Tensor]:
    """`scan` lets no two of its arguments and results share memory."""
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]
