"""Shapes of recurrent layers that people run, and seeded weights and inputs for each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
TRAINING = ("train", "torch")  # forward and backward: by our own interface, and as torch modules


@dataclass(frozen=True)
class Workload:
    cell: str
    input: int
    hidden: int
    steps: int
    batch: int
    suites: str = ""
    layers: int = 1
    directions: int = 1
    ragged: bool = False


WORKLOADS = {
    # Silero VAD and g2p-en's decoder, one streaming call each; a server stepping 64 streams.
    "vad-step": Workload("lstm", 128, 128, 1, 1, "f32 bf16 int8"),
    "g2p-step": Workload("lbr_gru", 256, 256, 1, 1, "f32 bf16 f16"),
    "vad-64-streams": Workload("lstm", 128, 128, 1, 64, "f32"),
    # A sample-by-sample amplifier model over one audio buffer.
    "audio-effect": Workload("lstm", 1, 40, 512, 1, "f32"),
    # Resemblyzer, over one window and over 16.
    "speaker": Workload("lstm", 40, 256, 160, 1, "f32 bf16 f16 int8", layers=3),
    "speaker-batch": Workload("lstm", 40, 256, 160, 16, "f32 bf16 int8", layers=3),
    # Ten seconds of audio frames; one text line in ddddocr; one second of audio frames.
    "diarization": Workload("lstm", 60, 128, 589, 1, "f32 bf16 int8", layers=4, directions=2),
    "ocr-line": Workload("lstm", 512, 512, 29, 1, "f32 bf16 f16 int8", directions=2),
    "denoise": Workload("lbr_gru", 256, 256, 100, 1, "f32 bf16 f16", layers=2),
    # Sentences of unequal length.
    "tagger-ragged": Workload(
        "lstm", 100, 200, 50, 32, "f32 int8 train torch", directions=2, ragged=True
    ),
    # Small time-series and text models.
    "forecast": Workload("lbr_gru", 8, 64, 96, 64, "f32 train torch", layers=2),
    "forecast-lstm": Workload("lstm", 8, 64, 96, 32, "train torch", layers=2),
    "text-gru": Workload("lbr_gru", 256, 256, 30, 16, "train torch"),
    "text-lstm": Workload("lstm", 256, 256, 30, 16, "train torch"),
    "classic-gru": Workload("vanilla_gru", 256, 256, 50, 8, "f32 bf16 int8"),
    # The interest-evolution layer of a click-through model.
    "recommender": Workload("vanilla_augru", 36, 36, 100, 128, "f32 train"),
    # benchdnn's l1t30mb1sic512, l1t50mb1sic1760 and l1t50mb64sic500.
    "gnmt-encoder": Workload("lstm", 512, 512, 30, 1, "f32 bf16 f16 int8"),
    "deepspeech2": Workload("rnn", 1760, 1760, 50, 1, "f32 f16"),
    "large-batch": Workload("lstm", 500, 500, 50, 64, "f32 bf16 int8 train torch"),
}
# Cells that are run sample by sample, where the call and the gates cost more than the products.
TINY = {
    "lstm-16": Workload("lstm", 1, 16, 512, 1, "f32"),
    "lstm-40": WORKLOADS["audio-effect"],
    "gru-12": Workload("lbr_gru", 1, 12, 512, 1, "f32"),
    "gru-4-both-ways": Workload("lbr_gru", 8, 4, 33, 1, "f32", directions=2),
}


def distance(got: Array, want: Array) -> float:
    """The relative L2 error."""
    if got.shape != want.shape or not np.isfinite(got).all():
        return np.inf
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


class Problem:
    """A workload's arrays. Weights are lists of per-layer (D, I, G, O) arrays."""

    def __init__(self, workload: Workload) -> None:
        rng = np.random.default_rng(0)

        def uniform(bound: float, *shape: int) -> Array:
            return rng.uniform(-bound, bound, shape).astype(np.float32)

        w = self.workload = workload
        d, g, h = w.directions, {"rnn": 1, "lstm": 4}.get(w.cell, 3), w.hidden
        sizes = [w.input] + [d * h] * (w.layers - 1)
        self.direction = "concat" if d == 2 else "left2right"
        self.weights_layer = [uniform(2 * i**-0.5, d, i, g, h) for i in sizes]
        self.weights_iter = [uniform(h**-0.5, d, h, g, h) for _ in sizes]
        self.bias = [uniform(0.3, d, g + w.cell.startswith("lbr"), h) for _ in sizes]
        self.x = uniform(1, w.steps, w.batch, w.input)
        self.h = uniform(0.5, w.layers * d, w.batch, h)
        self.c = uniform(0.5, *self.h.shape) if w.cell == "lstm" else None
        self.state = self.h if self.c is None else (self.h, self.c)
        self.dy = uniform(1, w.steps, w.batch, d * h)
        self.attention = abs(uniform(1, w.steps, w.batch, 1)) if "augru" in w.cell else None
        self.lengths: Array | None = None
        if w.ragged:
            self.lengths = rng.integers(max(1, w.steps // 5), w.steps + 1, w.batch)
            self.lengths[0] = w.steps

    def network(self, kind: Any, weight_scale: float = 1) -> Any:
        """These weights as a `kind`: `rnnprim.RNN` or the float64 `Reference`."""
        arguments = self.weights_layer, self.weights_iter, self.bias
        weights = ([layer * weight_scale for layer in argument] for argument in arguments)
        return kind(self.workload.cell, *weights, direction=self.direction)

    @property
    def weight_count(self) -> int:
        return sum(layer.size for layer in self.weights_layer + self.weights_iter)

    @property
    def operations(self) -> int:
        """Multiplications and additions in the forward matrix products."""
        w = self.workload
        rows = w.steps * w.batch if self.lengths is None else int(self.lengths.sum())
        return 2 * rows * self.weight_count
