"""Compilers keep an accelerated layer in their graph, and exporters see PyTorch's own."""

import copy

import pytest
import torch
from cases import error
from modules import in_rnnprim, outcome, pair, unrolled
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import rnnprim.torch as drop_in

each = pytest.mark.parametrize
pytestmark = pytest.mark.filterwarnings("ignore")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(5, 6, batch_first=True, bidirectional=True)
        self.gru, self.cell = nn.GRU(12, 7, 2, batch_first=True), nn.LSTMCell(7, 3)

    def forward(self, x, state: torch.Tensor | None = None):
        return self.cell(self.gru(self.lstm(x)[0])[0][:, -1])[0]


def sequence(steps=4):
    return torch.randn(3, steps, 5)


def compiled(function, graphs, **options):
    """Notes the operators of each forward and backward graph."""

    def note(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return make_boxed_func(graph)

    torch.compiler.reset()
    return torch.compile(function, backend=aot_autograd(fw_compiler=note), **options)


@pytest.fixture
def _allow_rnn():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


@pytest.mark.usefixtures("_allow_rnn")
@pytest.mark.slow
def test_one_graph_holds_the_layers_and_their_gradients():
    model, graphs = drop_in.accelerate(Model()), []
    call = compiled(model, graphs, fullgraph=True, dynamic=True)
    for x in sequence(6), sequence(9):
        assert error(outcome(model, x, call=call), outcome(Model(), x)) < 2e-5
    forward, backward = graphs
    assert forward.count("rnnprim.layer.default") == 2
    assert backward.count("rnnprim.layer_backward.default") == 2
    assert [row.in_rnnprim for row in drop_in.report(model)] == [True, True, False]


@pytest.mark.slow
@pytest.mark.usefixtures("_allow_rnn")
def test_a_compiled_model_keeps_its_precision():
    model, x = drop_in.accelerate(Model(), frozen=True, precision="int8"), sequence()
    with torch.no_grad():
        assert torch.equal(compiled(model, [], fullgraph=True)(x), model(x))


@pytest.mark.slow
def test_where_the_graph_breaks_at_the_layers_they_run_in_rnnprim():
    model, x = drop_in.accelerate(Model()), sequence()
    assert error(outcome(model, x, call=compiled(model, [])), outcome(Model(), x)) < 2e-5
    assert in_rnnprim(model.lstm) and in_rnnprim(model.gru)


@pytest.mark.slow
def test_the_operator_passes_torchs_own_checks():
    weights = list(nn.LSTM(5, 7, proj_size=3, bidirectional=True).parameters())
    x, h, c = (
        torch.randn(size, 3, width, requires_grad=True) for size, width in [(4, 5), (2, 3), (2, 7)]
    )
    options = "lstm", "concat", "tanh", True, True, *[torch.float32] * 3, torch.tensor([4, 0, 2])
    arguments = x, None, h, c, weights, *options, None, 0, False
    assert set(torch.library.opcheck(torch.ops.rnnprim.layer, arguments).values()) == {"SUCCESS"}


EXPORTERS = {
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, x: make_fx(model)(x),
    "pre_dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "trace": torch.jit.trace,
    "script": lambda model, x: torch.jit.script(model),
}


@each("name", EXPORTERS)
def test_an_exporter_records_what_it_does_for_torchs_modules(name):
    model, x = drop_in.accelerate(Model(), frozen=True), sequence()
    model(x)
    ours, theirs = (EXPORTERS[name](each, -x) for each in (model, Model()))
    assert_close(ours(x), Model()(x))
    assert ours.code == theirs.code


def test_symbolic_trace_leaves_a_layers_hooks_to_run_once():
    model, x = copy.deepcopy(drop_in.accelerate(Model())), sequence()
    model.cell.register_forward_hook(lambda _, given, state: (2 * state[0], state[1]))
    assert_close(torch.fx.symbolic_trace(model)(x), 2 * Model()(x))
    assert in_rnnprim(model)


@each("home", [nn, drop_in])
def test_script_keeps_the_forward_of_a_subclass(home):
    class Halved(home.GRUCell):
        def forward(self, x):
            h = x.new_zeros(x.shape[0], self.hidden_size)
            return torch.gru_cell(x, h, self.weight_ih, self.weight_hh) / 2

    model, x = drop_in.accelerate(nn.Sequential(Halved(5, 7))), torch.randn(3, 5)
    assert_close(torch.jit.script(copy.deepcopy(model))(x), model(x))


@pytest.mark.slow
def test_compiled_autograd_adds_up_the_gradients_of_steps():
    cells, x = pair("LSTMCell", 5, 7), torch.randn(2, 3, 5)
    for cell in cells:
        loss = unrolled(cell, x)[0].sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
    assert_close(*([weight.grad for weight in cell.parameters()] for cell in cells))
