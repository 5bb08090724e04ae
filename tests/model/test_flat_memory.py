"""Long streams, and models and scans that come and go, leave the memory as it was."""

import gc
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx_models import noise, parse

import rnnprim
from rnnprim.torch import Scan

pytestmark = pytest.mark.linux
CELL = """(float[1, 64] x, float[1, 64] h) => (float[1, 64] y, float[1, 64] next) {
    z = Gemm(h, w, x) next = Tanh(z) y = Neg(next)
}"""


def sizes(quick, full):
    return pytest.mark.parametrize("count", [quick, pytest.param(full, marks=pytest.mark.slow)])


def assert_flat(action, count, warm_up):
    """Python's own blocks tell of small leaks, and the process's size of native ones."""

    def used():
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return np.array([sys.getallocatedblocks(), 4096 * pages])

    for index in range(warm_up):
        action(index)
    readings = [used()]
    for quarter in range(4):
        for index in range(count * quarter // 4, count * (quarter + 1) // 4):
            action(warm_up + index)
        readings.append(used())
    blocks, growth = np.diff(readings, axis=0).T
    assert blocks.sum() < 1500 + min(count // 4, 1000)  # Python's bounded caches fill slowly
    # A leak shows in every quarter, unlike a huge page that the kernel fills at some moment.
    assert growth.min() < 1e6 or "asan" in Path("/proc/self/maps").read_text()  # it holds the freed


@sizes(20_000, 1_000_000)
def test_steps_of_a_stream(count):
    stream, x = rnnprim.Model(parse(CELL, w=noise(64, 64))).stream({"h": "next"}), noise(1, 64)
    assert_flat(lambda _: stream.step(x=x), count, 100)


@sizes(200, 3000)
def test_models_built_and_dropped(count):
    weights, x = noise(64, 64), noise(1, 64)

    def action(index):
        model = rnnprim.Model(parse(CELL, w=weights + index))
        model.stream({"h": "next"}).step(x=x)
        function = weakref.ref(model._whole)
        del model
        assert function() is None  # at once, with no cycle to collect

    assert_flat(action, count, 20)


class Cell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.ones(64, 64) / 64)

    def forward(self, x, h):
        return torch.tanh(h @ self.weights + x)


@sizes(10, 2000)
def test_scans_built_and_dropped(count):
    x, h = torch.ones(3, 1, 64), torch.zeros(1, 64)

    def action(index):
        with torch.set_grad_enabled(index % 10 == 0):
            y, _ = Scan(Cell())(x, h)
        if y.requires_grad:
            y.sum().backward()

    assert_flat(action, count, 11)


def test_weights_that_stay_do_not_hold_the_memory_of_their_neighbours():
    """Packed weights share huge pages. Here 12 MB come and go for each 32 KiB that stay."""
    small, large, kept = noise(64, 128), noise(512, 768), []

    def action(_):
        passing = [rnnprim.Linear(large) for _ in range(8)]
        kept.append((rnnprim.Linear(small), len(passing)))

    assert_flat(action, 40, 4)
