"""PyTorch's modules and state dicts, live and from each kind of file, against PyTorch itself."""

import io
import itertools
import re
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from rnnprim.formats import from_torch, load, read_tensors
from rnnprim.torch import AUGRU

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

WRITERS = {
    "model.pt": torch.save,
    "legacy.pth": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "model.safetensors": safetensors.torch.save_file,
    "model.npz": lambda state, path: np.savez(path, **state),
    "compressed.npz": lambda state, path: np.savez_compressed(path, **state),
}
KINDS = [
    (nn.RNN, {}),
    (nn.RNN, {"nonlinearity": "relu"}),
    (nn.GRU, {}),
    (nn.LSTM, {}),
    (nn.LSTM, {"proj_size": 3}),
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    def write(state):
        WRITERS[request.param](state, tmp_path / request.param)
        return tmp_path / request.param

    return write


def assert_matches(net, module):
    x = torch.randn(4, 4, module.input_size)  # square, so that a wrong layout fits
    with torch.no_grad():
        torch.testing.assert_close(as_tensors(net(x.numpy())), module(x), rtol=0, atol=2e-6)


def as_tensors(item):
    return tuple(map(as_tensors, item)) if isinstance(item, tuple) else torch.from_numpy(item)


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_live_modules_match_with_every_option(kind, options):
    for depth, *flags in itertools.product([1, 3], *[[False, True]] * 3):
        flags = dict(zip(["bias", "batch_first", "bidirectional"], flags, strict=True))
        module = kind(5, 7, depth, **flags, **options)
        assert_matches(from_torch(module), module)


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_files_match(write, kind, options):
    module = kind(5, 7, 2, bidirectional=True, batch_first=True, **options)
    path = write(module.state_dict())
    assert_matches(load(path, batch_first=True, nonlinearity=options.get("nonlinearity")), module)


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_cell_modules_load_as_one_layer(write, kind):
    cell, x = kind(5, 7), torch.randn(3, 2, 5)
    state = None
    for frame in x:
        state = cell(frame, state)
    h = (state[0] if kind is nn.LSTMCell else state).detach()
    for net in (from_torch(cell), load(write(cell.state_dict()))):
        np.testing.assert_allclose(net(x.numpy())[0][-1], h, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", ["model.pt", "legacy.pth", "model.safetensors"])
def test_other_float_types_load_as_f32(tmp_path, name, dtype):
    module = nn.GRU(5, 7).to(dtype)
    WRITERS[name](module.state_dict(), tmp_path / name)
    for net in (load(tmp_path / name), from_torch(module)):
        assert net.precision == "f32"
        assert_matches(net, module.float())


def test_a_saved_module_supplies_its_own_settings(tmp_path):
    module = nn.RNN(5, 7, nonlinearity="relu", batch_first=True)
    torch.save(nn.ModuleDict({"rnn": module}), tmp_path / "whole.pt")
    assert_matches(load(tmp_path / "whole.pt"), module)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_archive_loads(tmp_path):
    module = nn.LSTM(5, 7, 2)
    torch.jit.script(module).save(tmp_path / "script.pt")
    assert_matches(load(tmp_path / "script.pt"), module)


def test_a_name_picks_one_of_several(write):
    parts = nn.ModuleDict(
        {"encoder": nn.LSTM(5, 7), "decoder": nn.GRU(5, 7), "fc": nn.Linear(7, 2)}
    )
    model = nn.ModuleDict({"module": parts})
    path = write(model.state_dict())
    for name in ("module.decoder", "module.decoder.", "decoder"):
        for net in (
            load(path, name),
            from_torch(model, name),
            from_torch(read_tensors(path), name),
        ):
            assert_matches(net, parts["decoder"])
    with pytest.raises(ValueError, match="holds 2 recurrent layers; pick one with name=") as error:
        load(path)
    assert all(f"'module.{name}'" in str(error.value) for name in ("encoder", "decoder"))
    with pytest.raises(ValueError, match="pick one with prefix="):
        from_torch(model)
    with pytest.raises(ValueError, match=r"no recurrent layer named 'coder'; it has 'module\."):
        load(path, "coder")


def test_a_lone_layer_needs_no_name():
    module = nn.GRU(5, 7)
    assert_matches(from_torch({"epoch": 3, "model": {"module.rnn": module.state_dict()}}), module)


def test_each_missing_key_is_named():
    state = nn.LSTM(5, 7, 2, bidirectional=True, proj_size=3).state_dict(prefix="rnn.")
    for key in state:
        with pytest.raises(ValueError, match=re.escape(f"{key!r} is missing")):
            from_torch({other: state[other] for other in state if other != key})


def test_each_misshapen_or_integer_tensor_is_refused():
    state = nn.GRU(5, 7, 2, bidirectional=True).state_dict()
    for key, value in state.items():
        for wrong in (value[1:], value[None], value[:0], value.int()):
            with pytest.raises(ValueError, match=f"{key} has (shape|dtype)"):
                from_torch(state | {key: wrong})


def test_a_stray_key_is_refused():
    with pytest.raises(ValueError, match="'weight_ih' does not belong"):
        from_torch(nn.GRU(5, 7).state_dict() | {"weight_ih": torch.ones(21, 5)})


@pytest.mark.parametrize(
    ("source", "nonlinearity", "cause"),
    [
        (nn.LSTM(2, 2).state_dict(), "relu", "applies to a plain RNN"),
        (nn.RNN(2, 2), "relu", "the model has 'tanh'"),
        (nn.RNN(2, 2).state_dict(), "gelu", "one of 'tanh', 'relu'"),
    ],
)
def test_a_nonlinearity_that_cannot_apply_is_refused(source, nonlinearity, cause):
    with pytest.raises(ValueError, match=cause):
        from_torch(source, nonlinearity=nonlinearity)


def test_arguments_of_the_wrong_type_are_refused(write):
    path = write(nn.GRU(2, 2).state_dict())
    for call, name in [
        (lambda: from_torch(path), "module_or_mapping"),
        (lambda: load(0), "path"),
        (lambda: load(path, 0), "name"),
        (lambda: load(path, batch_first="no"), "batch_first"),
    ]:
        with pytest.raises(TypeError, match=name):
            call()


def test_a_file_without_a_recurrent_layer_says_so(write):
    path = write(nn.Linear(2, 2).state_dict())
    with pytest.raises(ValueError, match=re.escape(f"{path} holds no recurrent layer")):
        load(path)


def test_a_truncated_file_is_refused(write):
    path = write(nn.GRU(5, 7).state_dict())
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=re.escape(f"{path}: ") + ".*truncated"):
        load(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"<!DOCTYPE html>", "a web page"),
        ((2**40).to_bytes(8, "little") + b"{}", "(header too large|HeaderTooLarge)"),
    ],
)
def test_a_file_of_the_wrong_kind_is_refused(tmp_path, data, cause):
    (tmp_path / "model.bin").write_bytes(data)
    with pytest.raises(ValueError, match=rf"model\.bin: .*{cause}"):
        load(tmp_path / "model.bin")


def test_npz_skips_pickles_and_reads_any_byte_order(tmp_path):
    np.savez(tmp_path / "a.npz", config={"a": 1}, w=np.arange(3, dtype=">f4"))
    (name, array), *others = read_tensors(tmp_path / "a.npz").items()
    assert (name, array.tolist(), array.dtype.isnative, others) == ("w", [0, 1, 2], True, [])


def test_an_npz_header_that_claims_too_much_is_refused(tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("w.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"w\.npy claims more data than the file holds"):
        read_tensors(tmp_path / "a.npz")


def test_an_augru_module_keeps_its_attention(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"layer": AUGRU(3, 4, 2, batch_first=True)})
    x, attention = torch.randn(2, 5, 3), torch.rand(2, 5, 1)
    expected = model.layer(x, attention)[0].detach()
    torch.save(model, tmp_path / "whole.pt")
    for net in (from_torch(model), load(tmp_path / "whole.pt")):
        assert net.cell == "lbr_augru"
        np.testing.assert_allclose(net(x, attention=attention)[0], expected, atol=1e-6)
