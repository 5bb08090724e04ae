"""Checks that the weight arguments fit each other and the settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._core.base.arrays import as_array
from .._core.rnn.layer import CELLS
from .._runtime.checks import Array
from .settings import Settings

# One layer's arrays by argument name, each with the direction as its first axis.
LayerWeights = dict[str, Array]

AXES = {
    "weights_layer": ("directions", "inputs", "gates", "hidden"),
    "weights_iter": ("directions", "state", "gates", "hidden"),
    "bias": ("directions", "bias rows", "hidden"),
    "weights_peephole": ("directions", "peepholes", "hidden"),
    "weights_projection": ("directions", "hidden", "outputs"),
}
_NEEDS = {"weights_peephole": "peepholes", "weights_projection": "projects"}  # of the cell


def _per_layer(name: str, value: Any) -> list[Array]:
    form = f"one ({', '.join(AXES[name])}) array for each layer"
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        value = as_array(value, name)
        if value.ndim != len(AXES[name]) + 1:
            raise ValueError(f"{name} has shape {value.shape}; expected a sequence of {form}")
    arrays = [as_array(array, f"{name}[{layer}]") for layer, array in enumerate(value)]
    if not arrays:
        raise ValueError(f"{name} is empty; expected {form}")
    for layer, array in enumerate(arrays):
        if array.ndim != len(AXES[name]) or not array.size:
            raise ValueError(
                f"{name}[{layer}] has shape {array.shape}; expected {form}, with no axis of 0"
            )
    return arrays


def checked_layers(
    settings: Settings, arguments: Mapping[str, Any], state_size: int | None
) -> list[LayerWeights]:
    """The arguments layer by layer, uncopied where the kernels can read them."""
    required = "weights_layer", "weights_iter"
    given = {
        name: _per_layer(name, arguments.get(name))
        for name in AXES
        if name in required or arguments.get(name) is not None
    }
    cell, levels = CELLS[settings.cell], len(given["weights_layer"])
    for name, arrays in given.items():
        if (need := _NEEDS.get(name)) and not getattr(cell, need):
            able = " or ".join(repr(other) for other in CELLS if getattr(CELLS[other], need))
            raise ValueError(f"{name} needs cell {able}; got {settings.cell!r}")
        if len(arrays) != levels:
            raise ValueError(f"{name} has {len(arrays)} layers, but weights_layer has {levels}")

    _, inputs, _, hidden = given["weights_layer"][0].shape
    outputs = given["weights_projection"][0].shape[2] if "weights_projection" in given else hidden
    if state_size not in (None, outputs) and cell.reads_h:
        raise ValueError(f"state_size must be {outputs} for a GRU, its output; got {state_size}")
    sizes = {
        "directions": settings.directions,
        "inputs": inputs,
        "state": state_size or outputs,
        "gates": settings.gates,
        "bias rows": settings.bias_rows,
        "peepholes": cell.peepholes,
        "hidden": hidden,
        "outputs": outputs,
    }
    layers = [{name: arrays[layer] for name, arrays in given.items()} for layer in range(levels)]
    for layer, weights in enumerate(layers):
        for name, array in weights.items():
            expected = tuple(sizes[axis] for axis in AXES[name])
            if array.shape != expected:
                origin = "weights_projection and " if "weights_projection" in given else ""
                raise ValueError(
                    f"{name}[{layer}] has shape {array.shape}; expected ({', '.join(AXES[name])}) "
                    f"= {expected}, from {origin}weights_layer[0], cell {settings.cell!r}, "
                    f"direction {settings.direction!r} and stacking {settings.stacking!r}"
                )
        side_by_side = settings.direction == "concat" and settings.stacking == "joined"
        sizes["inputs"] = outputs * (1 + side_by_side)
    return layers
