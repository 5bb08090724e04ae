"""The `rnnprim` command with --whole."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import same_bits
from onnx_models import detector, detector_feeds

import rnnprim
from rnnprim._cli import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line beside a model and its feeds; gives status, output and errors."""
    monkeypatch.chdir(tmp_path)
    onnx.save(detector(), "m.onnx")
    np.savez("in.npz", **detector_feeds())
    return lambda line: (main(shlex.split(f"{line} --whole")), *capsys.readouterr())


def test_a_model_is_converted_inspected_and_run(command):
    assert command("convert m.onnx -o m.safetensors --precision bf16")[0] == 0
    lines = command("inspect m.safetensors")[1].splitlines()
    assert {"input 'x': tensor(float) ['N', 2, 9]", "product 'scores': bf16"} < set(lines)
    assert command("run m.safetensors in.npz -o out.npz") == (0, "", "")
    expected = rnnprim.Model("m.onnx").astype("bf16").run(None, detector_feeds())
    with np.load("out.npz") as outputs:
        assert same_bits([outputs["y"], outputs["next"]], expected)


def test_a_model_is_calibrated_on_files_of_feeds(command):
    status, printed, _ = command("convert m.onnx -o m.safetensors --calibrate in.npz --tolerance 1")
    assert status == 0
    assert "scores" in printed
    assert set(rnnprim.Model("m.safetensors").precisions.values()) == {"int8"}


@pytest.mark.parametrize(
    "line, message",
    [
        ("run m.onnx in.npz -o out --name gru", "--name is for one layer"),
        ("run m.onnx m.onnx -o out", "no input 'kernel'"),
        ("run m.onnx in.npz -o in.npz", "also an input"),
        ("convert m.onnx -o out --precision f32,int8", "precision must be one of"),
        ("inspect in.npz", "in.npz: "),
    ],
)
def test_a_fault_is_one_line_and_writes_nothing(command, line, message):
    status, _, error = command(line)
    assert (status, error.count("\n")) == (1, 1)
    assert message in error
    assert not Path("out").exists()
