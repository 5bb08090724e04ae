"""The lead of `rnnprim.torch.Scan` over the faster of PyTorch's loops, plain and in TorchScript."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

import rnnprim.torch

from .table import Table, summary
from .timing import make_parser, positive, time_together
from .zoo import CELLS, Cell

TOLERANCE = 1e-4  # relative L2 error of each result and gradient, against the loop in float64
WARM_UP_CALLS = 3  # TorchScript optimizes only after it has profiled a few


class Loop(nn.Module):
    def __init__(self, cell: Callable[..., Any]) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        ys = []
        for frame in x:
            result = self.cell(frame, state)
            ys.append(result if isinstance(result, Tensor) else result[0])
            state = result[1] if isinstance(state, Tensor) and type(result) is tuple else result
        return torch.stack(ys), state


def call_of(layer: nn.Module, x: Tensor, state: Any, trains: bool) -> Callable[[], list[Tensor]]:
    """It gives y and the last state and, in training, the gradients of x and the parameters."""
    sources = [x.detach().requires_grad_(trains), *layer.parameters()]
    slope = x.detach().flip(0)

    def call() -> list[Tensor]:
        with torch.set_grad_enabled(trains):
            results: list[Tensor] = tree_leaves(layer(sources[0], state))
        return [*results, *torch.autograd.grad(results[0], sources, slope)] if trains else results

    for _ in range(WARM_UP_CALLS):
        call()
    return call


def measure(cell: Cell, steps: int, rows: int, trains: bool, rounds: int) -> list[float]:
    """The seconds of Scan, the plain loop and TorchScript's, after a check of Scan's results."""
    x, state = torch.randn(steps, rows, cell.width), cell.first_state(rows)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        script = torch.jit.trace(cell, (x[0], state))  # type: ignore[no-untyped-call]
    layers = rnnprim.torch.Scan(cell, strict=True), Loop(cell), Loop(script)
    calls = [call_of(layer, x, state, trains) for layer in layers]
    wide = Loop(copy.deepcopy(cell).double()), x.double(), tree_map(Tensor.double, state)
    for ours, exact in zip(calls[0](), call_of(*wide, trains)(), strict=True):
        if not (ours - exact).norm() <= TOLERANCE * exact.norm():
            raise SystemExit(f"{type(cell).__name__}: Scan's results are wrong")
    return time_together(rounds, *calls)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS), metavar="CELL")
    parser.add_argument("--width", type=positive, default=128, help="of x and the state; even")
    parser.add_argument("--steps", type=positive, default=64)
    parser.add_argument("--batch", type=positive, default=32, help="in training")
    parser.add_argument("--threads", type=positive, default=1)
    args = parser.parse_args()
    if args.width % 2:
        parser.error(f"--width is {args.width}; expected an even number, for two heads")
    torch.set_num_threads(args.threads)
    for title, rows, trains in ("inference", 1, False), ("training", args.batch, True):
        print(f"\n{title}, batch {rows}")
        columns = ((name, ".0f") for name in ("Scan", "loop", "script"))
        table = Table("microseconds", *columns, ("lead", ".2f"))
        leads = []
        for name in args.cells:
            torch.manual_seed(0)
            times = measure(CELLS[name](args.width), args.steps, rows, trains, args.rounds)
            leads.append(min(times[1:]) / times[0])
            table.row(name, *(1e6 * each for each in times), leads[-1])
        print(summary(leads))


if __name__ == "__main__":
    main()
