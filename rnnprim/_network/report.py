"""What a calibration chose, and why."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .settings import LayerPrecision

LEVEL = 1.04  # two times whose ratio is within this are the same, as far as a timing can tell


@dataclass(frozen=True)
class CalibrationReport:
    """What `calibrate` chose, and why. It prints as a table. Each tuple has one item per layer.

    Attributes:
        precisions: the chosen precisions, as `RNN.astype` takes them.
        errors: the relative L2 error of y with this layer and those below it as chosen.
        rejected: the error of each narrower precision; infinite where it cannot hold the weights.
            With prefer="speed": of each faster one, in that matrix alone.
        layer_nbytes: the size of the packed weights.
        f32_nbytes: the size of all the packed weights in f32.
        speedup: the f32 network's time over the calibrated one's, measured on the samples.
        tolerance: the error that was allowed.
        speedup_over_given: the same for the network that was given, in its own precision.
        names: those of the parts, where they are not the layers of a network.
    """

    precisions: tuple[str | LayerPrecision, ...]
    errors: tuple[float, ...]
    rejected: tuple[dict[str, float], ...]
    layer_nbytes: tuple[int, ...]
    f32_nbytes: int
    speedup: float
    tolerance: float
    speedup_over_given: float = 1.0
    names: tuple[str, ...] = ()

    @property
    def error(self) -> float:
        """The relative L2 error of the calibrated network's y on the samples."""
        return self.errors[-1] if self.errors else 0.0

    @property
    def is_slower(self) -> bool:
        """Whether the result is measurably slower than what `calibrate` was given."""
        return self.speedup_over_given * LEVEL < 1

    def __str__(self) -> str:
        names = ["product", *self.names] if self.names else ["layer"]
        names += [f"{layer:5}" for layer in range(len(names) - 1, len(self.precisions))]
        kinds = ["precision", *(p if isinstance(p, str) else "/".join(p) for p in self.precisions)]
        figures = ["error so far  weight bytes  rejected (error)"]
        for error, size, misses in zip(self.errors, self.layer_nbytes, self.rejected, strict=True):
            reasons = ", ".join(
                f"{name} ({f'{miss:.1e}' if math.isfinite(miss) else 'overflow'})"
                for name, miss in misses.items()
            )
            figures.append(f"{error:12.1e}  {size:12,}  {reasons or '-'}")
        widths = max(map(len, names)), max(map(len, kinds))
        lines = [
            f"{name:{widths[0]}}  {kind:{widths[1]}}  {rest}"
            for name, kind, rest in zip(names, kinds, figures, strict=True)
        ]
        share = sum(self.layer_nbytes) / self.f32_nbytes if self.f32_nbytes else 1
        lines.append(
            f"error {self.error:.1e} (tolerance {self.tolerance:g}), "
            f"{share:.0%} of the size of f32, {self.speedup:.2f} times its speed"
        )
        if self.is_slower:
            lines.append(
                f"The result is slower than what was given: it takes "
                f"{1 / self.speedup_over_given:.2f} times as long on this CPU. "
                'prefer="speed" chooses by time.'
            )
        return "\n".join(lines)


CalibrationReport.__module__ = "rnnprim"  # so that pickles hold only the public name
