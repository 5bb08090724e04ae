"""Train a spiking network of snnTorch's own neurons twice: in a Python loop, and with scan.

    pip install snntorch
    python docs/examples/spiking.py [--updates 100] [--hidden 64]

The network is that of Eshraghian et al. 2023: layers of leaky integrate-and-fire neurons, which
keep their own potentials and learn by a surrogate gradient. Each class is a set of firing rates,
and every batch of spike trains has another length.
"""

import argparse
import copy
import time
from collections.abc import Callable, Sequence

import snntorch
import torch
from torch import Tensor, nn

import rnnprim.torch

CHANNELS, CLASSES, BATCH = 32, 5, 16


def by_loop(net: nn.Module, events: Tensor) -> Tensor:
    return torch.stack([net(frame) for frame in events])


def by_scan(net: nn.Module, events: Tensor) -> Tensor:
    spikes: Tensor = rnnprim.torch.scan(lambda x, _: (net(x), None), events, strict=True)[0]
    return spikes


def train(
    net: nn.Sequential,
    run: Callable[[nn.Module, Tensor], Tensor],
    batches: Sequence[tuple[Tensor, Tensor]],
) -> tuple[list[float], float]:
    """The loss before each update, and the seconds that all of them took."""
    optimizer = torch.optim.Adam(net.parameters(), lr=5e-3)
    losses, start = [], time.perf_counter()
    for events, labels in batches:
        for layer in net:
            if isinstance(layer, snntorch.Leaky):
                layer.reset_mem()
        loss = nn.functional.cross_entropy(10 * run(net, events).mean(0), labels)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.item())
    return losses, time.perf_counter() - start


def make_batch(rates: Tensor) -> tuple[Tensor, Tensor]:
    labels, steps = torch.randint(CLASSES, (BATCH,)), int(torch.randint(50, 150, ()))
    return torch.bernoulli(rates[labels].expand(steps, -1, -1)), labels


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a spiking network in a loop and with scan.")
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--updates", type=int, default=100)
    args = parser.parse_args(arguments)
    if min(args.hidden, args.updates) < 1:
        parser.error("--hidden and --updates must be at least 1")

    torch.manual_seed(0)
    rates = 0.4 * torch.rand(CLASSES, CHANNELS)
    batches = [make_batch(rates) for _ in range(args.updates)]
    net = nn.Sequential(
        nn.Linear(CHANNELS, args.hidden),
        snntorch.Leaky(beta=0.9, init_hidden=True),
        nn.Linear(args.hidden, CLASSES),
        snntorch.Leaky(beta=0.9, init_hidden=True),
    )
    theirs, their_seconds = train(copy.deepcopy(net), by_loop, batches)
    ours, our_seconds = train(net, by_scan, batches)

    print(f"{'update':>8}{'Python loop':>14}{'scan':>10}")
    for update in [*range(0, args.updates - 1, -(-args.updates // 10)), args.updates - 1]:
        print(f"{update + 1:8}{theirs[update]:14.4f}{ours[update]:10.4f}")
    print(f"{'seconds':>8}{their_seconds:14.2f}{our_seconds:10.2f}")


if __name__ == "__main__":
    main()
