"""The two engines behind one session, and which calls rnnprim's may take."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime

from ._outline import LOOPS, Outline

if TYPE_CHECKING:
    from .._model.model import Model

# A call that rnnprim refuses may have cost a plan. After this many in a row it is asked no more.
_MOST_REFUSALS = 8
_LONGEST_REASON = 300


class Refusal(Exception):
    """Its message is the reason why ONNX Runtime is to do the work. No caller sees it."""


def describe(error: Exception) -> str:
    text = " ".join(str(error).split()).removeprefix("the model: ")[:_LONGEST_REASON]
    is_plain = text and isinstance(error, Refusal | ValueError | TypeError)
    return text if is_plain else f"{type(error).__name__}: {text}"


def _dtype(type_name: str) -> np.dtype[Any]:
    """From ONNX Runtime's spelling, in which a float has 32 bits."""
    element = type_name.removeprefix("tensor(").removesuffix(")")
    return np.dtype("float32" if element == "float" else element)


class Engines:
    """It holds no lock, so that a fork at any moment leaves the child able to go on."""

    def __init__(self, model: Model, open_real: Callable[[], Any], outline: Outline) -> None:
        self.model, self._open_real = model, open_real
        self._real: list[Any] = []
        defaults = model.get_overridable_initializers()
        self._types = {port.name: port.type for port in [*model.get_inputs(), *defaults]}
        self._dtypes = {name: _dtype(type_name) for name, type_name in self._types.items()}
        # Run options can stop a loop from another thread, and hold adapters that replace defaults.
        self._needs_run_options = bool(defaults) or any(n.operator in LOOPS for n in outline.nodes)
        self._refusals, self._last_reason = 0, ""

    def real_session(self) -> Any:
        if not self._real:  # threads that race here each open one, and all take the first
            self._real.append(self._open_real())
            del self._real[1:]
        return self._real[0]

    def run(self, output_names: Any, feeds: Any, run_options: Any) -> Any:
        """Raises if rnnprim cannot answer, and also if it would where ONNX Runtime would not."""
        if self._refusals >= _MOST_REFUSALS:
            raise Refusal(self._last_reason)
        for name, value in feeds.items():
            if type(value) is not np.ndarray or value.dtype is not self._dtypes.get(name):
                self._check_feed(name, value)
        if run_options is None:
            outputs = self.model.run(output_names, feeds)
        else:
            self._check_run_options(run_options, feeds)
            outputs = self.model.run(output_names, feeds, run_options)
            self._check_run_options(run_options, feeds)
        self._refusals = 0
        return outputs

    def note_answer(self, reason: str) -> None:
        """ONNX Runtime has answered a call that rnnprim refused."""
        if not reason.startswith("run_options"):  # that cost nothing
            self._last_reason = reason
            self._refusals += 1

    def _check_feed(self, name: str, value: Any) -> None:
        """`Model` would convert another type, but a program may count on the error."""
        if name not in self._types:
            raise Refusal(f"the model has no input {name!r}")
        if isinstance(value, np.ndarray):
            fits = value.dtype == self._dtypes[name]
        elif isinstance(value, onnxruntime.OrtValue):
            fits = value.data_type() == self._types[name]
        else:
            fits = value is None or isinstance(value, list)
        if not fits:
            given = getattr(value, "dtype", type(value).__name__)
            raise Refusal(f"input {name!r} is {given}; expected an array, {self._types[name]}")

    def _check_run_options(self, run_options: Any, feeds: Any) -> None:
        if not isinstance(run_options, onnxruntime.RunOptions) or run_options.terminate:
            raise Refusal("run_options are not valid, or have terminate set")
        # ONNX Runtime crashes on a recurrent node with no rows or no steps.
        if self._needs_run_options and all(np.size(value) for value in feeds.values()):
            raise Refusal("run_options were given to a model with a loop or with defaults")

    def __reduce__(self) -> Any:
        raise TypeError("cannot pickle an InferenceSession")


class Output:
    """Passes for a `NodeArg`. Its shape is the one that ONNX Runtime infers, not the file's."""

    def __init__(self, engines: Engines, index: int) -> None:
        self._engines, self._index = engines, index
        self._port = engines.model.get_outputs()[index]

    def _real(self) -> Any:
        return self._engines.real_session().get_outputs()[self._index]

    @property
    def name(self) -> str:
        return self._port.name

    @property
    def type(self) -> Any:
        return self._real().type if self._port.type == "tensor(undefined)" else self._port.type

    @property
    def shape(self) -> Any:
        return self._real().shape

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return onnxruntime.NodeArg

    def __str__(self) -> str:
        return str(self._real())


def replaces_weights(options: Any, empty: Any, outline: Outline) -> bool:
    """Options do not show what was added to them, but a copy refuses to take a name twice.

    `empty` is the native session that was made with them, which gives such copies.
    """
    if outline.external_files:  # a session that has been initialized forgets these
        empty = type(empty)(options, outline.empty_model(), False, False)
    copy, array = empty.session_options, np.zeros(1, np.uint8)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(array)
    try:
        for name in outline.shapes:
            copy.add_initializer(name, value)
        for name in outline.external_files:
            copy.add_external_initializers_from_files_in_memory([name], [array], [1])
    except RuntimeError:
        return True
    return False
