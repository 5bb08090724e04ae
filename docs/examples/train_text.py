"""Train one character-level language model twice: with torch.nn, and with rnnprim.torch.

    python docs/examples/train_text.py [--cell GRU] [--updates 300] [--text FILE]

The default text is the language reference that ships with Python for `help()`.
"""

import argparse
import copy
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import rnnprim.torch

STEPS, BATCH, EMBEDDING = 64, 32, 32


class LanguageModel(nn.Module):
    def __init__(self, cell: str, symbols: int, hidden: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, EMBEDDING)
        self.recurrent = getattr(nn, cell)(EMBEDDING, hidden, num_layers=2, batch_first=True)
        self.scores = nn.Linear(hidden, symbols)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each symbol from those before it."""
        y, _ = self.recurrent(self.embedding(windows[:, :-1]))
        return nn.functional.cross_entropy(self.scores(y).flatten(0, 1), windows[:, 1:].flatten())


def train(model: nn.Module, batches: Tensor) -> tuple[list[float], float]:
    """The loss before each update, and the seconds that all of them took."""
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=3e-3), []
    start = time.perf_counter()
    for windows in batches:
        optimizer.zero_grad()
        loss = model(windows)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses, time.perf_counter() - start


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train with torch.nn and with rnnprim.torch.")
    parser.add_argument("--cell", choices=("GRU", "LSTM", "RNN"), default="GRU")
    parser.add_argument("--hidden", type=int, default=96, help="units in each of the two layers")
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--text", type=Path, help="a file to learn, as bytes")
    args = parser.parse_args(arguments)
    if min(args.hidden, args.updates) < 1:
        parser.error("--hidden and --updates must be at least 1")
    try:
        text = args.text.read_bytes() if args.text else " ".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    if len(text) <= STEPS:
        parser.error(f"{args.text} has {len(text)} bytes; expected more than {STEPS}")

    torch.manual_seed(0)
    alphabet, symbols = torch.unique(torch.tensor(list(text)), return_inverse=True)
    windows = symbols.unfold(0, STEPS + 1, 1)
    batches = windows[torch.randint(len(windows), (args.updates, BATCH))]
    plain = LanguageModel(args.cell, len(alphabet), args.hidden)
    fast = rnnprim.torch.accelerate(copy.deepcopy(plain))
    (theirs, their_seconds), (ours, our_seconds) = train(plain, batches), train(fast, batches)

    print(f"{args.cell} on {len(text):,} bytes; loss in nats for each byte")
    print(f"{'update':>8}{'torch.nn':>15}{'rnnprim.torch':>15}")
    for update in sorted({(args.updates - 1) * tenth // 10 for tenth in range(11)}):
        print(f"{update + 1:8}{theirs[update]:15.4f}{ours[update]:15.4f}")
    print(f"{'seconds':>8}{their_seconds:15.2f}{our_seconds:15.2f}")


if __name__ == "__main__":
    main()
