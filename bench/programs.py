"""Whole PyTorch and Keras programs, as their users write them, with and without `accelerate`."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import rnnprim.torch

from .table import Table, summary
from .timing import make_parser, positive, time_together

TOLERANCE = 2e-5  # relative L2 error of each result and gradient


class Program(NamedTuple):
    build: Callable[[], Any]
    run: Callable[[Any, Tensor], list[Tensor]]
    shape: tuple[int, ...]  # of its input
    frozen: bool = False


def each_frame(module: Any, frames: Tensor) -> list[Tensor]:
    state, ys = None, []
    for frame in frames:
        if isinstance(module, nn.RNNBase):
            y, state = module(frame[None], state)
        else:
            state = module(frame, state)
            y = state[0] if isinstance(state, tuple) else state
        ys.append(y)
    return ys


def listen(module: Any, frames: Tensor) -> list[Tensor]:
    with torch.inference_mode():
        return each_frame(module, frames)[-1:]


def with_gradients(module: Any, y: Tensor) -> list[Tensor]:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    return [y, *torch.autograd.grad(y.square().sum(), weights)]


def decode(module: Any, frames: Tensor) -> list[Tensor]:
    return with_gradients(module, torch.stack(each_frame(module, frames)))


def replay(layer: Any, x: Tensor) -> list[Tensor]:
    """An update over a rollout, where an episode starts at about one step in 40."""
    starts = x[..., 0] > 1.96
    if isinstance(layer, rnnprim.torch.LSTM | rnnprim.torch.GRU):
        return with_gradients(layer, layer(x, reset=starts)[0])
    state: Any = None
    ys = []
    for frame, keep in zip(x, ~starts[..., None], strict=True):
        if state is not None:
            state = tuple(keep * s for s in state) if isinstance(state, tuple) else keep * state
        y, state = layer(frame[None], state)
        ys.append(y)
    return with_gradients(layer, torch.cat(ys))


def keras_layer(kind: str, inputs: int, units: int) -> Any:
    os.environ["KERAS_BACKEND"] = "torch"
    keras = importlib.import_module("keras")
    keras.utils.set_random_seed(0)
    layer = getattr(keras.layers, kind)(units, name="layer")
    layer.build((None, None, inputs))
    return layer


def fit(layer: Any, x: Tensor) -> list[Tensor]:
    return with_gradients(layer, layer(x, training=True))


LISTENERS = {
    "gru-64": Program(partial(nn.GRU, 64, 64), listen, (25, 1, 64)),
    "lstm-2x150": Program(partial(nn.LSTM, 150, 150, 2), listen, (25, 1, 150)),
    "lstmcell-256": Program(partial(nn.LSTMCell, 256, 256), listen, (25, 1, 256)),
    "grucell-8-rows": Program(partial(nn.GRUCell, 64, 128), listen, (25, 8, 64)),
    "rnncell-512": Program(partial(nn.RNNCell, 128, 512), listen, (25, 1, 128)),
}
PROGRAMS = {
    **{f"frozen-{name}": program._replace(frozen=True) for name, program in LISTENERS.items()},
    **{f"frames-{name}": program for name, program in LISTENERS.items()},
    "decoder-lstmcell": Program(partial(nn.LSTMCell, 128, 256), decode, (30, 16, 128)),
    "decoder-grucell": Program(partial(nn.GRUCell, 32, 64), decode, (30, 4, 32)),
    "decoder-gru-1-row": Program(partial(nn.GRU, 256, 256), decode, (10, 1, 256)),
    "online-lstmcell": Program(partial(nn.LSTMCell, 128, 256), decode, (1, 1, 128)),
    "episodes-lstm": Program(partial(nn.LSTM, 64, 128), replay, (128, 8, 64)),
    "episodes-gru": Program(partial(nn.GRU, 32, 64), replay, (64, 16, 32)),
    "keras-lstm": Program(partial(keras_layer, "LSTM", 8, 64), fit, (32, 96, 8)),
    "keras-gru": Program(partial(keras_layer, "GRU", 8, 64), fit, (32, 96, 8)),
}


def measure(name: str, rounds: int, table: Table) -> float:
    """Prints a row, and gives rnnprim's lead."""
    program, modules = PROGRAMS[name], []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(program.build())
    rnnprim.torch.accelerate(modules[0], frozen=program.frozen)
    x = torch.randn(program.shape)
    ours, theirs = (partial(program.run, module, x) for module in modules)
    for got, expected in zip(ours(), theirs(), strict=True):
        if not torch.dist(got, expected) <= TOLERANCE * torch.linalg.vector_norm(expected):
            raise SystemExit(f"{name}: the results differ from PyTorch's")
    our_time, their_time = time_together(rounds, ours, theirs)
    lead, (row, *_) = their_time / our_time, rnnprim.torch.report(modules[0])
    table.row(name, our_time * 1e6, their_time * 1e6, lead, note=row.reason or "")
    return lead


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, metavar="PROGRAM")
    parser.add_argument("--threads", type=positive, default=1)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    table = Table("microseconds", ("rnnprim", ".0f"), ("pytorch", ".0f"), ("lead", ".2f"))
    print("lead:", summary([measure(name, args.rounds, table) for name in args.only or PROGRAMS]))


if __name__ == "__main__":
    main()
