"""Imports run one way, down the floors of docs/architecture.md."""

import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "rnnprim"
# What each floor stands on. It may import from those, and from all that they stand on.
STANDS_ON = {
    "_cli": ["driver", "_model"],
    "onnxruntime": ["_model"],
    "driver": ["_network"],
    "torch": ["_graph"],
    "_model": ["formats", "_graph"],
    "formats": ["_network"],
    "_graph": ["_network"],
    "reorder": ["_network"],
    "postgemm": ["_network"],
    "_network": ["_storage"],
    "_storage": ["_runtime"],
    "isa": ["_runtime"],
    "api": ["_core"],
    "_runtime": ["_core"],
    "_core": [],
}
OTHERS = {"__init__", "__main__"}  # the package's doors
# This function is public although it is compiled, and so words its errors like the others.
EXCEPTION = "gemm_int8.pyx", "rnnprim._runtime.checks.integer", "rnnprim._runtime.checks.real"
IMPORT = re.compile(r"^ *(?:from (\S+) )?c?import (\([^)]*|.*)", re.MULTILINE)
SOURCES = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyx", ".pxd")]


def floor_of(path):
    return path.relative_to(PACKAGE).parts[0].partition(".")[0]


def reach(floor):
    return {floor}.union(*map(reach, STANDS_ON[floor]))


def imports(path):
    """The dotted name of each thing that a file imports."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for source, names in IMPORT.findall(path.read_text(encoding="utf-8")):
        prefix = f"{resolve_name(source, package)}." if source else ""
        yield from (prefix + name for name in re.findall(r"(?:^|[(,])\s*([\w.]+)", names))


def test_every_file_has_a_floor():
    assert set(map(floor_of, SOURCES)) == STANDS_ON.keys() | OTHERS


@pytest.mark.parametrize("floor", STANDS_ON)
def test_a_floor_imports_only_from_those_below_it(floor):
    above = tuple(f"rnnprim.{other}." for other in STANDS_ON.keys() - reach(floor))
    files = [path for path in SOURCES if floor_of(path) == floor]
    found = [(path.name, name) for path in files for name in imports(path)]
    assert any(name.startswith("rnnprim.") for _, name in found)
    wrong = [pair for pair in found if f"{pair[1]}.".startswith(above)]
    assert [pair for pair in wrong if not {*pair} <= {*EXCEPTION}] == []
