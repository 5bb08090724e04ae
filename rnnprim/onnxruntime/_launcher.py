"""Runs a script or a module as Python itself would, after `patch()`."""

import atexit
import builtins
import os
import pkgutil
import runpy
import sys
import types
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from typing import NoReturn

from ._patching import patch
from ._report import report

_NAME = "python -m rnnprim.onnxruntime"
_HELP = f"""usage: {_NAME} [--report] (SCRIPT | -m MODULE) [ARGUMENT ...]

Run a Python program with rnnprim in place of onnxruntime.InferenceSession.

  --report   at exit, print to standard error which engine ran each model, and why
  -m MODULE  run a module, as python -m does"""


class _Unfinished:
    """Finds the package again for its first real import, wherever the program's path leads."""

    def __init__(self, package: types.ModuleType) -> None:
        self._spec = package.__spec__

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return self._spec if name == "rnnprim" else None


def main() -> None:
    """Whatever the program raises passes through, so that Python gives the exit status."""
    words = sys.argv[1:]
    if words[:1] == ["--report"]:
        atexit.register(_print_report, os.getpid())
        words = words[1:]
    match words:
        case ["-h" | "--help", *_]:
            print(_HELP)
        case ["-m", module, *arguments]:
            _run_module(module, arguments)
        case [joined, *arguments] if joined.startswith("-m") and joined != "-m":
            _run_module(joined.removeprefix("-m"), arguments)
        case ["--", script, *arguments]:
            _run_script(script, arguments)
        case [script, *arguments] if not script.startswith("-"):
            _run_script(script, arguments)
        case [] | ["-m" | "--"]:
            _fail("expected a script, or -m and a module (see --help)")
        case [option, *_]:
            _fail(f"unknown option {option}; Python's own options go before the first -m")


def _fail(message: str) -> NoReturn:
    atexit.unregister(_print_report)
    print(f"{_NAME}: {message}", file=sys.stderr)
    raise SystemExit(2)


def _print_report(process: int) -> None:
    if os.getpid() == process and sys.__stderr__:  # a forked child has the same exit handlers
        with suppress(OSError, ValueError):  # the program may have closed it
            print(report(), file=sys.__stderr__, flush=True)


def _start(argv: list[str]) -> types.ModuleType:
    """Gives the program's `__main__`.

    runpy's public functions would take it away again when its last line has run, though threads
    and exit handlers may still need it, as for pickling.
    """
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        module.__annotations__ = {}
    sys.argv[:] = argv
    if "isa" not in vars(sys.modules["rnnprim"]):
        sys.meta_path.insert(0, _Unfinished(sys.modules.pop("rnnprim")))
    patch()
    return module


def _run_module(name: str, arguments: list[str]) -> None:
    _start(["-m", *arguments])
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _run_script(script: str, arguments: list[str]) -> None:
    path, module = os.path.join(os.getcwd(), script), _start([script, *arguments])
    is_safe_path = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
    if not is_safe_path:
        del sys.path[0]  # the current folder, which our own -m put there
    if pkgutil.get_importer(path):  # a folder or a zip archive
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    if not is_safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    is_compiled = path.endswith(".pyc")
    loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        _fail(f"can't open file {path!r}: {error.strerror}")
    code = loader.get_code("__main__") if is_compiled else compile(source, path, "exec")
    assert code is not None
    vars(module).update(__file__=path, __cached__=None, __loader__=loader)
    exec(code, vars(module))
