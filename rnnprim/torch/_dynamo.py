"""Marks functions for `torch.compile`, whose modules take as long to import as PyTorch itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._core.pytorch import private

_Function = TypeVar("_Function", bound=Callable[..., Any])


@private.while_tracing
def is_exporting() -> bool:
    """The compiler of PyTorch 2.9 takes any call of the public function that it traces for True."""
    return torch.compiler.is_exporting()


def outside_graphs(function: _Function) -> _Function:
    """`torch.compiler.disable`, but it leaves the compiler alone unless that is at work."""
    disabled = private.disable_compiler(function)

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or private.frame_callback() is not None:
            return disabled(*args, **keywords)
        return function(*args, **keywords)

    return call  # type: ignore[return-value]
