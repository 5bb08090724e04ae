"""A whole model: an unchanging graph, with a cache of plans for each choice of outputs."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from .._core.base import targets
from .._core.graph.named import NamedRunner
from .._graph import Function, Tensor, present
from .._network.settings import PRECISIONS
from .._runtime.checks import Array, choice
from .._runtime.isas import using
from .._storage import saved
from .._storage.files import PROTOBUF_LIMIT, StrPath, blame
from .._storage.tensors import is_safetensors, open_safetensors
from . import saving, support
from .binding import Binder, Watch, weight_bytes
from .graph import DTYPES, Graph, Port, check_shape
from .limits import Allowance
from .profile import Profile, Row
from .scope import Body, Scope, Value
from .sequences import TensorSequence
from .stream import ModelStream

if TYPE_CHECKING:
    from .._network.report import CalibrationReport

Feeds = Mapping[str, Any]
Precision = str | tuple[str, str]
_BLOCK = 1 << 20  # bytes of a file that are read at a time
_MOST_CHOICES = 16  # of outputs, whose plans are kept


class Model(NamedRunner):
    """An ONNX model, to use in place of `onnxruntime.InferenceSession`.

    `source` is a path, the bytes of a file, or an `onnx.ModelProto`. A file that `save` wrote does
    not need the onnx package. Whatever the model has that cannot run raises ValueError here.

    It never changes, and any number of threads may call it at once.
    """

    def __init__(self, source: StrPath | bytes | Any) -> None:
        if isinstance(source, str | os.PathLike):
            with open(source, "rb") as file, blame(source):
                self._open(file, Path(source).parent)
        elif isinstance(source, bytes | bytearray | memoryview):
            with blame("the model"):
                if is_safetensors(data := bytes(source)):
                    self._restore(*saved.loads(data, whole=True))
                else:
                    self._read(data, None)
        elif isinstance(source, getattr(sys.modules.get("onnx"), "ModelProto", ())):
            with blame("the model"):
                self._read(source, None)
        else:
            raise TypeError(
                f"source is a {type(source).__name__}; expected a path, bytes or an onnx.ModelProto"
            )

    def _open(self, file: BinaryIO, folder: Path) -> None:
        head = file.read(9)
        if is_safetensors(head):
            file.seek(0)
            self._restore(*saved.read(*open_safetensors(file), whole=True))
        else:  # in blocks, since a read takes all the memory that it might need
            blocks = (file.read(_BLOCK) for _ in range(PROTOBUF_LIMIT // _BLOCK))
            self._read(b"".join([head, *itertools.takewhile(len, blocks)]), folder)

    def _read(self, source: Any, folder: Path | None) -> None:
        from . import reading

        is_live = not isinstance(source, bytes)
        model, size = (source, PROTOBUF_LIMIT) if is_live else (reading.parse(source), len(source))
        graph, opset, problems = reading.read(model, folder, size)
        support.check(graph, opset, problems)
        self._bind(graph, opset, {}, targets.active())

    def _restore(self, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        graph, opset = saving.Decoder(arrays).model(settings["graph"]), int(settings["opset"])
        support.check(graph, opset)
        self._bind(graph, opset, settings["precision"], targets.active())

    def _bind(
        self,
        graph: Graph,
        opset: int,
        precisions: Mapping[str, Any],
        target: targets.Target,
        watch: Watch = None,
    ) -> Model:
        self._graph, self._opset, self._target = graph, opset, target
        self._names = tuple(port.name for port in graph.inputs)
        size = weight_bytes(graph)
        binder = Binder(opset, precisions, Allowance(size), watch)
        body = binder.body(graph)
        self._precisions = binder.precisions
        if unknown := [name for name in precisions if name not in self._precisions]:
            raise ValueError(
                f"precision names {unknown[0]!r}, which is no product with constant weights; "
                "`model.precisions` lists those"
            )
        make = functools.partial(_function, graph, body, size, target)
        self._function = functools.lru_cache(_MOST_CHOICES)(make)
        self._whole = make(tuple(body.outputs))
        return self

    def get_inputs(self) -> list[Port]:
        """Each has a `name`, a `shape` and a `type`, as ONNX Runtime spells them."""
        return [port._replace(shape=list(port.shape or ())) for port in self._graph.inputs]

    def get_outputs(self) -> list[Port]:
        """As `get_inputs`. The shapes are those that the file declares, and are not enforced."""
        return [port._replace(shape=list(port.shape or ())) for port in self._graph.outputs]

    def _choose(self, names: Sequence[str]) -> Function:
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise TypeError(f"output_names must be a list of names, or None; got {names!r:.80}")
        return self._function(tuple(names)) if names else self._whole

    def _ordered(self, feeds: Feeds) -> list[Any]:
        if not isinstance(feeds, Mapping):
            raise TypeError(f"feeds is a {type(feeds).__name__}; expected a dict of arrays by name")
        _check_names(feeds, self._names, "input")
        if missing := [name for name in self._names if name not in feeds]:
            raise ValueError(f"the feeds lack the input {', '.join(map(repr, missing))}")
        return [feeds[name] for name in self._names]

    def stream(self, carry: Mapping[str, str], /, **held: Any) -> ModelStream:
        """A running state. `carry` maps each state input to the output that feeds it.

        `held` gives first states, and inputs that never change. A state of fixed shape may be left
        out, and starts at zero.
        """
        if not isinstance(carry, Mapping):
            raise TypeError(f"carry is a {type(carry).__name__}; expected a dict of names")
        _check_names([*carry, *held], self._names, "input")
        _check_names(carry.values(), [port.name for port in self._graph.outputs], "output")
        return ModelStream(self, dict(carry), held)

    def profile(self, feeds: Feeds) -> Profile:
        """Each native step of a call, the nodes that it covers, and its share of the time."""
        rows = self._whole.profile(self._ordered(feeds))
        total = sum(seconds for _, _, seconds in rows)
        return Profile(
            Row(step, nodes, seconds, seconds / total if total else 1 / len(rows))
            for step, nodes, seconds in rows
        )

    @property
    def isa(self) -> str:
        return self._target.name

    @property
    def precisions(self) -> dict[str, Precision]:
        """That of each product with constant weights, by the name of its node."""
        return dict(self._precisions)

    def astype(self, precision: str | Mapping[str, Precision]) -> Model:
        """A model whose products have this precision; or, given a dict, those that it names."""
        if isinstance(precision, Mapping):
            chosen = {**self._precisions, **precision}
        else:
            chosen = dict.fromkeys(self._precisions, choice("precision", precision, PRECISIONS))
        return self._with(chosen)

    def _with(self, precisions: Mapping[str, Any], watch: Watch = None) -> Model:
        return Model.__new__(Model)._bind(self._graph, self._opset, precisions, self._target, watch)

    def _calibrate(
        self, feeds: Iterable[Any], tolerance: float, prefer: str
    ) -> tuple[Model, CalibrationReport]:
        from .calibration import calibrate

        return calibrate(self, feeds, tolerance, prefer)

    def save(self, path: StrPath) -> None:
        """Writes a safetensors file that `Model` opens on any ISA and byte order, without onnx."""
        saved.save(path, *self._export())

    def _export(self) -> saved.Contents:
        arrays: dict[str, Array] = {}
        graph = saving.encode(self._graph, arrays)
        return {"graph": graph, "opset": self._opset, "precision": self._precisions}, arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (saved.dumps(*self._export()),)

    def __copy__(self) -> Model:
        return self

    def __deepcopy__(self, memo: object) -> Model:
        return self

    def __repr__(self) -> str:
        outputs, kinds = self._graph.outputs, sorted(set(map(str, self._precisions.values())))
        return (
            f"Model(inputs={list(self._names)}, outputs={[port.name for port in outputs]}, "
            f"precision={'/'.join(kinds) or 'f32'!r}, isa={self.isa!r})"
        )


Model.__module__ = "rnnprim"  # so that pickles hold only the public name


def _check_names(given: Collection[Any], names: Sequence[str], role: str) -> None:
    known = set(names)
    for name in given:
        if not isinstance(name, str) or name not in known:
            listed = ", ".join(map(repr, names)) or "none"
            raise ValueError(f"the model has no {role} {name!r:.80}; it has {listed}")


def _function(
    graph: Graph, whole: Body, size: int, target: targets.Target, names: tuple[str, ...]
) -> Function:
    """The function that gives these outputs. It makes no cycle with the model."""
    ports = {port.name: port for port in graph.outputs}
    _check_names(names, list(ports), "output")
    body = whole.giving([ports[name] for name in names])

    def is_open(index: int, axis: int) -> bool:
        declared = graph.inputs[index].shape
        return declared is None or axis >= len(declared) or type(declared[axis]) is not int

    def trace(*inputs: Tensor) -> list[Value]:
        for port, x in zip(graph.inputs, inputs, strict=True):
            check_shape(port, x.shape)
        scope = Scope(Allowance(size + 4 * sum(present(x.size) for x in inputs)), {})
        try:
            with using(target), np.errstate(all="ignore"):
                results = scope.run(body, inputs)
        except ValueError as error:
            shapes = ", ".join(f"{x.params!r} {x.shape}" for x in inputs)
            raise ValueError(f"{error}; the inputs are {shapes}" if inputs else error) from error
        return [_typed(name, ports[name].type, y) for name, y in zip(names, results, strict=True)]

    inputs: dict[str, Any] = {port.name: DTYPES[port.type] for port in graph.inputs}
    return Function(trace, inputs, target, is_open)


def _typed(name: str, declared: str, y: Value) -> Value:
    if isinstance(y, TensorSequence):
        raise ValueError(f"the output {name!r} is a sequence; expected a tensor")
    return y.astype(DTYPES[declared]) if declared in DTYPES and y.dtype != DTYPES[declared] else y
