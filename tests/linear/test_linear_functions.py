"""`selective_scan` and `linear_attention` as PyTorch's users meet them."""

import os
import signal

import numpy as np
import pytest
import torch
from cases import error, same_bits
from ranks import run_two_ranks
from test_linear_kernels import (
    ATTENTION,
    CASES,
    attention_case,
    doubles,
    each_case,
    scan_case,
)

import rnnprim
from rnnprim.torch import linear_attention, selective_scan

SMALL = {name: CASES[name] for name in ("scan(2, 12, 3, 17, 2, 3)", list(CASES)[-1])}
each_kind = pytest.mark.parametrize(
    ("kind", "arrays", "option"), SMALL.values(), ids=["scan", "attention"]
)


def function_of(kind, option):
    def scan(*tensors):
        return selective_scan(*tensors[:-1], option, True, initial_state=tensors[-1])

    def attention(q, k, v, decay, beta, state):
        return linear_attention(q, k, v, decay=decay, beta=beta, scale=option, initial_state=state)

    return attention if kind is ATTENTION else scan


def tensors_of(arrays, dtype=torch.float32):
    return [x if x is None else torch.tensor(x, dtype=dtype, requires_grad=True) for x in arrays]


def trained(function, tensors, **options):
    """The results and then the gradients."""
    results = function(*tensors)
    slopes = [torch.arange(x.numel()).sin().view(x.shape).to(x.dtype) for x in results]
    given = [t for t in tensors if t is not None]
    return [*results, *torch.autograd.grad(results, given, slopes, **options)]


def plain(tensors):
    return [t.detach().double().numpy() for t in tensors]


@each_case
def test_results_and_gradients_agree_with_float64(isa, kind, arrays, option):
    function = function_of(kind, option)
    exact = plain(trained(function, tensors_of(arrays, torch.float64)))
    assert error(exact[:2], kind[2](*doubles(arrays), option)) < 1e-13
    found = plain(trained(function, tensors := tensors_of(arrays)))
    assert error(found, exact) < 5e-6
    with torch.no_grad():
        assert same_bits(plain(function(*tensors)), found[:2])


@each_kind
@pytest.mark.parametrize("first", [torch.bfloat16, torch.float16, torch.float32])
def test_types_mix_and_are_computed_in_float32_under_autocast(kind, arrays, option, first):
    dtypes = [first, torch.bfloat16, first, torch.float16, torch.float32] * 2
    mixed = [tensors_of([x], dtype)[0] for x, dtype in zip(arrays, dtypes, strict=False)]
    function = function_of(kind, option)
    with torch.autocast("cpu"):
        output, last, *gradients = trained(function, mixed)
    expected = function(*(t if t is None else t.float() for t in mixed))
    assert torch.equal(output, expected[0].to(first)) and torch.equal(last, expected[1])
    assert (output.dtype, last.dtype) == (first, torch.float32)
    wide = trained(function, [t if t is None else t.float() for t in mixed])[2:]
    assert error(plain(gradients), plain(wide)) < 0.02


@pytest.mark.parametrize(
    "case", [scan_case(3, 200, 16, 50), attention_case(1, 3, 64, 100, 50, "key", True, 1, 1)]
)
def test_the_thread_count_changes_no_bit(case, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    (arrays, option), found = case, []
    function = function_of(ATTENTION if len(arrays) == 6 else None, option)
    for threads in 1, 2, 7:
        torch.set_num_threads(threads)
        rnnprim.set_num_threads(threads)
        found.append(plain(trained(function, tensors_of(arrays))))
    assert same_bits(found[1:], found[:1] * 2)


@each_kind
@pytest.mark.parametrize("used", [0, 1], ids=["output", "state"])
def test_one_result_alone_has_gradients(kind, arrays, option, used):
    found = []
    for dtype in torch.float32, torch.float64:
        tensors = tensors_of(arrays, dtype)
        total = function_of(kind, option)(*tensors)[used].sum()
        given = [t for t in tensors if t is not None]
        found.append(plain(torch.autograd.grad(total, given, materialize_grads=True)))
    assert error(*found) < 5e-6


def test_training_keeps_one_state_in_sixteen_steps():
    tensors, saved = tensors_of(attention_case(1, 1, 64, 64, 160, "head", True)[0]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function_of(ATTENTION, None)(*tensors)
    kept = sum(t.numel() for t in saved) - sum(t.numel() for t in tensors)
    assert kept == 9 * 64 * 64 + 160 * 64


@each_kind
def test_backward_may_run_under_another_isa_and_twice(isa, kind, arrays, option):
    tensors = tensors_of(arrays)
    total = function_of(kind, option)(*tensors)[0].square().sum()
    here = torch.autograd.grad(total, tensors[:3], retain_graph=True)
    with rnnprim.isa.use("generic"):
        assert error(plain(torch.autograd.grad(total, tensors[:3])), plain(here)) < 5e-6


@each_kind
def test_second_derivatives_are_right(kind, arrays, option):
    found = []
    for dtype in torch.float32, torch.float64:
        tensors = tensors_of(arrays, dtype)
        gradients = trained(function_of(kind, option), tensors, create_graph=True)[2:]
        found.append(plain(torch.autograd.grad(gradients[0].square().sum(), tensors[1:3])))
    assert error(*found) < 2e-5


@each_kind
def test_transforms_give_the_same_gradients(kind, arrays, option):
    first, *rest = tensors_of(arrays)

    def sums(x):
        return function_of(kind, option)(x, *rest)[0].flatten(1).sum(1)

    expected = plain([torch.autograd.functional.jacobian(sums, first)])
    assert error(plain([torch.func.jacrev(sums)(first)]), expected) < 5e-6
    batched = torch.autograd.functional.jacobian(sums, first, vectorize=True)
    assert error(plain([batched]), expected) < 5e-6


@each_kind
def test_a_compiled_function_has_the_same_bits_at_any_length(kind, arrays, option):
    function = function_of(kind, option)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    longer = attention_case(2, 6, 8, 6, 51, "key", True, 2, 3), scan_case(2, 12, 3, 51, 2, 3)
    for each in arrays, longer[kind is not ATTENTION][0]:
        tensors = tensors_of(each)
        assert same_bits(plain(trained(compiled, tensors)), plain(trained(function, tensors)))


@pytest.mark.slow
@each_kind
def test_inductor_compiles_training_and_inference(kind, arrays, option):
    function, tensors = function_of(kind, option), tensors_of(arrays)
    compiled, expected = torch.compile(function, fullgraph=True), plain(trained(function, tensors))
    assert same_bits(plain(trained(compiled, tensors)), expected)
    with torch.no_grad():
        assert same_bits(plain(compiled(*tensors)), expected[:2])


@pytest.mark.parametrize(("rows", "steps"), [(0, 3), (2, 0)])
def test_empty_calls_pass_the_state_on(rows, steps):
    x, B, h = torch.ones(rows, 4, steps), torch.ones(rows, 5, steps), torch.rand(rows, 4, 5)
    y, last = selective_scan(x, x, -torch.ones(4, 5), B, B, return_last_state=True, initial_state=h)
    assert y.shape == x.shape and torch.equal(last, h)
    v, S = torch.ones(rows, steps, 2, 3), torch.rand(rows, 2, 3, 3, requires_grad=True)
    o, last = linear_attention(v, v, v, initial_state=S)
    assert o.shape == v.shape and torch.equal(last, S)
    assert torch.autograd.grad(last.sum(), S)[0].eq(1).all()


def test_tensors_that_are_only_marked_as_negated_are_read_rightly():
    v = torch.rand(1, 5, 2, 3)
    assert torch.equal(linear_attention(v, v, v._neg_view())[0], linear_attention(v, v, -v)[0])


SCAN_NAMES = "u", "delta", "A", "B", "C", "D", "z", "delta_bias", "initial_state"
ATTENTION_NAMES = "q", "k", "v", "decay", "beta", "initial_state"


def named_call(name):
    if name == "scan":
        tensors = tensors_of(scan_case(2, 6, 3, 5)[0])
        return selective_scan, dict(zip(SCAN_NAMES, tensors, strict=True))
    tensors = tensors_of(attention_case(2, 4, 3, 7, 5, "key", True)[0])
    return linear_attention, dict(zip(ATTENTION_NAMES, tensors, strict=True))


@pytest.mark.parametrize("name", ["scan", "attention"])
@pytest.mark.parametrize("trains", [False, True])
def test_a_bad_tensor_is_named(name, trains):
    function, given = named_call(name)
    for place, (argument, t) in enumerate(given.items()):
        faults = [(TypeError, t.long()), (TypeError, t.detach().numpy()), (TypeError, t.cfloat())]
        faults += [(TypeError, t.to_sparse()), (ValueError, t.to("meta"))]
        faults += [(ValueError, t[None, None]), *[(ValueError, t[1:])] * bool(place)]
        for kind, fault in faults:
            with torch.set_grad_enabled(trains), pytest.raises(kind, match=f"^{argument} "):
                function(**given | {argument: fault})


@pytest.mark.parametrize(
    ("name", "argument", "value", "message"),
    [
        ("scan", "B", torch.ones(2, 4, 3, 5), "B has 4 groups; expected a divisor of the channels"),
        ("scan", "C", None, "C is a NoneType; expected a tensor"),
        (
            "scan",
            "z",
            torch.ones(2, 6, 4),
            r"\(2, 6, 4\); expected \(N, channels, T\) = \(2, 6, 5\)",
        ),
        ("scan", "delta_softplus", "yes", "delta_softplus is a str"),
        ("attention", "k", torch.ones(2, 5, 3, 3), "k has 3 heads; expected a divisor"),
        ("attention", "q", torch.ones(2, 5, 8, 3), "q has 8 heads; expected a divisor"),
        ("attention", "scale", torch.ones(()), "scale is a Tensor"),
        ("attention", "scale", np.nan, "scale is nan"),
    ],
)
def test_an_error_says_what_was_expected(name, argument, value, message):
    function, given = named_call(name)
    with torch.no_grad(), pytest.raises((TypeError, ValueError), match=message):
        function(**given | {argument: value})


def test_a_result_past_any_memory_is_refused():
    x = torch.ones(1).expand(1, 1, 1, 2**40)
    with pytest.raises(MemoryError):
        linear_attention(x, x, x)


@pytest.mark.parametrize("name", ["scan", "attention"])
def test_ctrl_c_ends_a_long_call(name, request):
    """Either call would take many minutes."""
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGVTALRM, before))
    wide, steps = torch.ones(1), 2**21
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)  # of CPU time, so that the kernel has begun
    with pytest.raises(KeyboardInterrupt):
        if name == "scan":
            u, B = wide.expand(1, 1, steps), wide.expand(1, 2**16, steps)
            selective_scan(u, u, -wide.expand(1, 2**16), B, B)
        else:
            q = wide.expand(1, 16 * steps, 1, 2**16)
            linear_attention(q, q, q[..., :1])


ONE_RANK = """
import sys, torch
from mamba import Model

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
model, text = torch.load(f"{folder}/given.pt", weights_only=False)
shared = torch.nn.parallel.DistributedDataParallel(model)
for _ in range(2):
    model.zero_grad()
    shared(text.chunk(2)[rank])[0].square().mean().backward()
torch.save([weight.grad for weight in model.parameters()], f"{folder}/{rank}.pt")
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_distributed_data_parallel_gives_the_gradients_of_one_process(tmp_path):
    import mamba

    torch.manual_seed(0)
    model, text = mamba.Model(8, selective_scan), torch.randint(256, (4, 20))
    torch.save((model, text), tmp_path / "given.pt")
    places = [os.path.dirname(mamba.__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
    run_two_ranks(ONE_RANK, tmp_path, PYTHONPATH=os.pathsep.join(places))
    model(text)[0].square().mean().backward()
    for rank in "01":
        expected = [weight.grad for weight in model.parameters()]
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


def test_the_example_learns_and_decodes_as_plain_pytorch_does(capsys):
    import mamba

    mamba.main(["--width", "8", "--updates", "8", "--steps", "20", "--decode", "12"])
    theirs, ours = (line.split(maxsplit=5) for line in capsys.readouterr().out.splitlines()[1:])
    first, last = map(float, ours[1:3])
    assert last < first and last == pytest.approx(float(theirs[2]), abs=2e-3)
    assert ours[5] == theirs[5]
