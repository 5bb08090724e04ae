"""Lets threadpoolctl see and set the thread limit, whichever of the two is imported first.

threadpoolctl has no entry points: it knows a library only once `register` has been called. So if
it is imported second, something must run at that moment, and each plainer way has a price that
every user would pay. Importing it here adds a third to rnnprim's import time. A lazy module in
`sys.modules` still has to be executed before `register` exists. Registering on the first call is
too late for `with threadpool_limits(1): net(x)`. Hence the finder below, which is installed only
where threadpoolctl is present and not yet imported, and leaves every other import alone.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

import rnnprim

from .threads import MAX_THREADS, default_threads

_NAME = "threadpoolctl"


def _register() -> None:
    try:
        from threadpoolctl import LibController, register
    except ImportError:  # also raised by versions before 3.2, which lack `register`
        return

    class Controller(LibController):  # type: ignore[misc]
        user_api = internal_api = "rnnprim"
        # threadpoolctl finds a library among those loaded, by its file name and a symbol.
        filename_prefixes = ("team.",)
        check_symbols = ("rnnprim_thread_limit",)

        def get_num_threads(self) -> int:
            return rnnprim.get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            # BLAS takes any number: one below 1 means its default, and a large one its maximum.
            limit = min(num_threads, MAX_THREADS) if num_threads >= 1 else default_threads()
            rnnprim.set_num_threads(limit)

        def get_version(self) -> str:
            return rnnprim.__version__

    register(Controller)


class _RegisteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register()


class _Finder:
    """Finds threadpoolctl's source where Python would, and passes on every other import."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == _NAME else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _RegisteringLoader(name, spec.loader.path)
        return spec


if _NAME not in sys.modules and PathFinder in sys.meta_path and _Finder().find_spec(_NAME):
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())
else:  # imported already, missing, zipped or frozen
    _register()
