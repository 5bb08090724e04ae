"""Keras's SimpleRNN, GRU, LSTM, RNN and Bidirectional: live, in `.keras` and in `.h5`."""

from __future__ import annotations

import json
import re
import shutil
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from .._runtime.checks import Array
from ._guards import Budget, check_nesting, require, within
from ._recipe import Catalog, Recipe, Weights, add_layer, check_arguments, check_weight

if TYPE_CHECKING:
    from rnnprim import RNN

Layer = dict[str, Any]  # as Keras serializes it: "class_name" and "config"

_CELLS = {"SimpleRNN": ("rnn", 1), "GRU": ("vanilla_gru", 3), "LSTM": ("lstm", 4)}
_ACTIVATIONS = {  # activation, alpha
    "tanh": ("tanh", 0.0),
    "sigmoid": ("logistic", 0.0),
    "relu": ("relu", 0.0),
    "leaky_relu": ("relu", 0.2),
    "linear": ("relu", 1.0),
}


def from_keras(layer: Any, *, batch_first: bool | None = None) -> RNN:
    """The network of a built Keras recurrent layer. Like Keras, it is batch-first."""
    check_arguments(batch_first)
    if not hasattr(layer, "get_weights") or hasattr(layer, "layers"):
        raise TypeError(
            f"layer is a {type(layer).__name__}; expected a Keras recurrent layer, such as "
            "model.get_layer(name) (rnnprim.load reads files)"
        )
    package = sys.modules[type(layer).__module__.partition(".")[0]]
    version = getattr(package, "__version__", "2")
    described = {"class_name": type(layer).__name__, "config": layer.get_config()}
    weights = [np.asarray(array, np.float32) for array in layer.get_weights()]
    recipe = _recipe(described, version, lambda: weights)
    return recipe.build(batch_first, None)


def open_keras(archive: zipfile.ZipFile, budget: Budget, files: ExitStack) -> Catalog:
    """A `.keras` file, whose weights lie in groups named after the layers' classes."""
    # HDF5 seeks, which a zip member does slowly.
    copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with archive.open("model.weights.h5") as member:
        shutil.copyfileobj(member, copy)
    store = files.enter_context(require("h5py", "keras").File(copy, "r"))

    def weights(layer: Layer, _: tuple[str, ...], group: str) -> list[Array]:
        halves = ["/forward_layer", "/backward_layer"] if _is_bidirectional(layer) else [""]
        paths = [
            f"{group}{half}/{cell}/vars"
            for half, inner in zip(halves, _directions(layer), strict=True)
            for cell, _ in _cells(inner)
        ]
        names = [f"{path}/{i}" for path in paths for i in range(len(_member(store, path)))]
        return [_dataset(store, name, budget) for name in names]

    version = json.loads(archive.read("metadata.json"))["keras_version"]
    return _catalog(json.loads(archive.read("config.json")), version, weights)


def open_h5(file: IO[bytes], budget: Budget, files: ExitStack) -> Catalog:
    """An `.h5` file, whose weights lie in one group per layer of the outermost model."""
    store = files.enter_context(require("h5py", "keras").File(file, "r"))
    if "model_config" not in store.attrs:
        raise ValueError(
            "the file has no Keras model configuration, and weights alone do not give a layer's "
            "activations or direction; save it with model.save(), not save_weights()"
        )

    def weights(_: Layer, path: tuple[str, ...], __: str) -> list[Array]:
        group = _member(store, f"model_weights/{path[0]}")
        names = np.asarray(group.attrs["weight_names"]).astype(str).tolist()
        names = [name for name in names if len(path) == 1 or f"/{path[-1]}/" in f"/{name}"]
        names.sort(key=lambda name: "/backward_" in name)  # a frozen half is listed last
        return [_dataset(group, name, budget) for name in names]

    version = np.asarray(store.attrs["keras_version"]).astype(str).item()
    return _catalog(json.loads(store.attrs["model_config"]), version, weights)


def _member(group: Any, path: str) -> Any:
    """`group[path]`, by no link that could lead to another file."""
    for name in path.split("/"):
        if not isinstance(group.get(name, getlink=True), require("h5py", "keras").HardLink):
            raise ValueError(f"{path!r} is missing, or is a link")
        group = group[name]
    return group


def _dataset(group: Any, path: str, budget: Budget) -> Array:
    dataset = _member(group, path)
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{path!r} keeps its data in another file")
    budget.spend(dataset.nbytes, repr(path))
    array: Array = dataset[...]
    if dataset.attrs.get("dtype") == "bfloat16":
        return (array.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return array


def _catalog(model: Layer, version: str, weights: Callable[..., list[Array]]) -> Catalog:
    layers: Catalog = {}
    for layer, path, group in _walk(model, (), ""):
        read = partial(weights, layer, path, group.lstrip("/"))
        add_layer(layers, ".".join(path), partial(_recipe, layer, version, read))
    return layers


def _walk(
    layer: Layer, path: tuple[str, ...], group: str
) -> Iterator[tuple[Layer, tuple[str, ...], str]]:
    """The recurrent layers, each with the names that lead to it and its group in `.keras`."""
    check_nesting(len(path))
    config = layer["config"]
    if isinstance(config, list):  # a Sequential from before Keras 2.2.3
        config = {"layers": config}
    if layer["class_name"] in ("Sequential", "Functional", "Model"):
        children = [(f"layers/{name}", child) for name, child in _groups(config["layers"])]
    elif layer["class_name"] == "TimeDistributed":
        children = [("layer", config["layer"])]
    else:
        children = []
        if path and re.search("LSTM|GRU|RNN|Bidirectional", layer["class_name"]):
            yield layer, path, group
    for name, child in children:
        label = child["config"].get("name", name) if isinstance(child["config"], dict) else name
        yield from _walk(child, (*path, label), f"{group}/{name}")


def _groups(layers: list[Layer]) -> Iterator[tuple[str, Layer]]:
    """`.keras` names the members of a list by class and count: lstm, simple_rnn, lstm_1."""
    counts: Counter[str] = Counter()
    for layer in layers:
        name = re.sub("(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer["class_name"]).lower()
        yield f"{name}_{counts[name]}" if counts[name] else name, layer
        counts[name] += 1


def _is_bidirectional(layer: Layer) -> bool:
    return bool(layer["class_name"] == "Bidirectional")


def _directions(layer: Layer) -> list[Layer]:
    if not _is_bidirectional(layer):
        return [layer]
    config = layer["config"]
    return [config["layer"], config.get("backward_layer") or config["layer"]]


def _cells(layer: Layer) -> list[tuple[str, Layer]]:
    """The cells of one direction from the bottom up, each with its group in `.keras`."""
    cell = layer["config"]["cell"] if layer["class_name"] == "RNN" else layer
    if cell["class_name"] == "StackedRNNCells":
        return [(f"cell/cells/{name}", item) for name, item in _groups(cell["config"]["cells"])]
    return [("cell", cell)]


def _cell_settings(cell: Layer, version: str) -> dict[str, Any]:
    kind, config = cell["class_name"].removesuffix("Cell"), cell["config"]
    if kind not in _CELLS:
        raise ValueError(f"{cell['class_name']} is not supported; expected one of {list(_CELLS)}")
    slope = "0.2" if version.startswith(("1.", "2")) else "1/6"  # Keras 3 redefined it
    gates = {"sigmoid": "logistic", "hard_sigmoid": f"hard_sigmoid_{slope}"}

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
    backwards = _directions(layer)[0]["config"].get("go_backwards")
    if not _is_bidirectional(layer):
        return "right2left" if backwards else "left2right"
    merge_mode: str = layer["config"]["merge_mode"]
    if merge_mode not in ("concat", "sum"):
        raise ValueError(f"merge_mode={merge_mode!r} is not supported; expected 'concat' or 'sum'")
    if backwards:
        raise ValueError("go_backwards is not supported on the forward layer of a Bidirectional")
    return merge_mode


def _recipe(layer: Layer, version: str, read: Callable[[], list[Array]]) -> Recipe:
    with within(f"layer {layer['config'].get('name')!r}"):
        halves = _directions(layer)
        cells = [_cell_settings(cell, version) for half in halves for _, cell in _cells(half)]
        settings = dict(cells[0])
        if differing := [key for key in settings if any(c[key] != settings[key] for c in cells)]:
            raise ValueError(f"its cells differ in {', '.join(differing)}")
        cell, gates, units, use_bias = map(settings.pop, ("cell", "gates", "units", "use_bias"))
        settings["direction"] = _direction(layer)
        settings["batch_first"] = not halves[0]["config"].get("time_major")
        depth = len(cells) // len(halves)
        if depth > 1 and len(halves) == 2:  # each half is a whole stack
            settings["stacking"] = "separate"

        arrays, each = read(), 3 if use_bias else 2
        if len(arrays) != each * len(cells):
            raise ValueError(f"it has {len(arrays)} weights, not {each * len(cells)}; is it built?")
        weights = [
            _weights(cell, gates * units, units, *arrays[start : start + each])
            for start in range(0, len(arrays), each)
        ]
        arrays.clear()
    return Recipe(cell, tuple(range(gates)), [weights[i::depth] for i in range(depth)], settings)


def _weights(
    cell: str, rows: int, units: int, kernel: Array, recurrent: Array, bias: Array | None = None
) -> Weights:
    if bias is not None and cell == "lbr_gru":
        check_weight("bias", bias, (2, rows))
    elif bias is not None:
        bias = np.stack([check_weight("bias", bias, (rows,)), np.zeros_like(bias)])
    check_weight("kernel", kernel, (None, rows))
    check_weight("recurrent_kernel", recurrent, (units, rows))
    return Weights(kernel.T, recurrent.T, bias)
