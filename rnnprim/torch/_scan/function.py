"""`scan`, and the part of a call that `Scan` shares with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from ..._runtime.checks import flag
from .._dynamo import is_exporting, outside_graphs
from . import running
from .arguments import ScanArguments, call_of, packed, unflipped, unpacked
from .cells import CellStep
from .export import run_for_export
from .frozen import Frozen
from .reports import History, history_of


def scan(
    step: Callable[[Any, Any], Any],
    xs: Any,
    state: Any = None,
    *,
    steps: int | None = None,
    until: Callable[[Any, Any], Any] | None = None,
    lengths: Any = None,
    reset: Any = None,
    batch_first: bool = False,
    reverse: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """Runs `y, state = step(xs[t], state)` natively over time. Gives the stacked y and the state.

    The results, gradients, random numbers and side effects are those of the Python loop. `xs`, y
    and the state may be nests of tensors, or None. `steps` caps the number of steps, and the loop
    ends after one for which `until(y, state)` is all true. `lengths` has the steps of each row:
    past them y is 0, and the state stands still. `reset` has booleans like the first two axes of
    `xs`: True starts a new sequence, from a state of zero.

    A step that the engine cannot run goes through the Python loop, with one warning that names the
    cause, or raises `ValueError` if `strict`.
    """
    if not callable(step):
        raise TypeError(f"step is a {type(step).__name__}; expected a function of x and the state")
    if until is not None and not callable(until):
        raise TypeError(
            f"until is a {type(until).__name__}; expected a function of y and the state"
        )
    options = flag("batch_first", batch_first), flag("reverse", reverse)
    given, strict = (
        ScanArguments(xs, steps, until, lengths, reset, *options),
        flag("strict", strict),
    )
    if is_dynamo_compiling() and is_exporting():
        return export(step, given, state, "xs")
    return run(step, given, state, None, strict, None)


def export(step: Any, given: ScanArguments, state: Any, name: str) -> tuple[Any, Any]:
    """For an exporter that traces Python."""
    y, state = run_for_export(call_of(step, given, state, name, reads=False), state)
    return unflipped(y, given), state


@outside_graphs
def run(
    step: Any,
    given: ScanArguments,
    state: Any,
    history: History | None,
    strict: bool,
    frozen: Frozen | None,
) -> tuple[Any, Any]:
    """`history` is that of a `Scan`."""
    name, sequence = "xs" if history is None else "x", given.xs
    if isinstance(sequence, PackedSequence):
        given = unpacked(given)
    call = call_of(step, given, state, name, reads=not running.is_exported())
    if state is None and isinstance(step, CellStep):
        step.rehearse(call.any_frame())
    y, state = running.run(call, state, history or history_of(step), strict, frozen)
    return packed(y, sequence) if isinstance(sequence, PackedSequence) else unflipped(
        y, given
    ), state
