"""Cells that draw random numbers get those of the Python loop, from the same seed."""

import copy

import pytest
import torch
from scanning import Lambda, assert_close
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rnnprim.torch import Scan

pytestmark = pytest.mark.filterwarnings("ignore:Scan runs .* has a hook")

NOISES = {
    "dropout": lambda new, h: F.dropout(new, 0.3) + F.dropout(h[:, :3], 0.5).repeat(1, 2),
    "zoneout": lambda new, h: torch.lerp(new, h, h.new_empty(h.shape).bernoulli_(0.2)),
    "choice": lambda new, h: torch.where(torch.rand(h.size(0), 1) < 0.5, new, h),
    "gaussian": lambda new, h: new + h.sigmoid() * torch.randn_like(h) + torch.randn(h.shape),
    "spikes": lambda new, h: new * torch.bernoulli(h.sigmoid()),
    "gumbel": lambda new, h: F.gumbel_softmax(new, hard=True) + h / 2,
    "uniform": lambda new, h: new + torch.empty_like(h).uniform_(-1, 2) * torch.rand_like(h),
}


def both(noise, **options):
    """The same cell in the engine, and in the Python loop, to which a hook sends it."""
    cell = Lambda(lambda m, x, h: NOISES[noise](m.gru(x, h), h), gru=nn.GRUCell(4, 6))
    twin = copy.deepcopy(cell)
    twin.register_forward_hook(lambda *_: None)
    return Scan(cell, strict=True, **options), Scan(twin, **options)


def outcome(layer, x, run=None, order=1, **masks):
    """With the next random number, which shows that no more and no fewer were drawn."""
    torch.manual_seed(1)
    y, last = (layer if run is None else run)(
        x, torch.randn(x.shape[not layer.batch_first], 6), **masks
    )
    found = y, last
    for left in reversed(range(order)):
        loss = sum(part.square().sum() for part in found)
        found = torch.autograd.grad(loss, [x, *layer.parameters()], create_graph=left > 0)
    return y, last, found, torch.rand(1)


@pytest.mark.parametrize("noise", NOISES)
def test_results_and_gradients_are_the_loops(noise):
    layers = both(noise)
    for rows in 5, 1:
        x = torch.randn(4, rows, 4, requires_grad=True)
        assert_close(*(outcome(layer, x) for layer in layers))


def test_noise_follows_the_direction_the_layout_and_the_masks():
    x, masks = torch.randn(3, 5, 4, requires_grad=True), {"reset": torch.rand(3, 5) < 0.3}
    layers = both("dropout", reverse=True, batch_first=True)
    assert_close(*(outcome(layer, x, lengths=[2, 4, 0], **masks) for layer in layers))


def test_a_second_derivative_and_a_checkpoint_see_the_same_noise():
    x, (native, loop) = torch.randn(4, 3, 4, requires_grad=True), both("dropout")
    assert_close(outcome(native, x, order=2), outcome(loop, x, order=2), 1e-4)
    saving = lambda *given: checkpoint(native, *given, use_reentrant=False)  # noqa: E731
    assert_close(outcome(native, x, saving), outcome(loop, x))


@pytest.mark.recent
def test_a_compiled_call_draws_the_same_noise():
    x, (native, loop) = torch.randn(4, 3, 4, requires_grad=True), both("zoneout")
    assert_close(outcome(native, x, torch.compile(native, backend="eager")), outcome(loop, x))
