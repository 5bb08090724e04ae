"""Each operator, forward and backward, and seeded random cells made of them."""

import random

import pytest
import torch
from scanning import Lambda, check, like_the_loop
from torch import nn
from torch.nn import functional as F

import rnnprim.torch
from rnnprim.torch import Scan, scan

WIDTH = 6


def written(a, b):
    out = a.new_empty(a.shape[0], WIDTH)
    out[:, :2], out[:, 2:] = a[:, 4:], b[:, :4]
    out[:, 1] *= 2
    out[:, ::2] += b[:, 1::2]
    return out


def aliased(a, b):
    whole = a * b
    half = whole[:, :3]
    whole.add_(1)
    half.mul_(b[:, 3:].detach())
    return whole + half.repeat(1, 2)


class Spike(torch.autograd.Function):
    """A step, with the surrogate gradient of spiking networks."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, slope):
        slope = slope.clone()
        return slope.div_((1 + ctx.saved_tensors[0].abs()) ** 2)


class Both(torch.autograd.Function):
    """It has two results, saves one of them, and takes a number between its tensors."""

    @staticmethod
    def forward(ctx, x, gain, shift):
        ctx.gain, results = gain, ((gain * x).tanh(), x + shift)
        ctx.save_for_backward(results[0])
        return results

    @staticmethod
    def backward(ctx, first, second):
        return first * ctx.gain * (1 - ctx.saved_tensors[0] ** 2) + second, None, second.sum(0)


class Clipped(torch.autograd.Function):
    """Its backward is not linear, so it must not be applied to a sum over the steps."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, slope):
        return slope.clamp(-0.05, 0.05)


def rows_of(a):
    return torch.arange(len(a))


def system(a):
    """Matrices that are far from singular, and whose rows have to change places."""
    return (squares(a).mT @ squares(a) / 8 + torch.eye(3, dtype=a.dtype)).flip(1)


def filled(a, mask):
    a = a.clone()
    a[mask] = 0.25
    return a


def convolved(a, weight, *more, **options):
    return F.pad(F.conv1d(a.view(-1, 2, 3), weight, *more, **options).flatten(1), (0, WIDTH))[
        :, :WIDTH
    ]


def attention(a, b):
    return F.scaled_dot_product_attention(a, b, a)


def squares(a):
    return a.reshape(-1, 2, 3)


# Each maps two tensors (N, WIDTH) to one. `m` has the parameters.
SMOOTH = {
    "arithmetic": lambda m, a, b: (a - 2 * b) / (2 + b * b) + torch.add(-a, 1 - b, alpha=0.5),
    "fused": lambda m, a, b: torch.addcmul(a, a, b, value=0.3) + torch.addcdiv(a, b, a.exp()),
    "lerp": lambda m, a, b: torch.lerp(a, b, 0.7) + torch.lerp(a, b, m.v.sigmoid()),
    "exp": lambda m, a, b: a.exp() - b.expm1() + a.exp2(),
    "log": lambda m, a, b: (1 + a * a).log() + b.square().log1p() - (2 + b.tanh()).log2(),
    "roots": lambda m, a, b: (1 + a * a).sqrt() * (1 + b * b).rsqrt() + a.exp().reciprocal(),
    "powers": lambda m, a, b: a**3 + 2**b + (1 + a * a) ** 0.3 + a.exp() ** b.tanh(),
    "sigmoid": lambda m, a, b: a.sigmoid() * b.tanh() + F.logsigmoid(a),
    "hyperbolic": lambda m, a, b: a.sinh() - b.cosh() + a.erf(),
    "angles": lambda m, a, b: (3 * a).sin() * (5 * b).cos() + (a.tanh() / 2).atanh(),
    "attention": lambda m, a, b: attention(squares(a)[:, None], squares(b)[:, None]).flatten(1),
    "instance norm": lambda m, a, b: F.instance_norm(squares(a), eps=0.1).flatten(1),
    "gelu": lambda m, a, b: F.gelu(a) + F.gelu(b, approximate="tanh"),
    "silu": lambda m, a, b: F.silu(a) + F.mish(b) + F.tanhshrink(a),
    "softplus": lambda m, a, b: F.softplus(a) + F.softplus(b, beta=3) + torch.logaddexp(a, b),
    "glu": lambda m, a, b: F.glu(torch.cat([a, b], -1)),
    "linear": lambda m, a, b: F.linear(a, m.w, m.v) + b @ m.w,
    "addmm": lambda m, a, b: torch.addmm(b, a, m.w, beta=0.5, alpha=2),
    "joined": lambda m, a, b: torch.cat([a, b], 1) @ torch.cat([m.w, m.w.T]),
    "weight first": lambda m, a, b: (m.w @ a.T).T + (m.w @ b[..., None])[..., 0],
    "bilinear": lambda m, a, b: F.bilinear(a, b[:, :2], m.w[..., None] * m.v[:2], m.v),
    "convolution": lambda m, a, b: (
        convolved(a, m.w[:2].view(2, 2, 3), m.v[:2], 2, (3,), 2)
        + convolved(b, m.w[0, :4].view(2, 1, 2), padding=1, groups=2)
        + convolved(b, m.w[:2].view(4, 1, 3), padding="same", groups=2)
    ),
    "low rank": lambda m, a, b: a @ (m.w[:, :2] @ m.w[:2]),
    "weight norm": lambda m, a, b: a @ (m.w * (m.v / m.w.norm(dim=0))),
    "vector": lambda m, a, b: b * (a @ m.v)[:, None] * (m.v @ m.v),
    "heads": lambda m, a, b: torch.einsum(
        "nhi,hij->nhj", squares(a), m.w[:3].view(2, 3, 3)
    ).flatten(1),
    "per row": lambda m, a, b: (squares(a) @ squares(b).mT @ squares(a)).flatten(1),
    "outer": lambda m, a, b: torch.einsum("ni,nj->nij", a, b).tanh().mean(1),
    "sums": lambda m, a, b: a.sum(1, keepdim=True) * b - squares(b).mean((1, 2))[:, None],
    "variance": lambda m, a, b: a / (1 + b.std(-1, keepdim=True)) + a.var(1, False, True),
    "norms": lambda m, a, b: F.normalize(a) + b.norm(dim=1, keepdim=True),
    "cosine": lambda m, a, b: a * F.cosine_similarity(a, b + 2)[:, None],
    "softmax": lambda m, a, b: a.softmax(-1) + squares(b).log_softmax(1).flatten(1),
    "logsumexp": lambda m, a, b: a - b.logsumexp(1, keepdim=True),
    "cumsum": lambda m, a, b: a.softmax(1).cumsum(1) * b,
    "layer norm": lambda m, a, b: F.layer_norm(a, [WIDTH], m.v, m.w[0], eps=0.1),
    "plain norm": lambda m, a, b: F.layer_norm(squares(a), [2, 3], eps=0.1).view(-1, WIDTH),
    "rms norm": lambda m, a, b: F.rms_norm(a, [WIDTH], m.v, eps=0.1),
    "group norm": lambda m, a, b: F.group_norm(a, 2, m.v, m.w[0], eps=0.1),
    "batch norm": lambda m, a, b: F.batch_norm(a, m.fixed, 1 + m.fixed, m.v, m.w[1]),
    "views": lambda m, a, b: squares(a).permute(0, 2, 1).reshape(b.size(0), -1).flip(1),
    "splits": lambda m, a, b: torch.cat([*a.split([1, 3, 2], 1)[:0:-1], b.chunk(6, 1)[4]], 1),
    "stack": lambda m, a, b: torch.stack(a.unbind(1)[::-1], 1) + b[:, 2, None].expand_as(a),
    "strides": lambda m, a, b: torch.stack([a[:, ::2], b[:, 1::2]], -1).flatten(1),
    "roll": lambda m, a, b: a.roll(2, 1) + F.pad(b, (2, -2), value=0.5),
    "repeat": lambda m, a, b: a[:, :2].repeat(1, 3) + b[:, :3].repeat_interleave(2, 1),
    "fixed places": lambda m, a, b: a[:, [5, 0, 0, 2, 1, 3]] * b.index_select(1, m.order),
    "triangle": lambda m, a, b: a @ m.w.tril() + b @ torch.diag(m.v) + m.w.diagonal(),
    "constants": lambda m, a, b: (
        a * torch.arange(WIDTH) / 4 + torch.tensor(0.5) + torch.ones_like(b)
    ),
    "atan": lambda m, a, b: (3 * a).atan() + torch.atan2(a, b + 3) + (b.tanh()).tan(),
    "cumprod": lambda m, a, b: a.cumprod(1) + squares(b).prod(1).repeat(1, 2) + b.sigmoid().log10(),
    "conv2d": lambda m, a, b: (
        F.conv2d(a.view(-1, 1, 2, 3), m.w[0].view(1, 1, 2, 3), m.v[:1], padding="same").flatten(1)
        + F.conv2d(b.view(-1, 2, 3, 1), m.w[:2].view(3, 2, 2, 1), None, (2, 1), (1, 0)).flatten(1)
    ),
    "solve": lambda m, a, b: (
        torch.linalg.solve(system(a), squares(b).mT).flatten(1)
        + torch.linalg.solve(system(b), a[:, :3]).repeat(1, 2)
        + torch.linalg.solve(m.w + 3 * torch.eye(WIDTH, dtype=a.dtype), b, left=False)
    ),
    "inverse": lambda m, a, b: (squares(b) @ torch.linalg.inv(system(a))).flatten(1),
    "cholesky": lambda m, a, b: torch.linalg.solve_triangular(
        torch.linalg.cholesky(system(a).flip(1)), squares(b).mT, upper=False
    ).flatten(1),
    "cholesky solve": lambda m, a, b: torch.cholesky_solve(
        squares(b).mT, torch.linalg.cholesky(system(a).flip(1), upper=True), upper=True
    ).flatten(1),
    "determinants": lambda m, a, b: (
        a * system(b).det()[:, None]
        + b * system(a).flip(2).logdet()[:, None]
        + torch.mul(*torch.linalg.slogdet(system(b)))[:, None]
    ),
    "arcs": lambda m, a, b: (0.9 * a.tanh()).asin() + (0.9 * b.tanh()).acos(),
    "distances": lambda m, a, b: torch.cdist(a, m.w) - torch.cdist(b, m.w + 9, p=1) / 50,
    "average pool": lambda m, a, b: (
        F.avg_pool2d(squares(a), 3, 1, 1, count_include_pad=False).flatten(1)
        + F.avg_pool1d(b, 2).repeat(1, 2)
    ),
    "transposed": lambda m, a, b: (
        F.conv_transpose1d(squares(a), m.w[0].view(2, 1, 3), m.v[:1], 2, 1, 1)[:, 0]
        + F.conv_transpose2d(
            b.view(-1, 2, 1, 3), m.w[:2].view(2, 3, 1, 2), padding=(0, 2), groups=2, dilation=2
        ).flatten(1)
    ),
    "padding": lambda m, a, b: (
        (F.pad(a[:, None, :3], (2, 1), "reflect") + F.pad(b[:, None, :3], (1, 2), "replicate"))[
            :, 0
        ]
        + F.pad(a[:, None, :4], (1, 1), "circular")[:, 0]
    ),
    "windows": lambda m, a, b: a.unfold(1, 2, 2).flatten(1) + torch.diag_embed(b, 1).sum(1)[:, 1:],
    "decomposed": lambda m, a, b: (
        torch.logit(a.sigmoid()) + torch.xlogy(a, b.exp()) + F.softshrink(b, 0.0)
    ),
    "unknown on weights": lambda m, a, b: (
        a @ torch.linalg.matrix_exp(m.w / 4) + b * m.v.exp().lgamma()
    ),
    "written": lambda m, a, b: written(a, b),
    "in place": lambda m, a, b: (a + b).mul_(0.5).sigmoid_().clone().unsqueeze_(1).sum(1),
}
KINKED = {
    "relu": lambda m, a, b: F.relu(a + 1e-3, inplace=True) + F.leaky_relu(b, 0.2) + F.relu6(8 * a),
    "elu": lambda m, a, b: F.elu(a) + F.selu(b) + F.celu(a, 2.0) + F.prelu(b, m.v),
    "hard": lambda m, a, b: F.hardtanh(a) + F.hardsigmoid(4 * b) + F.hardswish(4 * a),
    "shrink": lambda m, a, b: F.softsign(a) + F.threshold(b, 0.1, 0.1),
    "clamp": lambda m, a, b: a.clamp(-0.5, 0.5) + b.clamp(min=0.1) + a.clamp(max=b),
    "extremes": lambda m, a, b: torch.max(a, b) * torch.minimum(a, m.v) + a.abs(),
    "row extremes": lambda m, a, b: a.amax(1, True) + b.max(1, True)[0] * a - b.min(1)[0][:, None],
    "other norms": lambda m, a, b: a * b.norm(1, 1, True) + b.norm(torch.inf, 1, True),
    "choice": lambda m, a, b: torch.where((a > 0) & ~(b <= 0.2) | (a < -1), a, 2 * b),
    "masks": lambda m, a, b: (
        a.masked_fill(b >= 0, 0.5) * ((a != b) + (a > b)) * (a > 0).any(1, True)
    ),
    "rounding": lambda m, a, b: b * (a.floor() + a.round() + a.ceil() + a.sign()) + a % 0.7,
    "one hot": lambda m, a, b: b * (a.argmax(1, True) == torch.arange(WIDTH)),
    "classes": lambda m, a, b: F.one_hot(a.topk(1)[1][:, 0], WIDTH) + b.topk(1, 1, False)[0],
    "filled": lambda m, a, b: filled(a, b > 0) + filled(b, a[:, 0] > 0) + filled(a, (..., m.v > 0)),
    "gather": lambda m, a, b: a * b.gather(1, a.argmin(1, True)),
    "topk": lambda m, a, b: torch.cat(
        [a.topk(5)[0], b.gather(1, a.topk(3, 1, False)[1])[:, 2:]], 1
    ),
    "sort": lambda m, a, b: a.sort(1, True)[0] + b.gather(1, a.argsort(1)),
    "scatter": lambda m, a, b: (
        a.scatter(1, b.topk(2)[1], b[:, :2]) + b.scatter_add(1, (a > 0).long(), a)
    ),
    "tensor indices": lambda m, a, b: (
        squares(a)[rows_of(a), (b[:, 0] > 0).long()].repeat(1, 2)
        + m.w[a.argmax(1)]
        + m.w[b.argmax(1, True), m.order - WIDTH]
    ),
    "indexed write": lambda m, a, b: (
        a.index_put((rows_of(a), b.argmax(1)), b[:, 0]) + b.index_add(1, m.order[:2], a[:, :2])
    ),
    "no gradients": lambda m, a, b: torch.no_grad()(torch.mul)(a, b) + a,
    "two results": lambda m, a, b: torch.mul(*Both.apply(a, 0.5, m.v)) + b,
    "clipped weight": lambda m, a, b: a @ Clipped.apply(m.w) + Clipped.apply(Spike.apply(b)),
    "detach": lambda m, a, b: a * b.detach() + b.data,
    "aliased": lambda m, a, b: aliased(a, b),
    "own gradient": lambda m, a, b: Spike.apply(a) * b,
}


def cell_of(step):
    cell = Lambda(step, w=(WIDTH, WIDTH), v=(WIDTH,))
    cell.register_buffer("fixed", torch.rand(WIDTH))
    cell.register_buffer("order", torch.randperm(WIDTH))
    return cell


@pytest.mark.parametrize("name", SMOOTH | KINKED)
def test_an_operator_has_the_loops_results_and_gradients(name):
    function = (SMOOTH | KINKED)[name]
    cell = cell_of(lambda m, x, h: torch.tanh(function(m, x + h / 2, h - x / 3) / 2))
    layer = Scan(cell, strict=True)
    for rows in 3, 3, 3, 1:  # a repeated shape goes by its transcript
        check(cell, torch.randn(3, rows, WIDTH), torch.randn(rows, WIDTH), layer=layer)


def test_sine_and_cosine_keep_their_error_bound():
    x = torch.cat([torch.linspace(-size, size, 4001) for size in (7, 1e5)])[None, None]
    layer = Scan(Lambda(lambda m, x, h: ((x.sin(), x.cos()), h)), strict=True)
    for ours, exact in zip(layer(x, x[0])[0], (x.double().sin(), x.double().cos()), strict=True):
        assert (ours - exact).abs().max() < 4e-7


def random_cell(seed, table):
    """Each operation reads two earlier values. The last ones are y and the two states."""
    choose = random.Random(seed)
    program = [
        (choose.choice(list(table.values())), n + 2 - choose.randrange(2), choose.randrange(n + 3))
        for n in range(choose.randint(3, 7))
    ]
    y = choose.randrange(1, 4)

    def step(m, x, state):
        values = [x, *state]
        for function, a, b in program:
            values.append(torch.tanh(function(m, values[a], values[b] / 2 + x / 3) / 2))
        return values[-y], (values[-1], values[-2])

    torch.manual_seed(seed)
    return cell_of(step), choose


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(10, 60))
def test_a_random_cell_agrees_with_the_float64_loop(seed):
    table = SMOOTH | KINKED
    del table["clipped weight"]  # it clips a sum over the rows, which the pieces do not have
    cell, choose = random_cell(seed, table)
    steps, rows = choose.choice([1, 2, 5]), choose.choice([1, 2, WIDTH])
    options = {
        "reverse": True,
        "batch_first": True,
        "lengths": torch.randint(steps + 1, (rows,)),
        "reset": torch.rand(steps, rows) < 0.3,
        "chosen": [choose.randrange(3)],
    }
    options = {name: value for name, value in options.items() if choose.random() < 0.4}
    x, state = torch.randn(steps, rows, WIDTH), tuple(torch.randn(2, rows, WIDTH))
    check(cell, x, state, **options)


@pytest.mark.filterwarnings("ignore:Input #")
@pytest.mark.parametrize("seed", seeds(2, 10))
def test_a_random_cell_passes_gradcheck(seed):
    layer = Scan(random_cell(seed, SMOOTH)[0], strict=True)

    def run(x, h, c, w, v):
        y, state = torch.func.functional_call(layer, {"cell.w": w, "cell.v": v}, (x, (h, c)))
        return y, *state

    inputs = torch.randn(3, 2, WIDTH), *torch.randn(2, 2, WIDTH), *layer.parameters()
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(run, inputs, eps=3e-3, atol=3e-3, rtol=1e-2, fast_mode=True)


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_pytorchs_own_cells_run(kind):
    h = torch.randn(3, 5)
    check(kind(4, 5), torch.randn(4, 3, 4), (h, -h) if kind is nn.LSTMCell else h)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, rnnprim.torch.LSTM])
def test_a_cell_may_call_a_layer_for_one_step(kind):
    def step(m, x, state):
        given = tuple(part.transpose(0, 1) for part in state)
        y, new = m.layer(x[None], given[0] if kind is nn.GRU else given)
        return y[0], tuple(part.transpose(0, 1) for part in ([new] if kind is nn.GRU else new))

    state = tuple(torch.randn(1 if kind is nn.GRU else 2, 3, 2, 5))
    check(Lambda(step, layer=kind(4, 5, 2)), torch.randn(4, 3, 4), state)
    assert torch.backends.mkldnn.enabled


def test_a_parametrized_weight_gets_its_gradient():
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    cell = Lambda(lambda m, x, h: torch.tanh(x + m.linear(h)), linear=linear)
    check(cell, torch.randn(5, 3, 4), torch.randn(3, 4))


def test_tokens_are_looked_up_and_counted():
    def step(m, tokens, state):
        h = torch.tanh(m.table(tokens) + state[0] @ m.w)
        return (h, h.argmax(1)), (h, state[1] + (tokens > 2))

    cell = Lambda(step, table=nn.Embedding(7, 4, padding_idx=1), w=(4, 4))
    tokens, state = torch.randint(7, (6, 3)), (torch.randn(3, 4), torch.arange(3))
    layer = check(cell, tokens, state)
    check(cell, tokens, state, layer=layer, lengths=[6, 2, 0], reset=tokens == 3)
    for wrong in -1, 7:
        with pytest.raises(IndexError, match="index out of range"):
            layer(tokens.index_fill(0, torch.tensor(4), wrong), state)


ACROSS_ROWS = {
    "mean": lambda x, h: x + h.mean(0) + h.var(0) + h.sum() / 9,
    "maximum": lambda x, h: x + h * h.max() - h.amin(0),
    "product": lambda x, h: (x @ h.T).softmax(1) @ h,
    "moves": lambda x, h: x + h.roll(1, 0) + h.T.reshape(-1, 3) + h[0] + h.flip(0),
    "statistics": lambda x, h: F.batch_norm(x * h, None, None, training=True, eps=0.1),
}


@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_rows_may_mix(name):
    step = lambda x, h: (h, ACROSS_ROWS[name](x, h).tanh())  # noqa: E731
    for rows in 4, 7:
        x, h = torch.randn(5, rows, 3, requires_grad=True), torch.randn(rows, 3, requires_grad=True)
        like_the_loop(lambda scan, x=x, h=h: scan(step, x, h), [x, h])


def test_multihead_attention_reads_a_masked_memory():
    layer, x = nn.MultiheadAttention(4, 2), torch.randn(5, 1, 3, 4)
    memory, mask = torch.randn(7, 3, 4, requires_grad=True), torch.rand(3, 7) < 0.3
    for weights in False, True:

        def step(x, h, weights=weights):
            y, seen = layer(x + h, memory, memory, mask, weights)
            return (y, seen), y

        like_the_loop(lambda scan, step=step: scan(step, x, x[0]), [memory, *layer.parameters()])


def test_a_large_matrix_of_weights_may_be_inverted_in_the_step():
    w, x = (torch.randn(40, 40) / 20).requires_grad_(), torch.randn(5, 2, 40)

    def step(x, h):
        eye = torch.eye(40)
        turn = torch.linalg.solve(eye - w, eye + w) + (eye - w).inverse() * (eye + w).logdet()
        return h, (x + h @ turn).tanh()

    for _ in range(3):
        like_the_loop(lambda scan: scan(step, x, x[0]), [w])


def test_a_singular_matrix_raises_pytorchs_error():
    x = torch.randn(6, 2, 3, 3)
    x[4, 1] = 0
    with pytest.raises(torch.linalg.LinAlgError):
        scan(lambda x, h: (torch.linalg.inv(x), h), x, torch.zeros(1), strict=True)


NAN, INF = float("nan"), float("inf")
EDGES = {
    "log of a mask": (lambda x: torch.log(x + 1e-45), [0.0, 1.0]),
    "sine of a timestamp": (torch.sin, [1.7e9, 3e6, -4.2e7]),
    "remainder": (lambda x: x % 0.3, [1e7, 123456.7, -5e5]),
    "sum casts first": (lambda x: x.sum(-1, dtype=torch.int64), [1.5, 0.75, 2.75]),
    "lerp reaches its end": (lambda x: torch.lerp(x * 1e9, x, 1.0), [1.5, 0.75]),
    "powers of two": (lambda x: x.log2().ceil().exp2(), [2.0**k for k in range(-30, 31)]),
    "powers of ten": (lambda x: x.log10().floor(), [10.0**k for k in range(-9, 10)]),
    "signs": (lambda x: x.sign() + x.nan_to_num(1, 2, 3), [NAN, 2.0, -0.0, INF, -INF]),
    "large hyperbolic": (lambda x: x.sinh() / x.cosh(), [89.0, -89.0, 1e-8]),
    "angles": (lambda x: torch.atan2(x, x.flip(-1)), [0.0, -0.0, INF, 1.0, -1.0, -INF, 0.0, -2.0]),
    "largest": (lambda x: x.topk(3)[0] + x.topk(3, largest=False)[0], [-INF, NAN, 1.0, -INF, 2.0]),
    "ordered": (lambda x: x.sort(descending=True, stable=True)[1], [1.0, NAN, 1.0, -INF, NAN]),
    "product with zeros": (lambda x: x.cumprod(-1), [2.0, 0.0, 3.0]),
    "large ids": (lambda x: x * 2654435761 % 1000, [2**24 + 1, 2**31 + 5, 2**40 + 3]),
    "quotients": (lambda x: x // -7 + x.div(-7, rounding_mode="trunc") + x / 2, [-15, 14, 3]),
    "bytes wrap": (lambda x: (x.byte() + 200) ^ 5, [100, 7, 300]),
    "mixed comparison": (lambda x: (x > 1.5) | (x.byte() == 300), [1, 2, 44]),
}


@pytest.mark.parametrize("name", EDGES)
def test_values_at_the_edges_are_pytorchs(name):
    function, row = EDGES[name]
    x = torch.stack([torch.tensor(row).roll(t) for t in range(7)])[:, None]
    like_the_loop(lambda scan: scan(lambda x, h: ((function(x), function(h)), x), x[1:], x[0]))


def test_slopes_at_kinks_are_pytorchs():
    kinks = F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.elu, torch.abs, torch.sign, torch.floor
    kinks += lambda x: x.clamp(0, 1), lambda x: torch.maximum(x, x.flip(0)), lambda x: x.cumprod(0)
    kinks += lambda x: x * x.amax(), lambda x: x + (0 * x).norm() + (0 * x).std() + x.prod()
    x, w = (
        torch.tensor([[0.0, 1, 6, -1, 6, 0]] * 3).requires_grad_(),
        torch.ones(6).requires_grad_(),
    )
    for kink in kinks:
        like_the_loop(
            lambda scan, kink=kink: scan(lambda x, h: (kink(x) * w.sign(), h), x, w), [x, w]
        )


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(("channels", "groups"), [(2, 1), (4, 4), (16, 1), (18, 3), (17, 17)])
def test_a_convolution_may_have_any_options(channels, groups, axes):
    kind = getattr(nn, f"Conv{axes}d")
    same = kind(channels, channels, 3, padding=2, dilation=2, groups=groups)
    strided = kind(channels, 2 * groups, (2, 3, 1)[:axes], 2, 1, groups=groups, bias=False)
    step = lambda x, h: (strided(h), torch.tanh(x + same(h)))  # noqa: E731
    x = torch.randn(3, 2, channels, *(5, 4, 3)[:axes], requires_grad=True)
    like_the_loop(lambda scan: scan(step, x, x[0]), [x, *same.parameters(), strided.weight])
