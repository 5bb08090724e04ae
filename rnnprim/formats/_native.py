"""A network that `RNN.save` wrote, as a source for `load`."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._network.rnn import RNN
from .._runtime.checks import Array
from .._storage import saved
from .._storage.tensors import Tensors
from ._recipe import Catalog, apply_keywords

loads = RNN._unpickle  # pickles of version 1 call it by this name


class _Saved(NamedTuple):
    settings: dict[str, Any]
    arrays: dict[str, Array]

    def build(self, batch_first: bool | None, nonlinearity: str | None) -> RNN:
        try:
            cell = self.settings["cell"]
            settings = apply_keywords(cell, self.settings, batch_first, nonlinearity)
            return RNN._restore(settings, self.arrays)
        except KeyError as error:
            raise ValueError(f"the key {error} is missing") from error


def catalog(tensors: Tensors, metadata: dict[str, str]) -> Catalog | None:
    """The file's one network, or None if `save` did not write it."""
    if not saved.is_saved(metadata):
        return None
    layers = Catalog()
    layers[""] = lambda: _Saved(*saved.read(tensors, metadata))
    return layers
