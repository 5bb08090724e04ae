"""A step over time, as one native loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import _graph as graph
from ..._core.base import targets
from ..._graph import Function, Tensor
from .body import Inputs, LoopOptions, StepGraph
from .errors import RefusalError
from .fed import FedNumbers
from .interpreter import Keeper, Name
from .step import RecordedStep
from .storing import StoredValues, choose_storage
from .variables import F32, Variable

Tensors = list[Tensor]
NUMBER_TYPES: dict[str, Any] = {"size": np.dtype(np.int64), "float": F32, "int": np.dtype(np.int64)}


class InputKind(NamedTuple):
    """What the plans need to know of an input."""

    dtype: np.dtype[Any]
    rank: int
    is_weight: bool
    is_wanted: bool


def cut(tensors: Sequence[Any], *counts: int) -> list[Tensors]:
    """Lists of these lengths, and the rest."""
    rest = iter(tensors)
    return [*([next(rest) for _ in range(count)] for count in counts), list(rest)]


class Plans:
    """The programs of one step, for any sizes.

    Both passes take the inputs and then a vector for each kind of number, where the last size is
    the number of steps. `forward` gives y, the last state, with `until` whether each step goes on,
    and what is stored for the backward pass. With `constants`, those held tensors are no inputs.
    """

    def __init__(
        self,
        step: RecordedStep,
        options: LoopOptions,
        kinds: Inputs[InputKind],
        numbers: Sequence[str],
        constants: dict[int, Any] | None = None,
    ) -> None:
        self.step, self.options, self.kinds, self.numbers = step, options, kinds, numbers
        self.constants, self.target = constants or {}, targets.active()
        self.wanted: Inputs[bool] = kinds.like([kind.is_wanted for kind in kinds.flat()])
        self.trains = any(self.wanted.flat())
        self.storage: StoredValues | None = None
        self.refusal: str | None = None
        self.fed = [place for place in range(len(kinds.flat())) if place not in self.constants]
        self.types = {f"#{place}": kinds.flat()[place].dtype for place in self.fed}
        self.types |= {f"#{kind}": NUMBER_TYPES[kind] for kind in numbers}
        self.forward = Function(self._forward, self.types, self.target, self.is_open)
        self.backwards: dict[tuple[bool, ...], Any] = {}  # see backward.py
        # Of the first call and of the latest: the shapes, and the values of the sizes.
        self._first: Any = None
        self._latest: Any = None
        self.open_results: set[tuple[int, int]] = set()  # the axes that some plan has left open
        self._varied_axes: set[tuple[int, int]] = set()
        self._varied_sizes: set[int] = set()

    def expect(self, arrays: Sequence[Any], sizes: list[int]) -> None:
        """Notes a call's sizes. They only guide which ones a new plan leaves open."""
        self._latest = [array.shape for array in arrays[: len(self.fed)]], sizes
        self._first = self._first or self._latest

    def _open_values(self) -> set[int]:
        """The lengths of the batch, and of those axes of other tensors that no weight explains."""
        flat = dict(zip(self.fed, self._latest[0], strict=True))
        flat |= {place: array.shape for place, array in self.constants.items()}
        shapes, kinds = self.kinds.like([flat[place] for place in sorted(flat)]), self.kinds
        held = [*zip(shapes.held, kinds.held, strict=True)]
        widths = {size for shape, kind in held if kind.is_weight for size in shape}
        found = {size for shape in shapes.sequences() for size in shape[:2]}
        found.update(shape[0] for shape in shapes.state if shape)
        for shape, kind in held:
            if not kind.is_weight:
                found.update(shape[:-1], set(shape[-1:]) - widths)
        found.update(self._latest[0][index][axis] for index, axis in self._varied_axes)
        return found

    def is_open(self, index: int, axis: int) -> bool:
        if index >= len(self.fed):
            return False
        shape, kind = self._latest[0][index], self.kinds.flat()[self.fed[index]]
        if shape[axis] != self._first[0][index][axis]:
            self._varied_axes.add((index, axis))
        if (index, axis) in self._varied_axes:
            return True
        return not kind.is_weight and shape[axis] in self._open_values()

    def read(self, tensors: Sequence[Tensor]) -> tuple[Inputs[Any], FedNumbers, Any]:
        """The inputs with time first, the numbers, and the number of steps."""
        given, vectors, _ = cut(tensors, len(self.fed), len(self.numbers))
        flat = dict(zip(self.fed, given, strict=True)) | self.constants
        inputs = self.kinds.like([graph.constant(flat[place]) for place in sorted(flat)])
        inputs.x[:] = self.turned(inputs.x)
        pairs = enumerate(zip(self._first[1], self._latest[1], strict=True))
        self._varied_sizes.update(index for index, (a, b) in pairs if a != b)
        axes = [size for each in inputs.sequences() for size in each.shape[1:]]
        axes += [size for each in inputs.state + inputs.held for size in each.shape]
        numbers = FedNumbers(
            dict(zip(self.numbers, vectors, strict=True)), axes, self._varied_sizes
        )
        sequences = inputs.sequences()
        return inputs, numbers, sequences[0].shape[0] if sequences else numbers.sizes[-1]

    def turned(self, sequences: Sequence[Any]) -> Tensors:
        is_turned = self.options.axis == 1
        return [each.swapaxes(0, 1) if is_turned and each.ndim > 1 else each for each in sequences]

    def body(
        self, given: Inputs[Any], rows: Tensors, numbers: FedNumbers, keeper: Keeper | None
    ) -> StepGraph:
        """`rows` has one row of each sequence, and then the state."""
        inputs, wanted = given.like([*rows, *given.held, *given.spares]), self.wanted
        floats = [kind.dtype == F32 and self.trains for kind in self.kinds.state]
        moving = floats if self.storage is None else self.storage.moving
        wanted = Inputs(*wanted.groups[:3], moving, *wanted.groups[4:])
        return StepGraph(self.step, self.options, inputs, wanted, numbers, keeper)

    def _choose_storage(self, inputs: Inputs[Any], numbers: FedNumbers) -> None:
        rows = [graph.placeholder("", t.shape[1:], t.dtype) for t in inputs.sequences()]
        rows += [graph.placeholder("", t.shape, t.dtype) for t in inputs.state]
        found = choose_storage(
            lambda keeper: self.body(inputs, rows, numbers, keeper), self.wanted.state
        )
        self.storage = self.storage or found  # another thread may have been quicker

    def _forward(self, *tensors: Tensor) -> Tensors:
        try:
            return self._loop(*self.read(tensors))
        except RefusalError as error:
            self.refusal = str(error)
            raise

    def _loop(self, inputs: Inputs[Any], numbers: FedNumbers, steps: Any) -> Tensors:
        if self.trains and self.storage is None:
            self._choose_storage(inputs, numbers)
        flags = [] if self.step.stop is None else [np.True_]

        def step(old: Tensors, items: Tensors) -> Any:
            kept: dict[Name, Variable] = {}
            body = self.body(inputs, items + old[len(flags) :], numbers, kept.__setitem__)
            stored = [kept[name].value for name in self.storage.stored] if self.storage else []
            goes_on = [~body.stop for _ in flags]
            new, y = ([each.value for each in group] for group in (body.new, body.y))
            return goes_on + new, y + goes_on + stored, body.failures()

        last, stacks, failures = graph.loop(
            *(step, flags + inputs.state, inputs.sequences(), steps),
            reverse=self.options.reverse,
            conditional=bool(flags),
        )
        y, rest = cut(stacks, len(self.step.y))
        checks = [graph.checked(np.any(each), 0, 0, "a failed check") for each in failures]
        results = [*self.turned(y), *last[len(flags) :], *rest]
        for place, result in enumerate(results):
            axes = [axis for axis, size in enumerate(result.shape) if type(size) is graph.Size]
            self.open_results.update((place, axis) for axis in axes)
        return results + checks
