"""`Scan(cell, frozen=True)`."""

import copy
import sys

import pytest
import torch
from scanning import CELLS, H, Lambda, X, agrees, assert_close, check, pieces
from torch import nn

from rnnprim.torch import Scan, report


def test_it_runs_none_of_the_cells_python_once_it_has_seen_the_batch_size(plans):
    cell, codes = CELLS["LSTM"](6), []
    layer = Scan(cell, strict=True, frozen=True)
    for rows in 3, 5:
        agrees(layer, torch.randn(7, rows, 6), cell.first_state(rows))
    x, state, before = torch.randn(9, 3, 6), cell.first_state(3), sys.getprofile()
    sys.setprofile(lambda frame, *_: codes.append(frame.f_code))
    try:
        with torch.no_grad():
            found = layer(x, state)
    finally:
        sys.setprofile(before)
    assert type(cell).forward.__code__ not in codes and len(plans) == 1
    assert_close(found, pieces(cell, x, state))
    assert report(layer)[0].in_rnnprim and "frozen=True" in repr(copy.deepcopy(layer))


def _train(cell, **options):
    for parameter in cell.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(cell.parameters(), 0.1, **options).step()


CHANGES = {
    "in place": lambda cell: cell.linear.weight.detach().mul_(2),
    "loaded": lambda cell: cell.linear.load_state_dict(nn.Linear(3, 3).state_dict()),
    "new parameter": lambda cell: setattr(cell.linear, "bias", nn.Parameter(torch.ones(3))),
    "new data": lambda cell: setattr(cell.linear.bias, "data", torch.ones(3)),
    "optimizer": _train,
    "fused optimizer": lambda cell: _train(cell, fused=True),
    "attribute": lambda cell: setattr(cell, "gain", 2.0),
    "held tensor": lambda cell: setattr(cell, "shift", torch.ones(2, 3)),
    "mode": lambda cell: cell.eval(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_notices_what_a_frozen_layer_does(change):
    step = lambda m, x, h: torch.tanh(x + m.gain * m.linear(h) + m.shift + m.training)  # noqa: E731
    layer = Scan(Lambda(step, linear=nn.Linear(3, 3), gain=0.5, shift=0 * H), frozen=True)
    for _ in range(2):
        agrees(layer)
    CHANGES[change](layer.cell)
    for _ in range(2):
        agrees(layer)


def test_it_takes_masks_and_can_still_be_differentiated():
    cell = nn.GRUCell(3, 3)
    layer = Scan(cell, strict=True, frozen=True, reverse=True)
    for lengths in None, [4, 1], [0, 3]:
        check(cell, X, H, layer=layer, lengths=lengths)


def test_it_draws_new_noise_in_each_call():
    cell, found = Lambda(lambda m, x, h: x + h * torch.rand_like(h)), []
    for layer in Scan(cell, frozen=True), Scan(cell):
        torch.manual_seed(1)
        found.append([layer(X, H) for _ in range(3)])
    assert_close(*found)
