"""Keras's `.keras` and `.h5` files, with or without the model's configuration."""

import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from .._runtime.checks import Array
from .._storage.files import HEAD_BYTES, check_download
from ._guards import Budget, Members, check_nesting, require, within
from ._keras import Halves, Layer, Undescribed, recipe
from ._keras_layouts import Described, Numbered, Paths, Scoped, group_names
from ._recipe import Catalog, add_layer, some

WEIGHTS = "model.weights.h5"
DOCUMENTS = "config.json", "metadata.json"


def open_archive(
    archive: zipfile.ZipFile, members: Members, budget: Budget, files: ExitStack
) -> Catalog:
    """A `.keras` file."""
    # HDF5 seeks, which a zip member does slowly.
    copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    with archive.open(members[WEIGHTS]) as member:
        shutil.copyfileobj(member, copy)
    for member_info in members.values():  # opening compares the directory's name with the member's
        archive.open(member_info).close()
    texts = (archive.read(members[name]) if name in members else None for name in DOCUMENTS)
    return _open(copy, budget, files, *texts)


def open_folder(folder: Path, files: ExitStack) -> Catalog:
    """The contents of a `.keras` file, as `save(zipped=False)` leaves them."""
    file = files.enter_context((folder / WEIGHTS).open("rb"))
    with within(WEIGHTS):
        check_download(file.read(HEAD_BYTES))
    file.seek(0)
    texts = (
        path.read_bytes() if path.is_file() else None for path in map(folder.joinpath, DOCUMENTS)
    )
    return _open(file, Budget((folder / WEIGHTS).stat().st_size), files, *texts)


def open_h5(file: IO[bytes], budget: Budget, files: ExitStack) -> Catalog:
    """An `.h5` file from `save` or `save_weights`."""
    if re.search(r"_\d{5}\.weights\.h5$", str(file.name)):
        raise ValueError("it is one shard of a model; save the weights without max_shard_size")
    return _open(file, budget, files)


def _open(
    file: IO[bytes],
    budget: Budget,
    files: ExitStack,
    config: bytes | None = None,
    metadata: bytes | None = None,
) -> Catalog:
    store = files.enter_context(require("h5py", "keras").File(file, "r"))
    config = config or store.attrs.get("model_config")
    recorded = json.loads(metadata) if metadata else store.attrs
    version = np.asarray(recorded.get("keras_version", "")).astype(str).item()
    paths: list[str] = []
    store.visit(paths.append)  # follows no link to another file
    is_numbered = any(re.search(r"[/\\]vars[/\\]0$", path) for path in paths)
    layout = Numbered(store, paths) if is_numbered else Scoped(store, paths)
    version = version or layout.version

    def read(found: list[list[Paths]]) -> Halves:
        return [
            [{name: _dataset(store, path, budget) for name, path in cell.items()} for cell in half]
            for half in found
        ]

    def described(place: Described) -> Halves:
        return read(layout.cells(place, places))

    def undescribed(name: str, found: list[list[Paths]]) -> Undescribed:
        with within(f"layer {name!r}"):
            for half in found:
                layout.check_order(half)
            return Undescribed(name, version, read(found))

    layers = Catalog(
        f"it has no SimpleRNN, GRU or LSTM of Keras 2 or 3, but {some(layout.weights or paths)}. "
        "If a cell is spelt out in these, read its arrays with h5py and give them to rnnprim.RNN"
    )
    places = list(_walk(json.loads(config), (), "", "")) if config else []
    for place in places:
        source = partial(recipe, place.layer, version, partial(described, place))
        add_layer(layers, ".".join(place.names), source)
    claimed = {path for place in places for path in layout.own(place, places)}
    for name, found in layout.discover([path for path in layout.weights if path not in claimed]):
        add_layer(layers, name, partial(undescribed, name, found))
    return layers


def _dataset(store: Any, path: str, budget: Budget) -> Array:
    dataset = store
    for name in path.split("/"):
        if not isinstance(dataset.get(name, getlink=True), require("h5py", "keras").HardLink):
            raise ValueError(f"{path!r} is missing, or is a link")
        dataset = dataset[name]
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{path!r} keeps its data in another file")
    budget.spend(dataset.nbytes, repr(path))
    array: Array = dataset[...]
    if dataset.attrs.get("dtype") == "bfloat16":
        return (array.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return array


def _walk(layer: Layer, names: tuple[str, ...], group: str, wrapper: str) -> Iterator[Described]:
    check_nesting(len(names))
    kind, config = layer.get("class_name", ""), layer.get("config", {})
    if isinstance(config, list):  # a Sequential from before Keras 2.2.3
        config = {"layers": config}
    children = []
    if kind in ("Sequential", "Functional", "Model"):
        children = [
            (f"layers/{name}", child) for name, child in group_names(config.get("layers", []))
        ]
    elif kind == "TimeDistributed":
        children = [("layer", config["layer"])]
    elif names and re.search("LSTM|GRU|RNN|Bidirectional", kind):
        yield Described(layer, names, group, wrapper)
    for name, child in children:
        label = child["config"].get("name", name) if isinstance(child["config"], dict) else name
        around = wrapper or names[-1] if names and kind == "TimeDistributed" else ""
        yield from _walk(child, (*names, label), f"{group}{name}/", around)
