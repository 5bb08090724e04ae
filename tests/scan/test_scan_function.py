"""`scan` beside the plain loop: closures, nests, packed sequences, generation and its arguments."""

import collections
import dataclasses
import gc
import random

import pytest
import torch
from scanning import H, Lambda, X, assert_close, like_the_loop, loop, pieces, with_a_side_effect
from torch import nn
from torch.nn.utils import rnn
from torch.utils import _pytree as pytree

from rnnprim.torch import Scan, report, scan
from rnnprim.torch._scan import known, launch


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.cell, self.out = nn.Linear(6, 6), nn.GRUCell(10, 6), nn.Linear(6, 5)

    def forward(self, scan, words, memory, mask, **options):
        keys = self.keys(memory)

        def step(word, h):
            weights = (keys @ h[..., None]).squeeze(-1).masked_fill(mask, -1e9).softmax(-1)
            h = self.cell(torch.cat([word, (weights[:, None] @ memory)[:, 0]], -1), h)
            return (self.out(h), weights), h

        return scan(step, words, memory.mean(1), **options)

    def agrees(self, steps, rows, length):
        words, mask = (
            torch.randn(steps, rows, 4, requires_grad=True),
            torch.rand(rows, length) < 0.3,
        )
        memory = torch.randn(rows, length, 6, requires_grad=True)
        like_the_loop(
            lambda scan: self(scan, words, memory, mask), [words, memory, *self.parameters()]
        )


def test_new_lengths_batches_and_memories_need_no_new_plan(plans):
    model = Decoder()
    model.agrees(11, 3, 7)
    count = len(plans)
    for sizes in (12, 7, 3), (9, 2, 13), (4, 4, 4), (6, 6, 6), (17, 5, 10):
        model.agrees(*sizes)
    assert len(plans) == count


def test_a_new_size_gives_the_bits_of_a_first_call():
    model, choose = Decoder(), random.Random(0)
    calls = [
        (torch.randn(steps, rows, 4), torch.randn(rows, length, 6), torch.rand(rows, length) < 0.3)
        for steps, rows, length in [choose.sample([1, 2, 5, 16, 17, 40, 90], 3) for _ in range(8)]
    ]

    def outcome(given):
        (y, weights), last = model(scan, *given, strict=True)
        return y, weights, last, torch.autograd.grad(y.sum() + last.sum(), [*model.parameters()])

    for given, found in zip(calls, [*map(outcome, calls)], strict=True):
        launch.SHARED.clear()
        torch.testing.assert_close(found, outcome(given), rtol=0, atol=0)


def test_memory_does_not_grow_with_the_sizes_seen(monkeypatch):
    monkeypatch.setattr(known, "_MOST_SHAPES", 4)
    cell = nn.RNNCell(3, 3)

    def objects_after(sizes):
        for rows in sizes:
            memory = torch.randn(rows, rows + 3, 3)
            step = lambda x, h, memory=memory: (h, cell(x, h + memory.mean(1)))  # noqa: E731
            for _ in range(2):  # the second call writes a transcript
                scan(step, torch.randn(5, rows, 3), memory[:, 0], strict=True)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(10, 30))
    assert objects_after(range(30, 70)) < before + 40


@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 1, 5), (3, 6, 1), (6, 6, 6), (70, 33, 17)])
def test_sizes_that_are_special_or_equal_at_first_are_right_too(sizes):
    model = Decoder()
    for each in sizes, (5, 3, 4), sizes:
        model.agrees(*each)


def test_values_that_are_equal_only_at_the_first_size_are_stored_apart():
    w = torch.randn(8, 8, requires_grad=True)

    def step(x, h):
        z = (x + h) @ w
        return z.tanh(), z.cumprod(0).tanh() + z.softmax(0) * z.sum(0, keepdim=True)

    for rows in 1, 3:
        x = torch.randn(4, rows, 8) / 3
        like_the_loop(lambda scan, x=x: scan(step, x, x[0]), [w])


class Listener(nn.Module):
    """Additive attention that knows where it has been (Chorowski et al. 2015), in sums."""

    def __init__(self):
        super().__init__()
        self.place, self.score = nn.Conv1d(1, 6, 3, padding=1), nn.Linear(6, 1, bias=False)

    def forward(self, scan, x, memory):
        def step(x, state):
            h, seen = state
            features = memory + h[:, None] + self.place(seen[:, None]).mT
            weights = (self.score(features.tanh())[..., 0] + (memory * h[:, None]).sum(2)).softmax(
                1
            )
            h = torch.tanh(x + (weights[..., None] * memory).sum(1))
            return h, (h, seen + weights)

        return scan(step, x, (x[0], memory.new_zeros(memory.shape[:2])))


def test_attention_in_sums_and_convolutions_needs_no_new_plan_either(plans):
    model, counts = Listener(), []
    for steps, rows, length in (5, 3, 9), (7, 4, 11), (4, 2, 14), (6, 1, 1):
        given = [
            torch.randn(*shape, 6, requires_grad=True) for shape in [(steps, rows), (rows, length)]
        ]
        like_the_loop(lambda scan, given=given: model(scan, *given), [*given, *model.parameters()])
        counts.append(len(plans))
    assert counts[2] == counts[0]


WITH_SIZES = {
    "view": lambda x, h, n: (x + h).view(n, 2, 2).transpose(1, 2).reshape(n, 4),
    "merged": lambda x, h, n: (x + h).view(2 * n, 2).flip(1).view(n, -1),
    "made": lambda x, h, n: x + h * torch.ones(n, 1) / n + h[0].expand(n, 4) * n**-0.5,
    "places": lambda x, h, n: x + h[torch.arange(n), h.argmax(1), None] / 2,
    "cut": lambda x, h, n: x + torch.cat([h[n - 1 :], h[: n - 1]]),
}


@pytest.mark.parametrize("name", WITH_SIZES)
def test_a_step_may_compute_with_its_sizes_and_needs_no_new_plan(name, plans):
    step, counts = lambda x, h: (h, WITH_SIZES[name](x, h, len(x)).tanh()), []
    for rows in 7, 9, 3, 4, 12:
        x = torch.randn(5, rows, 4, requires_grad=True)
        like_the_loop(lambda scan, x=x: scan(step, x, x[0]), [x])
        counts.append(len(plans))
    assert counts[-1] == counts[0]


@dataclasses.dataclass
class Belief:
    mean: torch.Tensor
    count: torch.Tensor


pytree.register_pytree_node(Belief, lambda b: ([b.mean, b.count], None), lambda p, _: Belief(*p))
Seen = collections.namedtuple("Seen", "value weight")


def test_nests_are_whatever_pytrees_know():
    x = X.clone().requires_grad_()

    def step(seen, state):
        old = state["belief"]
        mean = old.mean + seen["now"].weight * (seen["now"].value - old.mean)
        new = {"extra": state["extra"], "belief": Belief(mean, old.count + 1)}
        return collections.OrderedDict(mean=[mean, None], count=Seen(old.count, mean.sum())), new

    def program(scan):
        first = {"belief": Belief(H, torch.tensor(0)), "extra": (None, 0.5, "text")}
        y, last = scan(step, {"now": Seen(x, torch.rand(4))}, first)
        assert (type(y), type(y["count"]), last["extra"]) == (
            collections.OrderedDict,
            Seen,
            first["extra"],
        )
        return dict(y), pytree.tree_leaves(last["belief"])

    like_the_loop(program, [x])


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_the_first_state_may_have_another_type_than_later_ones(dtype):
    first = torch.ones(2, 3, dtype=dtype)
    like_the_loop(lambda scan: scan(lambda x, h: (x * h, x / 2 + h * 0.3), X, first))


def test_a_hook_that_only_the_first_step_sets_is_called():
    x = X.clone().requires_grad_()

    def step(x, h):
        gate = x.tanh()
        if h is None:
            gate.register_hook(torch.neg)
            h = torch.zeros_like(x)
        return (h := h + gate), h

    like_the_loop(lambda scan: scan(step, x), [x])


def test_y_and_the_state_may_be_none():
    assert like_the_loop(lambda scan: scan(lambda x, h: (None, x + h), X, H))[0] is None
    assert like_the_loop(lambda scan: scan(lambda x, h: (x.exp(), h), X))[1] is None


def test_a_state_may_be_a_delay_line_or_be_changed_in_its_container():
    x = torch.randn(12, 2, 3, requires_grad=True)

    def shifts(x, line):
        return line[-1], [torch.tanh(x + line[-1] + H), *line[:-1]]

    def refills(x, state):
        state[1] = torch.tanh(state[0] + state[1])
        state[0] = x * state[1]
        return state[1], state

    for step, first in (shifts, [H] * 8), (refills, [H, H]):
        like_the_loop(lambda scan, s=step, f=first: (scan(s, x, given := [*f]), given), [x])


FIRST_STATES = {
    "zeros": lambda x, h, w: torch.tanh(x + (torch.zeros_like(x) if h is None else h) * w),
    "learnt": lambda x, h, w: torch.tanh(x + (w.expand_as(x) if h is None else h) * w),
    "from x": lambda x, h, w: torch.tanh(x + (x if h is None else h) * w),
    "another formula": lambda x, h, w: x * w if h is None else torch.tanh(x + h),
}


@pytest.mark.parametrize("name", FIRST_STATES)
def test_a_step_may_make_its_own_first_state(name):
    w, x = torch.randn(3, requires_grad=True), torch.randn(6, 2, 3, requires_grad=True)
    step = lambda x, h: (new := FIRST_STATES[name](x, h, w), new)  # noqa: E731
    for steps in 1, 2, 6:
        like_the_loop(lambda scan, steps=steps: scan(step, x[:steps]), [x, w])
    assert_close(scan(step, x, lengths=[6, 2])[1][1], loop(step, x[:2])[1][1])
    reset = torch.arange(12).view(6, 2) % 5 == 0
    for masks in {"reset": reset}, {"lengths": [6, 2], "reverse": True}, {"lengths": [0, 3]}:
        if name == "zeros":
            assert_close(scan(step, x, **masks, strict=True), scan(step, x, 0 * H, **masks), 0)
        else:
            with pytest.raises(ValueError, match="makes its own first state"):
                scan(step, x, **masks)


@pytest.mark.filterwarnings("ignore:scan runs")
def test_masks_take_a_first_state_of_zeros_in_the_loop_too():
    cell = with_a_side_effect(nn.GRUCell(3, 3).double())
    step, masks = lambda x, h: (h := cell(x, h), h), {"reset": X[..., 0] > 1, "lengths": [4, 0]}
    assert_close(
        scan(step, X.double(), **masks), scan(step, X.double(), 0 * H.double(), **masks), 0
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_a_packed_sequence_keeps_the_callers_order_of_rows(reverse):
    x, lengths = torch.randn(5, 3, 4, requires_grad=True), [2, 5, 3]
    bias, first = torch.randn(3, 4), torch.randn(3, 4)
    packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, last = scan(
        lambda x, h: (2 * h, torch.tanh(x + h + bias)), packed, first, reverse=reverse, strict=True
    )
    cell = Lambda(lambda m, x, h: (2 * h, torch.tanh(x + h)))
    expected = pieces(cell, x + bias, first, lengths, reverse=reverse)
    assert type(y) is rnn.PackedSequence and y.sorted_indices is packed.sorted_indices
    assert_close((rnn.pad_packed_sequence(y)[0], last), expected)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y.data, expected[0])))
    assert_close(
        Scan(cell, reverse=reverse)(packed._replace(data=packed.data + 0), first)[0].batch_sizes,
        y.batch_sizes,
    )


class Writer(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(7, 4), nn.LSTMCell(4, 6), nn.Linear(6, 7)
        self.choose = choose

    def step(self, _, state):
        word, count, hidden = state
        hidden = self.cell(self.embed(word), hidden)
        word = self.choose(logits := self.out(hidden[0]))
        return (word, logits), (word, count + 1, hidden)


CHOICES = {
    "argmax": lambda logits: logits.argmax(1),
    "multinomial": lambda logits: logits.softmax(1).multinomial(1)[:, 0],
    "Categorical": lambda logits: torch.distributions.Categorical(logits=logits).sample(),
}


@pytest.mark.parametrize("stop", [1, 2, 3, 32, 45])
@pytest.mark.parametrize("choice", CHOICES)
def test_generation_stops_where_the_loop_does_and_draws_no_more(choice, stop):
    model = Writer(CHOICES[choice])
    options = {"steps": 10**12, "until": lambda y, state: state[1] >= stop}
    for hidden in None, (torch.zeros(2, 6), torch.zeros(2, 6)):
        first = torch.tensor([1, 2]), torch.tensor([0, 1]), hidden
        y, _ = like_the_loop(
            lambda scan, f=first: scan(model.step, None, f, **options), [*model.parameters()]
        )
        assert len(y[0]) == stop


def test_until_may_read_y_and_leave_some_of_xs_unread():
    x, limit = torch.rand(9, 2, requires_grad=True), torch.tensor(1.5)
    step, until = lambda x, total: (total + x, total + x), lambda y, _: y > limit
    y, _ = like_the_loop(lambda scan: scan(step, x, torch.zeros(2), until=until), [x])
    assert 2 < len(y) < 9
    like_the_loop(lambda scan: scan(step, x, torch.zeros(2), steps=2, until=until), [x])
    backwards = scan(step, x.flip(0), torch.zeros(2), until=until, reverse=True, strict=True)
    assert_close(backwards[0].flip(0), y)
    short = scan(step, x, torch.zeros(2), until=lambda y, _: y[1] == 0, lengths=[9, 3], strict=True)
    assert len(short[0]) == 4 and short[0][3, 1] == 0


def test_a_call_of_no_steps_has_no_effect():
    y, last = scan(lambda _, h: (torch.rand(2, 5), h + 1), None, H, steps=0)
    assert y.shape == (0, 2, 5) and torch.equal(last, H)
    calls = []
    with pytest.raises(ValueError, match="no step to take"):
        scan(lambda x, h: calls.append(x) or (x, h), X[:0], H)
    assert not calls


def test_the_report_names_each_step_and_a_loop_is_warned_of_once():
    def smooth(x, h):
        return h, x + h

    def call():
        return scan(lambda x, h: (h, x + h.lgamma()), X, H.exp())

    with pytest.warns(UserWarning, match="scan runs .*<lambda> as a Python loop: .*lgamma") as seen:
        call(), scan(smooth, X, H), call()
    assert [each.filename for each in seen] == [__file__]
    native, looped = report()[-2:]
    assert native.name.endswith("smooth") and native[1:] == ("scan", True, None)
    assert not looped.in_rnnprim and "lgamma" in looped.reason and "smooth" in str(report())


def test_training_keeps_no_more_than_the_loop_does():
    model, sizes = Decoder(), []
    given = torch.randn(40, 8, 4), torch.randn(8, 30, 6), torch.rand(8, 30) < 0.3
    for run in scan, loop:
        kept = {}

        def pack(tensor, kept=kept):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            model(run, *given)
        for parameter in model.parameters():
            kept.pop(parameter.data_ptr(), None)
        sizes.append(sum(storage.nbytes() for storage in kept.values()))
    assert sizes[0] <= sizes[1]


def _same(x, h):
    return x, h


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((3, X), {}, TypeError, "step is a int"),
        ((_same, X), {"until": True}, TypeError, "until is a bool"),
        ((_same, None), {}, ValueError, "steps is None; expected a number"),
        ((_same, X), {"steps": 5}, ValueError, "steps is 5; expected 0 to 4"),
        ((_same, None), {"steps": -1}, ValueError, "steps is -1"),
        ((_same, X), {"steps": 2.0}, TypeError, "steps is a float"),
        ((_same, [X, "a"]), {}, TypeError, "xs has a str"),
        ((_same, (X, X[1:])), {}, ValueError, r"xs has shape \(3, 2, 3\).* 4 steps"),
        ((_same, X[0, 0, 0]), {}, ValueError, r"xs has shape \(\)"),
        ((_same, X, H.T), {"lengths": [1, 2]}, ValueError, r"state has shape \(3, 2\)"),
        ((lambda x, h: (x.sum(), h), X, H), {"lengths": [1, 2]}, ValueError, r"y has shape \(\)"),
        ((lambda x, h: x, X, H), {}, ValueError, "the step's result is tensor; expected a pair"),
        ((lambda x, h: (1.0, h), X, H), {}, TypeError, "y has a float"),
        ((_same, rnn.pack_sequence([H])), {"lengths": [1]}, ValueError, "lengths is given with"),
        ((_same, X), {"strict": 1.5}, TypeError, "strict"),
    ],
)
def test_a_wrong_argument_is_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        scan(*arguments, **options)
