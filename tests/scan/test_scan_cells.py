"""Published cells, and the arguments of a call."""

from collections import namedtuple

import pytest
import torch
from scanning import CELLS, Lambda, assert_close, check, pieces, with_a_side_effect
from torch import nn

import rnnprim
from rnnprim.torch import Scan

WIDTH = 10
LENGTHS = [3, 7, 0, 5]
RESET = torch.zeros(7, 4, dtype=torch.bool)
RESET[[0, 2, 3, 4, 6, 5, 0], [0, 0, 0, 1, 1, 3, 2]] = True
MASKS = {
    "lengths": {"lengths": LENGTHS},
    "reset": {"reset": RESET},
    "both": {"lengths": torch.tensor(LENGTHS), "reset": RESET},
}


def example(name, steps=7, rows=4):
    cell = CELLS[name](WIDTH)
    return cell, torch.randn(steps, rows, WIDTH), cell.first_state(rows)


def either_way(cell, native, **options):
    """A layer that runs in the engine, or else one that a side effect sends to the Python loop."""
    return Scan(cell if native else with_a_side_effect(cell), strict=native, **options)


both_ways = pytest.mark.parametrize("native", [True, False], ids=["engine", "loop"])
pytestmark = pytest.mark.filterwarnings("ignore:Scan runs .* has a side effect")


@pytest.mark.parametrize("name", CELLS)
def test_a_published_cell_has_the_loops_results_and_gradients(name):
    check(*example(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", CELLS)
def test_a_published_cell_runs_in_chunks_on_every_isa(name, isa):
    check(*example(name, steps=37, rows=23), tolerance=1e-4)
    check(*example(name, rows=1), reverse=True)


@both_ways
@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("reverse", [False, True])
def test_each_piece_of_each_row_runs_as_if_alone(masks, reverse, native):
    cell, x, state = example("LSTM")
    layer = either_way(cell, native, reverse=reverse, batch_first=masks == "both")
    check(cell, x, state, layer=layer, **MASKS[masks])


@both_ways
@pytest.mark.parametrize("reverse", [False, True])
def test_padding_reaches_no_result_and_no_gradient(reverse, native):
    """Zeros in place of the padding would not do, since this cell divides by x."""
    cell = Lambda(lambda m, x, h: torch.tanh(x / x.norm(dim=1, keepdim=True) @ m.w + h), w=(3, 3))
    x = torch.randn(7, 4, 3)
    x[torch.arange(7)[:, None] >= torch.tensor(LENGTHS)] = torch.nan
    layer = either_way(cell, native, reverse=reverse)
    check(cell, x, torch.randn(4, 3), layer=layer, lengths=LENGTHS)
    check(cell, x * torch.nan, torch.randn(4, 3), layer=layer, lengths=[0] * 4, chosen=[1])


@both_ways
def test_a_nan_stays_in_its_row_and_ends_at_a_reset(native):
    cell, x, state = example("LayerNormGRU")
    clean = pieces(cell, x, state, reset=RESET)
    x[2, 1, 0] = torch.nan
    y, last = either_way(cell, native)(x.requires_grad_(), state, reset=RESET)
    (dx,) = torch.autograd.grad(y[4:].square().sum(), x)
    spoilt = torch.zeros(7, 4, dtype=torch.bool)
    spoilt[2:4, 1] = True
    assert y[spoilt].isnan().all() and dx[4:].isfinite().all()
    assert_close((y[~spoilt], last), (clean[0][~spoilt], clean[1]))


@both_ways
def test_x_y_and_the_state_may_be_nests(native):
    Pair = namedtuple("Pair", "low high")

    def step(m, x, state):
        (h, c), peak = state
        h, c = m.lstm(x[0] * x[1][:, None], (h, c))
        return [h.view(-1, 2, 2), (c.sum(1), x[1])], Pair((h, c), torch.maximum(peak, x[1]))

    cell = Lambda(step, lstm=nn.LSTMCell(3, 4))
    x, state = (
        (torch.randn(5, 2, 3), torch.randn(5, 2)),
        Pair(tuple(torch.randn(2, 2, 4)), torch.randn(2)),
    )
    check(cell, x, state, layer=either_way(cell, native, batch_first=True))


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_an_empty_x_gives_an_empty_y_and_passes_the_state_on(shape):
    cell, x, state = example("Mamba", *shape)
    y, last = Scan(cell, strict=True)(x, state.requires_grad_())
    assert y.shape == x.shape and torch.equal(last, state)
    assert torch.equal(torch.autograd.grad(last.sum(), state)[0], torch.ones_like(state))


@pytest.mark.parametrize("chosen", [[0], [1], [4], [2, 3]])
def test_any_part_of_the_results_may_be_differentiated(chosen):
    check(*example("SLSTM"), chosen=chosen)


def test_a_result_that_the_loss_ignores_gives_no_gradient():
    """The slope of each square root is infinite, and would turn a gradient of zero into NaN."""

    def step(m, x, state):
        h = torch.tanh(x + state[0] @ m.w)
        return (h, (0 * h * m.v).sqrt()), (h, (0 * h + state[1]).sqrt())

    cell = Lambda(step, w=(3, 3), v=(3,))
    x, state = torch.randn(4, 2, 3), (torch.randn(2, 3), torch.zeros(2, 3))
    check(cell, x, state, chosen=[0])(x, state)[0][0].sum().backward()
    assert cell.v.grad is None


def test_frozen_parameters_get_no_gradient():
    cell, x, state = example("MGU")
    layer = check(cell, x, state)
    for frozen in cell.gate.weight, cell.new:
        frozen.requires_grad_(False)
        check(cell, x, state, layer=layer)
    assert not layer.requires_grad_(False)(x, state)[0].requires_grad


def test_any_strides_are_read_and_results_are_dense():
    cell, x, state = example("SRU", 8, 8)
    check(cell, x.transpose(0, 1)[::2, 1::2], state[:1].expand(4, -1))
    assert Scan(cell, batch_first=True)(x, state)[0].is_contiguous()


def test_y_may_be_changed_in_place_before_the_backward_pass():
    cell, x, state = example("LayerNormGRU")
    found = []
    for y, _ in Scan(cell, strict=True)(x, state), pieces(cell, x, state):
        found.append(torch.autograd.grad(y.relu_().square().sum(), [*cell.parameters()]))
    assert_close(*found)


@pytest.mark.parametrize(("name", "vectors"), [("LSTM", 6), ("MinGRU", 3), ("Mamba", 20.2)])
def test_only_states_and_products_are_kept_for_the_backward_pass(name, vectors):
    cell, x, state = example(name, steps=50)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        Scan(cell, strict=True)(x, state)
    stacks = [tensor for tensor in kept if len(tensor) == 50 and tensor is not x]
    assert 0 < sum(tensor.numel() for tensor in stacks) <= vectors * x.numel()


@pytest.mark.parametrize("name", ["LayerNormLSTM", "Mamba"])
def test_bits_do_not_depend_on_the_batch_the_cut_or_the_threads(name):
    cell = CELLS[name](48)
    x, state, layer = torch.randn(40, 9, 48), cell.first_state(9), Scan(cell, strict=True)
    found = []
    for threads in 1, 2:
        rnnprim.set_num_threads(threads)
        y = layer(x, state)[0]
        found.append([y, *torch.autograd.grad(y.square().sum(), [*cell.parameters()])])
    assert all(map(torch.equal, *found))
    row = state[4:5] if name == "Mamba" else tuple(part[4:5] for part in state)
    with torch.no_grad():
        head, row = layer(x[:3, 4:5], row)
        assert torch.equal(torch.cat([head, layer(x[3:, 4:5], row)[0]]), y[:, 4:5])


X, H = torch.zeros(5, 2, 3), torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X.numpy(), H), TypeError, "x has a ndarray; expected a tensor"),
        (((), H), TypeError, "x is empty"),
        ((X, (H, 1)), TypeError, "state has a int"),
        ((X[0, 0], H), ValueError, r"x has shape \(3,\); expected \(steps, batch, ...\)"),
        (((X, X[1:]), H), ValueError, r"x has shape \(4, 2, 3\).* \(5, 2, ...\)"),
        ((X, H[None]), ValueError, r"state has shape \(1, 2, 3\); expected .* \(2, ...\)"),
        ((X, H, [1]), ValueError, r"lengths has shape \(1,\); expected \(2,\)"),
        ((X, H, [1, 6]), ValueError, r"lengths\[1\] is 6; expected 0 to 5"),
        ((X, H, [-1, 2]), ValueError, r"lengths\[0\] is -1"),
        ((X, H, [1.0, 2.0]), TypeError, "lengths is torch.float32; expected integers"),
        ((X, H, None, X[..., 0]), TypeError, "reset is torch.float32; expected booleans"),
        ((X, H, None, X[..., 0].T > 0), ValueError, r"reset has shape \(2, 5\)"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        Scan(nn.GRUCell(3, 3))(*arguments)


def test_a_wrong_cell_or_option_is_named():
    with pytest.raises(TypeError, match=r"cell is a function; expected a torch.nn.Module"):
        Scan(lambda x, h: h)
    with pytest.raises(TypeError, match="reverse"):
        Scan(nn.GRUCell(3, 3), reverse="yes")
    with pytest.raises(ValueError, match=r"result is \(tensor, tensor, tensor\); expected a state"):
        Scan(Lambda(lambda m, x, h: (h, h, h)))(X, H)


@pytest.mark.filterwarnings("error")
def test_the_cells_own_error_comes_through():
    for strict in False, True:
        with pytest.raises(RuntimeError, match="input_size"):
            Scan(nn.GRUCell(4, 3), strict=strict)(X, H)


class Paired(nn.Module):
    """Its result is a pair of tensors either way."""

    def __init__(self, is_state):
        super().__init__()
        self.is_state, self.cell = is_state, nn.LSTMCell(3, 3) if is_state else nn.GRUCell(3, 3)

    def forward(self, x, state):
        new = self.cell(x, state)
        return new if self.is_state else (2 * new, new)


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("kind", ["GRUCell", "LSTMCell", "state", "y and state"])
def test_the_state_may_be_left_out(kind, steps):
    cell = getattr(nn, kind)(3, 3) if kind.endswith("Cell") else Paired(kind == "state")
    layer, x = Scan(cell, strict=True), torch.randn(steps, 2, 3)
    found = layer(x)
    assert rnnprim.torch.report(layer)[0].in_rnnprim
    assert_close(found, layer(x, (H, H.clone()) if kind in ("LSTMCell", "state") else H), 0)
