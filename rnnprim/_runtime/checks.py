"""Checks of plain arguments. Each error names the argument, what was expected and what came."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.base.arrays import as_array
from .._core.product.reorder import convert

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]
F32_MAX = float(np.finfo(np.float32).max)


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Puts `name` before the message of a TypeError or ValueError from the block."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name}: {error}") from None


def choice(name: str, value: object, options: Collection[str]) -> str:
    if isinstance(value, str) and value in options:
        return str(value)
    kind = ValueError if isinstance(value, str) else TypeError
    raise kind(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r:.80}")


def flag(name: str, value: object) -> bool:
    if isinstance(value, (numbers.Integral, np.bool_)) and int(value) in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False; got {value!r:.80}")


def integer(name: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; got {value!r:.80}")
    if not lowest <= int(value) <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}; got {value}")
    return int(value)


def real(name: str, value: object) -> float:
    """A number that is finite in f32."""
    is_masked = getattr(value, "mask", False)
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 and not is_masked:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | float | numbers.Real):
        raise TypeError(f"{name} must be a number; got {value!r:.80}")
    if not abs(value) <= F32_MAX:  # type: ignore[operator]
        raise ValueError(f"{name} must be finite in f32; got {value!r:.80}")
    return float(value)


def floats(name: str, value: ArrayLike) -> Array:
    """A dense f32 copy."""
    array = as_array(value, name)
    copy = np.empty(array.shape, np.float32)
    convert(copy, array)
    return copy
