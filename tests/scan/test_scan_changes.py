"""Whatever changes between two calls, the very next one shows it."""

import collections
import dataclasses
import functools
import os
import types
import warnings

import numpy as np
import pytest
import torch
from scanning import H, Lambda, X, agrees, assert_close, check, like_the_loop, plain
from torch import nn
from torch.nn import functional as F

from rnnprim.torch import Scan
from rnnprim.torch._scan import reports
from rnnprim.torch._scan.recorder import Recorder


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


def _change_in_place(cell):
    cell.array[0] = 3


CHANGES = {
    "eval": lambda cell: cell.eval(),
    "number": lambda cell: setattr(cell, "scale", 0.25),
    "new attribute": lambda cell: setattr(cell, "shift", 1),
    "function": lambda cell: setattr(cell, "squash", torch.sigmoid),
    "list": lambda cell: cell.factors.append(2),
    "settings": lambda cell: setattr(cell.settings, "gain", -1.0),
    "slot": lambda cell: setattr(cell.slotted, "gain", 0.5),
    "array": _change_in_place,
    "submodule": lambda cell: cell.layers.__setitem__(1, nn.Softplus()),
    "added submodule": lambda cell: cell.layers.append(nn.Linear(3, 3)),
    "its attribute": lambda cell: setattr(cell.layers[1], "negative_slope", 0.5),
    "parameter": lambda cell: setattr(cell.layers[0], "weight", nn.Parameter(torch.eye(3))),
    "no parameter": lambda cell: setattr(cell.layers[0], "bias", None),
    "tensor": lambda cell: setattr(cell, "offset", torch.ones(3)),
    "its shape": lambda cell: setattr(cell.offset, "data", torch.ones(1)),
    "parametrization": lambda cell: nn.utils.parametrizations.weight_norm(cell.layers[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_cell_is_seen(change):
    def step(m, x, h):
        gain = m.scale * sum(m.factors) * m.settings.gain * float(m.array[0]) * (1 + m.training)
        return m.squash(m.layers(h) * gain * m.slotted.gain + x + m.offset + getattr(m, "shift", 0))

    members = {"scale": 0.5, "factors": [1], "squash": torch.tanh, "offset": torch.zeros(3)}
    members |= {"settings": types.SimpleNamespace(gain=1.0), "array": np.ones(2)}
    layers = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU())
    layer = Scan(Lambda(step, layers=layers, slotted=Slotted(), **members), strict=True)
    for _ in range(3):  # by then it is known by its transcript
        agrees(layer)
    CHANGES[change](layer.cell)
    agrees(layer)


SCALE, SQUASH, OPTIONS, TABLE = 0.5, torch.tanh, types.SimpleNamespace(gain=1.0), {"shift": 0}
POWER = 1


def _raised(x):
    return x**POWER


class Base(nn.Module):
    leak, flips = 0.5, False

    @property
    def sign(self):
        return -1 if self.flips else 1


def _reads_outside():
    """A cell, and the cell of its closure."""
    bias = 0.0

    class Cell(Base):
        def forward(self, x, h):
            parts = [SCALE * part for part in (_raised(x), h * self.leak * self.sign)]
            return SQUASH(sum(parts) * OPTIONS.gain + TABLE["shift"] + bias)

    return Cell(), Cell.forward.__closure__[0]


OUTSIDE_CHANGES = {
    "global": lambda patch, *_: patch.setitem(globals(), "SCALE", 0.25),
    "function": lambda patch, *_: patch.setitem(globals(), "SQUASH", torch.sigmoid),
    "global of a helper": lambda patch, *_: patch.setitem(globals(), "POWER", 2),
    "its attribute": lambda patch, *_: patch.setattr(OPTIONS, "gain", 2.0),
    "its entry": lambda patch, *_: patch.setitem(TABLE, "shift", 1),
    "closure": lambda patch, _, closure: patch.setattr(closure, "cell_contents", 1.0),
    "class": lambda patch, *_: patch.setattr(Base, "leak", 0.1),
    "subclass": lambda patch, cell, _: patch.setattr(type(cell), "leak", 0.1, raising=False),
    "property": lambda patch, *_: patch.setattr(Base, "flips", True),
    "forward": lambda patch, cell, _: patch.setattr(type(cell), "forward", lambda m, x, h: x - h),
}


@pytest.mark.parametrize("change", OUTSIDE_CHANGES)
def test_a_change_of_what_its_code_reads_is_seen(change, monkeypatch):
    cell, closure = _reads_outside()
    layer = Scan(cell, strict=True)
    *_, before = [layer(X, H)[0] for _ in range(3)]
    OUTSIDE_CHANGES[change](monkeypatch, cell, closure)
    agrees(layer)
    assert not torch.allclose(layer(X, H)[0], before)


class Options:
    gain = 1.0

    def __init__(self):
        self.inner, self.squash, self.updates = types.SimpleNamespace(gain=1.0), torch.tanh, 0
        self.hidden = 1.0

    def read(self):
        return self.hidden


def _reads_contents():
    """A cell that reads many kinds of object through its closure, and those objects."""
    gains, table, array, options = [1.0], {"a": [1.0]}, np.ones(3, "f"), Options()
    slotted, leaky, module = Slotted(), nn.LeakyReLU(), types.ModuleType("settings")
    scaled, offset = functools.partial(torch.mul, other=1.0), torch.zeros(3)
    nested, default, module.gains = ({"gain": 1.0},), [1.0], [1.0]

    class Surrogate(torch.autograd.Function):
        slope = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, slope):
            return slope * Surrogate.slope

    @torch.enable_grad()
    def step(m, x, h, default=default):
        gain = sum(gains) * table[m.key][0] * options.gain * options.inner.gain * options.read()
        gain *= slotted.gain * nested[0]["gain"] * module.gains[0] * default[0]
        gain *= getattr(options, "absent", 1)
        return options.squash(
            m.spike(leaky(scaled(x) * gain + h * torch.from_numpy(array) + offset))
        )

    cell = Lambda(step, key="a", spike=Surrogate.apply)
    return cell, types.SimpleNamespace(**locals())


CONTENT_CHANGES = {
    "list": lambda it: it.gains.append(0.5),
    "computed key": lambda it: it.table["a"].insert(0, 0.5),
    "array": lambda it: it.array.fill(0.5),
    "within a tuple": lambda it: it.nested[0].update(gain=0.5),
    "object in an object": lambda it: setattr(it.options.inner, "gain", 0.5),
    "hidden class attribute": lambda it: setattr(it.options, "gain", 0.5),
    "new attribute": lambda it: setattr(it.options, "absent", 0.5),
    "function in an object": lambda it: setattr(it.options, "squash", torch.sigmoid),
    "read by a method": lambda it: setattr(it.options, "hidden", 0.5),
    "slot": lambda it: setattr(it.slotted, "gain", 0.5),
    "layer": lambda it: setattr(it.leaky, "negative_slope", 0.5),
    "partial": lambda it: it.scaled.keywords.update(other=0.5),
    "module": lambda it: it.module.gains.insert(0, 0.5),
    "default": lambda it: it.default.insert(0, 0.5),
    "tensor": lambda it: it.offset.fill_(0.5),
    "read by a backward": lambda it: setattr(it.Surrogate, "slope", 0.5),
}


def _with_gradient(run, x=X):
    y = run(x := x.clone().requires_grad_(), H)[0]
    return torch.cat([y, *torch.autograd.grad(y.sum(), x)])


@pytest.mark.parametrize("change", CONTENT_CHANGES)
def test_a_change_within_an_object_that_its_code_reads_is_seen(change):
    cell, objects = _reads_contents()
    layer = Scan(cell, strict=True)
    *_, before = [_with_gradient(layer) for _ in range(3)]
    CONTENT_CHANGES[change](objects)
    assert_close(after := _with_gradient(layer), _with_gradient(functools.partial(plain, cell)))
    assert not torch.allclose(after, before)


def test_a_parameter_in_a_closure_gets_its_gradient():
    w, linear = torch.randn(3, requires_grad=True), nn.Linear(3, 3)
    cell = Lambda(lambda m, x, h: torch.tanh(x * w + linear(h)))
    ys = Scan(cell, strict=True)(X, H)[0], plain(cell, X, H)[0]
    assert_close(*[torch.autograd.grad(y.sum(), [w, linear.weight]) for y in ys])


def test_a_number_that_changes_at_every_call_needs_no_new_plan(plans):
    layer = Scan(Lambda(lambda m, x, h: x + h * m.heat - m.count), strict=True)
    for layer.cell.count in range(5):
        layer.cell.heat = 0.9**layer.cell.count + 0.01
        agrees(layer)
    assert len(plans) <= 1


def test_new_plans_at_every_call_are_warned_of_once():
    layer = Scan(Lambda(lambda m, x, h: F.leaky_relu(x + h, m.leak), leak=1.0), strict=True)
    with pytest.warns(UserWarning, match="plans Lambda anew at every call") as seen:
        for _ in range(10):
            layer.cell.leak *= 0.9
            layer(X, H)
    assert [each.filename for each in seen] == [__file__]


def test_new_code_the_environment_and_a_parameters_attribute_are_seen(monkeypatch):
    def step(m, x, h):
        return x + h * getattr(m.w, "fast", m.w) * float(os.environ.get("CELL_LEAK", "0.5"))

    layer = Scan(Lambda(step, w=(3,)), strict=True)
    for change in (
        lambda: None,
        lambda: monkeypatch.setenv("CELL_LEAK", "0.9"),
        lambda: setattr(layer.cell.w, "fast", -layer.cell.w),
        lambda: setattr(step, "__code__", (lambda m, x, h: x - h).__code__),
    ):
        change()
        agrees(layer)


FIRST = torch.ones(2, 3, requires_grad=True)
FIRST.note = 0.5
BY_IDENTITY = {
    "also read directly": lambda x, h: x + h / 2 + FIRST,
    "asked for": lambda x, h: x + h * (0.5 if h is FIRST else -0.5),
    "looked up": lambda x, h: x + h * {FIRST: 0.5}.get(h, -0.5),
    "its attribute": lambda x, h: x + h * getattr(h, "note", -0.5),
    "its need": lambda x, h: x + h * (0.5 if h.requires_grad else -0.5) * FIRST,
}


@pytest.mark.parametrize("name", BY_IDENTITY)
def test_a_step_may_tell_its_first_state_from_later_ones(name, monkeypatch):
    if name != "its attribute":
        monkeypatch.delattr(FIRST, "note")
    step = lambda x, h: (h, BY_IDENTITY[name](x, h))  # noqa: E731
    first = H if name == "its need" else FIRST
    like_the_loop(lambda scan: scan(step, X, first), [FIRST])


def _by_a_function(make):
    return functools.cache(make)


def _by_a_property(make):
    holder = type("Holder", (), {"value": property(functools.cache(lambda _: make()))})()
    return lambda: holder.value


def _by_a_defaultdict(make):
    table = collections.defaultdict(make)
    return lambda: table["key"]


@pytest.mark.parametrize("cached", [_by_a_function, _by_a_property, _by_a_defaultdict])
def test_what_a_compiled_cache_keeps_is_made_once_and_for_real(cached):
    def program(scan):
        gain = cached(lambda: torch.rand(3))
        return scan(lambda x, h: (h, x + h * gain()), X, H), gain()

    for _ in range(4):
        like_the_loop(program)


def test_cached_parametrizations_are_computed_once():
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))

    def program(scan):
        with nn.utils.parametrize.cached():
            return scan(lambda x, h: (h, linear(x + h).tanh()), X, H), linear.weight.square()

    like_the_loop(program, [*linear.parameters()])


def test_the_cell_and_the_options_may_be_replaced():
    layer = Scan(nn.GRUCell(3, 3), strict=True)
    agrees(layer)
    layer.cell, layer.reverse = nn.RNNCell(3, 3), True
    check(layer.cell, X, H, layer=layer)


BY_BATCH_SIZE = {
    "branch": lambda m, x, h: torch.tanh(x + h) if x.shape[0] > 16 else torch.tanh(x - h),
    "converted": lambda m, x, h: x + h * (int(x.size(0)) == 1),
    "divided": lambda m, x, h: x + h * (x.size(0) / 2 > 8),
    "shifted": lambda m, x, h: x + h * (x.size(0) - 1 > 0),
    "odd": lambda m, x, h: x + h * (x.size(0) % 2),
    "in a set": lambda m, x, h: x + h * (x.size(0) in {1, 2}),
    "cut": lambda m, x, h: torch.cat([(x + h)[:16], x[16:]]),
    "cut in place": lambda m, x, h: ((new := x + h).T[..., :16].neg_(), new)[1],
    "split": lambda m, x, h: torch.cat([i * part for i, part in enumerate(h.split(16))]) + x,
    "length": lambda m, x, h: torch.tanh(x + h) if len(x) != 2 else torch.tanh(x - h),
    "scale": lambda m, x, h: torch.tanh(x + h * x.size(0) ** -0.5),
    "squeeze": lambda m, x, h: torch.tanh(x + h * (x + h).squeeze().dim()),
    "places": lambda m, x, h: torch.tanh(x + h * torch.arange(x.size(0))[:, None] / 9),
}


@pytest.mark.parametrize("name", BY_BATCH_SIZE)
def test_a_cell_may_depend_on_the_batch_size(name):
    layer = Scan(Lambda(BY_BATCH_SIZE[name]), strict=True)
    for rows in 3, 1, 2, 17:
        agrees(layer, torch.randn(3, rows, 3), torch.randn(rows, 3))


def test_a_tensor_that_is_set_before_each_call_is_read_and_differentiated():
    """A mask for each row, as in variational dropout, and a weight that is computed outside."""
    cell = Lambda(lambda m, x, h: torch.tanh(x + (h * m.mask) @ m.scaled + m.w[0]), w=(3, 3))
    layer = Scan(cell, strict=True)
    for _ in range(2):
        cell.mask, found = torch.rand(2, 3), []
        for run in layer, lambda x, h: plain(cell, x, h):
            cell.scaled = cell.w.tanh()
            found.append(torch.autograd.grad(run(X, H)[0].sum(), cell.w))
            cell.unread = cell.scaled * 2  # its graph has just been freed
        assert_close(*found)


def test_a_hook_on_a_parameter_runs_once():
    cell, calls = nn.RNNCell(3, 3), []
    cell.weight_hh.register_hook(lambda slope: calls.append(None) or 2 * slope)
    ours = torch.autograd.grad(Scan(cell, strict=True)(X, H)[0].sum(), cell.weight_hh)
    assert len(calls) == 1
    assert_close(ours, torch.autograd.grad(plain(cell, X, H)[0].sum(), cell.weight_hh))


def test_a_first_call_that_fails_spoils_no_later_one():
    layer = Scan(Lambda(lambda m, x, h: m.table(x) + h, table=nn.Embedding(5, 3)), strict=True)
    tokens = torch.tensor([[9, 1], [9, 2]])
    with pytest.raises(IndexError):
        layer(tokens, H)
    assert torch.equal(layer(tokens, H, [0, 2])[1][0], H[0])


def test_a_scan_may_be_part_of_a_cell():
    step = lambda m, x, h: m.inner(torch.stack([x, -x]), h)[1]  # noqa: E731
    layer = Scan(Lambda(step, inner=Scan(nn.RNNCell(3, 3), strict=True)), strict=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        agrees(layer)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, slope):
        return -slope


def _tuned(it, x, h):
    h = it.twist(torch.tanh(x @ it.w + h * it.gain + it.other).max(0 * it.w[0]))
    return (h, F.dropout(h, it.chance)), h


REPEATED_CHANGES = {
    "values": lambda it: setattr(it, "w", -it.w),
    "another tensor": lambda it: setattr(it, "other", torch.ones(3)),
    "another shape": lambda it: setattr(it, "other", torch.ones(2, 1)),
    "another type": lambda it: setattr(it, "other", torch.ones(3, dtype=torch.long)),
    "a shared tensor": lambda it: setattr(it, "other", H),
    "a gradient": lambda it: setattr(it, "other", it.w[0]),
    "a number": lambda it: setattr(it, "gain", -0.5),
    "an option": lambda it: setattr(it, "chance", 0.0),
    "a further call": lambda it: setattr(it, "twist", torch.neg),
    "a custom function": lambda it: setattr(it, "twist", Reversed.apply),
    "a value read": lambda it: setattr(it, "twist", lambda h: h * it.w.sum().item()),
    "a side effect": lambda it: setattr(it, "twist", lambda h: it.log.append(1) or h),
    "a write": lambda it: vars(it).update(
        other=torch.zeros(3), twist=lambda h: h + it.other.add_(1)
    ),
}


@pytest.mark.filterwarnings("ignore:scan runs")
@pytest.mark.parametrize("change", REPEATED_CHANGES)
def test_repeated_shapes_run_no_operator_in_pytorch_and_yet_show_any_change(change, monkeypatch):
    w, records = torch.randn(3, 3, requires_grad=True), []

    def program(scan):
        it = types.SimpleNamespace(w=w * 1, gain=0.5, other=torch.zeros(3), chance=0.5, log=[])
        it.twist, step = (lambda h: h), functools.partial(_tuned, it)
        found = [scan(step, X, H) for _ in range(2)]
        records.clear()
        found += [scan(step, X[1:], H)]
        assert not records
        REPEATED_CHANGES[change](it)
        return found, [scan(step, X, H) for _ in range(4)], len(it.log), it.other

    record = Recorder.record
    monkeypatch.setattr(Recorder, "record", lambda *args: records.append(1) or record(*args))
    monkeypatch.setattr(reports, "_histories", {})
    like_the_loop(program, [w], strict=False)
