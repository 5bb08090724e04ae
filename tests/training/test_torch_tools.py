"""The drop-in modules work with the rest of PyTorch: autograd, optimizers, copies and compilers."""

import copy
import gc
import io
import pickle

import ptflops
import pytest
import thop
import torch
from cases import error, same_bits
from modules import KINDS, in_rnnprim, inputs, outcome, pair, tensors
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import rnnprim.torch as drop_in
from rnnprim.torch import _autograd
from rnnprim.torch._layers import packed


def assert_alike(ours, theirs):
    given = inputs(ours)
    assert error(outcome(ours, *given), outcome(theirs, *given)) < 2e-5


def step_an_optimizer(module):
    torch.optim.SGD(module.parameters(), 0.02).step()


def load_a_state_dict(module):
    module.load_state_dict({name: -value for name, value in module.state_dict().items()})


def write_through_data(module):
    for weight in module.parameters():
        weight.data.view(-1)[-1] = 0.75


def replace_a_parameter(module):
    module.weight_hh_l1 = nn.Parameter(-module.weight_hh_l1)


@pytest.mark.parametrize(
    "change", [step_an_optimizer, load_a_state_dict, write_through_data, replace_a_parameter]
)
@pytest.mark.parametrize("kind", KINDS)
def test_the_next_call_has_the_new_weights(kind, change, isa):
    ours, theirs = pair(kind, 5, 7, 2)
    assert_alike(ours, theirs)
    change(ours), change(theirs)
    assert_alike(ours, theirs)


def test_weights_that_hooks_compute_get_their_gradients():
    ours, theirs = pair("LSTM", 5, 7)
    for module in (ours, theirs):
        nn.utils.parametrizations.weight_norm(module, "weight_hh_l0")
    for _ in range(2):
        assert_alike(ours, theirs)
        step_an_optimizer(ours), step_an_optimizer(theirs)


@pytest.mark.parametrize("kind", KINDS)
def test_a_loop_that_feeds_the_state_back_trains(kind):
    def in_pieces(module):
        def call(x, state):
            ys = []
            for piece in x.split([1, 3, 2]):
                y, state = module(piece, state)
                ys.append(y)
            return torch.cat(ys), state

        return outcome(module, *inputs(module), call)

    assert error(*map(in_pieces, pair(kind, 5, 7, 2))) < 2e-5


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), saved_and_loaded]
)
@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_is_a_drop_in_with_weights_of_its_own(kind, clone):
    ours, _ = pair(kind, 5, 7, 2)
    given = inputs(ours)
    expected, other = outcome(ours, *given), clone(ours)
    write_through_data(ours)
    assert type(other) is type(ours) and same_bits(outcome(other, *given), expected)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(5, 6), nn.Linear(7, 2)
        self.layers = nn.ModuleList([nn.LSTM(6, 7), nn.GRU(7, 7), nn.RNN(7, 7)])

    def forward(self, x, state: torch.Tensor | None = None):
        x = self.first(x).relu()
        for layer in self.layers:
            x = layer(x)[0]
        return self.last(x)


def test_accelerate_keeps_the_parameters_the_hooks_and_the_optimizer():
    models, x, calls = [Tagger(), Tagger()], torch.randn(6, 3, 5), []
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, 0.9) for model in models]
    parameters = list(models[0].parameters())
    models[0].layers[1].register_forward_hook(lambda _, x, y: calls.append(y[0].grad_fn.name()))
    for step in range(4):
        if step == 2:
            assert drop_in.accelerate(models[0]) is models[0]
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    assert [*map(type, models[0].layers)] == [drop_in.LSTM, drop_in.GRU, drop_in.RNN]
    assert [name == "PackedRecurrenceBackward" for name in calls] == [False, False, True, True]
    assert [*map(id, models[0].parameters())] == [*map(id, parameters)]
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


@pytest.mark.filterwarnings("ignore")
def test_scripts_and_traces_hold_torchs_own_operators():
    model, x = drop_in.accelerate(Tagger()), torch.randn(6, 3, 5)
    torch.testing.assert_close(torch.jit.trace(model, -x)(x), model(x))
    torch.testing.assert_close(torch.export.export(model, (-x,)).module()(x), model(x))
    expected = model(x)
    torch.testing.assert_close(torch.jit.script(model)(x), expected)
    assert type(model.layers[0]) is nn.LSTM
    assert torch.equal(drop_in.accelerate(model)(x), expected)


def test_torch_func_goes_to_torch():
    x = torch.randn(6, 3, 5)
    gradients = [torch.func.grad(lambda x, m=m: m(x)[0].sum())(x) for m in pair("GRU", 5, 7)]
    assert torch.equal(*gradients)


@pytest.mark.parametrize("layout", ["batched", "packed"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_penalty_has_torchs_gradients(kind, layout):
    def with_penalty(module):
        def call(x, state):
            y, state = module(x, state)
            loss = tensors(y)[0].sin().sum() + tensors(module(x, state))[0].square().sum()
            leaves = [*tensors(x), *module.parameters()]
            return torch.autograd.grad(loss, leaves, create_graph=True)

        return outcome(module, *inputs(module, layout), call)

    ours, theirs = pair(kind, 5, 7, 2, bidirectional=True)
    assert error(with_penalty(ours), with_penalty(theirs.double())) < 2e-5 and in_rnnprim(ours)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("steps", [1, 4])
def test_a_vectorized_jacobian_is_torchs(steps):
    x, jacobian = torch.randn(steps, 2, 5), torch.autograd.functional.jacobian
    ours, theirs = (jacobian(lambda x, m=m: m(x)[0], x, vectorize=True) for m in pair("GRU", 5, 7))
    torch.testing.assert_close(ours, theirs)


def test_the_tape_lives_as_long_as_the_graphs_buffers():
    module, x = drop_in.LSTM(5, 7), torch.randn(4, 3, 5)
    gc.collect()
    loss = module(x)[0].sum()
    (ticket,) = _autograd._tickets.values()
    loss.backward(retain_graph=True)
    once = module.weight_hh_l0.grad.clone()
    assert ticket() is not None
    loss.backward()
    assert ticket() is None and torch.equal(module.weight_hh_l0.grad, 2 * once)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("way", ["reentrant checkpoint", "checkpoint", "copying hooks"])
def test_recomputed_activations_give_the_same_gradients(way):
    module, _ = pair("GRU", 5, 7, 2, dropout=0.3)

    def call(x, h):
        if way != "copying hooks":
            return checkpoint(module, x, h, use_reentrant=way != "checkpoint")
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
            return module(x, h)

    given = inputs(module)
    assert same_bits(outcome(module, *given, call), outcome(module, *given))


@pytest.mark.parametrize("name", ["x", "weight_ih_l1", "weight_hh_l0"])
def test_a_change_between_forward_and_backward_raises(name):
    module, x = drop_in.GRU(5, 7, 2), torch.randn(4, 3, 5, requires_grad=True)
    tensor, first = getattr(module, name, x), module(x)[0].sum()
    with torch.no_grad():
        tensor.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.backward()
    second = module(x)[0].sum()
    tensor.data = torch.zeros(*tensor.shape[:-1], 40)
    with pytest.raises(ValueError, match="shape"):
        second.backward()


def test_results_may_be_changed_in_place():
    def relu(module):
        return lambda x, h: [part.relu_() for part in tensors(module(x, h))]

    ours, theirs = pair("GRU", 5, 7, batch_first=True)
    assert error(*(outcome(m, *inputs(m), relu(m)) for m in (ours, theirs))) < 2e-5


def test_the_callers_tensors_stay_resizable():
    module, x, h = drop_in.GRU(5, 7), torch.randn(4, 3, 5), torch.randn(1, 3, 7)
    module(x, h)[0].sum().backward()
    assert all(tensor.untyped_storage().resizable() for tensor in (x, h, *module.parameters()))


def test_a_lazily_negated_input_is_negated():
    module, z = drop_in.GRU(5, 7), torch.randn(4, 3, 5, dtype=torch.complex64)
    assert z.conj().imag.is_neg() and torch.equal(module(z.conj().imag)[0], module(-z.imag)[0])


@pytest.mark.parametrize("layout", ["batched", "packed"])
def test_the_core_works_in_torchs_own_memory(layout, monkeypatch):
    seen = {}

    class Watched(packed.Network):
        def _run(self, x, state, **options):
            results = super()._run(x, state, **options)
            seen.update(x=x.ctypes.data, y=results[0].ctypes.data, tape=results[2].nbytes)
            return results

    monkeypatch.setattr(packed, "Network", Watched)
    module = drop_in.GRU(4096, 2, batch_first=True)
    x, _ = inputs(module, layout)
    x, y = tensors([x, module(x)[0]])
    assert (seen["x"], seen["y"]) == (x.data_ptr(), y.data_ptr()) and seen["tape"] < x.nbytes / 10


def test_a_graph_from_make_fx_holds_the_layer():
    ours, theirs = pair("GRU", 5, 7)
    graph, x = make_fx(ours)(torch.randn(4, 3, 5)), torch.randn(4, 3, 5)
    torch.testing.assert_close(graph(x), theirs(x))


def test_a_gradient_without_memory_is_zero():
    module, x = drop_in.GRU(5, 7), torch.randn(4, 3, 5)
    module(x)[0].sgn().sum().backward()
    assert not module.weight_hh_l0.grad.any()


def test_assigned_flat_weights_are_used():
    x, results = torch.randn(4, 3, 5), []
    for module in pair("LSTM", 5, 7):
        module._flat_weights[1] = module.weight_hh_l0 * torch.arange(7.0)
        results.append(outcome(module, x))
    assert error(*results) < 2e-5


class _Holder(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = getattr(nn, kind)(4, 16)

    def forward(self, x):
        return self.layer(x[0] if isinstance(self.layer, nn.RNNCellBase) else x)


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU", "LSTMCell", "GRUCell"])
def test_tools_that_count_operations_find_an_accelerated_layer(kind):
    counts = []
    for model in _Holder(kind), drop_in.accelerate(_Holder(kind)):
        quiet = {"print_per_layer_stat": False, "as_strings": False}
        found = ptflops.get_model_complexity_info(model, (3, 4), **quiet)
        counts.append((found, thop.profile(model, (torch.randn(20, 3, 4),), verbose=False)))
    assert counts[0] == counts[1] and min(counts[0][1]) > 0 and min(counts[0][0]) > 0


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantization_converts_an_accelerated_layer():
    model, x = _Holder("LSTM"), torch.randn(5, 3, 4)
    expected = torch.ao.quantization.quantize_dynamic(model)(x)[0]
    assert torch.equal(
        torch.ao.quantization.quantize_dynamic(drop_in.accelerate(model))(x)[0], expected
    )


def test_an_accelerated_class_is_still_told_from_pytorchs():
    class Meta(type):
        pass

    class Own(nn.GRU, metaclass=Meta):
        pass

    kind = type(drop_in.accelerate(nn.GRU(2, 3)))
    assert issubclass(kind, nn.GRU) and not isinstance(nn.GRU(2, 3), kind) and kind != nn.LSTM
    assert type(own := drop_in.accelerate(Own(2, 3))) in {Own} and type(own) not in {nn.GRU, kind}
