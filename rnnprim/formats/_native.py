"""rnnprim's own file: safetensors, with a format version and the settings in its metadata."""

from __future__ import annotations

import io
import json
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import rnnprim

from .._runtime.checks import Array
from ._guards import StrPath, blame, replace_atomically
from ._recipe import Catalog, apply_keywords
from ._tensors import Tensors, index_safetensors

if TYPE_CHECKING:
    from rnnprim import RNN

_VERSION = 1
_VERSION_KEY = "rnnprim.version"
_SETTINGS_KEY = "rnnprim.settings"


def save(net: RNN, path: StrPath) -> None:
    """Write `net` to `path`, which keeps its old contents unless the whole file is written."""
    with replace_atomically(path) as file:
        file.write(dumps(net))


def dumps(net: RNN) -> bytes:
    """The bytes of the file, which are also what a pickle holds."""
    import safetensors.numpy

    settings, arrays = net._export()
    metadata = {_VERSION_KEY: str(_VERSION), _SETTINGS_KEY: json.dumps(settings)}
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(dense, metadata)


def loads(data: bytes) -> RNN:
    """The inverse of `dumps`. Pickles call it by this name."""
    with blame("the saved network"):
        layers = catalog(*index_safetensors(io.BytesIO(data)))
        if layers is None:
            raise ValueError("rnnprim did not write it")
        return layers[""]().build(None, None)


class _Saved(NamedTuple):
    settings: dict[str, Any]
    arrays: dict[str, Array]

    def build(self, batch_first: bool | None, nonlinearity: str | None) -> RNN:
        try:
            cell = self.settings["cell"]
            settings = apply_keywords(cell, self.settings, batch_first, nonlinearity)
            return rnnprim.RNN._restore(settings, self.arrays)
        except KeyError as error:
            raise ValueError(f"the key {error} is missing") from error


def catalog(tensors: Tensors, metadata: dict[str, str]) -> Catalog | None:
    """The file's one network, or None if `save` did not write it."""
    version = metadata.get(_VERSION_KEY)
    if version is None:
        return None
    if version != str(_VERSION):
        raise ValueError(
            f"its format version is {version}, and this rnnprim reads version {_VERSION}; "
            "a newer file needs a newer rnnprim"
        )

    def read() -> _Saved:
        settings = json.loads(metadata[_SETTINGS_KEY])
        return _Saved(settings, {name: tensor() for name, tensor in tensors.items()})

    return {"": read}
