"""setup.py makes again what has changed and nothing else, shown on a tiny copy of the layout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rnnprim

FILES = {
    "include/rnnprim/a.h": "",
    "include/rnnprim/target.c": '#include "a.h"\n',
    "include/rnnprim/graph/b c.h": "",
    "include/rnnprim/graph/target.c": '#include "b c.h"\n',
    "rnnprim/_core/base/targets.pyx": "",
    "rnnprim/_core/base/team.pyx": "",
    "rnnprim/old.pyx": "",
    **{f"rnnprim/{package}__init__.py": "" for package in ("", "_core/", "_core/base/")},
    "setup.cfg": "[options]\npackages = rnnprim\n",
}


@pytest.mark.slow
def test_a_build_compiles_only_what_changed(tmp_path):
    def build(**variables):
        """The objects that were compiled, each as its folder and name."""
        environment = {name: value for name, value in os.environ.items() if "RNNPRIM" not in name}
        environment |= {"CFLAGS": "-O0", "RNNPRIM_TARGETS": "generic"} | variables
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        return sorted(re.findall(r"(\w+/\w+)\.o\b", printed))

    shutil.copy(Path(__file__).parents[1] / "setup.py", tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    kernels = ["graph/target", "rnnprim/target"]
    modules = ["_core/_cython", "base/targets", "base/team"]
    assert build() == sorted([*modules, "rnnprim/old", *kernels])

    (tmp_path / "include/rnnprim/a.h").touch()
    (tmp_path / "include/rnnprim/graph/b c.h").write_text("typedef int b;\n")
    (tmp_path / "rnnprim/_core/base/team.pyx").write_text("a = 1\n")
    (tmp_path / "rnnprim/old.pyx").unlink()
    assert list(tmp_path.glob("rnnprim/old.*.so"))
    assert build() == ["base/team", "graph/target"]
    assert not list(tmp_path.rglob("old.*.so"))

    assert build() == []
    assert build(CFLAGS="-O0 -DOTHER") == [*modules, *kernels]

    best = rnnprim.isa.available()[0]
    build(RNNPRIM_TARGETS="native")
    assert {best, "generic"} <= {path.name for path in tmp_path.glob("build/temp.*/*")}
