"""The lead of `rnnprim.torch.Scan` over the faster of PyTorch's loops, plain and in TorchScript.

With --varied it times a training run from its first call, in which each batch has sizes of its own.
"""

from __future__ import annotations

import copy
import time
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
VARIED_CALLS, SPREAD = 100, 0.5  # the spread is that of the logarithms of the lengths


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


def layers_of(cell: Cell, rows: int) -> list[nn.Module]:
    example = torch.zeros(rows, cell.width), cell.first_state(rows)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        script = torch.jit.trace(cell, example)  # type: ignore[no-untyped-call]
    return [rnnprim.torch.Scan(cell, strict=True), Loop(cell), Loop(script)]


def measure_varied(cell: Cell, steps: int, rows: int) -> list[float]:
    """The mean seconds of each layer's forward and backward pass. The weights change after each."""
    layers, seconds = layers_of(cell, rows), [0.0] * 3
    for _ in range(VARIED_CALLS):
        length = max(1, round(steps * float(torch.randn(()).mul(SPREAD).exp())))
        x = torch.randn(length, int(torch.randint(rows // 2 + 1, rows + 1, ())), cell.width)
        state, gradients = cell.first_state(x.shape[1]), []
        for index, layer in enumerate(layers):
            start = time.perf_counter()
            loss = layer(x, state)[0].square().mean()
            gradients.append(torch.autograd.grad(loss, [*cell.parameters()]))
            seconds[index] += (time.perf_counter() - start) / VARIED_CALLS
        ours, plain = (nn.utils.parameters_to_vector(map(torch.ravel, g)) for g in gradients[:2])
        if not (ours - plain).norm() <= 10 * TOLERANCE * plain.norm():
            raise SystemExit(f"{type(cell).__name__}: Scan's gradients are wrong")
        with torch.no_grad():
            for parameter, gradient in zip(cell.parameters(), gradients[1], strict=True):
                parameter.sub_(gradient, alpha=1e-3)
    return seconds


def measure(cell: Cell, steps: int, rows: int, trains: bool, rounds: int) -> list[float]:
    """The seconds of Scan, the plain loop and TorchScript's, after a check of Scan's results."""
    x, state = torch.randn(steps, rows, cell.width), cell.first_state(rows)
    calls = [call_of(layer, x, state, trains) for layer in layers_of(cell, rows)]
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
    parser.add_argument("--varied", action="store_true", help="train on batches of many sizes")
    args = parser.parse_args()
    if args.width % 2:
        parser.error(f"--width is {args.width}; expected an even number, for two heads")
    torch.set_num_threads(args.threads)
    passes = [("inference, batch", 1, False), ("training, batch", args.batch, True)]
    if args.varied:
        passes = [("training on varying lengths, with batches up to", args.batch, True)]
    for title, rows, trains in passes:
        print(f"\n{title} {rows}")
        columns = ((name, ".0f") for name in ("Scan", "loop", "script"))
        table = Table("microseconds", *columns, ("lead", ".2f"))
        leads = []
        for name in args.cells:
            torch.manual_seed(0)
            cell = CELLS[name](args.width)
            if args.varied:
                times = measure_varied(cell, args.steps, rows)
            else:
                times = measure(cell, args.steps, rows, trains, args.rounds)
            leads.append(min(times[1:]) / times[0])
            table.row(name, *(1e6 * each for each in times), leads[-1])
        print(summary(leads))


if __name__ == "__main__":
    main()
