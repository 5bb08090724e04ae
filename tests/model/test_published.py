"""Published models, whole, against ONNX Runtime; and the voice detector on real speech."""

import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile
import voice_activity
from cases import same_bits
from fetch import fetch
from onnx_models import assert_close, session

import rnnprim
from bench.models import MODELS

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def detector():
    return rnnprim.Model(fetch(*voice_activity.MODEL))


@pytest.fixture(scope="module")
def samples():
    return voice_activity.read_audio(fetch(*voice_activity.RECORDING))


def assert_right(name):
    """Gives the model, its feeds and its results."""
    published = MODELS[name]
    model, feeds = rnnprim.Model(published.path()), published.feeds(size=-(-published.size // 8))
    results = model.run(None, feeds)
    assert_close(results, session(published.path()).run(None, feeds), 5e-5)
    return model, feeds, results


@pytest.mark.parametrize("name", MODELS)
def test_a_published_model_gives_onnx_runtimes_outputs_also_once_saved(name, tmp_path):
    model, feeds, results = assert_right(name)
    model.save(tmp_path / "model")
    assert same_bits(rnnprim.Model(tmp_path / "model").run(None, feeds), results)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["silero-256-calls", "gtcrn-frame", "pyannote-10s"])
def test_a_published_model_is_right_on_every_isa(isa, name):
    assert_right(name)


def test_a_stream_over_real_speech_gives_onnx_runtimes_probabilities(detector, samples):
    theirs, state, expected = session(fetch(*voice_activity.MODEL)), np.zeros((2, 1, 128), "f"), []
    for frame in voice_activity.frames(samples):
        speech, state = theirs.run(None, {"input": frame, "state": state, "sr": np.array(16000)})
        expected.append(speech.item())
    assert min(expected) < 0.01 < 0.99 < max(expected)
    np.testing.assert_allclose(voice_activity.probabilities(detector, samples), expected, atol=2e-5)


def test_the_detector_follows_its_sample_rate_and_keeps_rows_apart(detector):
    theirs, feeds = session(fetch(*voice_activity.MODEL)), MODELS["silero-frame"].feeds(size=37)
    narrow = feeds | {"input": feeds["input"][:, :288], "sr": np.array(8000)}
    for each in feeds, narrow, feeds:
        assert_close(detector.run(None, each), theirs.run(None, each))
    speech, state = detector.run(None, feeds)
    row = feeds | {"input": feeds["input"][20:21], "state": feeds["state"][:, 20:21]}
    assert same_bits(detector.run(None, row), [speech[20:21], state[:, 20:21]])


def test_a_recording_may_be_cut_anywhere(samples):
    model, frames = rnnprim.Model(MODELS["silero-recording"].path()), voice_activity.frames(samples)
    stream = model.stream({"h": "hn", "c": "cn"})
    (whole,) = stream.step(input=frames[:, 0])
    stream.reset()
    parts = [stream.step(input=part)[0] for part in np.split(frames[:, 0], [1, 8, 300])]
    assert same_bits(np.concatenate(parts), whole)


@pytest.mark.slow
def test_an_hour_of_audio_gives_the_same_bits_whole_and_streamed(samples):
    model = rnnprim.Model(MODELS["silero-recording"].path())
    hour, zero = np.resize(voice_activity.frames(samples), (112_500, 576)), np.zeros((1, 1, 128))
    stream = model.stream({"h": "hn", "c": "cn"})
    parts = [stream.step(input=minute)[0] for minute in np.split(hour, 60)]
    whole = model.run(None, {"input": hour, "h": zero, "c": zero})[0]
    assert same_bits(np.concatenate(parts), whole)
    assert whole[-2000:].min() < 0.01 < 0.99 < whole[-2000:].max()


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["voice_activity.py", *map(str, arguments)])
    voice_activity.main()


def test_the_example_finds_the_speech_that_the_recordings_makers_labelled(
    monkeypatch, capsys, tmp_path
):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    run_example(monkeypatch, "-o", tmp_path / "picture.svg")
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.splitlines() if line.startswith("speech")]
    labels = fetch(voice_activity.RECORDING[0], "pyannote/audio/sample/sample.rttm")
    times = np.arange(0, 30, 0.01)[:, None]
    starts, lengths = np.loadtxt(labels, usecols=(3, 4)).T
    first, last = np.array([(row[2], row[4]) for row in rows], float).T
    labelled = ((starts <= times) & (times < starts + lengths)).any(1)
    assert np.mean(labelled == ((first <= times) & (times < last)).any(1)) > 0.97
    assert ElementTree.parse(tmp_path / "picture.svg").getroot().tag.endswith("svg")


def test_the_demo_runs_one_program_on_both_engines_and_they_agree(monkeypatch, capsys, tmp_path):
    assert "rnnprim" not in voice_activity.APP.read_text("utf-8")
    monkeypatch.setattr(voice_activity, "TIMED_MINUTES", 1)
    run_example(monkeypatch, "-o", tmp_path / "picture.svg")
    printed = capsys.readouterr().out
    assert re.search(r"silero_vad.onnx +rnnprim +1875 ", printed)  # the launcher's report
    for engine in "ONNX Runtime", "rnnprim":
        assert re.search(rf"\n{engine} +\d+ ms +[\d.]+ us +[\d.]+ s\n", printed)
    assert 0 < float(re.search(r"differ by (\S+) at most", printed)[1]) < 1e-4


def test_the_demos_program_finds_what_the_stream_finds(detector, samples):
    run = voice_activity.run_app(fetch(*voice_activity.MODEL), fetch(*voice_activity.RECORDING))
    expected = voice_activity.probabilities(detector, samples)
    np.testing.assert_allclose(run.speech, expected, atol=2e-5)


def test_the_example_takes_silence_and_refuses_what_is_no_sound(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    soundfile.write("quiet.wav", np.zeros((300, 2)), 44100)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    run_example(monkeypatch, "quiet.wav")
    printed = capsys.readouterr().out
    assert printed.startswith("no speech") and printed.endswith("install onnxruntime\n")
    for arguments in ["voice_activity.svg", "-o", "other.svg"], ["quiet.wav", "-o", "quiet.wav"]:
        with pytest.raises(SystemExit, match=r"cannot be read as sound|would replace the sound"):
            run_example(monkeypatch, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("options, columns", [([], 6), (["--costs"], 5)])
def test_the_benchmark_runs(options, columns):
    command = [sys.executable, "-m", "bench.models", "--rounds", "1", "--only", "silero-frame"]
    printed = subprocess.check_output([*command, *options], cwd=ROOT, text=True)
    assert len(printed.splitlines()[1].split()) == columns
