"""The common ground of all sources: a network as its framework stores it, and how to build it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._network.rnn import RNN
from .._runtime.checks import Array, choice, flag

# What torch.compile, DataParallel, activation checkpointing and FSDP add to a module's name.
_WRAPPERS = {"_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class Source(Protocol):
    """A network that has been read, and does not need its file."""

    def build(self, batch_first: bool | None, nonlinearity: str | None) -> RNN: ...


class Catalog(dict[str, Callable[[], Source]]):
    """The recurrent layers of a model by name. Only the one that is called gets read."""

    def __init__(self, why_none: str = "") -> None:
        self.why_none = why_none  # for when it is empty: what the model has, and what to do


class Weights(NamedTuple):
    """One direction of one layer, in the source's gate order."""

    layer: Array  # (G·H, I)
    iter: Array  # (G·H, P)
    bias: Array | None = None  # (2, G·H): the input side, then the recurrent side
    peephole: Array | None = None  # (3, H), for i, f, o
    projection: Array | None = None  # (P, H)


@dataclass
class Recipe:
    """A network in another framework's conventions."""

    cell: str
    gate_order: tuple[int, ...]  # for each of our gates, its place in the source
    layers: list[list[Weights]]  # by layer, then by direction
    settings: dict[str, Any] = field(default_factory=dict)  # the RNN keywords that it records

    def build(self, batch_first: bool | None, nonlinearity: str | None) -> RNN:
        """Pack the network. This empties the recipe first, so two copies exist at most."""
        settings = apply_keywords(self.cell, self.settings, batch_first, nonlinearity)
        arguments: dict[str, Any] = {}
        while self.layers:
            for name, array in self._convert(self.layers.pop(0)).items():
                arguments.setdefault(name, []).append(array)
        return RNN(self.cell, **arguments, **settings)

    def _convert(self, directions: list[Weights]) -> dict[str, Array]:
        layer, iter_, bias, peephole, projection = zip(*directions, strict=True)
        arrays = {"weights_layer": self._to_digo(layer), "weights_iter": self._to_digo(iter_)}
        if bias[0] is not None:
            sides = self._to_digo([pair.T for pair in bias]).astype(np.float32)
            arrays["bias"] = sides[:, 0] + sides[:, 1]
            if self.cell.startswith("lbr"):  # the candidate's biases lie either side of the reset
                arrays["bias"] = np.concatenate([arrays["bias"][:, :2], sides[:, :, 2]], axis=1)
        if peephole[0] is not None:
            arrays["weights_peephole"] = np.stack(peephole)
        if projection[0] is not None:
            arrays["weights_projection"] = np.stack(projection).transpose(0, 2, 1)
        return arrays

    def _to_digo(self, matrices: Sequence[Array]) -> Array:
        """One (G·H, I) matrix per direction, as (D, I, G, H) in our gate order."""
        count = len(self.gate_order)
        cut = [m.reshape(count, -1, m.shape[1]) for m in matrices]
        gates = np.stack([each[g] for each in cut for g in self.gate_order])
        return gates.reshape(len(matrices), count, *gates.shape[1:]).transpose(0, 3, 1, 2)


def check_arguments(batch_first: object, **strings: object) -> None:
    """Comes before any reading, so that a wrong argument is not taken for a damaged file."""
    if batch_first is not None:
        flag("batch_first", batch_first)
    for name, value in strings.items():
        if not isinstance(value, str | None):
            raise TypeError(f"{name} is {value!r}; expected a string")


def apply_keywords(
    cell: str, settings: dict[str, Any], batch_first: bool | None, nonlinearity: str | None
) -> dict[str, Any]:
    """`settings`, as the source records them, with the loader's keywords."""
    settings = dict(settings)
    if batch_first is not None:
        settings["batch_first"] = batch_first
    if nonlinearity is not None:
        choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        if cell != "rnn":
            raise ValueError(f"nonlinearity= applies to a plain RNN, but this cell is {cell!r}")
        recorded = settings.setdefault("activation", nonlinearity)
        if recorded != nonlinearity:
            raise ValueError(f"nonlinearity is {nonlinearity!r}, but the model has {recorded!r}")
    return settings


def check_weight(name: str, array: Array, shape: tuple[int | None, ...]) -> Array:
    """`array`, if it is floating point and has `shape`, where None is any positive extent."""
    if array.dtype.kind != "f":
        raise ValueError(f"{name} has dtype {array.dtype}; expected floating point")
    fits = array.ndim == len(shape) and all(
        want in (None, have) for want, have in zip(shape, array.shape, strict=True)
    )
    if not fits or array.size == 0:
        expected = str(shape).replace("None", "any")
        raise ValueError(f"{name} has shape {array.shape}; expected {expected}, not empty")
    return array


def add_layer(layers: Catalog, name: str, read: Callable[[], Source]) -> None:
    """Names need not be unique in a model, so a repeated one gets a number."""
    while name in layers:
        name = f"{name}#{len(layers) + 1}"
    layers[name] = read


def some(names: Sequence[str], most: int = 6) -> str:
    """The first few of `names`, for a message."""
    shown = ", ".join(f"{name!r:.200}" for name in names[:most])
    return f"{shown}, ..." if len(names) > most else shown


def pick(names: Catalog, name: str | None, source: object, keyword: str = "name") -> str:
    """The one of `names` that is `name`, or ends with it after a dot, perhaps but for wrappers."""

    def bare(dotted: str) -> str:
        return "".join(f".{part}" for part in dotted.split(".") if part not in _WRAPPERS)

    if not names:
        raise ValueError(f"{source} holds no recurrent layer: {names.why_none}")
    matches = list(names)
    if name is not None:
        stem = name.rstrip("._/")
        matches = (
            [known for known in (name, stem) if known in names][:1]
            or [known for known in names if known.endswith(f".{stem}")]
            or [known for known in names if bare(known) == bare(stem)]
            or [known for known in names if bare(stem) and bare(known).endswith(bare(stem))]
        )
    if len(matches) == 1:
        return matches[0]
    listing = ", ".join(map(repr, matches or names))
    if not matches:
        raise ValueError(f"{source} holds no recurrent layer named {name!r}; it has {listing}")
    raise ValueError(
        f"{source} holds {len(matches)} recurrent layers; pick one with {keyword}=: {listing}"
    )
