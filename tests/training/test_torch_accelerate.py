"""`accelerate`, `restore` and `report`, on subclasses, reparametrized layers and frozen weights."""

import abc
import copy
import io
import pickle

import pytest
import torch
from cases import error, same_bits
from modules import CELLS, KINDS, in_rnnprim, inputs, outcome, pair, tensors
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import rnnprim
import rnnprim.torch as drop_in
from rnnprim.torch import accelerate, report, restore
from rnnprim.torch._layers import packed

each = pytest.mark.parametrize


class Doubling(abc.ABC, nn.RNNBase):
    def forward(self, x, hx=None):
        y, state = super().forward(x, hx)
        return self.factor() * y, state

    @abc.abstractmethod
    def factor(self): ...


class Doubled(Doubling, nn.LSTM):
    def factor(self):
        return 2


def subclassed():
    return Doubled(5, 7)


def normalized():
    return parametrizations.spectral_norm(Doubled(5, 7), "weight_hh_l0")


def pruned():
    return prune.l1_unstructured(nn.GRU(5, 7), "weight_ih_l0", 0.5)


def twins(make):
    return [(torch.manual_seed(0), make())[1] for _ in range(2)]


@each("make", [subclassed, normalized, pruned])
def test_a_changed_layer_trains_as_before_and_is_restored(make):
    ours, theirs = twins(make)
    given = inputs(accelerate(ours))
    for _ in range(2):
        assert error(outcome(ours, *given), outcome(theirs, *given)) < 2e-5 and in_rnnprim(ours)
        for module in ours, theirs:
            torch.optim.SGD(module.parameters(), 0.1).step()
    assert restore(ours) is ours and vars(ours).keys() == vars(theirs).keys()
    assert type(ours).__mro__[1:] == type(theirs).__mro__[1:]
    assert error(outcome(ours, *given), outcome(theirs, *given)) < 2e-5


@each("mode", [torch.no_grad, torch.enable_grad])
@each("kind", ["GRU", "GRUCell", "RNNCell"])
def test_computed_weights_are_read_as_often_as_torch_reads_them(kind, mode):
    results, name = [], "weight_hh_l0" if kind == "GRU" else "weight_hh"
    for module in pair(kind, 5, 7):
        torch.manual_seed(0)
        parametrize.register_parametrization(module, name, nn.Dropout())
        with mode():
            results.append([module(torch.ones(1, 5), torch.ones(1, 7)) for _ in range(3)])
    torch.testing.assert_close(*results)


@torch.no_grad()
def test_a_parametrization_can_be_removed_from_an_accelerated_layer():
    layer = accelerate(normalized()).eval()
    x, _ = inputs(layer)
    expected, other = layer(x), copy.deepcopy(layer)
    torch.testing.assert_close(other(x), expected)
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    torch.testing.assert_close(layer(x), expected)
    assert in_rnnprim(layer) and in_rnnprim(other) and type(restore(layer)) is Doubled


@each("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_its_subclass_and_its_options(clone):
    model = nn.ModuleList([Doubled(5, 7), nn.GRUCell(5, 7)])
    accelerate(model, frozen=True, precision="int8")
    x = torch.randn(4, 5)
    with torch.no_grad():
        expected, other = tensors([module(x) for module in model]), clone(model)
        assert same_bits(tensors([module(x) for module in other]), expected) and in_rnnprim(other)
    assert [*map(type, other)] == [*map(type, model)]


def test_a_saved_drop_in_names_no_other_class_of_rnnprim():
    torch.save(layer := drop_in.GRUCell(5, 7), file := io.BytesIO())
    with torch.serialization.safe_globals([drop_in.GRUCell]):
        other = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    x = torch.randn(2, 5)
    assert torch.equal(other(x), layer(x)) and in_rnnprim(other)


@each("kind", [*KINDS, *CELLS])
def test_a_bare_module_becomes_its_drop_in_and_goes_back(kind):
    module = getattr(nn, kind)(2, 3)
    assert type(accelerate(accelerate(module))) is getattr(drop_in, kind)
    assert type(restore(module)) is getattr(nn, kind) and b"rnnprim" not in pickle.dumps(module)


def test_a_class_assigned_by_hand_works():
    layer = nn.GRU(5, 7)
    expected, layer.__class__ = layer(x := torch.randn(4, 5)), drop_in.GRU
    torch.testing.assert_close(copy.deepcopy(layer)(x), expected)
    torch.testing.assert_close(layer(x), expected)


def test_a_subclass_that_overrides_a_helper_of_forward_runs_in_torch():
    class Checked(nn.GRU):
        def check_input(self, x, sizes):
            raise OverflowError

    layer = accelerate(Checked(5, 7))
    with pytest.raises(OverflowError):
        layer(torch.zeros(4, 5))
    assert "overrides check_input" in report(layer)[0].reason


@pytest.fixture
def packings(monkeypatch):
    count, pack = [], packed.pack
    monkeypatch.setattr(packed, "pack", lambda *given: count.append(1) or pack(*given))
    return count


CHANGES = {
    "in place": lambda cell: cell.weight_hh.mul_(2),
    "loaded": lambda cell: cell.load_state_dict({k: -v for k, v in cell.state_dict().items()}),
    "replaced": lambda cell: setattr(cell, "bias_hh", nn.Parameter(-cell.bias_hh)),
    "new data": lambda cell: setattr(cell.weight_ih, "data", -cell.weight_ih),
    "pruned": lambda cell: prune.l1_unstructured(cell, "weight_hh", 0.5),
    "through data": lambda cell: cell.bias_hh.data[-1].fill_(3),
}


@each("frozen", [False, True])
@each("change", CHANGES)
def test_packed_weights_are_kept_until_they_change(change, frozen, packings):
    ours, theirs = pair("GRUCell", 5, 7)
    accelerate(ours, frozen=frozen)
    x, h = torch.randn(3, 5), torch.randn(3, 7)
    with torch.no_grad():
        before = [ours(x, h) for _ in range(3)][-1]
        CHANGES[change](ours), CHANGES[change](theirs)
        if frozen and change == "through data":
            assert torch.equal(ours(x, h), before)
            accelerate(ours, frozen=True)
        for _ in range(3):
            torch.testing.assert_close(ours(x, h), theirs(x, h))
    assert len(packings) == 2


def test_a_model_that_was_made_in_inference_mode_can_be_frozen(packings):
    with torch.inference_mode():
        ours, theirs = pair("LSTM", 5, 7)
        x = inputs(accelerate(ours, frozen=True))[0]
        torch.testing.assert_close([ours(x), ours(x)], [theirs(x)] * 2)
    assert len(packings) == 1


@each("precision", ["bf16", "int8", [("f32", "int16"), "f16"]], ids=str)
@each("kind, options", [*((kind, {}) for kind in KINDS), ("LSTM", {"proj_size": 3})])
def test_a_precision_gives_the_bits_of_astype_and_the_gradients_of_f32(kind, options, precision):
    ours, _ = pair(kind, 5, 7, 2, bidirectional=True, **options)
    x, state = inputs(ours)
    expected = rnnprim.from_torch(ours).astype(precision)(x.numpy(), state)
    exact = outcome(ours, x, state)
    accelerate(ours, frozen=True, precision=precision)
    for mode in torch.no_grad, torch.no_grad, torch.enable_grad:
        with mode():
            assert same_bits([part.detach() for part in tensors(ours(x, state))], expected)
    assert error(outcome(ours, x, state)[3:], exact[3:]) < 1e-6


@pytest.mark.parametrize("precision", [None, "int16"])
def test_a_frozen_layer_sees_the_step_of_a_fused_optimizer(precision):
    ours, theirs = pair("GRU", 5, 7)
    drop_in.accelerate(ours, frozen=True, precision=precision)
    x, found = torch.randn(6, 3, 5), []
    for layer in ours, theirs:
        with torch.no_grad():
            layer(x)
        layer(x)[0].sum().backward()
        torch.optim.SGD(layer.parameters(), lr=0.01, fused=True).step()
        with torch.no_grad():
            found.append(layer(x)[0])
    torch.testing.assert_close(*found, atol=2e-3, rtol=0)


def test_a_frozen_layer_still_trains():
    ours, theirs = pair("GRU", 5, 7)
    given = inputs(accelerate(ours, frozen=True))
    assert error(outcome(ours, *given), outcome(theirs, *given)) < 2e-5


def test_wrong_options_raise_and_change_nothing():
    model = nn.ModuleList([nn.GRU(2, 3, 2, dropout=0.5), nn.GRU(2, 3)])
    for options, kind, message in [
        ({"precision": "int8"}, ValueError, "needs frozen=True"),
        ({"frozen": "yes"}, TypeError, "frozen must be True or False"),
        ({"frozen": True, "precision": "int4"}, ValueError, "precision.*int4"),
        ({"frozen": True, "precision": ["f32", "int8"]}, ValueError, "precision has 2"),
    ]:
        with pytest.raises(kind, match=message):
            accelerate(model, **options)
    assert {*map(type, model)} == {nn.GRU}
    with pytest.raises(ValueError, match=r"dropout is on: call eval\(\)"):
        accelerate(model, frozen=True, precision="int8")[0](torch.zeros(4, 2))
    for function in accelerate, restore, report:
        with pytest.raises(TypeError, match=r"model is a dict; expected a torch\.nn\.Module"):
            function({})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.quantize")
def test_accelerate_says_why_it_found_nothing():
    quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.GRU(2, 3)))
    for model, message in [
        (nn.Linear(2, 3), "has no RNN, LSTM or GRU"),
        (nn.Sequential(nn.GRU(2, 3).double()), "0: a weight is torch.float64"),
        (nn.GRUCell(2, 3, device="meta"), "the model: a weight is not on the CPU"),
        (torch.jit.script(nn.GRUCell(2, 3)), "TorchScript"),
        (quantized, "0: it is quantized"),
    ]:
        with pytest.warns(UserWarning, match=f"found nothing to speed up.*{message}"):
            accelerate(model)


def test_the_report_has_a_row_for_each_recurrent_module():
    class Own(nn.Module):
        def _why_not_rnnprim(self):
            return "its own reason"

    model = accelerate(nn.ModuleDict({name: nn.GRU(2, 3) for name in ("fast", "wide", "idle")}))
    model.update({"late": nn.LSTMCell(2, 3), "own": Own(), "other": nn.Linear(2, 3)})
    model.fast(torch.zeros(4, 2)), model.wide.double()(torch.zeros(4, 2).double())
    assert str(report(model)).splitlines() == [
        "module  class     in rnnprim  why not",
        "fast    GRU       yes",
        "wide    GRU       no          input is float64",
        "idle    GRU       no          no call has reached it",
        "late    LSTMCell  no          accelerate has not been called on it",
        "own     Own       no          its own reason",
    ]


def test_a_report_opens_under_the_names_that_the_last_release_pickled():
    found = report(accelerate(nn.GRU(5, 7)))
    pickled = pickle.dumps(found, 2).replace(b"\nModuleR", b"\nR")
    assert b"ModuleR" not in pickled and pickle.loads(pickled) == found
