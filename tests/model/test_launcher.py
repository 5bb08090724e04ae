"""Under `python -m rnnprim.onnxruntime` a program sees what it would see under `python`."""

import os
import py_compile
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
from onnx_models import parse

import rnnprim

LAUNCHER = "-m", "rnnprim.onnxruntime"
INTROSPECTION = """
import atexit, pickle, sys
class Own: pass
atexit.register(lambda: print(sys.argv, pickle.loads(pickle.dumps(Own())).__class__ is Own))
print(sys.argv, sys.path, sorted(globals()), __name__, __file__, __package__, __doc__)
print(__spec__ and __spec__.name, type(__loader__), type(__builtins__), sys.stdin.read())
print(vars(sys.modules["__main__"]) is globals(), {"numpy", "onnxruntime"} & set(sys.modules))
"""
SESSIONS = """
import multiprocessing, sys
import numpy as np
from onnxruntime import InferenceSession

class Meta(type): pass
class Own(InferenceSession, metaclass=Meta): pass

def negate(x):
    return Own("m.onnx").run(None, {"x": np.array([x], np.float32)})[0].item()

if __name__ == "__main__":
    print(negate(1))
    for method in sys.argv[1:]:
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(negate, [2]))
    sys.exit(3)
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")


def python(*words):
    done = subprocess.run([sys.executable, *words], input="typed", capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    "start",
    [
        "app/main.py",
        pytest.param("./link", marks=pytest.mark.posix),
        "main.pyc",
        "app",
        "app.zip",
        "-m app",
        "-m app.main",
        "-mapp.main",
    ],
)
def test_a_program_cannot_tell(start):
    Path("app").mkdir()
    for name in "main.py", "__main__.py":
        Path("app", name).write_text(INTROSPECTION)
    if start == "./link":
        Path("link").symlink_to("app/main.py")
    py_compile.compile("app/main.py", "main.pyc")
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.writestr("__main__.py", INTROSPECTION)
    words = *start.split(), "--report", "-m", "", "--", "--help"
    expected = python(*words)
    assert expected[0] == 0
    assert python(*LAUNCHER, *words) == expected


@pytest.mark.parametrize(
    "source",
    [
        "raise SystemExit(7)",
        "raise SystemExit('why')",
        "raise OSError('mine')",
        "raise KeyboardInterrupt",
        "def (",
        "# coding: latin-1\nraise ValueError(ascii('\xe9'))",
    ],
)
def test_a_program_ends_as_it_would(source):
    Path("app.py").write_bytes(source.encode("latin-1"))
    (status, _, error), expected = python(*LAUNCHER, "app.py"), python("app.py")
    assert (status, error.splitlines()[-1:]) == (expected[0], expected[2].splitlines()[-1:])


@pytest.mark.parametrize(
    "words, status, cause",
    [
        ("", 2, "expected a script"),
        ("--report -m", 2, "expected a script"),
        ("-u app.py", 2, "unknown option -u"),
        ("--report gone.py", 2, "gone.py': No such file"),
        ("-m gone", 1, "No module named gone"),
    ],
)
def test_a_wrong_command_is_one_line(words, status, cause):
    result, _, error = python(*LAUNCHER, *words.split())
    assert (result, error.count("\n")) == (status, 1)
    assert cause in error


def test_models_run_in_rnnprim_children_work_and_the_report_comes_once():
    onnx.save(parse("(float[1] x) => (float[1] y) { y = Neg(x) }"), "m.onnx")
    Path("app.py").write_text(SESSIONS)
    methods = ["spawn", "fork"] if os.name == "posix" else ["spawn"]
    status, printed, error = python(*LAUNCHER, "--report", "app.py", *methods)
    assert (status, printed.split()) == (3, ["-1.0", *["[-2.0]"] * len(methods)])
    assert re.findall(r"^m\.onnx +(\w+) +(\d+)", error, re.MULTILINE) == [("rnnprim", "1")]


def test_a_program_may_set_its_threads_and_use_rnnprim_itself():
    Path("app").mkdir()
    Path("app/__main__.py").touch()
    Path("app/__init__.py").write_text(
        "import os; os.environ['OMP_NUM_THREADS'] = '13'; import rnnprim.onnxruntime\n"
        "print(rnnprim.get_num_threads(), rnnprim.isa.active(), len(rnnprim.onnxruntime.report()))"
    )
    for start in ["-m", "app"], ["app/__init__.py"]:
        assert python(*LAUNCHER, *start) == (0, f"13 {rnnprim.isa.active()} 0\n", "")


def test_a_program_may_lack_onnx_runtime_or_have_a_module_of_that_name():
    Path("app.py").write_text("import onnxruntime; print(onnxruntime.InferenceSession)")
    Path("onnxruntime.py").write_text("InferenceSession = 'mine'")
    assert python(*LAUNCHER, "app.py") == (0, "mine\n", "")
    Path("app.py").write_text("import sys; sys.modules['onnxruntime'] = None; import onnxruntime")
    assert "ModuleNotFoundError" in python(*LAUNCHER, "app.py")[2]


@pytest.mark.parametrize(
    "steps, is_patched",
    [
        ("s.patch(); u.find_spec('onnxruntime')", True),
        ("s.patch(); s.InferenceSession", True),
        ("s.patch(); s.unpatch()", False),
        ("s.InferenceSession", False),
    ],
)
def test_a_patch_waits_for_the_import(steps, is_patched):
    script = (
        f"import sys, importlib.util as u, rnnprim.onnxruntime as s; before = sys.meta_path[:]\n"
        f"{steps}; import onnxruntime\n"
        "print(onnxruntime.InferenceSession is s.InferenceSession, sys.meta_path == before,\n"
        "      'rnnprim._model' in sys.modules)"
    )
    assert python("-c", script)[:2] == (0, f"{is_patched} True False\n")
