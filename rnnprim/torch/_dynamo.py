"""Marks functions for `torch.compile`, whose modules take as long to import as PyTorch itself."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._core.pytorch import private

_Function = TypeVar("_Function", bound=Callable[..., Any])
is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)  # older versions lack it


def _may_compile() -> bool:
    """Whether the compiler is taking the frames of this thread. Older versions do not tell."""
    return (
        "torch._dynamo" in sys.modules
        if private.frame_callback is None
        else private.frame_callback() is not None
    )


def outside_graphs(function: _Function) -> _Function:
    """`torch.compiler.disable`, but it leaves the compiler alone unless that is at work."""
    disabled = private.disable_compiler(function)

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _may_compile():
            return disabled(*args, **keywords)
        return function(*args, **keywords)

    return call  # type: ignore[return-value]
