"""Silero's voice detector must give the same probabilities for real speech on two systems.

`write FOLDER` keeps the model, the frames and each ISA's probabilities. `compare FOLDER`, on the
other system, computes them again.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

import rnnprim

action, folder = sys.argv[1], Path(sys.argv[2])


def probabilities(isa, frames):
    with rnnprim.isa.use(isa):
        model = rnnprim.Model(folder / "model.onnx")
    stream = model.stream({"state": "stateN"}, state=np.zeros((2, 1, 128)), sr=16_000)
    return np.array([stream.step(input=frame)[0].item() for frame in frames], np.float32)


if action == "write":
    sys.path.insert(0, str(Path(__file__).parents[1] / "docs" / "examples"))
    import voice_activity as demo

    folder.mkdir()
    shutil.copy(demo.fetch(*demo.MODEL), folder / "model.onnx")
    frames = demo.frames(demo.read_audio(demo.fetch(*demo.RECORDING)))
    results = {isa: probabilities(isa, frames) for isa in rnnprim.isa.available()}
    np.savez(folder / "results.npz", frames=frames, **results)
else:
    results = dict(np.load(folder / "results.npz"))
    frames = results.pop("frames")
    assert list(results) == rnnprim.isa.available(), (list(results), rnnprim.isa.available())
    for isa, expected in results.items():
        assert expected.min() < 0.1 and expected.max() > 0.9, "expected both silence and speech"
        np.testing.assert_array_equal(probabilities(isa, frames), expected, isa)
    print(f"{len(frames)} frames have the same bits on {sys.platform}, on {', '.join(results)}")
