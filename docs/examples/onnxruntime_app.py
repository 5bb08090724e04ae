"""A program for ONNX Runtime alone: Silero's voice detector over a recording, frame by frame.

    python onnxruntime_app.py silero_vad.onnx mono_16_kHz.wav

It prints, as JSON, each frame's probability of speech and the seconds that the work took.
"""

import json
import sys
import time

import numpy as np
import onnxruntime
import soundfile

FRAME, CONTEXT = 512, 64  # new samples in a frame, and old ones before them


def main(model: str, sound: str) -> None:
    samples, rate = soundfile.read(sound, dtype="float32")
    samples = np.pad(samples, (CONTEXT, -len(samples) % FRAME))

    start = time.perf_counter()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # as in Silero's own package
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    state, speech, elapsed = np.zeros((2, 1, 128), np.float32), [], []
    for first in range(0, len(samples) - CONTEXT, FRAME):
        frame = samples[None, first : first + CONTEXT + FRAME]
        feeds = {"input": frame, "state": state, "sr": np.array(rate)}
        probability, state = session.run(None, feeds)
        speech.append(probability.item())
        elapsed.append(time.perf_counter() - start)
    print(json.dumps({"speech": speech, "elapsed": elapsed}))


if __name__ == "__main__":
    main(*sys.argv[1:])
