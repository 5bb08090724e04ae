"""Cells, and layers that are called one step at a time, in inference and in training."""

import copy
import itertools
import subprocess
import sys
import threading

import pytest
import torch
from cases import error, same_bits
from modules import CELLS, KINDS, in_rnnprim, outcome, pair, tensors, unrolled
from torch import nn
from torch.utils.checkpoint import checkpoint

import rnnprim.torch as drop_in

each = pytest.mark.parametrize


def frames_for(module, rows, count=3):
    """(frames, first state). `rows` is None for unbatched calls."""
    torch.manual_seed(1)
    batch = () if rows is None else (rows,)
    if isinstance(module, nn.RNNCellBase):
        frame = state = batch
    else:
        frame, state = (
            (*batch, 1) if module.batch_first else (1, *batch),
            (module.num_layers, *batch),
        )
    h, c = torch.randn(2, *state, module.hidden_size)
    is_lstm = isinstance(module, nn.LSTM | nn.LSTMCell)
    return torch.randn(count, *frame, module.input_size), (h, c) if is_lstm else h


def stepped(module, frames, state):
    return outcome(module, frames, state, lambda x, h: unrolled(module, x, h))


def variants(kind):
    """Narrow ones, and one wide enough for each of the other ways to multiply."""
    extra = {} if kind in CELLS else {"num_layers": 2, "batch_first": True}
    relu = {"nonlinearity": "relu"} if kind.startswith("RNN") else {}
    yield pair(kind, 5, 7)
    yield pair(kind, 19, 33, bias=False, **extra, **relu)
    yield pair(kind, 160, 168, **extra)


@each("kind", [*CELLS, *KINDS])
def test_training_step_by_step_matches_torch_in_float64(kind, isa):
    for (ours, theirs), rows in itertools.product(variants(kind), [None, 1, 18]):
        frames, state = frames_for(ours, rows)
        state = None if rows == 1 else state
        expected = stepped(copy.deepcopy(theirs).double(), frames, state)
        assert error(stepped(ours, frames, state), expected) < 2e-5 and in_rnnprim(ours)


@each("frozen", [False, True])
@each("kind", [*CELLS, *KINDS])
def test_inference_frame_by_frame_matches_torch(kind, frozen, isa):
    for (ours, theirs), rows in itertools.product(variants(kind), [None, 1, 18]):
        drop_in.accelerate(ours, frozen=frozen)
        frames, state = frames_for(ours, rows)
        with torch.inference_mode():
            results = [unrolled(m, frames, None if rows == 1 else state) for m in (ours, theirs)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
        assert in_rnnprim(ours)


def test_frozen_frames_have_the_bits_of_one_call():
    layer, x = drop_in.accelerate(nn.LSTM(5, 19, 2), frozen=True), torch.randn(6, 3, 5)
    with torch.no_grad():
        y, state = unrolled(layer, x[:, None])
        assert same_bits(tensors([y[:, 0], state]), tensors(layer(x)))


def test_more_rows_than_a_ledger_holds_add_up():
    ours, theirs = pair("GRUCell", 5, 7)
    for rows, count in (100, 7), (300, 2):
        given = frames_for(ours, rows, count)
        assert error(stepped(ours, *given), stepped(theirs, *given)) < 2e-5


def loss_of(cell, frames):
    return unrolled(cell, frames)[0].square().sum()


def passes_over_one_graph(cell, frames):
    """The first asks for no weight's gradient, and must leave nothing behind for the others."""
    loss = loss_of(cell, frames)
    found = torch.autograd.grad(loss, frames, retain_graph=True)
    found += torch.autograd.grad(loss, cell.weight_hh, retain_graph=True)
    loss.backward(retain_graph=True)
    loss.backward(inputs=[cell.bias_ih])
    return found


def graphs_that_overlap(cell, frames):
    first, second = loss_of(cell, frames), loss_of(cell, frames[1:])
    second.backward()
    found = cell.weight_ih.grad.clone()
    first.backward()
    loss_of(cell, -frames).backward()
    return found


def hooks_on_a_weight(cell, frames):
    seen = []
    cell.weight_hh.register_hook(lambda gradient: seen.append(gradient) or 2 * gradient)
    cell.bias_hh.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    loss_of(cell, frames).backward()
    return sorted(seen, key=torch.numel)


def checkpoints(cell, frames):
    for reentrant in False, True:
        state = cell(frames[0])
        for frame in frames:
            state = checkpoint(lambda x, *s: cell(x, s), frame, *state, use_reentrant=reentrant)
        state[0].sum().backward()


def a_write_through_data_between_steps(cell, frames):
    state = cell(frames[0])
    cell.bias_ih.data += 1
    cell(frames[1], state)[0].sum().backward()


def a_weight_that_changes_its_role(cell, frames):
    state = cell(frames[0])
    cell.weight_ih = nn.Parameter(cell.weight_ih.detach())
    state = cell(frames[1], state)
    cell.bias_hh.requires_grad_(False)
    state = cell(frames[2], state)
    cell.bias_hh.requires_grad_(True)
    cell(frames[0], state)[1].sum().backward()


def updates_while_an_old_graph_lives(cell, frames):
    losses = []
    for _ in range(3):
        losses.append(loss_of(cell, frames))
        losses[-1].backward()
        torch.optim.SGD(cell.parameters(), 0.01).step()
    cell.double().float()
    return torch.autograd.grad(loss_of(cell, frames), cell.weight_hh)


def a_pass_that_fails_half_way(cell, frames):
    failures, state = [ZeroDivisionError()], cell(frames[0])

    def fail_once(_):
        if failures:
            raise failures.pop()

    state[0].register_hook(fail_once)
    loss = cell(frames[1], state)[0].sum()
    with pytest.raises(ZeroDivisionError):
        torch.autograd.grad(loss, cell.weight_ih, retain_graph=True)
    loss.backward()


def a_second_derivative(cell, frames):
    slopes = torch.autograd.grad(loss_of(cell, frames), [frames, cell.weight_hh], create_graph=True)
    sum(slope.square().sum() for slope in slopes).backward()
    return slopes


def tied_and_computed_weights(cell, frames):
    cell.weight_hh = cell.weight_ih
    nn.utils.parametrizations.spectral_norm(cell, "bias_hh")
    loss_of(cell, frames).backward()
    with nn.utils.parametrize.cached():
        loss_of(cell, frames).backward()


def passes_on_two_threads(cell, frames):
    losses, found = [loss_of(cell, sign * frames) for sign in (1, -1)], [None, None]

    def differentiate(k):
        found[k] = torch.autograd.grad(losses[k], cell.weight_hh)

    threads = [threading.Thread(target=differentiate, args=[k]) for k in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    return found


@each(
    "program",
    [
        *(passes_over_one_graph, graphs_that_overlap, hooks_on_a_weight, checkpoints),
        *(a_write_through_data_between_steps, a_weight_that_changes_its_role),
        *(updates_while_an_old_graph_lives, a_pass_that_fails_half_way, a_second_derivative),
        *(tied_and_computed_weights, passes_on_two_threads),
    ],
)
def test_weight_gradients_that_wait_for_the_last_step_are_torchs(program):
    results = []
    for cell in (cells := pair("LSTMCell", 7, 7)):
        frames = frames_for(cell, 4)[0].requires_grad_()
        found = tensors(program(cell, frames))
        results.append([found, frames.grad, [weight.grad for weight in cell.parameters()]])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    assert in_rnnprim(cells[0])


def test_a_weight_changed_in_place_before_backward_raises():
    cell = drop_in.GRUCell(5, 7)
    loss = loss_of(cell, frames_for(cell, 2)[0])
    with torch.no_grad():
        cell.weight_hh.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_strided_frames_and_gradients_without_memory():
    results = []
    for cell in pair("GRUCell", 5, 7):
        cell.weight_hh.data = cell.weight_hh.data.T.contiguous().T
        x, h = torch.arange(30.0).sin().view(5, 6).T[::2], torch.ones(7).expand(3, 7)
        (cell(x, h).sum() + cell(x, h).sgn().sum()).backward()
        with torch.no_grad():
            results.append([cell(x, h), cell(x, h), *(w.grad for w in cell.parameters())])
    torch.testing.assert_close(*results)


@each("mode", [torch.no_grad, torch.enable_grad])
@each("kind", ["LSTMCell", "GRUCell", "LSTM", "GRU"])
def test_a_wrong_argument_after_a_right_call_meets_torchs_code(kind, mode):
    def attempt(module, x, h):
        try:
            with mode():
                return [t.tolist() for t in tensors(module(x, (h, h) if "LSTM" in kind else h))]
        except (RuntimeError, ValueError, AttributeError) as caught:
            return type(caught), str(caught)

    ours, theirs = pair(kind, 5, 7)
    (x, *_), state = frames_for(ours, 3)
    h = tensors(state)[0]
    wrong_xs = x[..., 1:], x[None], x[0], x.long(), x.bfloat16(), x.to_sparse(), x.numpy()
    wrong_hs = h[..., 1:], h[..., 1:, :], h[..., :1, :], h[None], h[0], h.double(), h.numpy()
    for arguments in [*((wrong, h) for wrong in wrong_xs), *((x, wrong) for wrong in wrong_hs)]:
        assert isinstance(attempt(ours, x, h), list) and in_rnnprim(ours)
        assert attempt(ours, *arguments) == attempt(theirs, *arguments)


def test_options_that_change_between_calls_are_followed():
    layers, cells, x = pair("GRU", 5, 7), pair("RNNCell", 5, 7), torch.randn(1, 3, 5)
    with torch.no_grad():
        for batch_first, nonlinearity in [(False, "tanh")] * 2 + [(True, "relu")] * 2:
            for layer, cell in zip(layers, cells, strict=True):
                layer.batch_first, cell.nonlinearity = batch_first, nonlinearity
            torch.testing.assert_close(
                *([m(x), c(x[0])] for m, c in zip(layers, cells, strict=True))
            )


def test_a_default_device_leaves_calls_in_rnnprim():
    ours, theirs = pair("GRUCell", 5, 7)
    with torch.device("cpu"):
        given = frames_for(ours, 2)
        assert error(stepped(ours, *given), stepped(theirs, *given)) < 2e-5 and in_rnnprim(ours)


WITHOUT_EXCHANGE = """
import torch
torch.Tensor.__dlpack_c_exchange_api__ = None
import rnnprim.torch
cell, x = torch.nn.GRUCell(5, 7), torch.randn(5, 3).T
expected = cell(x)
torch.testing.assert_close(rnnprim.torch.accelerate(cell)(x), expected)
assert rnnprim.torch.report(cell)[0].in_rnnprim
"""


@pytest.mark.slow
def test_tensors_are_read_through_capsules_where_torch_has_nothing_quicker():
    subprocess.run([sys.executable, "-c", WITHOUT_EXCHANGE], check=True)
