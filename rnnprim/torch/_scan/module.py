"""The module: it checks a call's arguments, and chooses between the engine and the Python loop."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._core.pytorch.tensors import transform_in_force
from ..._runtime.checks import flag
from .._arguments import read_lengths, read_reset
from . import compiled, native
from .cache import Cache
from .export import is_exported, run_for_export
from .loop import Arguments, run_loop, run_no_step
from .nests import Results, build, flatten
from .recorder import UntraceableError


class Scan(nn.Module):
    """Runs `cell`, a module that takes one step, over time: natively, forward and backward.

    `cell(frame, state)` gives `(y, state)`, or only a state, whose first tensor is then y. A cell
    that the engine cannot run goes through the Python loop, with one warning that names the cause,
    or raises `ValueError` if `strict`.
    """

    def __init__(
        self,
        cell: nn.Module,
        *,
        batch_first: bool = False,
        reverse: bool = False,
        strict: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(cell, nn.Module):
            raise TypeError(f"cell is a {type(cell).__name__}; expected a torch.nn.Module")
        self.cell = cell
        self.batch_first, self.reverse = flag("batch_first", batch_first), flag("reverse", reverse)
        self.strict, self._cache = flag("strict", strict), Cache()
        vars(self)["__module__"] = "torch.nn"  # so torch.fx calls it, and does not trace into it

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_cache"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_cache": Cache()})  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        options = "batch_first", "reverse", "strict"
        return ", ".join(f"{name}=True" for name in options if getattr(self, name))

    def _why_not_rnnprim(self) -> str | None:
        return self._cache.reason

    def forward(self, x: Any, state: Any, lengths: Any = None, reset: Any = None) -> Any:
        """Gives y, like x, and the last state.

        x is a tensor (T, N, ...) and the state a tensor (N, ...); either may be a tuple of them.
        `lengths` has the steps of each row: past them y is 0, and the state stands still. `reset`
        has booleans like the first two axes of x: True starts a new sequence, from a state of zero.
        """
        xs: list[Tensor] = []
        first: list[Tensor] = []
        x_form, state_form = flatten(x, xs, "x"), flatten(state, first, "state")
        steps, rows = _check_shapes(xs, first, self.batch_first)
        if reset is not None:
            reset = read_reset(reset, xs[0].shape[:2])
            reset = reset.T if self.batch_first else reset
        if lengths is not None:
            lengths = read_lengths(lengths, steps, rows, True)
        given = Arguments(x_form, state_form, self.batch_first, self.reverse, lengths, reset)
        if not is_dynamo_compiling():
            found = self._run(given, xs, first)
        else:
            found = compiled.run(self, given, xs, first) or self._run_outside(given, xs, first)
        return build(found[0], found[1]), build(found[2], found[3])

    def _run(self, given: Arguments, x: list[Tensor], state: list[Tensor]) -> Results:
        cell, cache, tool = self._modules["cell"], self._cache, transform_in_force()
        assert cell is not None
        steps = x[0].shape[given.batch_first]
        if tool and is_exported():
            cache.reason = f"it ran under {tool}"
            return run_for_export(cell, given.call(steps), x, state)
        if not given.has_a_step(steps, state[0].shape[0]):
            cache.reason = "no row had a step"
            return run_no_step(cell, given, x, state)
        call = given.call(steps)
        try:
            if tool:
                raise UntraceableError(f"it runs under {tool}")
            job, tensors = cache.prepare(cell, call, x, state)
        except UntraceableError as error:
            cache.reason = reason = str(error)
            if self.strict:
                message = f"Scan cannot run {type(cell).__name__} natively: {reason}"
                raise ValueError(message) from error.__cause__
        else:
            results, step = native.run(job, tensors), job.plans.step
            cache.reason, count = None, len(step.y)
            return step.y_form, [*results[:count]], step.state_form, [*results[count:]]
        found = run_loop(cell, call, x, state)  # a mistake of the caller's gets its own error
        if reason not in cache.warned:
            cache.warned.add(reason)
            message = f"Scan runs {type(cell).__name__} as a Python loop: {reason}"
            warnings.warn(message, stacklevel=5)
        return found

    _run_outside = torch.compiler.disable(_run)  # type: ignore[no-untyped-call]


def _check_shapes(x: list[Tensor], state: list[Tensor], batch_first: bool) -> tuple[int, int]:
    """The steps and the rows."""
    axes = x[0].shape[:2]
    for part in x:
        if part.ndim < 2 or part.shape[:2] != axes:
            names = "batch, steps" if batch_first else "steps, batch"
            same = "" if part is x[0] else f" = ({axes[0]}, {axes[1]}, ...), like its first tensor"
            raise ValueError(f"x has shape {tuple(part.shape)}; expected ({names}, ...){same}")
    steps, rows = axes[int(batch_first)], axes[1 - batch_first]
    for part in state:
        if not part.ndim or part.shape[0] != rows:
            raise ValueError(
                f"state has shape {tuple(part.shape)}; expected (batch, ...) = ({rows}, ...)"
            )
    return steps, rows
