"""Time each reorder beside a plain copy of its input, on one thread.

A figure is the copy's time over the reorder's: 1 is the speed of the copy. Both sides make their
result anew, and the checks of arguments and weights are included. u8 to f32 writes four times
the bytes that the copy does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import rnnprim
from rnnprim import reorder

from .table import Table, summary
from .timing import make_parser, positive, time_together
from .workloads import Array

Contest = tuple[str, Array, Callable[[Array], Any]]


def contests(hidden: int) -> Iterator[Contest]:
    """On as many values as one of an LSTM's matrices has."""
    ldigo = np.random.default_rng(0).standard_normal((1, 1, hidden, 4, hidden), np.float32)
    x, to_u8 = ldigo[0, 0], functools.partial(reorder.quantize, multiplier=40.0, shift=128.0)
    yield "f32 to u8", x, to_u8
    yield "f32 to u8, ntc to tnc", x.swapaxes(0, 1), to_u8
    yield "f32 to u8, padded rows", np.pad(x, [(0, 0), (0, 0), (0, 1)])[..., :-1], to_u8
    yield "u8 to f32", to_u8(x), lambda q: reorder.dequantize(q, 40.0, 128.0)
    for suffix, matrix in ("", x.reshape(hidden, -1)), (", transposed", x.reshape(hidden, -1).T):
        yield f"f32 to bf16{suffix}", matrix, lambda x: reorder.convert(x, "bf16")
        yield f"f32 to f16{suffix}", matrix, lambda x: reorder.convert(x, "f16")

    ldgoi = np.ascontiguousarray(ldigo.transpose(0, 1, 3, 4, 2))
    for layout, floats in ("ldigo", ldigo), ("ldgoi", ldgoi):
        sources = {"f32": (floats, 40.0), "s8": (reorder.quantize(floats, 40.0, dtype="s8"), None)}
        for name, (weights, multipliers) in sources.items():
            given: dict[str, Any] = {"multipliers": multipliers, "layout": layout}
            targets: dict[str, Callable[..., Any]] = {
                "s8": reorder.quantize_weights,
                "ldgOI32o4i": functools.partial(reorder.block_weights, target="ldgOI32o4i"),
                "ldgOI64o4i": functools.partial(reorder.block_weights, target="ldgOI64o4i"),
                "packed int8": functools.partial(reorder.PackedWeights, precision="int8"),
            }
            for target, function in targets.items():
                yield f"{layout} {name} to {target}", weights, functools.partial(function, **given)
        for precision in "f32", "bf16", "f16":
            pack = functools.partial(reorder.PackedWeights, precision=precision, layout=layout)
            yield f"{layout} f32 to packed {precision}", floats, pack


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--hidden", type=positive, nargs="+", default=[512, 1024, 2048])
    args = parser.parse_args()
    rnnprim.set_num_threads(1)
    table = Table(rnnprim.isa.active(), *((str(hidden), ".2f") for hidden in args.hidden))
    ratios = []
    for row in zip(*map(contests, args.hidden), strict=True):
        for _, source, function in row:
            calls = functools.partial(source.copy, "K"), functools.partial(function, source)
            copy, ours = time_together(args.rounds, *calls)
            ratios.append(copy / ours)
        table.row(row[0][0], *ratios[-len(row) :])
    print(summary(ratios))


if __name__ == "__main__":
    main()
