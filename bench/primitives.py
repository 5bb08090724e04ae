"""Time gemm_int8 and Linear beside oneDNN, and f32 matmul beside NumPy, on one thread.

Every side writes into an output made beforehand. "matmul.T" has b stored as PyTorch stores
weights, (N, K). If NumPy's OpenBLAS picks poor kernels for this CPU (they are printed), name better
ones in OPENBLAS_CORETYPE.
"""

from __future__ import annotations

import math
import os
import sys

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

import rnnprim

from . import onednn
from .limits import Machine, aligned_bytes
from .table import Table, summary
from .timing import Call, make_parser, time_together
from .workloads import Array, distance

SHAPES: dict[str, list[tuple[int, ...]]] = {  # (M, K, N), after the size of any batch
    "small": [(8, 32, 32), (32, 32, 32), (64, 64, 64), (100, 100, 100)],
    "skinny": [(1, 256, 1024), (1, 1024, 1024), (4, 512, 2048), (16, 1024, 1024), (2048, 64, 16)],
    "large": [(256, 256, 256), (512, 512, 512), (1000, 1000, 1000), (2048, 1024, 2048)],
    "thin": [
        *[(1, 256, 256), (2, 512, 512), (1, 2048, 2048)],  # few rows
        *[(512, 512, 1), (4096, 64, 1), (1, 65536, 1)],  # one column
        *[(4, 4, 4), (1000, 4, 4, 4), (200, 16, 16, 16)],  # tiny matrices
    ],
}
USUAL = ["small", "skinny", "large"]  # the thin ones are for matmul alone


def aligned(values: Array) -> Array:
    """A copy that starts a page, as the tensors made for oneDNN do."""
    copy: Array = aligned_bytes(values.nbytes).view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def gemm_int8(a: Array, b: Array) -> tuple[Call, Call]:
    c = aligned(np.zeros((len(a), b.shape[1]), np.int32))
    return lambda: rnnprim.gemm_int8(a, b, c), onednn.gemm_u8s8(a, b)


def matmul(a: Array, b: Array) -> tuple[Call, Call]:
    ours, theirs = np.empty((2, *a.shape[:-1], b.shape[-1]), np.float32)
    return lambda: rnnprim.matmul(a, b, out=ours), lambda: np.matmul(a, b, out=theirs)


def matmul_transposed(a: Array, b: Array) -> tuple[Call, Call]:
    return matmul(a, b.swapaxes(-1, -2).copy().swapaxes(-1, -2))


def linear(a: Array, b: Array) -> tuple[Call, Call]:
    layer = rnnprim.Linear(b.T)
    x, y = aligned(a), aligned(np.zeros((len(a), b.shape[1]), np.float32))
    return lambda: layer(x, out=y), onednn.prepacked_matmul(a, b)


CONTESTS = {  # name: (builder, precision, peer)
    "gemm_int8": (gemm_int8, "int8", "onednn"),
    "matmul": (matmul, "f32", "numpy"),
    "matmul.T": (matmul_transposed, "f32", "numpy"),
    "Linear": (linear, "f32", "onednn"),
}


def operands(precision: str, shape: tuple[int, ...]) -> tuple[Array, Array]:
    rng, left, right = np.random.default_rng(0), shape[:-1], (*shape[:-3], *shape[-2:])
    if precision == "int8":  # 7-bit data, or oneDNN's sums would saturate without VNNI
        return rng.integers(0, 128, left, np.uint8), rng.integers(-128, 128, right, np.int8)
    return rng.standard_normal(left, np.float32), rng.standard_normal(right, np.float32)


def onednn_saturates() -> bool:
    """Whether it adds pairs of products in int16: three instructions where exact sums take four."""
    a, b = np.full((32, 64), 255, np.uint8), np.full((64, 32), 127, np.int8)
    return bool((onednn.gemm_u8s8(a, b)() != 255 * 127 * 64).any())


def contest(name: str, kinds: list[str], rounds: int, machine: Machine) -> None:
    build, precision, peer = CONTESTS[name]
    if peer == "onednn":
        if not (kinds := [kind for kind in kinds if kind in USUAL]):
            return
        try:
            onednn.library()
        except ImportError as error:
            print(f"\nskipping {name}: onednn is not installed ({error})")
            return
    print(f"\n{name}, in microseconds")
    figures = ("lead", ".2f"), ("GOP/s", ".1f"), ("of peak", ".0%")
    table, leads = Table("M x K x N", ("rnnprim", ".1f"), (peer, ".1f"), *figures), []
    for kind in kinds:
        for shape in SHAPES[kind]:
            (a, b), sizes = operands(precision, shape), " x ".join(map(str, shape))
            calls, product = build(a, b), a.astype(float) @ b.astype(float)
            for who, call in zip(("rnnprim", peer), calls, strict=True):
                if distance(call(), product) > (0 if precision == "int8" else 5e-6):
                    sys.exit(f"error: {who} is wrong in {name} at {sizes}")
            ours, theirs = time_together(rounds, *calls)
            leads.append(theirs / ours)
            rate = 2 * math.prod(shape) / ours
            share = rate / machine.peak(precision)
            table.row(f"{kind} {sizes}", ours * 1e6, theirs * 1e6, leads[-1], rate / 1e9, share)
    print(f"lead over {peer}:", summary(leads))
    if precision == "int8" and onednn_saturates():
        print("onednn is inexact here: its pair sums saturate, which saves 1 instruction in 4")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTESTS, default=CONTESTS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=USUAL)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # for an OpenMP runtime that oneDNN has yet to load
    threadpool_limits(1)
    rnnprim.set_num_threads(1)
    kernels = [i.get("architecture") for i in threadpool_info() if i["user_api"] == "blas"]
    print(f"rnnprim on {rnnprim.isa.active()}; NumPy {np.__version__} on {kernels}")
    machine = Machine()
    for name in args.only:
        contest(name, args.shapes, args.rounds, machine)


if __name__ == "__main__":
    main()
