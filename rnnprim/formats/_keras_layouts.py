"""Which datasets of an HDF5 file are which weights of which recurrent layer.

There are two layouts. `.keras` and `.weights.h5` follow the attributes that lead to a cell, and
number its weights: `layers/lstm_1/cell/vars/0`. The older `.h5` has a group for each layer of the
outermost model, and names the weights in it by scope: `encoder/lstm_cell/kernel:0`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ._keras import ROLES, Layer, cell_of, cells_of, halves_of
from ._recipe import some

Paths = dict[str, str]
"""The datasets of one cell, by the names of its weights."""


class Described(NamedTuple):
    """A recurrent layer in a model's configuration."""

    layer: Layer
    names: tuple[str, ...]  # of the layers that lead to it, and its own
    group: str  # in the numbered layout
    wrapper: str  # the name of the TimeDistributed around it, if any


def group_names(layers: list[Layer]) -> Iterator[tuple[str, Layer]]:
    """The numbered layout names the members of a list by class and count: lstm, gru, lstm_1."""
    counts: Counter[str] = Counter()
    for layer in layers:
        name = re.sub("(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer["class_name"]).lower()
        yield f"{name}_{counts[name]}" if counts[name] else name, layer
        counts[name] += 1


def _number(name: str) -> int:
    """The suffix with which Keras tells equal names apart: 2 for lstm_cell_2."""
    match = re.search(r"_(\d{1,9})$", name)
    return int(match[1]) if match else 0


def _modernized(paths: dict[str, str]) -> dict[str, str]:
    """`paths`, with the keys that Keras 3 would use in place of those of Keras 2.13.

    That has another word for "layers", and counts each layer with weights twice: lstm, lstm_2.
    """
    old = "_layer_checkpoint_dependencies"
    weights = [path.split("/") for path in paths if re.search("/vars/[^/]+$", path)]
    weighted = {(*parts[:end],) for parts in weights for end in range(len(parts))}
    families: dict[tuple[str, ...], set[str]] = {}  # the names, by model and class
    for parts in (path.split("/") for path in paths):
        for at in (at for at in range(1, len(parts)) if parts[at - 1] == old):
            families.setdefault((*parts[:at], re.sub(r"_\d+$", "", parts[at])), set()).add(
                parts[at]
            )
    renamed: dict[tuple[str, ...], str] = {}
    for (*model, kind), names in families.items():
        doubled, weightless = {}, 0
        for name in sorted(names, key=_number):
            doubled[(*model, name)] = _number(name) + weightless
            if (*model, name) not in weighted:
                weightless += 1
        if not any(count % 2 for count in doubled.values()):
            renamed |= {key: f"{kind}_{n // 2}" if n else kind for key, n in doubled.items()}

    def modern(parts: list[str]) -> str:
        names = (renamed.get((*parts[: at + 1],), part) for at, part in enumerate(parts))
        return "/".join("layers" if name == old else name for name in names)

    return {modern(path.split("/")): real for path, real in paths.items()}


class Numbered:
    """The layout of `.keras` and `.weights.h5`."""

    _CELL = re.compile(
        r"(?P<layer>.*?)(?<![^/])(?:(?P<half>forward|backward)_layer/)?"
        r"cell/(?:cells/(?P<cell>[^/]+)/)?"
    )

    def __init__(self, store: Any, paths: list[str]) -> None:
        self._store = store
        # On Windows, Keras 2 joins names with backslashes.
        self._real = _modernized({path.replace("\\", "/"): path for path in paths})
        self.weights = [path for path in self._real if re.search("(^|/)vars/[^/]+$", path)]
        self.version = "3" if self._name("") else ""  # only Keras 3 records the names

    def _name(self, group: str) -> str:
        path = self._real.get(f"{group}vars")
        return str(self._store[path].attrs.get("name", "")) if path else ""

    def _cell(self, group: str, weights: Iterable[str]) -> Paths:
        roles = {f"{group}vars/{index}": role for index, role in enumerate(ROLES)}
        return {roles.get(p, p): self._real[p] for p in weights if p.startswith(group)}

    def own(self, place: Described, _: object) -> list[str]:
        return [path for path in self.weights if path.startswith(place.group)]

    def cells(self, place: Described, places: object) -> list[list[Paths]]:
        halves, own = halves_of(place.layer), self.own(place, places)
        found = []
        for way, half in zip(("forward_layer/", "backward_layer/"), halves, strict=False):
            group = f"{place.group}{way * (len(halves) - 1)}cell/"
            groups = [f"{group}cells/{name}/" for name, _ in group_names(cells_of(half))]
            is_stack = cell_of(half)["class_name"] == "StackedRNNCells"
            found.append([self._cell(each, own) for each in (groups if is_stack else [group])])
        used = {path for half in found for cell in half for path in cell.values()}
        if left := [path for path in own if self._real[path] not in used]:
            raise ValueError(f"it also has the weights {some(left)}, so it is another layer")
        return found

    def discover(self, weights: list[str]) -> Iterator[tuple[str, list[list[Paths]]]]:
        layers: dict[str, dict[str, list[re.Match[str]]]] = {}
        for group in (path.removesuffix("vars/1") for path in weights if path.endswith("vars/1")):
            if match := self._CELL.fullmatch(group):
                layers.setdefault(match["layer"], {}).setdefault(match["half"] or "", []).append(
                    match
                )
        for layer, halves in layers.items():
            found = []
            for way in ("forward", "backward") if any(halves) else ("",):
                stack = sorted(halves.get(way, []), key=lambda match: _number(match["cell"] or ""))
                found.append([self._cell(match.string, weights) for match in stack] or [{}])
            # A user's block may have other layers beside its cell, but Keras's layers have none.
            is_keras = any(halves) or re.search(r"(^|/)(lstm|gru|simple_rnn|rnn)(_\d+)?/$", layer)
            used = {path for half in found for cell in half for path in cell.values()}
            rest = self._cell(layer if is_keras else f"{layer}vars/", weights).values()
            found[0][0] |= {path: path for path in rest if path not in used}
            parts = layer.split("/")[:-1]
            names = (
                self._name("/".join(parts[: depth + 1]) + "/") or part
                for depth, part in enumerate(parts)
                if part != "layers"
            )
            yield ".".join(names), found

    def check_order(self, cells: list[Paths]) -> None:
        """The numbers of the groups are the order."""


class Scoped:
    """The layout of `.h5`. Frozen weights are listed last, so only their names can be trusted."""

    version = ""
    _WEIGHT = re.compile(r"(?P<scope>.*)/(?P<role>[^/]*?)(?P<number>_\d+)?(?::\d+)?")

    def __init__(self, store: Any, paths: list[str]) -> None:
        self._root = "model_weights/" if "model_weights" in paths else ""
        self._groups: dict[str, list[str]] = {}
        for path in paths:
            attributes = store[path].attrs if path.startswith(self._root) else {}
            # A long list is cut into weight_names0, weight_names1 and so on.
            keys = [key for key in attributes if re.fullmatch(r"weight_names\d*", key)]
            for key in sorted(keys, key=lambda key: (len(key), key)):
                names = np.char.decode(np.asarray([_bytes(name) for name in attributes[key]], "S"))
                listed = self._groups.setdefault(path.removeprefix(self._root), [])
                listed += [f"{path}/{name}" for name in names]
        self.weights = [path for group in self._groups.values() for path in group]

    def _scopes(self, path: str, group: str) -> list[str]:
        return path.removeprefix(f"{self._root}{group}/").split("/")[:-1]

    def own(self, place: Described, places: list[Described]) -> list[str]:
        group = place.names[0]
        weights = self._groups.get(group, [])
        if len(place.names) == 1 or (len(place.names) == 2 and place.wrapper):
            return weights

        def under(names: Iterable[str], among: list[str]) -> list[str]:
            wanted = set(names)
            return [path for path in among if not wanted.isdisjoint(self._scopes(path, group))]

        # A scope may leave out the layer's name in favour of its wrapper's or its directions'. If
        # TensorFlow built the model twice, the name has a further number.
        halves = [half["config"].get("name") for half in halves_of(place.layer)]
        taken = {name for other in places for name in other.names}
        scopes = {scope for path in weights for scope in self._scopes(path, group)} - taken
        own = [place.names[-1], place.wrapper]
        renumbered = [s for s in scopes if _number(s) and s.rpartition("_")[0] in own]
        found = next(filter(None, (under(n, weights) for n in (own, renumbered, halves))), [])
        for name in place.names[1:-1]:
            found = under([name], found) or found
        return found

    def _cells(self, weights: list[str]) -> dict[str, Paths]:
        """By scope. Old stacks have one scope, and number the weights: kernel, kernel_1."""
        cells: dict[str, Paths] = {}
        for path in weights:
            match = self._WEIGHT.fullmatch(path)
            if match and match["role"] in ROLES:
                cell = cells.setdefault(f"{match['scope']}/{match['number'] or ''}", {})
                cell[path if match["role"] in cell else match["role"]] = path
        return {scope: cell for scope, cell in cells.items() if "recurrent_kernel" in cell}

    def cells(self, place: Described, places: list[Described]) -> list[list[Paths]]:
        halves, own = halves_of(place.layer), self.own(place, places)
        cells = self._cells(own)
        used = {path for cell in cells.values() for path in cell.values()}
        if left := [path for path in own if path not in used]:
            raise ValueError(f"its weights {some(left)} are not those of a whole Keras cell")
        scopes = {key: self._scopes(key, place.names[0]) for key in cells}
        found = []
        for is_backward, half in enumerate(halves):
            keys = [
                key
                for key in cells
                if len(halves) == 1 or _is_backward(scopes[key], halves) == is_backward
            ]
            names = [cell["config"].get("name") for cell in cells_of(half)]
            by_name = {scopes[key][-1]: key for key in keys if scopes[key]}
            if len(keys) == len(by_name) and sorted(by_name) == sorted(names, key=str):
                found.append([cells[by_name[name]] for name in names])
            else:
                found.append([cells[key] for key in keys])
                self.check_order(found[-1])
        return found

    def check_order(self, cells: list[Paths]) -> None:
        """Without names to go by, the list's order stands unless the cells' numbers deny it."""
        paths = [cell["recurrent_kernel"].partition(":")[0].split("/") for cell in cells]
        numbers = [tuple(map(_number, parts[-2:])) for parts in paths]
        if numbers != sorted(numbers):
            raise ValueError(
                "its stacked cells are not listed in the order of their numbers, as happens when "
                "one is frozen; make them all trainable and save again"
            )

    def discover(self, weights: list[str]) -> Iterator[tuple[str, list[list[Paths]]]]:
        unclaimed = set(weights)
        for group, everything in self._groups.items():
            listed = [path for path in everything if path in unclaimed]
            stacks: dict[tuple[str, ...], list[Paths]] = {}
            cells = self._cells(listed)
            used = {path for cell in cells.values() for path in cell.values()}
            for key, cell in cells.items():
                scopes, stem = self._scopes(key, group), key.rpartition("/")[0] + "/"
                layer = re.sub(r"/[^/]*_cell(_\d+)?/$", "", stem)
                near = (p for p in listed if p.startswith(stem) or p.rpartition("/")[0] == layer)
                cell |= {path: path for path in near if path not in used}
                stacked = [i for i, s in enumerate(scopes) if s.startswith("stacked_rnn_cells")]
                stacks.setdefault((*scopes[: min(stacked, default=None)],), []).append(cell)
            for place, halves in _pair(stacks):
                names = place if place[:1] == (group,) else (group, *place)
                alone = len(halves) == len(stacks)
                yield group if alone else ".".join(names), halves


def _bytes(name: str | bytes) -> bytes:
    return name.encode() if isinstance(name, str) else name


def _is_backward(scopes: list[str], halves: list[Layer]) -> bool:
    """Keras puts forward_ or backward_ before the name, except for a given backward layer's."""
    forward, backward = (half["config"].get("name") for half in halves)
    if backward != forward and backward in scopes:
        return True
    ways = [scope for scope in scopes if scope.startswith(("forward_", "backward_"))]
    return not ways or ways[-1].startswith("backward_")


def _pair(
    stacks: dict[tuple[str, ...], list[Paths]],
) -> Iterator[tuple[tuple[str, ...], list[list[Paths]]]]:
    """Layers by scope, where forward_NAME and backward_NAME in one scope are a Bidirectional."""
    layers: dict[tuple[str, ...], list[Paths]] = {}
    for scopes, cells in stacks.items():
        short = scopes[:-1] if scopes and re.search(r"_cell(_\d+)?$", scopes[-1]) else scopes
        is_shared = sum(other[: len(short)] == short for other in stacks) > 1
        layers[scopes if is_shared else short] = cells
    partners = {}
    for scopes in layers:
        if scopes and scopes[-1].startswith("forward_"):
            twin = (*scopes[:-1], scopes[-1].replace("forward_", "backward_", 1))
            others = [other for other in layers if other[:-1] == scopes[:-1] and other != scopes]
            if len(others) == 1 and "".join(others[0][-1:]).startswith("backward_"):
                twin = others[0]  # a given backward layer has a name of its own
            if twin in layers:
                partners[scopes] = twin
    for scopes, cells in layers.items():
        if scopes in partners:
            yield scopes[:-1] or scopes, [cells, layers[partners[scopes]]]
        elif scopes not in partners.values():
            yield scopes, [cells]
