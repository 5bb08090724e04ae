"""A whole model: an unchanging graph, with a cache of plans for each choice of outputs."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from .._core.base import targets, team
from .._core.graph.named import NamedRunner, fed_array
from .._graph import Function, Tensor, as_half, present
from .._network.settings import PRECISIONS
from .._runtime.checks import Array, choice
from .._runtime.isas import using
from .._runtime.threads import MAX_THREADS
from .._storage.files import StrPath, blame, is_safetensors
from ..formats._onnx_parser import is_model_proto
from ..formats._onnx_reader import read_bytes, read_file, read_proto
from . import options, reading, support
from .binding import Binder, Watch, weight_bytes
from .floats import halves_in
from .graph import DTYPES, Document, Graph, Metadata, Port, fitted
from .limits import Allowance
from .scope import Body, Value, ValueScope
from .sequences import TensorSequence
from .stream import RunningState

# What opening and running an ONNX file does not need is imported on first use, for a quick start.
if TYPE_CHECKING:
    from .._storage.saved import Contents
    from .profile import Profile

Feeds = Mapping[str, Any]
Precision = str | tuple[str, str]
_MOST_CHOICES = 16  # of outputs, whose plans are kept


class Model(NamedRunner):
    """An ONNX model, to use in place of `onnxruntime.InferenceSession`.

    `path_or_bytes` is an ONNX file or one that `save` wrote, or else an `onnx.ModelProto`. Whatever
    the model has that cannot run raises ValueError here. `sess_options.intra_op_num_threads` caps
    its threads, and `providers`, if it names any, must have the CPU's.

    It never changes, and any number of threads may call it at once.
    """

    def __init__(
        self,
        path_or_bytes: StrPath | bytes | Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
    ) -> None:
        self._threads = options.thread_cap(sess_options)
        options.check_providers(providers, provider_options)
        source = path_or_bytes
        if isinstance(source, str | os.PathLike):
            with open(source, "rb") as file, blame(source):
                self._open(file)
        elif isinstance(source, bytes | bytearray | memoryview):
            with blame("the model"):
                if is_safetensors(data := bytes(source)):
                    self._restore(data)
                else:
                    self._accept(*reading.read(read_bytes(data)))
        elif is_model_proto(source):
            with blame("the model"):
                self._accept(*reading.read(read_proto(source)))
        else:
            raise TypeError(
                f"path_or_bytes is a {type(source).__name__}; expected a path, bytes or an "
                "onnx.ModelProto"
            )

    def _open(self, file: BinaryIO) -> None:
        head = file.read(9)
        if is_safetensors(head):
            self._restore(file)
        else:
            self._accept(*reading.read(read_file(file, head)))

    def _accept(self, document: Document, problems: list[str]) -> None:
        support.check(document.graph, document.opset, problems)
        self._bind(document, {}, targets.active())

    def _restore(self, source: bytes | BinaryIO) -> None:
        from . import saving

        document, precisions = saving.read(source)
        support.check(document.graph, document.opset)
        self._bind(document, precisions, targets.active())
        self._check_precisions(precisions)

    def _bind(
        self,
        document: Document,
        precisions: Mapping[str, Any],
        target: targets.Target,
        watch: Watch = None,
    ) -> None:
        graph = document.graph
        self._document, self._graph, self._target = document, graph, target
        self._names = tuple(port.name for port in graph.inputs)
        size = weight_bytes(graph)
        binder = Binder(document.opset, precisions, Allowance(size), watch)
        body = binder.body(graph)
        self._precisions = binder.precisions
        make = functools.partial(_function, graph, body, size, target, self._threads)
        self._function = functools.lru_cache(_MOST_CHOICES)(make)
        self._whole = make(tuple(body.outputs))
        vary = functools.partial(_variant, document, self._precisions, target, self._threads, watch)
        self._feeding = functools.lru_cache(_MOST_CHOICES)(vary)

    def _check_precisions(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self._precisions]:
            raise ValueError(
                f"precision names {unknown[0]!r}, which is no product with constant weights; "
                "`model.precisions` lists those"
            )

    def get_inputs(self) -> list[Port]:
        """Each has a `name`, a `shape` and a `type`, as ONNX Runtime spells them."""
        return _shown(self._graph.inputs)

    def get_outputs(self) -> list[Port]:
        """As `get_inputs`. The shapes are those that the file declares, and are not enforced."""
        return _shown(self._graph.outputs)

    def get_overridable_initializers(self) -> list[Port]:
        """As `get_inputs`, for the inputs that have a default and so may be left out."""
        return _shown(self._document.defaults)

    def get_modelmeta(self) -> Metadata:
        """The file's `custom_metadata_map`, `producer_name`, `graph_name`, `version` and so on."""
        metadata = self._document.metadata
        return metadata._replace(custom_metadata_map=dict(metadata.custom_metadata_map))

    def get_providers(self) -> list[str]:
        return [options.CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {options.CPU: {}}

    def _choose(self, names: Sequence[str] | None) -> Function:
        if names is None:
            return self._whole  # type: ignore[no-any-return]
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise TypeError(f"output_names must be a list of names, or None; got {names!r:.80}")
        return self._function(tuple(names)) if names else self._whole

    def _run(self, names: Sequence[str] | None, feeds: Feeds, run_options: Any) -> list[Array]:
        """Any call that the compiled `run` does not take itself."""
        if run_options is not None:
            options.check_run_options(run_options)
        model, arrays = self._fed(feeds)
        return model._choose(names)(arrays)

    def _fed(self, feeds: Feeds) -> tuple[Model, list[Array]]:
        """The model that takes just these inputs, and their arrays in its order."""
        if not isinstance(feeds, Mapping):
            raise TypeError(
                f"input_feed is a {type(feeds).__name__}; expected a dict of arrays by name"
            )
        # ONNX Runtime passes over None.
        given = {name: value for name, value in feeds.items() if value is not None}
        model = self._taking(given)
        if missing := [name for name in model._names if name not in given]:
            raise ValueError(f"the feeds lack the input {', '.join(map(repr, missing))}")
        types = model._whole.inputs.items()
        return model, [fed_array(given[name], f"input {name!r}", dtype) for name, dtype in types]

    def _taking(self, names: Collection[str]) -> Model:
        """This model, or one in which the defaults among these names are inputs."""
        defaults = [port.name for port in self._document.defaults]
        _check_names(names, [*self._names, *defaults], "input")
        replaced = frozenset(names).intersection(defaults)
        return self._feeding(replaced) if replaced else self

    def stream(self, carry: Mapping[str, str], /, **held: Any) -> ModelStream:
        """A running state. `carry` maps each state input to the output that feeds it.

        `held` gives first states, and inputs that never change. A state that is left out starts
        at its default, or if its shape is fixed at zero.
        """
        if not isinstance(carry, Mapping):
            raise TypeError(f"carry is a {type(carry).__name__}; expected a dict of names")
        model, constants = self._taking([*carry, *held]), self._graph.constants
        _check_names(carry.values(), [port.name for port in self._graph.outputs], "output")
        defaults = {name: constants[name] for name in carry if name in constants}
        return ModelStream(model, dict(carry), defaults | held)

    def profile(self, input_feed: Feeds) -> Profile:
        """Each native step of a call, the nodes that it covers, and its share of the time."""
        from .profile import Profile, Row

        model, arrays = self._fed(input_feed)
        limit_before = team.swap_call_limit(self._threads or MAX_THREADS)
        try:
            rows = model._whole.profile(arrays)
        finally:
            team.swap_call_limit(limit_before)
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
        model = _variant(self._document, precisions, self._target, self._threads, watch)
        model._check_precisions(precisions)
        return model

    def save(self, path: StrPath) -> None:
        """Writes a safetensors file that `Model` opens on any ISA and byte order."""
        from .._storage import saved

        saved.save(path, *self._export())

    def _export(self) -> Contents:
        from . import saving

        return saving.encode(self._document, self._precisions)

    def __reduce__(self) -> tuple[Any, ...]:
        from .._storage import saved

        sess_options = SimpleNamespace(intra_op_num_threads=self._threads)
        return Model, (saved.dumps(*self._export()), sess_options)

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


class ModelStream(RunningState):
    """A model whose state outputs feed its state inputs at the next step; made by `Model.stream`.

    A step that fails leaves the state as it was. A stream belongs to one thread at a time.
    """

    def __init__(self, model: Model, carry: dict[str, str], held: Mapping[str, Any]) -> None:
        self.model = model
        super().__init__(model._graph, model._whole, carry, held)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelStream, (self.model, self._carry, self._first), self.state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.state = state

    def __repr__(self) -> str:
        return f"ModelStream({self.model!r}, carry={self._carry})"


Model.__module__ = ModelStream.__module__ = "rnnprim"  # so that pickles hold only public names


def _variant(
    document: Document,
    precisions: Mapping[str, Any],
    target: targets.Target,
    threads: int,
    watch: Watch,
    replaced: Collection[str] = (),
) -> Model:
    """A model of the same file, in which the `replaced` defaults are inputs."""
    if replaced:
        document = document.feeding(replaced)
        support.check(document.graph, document.opset)
    model = Model.__new__(Model)
    model._threads = threads
    model._bind(document, precisions, target, watch)
    return model


def _shown(ports: Iterable[Port]) -> list[Port]:
    return [port._replace(shape=list(port.shape or ())) for port in ports]


def _check_names(given: Collection[Any], names: Sequence[str], role: str) -> None:
    known = set(names)
    for name in given:
        if not isinstance(name, str) or name not in known:
            listed = ", ".join(map(repr, names)) or "none"
            raise ValueError(f"the model has no {role} {name!r:.80}; it has {listed}")


def _function(
    graph: Graph,
    whole: Body,
    size: int,
    target: targets.Target,
    threads: int,
    names: tuple[str, ...],
) -> Function:
    """The function that gives these outputs. It makes no cycle with the model."""
    ports = {port.name: port for port in graph.outputs}
    _check_names(names, list(ports), "output")
    body = whole.giving([ports[name] for name in names])
    halves = set() if all(ports[name].type in DTYPES for name in names) else halves_in(graph)

    def is_open(index: int, axis: int) -> bool:
        declared = graph.inputs[index].shape
        return declared is None or (axis < len(declared) and type(declared[axis]) is not int)

    def trace(*inputs: Tensor) -> list[Value]:
        arguments = [fitted(port, x) for port, x in zip(graph.inputs, inputs, strict=True)]
        scope = ValueScope(Allowance(size + 4 * sum(present(x.size) for x in inputs)), {})
        try:
            with using(target), np.errstate(all="ignore"):
                results = scope.run(body, arguments)
        except ValueError as error:
            shapes = ", ".join(
                f"{p.name!r} {x.shape}" for p, x in zip(graph.inputs, inputs, strict=True)
            )
            raise ValueError(f"{error}; the inputs are {shapes}" if inputs else error) from error
        return [_typed(ports[n], y, n in halves) for n, y in zip(names, results, strict=True)]

    inputs: dict[str, Any] = {port.name: DTYPES[port.type] for port in graph.inputs}
    function = Function(trace, inputs, target, is_open)
    function.threads = threads
    return function


def _typed(port: Port, y: Value, is_half: bool) -> Value:
    """In its declared type. Without one, a float is float16 if it `is_half`."""
    name, declared = port.name, port.type
    if isinstance(y, TensorSequence):
        raise ValueError(f"the output {name!r} is a sequence; expected a tensor")
    is_inferred = declared not in DTYPES and is_half and y.dtype.kind == "f"
    if declared == "tensor(float16)" or is_inferred:
        return as_half(y)
    return y.astype(DTYPES[declared]) if declared in DTYPES and y.dtype != DTYPES[declared] else y
