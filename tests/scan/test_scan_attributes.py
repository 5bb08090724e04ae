"""State that a step keeps in attributes, items and variables, as spiking neurons do."""

import copy
import types

import pytest
import snntorch
import torch
from scanning import assert_close, like_the_loop, loop
from snntorch import surrogate
from torch import nn

from rnnprim.torch import scan

X = torch.randn(7, 3, 4, generator=torch.Generator().manual_seed(0)).requires_grad_()
KEPT = None


class Leaky(nn.Module):
    def __init__(self, first=None):
        super().__init__()
        self.leak, self.potential = nn.Parameter(torch.rand(4)), first

    def forward(self, x, _=None):
        if self.potential is None:
            self.potential = torch.zeros_like(x)
        self.potential = torch.tanh(self.leak * self.potential + x)
        return self.potential * 2, None


def test_an_attribute_is_left_as_the_loop_leaves_it_and_goes_on_in_the_next_call():
    cell = Leaky()

    def program(scan):
        cell.potential = None
        return [(scan(cell, part), cell.potential) for part in (X[:2], X[2:3], X[3:])]

    like_the_loop(program, [X, cell.leak])


def test_the_bits_do_not_depend_on_the_cut():
    whole = Leaky(torch.ones(3, 4))
    cut = copy.deepcopy(whole)
    parts = [scan(cut, part, strict=True)[0] for part in (X[:1], X[1:3], X[3:])]
    assert torch.equal(torch.cat(parts), scan(whole, X, strict=True)[0])


def test_items_variables_and_slots_are_state_too():
    class Slotted:
        __slots__ = ("pair",)

    def program(scan):
        global KEPT
        table, items, box, spy = {"h": X[0]}, [X[1], 0], Slotted(), types.SimpleNamespace()
        last = KEPT = X[2]
        box.pair = X[3], X[3]

        def step(x, h):
            global KEPT
            nonlocal last
            y = table["h"] + items[0] + last + KEPT + box.pair[1]
            table["h"], items[0], last, KEPT = x, table["h"].tanh(), h * x, y / 4
            box.pair, spy.seen = (y / 8, box.pair[0]), y.sum()
            return y, h.cos()

        return scan(step, X, X[4]), table, items, last, KEPT, box.pair, spy.seen

    like_the_loop(program, [X])


@pytest.mark.parametrize("first", [None, torch.ones(3, 4)], ids=["made", "given"])
@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_and_resets_apply_to_attributes(first, reverse):
    cell, reset = Leaky(first), torch.arange(21).view(7, 3) % 5 == 0
    masks = {"lengths": [7, 3, 0], "reset": reset, "reverse": reverse, "strict": True}
    step = lambda x, h: (2 * (h := torch.tanh(cell.leak * h + x)), h)  # noqa: E731
    expected = scan(step, X, torch.zeros(3, 4) if first is None else first, **masks)
    found = scan(cell, X, **masks)[0], cell.potential
    assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad(y.sum() + h.sum(), [X, cell.leak]) for y, h in (found, expected))
    )


NEURONS = {
    "Leaky": lambda **more: snntorch.Leaky(0.9, learn_beta=True, learn_threshold=True, **more),
    "to zero": lambda **more: snntorch.Leaky(
        0.8, reset_mechanism="zero", reset_delay=False, **more
    ),
    "Synaptic": lambda **more: snntorch.Synaptic(
        0.7, 0.8, spike_grad=surrogate.fast_sigmoid(), **more
    ),
    "Lapicque": lambda **more: snntorch.Lapicque(0.6, spike_grad=surrogate.sigmoid(), **more),
    "Alpha": lambda **more: snntorch.Alpha(0.8, 0.6, **more),
    "RLeaky": lambda **more: snntorch.RLeaky(0.9, linear_features=4, **more),
    "SLSTM": lambda **more: snntorch.SLSTM(4, 4, threshold=0.1, **more),
}


@pytest.mark.parametrize("name", NEURONS)
def test_snntorchs_neurons_keep_their_own_state(name):
    model = nn.Sequential(nn.Linear(4, 4), NEURONS[name](init_hidden=True))

    def program(scan):
        model[1].reset_mem()
        spikes, _ = scan(lambda x, _: (model(4 * x), None), X)
        assert 0 < spikes.mean() < 1
        return spikes, model[1].mem

    like_the_loop(program, [X, *model.parameters()])


def test_snntorchs_neurons_take_their_state_as_an_argument():
    neurons = NEURONS["Leaky"]()
    step = lambda x, potential: neurons(2 * x, potential)  # noqa: E731
    like_the_loop(lambda scan: (scan(step, X, neurons.reset_mem()), neurons.mem), [X, neurons.beta])


def test_a_second_derivative_follows_a_custom_function():
    neurons, found = snntorch.Leaky(0.9, init_hidden=True), []
    for run in scan, loop:
        neurons.reset_mem()
        spikes, _ = run(lambda x, _: (neurons(x), None), X, strict=True)
        (slope,) = torch.autograd.grad(spikes.sum(), X, create_graph=True)
        found.append((slope, *torch.autograd.grad(slope.square().sum(), X)))
    assert_close(*found)
