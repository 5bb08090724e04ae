"""Cells that draw random numbers get those of the Python loop, from the same seed."""

import copy

import pytest
import torch
from scanning import Lambda, assert_close, like_the_loop, with_a_side_effect
from torch import distributions, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rnnprim.torch import Scan, scan

pytestmark = pytest.mark.filterwarnings("ignore:Scan runs .* has a side effect")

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
    """The same cell in the engine, and in the Python loop, to which a side effect sends it."""
    cell = Lambda(lambda m, x, h: NOISES[noise](m.gru(x, h), h), gru=nn.GRUCell(4, 6))
    twin = with_a_side_effect(copy.deepcopy(cell))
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


OWN = torch.Generator()
DRAWS = {
    "shared by the rows": lambda h: torch.rand(5) + torch.randn(()),
    "turned": lambda h: F.dropout(h.T, 0.4).T + torch.randn_like(h.T).T,
    "integers": lambda h: torch.randint(2, 9, h.shape) + torch.randint_like(h, 4),
    "own generator": lambda h: torch.rand(h.shape, generator=OWN) + torch.rand(h.shape),
    "normal": lambda h: (
        torch.normal(h, h.exp()) + torch.normal(h, 2.0) + torch.normal(1.0, 2, (5,))
    ),
    "bernoulli": lambda h: (
        torch.bernoulli(h.detach(), 0.3) + torch.empty(3, 5).bernoulli_(h[0].sigmoid())
    ),
    "multinomial": lambda h: h.exp().multinomial(1) + h.exp().multinomial(5),
    "Normal": lambda h: (d := distributions.Normal(h, h.exp())).log_prob(d.sample()) + d.rsample(),
    "Categorical": lambda h: (
        (d := distributions.Categorical(logits=h)).log_prob(d.sample())[:, None]
        + d.entropy()[:, None]
    ),
    "OneHot": lambda h: distributions.OneHotCategoricalStraightThrough(h.softmax(1)).rsample(),
    "Bernoulli": lambda h: (d := distributions.Bernoulli(logits=h)).log_prob(d.sample()),
    "Uniform": lambda h: distributions.Uniform(h, h + 2).rsample(),
    "Laplace": lambda h: (
        distributions.Laplace(h, 0.5).rsample() * distributions.Exponential(h.exp()).rsample()
    ),
    "Gumbel": lambda h: distributions.Gumbel(h, 0.5).rsample(),
    "Relaxed": lambda h: distributions.RelaxedOneHotCategorical(
        torch.tensor(0.7), logits=h
    ).rsample(),
    "Independent": lambda h: distributions.kl_divergence(
        *(distributions.Independent(distributions.Normal(m, h.exp()), 1) for m in (h, -h))
    )[:, None],
    "Tanh": lambda h: (
        d := distributions.TransformedDistribution(
            distributions.Normal(h, 0.3), distributions.TanhTransform(cache_size=1)
        )
    ).log_prob(d.rsample()),
    "Multivariate": lambda h: (
        d := distributions.MultivariateNormal(h, h[..., None] * h[:, None] + torch.eye(5))
    ).log_prob(d.rsample() / 2)[:, None],
}


@pytest.mark.parametrize("name", DRAWS)
def test_any_draw_has_the_loops_numbers(name, monkeypatch):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)  # compiling clears it
    x, h = torch.randn(6, 3, 5, requires_grad=True), torch.randn(3, 5).tanh()

    def step(x, h):
        h = torch.tanh(x + DRAWS[name](h) / 4)
        return h, h

    like_the_loop(
        lambda scan: OWN.manual_seed(2) and (scan(step, x, h), torch.rand(1, generator=OWN)), [x]
    )


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (
            lambda x: distributions.Normal(0 * x, x, validate_args=True).rsample(),
            ValueError,
            "parameter scale",
        ),
        (lambda x: x.multinomial(1), RuntimeError, "probability tensor"),
        (lambda x: torch.bernoulli(x), RuntimeError, "p_in >= 0"),
    ],
)
def test_a_check_that_fails_at_a_late_step_raises_pytorchs_error(draw, error, message):
    x = torch.rand(9, 2, 3) / 2 + 0.1
    step = lambda x, h: (draw(x), h + 1)  # noqa: E731
    like_the_loop(lambda run: run(step, x, torch.zeros(2)))
    x[7, 1, 0] = -1
    with pytest.raises(error, match=message):
        scan(step, x, torch.zeros(2), strict=True)


@pytest.mark.parametrize("width", [3, 16, 20])
@pytest.mark.parametrize("method", ["normal_", "uniform_", "exponential_", "bernoulli_"])
def test_draws_of_one_kind_have_the_loops_numbers_at_any_width(method, width):
    def step(_, h):
        first, second = (getattr(torch.empty(rows, width), method)(0.5) for rows in (1, 3))
        return first + second, h + 1

    for _ in range(2):
        like_the_loop(lambda scan: scan(step, None, torch.zeros(1), steps=9))
