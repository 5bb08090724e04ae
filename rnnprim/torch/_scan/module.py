"""`Scan`, the module over `scan`."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from ..._core.pytorch import private
from ..._runtime.checks import flag
from .._dynamo import is_exporting
from . import function
from .arguments import ScanArguments, check_state
from .cells import CellStep
from .frozen import Frozen
from .nests import check_tensors, flatten
from .reports import History

_OPTIONS = "batch_first", "reverse", "strict", "frozen"
_keys = itertools.count()
CACHES: weakref.WeakValueDictionary[int, ScanCache] = weakref.WeakValueDictionary()


class ScanCache:
    """What one `Scan` keeps from call to call. No copy or pickle has it."""

    def __init__(self, cell: nn.Module, is_frozen: bool) -> None:
        self.step, self.history = CellStep(cell), History(type(cell).__name__, "Scan")
        self.frozen = Frozen(cell) if is_frozen else None
        self.key = next(_keys)  # a compiled graph holds only numbers, and finds the cell by this
        CACHES[self.key] = self

    @private.while_tracing
    def signature(self, *constants: Any) -> int:
        """A method, since the compiler passes such a function no other object than its `self`."""
        from .compiled import signature_of

        return signature_of(self, *constants)


class Scan(nn.Module):
    """Runs `cell`, a module that takes one step, over time: natively, forward and backward.

    `cell(frame, state)` gives `(y, state)`, or only a state, whose first tensor is then y. A cell
    that the engine cannot run goes through the Python loop, with one warning that names the cause,
    or raises `ValueError` if `strict`.

    `frozen` is for inference with a cell that will not change. Its weights are packed once, and its
    Python runs again only for a new batch size, or when a module's attributes or tensors change.
    """

    def __init__(
        self,
        cell: nn.Module,
        *,
        batch_first: bool = False,
        reverse: bool = False,
        strict: bool = False,
        frozen: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(cell, nn.Module):
            raise TypeError(f"cell is a {type(cell).__name__}; expected a torch.nn.Module")
        self.cell = cell
        self.batch_first, self.reverse = flag("batch_first", batch_first), flag("reverse", reverse)
        self.strict, self.frozen = flag("strict", strict), flag("frozen", frozen)
        self._cache = ScanCache(cell, self.frozen)
        vars(self)["__module__"] = "torch.nn"  # so torch.fx calls it, and does not trace into it

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_cache"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"frozen": False} | state)  # type: ignore[no-untyped-call]
        self._cache = ScanCache(self.cell, self.frozen)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}=True" for name in _OPTIONS if getattr(self, name))

    def _why_not_rnnprim(self) -> str | None:
        return self._cache.history.reason

    def forward(self, x: Any, state: Any = None, lengths: Any = None, reset: Any = None) -> Any:
        """Gives y, like x, and the last state.

        x is a tensor (T, N, ...) and the state a tensor (N, ...); either may be a nest of them.
        `lengths` has the steps of each row: past them y is 0, and the state stands still. `reset`
        has booleans like the first two axes of x: True starts a new sequence, from a state of zero.
        """
        if not isinstance(x, PackedSequence):
            _check_shapes(x, state, self.batch_first)
        given, cache = (
            ScanArguments(x, None, None, lengths, reset, self.batch_first, self.reverse),
            self._cache,
        )
        if is_dynamo_compiling():
            if is_exporting():
                return function.export(CellStep(self.cell), given, state, "x")
            from . import compiled  # it registers operators, which only the compiler needs

            if (found := compiled.run(self, given, state)) is not None:
                return found
        if cache.step.cell is not vars(self)[private.SUBMODULES]["cell"] or self.frozen != bool(
            cache.frozen
        ):
            cache = self._cache = ScanCache(self.cell, self.frozen)
        return function.run(cache.step, given, state, cache.history, self.strict, cache.frozen)


def _check_shapes(nest: Any, state: Any, batch_first: bool) -> None:
    (x_form, x), (state_form, parts) = flatten(nest), flatten(state)
    check_tensors(x_form, "x")
    check_tensors(state_form, "state")
    if not x:
        raise TypeError("x is empty; expected a tensor or a nest of tensors")
    axes = x[0].shape[:2]
    for part in x:
        if part.ndim < 2 or part.shape[:2] != axes:
            names = "batch, steps" if batch_first else "steps, batch"
            same = "" if part is x[0] else f" = ({axes[0]}, {axes[1]}, ...), like its first tensor"
            raise ValueError(f"x has shape {tuple(part.shape)}; expected ({names}, ...){same}")
    check_state(parts, axes[0 if batch_first else 1])
