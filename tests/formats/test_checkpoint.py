"""The reader of what torch.save writes: real files, damaged ones and hand-built ones."""

import argparse
import collections
import io
import pickle
import random
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest
import torch

from rnnprim.formats import _pickle, load, read_tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*(invalid.* escape|torch.quantize_per_tensor)")
containers = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def save(contents, path, zipped=True, **options):
    torch.save(contents, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def assert_same(arrays, tensors):
    assert arrays.keys() == tensors.keys()
    for name, tensor in tensors.items():
        expected = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()
        np.testing.assert_array_equal(arrays[name], expected, strict=True)


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


class View:
    """Pickles as a tensor over storage "0", with any geometry."""

    def __init__(self, offset, shape, strides, length=4):
        self.arguments = (slice(length), offset, shape, strides, False, {})

    def __reduce__(self):
        return torch._utils._rebuild_tensor_v2, self.arguments


def craft(path, contents):
    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            if isinstance(item, slice):
                return "storage", torch.FloatStorage, "0", "cuda:3", item.stop
            return None

    stream = io.BytesIO()
    if isinstance(contents, bytes):
        stream.write(contents)
    else:
        Pickler(stream, protocol=2).dump(contents)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", stream.getvalue())
        archive.writestr("model/data/0", np.arange(4, dtype="<f4").tobytes())
    return path


@containers
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_type_and_view_reads_as_pytorch_has_it(path, zipped, protocol):
    base = torch.arange(24.0).reshape(2, 3, 4) - 7.5
    types = "float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 complex128"
    tensors = {name: base.abs().to(getattr(torch, name)) for name in types.split()}
    tagged = torch.ones(2)
    tagged.note = "has attributes"
    tensors |= {
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1, 1:, ::2],
        "expanded": base[0, 0].expand(5, 4),
        "scalar": base[1, 2, 3],
        "empty": base[:, 3:],
        "parameter": torch.nn.Parameter(base),
        "tagged": tagged,
        "long": torch.arange(150_000).to(torch.bfloat16),
        "ключ": base,
    }
    assert_same(read_tensors(save(tensors, path, zipped, pickle_protocol=protocol)), tensors)


@containers
def test_nested_tensors_get_dotted_names_and_other_things_are_left_out(path, zipped):
    a, b, c = torch.ones(2), torch.zeros(3), torch.full((1,), 2.0)
    contents = {
        "model": collections.OrderedDict(w=a),
        "optimizer": {"state": {7: {"mean": b}}, "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]},
        "history": [None, (c,), collections.deque([a])],
        "args": argparse.Namespace(tags={"x"}, best=np.float32(3), mean=b),
        "quantized": torch.quantize_per_tensor(a, 0.1, 0, torch.qint32),
        (1, 2): b"bytes",
    }
    contents["itself"] = contents
    expected = {"model.w": a, "optimizer.state.7.mean": b, "history.1.0": c, "history.2.0": a}
    assert_same(read_tensors(save(contents, path, zipped)), expected | {"args.mean": b})


@containers
def test_a_whole_module_reads_like_its_state_dict(path, zipped):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.GRU(3, 2))
    assert_same(read_tensors(save(model, path, zipped)), model.state_dict())


def test_tensors_of_one_storage_share_memory(path):
    flat = torch.arange(8.0)
    arrays = read_tensors(save({"a": flat[:6], "b": flat[2:]}, path))
    assert np.shares_memory(arrays["a"], arrays["b"])


def test_a_tensor_saved_from_a_gpu_reads(path):
    assert read_tensors(craft(path, {"t": View(1, (2,), (2,))}))["t"].tolist() == [1, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_file_from_a_big_endian_machine_reads(path, dtype):
    tensors = {"t": torch.linspace(-3, 3, 7).to(dtype)}

    def swap(name, data):
        if name.endswith("/data/0"):
            return np.frombuffer(data, f"u{dtype.itemsize}").byteswap().tobytes()
        return b"big" if name.endswith("/byteorder") else data

    rewrite(save(tensors, path), swap)
    assert_same(read_tensors(path), tensors)


def test_a_file_without_checksums_reads(path):
    tensors = {"t": torch.arange(5.0)}
    torch.serialization.set_crc32_options(False)
    try:
        save(tensors, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(read_tensors(path), tensors)


def test_a_changed_weight_fails_its_checksum(path):
    data = save({"t": torch.full((64,), 1.5)}, path).read_bytes()
    path.write_bytes(data.replace(np.array(1.5, "<f4").tobytes(), bytes(4), 1))
    with pytest.raises(ValueError, match=r"model\.pt.*CRC"):
        read_tensors(path)


@containers
def test_no_code_from_the_file_is_run(path, tmp_path, zipped):
    marker = tmp_path / "marker"

    class Creates:
        def __reduce__(self):
            return open, (str(marker), "w")

    assert list(read_tensors(save({"x": Creates(), "t": torch.ones(1)}, path, zipped))) == ["t"]
    assert not marker.exists()


def test_loading_needs_numpy_alone(path):
    save(torch.nn.LSTM(3, 4).state_dict(), path)
    blocked = ["torch", "onnx", "h5py", "keras", "safetensors", "ml_dtypes", "threadpoolctl"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked})); import rnnprim.formats; "
        "print(rnnprim.formats.load(sys.argv[1]).hidden_size)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "4\n"


def doubling(levels):
    node = []
    for _ in range(levels):
        node = [node, node]
    return node


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (View(0, (5,), (1,)), "more data than its storage"),
        (View(4, (), ()), "more data than its storage"),
        (View(0, (2,), (2**59,)), "more data than its storage"),
        (View(3, (2,), (-1,)), "malformed"),
        (View(-1, (2,), (1,)), "malformed"),
        (View(0, (2, 2), (1,)), "malformed"),
        (View(0, (1,) * 99, (1,) * 99), "malformed"),
        (View(0, (2.0,), (1,)), "malformed"),
        (View(0, (2**20, 2**20), (0, 0)), "100 times its size"),
        (View(0, (2,), (1,), length=2**50), "more data than the file holds"),
        ([View(0, (2,), (1,)), View(0, (2,), (1,), length=3)], "two types or lengths"),
        ({"a.b": View(0, (), ()), "a": {"b": View(0, (), ())}}, "two tensors are named 'a.b'"),
        (doubling(60), "100 times its size"),
        (b"\x80\x02)" + b"\x85" * 10_000 + b".", "nested more than 100 deep"),
        (b"\x80\x04\x8e" + (2**60).to_bytes(8, "little") + b".", "truncated or damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_geometry_and_nesting_are_refused(path, contents, cause):
    with pytest.raises(ValueError, match=rf"model\.pt: .*{cause}"):
        read_tensors(craft(path, contents))


def test_a_huge_memo_index_or_a_deep_key_costs_nothing(path):
    assert read_tensors(craft(path, b"\x80\x02}r\xff\xff\xff\x7f.")) == {}
    assert read_tensors(craft(path, b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.")) == {}


def test_an_index_past_the_instruction_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(_pickle, "MAX_INSTRUCTIONS", 100)
    with pytest.raises(ValueError, match="limit of 100 instructions"):
        read_tensors(save(list(range(200)), path))


def test_a_zip_bomb_is_refused(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", bytes(32 << 20))
    with pytest.raises(ValueError, match="100 times its size"):
        read_tensors(path)


@containers
def test_every_truncation_is_refused(path, zipped):
    data = save(torch.nn.GRUCell(2, 2).state_dict(), path, zipped).read_bytes()
    for length in range(32, len(data), 3):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"model\.pt: .*truncated"):
            read_tensors(path)


@pytest.mark.parametrize("target", ["legacy", "zip", "pickle"])
def test_fuzzed_files_load_or_are_refused_on_purpose(path, target, rounds=300):
    model = torch.nn.LSTM(2, 3, bidirectional=True, proj_size=2)
    contents = {"state": model.state_dict(), "whole": torch.nn.RNN(2, 2), "step": [1, 2.0]}
    original = save(contents, path, target != "legacy").read_bytes()
    rng = random.Random(target)

    def mutate(data):
        data = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, source, length = (
                rng.randrange(len(data)),
                rng.randrange(len(data)),
                rng.randrange(9),
            )
            byte = bytes([rng.choice([0, 1, 255, rng.randrange(256)])])
            new, old = rng.choice([(byte, 1), (b"", length), (data[source : source + length], 0)])
            data[at : at + old] = new
        return bytes(data)

    outcomes = collections.Counter()
    for _ in range(rounds):
        path.write_bytes(original if target == "pickle" else mutate(original))
        if target == "pickle":  # with a right checksum, so that the damage reaches the parser
            rewrite(path, lambda name, data: mutate(data) if name.endswith(".pkl") else data)
        try:
            read_tensors(path)
            load(path, "state")
            outcomes["loaded"] += 1
        except ValueError as error:
            assert str(error).startswith(str(path))
            from_zipfile = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
            assert isinstance(error.__cause__, (ValueError, *from_zipfile * (target == "zip")))
            outcomes["refused"] += 1
    assert min(outcomes["loaded"], outcomes["refused"]) > 0
