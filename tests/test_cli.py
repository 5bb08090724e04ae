"""The `rnnprim` command."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rnnprim
import rnnprim.driver
from rnnprim._cli import main

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 4, 3), np.float32)


def state_dict(prefix, gates):
    return {
        f"{prefix}.weight_{side}_l{layer}": RNG.uniform(-1, 1, (3 * gates, 3))
        for side in ("ih", "hh")
        for layer in range(2)
    }


LSTM, PLAIN = state_dict("encoder", 4), state_dict("decoder", 1)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder of models and inputs; gives status, output and errors."""
    monkeypatch.chdir(tmp_path)
    np.savez("one.npz", **LSTM)
    np.savez("two.npz", **LSTM, **PLAIN)
    np.save("x.npy", X)
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def test_info_prints_the_report(command):
    status, out, _ = command("info")
    assert status == 0
    assert rnnprim.isa.active() in out


def test_inspect_lists_each_layer_and_why_one_cannot_load(command):
    np.savez("three.npz", **LSTM, **PLAIN, **{"broken.weight_ih": X[0]})
    status, out, _ = command("inspect three.npz")
    assert status == 0
    assert out.splitlines() == [
        f"'encoder': {rnnprim.from_torch(LSTM)!r}",
        f"'decoder': {rnnprim.from_torch(PLAIN)!r}",
        "'broken': cannot be loaded: three.npz: the key 'broken.weight_hh' is missing",
    ]


@pytest.mark.parametrize("x", [X, X[0], X[:0], np.asfortranarray(X), X.astype(">f8")], ids=np.shape)
def test_run_writes_y(command, x):
    np.save("x.npy", x)
    assert command("run one.npz x.npy -o 'résultat 1'") == (0, "", "")
    np.testing.assert_array_equal(np.load("résultat 1"), rnnprim.from_torch(LSTM)(x)[0])


def test_run_takes_the_loaders_keywords_and_lengths(command):
    np.save("n.npy", [4, 0, 2, 1])
    options = "--name decoder --batch-first --nonlinearity relu --lengths n.npy"
    assert command(f"run two.npz x.npy -o y.npy {options}")[0] == 0
    net = rnnprim.from_torch(PLAIN, batch_first=True, nonlinearity="relu")
    np.testing.assert_array_equal(np.load("y.npy"), net(X, lengths=[4, 0, 2, 1])[0])


def test_run_takes_attention(command):
    net = rnnprim.RNN("vanilla_augru", *RNG.uniform(-1, 1, (2, 1, 1, 3, 3, 3)))
    net.save("augru.safetensors")
    np.save("a.npy", X[..., :1])
    assert command("run augru.safetensors x.npy --attention a.npy -o y.npy")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy"), net(X, attention=X[..., :1])[0])


@pytest.mark.parametrize(
    ("option", "precision"),
    [
        ("", "f32"),
        ("--precision bf16", "bf16"),
        ("--precision 'F16, int8'", ["f16", "int8"]),
        ("--precision f32/int16,int16", [("f32", "int16"), "int16"]),
        ("--precision f16/int16", [("f16", "int16")] * 2),
    ],
)
def test_convert_saves_in_the_precision_asked(command, option, precision):
    expected = rnnprim.from_torch(LSTM).astype(precision)
    assert command(f"convert one.npz -o out {option}") == (0, f"out: {expected!r}\n", "")
    np.testing.assert_array_equal(rnnprim.load("out")(X)[0], expected(X)[0])


@pytest.mark.parametrize(("tolerance", "precision"), [(0.5, "int8"), (0, "f32")])
def test_convert_calibrates(command, tolerance, precision):
    status, out, _ = command(f"convert one.npz -o out --calibrate x.npy --tolerance {tolerance}")
    assert (status, rnnprim.load("out").precision) == (0, precision)
    assert f"tolerance {tolerance}" in out


def test_convert_passes_on_what_to_prefer(command, monkeypatch):
    monkeypatch.setattr(rnnprim, "calibrate", lambda net, _, **given: (net, given["prefer"]))
    convert = "convert one.npz -o out --calibrate x.npy"
    assert command(convert)[1].startswith("size\n")
    assert command(f"{convert} --prefer speed")[1].startswith("speed\n")
    assert "--prefer applies only" in command("convert one.npz -o out --prefer speed")[2]


def test_bench_hands_over_its_arguments_untouched(command, monkeypatch):
    seen = []
    monkeypatch.setattr(rnnprim.driver, "main", lambda argv: seen.append(argv) or 7)
    assert command("bench --alg=LBR_GRU sic8 -- --help ''")[0] == 7
    assert seen == [["--alg=LBR_GRU", "sic8", "--", "--help", ""]]


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("", 2, "COMMAND"),
        ("run one.npz x.npy", 2, "--output"),
        ("convert one.npz -o out --precision f16 --calibrate x.npy", 2, "not allowed with"),
        ("convert one.npz -o out --calibrate x.npy --tolerance 0,01", 2, "0,01"),
        ("convert one.npz -o out --tolerance 0.1", 1, "only with --calibrate"),
        ("convert one.npz -o out --precision int4", 1, "int4"),
        ("convert one.npz -o out --precision ''", 1, "precision"),
        ("convert one.npz -o ./one.npz", 1, "also an input"),
        ("convert one.npz -o out.ONNX", 1, "is a .safetensors file"),
        ("run one.npz x.npy -o out --lengths ''", 2, "--lengths: the file name is empty"),
        ("run one.npz x.npy -o out --attention=", 2, "--attention: the file name is empty"),
        ("run one.npz x.npy -o ''", 2, "--output: the file name is empty"),
        ("run one.npz '' -o out", 2, "input: the file name is empty"),
        ("convert one.npz -o out --calibrate x.npy ''", 2, "--calibrate: the file name is empty"),
        ("inspect ''", 2, "model: the file name is empty"),
        ("inspect gone.pt", 1, "gone.pt: No such file"),
        ("inspect .", 1, ".: Is a directory"),
        ("inspect x.npy", 1, "x.npy: not a PyTorch"),
        ("inspect none.npz", 1, "none.npz holds no recurrent layer"),
        ("inspect broken.npz", 1, "'weight_hh' is missing"),
        ("run two.npz x.npy -o out", 1, "pick one with --name: 'encoder', 'decoder'"),
        ("run one.npz x.npy -o out --nonlinearity relu", 1, "plain RNN"),
        ("run one.npz gone.npy -o out", 1, "gone.npy: No such file"),
        ("run one.npz two.npz -o out", 1, "two.npz holds 8 arrays; expected one"),
        ("run one.npz short.npy -o out", 1, "short.npy is not a whole .npy file"),
        ("run one.npz objects.npy -o out", 1, "objects.npy is not a whole .npy file"),
        ("run one.npz narrow.npy -o out", 1, "(4, 4, 2)"),
        ("run one.npz x.npy -o x.npy", 1, "also an input"),
        ("run one.npz x.npy -o gone/out", 1, "gone/out: No such file"),
        ("run one.npz x.npy -o .", 1, "not a regular file"),
        ("run one.npz x.npy -o results/", 1, "'results/' is not a regular file"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(command, line, status, cause):
    np.savez("none.npz", x=X)
    np.savez("broken.npz", weight_ih=X[0])
    np.save("narrow.npy", X[..., :2])
    np.save("objects.npy", [{}])
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result, out, err = command(line)
    assert (result, out, err.count("\n")) == (status, "", 1)
    assert cause in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(("argument", "status"), [("--version", 0), ("--help", 0), ("nothing", 2)])
def test_the_module_is_the_command(argument, status):
    result = subprocess.run([sys.executable, "-m", "rnnprim", argument], capture_output=True)
    assert result.returncode == status
    assert b"rnnprim" in result.stdout + result.stderr


def test_a_reader_that_stops_early_causes_no_traceback():
    line = [sys.executable, "-m", "rnnprim", "bench", "--mode=L", *["sic8"] * 5000]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_an_interrupt_causes_no_traceback(command, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(rnnprim.driver, "main", interrupt)
    assert command("bench") == (130, "", "")


def test_a_closed_pipe_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "rnnprim", "bench", "--mode=L", "t1mb1sic8"]
    done = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_name_that_the_output_cannot_encode_is_escaped(tmp_path):
    tensors = {"\u58f0.weight_ih_l0": np.ones((8, 3)), "\u58f0.weight_hh_l0": np.ones((8, 2))}
    np.savez(tmp_path / "net.npz", **tensors)
    words = [sys.executable, "-m", "rnnprim", "inspect", tmp_path / "net.npz"]
    printed = subprocess.check_output(words, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert b"\\u58f0" in printed
