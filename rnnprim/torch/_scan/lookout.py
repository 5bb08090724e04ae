"""Watches a cell's Python for what no operator shows: reading values, and using the batch size."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .functions import FUNCTIONS
from .recorder import READS_VALUES, Recorder

_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_ARITHMETIC = "add", "sub", "truediv", "floordiv", "mod", "divmod", "pow", "and", "lshift", "rshift"


class _Size(int):
    """A size that may be a multiple of the batch size. It tells when it is used as a number."""

    lookout: Lookout

    def __mul__(self, other: Any) -> Any:
        if type(other) is int:
            return _size(int.__mul__(self, other), self.lookout)
        self.lookout.uses_rows = True
        return int.__mul__(self, other)

    __rmul__ = __mul__


def _size(value: int, lookout: Lookout) -> _Size:
    size = _Size(value)
    size.lookout = lookout
    return size


def _watch(name: str) -> None:
    def method(self: _Size, *others: Any) -> Any:
        # A comparison with 0, or with the same multiple, comes out the same for every batch.
        twin = self if others and type(others[0]) is _Size else 0
        if name not in _COMPARISONS or int.__eq__(twin, others[0]) is not True:
            self.lookout.uses_rows = True
        return getattr(int, f"__{name}__")(self, *others)

    setattr(_Size, f"__{name}__", method)


for _name in *_COMPARISONS, *_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC):
    _watch(_name)
for _name in "int", "float", "hash", "neg", "abs":
    _watch(_name)


def _cuts(tensor: Any, index: Any) -> list[int]:
    """The sizes of the axes of which an index takes a bounded slice."""
    items = [each for each in (index if type(index) is tuple else [index]) if each is not None]
    gap = next((place for place, item in enumerate(items) if item is ...), len(items))
    pairs = [*zip(items[:gap], tensor.shape, strict=False)]
    pairs += zip(items[:gap:-1], tensor.shape[::-1], strict=False)
    return [size for item, size in pairs if type(item) is slice and (item.start or item.stop)]


class Lookout(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.rows = recorder, recorder.rows
        self.uses_rows = False  # so the cell may take another branch at another batch size
        self.squeezes_rows = False  # so a batch of one would lose its axis

    def __torch_function__(
        self, function: Any, _: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        if name in ("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__"):
            self.recorder.refuse(READS_VALUES)
        if name in ("register_hook", "retain_grad", "grad_fn"):
            self.recorder.refuse(f"the cell has a side effect: it uses a tensor's {name}")
        if name == "__set__":
            self.recorder.refuse("the cell has a side effect: it sets an attribute of a tensor")
        self.recorder.called = name
        result: Any = FUNCTIONS.get(function, function)(*args, **keywords or {})
        self.recorder.called = ""
        if name in ("squeeze", "squeeze_"):
            dims = args[1:] or [*(keywords or {}).values()] or [range(args[0].ndim)]
            axes = np.ravel(dims).tolist() if args[0].ndim else []
            self.squeezes_rows |= any(args[0].shape[axis] == self.rows for axis in axes)
        # A fixed cut, as in `x[:32]`, may only begin to bite in a larger batch.
        if name in ("__getitem__", "__setitem__"):
            self.uses_rows |= any(size % self.rows == 0 for size in _cuts(*args[:2]))
        if name in ("split", "unsafe_split") and args:
            axis = args[2] if len(args) > 2 else (keywords or {}).get("dim", 0)
            self.uses_rows |= args[0].shape[axis] % self.rows == 0
        if name == "__len__":  # Python makes a plain integer of it, which cannot be followed
            self.uses_rows |= result % self.rows == 0
        if name in ("shape", "size", "numel"):
            is_one = isinstance(result, int)
            sizes = [
                n if n % self.rows else _size(n, self) for n in ([result] if is_one else result)
            ]
            return sizes[0] if is_one else torch.Size(sizes)
        return result
