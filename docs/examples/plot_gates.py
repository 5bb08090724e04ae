"""Train a small LSTM to hold a value, and draw what its gates do, from `net.trace`.

    python docs/examples/plot_gates.py [gates.svg]

The input is a stream of values, a few of them marked. The LSTM has to give the last marked one. In
the picture time runs to the right, and each band has a row for each unit.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import rnnprim
import rnnprim.torch

STEPS, UNITS = 64, 8
CELL, MARGIN = 10, 90  # pixels


def examples(count: int) -> tuple[Tensor, Tensor]:
    """(values and marks, the value to hold), each (steps, count, channels)."""
    values, marks = 2 * torch.rand(STEPS, count, 1) - 1, torch.rand(STEPS, count, 1) < 0.1
    marks[0] = True
    last_marked = (marks * torch.arange(STEPS)[:, None, None]).cummax(0).values
    return torch.cat([values, marks], 2), values.gather(0, last_marked)


def train(updates: int) -> tuple[nn.LSTM, float]:
    """The LSTM, and its last mean squared error."""
    lstm, head = rnnprim.torch.LSTM(2, UNITS), nn.Linear(UNITS, 1)
    optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()], 0.03)
    for _ in range(updates):
        x, target = examples(32)
        loss = nn.functional.mse_loss(head(lstm(x)[0]), target)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    return lstm, loss.item()


def picture(bands: Mapping[str, Any]) -> str:
    """An SVG of (steps, rows) arrays, in which 1 is red, 0 is white and -1 is blue."""
    shapes, top = [], CELL
    for name, values in bands.items():
        shapes.append(f'<text x="4" y="{top + CELL}" font-family="sans-serif">{name}</text>')
        for (step, row), value in np.ndenumerate(values):
            place = f'x="{MARGIN + CELL * step}" y="{top + CELL * row}"'
            paint = f'fill="{"#c22" if value > 0 else "#25b"}" opacity="{min(abs(value), 1):.2f}"'
            shapes.append(f'<rect {place} width="{CELL}" height="{CELL}" {paint}/>')
        top += CELL * (values.shape[1] + 1)
    size = f'width="{MARGIN + CELL * (STEPS + 1)}" height="{top}" style="background: white"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>"])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Draw the gates of a trained LSTM.")
    parser.add_argument("path", nargs="?", type=Path, default=Path("gates.svg"))
    parser.add_argument("--updates", type=int, default=300)
    args = parser.parse_args(arguments)
    if args.updates < 1:
        parser.error("--updates must be at least 1")

    torch.manual_seed(0)
    lstm, loss = train(args.updates)
    x = examples(1)[0].numpy()
    (layer,) = rnnprim.from_torch(lstm).trace(x)  # arrays of (steps, batch, directions, units)
    bands = {"value": x[:, 0, :1], "mark": x[:, 0, 1:]}
    for name in "input", "forget", "candidate", "output", "c", "h":
        bands[name] = layer[name][:, 0, 0]
    try:
        args.path.write_text(picture(bands), "utf-8")
    except OSError as error:
        parser.error(str(error))
    print(f"mean squared error {loss:.4f}; wrote {args.path}")


if __name__ == "__main__":
    main()
