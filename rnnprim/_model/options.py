"""The arguments of `onnxruntime.InferenceSession`, read without importing ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._runtime.checks import integer
from .._runtime.threads import MAX_THREADS

CPU = "CPUExecutionProvider"


def thread_cap(sess_options: Any) -> int:
    """The most threads that the options allow, or 0 if they leave it open."""
    if sess_options is None:
        return 0
    if not hasattr(sess_options, "intra_op_num_threads"):
        raise TypeError(
            f"sess_options is a {type(sess_options).__name__}; expected an "
            "onnxruntime.SessionOptions, or another object with intra_op_num_threads"
        )
    name = "sess_options.intra_op_num_threads"
    asked = integer(name, sess_options.intra_op_num_threads, -(2**31), 2**31 - 1)
    return min(max(asked, 0), MAX_THREADS)  # to ONNX Runtime a negative number is the default too


def check_providers(providers: Any, provider_options: Any) -> None:
    """Any list will do that is empty or has the CPU's provider, which takes no options here."""
    names = [_provider_name(each) for each in _listed("providers", providers)]
    options = _listed("provider_options", provider_options)
    if not all(isinstance(each, dict) for each in options):
        raise TypeError(f"provider_options is {provider_options!r:.80}; expected a list of dicts")
    if providers is not None and provider_options is not None and len(options) != len(names):
        raise ValueError(
            f"provider_options has {len(options)} entries; expected one for each of the "
            f"{len(names)} providers"
        )
    if names and CPU not in names:
        raise ValueError(f"providers names {names}; expected {CPU!r} among them, or None")


def _listed(name: str, given: Any) -> Sequence[Any]:
    if given is None:
        return []
    if isinstance(given, str | bytes) or not isinstance(given, Sequence):
        raise TypeError(f"{name} is {given!r:.80}; expected a list, or None")
    return given


def _provider_name(provider: Any) -> str:
    match provider:
        case str(name) | (str(name), dict()):
            return name
    raise TypeError(f"providers holds {provider!r:.80}; expected a name, or a name and a dict")


def check_run_options(run_options: Any) -> None:
    """Of all that they hold, only `terminate` changes what a call gives."""
    if not hasattr(run_options, "terminate"):
        raise TypeError(
            f"run_options is a {type(run_options).__name__}; expected an onnxruntime.RunOptions"
        )
    if run_options.terminate:
        raise ValueError("run_options.terminate is set, so the model was not run")
