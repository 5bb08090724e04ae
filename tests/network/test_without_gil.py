"""Threads share what is safe to share and are refused the rest, with or without a GIL."""

import contextlib
import importlib
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cases import Case, same_bits

import rnnprim
from rnnprim import _graph as graph


def in_threads(work, count=4):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def test_no_module_switches_the_gil_back_on():
    """PyTorch's modules are built alike, but need PyTorch."""
    root = Path(rnnprim.__file__).parent
    libraries = [*root.rglob("*.so"), *root.rglob("*.pyd")]
    paths = [path.relative_to(root) for path in libraries if "pytorch" not in path.parts]
    for path in paths:
        importlib.import_module(".".join(["rnnprim", *path.parts[:-1], path.name.split(".")[0]]))
    assert len(paths) > 20
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    assert has_gil != bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def test_threads_share_a_network():
    case = Case()
    x, _ = case.inputs()
    results = in_threads(lambda _: [case.net(x) for _ in range(50)])
    assert same_bits(results, [[case.net(x)] * 50] * 4)


def test_threads_share_a_function_whose_plans_come_and_go(monkeypatch):
    monkeypatch.setattr(graph.function, "MOST_PLANS", 4)
    weights = np.float32(np.arange(600).reshape(20, 30) % 7)

    def layer(x):  # `len` gives each count of rows a plan of its own
        return [np.maximum(x @ weights, len(x) * weights[0])]

    call = graph.Function(layer, {"x": np.float32})

    def work(thread):
        for step in range(200):
            x = np.ones((1 + (step + thread) % 5, 20), np.float32)
            assert same_bits(call([x]), layer(x))

    in_threads(work)
    assert call.plans_made > 5


def test_a_stream_takes_each_step_whole_or_refuses_it():
    one = np.ones((1, 1, 1, 1, 1), np.float32)
    counter = rnnprim.RNN("rnn", one, one, activation="relu").stream()

    def work(_):
        taken = 0
        for _ in range(2000):
            with contextlib.suppress(RuntimeError):
                counter.step(one.ravel())
                taken += 1
        return taken

    taken = sum(in_threads(work))
    assert counter.state.item() == taken > 0
