"""All that belongs to a PyTorch layer is used, or refused by name."""

import contextlib
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, parametrize, prune

from rnnprim import from_torch, load, read_tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning"
)
each = pytest.mark.parametrize
X = np.random.default_rng(0).standard_normal((4, 4, 3), np.float32)  # square, so any layout fits


@pytest.fixture(autouse=True)
def seeded_in_a_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


def saved(contents, *name):
    torch.save(contents, "m.pt")
    return load("m.pt", *name)


def assert_matches(net, module):
    expected = module.eval()(torch.from_numpy(X))[0].detach()
    np.testing.assert_allclose(net(X)[0], expected, atol=1e-5)


def pruned_norm(module, name):
    nn.utils.weight_norm(module, name)
    prune.random_unstructured(module, f"{name}_g", 0.3)
    module._forward_pre_hooks.move_to_end(next(reversed(module._forward_pre_hooks)), last=False)


DERIVATIONS = {
    "old norm": nn.utils.weight_norm,
    "old norm of columns": lambda m, name: nn.utils.weight_norm(m, name, dim=1),
    "old norm of all": lambda m, name: nn.utils.weight_norm(m, name, dim=None),
    "norm": parametrizations.weight_norm,
    "norm of columns": lambda m, name: parametrizations.weight_norm(m, name, dim=1),
    "old spectral": nn.utils.spectral_norm,
    "old spectral of columns": lambda m, name: nn.utils.spectral_norm(m, name, dim=1),
    "spectral": parametrizations.spectral_norm,
    "spectral of columns": lambda m, name: parametrizations.spectral_norm(m, name, 50, dim=1),
    "pruned": lambda m, name: prune.random_unstructured(m, name, 0.5),
    "pruned norm": pruned_norm,
}


@each("kind", [nn.RNN, nn.GRU])
@each("derive", DERIVATIONS.values(), ids=DERIVATIONS)
def test_derived_weights_are_computed(kind, derive):
    module = kind(3, 5, 2, bias=False, bidirectional=True)
    for name in [name for name, _ in module.named_parameters() if "l1" in name]:
        derive(module, name)
    module(torch.from_numpy(X))
    for parameter in module.parameters():  # as after a step of training
        parameter.data.mul_(1 + 0.02 * torch.rand_like(parameter))
    state = {key: value.clone() for key, value in module.state_dict().items()}
    nets = from_torch(module), saved({"net": state})
    torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)
    assert all(part.training for part in module.modules())
    for net in nets:
        assert_matches(net, module)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@each("derive", ["old norm", "norm", "pruned"])
def test_derived_weights_are_computed_from_an_unfolded_export(derive):
    module = nn.GRU(3, 5)
    for name in ("weight_hh_l0", "weight_ih_l0"):
        DERIVATIONS[derive](module, name)
    options = {"dynamo": False, "do_constant_folding": False}
    torch.onnx.export(module, (torch.from_numpy(X),), "m.onnx", **options)
    assert_matches(load("m.onnx"), module)


@each("step", [nn.Tanh(), nn.Dropout(0.5), None])
def test_any_parametrization_loads_live_and_is_named_in_a_file(step):
    module = nn.RNN(3, 3, 2, bias=False)
    for name in ("weight_ih_l1", "weight_hh_l1"):
        if step is None:
            parametrizations.orthogonal(module, name)
        else:
            parametrize.register_parametrization(module, name, step)
    assert_matches(from_torch(module), module)
    with pytest.raises(ValueError, match=r"weight_ih_l1\.original.*live module"):
        saved(module.state_dict())


@each("prefix", ["", "model.rnn."])
@each("extra", ["norm.weight", "peephole", "weight_hh_l0_scale", "weight_hh_l1_raw", "mask"])
def test_a_tensor_beside_the_weights_is_refused_by_name(prefix, extra):
    state = nn.LSTM(3, 4).state_dict(prefix=prefix)
    tensor = torch.ones(4, dtype=torch.bool if extra == "mask" else None)
    for way in (from_torch, saved):
        with pytest.raises(ValueError, match=f"'{prefix}{extra}' does not belong"):
            way(state | {prefix + extra: tensor})


def test_what_is_no_part_of_the_layer_is_left_alone():
    module = nn.GRU(3, 4)
    state = module.state_dict()
    assert_matches(saved(state | {"epoch": 3, "step": torch.tensor(9), "loss": 0.5}), module)
    assert_matches(from_torch(state | nn.GRU(2, 2).state_dict(prefix="other.")), module)
    np.savez("m.npz", enc_emb=X, **module.state_dict(prefix="enc_"))
    assert_matches(load("m.npz"), module)
    moments = {key: {"exp_avg": value} for key, value in state.items()}
    assert_matches(saved({"model": state, "optimizer": moments}), module)


def test_a_dropped_copy_is_not_taken_for_the_weight_in_its_wrapper():
    state = nn.LSTM(3, 4).state_dict(prefix="rnn.module.")
    with pytest.raises(ValueError, match=r"rnn\.weight_hh_l0_raw"):
        saved(state | {"rnn.weight_hh_l0_raw": torch.ones(16, 4)})


@each("change", [torch.Tensor.to_sparse, lambda t: t.to(torch.float8_e4m3fn), torch.Tensor.numpy])
def test_a_last_layer_that_cannot_be_read_is_not_dropped(change):
    state = nn.GRU(3, 4, 2).state_dict()
    state = {key: change(value) if "l1" in key else value for key, value in state.items()}
    assert from_torch(state).num_layers == 2
    with pytest.raises(ValueError, match=r"_l1 is .*dense float32"):
        saved(state)
    assert len(read_tensors("m.pt")) == 4


@pytest.mark.recent  # older safetensors cannot write float8
def test_a_last_layer_of_an_unknown_type_in_safetensors_is_not_dropped():
    state = nn.GRU(3, 4, 2).state_dict()
    state |= {key: value.to(torch.float8_e5m2) for key, value in state.items() if "l1" in key}
    safetensors.torch.save_file(state, "m.safetensors")
    with pytest.raises(ValueError, match="_l1 is of the type F8_E5M2"):
        load("m.safetensors")


def test_a_module_whose_last_layer_is_no_parameter_is_refused():
    module = nn.GRU(3, 4, 2, bias=False)
    del module.weight_ih_l1, module.weight_hh_l1
    for way in (from_torch, saved):
        with pytest.raises(ValueError, match="'weight_ih_l1' is missing"):
            way(module)


@each("wrap", [nn.DataParallel, checkpoint_wrapper, lambda m: torch.compile(m, backend="eager")])
def test_a_wrapper_changes_neither_the_name_nor_the_settings(wrap):
    module = nn.RNN(3, 4, nonlinearity="relu", batch_first=True)
    model = nn.ModuleDict({"a": wrap(nn.ModuleDict({"rnn": wrap(module)})), "b": module})
    model["twin"] = nn.RNN(3, 4)
    for name, parameter in module.named_parameters():
        setattr(model["twin"], name, parameter)
    for name, expected in (("a.rnn", module), ("b", module), ("twin", model["twin"])):
        assert_matches(from_torch(model, name), expected)
        if wrap is not checkpoint_wrapper:  # which cannot be pickled
            assert_matches(saved(model, name), expected)


def test_torchscript_supplies_the_nonlinearity():
    module = nn.RNN(3, 4, nonlinearity="relu")
    torch.jit.script(module).save("m.pt")
    assert_matches(load("m.pt"), module)
    assert_matches(from_torch(torch.jit.load("m.pt")), module)


class LSTMCell(nn.LSTMCell):
    gain = 1

    def forward(self, x, state):
        return super().forward(self.gain * x, state)


class GRU(nn.GRU):
    def forward(self, x, lengths):
        return super().forward(x[:lengths])


def test_a_class_with_its_own_forward_is_tried_or_warned_of():
    cell = LSTMCell(3, 4)
    assert from_torch(cell).cell == from_torch(cell, batch_first=True).cell == "lstm"
    cell.gain = 2
    with pytest.raises(ValueError, match="LSTMCell has its own forward"):
        from_torch(nn.Sequential(cell))
    with pytest.warns(UserWarning, match="GRU has its own forward"):
        from_torch(GRU(3, 4))
    with pytest.warns(UserWarning, match="LSTMCell is not a PyTorch class"):
        saved(cell)


@each("kind", [nn.LSTM, nn.GRUCell])
def test_a_quantized_layer_is_listed_and_refused_as_such(kind):
    model = nn.ModuleDict({"small": kind(3, 4), "plain": nn.RNN(3, 4)})
    model = torch.ao.quantization.quantize_dynamic(model, {kind})
    for way, source in ((from_torch, model), (saved, model), (saved, model.state_dict())):
        with pytest.raises(ValueError, match="holds 2 recurrent layers"):
            way(source)
        with pytest.raises(ValueError, match=r"'small' is quantized.*before quantization"):
            way(source, "small")


def test_a_spelt_out_cell_is_refused_with_its_keys():
    cell = nn.ModuleDict({"embed": nn.Embedding(2, 3), "h2h": nn.Linear(4, 16)})
    with pytest.raises(ValueError, match=r"it has 'h2h\.weight'.*give them to rnnprim\.RNN"):
        saved(cell.state_dict())


def test_a_checkpoint_packed_with_backslashes_loads():
    module = nn.GRU(3, 4)
    torch.save(module.state_dict(), "m.pt")
    with zipfile.ZipFile("m.pt") as old, zipfile.ZipFile("windows.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name.replace("/", "\\"), old.read(name))
    assert_matches(load("windows.pt"), module)


def test_no_flipped_bit_in_an_npz_directory_or_header_changes_the_network(tmp_path):
    module = nn.RNN(40, 40, 2, bias=False)  # each array is longer than zipfile's buffer
    np.savez("m.npz", **module.state_dict())
    data, weights = (tmp_path / "m.npz").read_bytes(), load("m.npz").weights
    header = data.index(b"(40, 40)")
    places = [*range(header - 45, header + 9), *range(data.index(b"PK\x01\x02"), len(data))]
    for place in places:
        damaged = bytearray(data)
        damaged[place] ^= 0x02 if place < header + 9 else 0xFF
        (tmp_path / "m.npz").write_bytes(damaged)
        with contextlib.suppress(ValueError):
            np.testing.assert_equal(load("m.npz").weights, weights, f"byte {place}")


def test_an_exported_program_is_named():
    torch.export.save(torch.export.export(nn.GRUCell(3, 4), (torch.ones(1, 3),)), "m.pt2")
    with pytest.raises(ValueError, match=r"torch\.export; save the model's state_dict"):
        load("m.pt2")
