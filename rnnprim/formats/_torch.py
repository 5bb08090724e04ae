"""PyTorch's parameter names and gate order, for live modules and for files of named arrays."""

import re
import warnings
from collections.abc import Collection
from functools import partial
from itertools import islice
from typing import Any, NoReturn

import numpy as np

from .._runtime.checks import Array
from .._storage.tensors import Tensors, Unreadable
from ._recipe import Catalog, Recipe, Weights, check_weight, some
from ._torch_derived import LayerKeys

Attributes = dict[str, Any]
"""What modules record and state dicts do not, by dotted name, such as `lstm.batch_first`."""

_KEYWORDS = {"batch_first": "batch_first", "nonlinearity": "activation"}  # to those of RNN
RECORDED = *_KEYWORDS, "_is_augru", "num_layers", "bidirectional"
OWN_CLASS = "<class>"  # the attribute that names a pickled module's class, if it is a user's

CELLS = {1: ("rnn", (0,)), 3: ("lbr_gru", (1, 0, 2)), 4: ("lstm", (0, 1, 2, 3))}
_WEIGHT = (
    r"(?P<kind>weight|bias|w|b)_(?P<side>ih|hh|hr)"
    r"(?:_l(?P<layer>0|[1-9][0-9]{0,8})(?P<reverse>_reverse)?)?"
)
# A weight, or one of the tensors that PyTorch computes it from.
KEY = re.compile(
    rf"(?P<prefix>.*?[._/])??(?P<listed>parametrizations\.)?{_WEIGHT}"
    r"(?(listed)\..+|(?:_(?:g|v|u|orig|mask)){0,3})"
)
_NAMED_AFTER_A_WEIGHT = re.compile(rf"{_WEIGHT}([._].*)?")
_QUANTIZED = re.compile(r"(.*\.)?(?:_all_weight_values\.\d+\.param|_packed_weight_[ih]h)(\..*)?")


def is_own_class(module: str) -> bool:
    """Whether a class from this Python module is neither PyTorch's nor one of our drop-ins."""
    return module.removeprefix("__torch__.").partition(".")[0] not in ("torch", "rnnprim")


def catalog(tensors: Tensors, attributes: Attributes) -> Catalog:
    """The recurrent layers among `tensors`, by key prefix."""
    groups: dict[str, list[re.Match[str]]] = {}
    quantized = set()
    for key in tensors:
        if match := _QUANTIZED.fullmatch(key):
            quantized.add(match[1] or "")
            groups.setdefault(match[1] or "", [])
        elif match := KEY.fullmatch(key):
            groups.setdefault(match["prefix"] or "", []).append(match)
    layers = Catalog(_why_none(tensors))
    for prefix, keys in groups.items():
        name = prefix if prefix[:-1] in layers else prefix[:-1]
        if prefix in quantized:
            layers[name] = partial(_refuse_quantized, name)
        else:
            layers[name] = partial(_recipe, prefix, keys, tensors, attributes, groups)
    return layers


def _refuse_quantized(name: str) -> NoReturn:
    raise ValueError(
        f"the layer {name!r} is quantized by PyTorch, which packs its weights in a form of its "
        "own; load the model from before quantization, and narrow it with astype or calibrate"
    )


def _why_none(tensors: Tensors) -> str:
    if not tensors:
        return "it has no tensors; save the model's state_dict()"
    likely = re.compile("rnn|lstm|gru|cell|recurrent|gate|[hx]2h|[._](ih|hh)", re.IGNORECASE)
    keys = some([key for key in tensors if likely.search(key)] or list(tensors))
    if any(key.endswith("zero_point") for key in tensors):
        return f"it is quantized, with keys such as {keys}; load the model from before quantization"
    return (
        f"no key ends like PyTorch's weight_ih_l0 or weight_ih; it has {keys}. If a cell is spelt "
        "out in other layers, take its arrays from read_tensors and give them to rnnprim.RNN"
    )


def _check_nothing_is_left(read: LayerKeys, tensors: Tensors, prefixes: Collection[str]) -> None:
    """A tensor beside the weights, such as a norm's or a peephole's, makes it another cell."""
    prefix = read.prefix
    inner = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))

    def belongs(key: str) -> bool:
        if not key.startswith(prefix):  # fastai keeps the true weight in the wrapper above
            outer = prefix.removesuffix("module.")
            return (
                key.endswith("_raw")
                and prefix + key[len(outer) : -4] in read.used
                and (key.startswith(outer))
            )
        name = key.removeprefix(prefix)
        if _NAMED_AFTER_A_WEIGHT.fullmatch(name):
            return True
        # A prefix such as "enc_" is no module. TorchScript lists the weights a second time.
        if prefix.endswith("_") or key.startswith(inner) or name.startswith("_flat_weights."):
            return False
        if isinstance(tensor := tensors[key], Unreadable):
            return tensor.is_numeric
        array = tensor()
        return array.dtype.kind == "f" or (array.dtype.kind in "biuc" and array.ndim > 0)

    if left := list(islice(filter(belongs, sorted(tensors.keys() - read.used)), 6)):
        others = f", nor do {some(left[1:], 4)}" if left[1:] else ""
        raise ValueError(
            f"the key {left[0]!r} does not belong with the weights of a PyTorch layer{others}, so "
            "this may be another cell. If it is not, give from_torch a dict without such keys; "
            "read_tensors reads one from a file"
        )


def _recipe(
    prefix: str,
    keys: list[re.Match[str]],
    tensors: Tensors,
    attributes: Attributes,
    prefixes: Collection[str],
) -> Recipe:
    """Any one key implies its fellows in every layer and direction, and all must be there."""
    weight, bias = ("w", "b") if len(keys[0]["kind"]) == 1 else ("weight", "bias")
    depth = max(int(key["layer"] or -1) for key in keys) + 1  # 0 for a cell module
    two_way = any(key["reverse"] for key in keys)
    if depth and type(declared := attributes.get(prefix + "num_layers")) is int:
        depth = max(depth, declared)
        two_way |= attributes.get(prefix + "bidirectional") is True
    directions = ("", "_reverse") if two_way else ("",)
    has_bias = any(key["kind"][0] == "b" for key in keys)
    projected = any(key["side"] == "hr" for key in keys)
    stored = LayerKeys(prefix, tensors)

    def get(name: str, *shape: int | None) -> Array:
        return check_weight(prefix + name, stored.weight(name), shape)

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
    _check_nothing_is_left(stored, tensors, prefixes)
    if own := attributes.get(prefix + OWN_CLASS):
        warnings.warn(
            f"{own} is not a PyTorch class, and the file does not hold its code; it is loaded as "
            "the PyTorch layer with these weights",
            stacklevel=3,
        )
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
