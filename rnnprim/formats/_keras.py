"""Keras's SimpleRNN, GRU, LSTM, RNN and Bidirectional: from a layer's settings to a recipe."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._network.rnn import RNN
from .._runtime.checks import Array, flag
from ._guards import within
from ._recipe import Recipe, Weights, check_arguments, check_weight, some

Layer = dict[str, Any]  # as Keras serializes it: "class_name", "config" and perhaps "module"
CellWeights = dict[str, Array]  # its weights by name
Halves = list[list[CellWeights]]  # by direction, then from the bottom up

ROLES = "kernel", "recurrent_kernel", "bias"
_PACKAGES = "keras", "tf_keras", "keras_core", "tensorflow"
_CELLS = {"SimpleRNN": ("rnn", 1), "GRU": ("vanilla_gru", 3), "LSTM": ("lstm", 4)}
_ACTIVATIONS = {  # activation, alpha
    "tanh": ("tanh", 0.0),
    "sigmoid": ("logistic", 0.0),
    "relu": ("relu", 0.0),
    "leaky_relu": ("relu", 0.2),
    "linear": ("relu", 1.0),
}
_HARD_SIGMOIDS = "hard_sigmoid_0.2", "hard_sigmoid_1/6"
_CUDNN = {"activation": "tanh", "recurrent_activation": "sigmoid", "use_bias": True}


def from_keras(layer: Any, *, batch_first: bool | None = None) -> RNN:
    """The network of a built Keras recurrent layer. Like Keras, it is batch-first."""
    check_arguments(batch_first)
    if not hasattr(layer, "get_weights") or hasattr(layer, "layers"):
        raise TypeError(
            f"layer is a {type(layer).__name__}; expected a Keras recurrent layer, such as "
            "model.get_layer(name) (rnnprim.load reads files)"
        )
    _check_origin(type(layer))
    version = getattr(sys.modules[type(layer).__module__.partition(".")[0]], "__version__", "2")
    described = {"class_name": type(layer).__name__, "config": layer.get_config()}
    return recipe(described, version, lambda: _live_weights(layer)).build(batch_first, None)


def _live_weights(layer: Any) -> Halves:
    is_two_way = hasattr(layer, "forward_layer")
    halves = []
    for half in [layer.forward_layer, layer.backward_layer] if is_two_way else [layer]:
        _check_origin(type(half), type(half.cell))
        cells = []
        for cell in getattr(half.cell, "cells", [half.cell]):
            functions = (getattr(cell, key, None) for key in ("activation", "recurrent_activation"))
            _check_origin(type(cell), *filter(None, functions))
            if not cell.weights:
                raise ValueError("it has no weights; is it built?")
            roles = {id(getattr(cell, role, None)): role for role in ROLES}
            names = (roles.get(id(weight), f"own {weight.name}") for weight in cell.weights)
            arrays = (np.asarray(array, np.float32) for array in cell.get_weights())
            cells.append(dict(zip(names, arrays, strict=True)))
        halves.append(cells)
    return halves


def _check_origin(*classes_or_functions: Any) -> None:
    for item in classes_or_functions:
        _check_module(getattr(item, "__name__", repr(item)), getattr(item, "__module__", None))


def _check_module(name: str, module: object) -> None:
    if str(module).partition(".")[0] not in _PACKAGES:
        raise ValueError(
            f"{name} comes from {module or 'the code of the model'}, not from Keras, so it may "
            "compute anything; if it does what a Keras layer does, copy its weights into that one"
        )


def halves_of(layer: Layer) -> list[Layer]:
    """The layer of each direction."""
    if layer["class_name"] != "Bidirectional":
        return [layer]
    config = layer["config"]
    return [config["layer"], config.get("backward_layer") or config["layer"]]


def cells_of(half: Layer) -> list[Layer]:
    """The cells of one direction, from the bottom up."""
    cell = cell_of(half)
    return list(cell["config"]["cells"]) if cell["class_name"] == "StackedRNNCells" else [cell]


def cell_of(half: Layer) -> Layer:
    """The one cell or the stack of cells. A layer such as LSTM stands for its own cell."""
    cell: Layer = half["config"]["cell"] if half["class_name"] == "RNN" else half
    return cell


def _cell_settings(cell: Layer, version: str) -> dict[str, Any]:
    kind, config = cell["class_name"].removesuffix("Cell"), cell["config"]
    if kind in ("CuDNNLSTM", "CuDNNGRU"):
        kind = kind.removeprefix("CuDNN")
        config = config | _CUDNN | {"reset_after": kind == "GRU"}
    if kind not in _CELLS:
        raise ValueError(f"{cell['class_name']} is not supported; expected one of {list(_CELLS)}")
    if "output_dim" in config:
        raise ValueError("Keras 1 saved it, with other weights; open and save it with Keras 2")
    gates = {"sigmoid": "logistic"} | {name: name for name in _HARD_SIGMOIDS}
    if version:  # Keras 3 changed the slope
        gates["hard_sigmoid"] = _HARD_SIGMOIDS[0 if version.startswith(("1.", "2")) else 1]

    def look_up(key: str, table: dict[str, Any]) -> Any:
        if str(config[key]) not in table:
            raise ValueError(f"{key}={config[key]!r} is not supported; expected {list(table)}")
        return table[config[key]]

    name, count = _CELLS[kind]
    activation, alpha = look_up("activation", _ACTIVATIONS)
    return {
        "cell": "lbr_gru" if config.get("reset_after") else name,
        "gates": count,
        "units": config["units"],
        "use_bias": config["use_bias"],
        "activation": activation,
        "alpha": alpha,
        "gate_activation": look_up("recurrent_activation", gates) if count > 1 else "logistic",
    }


def _direction(layer: Layer) -> str:
    backwards = halves_of(layer)[0]["config"].get("go_backwards")
    if layer["class_name"] != "Bidirectional":
        return "right2left" if backwards else "left2right"
    merge_mode: str = layer["config"]["merge_mode"]
    if merge_mode not in ("concat", "sum"):
        raise ValueError(f"merge_mode={merge_mode!r} is not supported; expected 'concat' or 'sum'")
    if backwards:
        raise ValueError("go_backwards is not supported on the forward layer of a Bidirectional")
    return merge_mode


def recipe(layer: Layer, version: str, read: Callable[[], Halves]) -> Recipe:
    """`version` is that of the Keras that saved the layer, or empty."""
    with within(f"layer {layer['config'].get('name')!r}"):
        halves = halves_of(layer)
        described = [cell for half in halves for cell in cells_of(half)]
        for part in (layer, *halves, *map(cell_of, halves), *described):
            _check_module(part["class_name"], part.get("module", "keras"))
        cells = [_cell_settings(cell, version) for cell in described]
        settings = dict(cells[0])
        if differing := [key for key in settings if any(c[key] != settings[key] for c in cells)]:
            raise ValueError(f"its cells differ in {', '.join(differing)}")
        cell, gates, units, use_bias = map(settings.pop, ("cell", "gates", "units", "use_bias"))
        settings["direction"] = _direction(layer)
        settings["batch_first"] = not halves[0]["config"].get("time_major")
        depth = len(cells) // len(halves)
        if depth > 1 and len(halves) == 2:  # each half is a whole stack
            settings["stacking"] = "separate"

        stored = read()
        if (found := list(map(len, stored))) != [depth] * len(halves):
            raise ValueError(f"its directions have the weights of {found} cells, not {depth} each")
        layers = [
            [_weights(cell, gates, units, use_bias, half.pop(0)) for half in stored]
            for _ in range(depth)
        ]
    return Recipe(cell, tuple(range(gates)), layers, settings)


def _weights(cell: str, gates: int, units: int, use_bias: bool, stored: CellWeights) -> Weights:
    roles, rows = ROLES[: 3 if use_bias else 2], gates * units
    if missing := [role for role in roles if role not in stored]:
        raise ValueError(f"its {missing[0]} is missing")
    if others := [name for name in stored if name not in roles]:
        raise ValueError(f"its cell also has the weights {some(others)}, so it is another cell")
    kernel = check_weight("kernel", stored["kernel"], (None, rows))
    recurrent = check_weight("recurrent_kernel", stored["recurrent_kernel"], (units, rows))
    bias = stored.get("bias")
    if bias is None:
        return Weights(kernel.T, recurrent.T)
    if cell in ("lstm", "lbr_gru") and bias.shape == (2 * rows,):
        # The CuDNN layers have two biases, and each gate's block holds an (H, I) matrix.
        kernel, recurrent = (
            np.concatenate([block.reshape(units, -1) for block in np.hsplit(matrix, gates)]).T
            for matrix in (kernel, recurrent)
        )
        bias = check_weight("bias", bias, (2 * rows,)).reshape(2, rows)
    elif cell == "lbr_gru":
        check_weight("bias", bias, (2, rows))
    else:
        bias = np.stack([check_weight("bias", bias, (rows,)), np.zeros_like(bias)])
    return Weights(kernel.T, recurrent.T, bias)


class Undescribed(NamedTuple):
    """A layer of which a file has only the weights. Their shapes tell some of its settings."""

    name: str
    version: str
    halves: Halves

    def __repr__(self) -> str:
        kind, config = self._inferred()
        stack = f"{len(self.halves[0])}-layer " if len(self.halves[0]) > 1 else ""
        inputs = len(self.halves[0][0]["kernel"])
        needed, optional = self._keywords()
        return (
            f"{'bidirectional ' * (len(self.halves) - 1)}{stack}{kind} of {config['units']} units "
            f"on {inputs} inputs, without its settings; it needs {_spelt(needed)}, and takes "
            f"{_spelt(optional)} unless that is Keras's default"
        )

    def _inferred(self) -> tuple[str, dict[str, Any]]:
        first = self.halves[0][0]
        for role in ROLES[:2]:
            if role not in first:
                raise ValueError(f"layer {self.name!r}: its {role} is missing")
        shape = first["recurrent_kernel"].shape
        kinds = [kind for kind, (_, gates) in _CELLS.items() if shape[1:] == (gates * shape[0],)]
        if not kinds:
            raise ValueError(
                f"layer {self.name!r}: recurrent_kernel has shape {shape}, which is not that of a "
                "SimpleRNN, GRU or LSTM"
            )
        config: dict[str, Any] = {"units": shape[0], "use_bias": "bias" in first}
        if kinds[0] == "GRU" and "bias" in first:
            config["reset_after"] = first["bias"].size == 2 * shape[1]
        return kinds[0], config

    def _keywords(self) -> tuple[list[str], list[str]]:
        kind, config = self._inferred()
        needed = ["activation"] if kind == "SimpleRNN" else ["activation", "recurrent_activation"]
        if kind == "GRU" and "reset_after" not in config:
            needed.append("reset_after")
        return needed, ["merge_mode" if len(self.halves) == 2 else "go_backwards"]

    def describe(self, given: Mapping[str, Any]) -> Recipe:
        """The recipe, with the settings that the caller knows, under Keras's names for them."""
        kind, config = self._inferred()
        needed, optional = self._keywords()
        if not given.keys() >= set(needed):
            raise ValueError(
                f"the file has only the weights of layer {self.name!r}, not what model.save() "
                f"adds for Keras's own layers. They are a {self!r}. Keras's default activations "
                "are tanh and, for the gates, sigmoid (hard_sigmoid before Keras 2.3)"
            )
        neutral = config | {"go_backwards": False}
        for key, value in given.items():
            if key not in needed + optional and value != neutral.get(key):
                raise ValueError(f"{key}={value!r} does not apply to {self.name!r}, a {self!r}")
        cells = [{"class_name": kind, "config": config | dict(given)}] * len(self.halves[0])
        stack = {"class_name": "StackedRNNCells", "config": {"cells": cells}}
        layer: Layer = {"class_name": "RNN", "config": {"name": self.name, "cell": stack, **given}}
        if len(self.halves) == 2:
            outer = {"name": self.name, "layer": layer, "merge_mode": "concat", **given}
            layer = {"class_name": "Bidirectional", "config": outer}
        return recipe(layer, self.version, lambda: self.halves)

    def build(self, batch_first: bool | None, nonlinearity: str | None) -> RNN:
        return self.describe({}).build(batch_first, nonlinearity)


def _spelt(keywords: list[str]) -> str:
    return " and ".join(f"{keyword}=" for keyword in keywords)


def given_settings(**settings: Any) -> dict[str, Any]:
    """Those of the loader's Keras keywords that are not None, with their types checked."""
    given = {key: value for key, value in settings.items() if value is not None}
    for key, value in given.items():
        if key in ("go_backwards", "reset_after"):
            given[key] = flag(key, value)
        else:
            check_arguments(None, **{key: value})
    return given
