"""A scan as exporters see it: PyTorch's own operators, for any number of steps where they allow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.pytorch import private
from .loop import PythonLoop, ScanCall, pair_of
from .masks import masked_step
from .nests import aligned, build, flatten, form_of, tensors_of


def run_for_export(call: ScanCall, state: Any) -> tuple[Any, Any]:
    """For a fixed number of steps the loop is written out, which every exporter can take."""
    if call.until is not None and torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise ValueError("until cannot be traced: the trace would always stop at the same step")
    loop = PythonLoop(call, state)
    if not isinstance(call.steps, torch.SymInt) or call.until is not None or not call.x:
        loop.run()
        return loop.stacked(loop.count), loop.state
    # ONNX has no use for gradients, and PyTorch fails to prepare them for an open batch size.
    return _run_as_one_operator(loop, detaches=torch.onnx.is_in_onnx_export())


def _run_as_one_operator(loop: PythonLoop, detaches: bool) -> tuple[Any, Any]:
    """By PyTorch's own `scan`, which becomes ONNX's."""
    scan = private.scan_operator()
    call, masks = loop.call, loop.call.masks
    x = [part.movedim(call.axis, 0) for part in call.x]
    form, state = flatten(loop.state)
    y, new = pair_of(call.step(build(call.x_form, [part[0] for part in x]), loop.state))
    y_form = form_of(y)
    if len(tensors_of(new)) != len(state):
        raise ValueError("state is None; expected the first state, to export any number of steps")
    spares = loop.spares(form_of([loop.state]), state)
    has_lengths, has_reset = call.mask_kinds()

    def copies(parts: list[Tensor]) -> list[Tensor]:
        """`scan` lets no two of its arguments and results share memory."""
        parts = [part.detach() for part in parts] if detaches else parts
        return [part.clone(memory_format=torch.contiguous_format) for part in parts]

    def step(frame: list[Tensor], old: list[Tensor]) -> Any:
        y, new = call.step(build(call.x_form, frame), build(form, old))
        return tensors_of(y), aligned(new, form)

    def advance(old: list[Tensor], items: list[Tensor]) -> Any:
        rows = items[len(x)] if has_lengths else None, items[-1] if has_reset else None
        y, new = masked_step(step, rows, spares, items[: len(x)], old)
        return copies(new), copies(y)

    sequences = x + (masks.sequences() if masks else [])
    last, ys = scan(advance, copies(state), copies(sequences), reverse=call.reverse)
    return build(y_form, [part.movedim(0, min(call.axis, part.ndim - 1)) for part in ys]), build(
        form, last
    )
