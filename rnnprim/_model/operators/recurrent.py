"""RNN, GRU and LSTM, which run as networks of one layer."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from ..._graph import Tensor, constant, full, known, recurrent
from ..scope import Value
from .table import Flag, define

Direction = Literal["forward", "reverse", "bidirectional"]
Floats, Names = Sequence[float], Sequence[str]


def _options(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes as the loader of single layers takes them. Sequences are time-major here."""
    options = dict(attributes, layout=0)
    options["direction"] = options.get("direction", "forward").encode()
    options["activations"] = [name.encode() for name in options.get("activations", ())]
    return options


def _layer(operator: str) -> Any:
    def check(attributes: Mapping[str, Any]) -> None:
        from ...formats._onnx import _settings

        if operator != "GRU" and "linear_before_reset" in attributes:
            raise ValueError("the attribute linear_before_reset is not supported")
        options = _options(attributes)
        for name in "hidden_size", "linear_before_reset":
            options.pop(name, None)
        _settings(operator, options)

    def network(weights: dict[str, Tensor], attributes: dict[str, Any], precision: Any) -> Any:
        from ...formats._onnx import _INPUTS, _OPERATORS, _settings, _weights
        from ...formats._recipe import Recipe

        arrays = {role: known(weight) for role, weight in weights.items()}
        options, (cell, order, _) = _options(attributes), _OPERATORS[operator]
        cell = "lbr_gru" if options.pop("linear_before_reset") else cell
        hidden, settings = options.pop("hidden_size"), _settings(operator, options)
        node = SimpleNamespace(op_type=operator, input=[r * (r in arrays) for r in _INPUTS])
        graph: Any = SimpleNamespace(constant=arrays.get)
        layer = _weights(graph, node, 1 + (settings["direction"] == "concat"), len(order), hidden)
        net = Recipe(cell, order, [layer], settings).build(False, None)
        return net if precision == "f32" else net.astype([precision])

    def run(
        x: Value,
        w: Value,
        r: Value,
        b: Value = None,
        lengths: Value = None,
        h: Value = None,
        c: Value = None,
        p: Value = None,
        /,
        *,
        activation_alpha: Floats = (),
        activation_beta: Floats = (),
        activations: Names = (),
        direction: Direction = "forward",
        hidden_size: int = 0,
        input_forget: Literal[0] = 0,
        layout: Flag = 0,
        linear_before_reset: Flag = 0,
        cache: dict[tuple[Tensor, ...], Any],
        precision: Any,
    ) -> list[Value]:
        given = {"W": w, "R": r, "B": b, "P": p}
        weights = {role: constant(weight) for role, weight in given.items() if weight is not None}
        if (net := cache.get(key := tuple(weights.values()))) is None:
            attributes = {"direction": direction, "activations": activations}
            attributes |= {"activation_alpha": activation_alpha, "activation_beta": activation_beta}
            attributes |= {"hidden_size": hidden_size, "linear_before_reset": linear_before_reset}
            is_fixed = all(weight.is_constant for weight in key)
            net = network(weights, attributes, precision if is_fixed else "f32")
            if is_fixed:
                cache.clear()
                cache[key] = net
        if x.ndim != 3:
            raise ValueError(f"X has shape {x.shape}; expected three axes")
        x, h, c = (
            each.swapaxes(0, 1) if layout and each is not None else each for each in (x, h, c)
        )
        steps, rows, _ = x.shape
        zeros = full((len(w), rows, net.hidden_size), 0)
        state = [zeros if part is None else part for part in (h, c)[: 1 + (operator == "LSTM")]]
        if type(lengths) is np.ndarray and lengths.shape == (rows,) and (lengths == steps).all():
            lengths = None
        y, *last = recurrent(net, x, state, lengths)
        y = y.reshape(steps, rows, len(w), net.hidden_size)
        if layout:
            return [y.swapaxes(0, 1), *(part.swapaxes(0, 1) for part in last)]
        return [y.swapaxes(1, 2), *last]

    has_c = operator == "LSTM"
    return define(operator, inputs=8 if has_c else 6, outputs=2 + has_c, since=7, check=check)(run)


for _operator in "RNN", "GRU", "LSTM":
    _layer(_operator)
