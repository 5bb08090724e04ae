"""Tensors of each type and form, and files as people download them."""

import hashlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_models import assert_close, detector, detector_feeds, noise, parse, session

import rnnprim
from rnnprim.formats._files import files_read

each = pytest.mark.parametrize
FEEDS = detector_feeds()
PLAIN = ["f2", "f4", "f8", "c8", "c16", "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
NARROW = ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT8E8M0"]
NARROW += ["FLOAT6E2M3", "FLOAT6E3M2", "FLOAT4E2M1", "UINT4", "INT4", "UINT2", "INT2"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    """File names are relative, so that the folder's name cannot match in an error message."""
    monkeypatch.chdir(tmp_path)


def read(*tensors, sparse=()):
    graph = helper.make_graph([], "g", [], [], tensors, sparse_initializer=sparse)
    Path("m.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    return rnnprim.read_tensors("m.onnx")


@each("code", PLAIN)
@each("shape", [(), (0, 2), (2, 3)])
def test_a_plain_type_is_read_from_raw_data_and_from_a_list(code, shape):
    array = np.asarray(np.abs(noise(*shape)) * 40 * (1 + 2j if code[0] == "c" else 1)).astype(code)
    raw = numpy_helper.from_array(array, "raw")
    listed = helper.make_tensor("listed", raw.data_type, shape, array.ravel())
    for got in read(raw, listed).values():
        np.testing.assert_array_equal(got, array, strict=True)


@pytest.mark.recent
@each("kind", NARROW)
def test_every_code_of_a_narrow_type_has_the_value_that_ml_dtypes_gives(kind):
    bits = int(next(filter(str.isdigit, kind)))
    dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, kind))
    codes = np.arange(2**bits + 1).astype(np.uint8) % np.uint16(2**bits)  # an odd number of them
    array = codes.astype(np.uint8).view(dtype)
    raw = numpy_helper.from_array(array, "raw")
    listed = TensorProto(name="listed", data_type=raw.data_type, dims=raw.dims)
    listed.int32_data.extend(codes.tolist() if bits == 6 else raw.raw_data)
    wide = {"F": np.float32, "U": np.uint8, "I": np.int8}[kind[0]]
    for got in read(raw, listed).values():
        np.testing.assert_array_equal(got, array.astype(wide), strict=True)
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(array[got == 0]))


def with_int4(body):
    proto = parse(f"(float[N, 4] x) => (float[N, ?] y) {{ {body} }}", opset=21, scale=np.float32(2))
    proto.ir_version = 10
    proto.graph.initializer.add(name="q", data_type=22, dims=[4, 1], raw_data=b"\x87\x1f")
    proto.graph.initializer.add(name="zero", data_type=22, raw_data=b"\x01")
    return proto


def test_int4_weights_run():
    model = rnnprim.Model(with_int4("w = DequantizeLinear(q, scale, zero) y = MatMul(x, w)"))
    assert model.run(None, {"x": np.eye(4)})[0].ravel().tolist() == [12, -18, -4, 0]


@each("node", ["QuantizeLinear(x, scale, zero)", "CastLike(x, zero)"])
def test_a_node_that_would_compute_in_a_narrow_type_is_refused(node):
    with pytest.raises(ValueError, match=f"{node.partition('(')[0]} on type int4"):
        rnnprim.Model(with_int4(f"r = {node} y = Cast<to = 1>(r)"))


@each("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer_is_read_as_a_dense_one(indices):
    parts = [
        numpy_helper.from_array(np.float32([3, 4]), "w"),
        numpy_helper.from_array(np.int64(indices)),
    ]
    got = read(sparse=[helper.make_sparse_tensor(*parts, [2, 3])])
    assert got["w"].tolist() == [[0, 3, 0], [0, 0, 4]]


@each(
    "fields, message",
    [
        ({"dims": [3], "raw_data": bytes(8)}, "8 bytes, not 12"),
        ({"dims": [2**40, 2**40], "float_data": [1]}, "does not fit its shape"),
        ({"dims": [-1, -1], "float_data": [1]}, "negative size"),
        ({"dims": [2]}, "0 numbers, not 2"),
    ],
)
def test_data_that_does_not_fit_is_refused(fields, message):
    with pytest.raises(ValueError, match=f"'w'.*{message}"):
        read(TensorProto(name="w", data_type=TensorProto.FLOAT, **fields))


def save_apart(**options):
    onnx.save(detector(), "m.onnx", save_as_external_data=True, size_threshold=100, **options)


def into_a_cache(*names):
    """As the model hub keeps files: snapshots/main/NAME -> ../../blobs/HASH."""
    for folder in "snapshots/main", "blobs":
        Path(folder).mkdir(parents=True)
    for name in names:
        blob = Path(name).rename(Path("blobs", hashlib.sha256(Path(name).read_bytes()).hexdigest()))
        Path("snapshots/main", name).symlink_to("../.." / blob)
    return Path("snapshots/main", names[0])


def assert_opens(path):
    assert_close(rnnprim.Model(path).run(None, FEEDS), session(detector()).run(None, FEEDS))
    assert rnnprim.load(path).hidden_size == 24
    assert np.array_equal(rnnprim.read_tensors(path)["dense"], noise(24, 3))


@pytest.mark.posix
def test_external_data_opens_in_a_cache_of_links():
    save_apart(all_tensors_to_one_file=False)
    path = into_a_cache("m.onnx", *(name for name in os.listdir() if name != "m.onnx"))
    assert_opens(path)
    assert {file.resolve() for file in files_read(path)} == set(Path.cwd().glob("blobs/*"))


@pytest.mark.posix
def test_external_data_opens_beside_the_target_of_a_link():
    save_apart(location="m.data")
    Path("elsewhere").mkdir()
    Path("elsewhere/link.onnx").symlink_to("../m.onnx")
    assert_opens("elsewhere/link.onnx")


def edit_entries(**changes):
    """Of each external tensor. None removes one."""
    proto = onnx.load("m.onnx", load_external_data=False)
    for tensor in proto.graph.initializer:
        entries = {entry.key: changes.get(entry.key, entry.value) for entry in tensor.external_data}
        del tensor.external_data[:]
        for key, value in entries.items():
            if value is not None:
                tensor.external_data.add(key=key, value=value)
    Path("m.onnx").write_bytes(proto.SerializeToString())


def test_external_data_needs_no_length():
    save_apart(location="m.data")
    edit_entries(length=None)
    assert_opens("m.onnx")


@pytest.mark.posix
@each("location", ["../../m.data", "link.data"])
def test_external_data_in_neither_folder_is_refused_but_listed(location):
    save_apart(location="m.data")
    edit_entries(location=location)
    path = into_a_cache("m.onnx")
    Path("snapshots/main/link.data").symlink_to("../../m.data")
    with pytest.raises(ValueError, match=f"{location}' lies outside"):
        rnnprim.Model(path)
    assert files_read(path) == [path, Path("m.data").resolve()]


def test_the_files_of_attributes_in_subgraphs_are_listed():
    text = """(bool flag) => (float[2] y) { y = If(flag) <
        then_branch = yes () => (float[2] a) { a = Constant<value = float[2] {1, 2}>() },
        else_branch = no () => (float[2] b) { b = Constant<value = float[2] {3, 4}>() }> }"""
    proto = parse(text)
    tensor = proto.graph.node[0].attribute[1].g.node[0].attribute[0].t
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value="b.data")
    np.array([5, 6], "<f4").tofile("b.data")
    Path("m.onnx").write_bytes(proto.SerializeToString())
    assert files_read("m.onnx") == [Path("m.onnx"), Path("b.data").resolve()]
    assert rnnprim.Model("m.onnx").run(None, {"flag": False})[0].tolist() == [5, 6]


LEGACY_NUMBER = 0x1950A86A20F9469CFC6C  # torch.save's older format starts with its pickle
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\nsize 2327524\n"
FAILED_DOWNLOADS = [
    (POINTER, "Git LFS pointer"),
    ("\n" * 50 + '<!DOCTYPE html>\n<html lang="en"></html>', "web page.*HTML"),
    ("\ufeff<HTML><body>Sign in</body></HTML>", "web page"),
    ('<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "web page"),
]


@each("text, message", FAILED_DOWNLOADS, ids=["pointer", "page", "marked", "xml"])
def test_a_failed_download_is_called_what_it_is(text, message):
    for name in "m.onnx", "m.pt", "m.safetensors", "m.npz", "m.keras", "m.h5":
        Path(name).write_bytes(text.encode())
        for opener in rnnprim.Model, rnnprim.load, rnnprim.read_tensors:
            with pytest.raises(ValueError, match=f"{name}: it is a {message}"):
                opener(name)
    with pytest.raises(ValueError, match=message):
        rnnprim.Model(text.encode())
    Path("folder").mkdir()
    Path("folder/model.weights.h5").write_bytes(text.encode())
    with pytest.raises(ValueError, match=message):
        rnnprim.load("folder")
    save_apart(location="m.data")
    Path("m.data").write_bytes(text.encode())
    for opener in rnnprim.Model, rnnprim.load:
        with pytest.raises(ValueError, match=f"'m.data': it is a {message}"):
            opener("m.onnx")


@each("head", [b"PK\x03\x04", pickle.dumps(LEGACY_NUMBER, 2), b"\x89HDF\r\n\x1a\n"])
def test_another_frameworks_file_is_not_called_a_damaged_model(head):
    Path("m.bin").write_bytes(head + bytes(40))
    for source in "m.bin", head + bytes(40):
        with pytest.raises(ValueError, match=r"it is not ONNX.*rnnprim\.load"):
            rnnprim.Model(source)


def test_a_file_in_onnx_runtimes_own_format_is_called_that():
    Path("m.ort").write_bytes(b"\x14\0\0\0ORTM" + bytes(40))
    for opener in rnnprim.Model, rnnprim.load:
        with pytest.raises(ValueError, match=r"\.ort format"):
            opener("m.ort")


def test_a_file_past_the_limit_is_refused_unread():
    with open("m.onnx", "wb") as file:
        file.write(b"\x08\x08")
        file.truncate(2**31)
    for opener in rnnprim.Model, rnnprim.load:
        with pytest.raises(ValueError, match="less than 2 GiB"):
            opener("m.onnx")


def test_reading_imports_neither_onnx_nor_onnx_runtime():
    onnx.save(detector(), "m.onnx")
    np.savez("feeds.npz", **FEEDS)
    script = """import sys, numpy as np, rnnprim
np.save("y.npy", rnnprim.Model("m.onnx").run(["y"], np.load("feeds.npz"))[0])
rnnprim.load("m.onnx"), rnnprim.read_tensors("m.onnx")
assert not {"onnx", "onnxruntime"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_close([np.load("y.npy")], session(detector()).run(["y"], FEEDS))
