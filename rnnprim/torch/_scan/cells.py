"""A cell as a step. It may give only its state, whose first tensor is then y."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .errors import Forbidden
from .nests import NONE, TENSOR, flatten, form_of, outline
from .probe import rehearse_call


def split(result: Any, state: Any) -> tuple[Any, Any]:
    """y and the new state in what a cell returned, by the outline of the old state."""
    if isinstance(result, Tensor) and isinstance(state, Tensor):
        return result, result
    (form, tensors), old = flatten(result), form_of(state)
    if tensors and (form == old or outline(form) == outline(old)):
        return tensors[0], result
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    if not is_pair or not (form[3] == old or outline(form[3]) == outline(old)):
        raise ValueError(
            f"the cell's result is {outline(form)}; expected a state like the given one, "
            f"{outline(old)}, or a pair of y and such a state"
        )
    return result[0], result[1]


def _is_state(result: Any) -> bool | None:
    """Whether all of a first step's result is its state. None if it may be a pair of y and that."""
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        return True
    forms = [form_of(each) for each in result]
    if result[0] is result[1] or NONE in forms or (forms[0] == TENSOR and forms[1] != TENSOR):
        return False
    return None


class CellStep:
    def __init__(self, cell: nn.Module) -> None:
        self.cell = cell
        self._takes_pairs: bool | None = True if isinstance(cell, nn.LSTMCell) else None
        self._is_rehearsed = self._takes_pairs is not None

    def __call__(self, x: Any, state: Any) -> tuple[Any, Any]:
        result = self.cell(x, state)
        if state is not None:
            return split(result, state)
        if (is_state := _is_state(result)) is None and (is_state := self._takes_pairs) is None:
            raise ValueError(
                "state is None, and the cell gives a pair that may be y and the state or only a "
                "state; give the first state"
            )
        return split(result, result if is_state else result[1])

    def rehearse(self, x: Any) -> None:
        """Finds out, once, whether the cell takes a pair that it gives as its state."""
        if self._is_rehearsed:
            return
        try:
            result = rehearse_call(self.cell, x, None)
        except Forbidden:
            return
        try:
            again = rehearse_call(self.cell, x, result)
            self._takes_pairs = outline(form_of(again)) == outline(form_of(result))
        except Forbidden:
            return
        except Exception:
            self._takes_pairs = False
        self._is_rehearsed = True
