"""A network as plain settings and named arrays: the contents of its saved file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._core.base.arrays import BF16
from .._core.product.matrix import DOTS
from .._runtime.checks import Array, integer
from .packing import MATRICES, STORED_TYPES
from .quantization import Quantization
from .settings import (
    LayerPrecision,
    Settings,
    checked,
    layer_precision,
    precision_entries,
    precision_of,
)
from .weights import AXES, LayerWeights, checked_layers

_PLAIN = "cell", "direction", "stacking", "activation", "alpha", "gate_activation", "batch_first"
_FIELDS = *_PLAIN, "precision", "state_size", "linear_scales", "quantization"
_FORMAT = "data", "data_multiplier", "data_shift"
_MULTIPLIERS = "weights_multipliers", "projection_multipliers"


def export(
    settings: Settings, layers: Iterable[LayerWeights], precisions: Sequence[LayerPrecision]
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Arrays are named "LAYER.ARGUMENT", and bf16 ones hold their bits as uint16."""
    arrays = {
        f"{layer}.{name}": array.view(np.uint16) if array.dtype == BF16 else array
        for layer, weights in enumerate(layers)
        for name, array in weights.items()
    }
    fields = {name: getattr(settings, name) for name in _PLAIN}
    fields["precision"] = list(precision_entries(precisions))
    fields["state_size"] = arrays["0.weights_iter"].shape[1]
    fields["linear_scales"] = settings.linear_scales and list(settings.linear_scales)
    fields["quantization"] = None
    if fixed := settings.quantization:
        fields["quantization"] = {name: getattr(fixed, name) for name in _FORMAT}
        arrays |= {n: array for n in _MULTIPLIERS if (array := getattr(fixed, n)) is not None}
    return fields, arrays


def restore(
    fields: Mapping[str, Any], arrays: Mapping[str, Array]
) -> tuple[Settings, list[LayerWeights], list[LayerPrecision]]:
    """The inverse of `export`. It trusts nothing."""
    if unknown := {*fields, *(fields["quantization"] or ())} - {*_FIELDS, *_FORMAT}:
        raise ValueError(f"the setting {min(unknown)!r} is unknown")
    settings = checked(Settings(**{name: fields[name] for name in _PLAIN}))
    if (scales := fields["linear_scales"]) is not None:
        *gate_scales, cell_scale = scales
        settings = settings.linearized(gate_scales, cell_scale)
    precisions = [layer_precision(entry) for entry in fields["precision"]]
    left = dict(arrays)

    def take(key: str, precision: str = "f32") -> Array:
        array = left.pop(key)
        array = array.view(BF16) if array.dtype == np.uint16 else array
        if array.dtype != STORED_TYPES[precision]:
            raise ValueError(f"{key} has dtype {array.dtype}; expected {precision}")
        return array

    arguments = {
        name: [
            take(f"{k}.{name}", precision_of(name, p) if name in MATRICES else "f32")
            for k, p in enumerate(precisions)
        ]
        for name in AXES
        if f"0.{name}" in arrays
    }
    state_size = integer("state_size", fields["state_size"], 1, 2**31)
    layers = checked_layers(settings, arguments, state_size)
    for k, layer in enumerate(layers):
        for name in layer.keys() & MATRICES:
            if not DOTS[precision_of(name, precisions[k])].scaled:
                continue
            shape, key = layer[name].shape, f"{k}.{name}.scales"
            expected = shape[0], 1 if name == "weights_projection" else shape[2], shape[-1]
            layer[f"{name}.scales"] = scales = take(key)
            if scales.shape != expected or not ((scales > 0) & np.isfinite(scales)).all():
                raise ValueError(f"{key} must hold positive, finite numbers in shape {expected}")

    if (data := fields["quantization"]) is not None:
        if set(precisions) != {("int8", "int8")}:
            raise ValueError(f"quantization needs int8 in every layer; got {fields['precision']}")
        given = {name: data[name] for name in _FORMAT}
        given |= {name: take(name) if name in left else None for name in _MULTIPLIERS}
        shapes = {name: array.shape for name, array in layers[0].items()}
        settings = settings._replace(quantization=Quantization(**given).checked(shapes))
    if left:
        raise ValueError(f"{min(left)} is not an array of this network")
    return settings, layers, precisions
