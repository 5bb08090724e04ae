"""Trains a small Mamba-style model on the bytes of a text, and then decodes with it.

It does so twice from the same weights: with a plain PyTorch loop, and with `selective_scan`.

    python docs/examples/mamba.py [--text FILE]
"""

from __future__ import annotations

import argparse
import inspect
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import rnnprim.torch

STATES, TAPS, LAYERS, BATCH = 16, 4, 2, 16
Scan = Callable[..., Any]
State = tuple[Tensor, Tensor]  # the convolution's last inputs, and h


def plain_scan(*tensors: Tensor, initial_state: Tensor, **_: bool) -> tuple[Tensor, Tensor]:
    """What the model asks of `selective_scan`, in PyTorch's own operators."""
    u, delta, A, B, C, D, z, delta_bias = tensors
    d, h, ys = F.softplus(delta + delta_bias[:, None]), initial_state, []
    for d_t, x, b, c in zip(*(t.unbind(2) for t in (d, d * u, B, C)), strict=True):
        h = torch.exp(d_t[..., None] * A) * h + x[..., None] * b[:, None]
        ys.append(h @ c[..., None])
    return (torch.cat(ys, 2) + D[:, None] * u) * F.silu(z), h


class Block(nn.Module):
    def __init__(self, width: int, scan: Scan) -> None:
        super().__init__()
        channels, self.rank, self.scan = 2 * width, max(width // 16, 1), scan
        self.norm = nn.LayerNorm(width)
        self.widen = nn.Linear(width, 2 * channels, bias=False)
        self.conv = nn.Conv1d(channels, channels, TAPS, groups=channels)
        self.select = nn.Linear(channels, self.rank + 2 * STATES, bias=False)
        self.delta = nn.Linear(self.rank, channels, bias=False)
        self.delta_bias = nn.Parameter(torch.linspace(-6, -2, channels))
        self.log_rates = nn.Parameter(torch.arange(1, STATES + 1).log().repeat(channels, 1))
        self.D = nn.Parameter(torch.ones(channels))
        self.narrow = nn.Linear(channels, width, bias=False)

    def forward(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        """x is (N, T, width). The scan takes the transposed views as they are."""
        u, z = self.widen(self.norm(x)).mT.chunk(2, 1)
        past, h = state or (u.new_zeros(*u.shape[:2], TAPS - 1), u.new_zeros(*u.shape[:2], STATES))
        window = torch.cat([past, u], 2)
        u = F.silu(self.conv(window))
        low, B, C = self.select(u.mT).split([self.rank, STATES, STATES], 2)
        tensors = u, self.delta(low).mT, -self.log_rates.exp(), B.mT, C.mT, self.D, z
        y, h = self.scan(
            *tensors, self.delta_bias, delta_softplus=True, return_last_state=True, initial_state=h
        )
        return x + self.narrow(y.mT), (window[..., 1 - TAPS :], h)


class Model(nn.Module):
    def __init__(self, width: int, scan: Scan) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(width, scan) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(
        self, text: Tensor, states: Sequence[State | None] = (None,) * LAYERS
    ) -> tuple[Tensor, list[State]]:
        x, new_states = self.embed(text), []
        for block, state in zip(self.blocks, states, strict=True):
            x, new_state = block(x, state)
            new_states.append(new_state)
        return self.head(x), new_states


def train(model: Model, text: Tensor, updates: int, steps: int) -> list[float]:
    optimizer, losses = torch.optim.Adam(model.parameters(), 5e-3), []
    for _ in range(updates):
        batch = text[torch.randint(len(text) - steps, (BATCH, 1)) + torch.arange(steps + 1)]
        loss = F.cross_entropy(model(batch[:, :-1])[0].mT, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def decode(model: Model, prompt: Tensor, count: int) -> bytes:
    """One call reads the prompt. Each later one takes a single step from the states."""
    (scores, states), written = model(prompt[None]), []
    for _ in range(count):
        choice = torch.multinomial((2 * scores[:, -1]).softmax(1), 1)
        written.append(int(choice))
        scores, states = model(choice, states)
    return bytes(written)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=inspect.getfile(argparse))
    for name, default in ("width", 64), ("updates", 60), ("steps", 96), ("decode", 60):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(arguments)
    if min(args.width, args.updates, args.steps, args.decode) < 1:
        parser.error("every count must be 1 or more")
    if not args.text.is_file() or args.text.stat().st_size <= args.steps:
        parser.error(f"{args.text} is not a file of more than {args.steps} bytes")
    text = torch.tensor([*args.text.read_bytes()])

    train(Model(args.width, plain_scan), text, 1, 2)  # PyTorch sets itself up outside the timing
    print(f"{'scan':8} first loss  last loss  ms/update  ms/byte  text")
    for name, scan in ("PyTorch", plain_scan), ("rnnprim", rnnprim.torch.selective_scan):
        torch.manual_seed(0)
        model, start = Model(args.width, scan), time.perf_counter()
        losses, trained = train(model, text, args.updates, args.steps), time.perf_counter()
        written, decoded = decode(model, text[:8], args.decode), time.perf_counter()
        update, byte = (
            1e3 * (trained - start) / args.updates,
            1e3 * (decoded - trained) / args.decode,
        )
        print(
            f"{name:8} {losses[0]:10.3f} {losses[-1]:10.3f} {update:10.1f} {byte:8.2f}  {written!r}"
        )


if __name__ == "__main__":
    main()
