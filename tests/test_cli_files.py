"""The `rnnprim` command spoils no file, and reads and writes the formats that names promise."""

import os
import shlex
import zipfile
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest

import rnnprim
from rnnprim._cli import main

RNG = np.random.default_rng(0)
X = RNG.standard_normal((5, 1, 160), np.float32)
TEXT = """<ir_version: 8, opset_import: ["": 17]>
    g (float[T, 1, 160] x) => (float[T, 1, 1, 4] y{}) {{ y, h = GRU<hidden_size = 4>(x, w, r) }}"""


def network(more_outputs=""):
    model, rng = onnx.parser.parse_model(TEXT.format(more_outputs)), np.random.default_rng(1)
    for name, shape in {"w": (1, 12, 160), "r": (1, 12, 4)}.items():
        weights = rng.normal(0, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def expected(x):
    return rnnprim.Model(network()).run(None, {"x": x})[0]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line beside a model and its input; gives the status and the errors."""
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "m.onnx")
    np.save("x.npy", X)
    return lambda line: (main(shlex.split(line)), capsys.readouterr().err)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def on_posix(*names):
    """Cases that need a symbolic link, which on Windows takes a privilege."""
    return [pytest.param(name, marks=pytest.mark.posix) for name in names]


def assert_refused(command, line, cause):
    before = contents()
    status, error = command(line)
    assert (status, error.count("\n")) == (1, 1)
    assert cause in error
    assert contents() == before


@pytest.mark.parametrize("whole", ["", "--whole"])
@pytest.mark.parametrize("start", ["convert model/m.onnx", "run model/m.onnx x.npy"])
@pytest.mark.parametrize(
    "output",
    ["model/w", "model/r", "hard", "gone/../model/w", "model/w/.", *on_posix("soft", "alias/w")],
)
def test_external_data_is_not_replaced_by_any_name(command, start, whole, output):
    os.mkdir("model")
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(network(), "model/m.onnx", save_as_external_data=True, **options)
    os.link("model/r", "hard")
    if os.name == "posix":
        os.symlink("model/w", "soft")
        os.symlink("model", "alias")
    assert_refused(command, f"{start} {whole} -o {output}", "also an input")
    assert command(f"{start} {whole} -o model/other")[0] == 0


@pytest.mark.posix
@pytest.mark.parametrize("name", ["", "model.weights.h5", "config.json", "metadata.json"])
def test_a_keras_folder_is_not_replaced_nor_a_file_in_it(command, name):
    os.mkdir("saved")
    h5py.File("saved/model.weights.h5", "w").close()
    for document in "config.json", "metadata.json":
        Path("saved", document).write_text("{}")
    os.symlink(f"saved/{name}", "link")
    for output in f"saved/{name}", "link":
        assert_refused(command, f"convert saved -o {output}", "also an input")


@pytest.mark.parametrize(
    "line",
    [
        "run m.onnx x.npy -o gone/../x.npy",
        "run m.onnx x.npy --lengths n.npy -o n.npy",
        "run m.onnx x.npy --attention n.npy -o ./n.npy",
        "convert m.onnx --calibrate x.npy n.npy -o n.npy",
    ],
)
def test_no_array_that_is_read_is_replaced(command, line):
    np.save("n.npy", [5])
    assert_refused(command, line, "also an input")


@pytest.mark.parametrize(
    "start", ["run m.onnx x.npy", "run --whole m.onnx x.npy", "convert m.onnx"]
)
@pytest.mark.parametrize(
    "name",
    [
        "y.csv",
        "Y.TXT",
        "y.npy.gz",
        "y.pt",
        "y.7z",
        ".wav",
        "'y.json '",
        "y.mat.",
        *on_posix("link"),
    ],
)
def test_a_name_of_another_format_is_refused(command, start, name):
    if name == "link":
        os.symlink("table.csv", "link")
    assert_refused(command, f"{start} -o {name}", "so it cannot be named")


def test_each_command_refuses_the_formats_of_the_other_and_standard_output(command):
    assert_refused(command, "convert m.onnx -o y.npy", "is a .safetensors file")
    assert_refused(command, "run m.onnx x.npy -o y.safetensors", "is a .npy or .npz file")
    assert_refused(command, "run m.onnx x.npy -o -", "not a regular file")


@pytest.mark.parametrize("whole", ["", "--whole"])
def test_run_writes_the_format_that_the_name_says(command, whole):
    for name in "y.npy", "y.NPZ", "gain-0.5":
        assert command(f"run m.onnx x.npy {whole} -o {name}") == (0, "")
    with np.load("y.NPZ") as archive:
        for y in np.load("y.npy"), archive["y"]:
            np.testing.assert_allclose(y.ravel(), expected(X).ravel(), atol=1e-6)
    assert zipfile.is_zipfile("gain-0.5") == bool(whole)


def test_several_outputs_or_inputs_do_not_fit_a_npy_file(command):
    onnx.save(network(", float[1, 1, 4] h"), "two.onnx")
    assert_refused(command, "run --whole two.onnx x.npy -o y.npy", "['y', 'h']; name a .npz file")
    model = network()
    model.graph.input.append(onnx.helper.make_tensor_value_info("gain", 1, []))
    onnx.save(model, "two.onnx")
    assert_refused(command, "run --whole two.onnx x.npy -o y.npz", "['x', 'gain']; save them")


@pytest.mark.parametrize("whole", ["", "--whole"])
def test_five_minutes_of_compressed_silence_are_an_ordinary_input(command, whole):
    silence = np.zeros((30_000, 1, 160), np.float32)
    np.savez_compressed("named.npz", x=silence)
    np.savez_compressed("unnamed.npz", silence)
    for name in "named.npz", "unnamed.npz":
        assert command(f"run m.onnx {name} {whole} -o y.npy") == (0, "")
        np.testing.assert_array_equal(np.load("y.npy").ravel(), expected(silence).ravel())
    assert command(f"convert m.onnx {whole} -o small --calibrate x.npy named.npz") == (0, "")


def test_an_archive_that_unpacks_past_the_limit_is_refused(command):
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.write("x.npy")
        archive.getinfo("x.npy").file_size = 3 << 29
    assert_refused(command, "run --whole m.onnx huge.npz -o y.npz", "past the limit of 1 GiB")


@pytest.mark.posix
def test_an_input_that_holds_no_numbers_is_named(command):
    np.savez("words.npz", x=["one"])
    os.mkfifo("pipe")
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("x.csv", "1,2")
    assert_refused(command, "run --whole m.onnx words.npz -o y.npz", "words.npz: x is an array of")
    np.savetxt("x.csv", X[:, 0], delimiter=",")
    for name in "other.zip", "x.csv":
        assert_refused(command, f"run m.onnx {name} -o y.npy", "not a .npy or .npz file")
    assert_refused(command, "run m.onnx pipe -o y.npy", "pipe is not a regular file")
