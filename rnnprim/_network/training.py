"""The tape of a training call, and the gradients that it gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._core.base.arrays import check_output
from .._core.rnn.tape import Recording
from .._runtime.checks import Array
from .weights import AXES

State = Array | tuple[Array, ...]  # h, or (h, c) for an LSTM
GivenState = ArrayLike | Sequence[ArrayLike | None] | None


class Gradients:
    """The gradient of each input and weight argument, in f32 and shaped like it.

    Weight gradients are lists with an array for each layer. What the network lacks is None.
    """

    __slots__ = ("attention", "state", "x", *AXES)

    x: Array
    state: State
    attention: Array | None
    weights_layer: list[Array]
    weights_iter: list[Array]
    bias: list[Array] | None
    weights_peephole: list[Array] | None
    weights_projection: list[Array] | None

    def __repr__(self) -> str:
        present = [name for name in self.__slots__ if getattr(self, name, None) is not None]
        return f"Gradients({', '.join(present)})"


Gradients.__module__ = "rnnprim"  # so that pickles hold only the public name


class Tape:
    """The activations of one `RNN.forward_train` call. It holds no reference to the inputs."""

    def __init__(
        self,
        recording: Recording,
        transposed: Callable[[], list[Any]],
        shapes: dict[str, list[tuple[int, ...]]],
        state_shapes: Sequence[tuple[int, ...] | None],
    ) -> None:
        self._recording, self._transposed = recording, transposed
        self._shapes, self._state_shapes = shapes, state_shapes

    @property
    def nbytes(self) -> int:
        """The memory that the tape holds."""
        return self._recording.nbytes

    def __repr__(self) -> str:
        return f"Tape(nbytes={self.nbytes})"

    def backward(
        self, dy: ArrayLike | None, dstate: GivenState = None, *, into: Gradients | None = None
    ) -> Gradients:
        """The gradients of sum(y * dy) + sum(state * dstate). It may be called again.

        `into` takes earlier gradients of this network's weights and adds these to them in place;
        its other fields are replaced, and it is returned.
        """
        if into is not None:
            self._check(into)
        if dy is None and all(part is None for part in _parts(dstate)):
            raise TypeError("dy is None, and so is dstate; expected the gradient of y")
        x, state, attention, totals = self._recording.backward(self._transposed(), dy, dstate)
        gradients = Gradients() if into is None else into
        directions = self._shapes["weights_layer"][0][0]
        layers = [totals[first : first + directions] for first in range(0, len(totals), directions)]
        for name in AXES:
            if into is None:
                fresh = [_stack(cells, name) for cells in layers] if name in self._shapes else None
                setattr(gradients, name, fresh)
            elif name in self._shapes:
                for total, cells in zip(getattr(into, name), layers, strict=True):
                    for direction, cell in enumerate(cells):
                        total[direction] += cell[name]
        parts = [
            part.reshape(shape or part.shape)
            for part, shape in zip(_parts(state), self._state_shapes, strict=False)
        ]
        gradients.x, gradients.attention = x, attention
        gradients.state = tuple(parts) if isinstance(state, tuple) else parts[0]
        return gradients

    def _check(self, into: Gradients) -> None:
        if not isinstance(into, Gradients):
            raise TypeError(f"into must be earlier Gradients; got {type(into).__name__}")
        checked: dict[str, Array] = {}
        for name in AXES:
            arrays, shapes = getattr(into, name, None), self._shapes.get(name, [])
            arrays = [] if arrays is None else arrays
            if not isinstance(arrays, list | tuple):
                raise TypeError(
                    f"into.{name} is a {type(arrays).__name__}; expected a list with an array for "
                    "each layer"
                )
            if len(arrays) != len(shapes):
                raise ValueError(f"into.{name} has {len(arrays)} layers; expected {len(shapes)}")
            for layer, (array, shape) in enumerate(zip(arrays, shapes, strict=True)):
                check_output(array, label := f"into.{name}[{layer}]", shape, checked)
                if array.dtype != np.float32:
                    raise TypeError(f"{label} is {array.dtype}; expected float32")
                checked[label] = array


def _stack(cells: list[dict[str, Any]], name: str) -> Array:
    """One layer's gradient, contiguous. That of one direction with no padding is so already."""
    parts = [cell[name] for cell in cells]
    return np.ascontiguousarray(parts[0])[None] if len(parts) == 1 else np.array(parts)


def _parts(state: object) -> Sequence[Any]:
    return state if isinstance(state, tuple | list) else (state,)
