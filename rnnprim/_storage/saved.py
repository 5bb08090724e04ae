"""rnnprim's own files: safetensors, with a format version and JSON settings in the metadata."""

import io
import json
from collections.abc import Mapping
from typing import Any

from .._runtime.checks import Array
from .files import StrPath, replace_atomically
from .tensors import Tensors, index_safetensors, safetensors_pieces

_VERSION_KEY = "rnnprim.version"
_SETTINGS_KEY = "rnnprim.settings"

Contents = tuple[dict[str, Any], dict[str, Array]]
"""The settings and the arrays."""


def save(path: StrPath, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """`path` keeps its old contents unless the whole file is written."""
    with replace_atomically(path) as file:
        file.writelines(safetensors_pieces(arrays, _metadata(settings)))


def dumps(settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> bytes:
    """The bytes of the file, which are also what a pickle holds."""
    return b"".join(safetensors_pieces(arrays, _metadata(settings)))


def loads(data: bytes, whole: bool = False) -> Contents:
    """The inverse of `dumps`."""
    if whole:  # `Model` takes bytes from anywhere, so the library checks the header against them
        from safetensors import deserialize

        deserialize(data)  # type: ignore[no-untyped-call]
    return read(*index_safetensors(io.BytesIO(data)), whole)


def is_saved(metadata: Mapping[str, str]) -> bool:
    """Whether rnnprim wrote the safetensors file that has this metadata."""
    return _VERSION_KEY in metadata


def read(tensors: Tensors, metadata: Mapping[str, str], whole: bool = False) -> Contents:
    """Those of a network, or of a `whole` model."""
    if not is_saved(metadata):
        raise ValueError("rnnprim did not write it")
    settings = json.loads(metadata.get(_SETTINGS_KEY, "{}"))
    if (version := metadata[_VERSION_KEY]) not in ("1", "2"):
        raise ValueError(
            f"its format version is {version}, and this rnnprim reads versions 1 and 2; a newer "
            "file needs a newer rnnprim"
        )
    if whole and "graph" not in settings:
        raise ValueError("it holds a network, not a whole model; open it with rnnprim.load")
    if "graph" in settings and not whole:
        raise ValueError("it holds a whole model; open it with rnnprim.Model, or pass --whole")
    return settings, {name: get() for name, get in tensors.items()}


def _metadata(settings: Mapping[str, Any]) -> dict[str, str]:
    return {_VERSION_KEY: "2", _SETTINGS_KEY: json.dumps(settings)}
