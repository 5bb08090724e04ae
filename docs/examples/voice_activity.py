"""When does someone speak? Run Silero's published voice detector, whole, over a sound file.

It prints the stretches of speech, and draws them in an SVG picture. With no file, it takes the
sample conversation in pyannote.audio.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import soxr
from fetch import fetch
from numpy.typing import NDArray
from speaker import read_mono

import rnnprim

Floats = NDArray[np.float32]

MODEL = "silero-vad==6.3", "silero_vad/data/silero_vad.onnx"
RECORDING = "pyannote-audio==4.2.0", "pyannote/audio/sample/sample.wav"

RATE, FRAME, CONTEXT = 16_000, 512, 64  # Hz; new samples in a frame, and old ones before them
STARTS, ENDS = 0.5, 0.35  # speech starts above one probability, and ends below the other
SHORTEST, PAUSE = 0.25, 0.1  # seconds: shorter speech is dropped, and a shorter pause bridged
WIDTH, HEIGHT = 900, 160  # of the picture


def read_audio(path: Path) -> Floats:
    """A sound file as 16 kHz mono samples."""
    samples, rate = read_mono(path)
    if len(samples) * RATE < rate or not np.isfinite(samples).all():
        raise ValueError(f"{path} has no samples, or some that are not finite")
    return np.asarray(soxr.resample(samples, rate, RATE), np.float32)


def frames(samples: Floats) -> Floats:
    """(frame, 1, CONTEXT + FRAME), with silence before the first and after the last sample."""
    padded = np.pad(samples, (CONTEXT, -len(samples) % FRAME))
    return np.lib.stride_tricks.sliding_window_view(padded, CONTEXT + FRAME)[::FRAME, None]


def probabilities(model: rnnprim.Model, samples: Floats) -> Floats:
    """Of speech in each frame, taken one at a time as they would come from a microphone."""
    stream = model.stream({"state": "stateN"}, state=np.zeros((2, 1, 128)), sr=RATE)
    return np.array([stream.step(input=frame)[0].item() for frame in frames(samples)], np.float32)


def segments(speech: Floats, duration: float) -> list[tuple[float, float]]:
    """The start and the end, in seconds, of each stretch of speech."""
    found: list[tuple[float, float]] = []
    is_speech = False
    for index, probability in enumerate(speech):
        is_speech = bool(probability >= (ENDS if is_speech else STARTS))
        start, end = index * FRAME / RATE, min((index + 1) * FRAME / RATE, duration)
        if is_speech:
            goes_on = found and start - found[-1][1] < PAUSE
            found.append((found.pop()[0] if goes_on else start, end))
    return [(start, end) for start, end in found if end - start >= SHORTEST]


def picture(samples: Floats, speech: Floats, found: list[tuple[float, float]]) -> str:
    """The sound in grey, the probability as a line, and the speech shaded."""

    def peaks(values: Floats) -> Floats:
        return np.maximum.reduceat(values, np.arange(WIDTH) * len(values) // WIDTH)

    scale, level = WIDTH * RATE / len(samples), peaks(np.abs(samples))
    level *= HEIGHT / max(level.max(), 1e-3)
    bars = "".join(f"M{x} {(HEIGHT - size) / 2:.0f}v{size:.0f}" for x, size in enumerate(level))
    line = " ".join(f"{x},{2 + (HEIGHT - 4) * (1 - p):.0f}" for x, p in enumerate(peaks(speech)))
    shades = "".join(
        f"M{a * scale:.1f} 0H{b * scale:.1f}V{HEIGHT}H{a * scale:.1f}" for a, b in found
    )
    return f"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT + 20}">
<rect width="100%" height="100%" fill="white"/>
<path d="{shades}" fill="#d5eed9"/>
<path d="{bars}" stroke="#999"/>
<polyline points="{line}" fill="none" stroke="#17692b" stroke-width="1.5"/>
<g font-family="sans-serif" font-size="13"><text y="{HEIGHT + 15}">0 s</text>
<text x="{WIDTH}" y="{HEIGHT + 15}" text-anchor="end">{len(samples) / RATE:.1f} s</text></g>
</svg>
"""


def detect(sound: Path, output: Path) -> None:
    if output.exists() and output.samefile(sound):
        raise ValueError(f"the picture {output} would replace the sound; choose another name")
    samples, model = read_audio(sound), rnnprim.Model(fetch(*MODEL))
    duration, start = len(samples) / RATE, time.perf_counter()
    speech = probabilities(model, samples)
    seconds, found = time.perf_counter() - start, segments(speech, duration)
    print("\n".join(f"speech from {a:7.2f} to {b:7.2f} s" for a, b in found) or "no speech")
    output.write_text(picture(samples, speech, found))
    print(f"{duration:.1f} s of sound in {seconds * 1e3:.0f} ms on {model.isa}; drawn in {output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, metavar="WAV")
    parser.add_argument("-o", "--output", type=Path, default="voice_activity.svg", metavar="SVG")
    arguments = parser.parse_args()
    try:
        detect(arguments.file or fetch(*RECORDING), arguments.output)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
