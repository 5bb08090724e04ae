"""RNN, GRU and LSTM. Each runs as a network of one layer if there is one, and else as a loop."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from ..._graph import Tensor, constant, full, known, recurrent, uniform
from ..._network.rnn import RNN
from ..scope import Value
from .activations import RECURRENT_ACTIVATIONS, Activation
from .cells import NodeDirection
from .integer_layers import integer_lstm
from .table import Flag, define

Direction = Literal["forward", "reverse", "bidirectional"]
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _directions(attributes: Mapping[str, Any]) -> int:
    return 2 if attributes.get("direction") == "bidirectional" else 1


def _activations(operator: str, attributes: Mapping[str, Any]) -> list[list[Activation]]:
    """Those of each direction. Each takes the next alpha and beta, if it has a use for them."""
    count, directions = len(_USUAL[operator]), _directions(attributes)
    names = attributes.get("activations") or _USUAL[operator] * directions
    if len(names) not in (count * directions, count * 2):
        raise ValueError(f"activations={names!r:.80} does not have {count} for each direction")
    values = [iter(attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")]
    found = []
    for name in names:
        if (usual := RECURRENT_ACTIVATIONS.get(name.lower())) is None:
            raise ValueError(f"activations has {name!r:.60}, which ONNX does not define")
        found.append(usual._replace(parameters=tuple(map(next, values, usual.parameters))))
    return [found[k * count : (k + 1) * count] for k in range(directions)]


def _check(operator: str, attributes: Mapping[str, Any]) -> None:
    _activations(operator, attributes)
    if not attributes.get("clip", 1) > 0:
        raise ValueError(f"clip={attributes['clip']} is not positive")
    for key, owner in ("input_forget", "LSTM"), ("linear_before_reset", "GRU"):
        if attributes.get(key) and operator != owner:
            raise ValueError(f"{key}={attributes[key]} is for an {owner} node")


def _check_shapes(
    arrays: Mapping[str, Value | None], shapes: Mapping[str, tuple[Any, ...]]
) -> None:
    for role, shape in shapes.items():
        if (array := arrays.get(role)) is not None and array.shape != shape:
            raise ValueError(f"{role} has shape {array.shape}; expected {shape}")


def _network(
    operator: str, attributes: Mapping[str, Any], weights: Mapping[str, Tensor], precision: Any
) -> RNN | None:
    """None if no network has these attributes."""
    from ...formats._onnx import empty_recipe, node_weights

    options = {key: value for key, value in attributes.items() if value}
    is_usual = operator == "LSTM" and options.keys() <= {"direction", "hidden_size"}
    if is_usual and (exact := integer_lstm(weights, options["direction"], precision)):
        return exact
    try:
        recipe = empty_recipe(operator, options)
    except ValueError:
        return None
    inputs = {role: partial(known, weight) for role, weight in weights.items()}
    recipe.layers.append(node_weights(operator, options, inputs))
    net: RNN = recipe.build(False, None)
    return net if precision == "f32" else net.astype([precision])


def _as_loops(
    operator: str,
    attributes: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    precision: Any,
    x: Value,
    state: list[Value],
    lengths: Value | None,
) -> list[Tensor]:
    """y is (steps, rows, directions, hidden), and each state (directions, rows, hidden)."""
    options = [attributes.get(key) for key in ("clip", "input_forget", "linear_before_reset")]
    precisions = (precision, precision) if isinstance(precision, str) else precision
    results = []
    for k, activations in enumerate(_activations(operator, attributes)):
        own = [weights[role][k] if role in weights else None for role in "WRBP"]
        cell = NodeDirection._make([operator, *own, activations, *options, precisions])
        reverse = k == 1 or attributes["direction"] == "reverse"
        results.append(cell.run(x, [constant(part)[k] for part in state], lengths, reverse))
    y, *last = zip(*results, strict=True)
    return [constant(np.stack(y, 2)), *(constant(np.stack(part)) for part in last)]


def _layer(operator: str) -> Callable[..., list[Value]]:
    def run(
        x: Value,
        w: Value,
        r: Value,
        b: Value | None = None,
        lengths: Value | None = None,
        h: Value | None = None,
        c: Value | None = None,
        p: Value | None = None,
        /,
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: Direction = "forward",
        hidden_size: int = 0,
        input_forget: Flag = 0,
        layout: Flag = 0,
        linear_before_reset: Flag = 0,
        cache: dict[tuple[Tensor, ...], RNN | None],
        precision: str | tuple[str, str],
    ) -> list[Value]:
        given = {"W": w, "R": r, "B": b, "P": p}
        weights = {role: constant(weight) for role, weight in given.items() if weight is not None}
        attributes: dict[str, Any] = {"direction": direction, "activations": activations}
        attributes |= {"activation_alpha": activation_alpha, "activation_beta": activation_beta}
        attributes |= {"clip": clip, "input_forget": input_forget, "hidden_size": hidden_size}
        attributes |= {"linear_before_reset": linear_before_reset}
        if x.ndim != 3:
            raise ValueError(f"X has shape {x.shape}; expected three axes")
        if layout:
            x = x.swapaxes(0, 1)
            h, c = (None if part is None else part.swapaxes(0, 1) for part in (h, c))
        (steps, rows, width), sides = x.shape, _directions(attributes)
        hidden = hidden_size or r.shape[-1]
        gates, zeros = _GATES[operator] * hidden, full((sides, rows, hidden), 0)
        shapes = {"W": (sides, gates, width), "R": (sides, gates, hidden), "B": (sides, 2 * gates)}
        shapes |= {"P": (sides, 3 * hidden), "initial_h": zeros.shape, "initial_c": zeros.shape}
        given |= {"initial_h": h, "initial_c": c, "sequence_lens": lengths}
        _check_shapes(given, shapes | {"sequence_lens": (rows,)})
        state = [
            zeros if part is None else part for part in (h, c)[: 2 if operator == "LSTM" else 1]
        ]
        if lengths is not None and uniform(lengths) == steps:
            lengths = None
        if (key := tuple(weights.values())) not in cache and all(each.is_constant for each in key):
            net = _network(operator, attributes, weights, precision)
            cache.clear()
            cache[key] = net
        else:
            net = cache.get(key)
        if net is None:
            y, *last = _as_loops(operator, attributes, weights, precision, x, state, lengths)
        else:
            y, *last = recurrent(net, x, state, lengths)
        if not steps:  # as in ONNX Runtime, a row that has no step ends in zeros
            last = [zeros] * len(last)
        elif lengths is not None and (h is not None or c is not None):
            last = [constant(np.where(constant(lengths)[:, None] > 0, part, 0)) for part in last]
        y = y.reshape(steps, rows, sides, hidden)
        if layout:
            return [y.swapaxes(0, 1), *(part.swapaxes(0, 1) for part in last)]
        return [y.swapaxes(1, 2), *last]

    return run


for _name, _inputs, _outputs in ("RNN", 6, 2), ("GRU", 6, 2), ("LSTM", 8, 3):
    _form = define(_name, inputs=_inputs, outputs=_outputs, since=7, check=partial(_check, _name))
    _form(_layer(_name))
