"""A recurrent node whose matrices came quantized, as a network that keeps their integers."""

from collections.abc import Mapping

import numpy as np

from ..._core.base import targets
from ..._core.product.matrix import DOTS
from ..._graph import Tensor, known
from ..._graph.integers import MOST_INTEGER_DEPTH, by_columns
from ..._network.rnn import RNN
from ..._network.settings import Settings, layer_precision
from ..._runtime.checks import Array

_GATE_ORDER = [0, 2, 3, 1]  # for each of the network's gates, its place in ONNX's order
_DIRECTIONS = {"forward": "left2right", "reverse": "right2left", "bidirectional": "concat"}


def integer_lstm(
    weights: Mapping[str, Tensor], direction: str, precision: str | tuple[str, str]
) -> RNN | None:
    """For an LSTM with the usual activations, and its W, R, B and P. None unless it can be one.

    A network's int8 has no zero points, so a matrix that outgrows a byte without them is int16.
    """
    precisions = list(layer_precision(precision))
    settings = Settings("lstm", _DIRECTIONS[direction])
    if not all(DOTS[name].scaled for name in precisions) or not _fits(weights, settings.directions):
        return None
    layer = {}
    for index, (role, name) in enumerate([("W", "weights_layer"), ("R", "weights_iter")]):
        if (found := by_columns(weights[role].swapaxes(1, 2))) is None:
            return None
        codes = found.codes
        if found.zeros.any():
            codes = codes - found.zeros[:, None].astype(np.int16)
            if -128 <= codes.min() <= codes.max() <= 127:
                codes = codes.astype(np.int8)
            else:
                precisions[index] = "int16"
        codes = codes.astype(np.float32) if precisions[index] == "int16" else codes
        layer[name], layer[f"{name}.scales"] = _by_gate(codes), _by_gate(found.scales)
    if "B" in weights:
        layer["bias"] = _by_gate(known(weights["B"]).reshape(settings.directions, 2, -1).sum(1))
    if "P" in weights:
        peepholes = known(weights["P"]).reshape(settings.directions, 3, -1)
        layer["weights_peephole"] = peepholes[:, [0, 2, 1]]
    first, second = precisions
    return RNN._blank()._pack(settings, [layer], [(first, second)], targets.active())


def _fits(weights: Mapping[str, Tensor], directions: int) -> bool:
    if weights["W"].ndim != 3 or weights["R"].ndim != 3:
        return False
    inputs, units = weights["W"].shape[2], weights["R"].shape[2]
    shapes = {
        "W": (4 * units, inputs),
        "R": (4 * units, units),
        "B": (8 * units,),
        "P": (3 * units,),
    }
    is_whole = all(
        x.is_constant and x.shape == (directions, *shapes[role]) for role, x in weights.items()
    )
    return is_whole and 0 < min(inputs, units) <= max(inputs, units) <= MOST_INTEGER_DEPTH


def _by_gate(values: Array) -> Array:
    return np.take(values.reshape(*values.shape[:-1], 4, -1), _GATE_ORDER, -2)
