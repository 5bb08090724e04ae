"""Train a LayerNorm GRU twice: in a Python loop, and with rnnprim.torch.Scan.

    python docs/examples/own_cell.py [--updates 200] [--hidden 64]

The task needs memory: at each step, name the symbol that came a few steps before.
"""

import argparse
import copy
import time
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import rnnprim.torch

SYMBOLS, DELAY, STEPS, BATCH = 8, 5, 60, 16


class NormGRU(nn.Module):
    """One step, in plain PyTorch."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs + hidden, 3 * hidden, bias=False)
        self.norm = nn.LayerNorm(3 * hidden)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        reset, candidate, update = self.norm(self.linear(torch.cat([x, h], -1))).chunk(3, -1)
        return torch.lerp(h, torch.tanh(reset.sigmoid() * candidate), torch.sigmoid(update - 1))


class Loop(nn.Module):
    """What `Scan` replaces."""

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return torch.stack([h := self.cell(frame, h) for frame in x]), h


def train(layer: nn.Module, scores: nn.Linear, batches: Tensor) -> tuple[list[float], float]:
    """The loss before each update, and the seconds that all of them took."""
    optimizer = torch.optim.Adam([*layer.parameters(), *scores.parameters()], lr=3e-3)
    losses, start = [], time.perf_counter()
    for symbols in batches:
        y, _ = layer(torch.eye(SYMBOLS)[symbols], torch.zeros(BATCH, scores.in_features))
        guesses = scores(y[DELAY:]).flatten(0, 1)
        loss = nn.functional.cross_entropy(guesses, symbols[:-DELAY].flatten())
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.item())
    return losses, time.perf_counter() - start


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a cell in a Python loop and with Scan.")
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--updates", type=int, default=200)
    args = parser.parse_args(arguments)
    if min(args.hidden, args.updates) < 1:
        parser.error("--hidden and --updates must be at least 1")

    torch.manual_seed(0)
    batches = torch.randint(SYMBOLS, (args.updates, STEPS, BATCH))
    cell, scores = NormGRU(SYMBOLS, args.hidden), nn.Linear(args.hidden, SYMBOLS)
    theirs, their_seconds = train(Loop(copy.deepcopy(cell)), copy.deepcopy(scores), batches)
    ours, our_seconds = train(rnnprim.torch.Scan(cell, strict=True), scores, batches)

    print(f"{'update':>8}{'Python loop':>14}{'Scan':>10}")
    for update in [*range(0, args.updates - 1, -(-args.updates // 10)), args.updates - 1]:
        print(f"{update + 1:8}{theirs[update]:14.4f}{ours[update]:10.4f}")
    print(f"{'seconds':>8}{their_seconds:14.2f}{our_seconds:10.2f}")


if __name__ == "__main__":
    main()
