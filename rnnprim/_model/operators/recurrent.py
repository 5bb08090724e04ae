"""RNN, GRU and LSTM, which run as networks of one layer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from ..._graph import Tensor, constant, full, known, recurrent, uniform
from ..._network.rnn import RNN
from ..scope import Value
from .integer_layers import integer_lstm
from .table import Flag, define

Direction = Literal["forward", "reverse", "bidirectional"]


def _options(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes as the loader of single layers takes them. Sequences are time-major here."""
    return {**attributes, "layout": 0}


def _check(operator: str, attributes: Mapping[str, Any]) -> None:
    from ...formats._onnx import empty_recipe

    empty_recipe(operator, _options(attributes))


def _network(operator: str, attributes: Mapping[str, Any], weights: Mapping[str, Tensor]) -> RNN:
    from ...formats._onnx import empty_recipe, node_weights

    recipe = empty_recipe(operator, options := _options(attributes))
    inputs = {role: partial(known, weight) for role, weight in weights.items()}
    recipe.layers.append(node_weights(operator, options, inputs))
    return recipe.build(False, None)


def _layer(operator: str) -> Callable[..., list[Value]]:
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
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        direction: Direction = "forward",
        hidden_size: int = 0,
        input_forget: Literal[0] = 0,
        layout: Flag = 0,
        linear_before_reset: Flag = 0,
        cache: dict[tuple[Tensor, ...], RNN],
        precision: str | tuple[str, str],
    ) -> list[Value]:
        given = {"W": w, "R": r, "B": b, "P": p}
        weights = {role: constant(weight) for role, weight in given.items() if weight is not None}
        key = tuple(weights.values())
        is_usual = operator == "LSTM" and not activations and hidden_size in (0, r.shape[-1])
        if key not in cache and is_usual and (net := integer_lstm(weights, direction, precision)):
            cache[key] = net
        if (net := cache.get(key)) is None:
            attributes: dict[str, Any] = {"direction": direction, "hidden_size": hidden_size}
            attributes |= {"activation_alpha": activation_alpha, "activation_beta": activation_beta}
            attributes |= {"linear_before_reset": 1} if linear_before_reset else {}
            net = _network(operator, attributes | {"activations": activations}, weights)
            if all(weight.is_constant for weight in key):  # else they are fed, and guarded
                cache.clear()
                cache[key] = net = net if precision == "f32" else net.astype([precision])
        if x.ndim != 3:
            raise ValueError(f"X has shape {x.shape}; expected three axes")
        x, h, c = (
            each.swapaxes(0, 1) if layout and each is not None else each for each in (x, h, c)
        )
        steps, rows, _ = x.shape
        zeros = full((len(w), rows, net.hidden_size), 0)
        state = [zeros if part is None else part for part in (h, c)[: 1 + (operator == "LSTM")]]
        if lengths is not None and lengths.shape == (rows,) and uniform(lengths) == steps:
            lengths = None
        y, *last = recurrent(net, x, state, lengths)
        if not steps:  # as in ONNX Runtime, a row that has no step ends in zeros
            last = [zeros] * len(last)
        elif lengths is not None and (h is not None or c is not None):
            last = [constant(np.where(constant(lengths)[:, None] > 0, part, 0)) for part in last]
        y = y.reshape(steps, rows, len(w), net.hidden_size)
        if layout:
            return [y.swapaxes(0, 1), *(part.swapaxes(0, 1) for part in last)]
        return [y.swapaxes(1, 2), *last]

    return run


for _name, _inputs, _outputs in ("RNN", 6, 2), ("GRU", 6, 2), ("LSTM", 8, 3):
    _form = define(_name, inputs=_inputs, outputs=_outputs, since=7, check=partial(_check, _name))
    _form(_layer(_name))
