"""Marks functions for `torch.compile`, whose modules take as long to import as PyTorch itself."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)


def _may_compile() -> bool:
    """Whether the compiler is taking the frames of this thread. Older versions do not tell."""
    return "torch._dynamo" in sys.modules if _callback is None else _callback() is not None


def outside_graphs(function: _Function) -> _Function:
    """`torch.compiler.disable`, but it leaves the compiler alone unless that is at work."""
    disabled = torch._disable_dynamo(function)  # type: ignore[attr-defined]

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _may_compile():
            return disabled(*args, **keywords)
        return function(*args, **keywords)

    return call  # type: ignore[return-value]


def while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`: it runs when the compiler traces a call of it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_in_compiled_backward() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "in_compiled_autograd_region", False)
