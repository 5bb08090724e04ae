"""The linear recurrences on one thread and on all, and their share of one core's limit.

The limit is the larger of two times: that of the recurrence's multiplications at the peak rate, and
that of moving each argument and result once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rnnprim
from rnnprim.torch import linear_attention, selective_scan

from .limits import Machine
from .table import Table
from .timing import make_parser, positive, time_together


class Layer(NamedTuple):
    """The counts are of multiplications, fused or not, for each element of state and each step."""

    function: Callable[..., Any]
    tensors: dict[str, Tensor]
    forward: int
    backward: int


def mamba(channels: int, rows: int, steps: int) -> Layer:
    """Seven of the ten multiplications make the exponential."""
    tensors = {name: torch.randn(rows, channels, steps) for name in ("u", "delta", "z")}
    tensors |= {name: torch.randn(rows, 16, steps) for name in "BC"}
    tensors |= {
        "A": -16 * torch.rand(channels, 16),
        "initial_state": torch.randn(rows, channels, 16),
    }
    tensors |= {"D": torch.rand(channels), "delta_bias": torch.full((channels,), -4.0)}
    function = functools.partial(selective_scan, delta_softplus=True, return_last_state=True)
    return Layer(function, tensors, 10, 18)


def attention(sizes: tuple[int, int, int, int], rule: str, rows: int, steps: int) -> Layer:
    (key_heads, heads, keys, columns), lead = sizes, (rows, steps)
    tensors = {name: torch.randn(*lead, key_heads, keys) / keys**0.5 for name in "qk"}
    tensors["v"] = torch.randn(*lead, heads, columns)
    tensors["initial_state"] = torch.randn(rows, heads, keys, columns)
    tensors["decay"] = -0.1 * torch.rand((*lead, heads, keys) if rule == "key" else (*lead, heads))
    if rule != "delta":
        return Layer(linear_attention, tensors, 3, 8)
    return Layer(linear_attention, tensors | {"beta": torch.rand(*lead, heads)}, 4, 10)


LAYERS: dict[str, Callable[[int, int], Layer]] = {
    "mamba": functools.partial(mamba, 1536),
    "mamba2": functools.partial(attention, (1, 24, 128, 64), "head"),
    "gated-delta": functools.partial(attention, (16, 16, 128, 128), "delta"),
    "gla": functools.partial(attention, (4, 4, 128, 256), "key"),
}


def measure(layer: Layer, steps: int, trains: bool, machine: Machine, rounds: int) -> list[float]:
    """Microseconds on one thread and on all, and the first one's share of the limit."""
    inputs = [t.requires_grad_(trains) for t in layer.tensors.values()]
    slopes = [torch.randn_like(t) for t in layer.function(**layer.tensors)]

    def call(threads: int) -> None:
        rnnprim.set_num_threads(threads)
        results = layer.function(**layer.tensors)
        if trains:
            torch.autograd.grad(results, inputs, slopes)

    calls = (functools.partial(call, threads) for threads in (1, rnnprim.get_num_threads()))
    alone, together = time_together(rounds, *calls)
    count = layer.forward + layer.backward if trains else layer.forward
    operations = 2 * count * steps * layer.tensors["initial_state"].numel()
    size = sum(t.nbytes for t in (*inputs, *slopes)) * (2 if trains else 1)
    least = max(operations / machine.peak("f32"), size / machine.streaming(size))
    return [1e6 * alone, 1e6 * together, least / alone]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--rows", type=positive, default=1)
    parser.add_argument("--steps", type=positive, default=256)
    args, machine = parser.parse_args(), Machine()
    columns = ("1 thread", ".1f"), ("all threads", ".1f"), ("of the limit", ".0%")
    table = Table("microseconds", *columns)
    for name in args.only:
        for kind, steps in ("step", 1), ("forward", args.steps), ("training", args.steps):
            layer = LAYERS[name](args.rows, steps)
            table.row(
                f"{name} {kind}", *measure(layer, steps, kind == "training", machine, args.rounds)
            )


if __name__ == "__main__":
    main()
