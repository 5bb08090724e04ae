"""Operands lie against pages that cannot be touched, so a stray access ends the process."""

import mmap
import signal

import numpy as np
import pytest
from cases import PRECISIONS, forbid
from ml_dtypes import bfloat16
from shapes import sizes

import rnnprim

PAGE = max(mmap.PAGESIZE, 65536)


def fenced(rng, shape, dtype):
    """Ones in either order, flush with the start or the end of their pages."""
    count = int(np.prod(shape))
    size = count * np.dtype(dtype).itemsize
    room = -(-size // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
    for fence in memory[:PAGE], memory[-PAGE:]:
        forbid(fence)
    start = PAGE + rng.choice([0, room - size], p=[0.2, 0.8])
    array = memory[start : start + size].view(dtype).reshape(shape, order=rng.choice(["C", "F"]))
    array[...] = 1
    return array


def test_nothing_beyond_an_array_is_touched(isa):
    rng = np.random.default_rng(0)
    for _ in range(60):
        m, k, n = sizes(rng, 3)
        a, b = fenced(rng, (m, k), np.uint8), fenced(rng, (k, n), np.int8)
        c, offset = fenced(rng, (m, n), np.int32), fenced(rng, (n,), np.int32)
        assert (rnnprim.gemm_int8(a, b, c, c_offset=offset, beta=1) == k + 2).all()
        assert (rnnprim.gemm_int8(a, b, c) == k).all()

        out, row = fenced(rng, (m, n), np.float32), fenced(rng, (n,), np.float32)
        extras = {"bias": row, "post_ops": [("add", fenced(rng, (m, n), np.float32))], "out": out}
        for dtype in np.float32, np.float16, bfloat16, np.int8:
            a, b = fenced(rng, (m, k), dtype), fenced(rng, (k, n), dtype)
            assert (rnnprim.matmul(a, b, **extras) == k + 2).all()
            assert (rnnprim.matmul(a, b, b_scale=row, out=out) == k).all()

        layer, x = rnnprim.Linear(b.T), fenced(rng, (m, k), np.float32)
        for precision in PRECISIONS:
            assert (np.rint(layer.astype(precision)(x, out=out)) == k).all()


@pytest.mark.posix
@pytest.mark.parametrize("batch", [(), (10**4,)])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_signal_stops_an_endless_product(batch, dtype):
    def stop(*_):
        raise KeyboardInterrupt

    one = np.ones((), dtype)
    a, b = np.broadcast_to(one, (*batch, 20, 2**40)), np.broadcast_to(one, (*batch, 2**40, 20))
    before = signal.signal(signal.SIGALRM, stop)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            rnnprim.matmul(a, b)
    finally:
        signal.signal(signal.SIGALRM, before)
