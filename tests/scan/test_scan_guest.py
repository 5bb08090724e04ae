"""Other threads and Ctrl-C lose nothing to a scan. No race decides any of these tests."""

import functools
import itertools
import random
import subprocess
import sys
import threading

import pytest
import torch
from scanning import CELLS, H, X, assert_close, like_the_loop, plain
from torch import nn

from rnnprim.torch import Scan, scan
from rnnprim.torch._scan import launch


def test_threads_may_share_a_layer_from_its_first_call():
    cell, found = CELLS["LayerNormGRU"](3), {}
    layer, barrier = Scan(cell, strict=True), threading.Barrier(4)

    def gradients(run, rows):
        y = run(X.repeat(1, rows, 1), H.repeat(rows, 1))[0]
        return torch.autograd.grad(y.square().sum(), parameters)

    def work(rows):
        barrier.wait()
        found[rows] = [gradients(layer, rows) for _ in range(5)][-1]

    parameters = [*cell.parameters()]
    threads = [threading.Thread(target=work, args=[rows]) for rows in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for rows in range(1, 5):
        assert_close(found[rows], gradients(lambda x, h: plain(cell, x, h), rows))


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def traced(run, on_call):
    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_call(frame.f_code))
    try:
        return run()
    finally:
        sys.settrace(before)


def test_another_thread_sees_and_changes_the_real_things_during_a_step():
    cell, seen = nn.RNNCell(3, 3), []
    weight = cell.weight_hh

    def work():
        cell.bias_hh.sum().backward()
        seen.append((cell.weight_hh is weight, torch.backends.mkldnn.enabled, random.random()))

    def on_call(code):
        if code is nn.RNNCell.forward.__code__:
            in_a_thread(work)

    layer = Scan(cell, strict=True)
    traced(lambda: layer(X), on_call)
    assert seen and all(each[:2] == (True, True) for each in seen)
    assert torch.equal(cell.bias_hh.grad, torch.full([3], float(len(seen))))
    assert random.random() not in [each[2] for each in seen]


def test_numbers_that_another_thread_draws_while_a_run_looks_ahead_are_not_used(monkeypatch):
    theirs, draw = [], launch.draw_steps

    def draw_steps(draws, steps, copies=None):
        if copies is None:
            in_a_thread(lambda: theirs.append(torch.rand(2)))
        return draw(draws, steps, copies)

    monkeypatch.setattr(launch, "draw_steps", draw_steps)
    step = lambda _, count: (torch.rand(2), count + 1)  # noqa: E731
    y, _ = scan(step, None, torch.zeros(()), steps=99, until=lambda _, n: n == 40, strict=True)
    numbers = torch.cat([y.flatten(), *theirs, torch.rand(2)])
    assert len(y) == 40 and theirs and len(numbers.unique()) == len(numbers)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, slope):
        return 2 * slope


def surroundings(cell):
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    return [*map(id, cell.parameters())], modes, torch.is_grad_enabled(), sys.gettrace()


@pytest.mark.parametrize("first", [None, H], ids=["real steps", "rehearsal"])
def test_ctrl_c_at_the_start_of_any_function_leaves_nothing_behind(first):
    """Python delivers signals at such places. Each call has a step that none before it had."""
    leaks = itertools.count(1)

    def new_call():
        leak, cell = 1 / next(leaks), nn.RNNCell(3, 3)

        def step(x, h):
            h = nn.functional.leaky_relu(Doubled.apply(cell(x, h)), leak)
            return h, h

        return cell, lambda run=scan: run(step, X, first, strict=True)

    def press(*_):
        raise KeyboardInterrupt

    def interrupt(target, code):
        return press if code is target else None

    new_call()[1]()
    codes = []
    traced(new_call()[1], codes.append)
    ours = [code for code in dict.fromkeys(codes) if "_graph" not in code.co_filename]
    assert len(ours) > 100
    for code in ours:
        cell, call = new_call()
        before = surroundings(cell)
        try:
            traced(call, functools.partial(interrupt, code))
        except KeyboardInterrupt:
            assert surroundings(cell) == before, code
    like_the_loop(call, [*cell.parameters()])


def test_importing_and_calling_leave_the_compiler_unloaded():
    program = """if True:
        import sys, torch, rnnprim.torch
        x = torch.ones(9, 2, 3, requires_grad=True)
        rnnprim.torch.Scan(torch.nn.GRUCell(3, 3))(x)[0].sum().backward()
        rnnprim.torch.LSTM(3, 3)(x)[0].sum().backward()
        assert not {"torch._dynamo", "sympy"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
