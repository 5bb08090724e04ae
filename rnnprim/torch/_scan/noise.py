"""Random numbers in a step. They are drawn before the native loop, in the Python loop's order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.pytorch import private

# For each of these operators, the method that fills a tensor with the same numbers.
_IN_PLACE = "bernoulli_ normal_ uniform_ exponential_ cauchy_ log_normal_ geometric_"
METHODS = {name: name for name in _IN_PLACE.split()}
METHODS |= dict.fromkeys(["rand", "rand_like"], "uniform_")
METHODS |= dict.fromkeys(["randn", "randn_like"], "normal_")
METHODS |= dict.fromkeys(["random_", "randint", "randint_like"], "random_")

_NORMAL_BLOCK = 16  # PyTorch makes normal numbers in blocks, and a ragged end in another way

Generators = dict[int, torch.Generator]  # by the address of the one that each stands in for


class Draw(NamedTuple):
    """One tensor of random numbers that each step draws."""

    method: str
    options: tuple[Any, ...]
    shape: torch.Size
    strides: tuple[int, ...] | None  # unless it is contiguous
    dtype: torch.dtype
    generator: torch.Generator

    def address(self) -> int:
        """Of the generator, which many Python objects may stand for."""
        return private.address_of(self.generator)

    def is_like(self, other: Draw) -> bool:
        return self[:-1] == other[:-1] and self.address() == other.address()

    def filler(self, generator: torch.Generator) -> Callable[[Tensor], Any]:
        method, options = getattr(Tensor, self.method), self.options
        if self.strides is None:
            return lambda part: method(part, *options, generator=generator)
        blank = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        return lambda part: part.copy_(method(blank, *options, generator=generator))


def copies_of(draws: Sequence[Draw]) -> Generators:
    """Private generators, which will give the numbers that the real ones are about to."""
    originals = {draw.address(): draw.generator for draw in draws}
    return {key: torch.Generator().set_state(each.get_state()) for key, each in originals.items()}


@functools.cache
def _draws_in_order(method: str, dtype: torch.dtype) -> bool:
    """Whether a draw gives the numbers of its two halves. Some builds seed MKL for each draw."""
    given = {"bernoulli_": (0.5,), "geometric_": (0.5,), "random_": (2,)}.get(method, ())
    whole, halves = (torch.empty(2, 2 * _NORMAL_BLOCK, dtype=dtype, device="cpu") for _ in range(2))
    first, second = torch.Generator(), torch.Generator()
    getattr(whole, method)(*given, generator=first)
    for half in halves:
        getattr(half, method)(*given, generator=second)
    return torch.equal(whole, halves) and torch.equal(first.get_state(), second.get_state())


def _can_join(draws: Sequence[Draw]) -> bool:
    """Whether one draw gives the numbers of all these, at all steps."""
    first = draws[0]
    for draw in draws:
        if not draw._replace(shape=first.shape).is_like(first) or draw.strides is not None:
            return False
        if draw.method == "normal_" and draw.shape.numel() % _NORMAL_BLOCK:
            return False
    return _draws_in_order(first.method, first.dtype)


def draw_steps(draws: Sequence[Draw], steps: int, copies: Generators | None = None) -> list[Tensor]:
    """A sequence for each draw, with the loop's numbers for its seed."""
    fillers = [
        draw.filler(draw.generator if copies is None else copies[draw.address()]) for draw in draws
    ]
    if _can_join(draws):
        counts = [draw.shape.numel() for draw in draws]
        joined = torch.empty(steps, sum(counts), dtype=draws[0].dtype, device="cpu")
        fillers[0](joined)
        pairs = zip(torch.split(joined, counts, 1), draws, strict=True)
        return [part.reshape(steps, *draw.shape) for part, draw in pairs]
    noise = [torch.empty(steps, *draw.shape, dtype=draw.dtype, device="cpu") for draw in draws]
    for parts in zip(*(sequence.unbind() for sequence in noise), strict=True):
        for fill, part in zip(fillers, parts, strict=True):
            fill(part)
    return noise


def race(weights: Tensor, times: Tensor, count: int) -> Tensor:
    """`multinomial`, from the exponential numbers that it would draw."""
    speeds = weights / times
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


def bernoulli(chances: Tensor, generator: Any = None) -> Tensor:
    blank = chances.new_empty(chances.shape)
    return (blank.uniform_(generator=generator) < chances).to(chances.dtype)


def normal(mean: Any, std: Any = 1.0, generator: Any = None) -> Any:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    blank = tensors[0].new_empty((tensors[0] + tensors[-1]).shape)
    if isinstance(std, Tensor):
        noise = blank.normal_(generator=generator) * std
    else:
        noise = blank.normal_(0, std, generator=generator)
    return noise + mean
