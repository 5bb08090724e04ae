"""ONNX Runtime's session, with a `Model` in the place of its engine.

The inherited constructor runs as it is, but is given a model with no nodes. So the checks of its
arguments, its warnings, and the objects for inputs, metadata and options are ONNX Runtime's own.
Whatever else a method needs comes from a real session, which is opened when it is first asked for.
"""

from __future__ import annotations

import functools
import mmap
import os
from abc import ABCMeta
from collections.abc import Callable
from time import perf_counter
from typing import Any

import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Original

from . import _rule
from ._engines import Engines, Output, Refusal, describe, replaces_weights
from ._outline import Outline
from ._patching import PATCH
from ._report import Tally

# A metaclass lets sessions from before the patch pass `isinstance`, but would clash with that of a
# program's subclass. A patch that came first has no such sessions to fear.
_Type: Any = type if PATCH.came_first else ABCMeta


class _OfRealSession:
    """An attribute of the real session. One that an instance has itself comes first."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, session: InferenceSession | None, owner: type) -> Any:
        if session is None or session._rnnprim_engines is None:
            raise AttributeError(self._name)
        return getattr(session._rnnprim_engines.real_session(), self._name)


def _counted(name: str) -> Callable[..., Any]:
    """A way to run that only ONNX Runtime has."""

    @functools.wraps(getattr(Original, name))
    def method(self: Any, /, *args: Any, **keywords: Any) -> Any:
        if (record := getattr(self, "_rnnprim_record", None)) is None:
            return getattr(Original, name)(self, *args, **keywords)
        start = perf_counter()
        try:
            return getattr(super(InferenceSession, self), name)(*args, **keywords)
        finally:
            reason = f"{name} was called" if self._rnnprim_engines else record.reason
            record.add(reason, perf_counter() - start)

    return method


class InferenceSession(Original, metaclass=_Type):  # type: ignore[misc, metaclass]
    """An `onnxruntime.InferenceSession` that runs in rnnprim what it can run faster.

    All else goes to ONNX Runtime, and `rnnprim.onnxruntime.report()` says why.
    """

    _rnnprim_engines: Engines | None = None  # None if ONNX Runtime has the whole session
    _rnnprim_record: Tally | None = None

    _sess = _OfRealSession()
    _overridable_initializers = _OfRealSession()
    _input_meminfos = _OfRealSession()
    _output_meminfos = _OfRealSession()
    _input_epdevices = _OfRealSession()

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        """The outputs of these names, or with None all, from a value for each input."""
        # A class that was derived before the patch may call this one's methods by name.
        if (record := getattr(self, "_rnnprim_record", None)) is None:
            return Original.run(self, output_names, input_feed, run_options)
        start, engines, reason = perf_counter(), self._rnnprim_engines, record.reason
        try:
            if engines is None:
                return super().run(output_names, input_feed, run_options)
            try:
                reason = None
                return engines.run(output_names, input_feed, run_options)
            except Exception as error:
                reason = describe(error)
            outputs = super().run(output_names, input_feed, run_options)  # chained to no error
            engines.note_answer(reason)
            return outputs
        finally:
            record.add(reason, perf_counter() - start)

    run_async = _counted("run_async")
    run_with_iobinding = _counted("run_with_iobinding")
    run_with_ort_values = _counted("run_with_ort_values")
    run_with_ortvaluevector = _counted("run_with_ortvaluevector")

    def _create_inference_session(
        self, providers: Any, provider_options: Any, disabled_optimizers: Any = None
    ) -> None:
        """The constructor calls this, and so does `set_providers`."""
        arguments = providers, provider_options, disabled_optimizers
        create = functools.partial(super()._create_inference_session, *arguments)
        self._rnnprim_engines = reason = None
        try:
            self._rnnprim_engines = _stand_in(self, create, *arguments)
        except Exception as error:
            reason = describe(error)
        if reason:
            create()
        if self._rnnprim_record is None:
            path, data = self._model_path, self._model_bytes
            self._rnnprim_record = Tally(os.fsdecode(path) if path else f"<{len(data)} bytes>")
        self._rnnprim_record.reason = reason

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return True if cls is InferenceSession and Original in other.__mro__ else NotImplemented


InferenceSession.__module__ = "rnnprim.onnxruntime"


def _stand_in(
    session: InferenceSession,
    create: Callable[[], None],
    providers: Any,
    provider_options: Any,
    disabled_optimizers: Any,
) -> Engines:
    """Sets the session up for rnnprim. If it raises, `create` can still make it a real one."""
    path, data, options = session._model_path, session._model_bytes, session._sess_options
    if session._read_config_from_model:
        raise Refusal("the options are to be read from the model")
    asked = _options_by_provider(providers, provider_options)
    _refuse_for(_rule.against_providers(asked, onnxruntime.get_available_providers()))
    _refuse_for(_rule.against_options(options))
    view = _mapped(path) if path else memoryview(data)
    try:
        outline = Outline(view)
    except Exception:
        raise Refusal("it is not in ONNX's format") from None
    _refuse_for(_rule.against_graph(outline))

    from .._model.model import Model

    # The file may be gone or rewritten by the time that the real session is needed.
    source = path if path and outline.external_files else data or bytes(view)
    model = Model(source, options)
    try:
        session._model_path, session._model_bytes = None, outline.empty_model()
        try:
            create()
        except Exception as error:  # as when the options hold external weights
            raise Refusal(f"the options need ONNX Runtime's graph: {error}") from error
        empty = session._sess
        _refuse_for(_rule.against_providers(session._providers, session._providers))
        if options is not None and replaces_weights(options, empty, outline):
            raise Refusal("the options replace some of the weights")
        open_real = functools.partial(
            Original,
            source,
            empty.session_options,  # a copy, since the caller may go on to change its own
            [(name, dict(asked.get(name, {}))) for name in session._providers],
            disabled_optimizers=set(disabled_optimizers or ()),
            read_config_from_model=0,
        )
        engines = Engines(model, open_real, outline)
        if outline.external_files:  # of which no copy is kept
            engines.real_session()
    except BaseException:
        session._sess_options = options
        raise
    finally:
        session._model_path, session._model_bytes = path, data
    session._outputs_meta = [Output(engines, index) for index in range(len(model.get_outputs()))]
    for name, attribute in vars(InferenceSession).items():
        if isinstance(attribute, _OfRealSession):
            session.__dict__.pop(name, None)
    return engines


def _refuse_for(reason: str | None) -> None:
    if reason:
        raise Refusal(reason)


def _options_by_provider(providers: Any, provider_options: Any) -> dict[str, Any]:
    if providers is None:
        return {}
    if not isinstance(providers, list | tuple):  # an iterator must not be used up here
        raise Refusal("the providers are not in a list")
    if provider_options is not None:
        return dict(zip(providers, provider_options, strict=True))
    return dict((each, {}) if isinstance(each, str) else each for each in providers)


def _mapped(path: str) -> memoryview:
    if not os.path.isfile(path):  # a pipe can be read only once
        raise Refusal("it is not a regular file")
    with open(path, "rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
