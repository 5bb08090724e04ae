"""Records the operators that draw random numbers, as noise that depends on no tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._core.pytorch import private
from ..._core.pytorch.recording import VARYING, TorchOperator
from . import noise
from .catalog import label
from .noise import METHODS, Draw
from .step import FLAT, NOISE, RACE

if TYPE_CHECKING:
    from .recorder import Recorder


def _options(name: str, args: Any) -> tuple[Any, ...]:
    """The arguments of the method that draws the same numbers."""
    return tuple(args[:-1] if name == "randint" else args[1:])


def run_draw(recorder: Recorder, op: TorchOperator, args: Any, keywords: dict[str, Any]) -> Any:
    name, keywords = private.schema_of(op.overload).name.removeprefix("aten::"), dict(keywords)
    if "out" in keywords:
        return recorder.run_unknown_write(op, args, keywords)
    generator = keywords.get("generator") or torch.default_generator
    tensors = [each for each in args if isinstance(each, Tensor)]
    is_plain = all(each.is_cpu and each.dtype is torch.float32 for each in tensors)
    if name in METHODS and not any(isinstance(each, Tensor) for each in args[1:]):
        return _draw(recorder, op, name, args, keywords, generator)
    if is_plain and (result := _as_noise(recorder, name, args, keywords, generator)) is not None:
        return result
    recorder.refuse(f"the step draws random numbers, in {label(op)}")
    if recorder.watcher.rehearses:
        recorder.watcher.note_effect("draws random numbers")
    return recorder.run_plain(op, args, keywords)


def _draw(
    recorder: Recorder, op: TorchOperator, name: str, args: Any, keywords: Any, own: Any
) -> Any:
    options, method = _options(name, args), METHODS[name]
    keywords.pop("generator", None)
    if op.mutates:
        recorder.before_change(args[0])
        result = args[0]
    elif isinstance(args[0], Tensor):
        result = torch.empty_like(args[0], **keywords)
    else:
        dtype = keywords.get("dtype") or (torch.int64 if name == "randint" else None)
        result = torch.empty(args[-1], dtype=dtype, device=keywords.get("device"))
    generator = torch.Generator() if recorder.watcher.rehearses else own
    getattr(result, method)(
        *options, generator=generator if result.is_cpu else _unless_default(own)
    )
    if not result.is_cpu:
        recorder.refuse(f"the step draws random numbers on {result.device}")
    values = result.detach().clone() if op.mutates else result
    (slot,) = recorder.write(NOISE, ((), (), False, VARYING), values)
    strides = None if result.is_contiguous() else result.stride()
    recorder.draws[slot] = Draw(method, options, result.shape, strides, result.dtype, own)
    if op.mutates:
        recorder.write_copy(result, values)
    return result


def _unless_default(generator: torch.Generator) -> torch.Generator | None:
    return None if generator is torch.default_generator else generator


def _as_noise(recorder: Recorder, name: str, args: Any, keywords: Any, generator: Any) -> Any:
    """Draws as PyTorch's own kernel does. None if that is unknown, or if it would raise."""
    named, (first, *rest) = {"generator": generator}, args
    if name == "multinomial":
        count, replaces = [*rest, False][:2]
        if first.ndim not in (1, 2) or not 0 < count <= first.shape[-1] or (replaces and count > 1):
            return None
        if not (first.numel() and first.min() >= 0 and first.max() < torch.inf):
            return None
        if not first.sum(-1).all():
            return None
        times = recorder.within(lambda: torch.empty_like(first).exponential_(**named), (), {})
        return recorder.run_plain(RACE, (first, times, count), {})
    if name == "bernoulli" and rest:
        blank = recorder.within(first.new_empty, (first.shape,), {})
        return recorder.within(blank.bernoulli_, rest, named)
    if name in ("bernoulli", "bernoulli_"):
        chances = rest[0] if rest else first
        if not ((chances >= 0) & (chances <= 1)).all() or not first.is_contiguous():
            return None
        chances = recorder.within(chances.expand, (first.shape,), {})
        drawn = recorder.within(noise.bernoulli, (chances,), named)
        recorder.require(lambda: (chances >= 0) & (chances <= 1))
        return recorder.within(first.copy_, (drawn,), {}) if rest else drawn
    if name == "normal" and len(args) == 3:
        blank = recorder.within(torch.empty, args[2:], {"dtype": keywords.get("dtype")})
        return recorder.within(blank.normal_, args[:2], named)
    if name == "normal":
        if isinstance(spread := [*rest, 1.0][0], Tensor):
            if not (spread >= 0).all():
                return None
            recorder.require(lambda: spread >= 0)
        return recorder.run_plain(FLAT, [recorder.within(noise.normal, args, named)], {})
    return None
