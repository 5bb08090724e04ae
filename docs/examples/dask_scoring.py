"""Score many sequences on a Dask cluster.

    python docs/examples/dask_scoring.py MODEL SEQUENCES.npz SCORES.npz [--scheduler ADDRESS]

SEQUENCES.npz holds one (T, C) array per sequence. SCORES.npz gets, under the same names, the top
layer's final h. Without --scheduler, the workers are processes on this machine.
"""

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from distributed import Client, LocalCluster
from numpy.typing import NDArray

import rnnprim

Array = NDArray[Any]


def score_batch(net: rnnprim.RNN, sequences: Sequence[Array]) -> Array:
    """The top layer's final h for each sequence, its directions side by side."""
    lengths = [len(sequence) for sequence in sequences]
    x = np.zeros((len(sequences), max(lengths), net.input_size), np.float32)
    for row, sequence in zip(x, sequences, strict=True):
        row[: len(sequence)] = sequence
    state = net.final_state(x if net.batch_first else x.swapaxes(0, 1), lengths=lengths)
    h = state[0] if isinstance(state, tuple) else state
    return np.hstack(list(h[-(len(h) // net.num_layers) :]))


def score(client: Any, net: rnnprim.RNN, sequences: Sequence[Array], batch: int = 64) -> Array:
    """One row per sequence. How they are cut into batches does not change the bits."""
    client.run(rnnprim.set_num_threads, 1)  # Dask already runs one task per core
    # The network travels once to each worker, which packs it for its own CPU.
    shared = client.scatter(net, broadcast=True)
    batches = [sequences[start : start + batch] for start in range(0, len(sequences), batch)]
    tasks = [client.submit(score_batch, shared, part, pure=False) for part in batches]
    return np.concatenate(client.gather(tasks))


def main() -> None:
    parser = argparse.ArgumentParser(description="Score many sequences on a Dask cluster.")
    for name in ("model", "sequences", "scores"):
        parser.add_argument(name)
    parser.add_argument("--scheduler", help="the address of a running Dask scheduler")
    parser.add_argument("--workers", type=int, help="how many local workers to start otherwise")
    args = parser.parse_args()

    net, sequences = rnnprim.load(args.model), rnnprim.read_tensors(args.sequences)
    with ExitStack() as stack:
        cluster = args.scheduler or stack.enter_context(
            LocalCluster(n_workers=args.workers, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        )
        client = stack.enter_context(Client(cluster))
        scores = score(client, net, list(sequences.values()))
    np.savez(args.scores, **dict(zip(sequences, scores, strict=True)))
    print(f"{args.scores}: {len(scores)} scores of width {scores.shape[1]}")


if __name__ == "__main__":
    main()
