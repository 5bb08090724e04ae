"""PyTorch's parameter names and gate order, for live modules and for files of named arrays."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .._runtime.checks import Array
from .._storage.tensors import Tensors
from ._guards import check_nesting
from ._recipe import Catalog, Recipe, Weights, check_arguments, check_weight, pick

if TYPE_CHECKING:
    from rnnprim import RNN

Attributes = dict[str, Any]
"""What modules record and state dicts do not, by dotted name, such as `lstm.batch_first`."""

_KEYWORDS = {"batch_first": "batch_first", "nonlinearity": "activation"}  # to those of RNN
RECORDED = *_KEYWORDS, "_is_augru"

CELLS = {1: ("rnn", (0,)), 3: ("lbr_gru", (1, 0, 2)), 4: ("lstm", (0, 1, 2, 3))}
_KEY = re.compile(
    r"(?P<prefix>.*[._/])?(?P<kind>weight|bias|w|b)_(?P<side>ih|hh|hr)"
    r"(?:_l(?P<layer>0|[1-9][0-9]{0,8})(?P<reverse>_reverse)?)?"
)


def from_torch(
    module_or_mapping: Any,
    prefix: str = "",
    *,
    batch_first: bool | None = None,
    nonlinearity: str | None = None,
) -> RNN:
    """The network of a PyTorch RNN, LSTM or GRU, of one of their cells, or of a state dict.

    `prefix` picks one where a model has several. A module supplies `batch_first` and
    `nonlinearity`; for a state dict they default to False and "tanh", as in PyTorch.
    """
    check_arguments(batch_first, prefix=prefix, nonlinearity=nonlinearity)
    source, attributes = module_or_mapping, {}
    if hasattr(source, "named_modules"):
        for name, module in source.named_modules():
            for key in RECORDED:
                if hasattr(module, key):
                    attributes[f"{name}.{key}" if name else key] = getattr(module, key)
        source = source.state_dict()
    if not isinstance(source, Mapping):
        raise TypeError(
            f"module_or_mapping is a {type(source).__name__}; expected a torch.nn.Module or a "
            "state dict (rnnprim.load reads files)"
        )
    layers = catalog(dict(_flatten(source, "", 0)), attributes)
    wanted = None if prefix == "" and "" not in layers else prefix
    return layers[pick(layers, wanted, "the model", "prefix")]().build(batch_first, nonlinearity)


def _flatten(
    mapping: Mapping[Any, Any], prefix: str, depth: int
) -> Iterator[tuple[str, Callable[[], Array]]]:
    check_nesting(depth)
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", partial(_to_numpy, value)


def _to_numpy(value: Any) -> Array:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def catalog(tensors: Tensors, attributes: Attributes) -> Catalog:
    """The recurrent layers among `tensors`, by key prefix."""
    groups: dict[str, list[re.Match[str]]] = {}
    for key in tensors:
        if match := _KEY.fullmatch(key):
            groups.setdefault(match["prefix"] or "", []).append(match)
    layers: Catalog = {}
    for prefix, keys in groups.items():
        name = prefix if prefix[:-1] in layers else prefix[:-1]
        layers[name] = partial(_recipe, prefix, keys, tensors, attributes)
    return layers


def _recipe(
    prefix: str, keys: list[re.Match[str]], tensors: Tensors, attributes: Attributes
) -> Recipe:
    """Any one key implies its fellows in every layer and direction, and all must be there."""
    weight, bias = ("w", "b") if len(keys[0]["kind"]) == 1 else ("weight", "bias")
    depth = max(int(key["layer"] or -1) for key in keys) + 1  # 0 for a cell module
    directions = ("", "_reverse") if any(key["reverse"] for key in keys) else ("",)
    has_bias = any(key["kind"][0] == "b" for key in keys)
    projected = any(key["side"] == "hr" for key in keys)
    unused = {key.string for key in keys}

    def get(name: str, *shape: int | None) -> Array:
        key = prefix + name
        if key not in tensors:
            raise ValueError(f"the key {key!r} is missing")
        unused.discard(key)
        return check_weight(key, tensors[key](), shape)

    first = "_l0" if depth else ""
    recurrent = get(f"{weight}_hh{first}", None, None)
    rows, width = recurrent.shape
    hidden = get(f"{weight}_hr{first}", width, None).shape[1] if projected else width
    gates = rows // hidden
    if rows % hidden or gates not in ((4,) if projected else CELLS):
        raise ValueError(
            f"{prefix}{weight}_hh{first} has shape {recurrent.shape}; expected 1, 3 or 4 times "
            f"{hidden} rows, or else the key '{prefix}{weight}_hr{first}' is missing or wrong"
        )
    inputs = get(f"{weight}_ih{first}", rows, None).shape[1]

    def read(suffix: str, inputs: int) -> Weights:
        biases = [get(f"{bias}_{side}{suffix}", rows) for side in ("ih", "hh") if has_bias]
        return Weights(
            get(f"{weight}_ih{suffix}", rows, inputs),
            get(f"{weight}_hh{suffix}", rows, width),
            np.stack(biases) if has_bias else None,
            projection=get(f"{weight}_hr{suffix}", width, hidden) if projected else None,
        )

    layers = []
    for layer in range(max(depth, 1)):
        suffix = f"_l{layer}" if depth else ""
        layers.append([read(suffix + direction, inputs) for direction in directions])
        inputs = width * len(directions)
    if unused:
        raise ValueError(f"the key {min(unused)!r} does not belong with the others of its layer")
    settings = {
        keyword: attributes[prefix + key]
        for key, keyword in _KEYWORDS.items()
        if prefix + key in attributes
    }
    settings["direction"] = "concat" if len(directions) == 2 else "left2right"
    cell, gate_order = CELLS[gates]
    if cell == "lbr_gru" and attributes.get(prefix + "_is_augru"):
        cell = "lbr_augru"
    return Recipe(cell, gate_order, layers, settings)
