"""Who sounds like whom? Compare voices with Resemblyzer's pretrained three-layer LSTM.

Give two or more sound files, each of one person talking. With none, this compares four turns of
the sample conversation in pyannote.audio, whose makers labelled its speakers.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr
from fetch import fetch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import rnnprim

Floats = NDArray[np.float32]

MODEL = "Resemblyzer==0.1.4", "resemblyzer/pretrained.pt"
RECORDING = "pyannote-audio==4.2.0", "pyannote/audio/sample/sample.wav"
TURNS = [("A", 11.03, 14.49), ("B", 14.70, 17.92), ("A", 18.59, 21.49), ("B", 21.78, 27.85)]

# What the model was trained on.
RATE, FRAME, HOP, BANDS = 16_000, 400, 160, 40  # Hz, samples, samples, mel bands
WINDOW, WINDOW_HOP = 160, 77  # frames
LOUDNESS = 10 ** (-30 / 20)  # -30 dBFS

SHORTEST = 0.25  # seconds: less says nothing about a voice
BLOCK = 4096  # frames transformed at once, which bounds the memory that a long file takes
TOLERANCE = 1e-3


def read_mono(path: Path) -> tuple[Floats, int]:
    """The mean of a sound file's channels, and its sample rate."""
    try:
        with path.open("rb") as file:
            channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} cannot be read as sound: {error.error_string}") from None
    return channels.mean(axis=1), rate


def read_audio(path: Path) -> Floats:
    """A sound file as 16 kHz mono samples."""
    samples, rate = read_mono(path)
    if (seconds := len(samples) / rate) < SHORTEST:
        raise ValueError(f"{path} lasts {seconds:.2f} s; expected at least {SHORTEST} s")
    if not np.isfinite(samples).all():
        raise ValueError(f"{path} holds samples that are not finite")
    if samples.min() == samples.max():
        raise ValueError(f"{path} is silent")
    samples -= samples.mean()  # cheap converters and 8-bit encoders leave a constant offset
    return np.asarray(soxr.resample(samples, rate, RATE), np.float32)


def mel_filters() -> Floats:
    """Slaney's triangles of unit area, (frequency, band): linear below 1 kHz, logarithmic above."""
    knee, step = 15, np.log(6.4) / 27
    mels = np.linspace(0, knee + np.log(RATE / 2 / 1000) / step, BANDS + 2)
    edges = 1000 * np.where(mels < knee, mels / knee, np.exp(step * (mels - knee)))
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    corners = sliding_window_view(edges, 3)
    triangles = [np.interp(hertz, c, [0, 2 / (c[2] - c[0]), 0]) for c in corners]
    return np.array(triangles, np.float32).T


def mel_windows(samples: Floats) -> Floats:
    """The network's input, (frame, window, band): overlapping windows of mel power spectra."""
    gain = max(1, LOUDNESS / np.sqrt(np.square(samples, dtype=np.float64).mean()))
    frames = sliding_window_view(np.pad(samples, FRAME // 2), FRAME)[::HOP]
    taper, filters = gain * np.hanning(FRAME + 1)[:-1], mel_filters()
    blocks = (frames[start : start + BLOCK] for start in range(0, len(frames), BLOCK))
    mel = np.concatenate([abs(np.fft.rfft(block * taper)) ** 2 @ filters for block in blocks])
    windows = sliding_window_view(mel.astype(np.float32), min(WINDOW, len(mel)), axis=0)
    return windows[::WINDOW_HOP].transpose(2, 0, 1)


def normalize(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


class Encoder:
    """The pretrained model: an LSTM, then a linear layer on its top layer's last state."""

    def __init__(self) -> None:
        path = fetch(*MODEL)
        self.lstm = rnnprim.load(path)
        tensors = rnnprim.read_tensors(path)
        self.weight, self.bias = (tensors[f"model_state.linear.{k}"] for k in ("weight", "bias"))

    def embed(self, windows: Floats) -> Floats:
        """One unit vector for the voice in `windows`."""
        h, _ = self.lstm.final_state(windows)
        each = normalize(np.maximum(h[-1] @ self.weight.T + self.bias, 0))
        return normalize(each.mean(axis=0))

    def scores(self, clips: list[Floats]) -> tuple[Floats, float]:
        """The cosine between each two clips, and the seconds that it took, at best of three."""
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            voices = np.stack([self.embed(windows) for windows in clips])
            seconds.append(time.perf_counter() - start)
        return voices @ voices.T, min(seconds)


def sample_turns() -> list[tuple[str, Floats]]:
    samples = read_audio(fetch(*RECORDING))
    return [
        (f"speaker {who}, {start:.2f} to {end:.2f} s", samples[int(start * RATE) : int(end * RATE)])
        for who, start, end in TURNS
    ]


def print_scores(names: list[str], scores: Floats) -> None:
    width = max(map(len, names))
    print(" " * (width + 3), *(f"{k + 1:5}" for k in range(len(names))), " sounds most like")
    for k, (name, row) in enumerate(zip(names, scores, strict=True)):
        nearest = np.where(np.arange(len(row)) == k, -np.inf, row).argmax()
        cells = (f"{score:5.2f}" for score in row)
        print(f"{k + 1:2} {name:{width}}", *cells, f" {names[nearest]}")


def compare(sounds: list[tuple[str, Floats]]) -> None:
    encoder = Encoder()
    clips = [mel_windows(samples) for _, samples in sounds]
    duration = sum(len(samples) for _, samples in sounds) / RATE
    scores, seconds = encoder.scores(clips)
    print(encoder.lstm, end="\n\n")
    print_scores([name for name, _ in sounds], scores)
    print(f"\nf32 on {encoder.lstm.isa}: {duration:.1f} s of speech in {seconds * 1e3:.1f} ms")

    print(f"\nCalibrating for speed on the first half of the clips, with tolerance {TOLERANCE}:")
    seen = clips[: len(clips) // 2]
    encoder.lstm, report = rnnprim.calibrate(
        encoder.lstm, seen, tolerance=TOLERANCE, prefer="speed"
    )
    narrow_scores, narrow_seconds = encoder.scores(clips)
    print(report)
    print(
        f"\nCalibrated: {narrow_seconds * 1e3:.1f} ms, {seconds / narrow_seconds:.2f} times the "
        f"speed of f32; no score moved by more than {abs(narrow_scores - scores).max():.5f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="WAV")
    files = parser.parse_args().files
    if len(files) == 1:
        parser.error("give at least two files to compare, or none for the sample conversation")
    try:
        compare([(str(path), read_audio(path)) for path in files] or sample_turns())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
