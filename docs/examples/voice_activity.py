"""When does someone speak? Run Silero's published voice detector, whole, over a sound file.

It prints the stretches of speech and draws them in an SVG picture. If ONNX Runtime is installed, it
then times a program for that, onnxruntime_app.py, as it is and through rnnprim's launcher. With no
file, it takes the sample conversation in pyannote.audio.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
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
TIMED_MINUTES = 5  # the sound is cut or repeated to this length for the comparison
APP = Path(__file__).resolve().with_name("onnxruntime_app.py")
LAUNCHER = "-m", "rnnprim.onnxruntime", "--report"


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


class Run(NamedTuple):
    """What onnxruntime_app.py found, and how long it took."""

    speech: list[float]
    elapsed: list[float]  # seconds from opening the model to the end of each frame
    log: str  # its standard error, which has the launcher's report

    def times(self) -> str:
        first, whole = self.elapsed[0], self.elapsed[-1]
        later = (whole - first) / (len(self.elapsed) - 1)
        return f"{first * 1e3:15.0f} ms {later * 1e6:14.1f} us {whole:9.2f} s"


def run_app(model: Path, sound: Path, *launcher: str) -> Run:
    command = [sys.executable, *launcher, str(APP), str(model), str(sound)]
    # Not in the clone's top folder, where -m would take the source for the installed package.
    result = subprocess.run(command, cwd=APP.parent, capture_output=True, text=True, check=False)
    if result.returncode:
        raise OSError(f"{APP.name} failed:\n{result.stderr.strip()}")
    return Run(**json.loads(result.stdout), log=result.stderr.strip())


def compare(model: Path, samples: Floats) -> None:
    """Run the same program on either engine, once, so that rnnprim's start counts too."""
    with tempfile.TemporaryDirectory() as folder:
        sound = Path(folder, "sound.wav")
        soundfile.write(sound, np.resize(samples, TIMED_MINUTES * 60 * RATE), RATE, "FLOAT")
        theirs, ours = run_app(model, sound), run_app(model, sound, *LAUNCHER)
    gap = np.abs(np.subtract(ours.speech, theirs.speech)).max()
    print(f"""
A program for ONNX Runtime, unchanged, on {TIMED_MINUTES} minutes made of this sound:

  python {APP.name} ...
  python {" ".join(LAUNCHER)} {APP.name} ...

{ours.log}

              to the first frame  each later frame      in all
ONNX Runtime  {theirs.times()}
rnnprim       {ours.times()}

In all, ONNX Runtime takes {theirs.elapsed[-1] / ours.elapsed[-1]:.1f} times as long.
Their probabilities differ by {gap:.1e} at most.""")


def detect(sound: Path, output: Path) -> None:
    if output.exists() and output.samefile(sound):
        raise ValueError(f"the picture {output} would replace the sound; choose another name")
    samples, path = read_audio(sound), fetch(*MODEL)
    model, duration = rnnprim.Model(path), len(samples) / RATE
    start = time.perf_counter()
    speech = probabilities(model, samples)
    seconds = time.perf_counter() - start
    found = segments(speech, duration)
    print("\n".join(f"speech from {a:7.2f} to {b:7.2f} s" for a, b in found) or "no speech")
    output.write_text(picture(samples, speech, found))
    print(
        f"{duration:.1f} s of sound took {seconds:.3f} s on {model.isa}, and is drawn in {output}"
    )
    if find_spec("onnxruntime"):
        compare(path, samples)
    else:
        print(f"To compare with ONNX Runtime: {sys.executable} -m pip install onnxruntime")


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
