"""Scan among PyTorch's tools."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from scanning import CELLS, Lambda, assert_close, loop, pieces
from torch import nn
from torch.utils.checkpoint import checkpoint

import rnnprim
from rnnprim.torch import Scan, accelerate, report

WIDTH = 6


class Model(nn.Module):
    def __init__(self, cell, **options):
        super().__init__()
        self.before, self.after = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.scan = Scan(cell, **{"strict": True} | options)

    def forward(self, x, state, lengths=None, reset=None):
        y, last = self.scan(self.before(x), state, lengths, reset)
        return self.after(y), last

    def by_loop(self, x, state, lengths=None, reset=None):
        y, last = pieces(self.scan.cell, self.before(x), state, lengths, reset, self.scan.reverse)
        return self.after(y), last


def example(name="LayerNormGRU", **options):
    model = Model(CELLS[name](WIDTH), **options)
    return model, torch.randn(5, 3, WIDTH, requires_grad=True), model.scan.cell.first_state(3)


def outcome(run, model, x, *rest):
    y, last = run(x, *rest)
    model.zero_grad()
    x.grad = None
    y.square().sum().backward()
    return y, last, x.grad, [parameter.grad for parameter in model.parameters()]


def agrees(run, model, *arguments):
    assert_close(outcome(run, model, *arguments), outcome(model.by_loop, model, *arguments))
    assert report(model)[0].in_rnnprim


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_first_call_without_gradients_spoils_no_later_one(mode):
    model, x, state = example("LSTM")
    with mode():
        assert_close(model(x, state), model.by_loop(x, state))
    agrees(model, model, x, state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, x, state = example()
    agrees(lambda *args: checkpoint(model, *args, use_reentrant=reentrant), model, x, state)


def test_a_graph_may_be_kept_and_its_tensors_moved():
    model, x, state = example()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        loss = model(x, state)[0].sum()
    found = [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]
    assert_close(found, [torch.autograd.grad(model.by_loop(x, state)[0].sum(), x)] * 2)
    model.scan.cell.gates[1].weight.data.resize_(100)  # no array still holds its memory


def test_a_parameter_that_changes_before_the_backward_pass_is_an_error():
    model, x, state = example("IndRNN")
    loss = model(x, state)[0].sum()
    with torch.no_grad():
        model.scan.cell.own += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_second_derivative_is_that_of_the_cell_as_it_was():
    step = lambda m, x, h: torch.tanh(x + m.scale * h @ m.w)  # noqa: E731
    model, found = Model(Lambda(step, w=(WIDTH, WIDTH))), []
    x, state = torch.randn(5, 3, WIDTH, requires_grad=True), torch.randn(3, WIDTH)
    for run in model, model.by_loop:
        model.scan.cell.scale = 0.5
        loss = run(x, state, [5, 2, 3])[0].square().sum()
        model.scan.cell.scale = 2.0
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [x, *model.parameters()]))
    assert_close(*found)
    assert model.scan.cell.scale == 2.0


def test_batched_gradients_and_torch_func_go_through_the_loop():
    model, x, state = example("MGU", strict=False)
    ours, theirs = (lambda x, run=run: run(x, state)[1] for run in (model, model.by_loop))
    expected = torch.autograd.functional.jacobian(theirs, x)
    assert_close(torch.autograd.functional.jacobian(ours, x, vectorize=True), expected)
    with pytest.warns(UserWarning, match="torch.func"):
        assert_close(torch.func.jacrev(ours)(x), expected)


def _through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "twin", [copy.deepcopy, _through_a_file, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_of_a_used_layer_has_its_own_parameters(twin):
    model, x, state = example(reverse=True)
    before, other = model(x, state), twin(model)
    nn.init.zeros_(model.scan.cell.gates[0].weight)
    assert_close(other(x, state), before, 0)
    agrees(other, other, x, state)
    assert "scan.cell.gates.0.weight" in other.state_dict() and "reverse=True" in repr(other)


def test_torch_fx_keeps_the_layer_whole():
    model, x, state = example()
    agrees(torch.fx.symbolic_trace(model), model, x, state)


def test_an_accelerated_cell_is_traced_like_pytorchs():
    model = accelerate(Model(nn.GRUCell(WIDTH, WIDTH)))
    agrees(model, model, torch.randn(5, 3, WIDTH, requires_grad=True), torch.randn(3, WIDTH))


@pytest.mark.linux
def test_distributed_data_parallel(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, x, state = example("SLSTM")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            agrees(wrapped, model, x, state)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.recent
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_keeps_the_scan_in_one_graph(backend):
    torch.compiler.reset()
    model, x, state = example("LSTM", reverse=True)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    agrees(compiled, model, x, state)
    x, state = torch.randn(7, 4, WIDTH, requires_grad=True), model.scan.cell.first_state(4)
    agrees(compiled, model, x, state, torch.tensor([7, 0, 3, 4]), torch.rand(7, 4) < 0.3)


@pytest.mark.recent
def test_a_compiled_model_follows_its_cell_and_shares_nothing_with_another():
    torch.compiler.reset()
    step = lambda m, x, h: torch.tanh(x + m.scale * m.drop(h) @ m.w)  # noqa: E731
    x, state = torch.randn(5, 3, WIDTH, requires_grad=True), torch.randn(3, WIDTH)
    for _ in range(2):
        cell = Lambda(step, w=(WIDTH, WIDTH), scale=0.5, drop=nn.Dropout())
        model = Model(cell, strict=False).eval()
        compiled = torch.compile(model, backend="eager")
        agrees(compiled, model, x, state)
    cell.scale = 0.25
    agrees(compiled, model, x, state)
    cell.drop.p = 1.0
    agrees(compiled.train(), model, x, state)


def exported(model, arguments, path, **options):
    torch.onnx.export(model.eval(), arguments, path, **options)
    session = rnnprim.Model(path)

    def run(*tensors):
        names = [each.name for each in session.get_inputs()]
        feeds = {name: t.detach().numpy() for name, t in zip(names, tensors, strict=True)}
        return [torch.from_numpy(np.array(each)) for each in session.run(None, feeds)]

    return run


@pytest.mark.recent
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_an_exported_model_runs_in_rnnprim_for_any_length_and_batch(tmp_path):
    model, x, state = example("SLSTM")
    free = torch.export.Dim.DYNAMIC
    rows = ({0: free},) * len(state)
    run = exported(
        model, (x, state), tmp_path / "a.onnx", dynamic_shapes=({0: free, 1: free}, rows)
    )
    for steps, rows in (5, 3), (9, 1):
        x, state = torch.randn(steps, rows, WIDTH), model.scan.cell.first_state(rows)
        leaves = torch.utils._pytree.tree_leaves
        assert_close(run(x, *leaves(state)), leaves(model.by_loop(x, state)))


@pytest.mark.recent
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "way", ["traced", *(pytest.param(way, marks=pytest.mark.slow) for way in ("fixed", "open"))]
)
def test_an_exported_model_takes_lengths_and_resets(way, tmp_path):
    model, x, state = example("MGU", reverse=True)
    steps = {0: torch.export.Dim.DYNAMIC}
    options = {"traced": {"dynamo": False}, "open": {"dynamic_shapes": (steps, None, None, steps)}}
    masks = torch.tensor([5, 2, 3]), torch.rand(5, 3) < 0.3
    run = exported(model, (x, state, *masks), tmp_path / "a.onnx", **options.get(way, {}))
    masks = torch.tensor([0, 4, 1]), ~masks[1]
    assert_close(run(x, state, *masks), [*model.by_loop(x, state, *masks)])


class Closing(nn.Module):
    """Its step is a closure over a tensor that it computes."""

    def __init__(self, run=rnnprim.torch.scan):
        super().__init__()
        self.cell, self.run = nn.GRUCell(WIDTH, WIDTH), run

    def forward(self, x, h):
        gain = h.sigmoid()
        return self.run(lambda x, h: (h := self.cell(x * gain, h), h), x, h)


@pytest.mark.recent
def test_a_compiled_function_runs_a_closure_natively():
    torch.compiler.reset()
    model, x, h = Closing(), torch.randn(5, 3, WIDTH, requires_grad=True), torch.randn(3, WIDTH)
    found = outcome(torch.compile(model, backend="aot_eager"), model, x, h)
    assert report()[-1].in_rnnprim and "Closing" in report()[-1].name
    model.run = loop
    assert_close(found, outcome(model, model, x, h))


@pytest.mark.recent
def test_compiling_gives_a_cell_with_a_side_effect_no_further_step():
    torch.compiler.reset()
    calls = []
    layer = Scan(Lambda(lambda m, x, h: calls.append(None) or x + h))
    with pytest.warns(UserWarning, match="side effect"):
        torch.compile(layer, backend="eager")(torch.ones(5, 2, 3), torch.ones(2, 3))
    assert len(calls) == 5


@pytest.mark.recent
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_open", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_closure_is_exported(is_open):
    model, x, h = Closing(), torch.randn(5, 3, WIDTH), torch.randn(3, WIDTH)
    shapes = ({0: torch.export.Dim.DYNAMIC}, None) if is_open else None
    program = torch.export.export(model, (x, h), dynamic_shapes=shapes).module()
    x = x[:3] if is_open else x
    assert_close(program(x, h), model(x, h))
