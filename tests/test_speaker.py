"""The speaker demo: a real checkpoint on real speech, and sound files as people have them."""

import sys

import numpy as np
import pytest
import soundfile
import soxr
import speaker
from fetch import fetch

import rnnprim
from rnnprim._network import search


@pytest.fixture(scope="module")
def turns():
    return [samples for _, samples in speaker.sample_turns()]


@pytest.fixture(scope="module")
def encoder():
    return speaker.Encoder()


def voice(encoder, samples):
    return encoder.embed(speaker.mel_windows(samples))


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["speaker.py", *map(str, arguments)])
    speaker.main()


def test_the_same_speaker_scores_higher_than_the_other(isa, turns):
    encoder = speaker.Encoder()
    voices = np.stack([voice(encoder, samples) for samples in turns])
    scores = voices @ voices.T
    different = scores[::2, 1::2]
    assert [scores[0, 2], scores[1, 3]] == pytest.approx([0.86, 0.92], abs=0.005)
    assert [different.min(), different.max()] == pytest.approx([0.73, 0.79], abs=0.005)


def test_the_fastest_choice_within_1e_3_keeps_the_scores_to_three_decimals(turns, monkeypatch):
    """On a CPU where every narrower type is faster. The demo's test has this CPU's own times."""
    costs = {"f32": 1, "f16": 0.9, "int16": 0.55, "bf16": 0.5, "int8": 0.3}

    def relative_times(nets, *_):
        return [np.mean([costs[name] for pair in n._precisions for name in pair]) for n in nets]

    monkeypatch.setattr(search, "relative_times", relative_times)
    encoder, clips = speaker.Encoder(), [speaker.mel_windows(samples) for samples in turns]
    exact, _ = encoder.scores(clips)
    encoder.lstm, report = rnnprim.calibrate(
        encoder.lstm, clips[:2], tolerance=1e-3, prefer="speed"
    )
    assert abs(encoder.scores(clips)[0] - exact).max() < 5e-4
    assert report.speedup > 1.4


def test_calibration_on_one_half_keeps_the_embeddings_of_the_other():
    encoder = speaker.Encoder()
    halves = np.array_split(speaker.read_audio(fetch(*speaker.RECORDING)), 2)
    seen, unseen = map(speaker.mel_windows, halves)

    def embeddings():
        return np.stack([encoder.embed(window[:, None]) for window in unseen.swapaxes(0, 1)])

    exact = embeddings()
    encoder.lstm, report = rnnprim.calibrate(encoder.lstm, [seen], tolerance=0.05)
    assert (embeddings() * exact).sum(axis=1).min() >= 0.995
    # The first layer's input spans five decades, which int8 cannot hold.
    assert report.rejected[0]["int8"] > 0.05
    assert "int8" in report.precisions[1:]


@pytest.mark.parametrize(
    ("container", "encoding", "rate", "channels"),
    [
        ("WAV", "PCM_U8", 22_050, 1),
        ("WAV", "PCM_16", 44_100, 2),
        ("WAV", "PCM_32", 16_000, 1),
        ("WAV", "FLOAT", 48_000, 2),
        ("WAV", "DOUBLE", 32_000, 1),
        ("WAV", "ULAW", 8_000, 1),
        ("WAVEX", "PCM_24", 96_000, 6),
        ("RF64", "PCM_24", 48_000, 2),
        ("FLAC", "PCM_16", 44_100, 2),
    ],
)
def test_any_encoding_gives_the_same_voice(
    container, encoding, rate, channels, turns, encoder, tmp_path
):
    clean = turns[0] * (0.9 / abs(turns[0]).max())
    path, samples = tmp_path / "Zoë speaks.WAV", soxr.resample(clean, speaker.RATE, rate)
    soundfile.write(path, np.tile(samples[:, None], channels), rate, encoding, format=container)
    least = 0.97 if encoding in ("PCM_U8", "ULAW") else 0.9999  # 8 bits lose real detail
    assert voice(encoder, speaker.read_audio(path)) @ voice(encoder, clean) > least


def test_quiet_sound_is_raised_and_a_clip_shorter_than_a_window_works(turns, encoder):
    short = turns[0][: speaker.RATE]
    assert voice(encoder, short / 100) @ voice(encoder, short / 1000) == pytest.approx(1)


def test_the_demo_prints_matches_isa_and_calibration(monkeypatch, capsys):
    run(monkeypatch)
    printed = capsys.readouterr().out
    rows = [line for line in printed.splitlines() if line[3:].startswith("speaker")]
    assert [row.count("speaker A") for row in rows] == [2, 0, 2, 0]
    assert f"f32 on {rnnprim.isa.active()}:" in printed
    assert float(printed.split("no score moved by more than ")[1]) < 5e-4


def test_the_demo_compares_the_users_files(turns, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(search, "relative_times", lambda nets, *_: [1] * len(nets))  # no race
    for name, samples in zip("abc", turns, strict=False):
        soundfile.write(f"{name}.wav", samples, speaker.RATE)
    run(monkeypatch, "a.wav", "b.wav", "c.wav")
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith(" 1 a.wav"))
    assert row.endswith("0.86  c.wav")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "cannot be read as sound"),
        (b"not a sound file at all", "cannot be read as sound"),
        (b"RIFF\x24\x08\0\0WAVEfmt ", "cannot be read as sound"),
        (np.zeros(0), "lasts 0.00 s"),
        (np.full(1600, 0.1), "lasts 0.10 s"),
        (np.zeros(16_000), "is silent"),
        (np.full(16_000, np.nan), "not finite"),
    ],
    ids=["missing", "empty", "text", "cut", "no samples", "short", "silent", "nan"],
)
def test_a_bad_file_is_named_with_its_cause(content, cause, tmp_path, monkeypatch):
    path = tmp_path / "bad.wav"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        soundfile.write(path, content, speaker.RATE, "FLOAT")
    with pytest.raises(SystemExit, match=cause) as stop:
        run(monkeypatch, path, path)
    assert str(path) in stop.value.code
