"""`calibrate`, and a model as the subject of its search. A model's parts are its products."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._graph import Tensor, ancestors, present
from .._network.calibration import calibrate_network
from .._network.packing import STORED_TYPES
from .._network.report import CalibrationReport
from .._network.rnn import RNN
from .._network.search import Entry, Part, Search, Subject, checked_goal
from .._runtime.checks import Array, blaming
from .._runtime.progress import progress
from .model import Model


class _FedSample(NamedTuple):
    feeds: dict[str, Array]
    outputs: list[Array]


class _Cost(NamedTuple):
    weights: int
    work: int  # multiplications


_Calibrated = TypeVar("_Calibrated", RNN, Model)


def calibrate(
    net: _Calibrated,
    samples: Iterable[ArrayLike] | Iterable[Mapping[str, Any]],
    *,
    tolerance: float,
    prefer: str = "size",
    attention: Iterable[ArrayLike] | None = None,
) -> tuple[_Calibrated, CalibrationReport]:
    """Narrow `net` as far as `tolerance` allows; return the new network and a report.

    The whole network keeps y within `tolerance` of its f32 value, as the relative L2 error over
    all the samples together. For a `Model` the samples are dicts of feeds, each product gets a
    precision, and every floating output keeps the tolerance.

    Args:
        samples: inputs x like those that the network will meet, of any lengths and batch sizes.
            They are read once and held in memory. For a single input, pass `[x]`.
        prefer: with "size", each layer from the first up gets the first of int8, bf16, f16 and f32
            that keeps the tolerance. "speed" also tries int16, and a precision for each matrix,
            and gives the choice that is fastest on these samples and this CPU, which may be f32.
        attention: for AUGRU cells, one attention array for each sample.
    """
    if not isinstance(net, RNN | Model):
        raise TypeError(f"net is a {type(net).__name__}; expected an rnnprim.RNN or a Model")
    tolerance, prefer = checked_goal(tolerance, prefer)
    if isinstance(net, RNN):
        return calibrate_network(net, samples, attention, tolerance, prefer)
    if attention is not None:
        raise TypeError("attention is for a network; a Model takes all its inputs as feeds")
    subject = _Products(net, samples)
    best, report = Search(subject, tolerance).result(prefer)
    return best, dataclasses.replace(report, names=tuple(subject.matrices))


class _Products(Subject[Model, _FedSample]):
    """Only those that the samples reach: nothing is known of the others, so they stay in f32."""

    def __init__(self, model: Model, feeds: Iterable[Any]) -> None:
        if isinstance(feeds, Mapping) or not isinstance(feeds, Iterable):
            raise TypeError(f"feeds is a {type(feeds).__name__}; expected an iterable of dicts")
        self.given, self.exact = model, model.astype("f32")
        self.matrices: dict[str, list[_Cost]] = {}  # by node
        self.narrow: dict[str, list[_Cost]] = {}  # the same, in any precision but f32
        watched = model._with(self.exact._precisions, self._watch)
        self.samples = [_sample(watched, index, each) for index, each in enumerate(feeds)]
        if not any(y.dtype.kind == "f" and y.any() for each in self.samples for y in each.outputs):
            raise ValueError(
                "feeds is empty, or gives no floating output but zeros, so no relative error can "
                "be measured"
            )
        self.parts = [Part(n, tuple(m.work for m in own)) for n, own in self.matrices.items()]
        self.given_precisions = [model._precisions[name] for name in self.matrices]

    def _watch(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Stands in for a node's function, and notes the products that it makes."""
        results = function(*arguments)
        if name in self.exact._precisions and (found := _matrices(results, arguments)):
            narrow = found
            if len(found) == 1:  # a convolution may take another way in f32, with larger weights
                narrow = _matrices(function(*arguments, precision="bf16"), arguments)
            if found > self.matrices.get(name, []):
                self.matrices[name], self.narrow[name] = found, narrow
        return results

    def build(self, precisions: Sequence[Entry]) -> Model:
        return self.exact.astype(dict(zip(self.matrices, precisions, strict=True)))

    def run(self, contender: Model, sample: _FedSample) -> list[Array]:
        return contender.run(None, sample.feeds)

    def error(self, contender: Model, label: str) -> float:
        """That of the worst floating output."""
        sums = np.zeros((len(self.samples[0].outputs), 2))
        for sample in progress(self.samples, label):
            try:
                outputs = self.run(contender, sample)
            except ValueError:  # weights are packed by the first run, and may overflow
                return math.inf
            for row, got, expected in zip(sums, outputs, sample.outputs, strict=True):
                if got.shape != expected.shape or not np.isfinite(got).all():
                    return math.inf
                if got.dtype.kind == "f":
                    wide = expected.astype(np.float64)
                    row += np.square(got - wide).sum(), np.square(wide).sum()
        return float(np.sqrt(sums[:, 0] / np.maximum(sums[:, 1], 1e-200)).max())

    def nbytes(self, contender: Model) -> tuple[int, ...]:
        def size(node: str) -> int:
            entry = contender._precisions[node]
            names = (entry, entry) if isinstance(entry, str) else entry
            pairs = zip(
                names, (self.matrices if entry == "f32" else self.narrow)[node], strict=False
            )
            return sum(np.dtype(STORED_TYPES[name]).itemsize * m.weights for name, m in pairs)

        return tuple(map(size, self.matrices))


def _matrices(results: Any, arguments: Sequence[Any]) -> list[_Cost]:
    """The weights that a node multiplies by: none, one matrix, or a layer's pair."""
    made = [y for y in (results if type(results) is list else [results]) if type(y) is Tensor]
    weights: dict[tuple[Tensor, int], int] = {}  # by their owner, and their place in its pair
    work = [0, 0]
    for tensor, runs in _primitives(made, {each for each in arguments if type(each) is Tensor}):
        if tensor.kind == "product" and (b := tensor.args[1]).is_constant:
            weights[b, 0] = b.size
            work[0] += runs * present(tensor.size) * b.shape[-2]
        elif tensor.kind == "convolution":
            b, how = tensor.args[1], tensor.params
            tiled = sum(axis.number == 3 for axis in how.axes) if how.way == "tiles" else 0
            weights[b, 0] = b.size * 4**tiled // 3**tiled
            work[0] += runs * present(tensor.size) * b.shape[0] * 2**tiled // 3**tiled
        elif tensor.kind == "recurrent":
            shapes, (steps, rows, _) = tensor.params[0]._shapes, tensor.args[0].shape
            for side, name in enumerate(["weights_layer", "weights_iter"]):
                weights[tensor, side] = size = math.prod(shapes[name][0])
                work[side] += runs * size * present(steps * rows)
    sides = sorted({side for _, side in weights})
    return [_Cost(sum(n for (_, k), n in weights.items() if k == s), work[s]) for s in sides]


def _primitives(made: list[Tensor], given: set[Tensor]) -> Iterator[tuple[Tensor, int]]:
    """Those that a call runs between `given` and `made`, in loops too, and how many times."""
    for tensor in ancestors(made, lambda each: each in given or each.is_constant):
        if tensor in given or tensor.is_constant:
            continue
        yield tensor, 1
        if tensor.kind == "loop":
            body = tensor.params
            for inner, runs in _primitives(body.results, set(body.inputs)):
                yield inner, runs * present(body.steps)


def _sample(model: Model, index: int, feeds: Any) -> _FedSample:
    """It holds copies, since a generator may fill the same arrays again and again."""
    with blaming(f"feeds[{index}]"):
        outputs = model.run(None, feeds)
    if not all(np.isfinite(y).all() for y in outputs):
        raise ValueError(f"feeds[{index}] gives an output that is not finite, even in f32")
    taker, arrays = model._fed(feeds)
    return _FedSample(dict(zip(taker._names, map(np.array, arrays), strict=True)), outputs)
