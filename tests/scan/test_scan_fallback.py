"""When a cell has to run as the Python loop."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import logging
import math
import queue
import random
import sys
import types

import numpy as np
import pytest
import torch
from scanning import CELLS, H, Lambda, X, agrees, assert_close, like_the_loop, loop, plain
from torch import nn
from torch.nn import functional as F

from rnnprim.torch import Scan, report, scan

COUNT, KEPT = 0, []
GENERATORS = random.Random(), np.random.RandomState()


def _counts(m, x, h):
    m.count += 1
    return x + h * m.count


def _logs(m, x, h):
    m.log.append(h)
    return x + h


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


class Logged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, slope):
        KEPT.append(1)
        return slope


class Printing(torch.autograd.Function):
    forward = staticmethod(functools.partial(print, end=""))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, h):
        self.count += 1
        return h / self.count


class Listing(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = [1]

    def forward(self, h):
        self.items.append(1)
        return h / len(self.items)


def _counts_deep(m, x, h):
    m.options.inner.table["count"] += 1
    return x + h * (m.options.inner.table["count"] > 3)


def _extends(m, x, h):
    log = m.log
    log += [1]
    return x + h * len(log)


def _counts_globally(m, x, h):
    global COUNT
    COUNT += 1
    return x + h * COUNT


def _through_memory(m, x, h):
    twin = torch.empty_like(h)
    ctypes.memmove(twin.data_ptr(), h.data_ptr(), h.nbytes)
    return x + twin / 2


def _catches(m, x, h):
    try:
        return h + torch.linalg.cholesky(x[..., None, None])[..., 0, 0]
    except torch.linalg.LinAlgError:
        return h / 2


def _clamps_data(m, x, h):
    h = (x + h * m.w).tanh()
    h.data.clamp_(-0.5, 0.5)
    return h


@torch.jit.script
def _scripted(h):
    values: list[float] = h.flatten().tolist()
    return values[0] > 0


READS = "branch on data"
LOOPS = {
    "operator": (lambda m, x, h: torch.lgamma(2 + (x + h).tanh()), "no operator for aten::lgamma"),
    "branch": (lambda m, x, h: x + h if x.sum() > 0 else h, READS),
    "item": (lambda m, x, h: x + h * h[0, 0].item(), READS),
    "list of tensors": (lambda m, x, h: x + torch.tensor([h.min(), h.max(), 1.0]), READS),
    "list of indices": (lambda m, x, h: x + h[:, [h[0].argmax(), 0, 1]], READS),
    "size from data": (lambda m, x, h: x + h[:, : h[0].argmax() + 1].sum(1, True), READS),
    "numpy": (lambda m, x, h: h + torch.from_numpy(x.detach().numpy() * 2), "by numpy"),
    "address": (_through_memory, "by data_ptr"),
    "script": (lambda m, x, h: x + h * _scripted(h.detach()), "side effect: it calls"),
    "new parameter": (lambda m, x, h: x + nn.Parameter(h.detach(), False), "side effect|none of"),
    "one_hot": (lambda m, x, h: h + F.one_hot(x.argmax(1)).sum(1, True), "no operator for one_hot"),
    "mask": (lambda m, x, h: h + x[x > 0].sum(), "an index is a mask"),
    "bits": (lambda m, x, h: h + (x.detach().view(torch.int32) < 0), "viewed as another type"),
    "caught": (_catches, "has raised an error"),
    "swallowed": (_swallows, READS),
    "attribute": (_counts, "side effect: it changes Lambda.count"),
    "deep counter": (_counts_deep, "side effect: it changes the item 'count'"),
    "global": (_counts_globally, "side effect: it changes COUNT"),
    "setattr": (lambda m, x, h: setattr(m.options, "n", m.options.n + 1) or x + h, "changes .*n"),
    "list": (_logs, "side effect: it calls list.append"),
    "list by +=": (_extends, "side effect: it changes a list"),
    "list by map": (lambda m, x, h: [*map(m.log.append, [1])] and x + h, "calls list.append"),
    "growing": (lambda m, x, h: setattr(m, "log", [*m.log, h]) or x + h, "another form"),
    "iterator": (lambda m, x, h: x + h / next(m.ticks), "uses an iterator"),
    "zipped": (lambda m, x, h: x + h / dict(zip("a", m.ticks, strict=False))["a"], "an iterator"),
    "partial": (lambda m, x, h: x + h / m.tick(), "uses an iterator"),
    "escape": (lambda m, x, h: m.queue.put(h.detach()) or x + h, "calls SimpleQueue.put"),
    "print": (lambda m, x, h: print(end="") or x + h, "calls print"),
    "x in place": (lambda m, x, h: x.detach().relu_() + h, "side effect: it changes x in place"),
    "compiled forward": (lambda m, x, h: x + h / m.compiled(), "uses an iterator"),
    "compiled hook": (lambda m, x, h: m.hooked(x + h), "calls SimpleQueue.put"),
    "compiled function": (lambda m, x, h: Printing.apply("") or x + h, "calls print"),
    "scripted counter": (lambda m, x, h: m.scripted[0](x + h), "side effect: it calls"),
    "scripted list": (lambda m, x, h: m.scripted[1](x + h), "side effect: it calls"),
    "autocast": (lambda m, x, h: torch.autocast("cpu")(torch.add)(x, h), "side effect"),
    "data": (_clamps_data, "behind the back of autograd"),
    "tensor hook": (_clips_gradients, "side effect: it uses a tensor's register_hook"),
    "sample": (lambda m, x, h: x + torch.poisson(h.detach().abs()), "numbers, in aten::poisson"),
    "seed": (lambda m, x, h: torch.manual_seed(3) and x + h * torch.rand(3), "side effect"),
    "coin": (lambda m, x, h: x + h * random.random(), "calls Random.random"),
    "numpy coin": (lambda m, x, h: x + h * np.random.rand(), "calls RandomState.rand"),
    "own coin": (lambda m, x, h: x + h * m.coin.random(), "calls Generator.random"),
    "global coin": (lambda m, x, h: x + h * GENERATORS[0].uniform(0, 1), "calls Random.random"),
    "array": (_counts_in_array, "side effect: it changes a ndarray"),
    "array by out": (lambda m, x, h: x + h * np.add(m.array, 1, out=m.array).item(), "an array"),
    "numpy in backward": (lambda m, x, h: InNumPy.apply(x + h * m.w), "by numpy"),
    "list in backward": (lambda m, x, h: Logged.apply(x + h * m.w), "backward .* list.append"),
    "double": (lambda m, x, h: (x.double() + h).float(), "torch.float64, not float32"),
    "state": (lambda m, x, h: torch.cat([h, x], 1), "another shape"),
}


def loop_cell(step):
    torch.manual_seed(1)
    for generator in random, np.random, *GENERATORS:
        generator.seed(1)
    cell = Lambda(step, w=(3,), count=0, log=[])
    globals().update(COUNT=0, KEPT=[])
    cell.queue, cell.ticks = queue.SimpleQueue(), itertools.count(2)
    cell.tick = functools.partial(next, cell.ticks)
    cell.options = types.SimpleNamespace(n=0, inner=types.SimpleNamespace(table={"count": 0}))
    cell.compiled, cell.hooked = nn.Identity(), nn.Identity()
    cell.compiled.forward = cell.tick
    cell.hooked.register_forward_pre_hook(cell.queue.put)
    cell.scripted = [torch.jit.script(Counting()), torch.jit.script(Listing())]
    cell.coin, cell.array = np.random.default_rng(1), np.zeros(1)
    return cell


@pytest.mark.parametrize("name", LOOPS)
def test_any_other_cell_runs_as_the_loop_with_one_warning(name):
    step, cause = LOOPS[name]
    x = torch.cat([X, -X])
    if name == "state":
        step = lambda m, x, h: (x, LOOPS[name][0](m, x, h))  # noqa: E731

    def outcome(cell, run):
        results = [run(x.clone().requires_grad_(), H)[0] for _ in range(2)]
        sum(results).sum().backward() if results[0].requires_grad else None
        counts = cell.count, len(cell.log), next(cell.ticks), cell.queue.qsize(), cell.options.n
        sizes = torch.tensor([*counts, COUNT, len(KEPT), random.random(), torch.rand(())])
        return results, sizes, cell.w.grad if cell.w.grad is not None else H

    cell = loop_cell(step)
    expected = outcome(cell, lambda x, h: plain(cell, x, h))
    layer = Scan(cell := loop_cell(step))
    with pytest.warns(UserWarning, match=f"Scan runs Lambda as a Python loop: .*({cause})") as seen:
        assert_close(outcome(cell, layer), expected, 0)
    assert [each.filename for each in seen] == [__file__]
    assert not report(layer)[0].in_rnnprim and report(layer)[0].reason in str(seen[0].message)
    with pytest.raises(ValueError, match=f"Scan cannot run Lambda natively: .*({cause})"):
        Scan(loop_cell(step), strict=True)(x.requires_grad_(), H)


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


def test_the_report_follows_the_latest_call():
    layer = Scan(Lambda(lambda m, x, h: x + (h.lgamma() if m.training else h)))
    assert report(layer)[0].reason == "no call of it has finished yet"
    with pytest.warns(UserWarning, match="lgamma"):
        layer(X, H)
    agrees(layer.eval())
    assert report(nn.Sequential(layer))[0][:3] == ("0", "Scan", True)


def test_a_hook_on_a_module_runs_at_every_step():
    layer, calls = Scan(nn.Sequential()), []
    layer.cell = Lambda(lambda m, x, h: x + m.linear(h), linear=nn.Linear(3, 3))
    agrees(layer)
    for add in (
        layer.cell.linear.register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with add(lambda module, *_: calls.append(module)), pytest.warns(match="list.append"):
            Scan(layer.cell)(X, H)
    assert calls.count(layer.cell.linear) == 2 * len(X)
    layer.cell.linear.register_forward_hook(lambda module, args, y: y.tanh())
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


@dataclasses.dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


def _builds(x, h):
    parts, table, total = [], {}, 0
    for name, part in zip("ab", (x, h), strict=True):
        parts.append(part)
        table[name] = []
        table[name] += [part]

    def add(value):
        nonlocal total
        total = total + value

    for each in (part * (place + 1) for place, part in enumerate(reversed(parts))):
        add(each)
    pair = Pair(*sorted([total, table["b"][0]], key=lambda each: each.ndim))
    pair.low = pair.low / 4
    return pair.low + pair.high / 2


def _restores(x, h):
    SETTINGS.depth += 1
    with contextlib.suppress(KeyError), torch.no_grad():
        {}["absent"]
    SETTINGS.depth, SETTINGS.mode = SETTINGS.depth - 1, "same"
    return x + h / 2


SETTINGS, LAZY = types.SimpleNamespace(depth=0, mode="same"), {}
PURE = {
    "its own objects": _builds,
    "a change that it undoes": _restores,
    "a cache": lambda x, h: x + h * (LAZY["gain"] if LAZY else LAZY.setdefault("gain", 0.5)),
    "a new module": lambda x, h: nn.Softmax(-1)(x + h),
    "numbers": lambda x, h: x + h / math.sqrt(3) / np.sqrt(h.shape[1]) / int(np.prod(h.shape)),
    "a weight's value": lambda x, h: x + h * H[0, 0].item() * (0.5 if H.sum() < 1 else 2),
    "text": lambda x, h: x + h * len(f"{h.shape}".split(",")) / 4,
    "a legacy variable": lambda x, h: x + h + torch.autograd.Variable(h.data.new(3).zero_()),
    "autocast that is off": lambda x, h: torch.autocast("cpu", enabled=False)(torch.add)(x, h),
    "a profiler's label": lambda x, h: torch.profiler.record_function("sum")(torch.add)(x, h),
    "a device in an attribute": lambda x, h: setattr(SETTINGS, "device", h.device) or x + h,
    "logging that is off": lambda x, h: logging.getLogger().debug("step") or x + h / 2,
}


@pytest.mark.parametrize("name", PURE)
def test_python_without_a_lasting_effect_runs_natively(name):
    LAZY.clear()
    x = X.clone().requires_grad_()
    step = lambda x, h: (h, PURE[name](x, h))  # noqa: E731
    first = scan(step, x, H, strict=True)
    assert_close(first, like_the_loop(lambda scan: scan(step, x, H), [x]))


def test_a_step_that_is_itself_compiled_is_judged_too():
    @torch.jit.script
    def step(x, h):
        values: list[float] = h.flatten().tolist()
        return h, x + values[0]

    with pytest.warns(UserWarning, match="side effect: it calls"):
        like_the_loop(lambda scan: scan(step, X, H), strict=False)


@pytest.mark.parametrize("kind", ["module", "function", "trace"])
def test_torchscript_without_an_effect_runs_natively_before_and_after_it_is_optimized(kind):
    net = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Tanh())
    inner = {
        "module": lambda: torch.jit.script(net),
        "function": lambda: torch.jit.script(_gated),
        "trace": lambda: torch.jit.trace(net, H),
    }[kind]()
    step = lambda x, h: (h, inner(x + h))  # noqa: E731
    x = X.clone().requires_grad_()
    for _ in range(4):
        like_the_loop(lambda scan: scan(step, x, H), [x, *net.parameters()])


def _gated(h):
    return h.sigmoid() * h.tanh() + h / 2


def _asserts(x, h):
    h = x + h
    if (h > 5).any():
        raise OverflowError("too large")
    return h, h


def test_a_check_of_the_steps_own_is_made_at_every_step():
    for _ in range(3):
        like_the_loop(lambda scan: scan(_asserts, torch.ones(4, 2, 3), H))
    with pytest.raises(OverflowError, match="too large"):
        scan(_asserts, torch.ones(9, 2, 3), H, strict=True)


def test_a_check_whose_error_is_caught_chooses_the_path_as_in_the_loop():
    def step(x, h):
        try:
            return _asserts(x, h)
        except OverflowError:
            return h, h * 0

    with pytest.warns(UserWarning, match="a failed check"):
        like_the_loop(lambda scan: scan(step, torch.ones(9, 2, 3), H), strict=False)


def test_a_check_that_the_seed_fails_is_not_passed_with_other_random_numbers():
    def step(_, h):
        h = torch.rand(())
        if h > 0.9:
            raise OverflowError
        return h, h

    def fails(run, seed):
        torch.manual_seed(seed)
        try:
            run(step, None, torch.zeros(()), steps=6)
        except (OverflowError, ValueError):
            return True
        return False

    expected = [fails(loop, seed) for seed in range(20)]
    assert [fails(scan, seed) for seed in range(20)] == expected and 3 < sum(expected) < 17


def test_a_debugger_goes_on_getting_its_events():
    lines = []

    def step(x, h):
        h = x + h
        return h, h

    def tracer(frame, event, _):
        lines.extend([event] if frame.f_code is step.__code__ else [])
        return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        scan(step, X, H, strict=True)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert lines == ["call", "line", "line", "return"]
