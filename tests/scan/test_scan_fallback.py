"""When a cell has to run as the Python loop."""

import queue
import random

import numpy as np
import pytest
import torch
from scanning import CELLS, H, Lambda, X, agrees, assert_close, check, plain
from torch import nn
from torch.nn import functional as F

from rnnprim.torch import Scan, report

KEPT = []
OUTSIDE = (torch.full((3,), 0.5, requires_grad=True),)
GENERATORS = random.Random(), np.random.RandomState()


def _counts(m, x, h):
    m.count += 1
    return x + h * m.count


def _logs(m, x, h):
    m.log.append(h)
    return x + h


def _accumulates(m, x, h):
    return x + h * m.total.add_(1).clone()


def _clips_gradients(m, x, h):
    h = x + h * m.w
    h.register_hook(lambda slope: slope.clamp(-0.1, 0.1))
    return h


def _swallows(m, x, h):
    try:
        return x + h * x.tolist()[0][0]
    except ValueError:
        return x


def _counts_in_array(m, x, h):
    m.array[0] += 1
    return x + h * float(m.array[0])


class InNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, slope):
        return torch.from_numpy(np.tanh(slope.numpy()))


LOOPS = {
    "operator": (lambda m, x, h: torch.lgamma(2 + (x + h).tanh()), "no operator for aten::lgamma"),
    "branch": (lambda m, x, h: x + h if x.sum() > 0 else h, "branch on data"),
    "item": (lambda m, x, h: x + h * m.w[0].item(), "branch on data"),
    "numpy": (lambda m, x, h: h + torch.from_numpy(x.detach().numpy() * 2), "branch on data"),
    "one_hot": (lambda m, x, h: h + F.one_hot(x.argmax(1)).sum(1, True), "no operator for one_hot"),
    "swallowed": (_swallows, "branch on data"),
    "mean": (lambda m, x, h: x + h.detach().mean(0), "mixes the rows of a batch, in aten::mean"),
    "maximum": (lambda m, x, h: x + h * (h > 0).max(), "mixes the rows"),
    "product": (lambda m, x, h: (x @ h.T).softmax(1) @ h, "mixes the rows"),
    "roll": (lambda m, x, h: x + h.roll(1, 0), "mixes the rows"),
    "reshape": (lambda m, x, h: x + h.T.reshape(-1, 3), "mixes the rows"),
    "batch norm": (lambda m, x, h: m.norm(x * h), "side effect|mixes the rows"),
    "batch statistics": (lambda m, x, h: F.batch_norm(x * h, None, None, training=True), "mixes"),
    "attribute": (_counts, "side effect: it changes cell.count"),
    "list": (_logs, "side effect: it changes cell.log"),
    "escape": (lambda m, x, h: m.queue.put(h.detach()) or x + h, "it keeps a tensor of the step"),
    "buffer": (_accumulates, "side effect: it changes a tensor of its own in place"),
    "tensor hook": (_clips_gradients, "side effect: it uses a tensor's register_hook"),
    "sample": (lambda m, x, h: x + h * x.exp().multinomial(1), "numbers, in aten::multinomial"),
    "shared noise": (lambda m, x, h: x + h * torch.rand(3), "do not lie row after row"),
    "generator": (lambda m, x, h: h + torch.rand(x.shape, generator=m.own), "generator of its own"),
    "coin": (lambda m, x, h: x + h * random.random(), "random numbers, in Python"),
    "numpy coin": (lambda m, x, h: x + h * np.random.rand(), "random numbers, in Python"),
    "own coin": (lambda m, x, h: x + h * m.coin.random(), "random numbers, in Python"),
    "global coin": (lambda m, x, h: x + h * GENERATORS[0].random(), "random numbers, in Python"),
    "older coin": (lambda m, x, h: x + h * GENERATORS[1].rand(), "random numbers, in Python"),
    "array": (_counts_in_array, "side effect: it changes cell.array"),
    "global list": (lambda m, x, h: KEPT.append(1) or x + h, "side effect: it changes KEPT"),
    "numpy in backward": (lambda m, x, h: InNumPy.apply(x + h * m.w), "branch on data"),
    "outside": (lambda m, x, h: x + h * OUTSIDE[0], r"tensor of shape \(3,\) that is not among"),
    "hidden parameter": (lambda m, x, h: x + h * m.pair[0], "that is not among"),
    "double": (lambda m, x, h: (x.double() + h).float(), "torch.float64, not float32"),
    "state": (lambda m, x, h: torch.cat([h, x], 1), "another shape"),
}


def loop_cell(step):
    torch.manual_seed(1)
    for generator in random, np.random, *GENERATORS:
        generator.seed(1)
    cell = Lambda(step, w=(3,), norm=nn.BatchNorm1d(3), count=0, log=[], total=torch.zeros(3))
    cell.pair, cell.queue = (cell.w, None), queue.SimpleQueue()
    cell.own = torch.Generator()
    cell.coin, cell.array = np.random.default_rng(1), np.zeros(1)
    return cell


@pytest.mark.parametrize("name", LOOPS)
def test_any_other_cell_runs_as_the_loop_with_one_warning(name):
    step, cause = LOOPS[name]
    x = X[:1] if name == "state" else X

    def outcome(cell, run):
        results = [run(x.clone().requires_grad_(), H)[0] for _ in range(2)]
        sum(results).sum().backward() if results[0].requires_grad else None
        sizes = torch.tensor([cell.count, len(cell.log)])
        return (
            results,
            sizes,
            cell.total,
            cell.w.grad if cell.w.grad is not None else H,
            [*cell.buffers()],
        )

    cell = loop_cell(step)
    expected = outcome(cell, lambda x, h: plain(cell, x, h))
    layer = Scan(cell := loop_cell(step))
    with pytest.warns(UserWarning, match=f"Scan runs Lambda as a Python loop: .*({cause})") as seen:
        assert_close(outcome(cell, layer), expected, 0)
    assert [each.filename for each in seen] == [__file__]
    assert not report(layer)[0].in_rnnprim and report(layer)[0].reason in str(seen[0].message)
    with pytest.raises(ValueError, match=f"Scan cannot run Lambda natively: .*({cause})"):
        Scan(loop_cell(step), strict=True)(x, H)


def test_a_cell_that_counts_in_a_closure_runs_as_the_loop():
    count = 0

    def step(m, x, h):
        nonlocal count
        count += 1
        return x + h * count

    with pytest.warns(UserWarning, match="side effect: it changes count"):
        y = Scan(Lambda(step))(X, H)[0]
    assert count == len(X)
    count = 0
    assert_close(y, plain(Lambda(step), X, H)[0])


def test_batch_normalization_is_native_in_evaluation():
    layer = Scan(Lambda(lambda m, x, h: torch.tanh(x + m.norm(h)), norm=nn.BatchNorm1d(3)))
    assert report(layer)[0].reason == "it has not been called yet"
    with pytest.warns(UserWarning, match="side effect"):
        layer(X, H)
    check(layer.cell, X, H, layer=layer.eval())
    assert report(nn.Sequential(layer))[0][:3] == ("0", "Scan", True)


def test_a_hook_on_a_module_runs_at_every_step():
    layer, calls = Scan(nn.Sequential()), []
    layer.cell = Lambda(lambda m, x, h: x + m.linear(h), linear=nn.Linear(3, 3))
    agrees(layer)
    for add in (
        layer.cell.linear.register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with add(lambda module, *_: calls.append(module)), pytest.warns(match="has a hook"):
            layer(X, H)
    assert calls.count(layer.cell.linear) == 2 * len(X)
    agrees(layer)
    assert report(layer)[0].in_rnnprim


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_types_run_as_the_loop(dtype):
    layer = Scan(nn.GRUCell(3, 3))
    agrees(layer)
    with pytest.warns(UserWarning, match=f"x is {dtype}, not float32"):
        agrees(layer.to(dtype), X.to(dtype), H.to(dtype))


def test_autocast_and_another_device_run_as_the_loop():
    layer = Scan(CELLS["MGU"](3))
    with pytest.warns(UserWarning, match="autocast"), torch.autocast("cpu"):
        agrees(layer)
    with pytest.warns(UserWarning, match="x is on meta"):
        assert layer.to("meta")(X.to("meta"), H.to("meta"), [4, 2])[0].shape == X.shape
