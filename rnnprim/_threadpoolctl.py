"""Lets threadpoolctl, where it is installed, see and set the thread limit."""

from contextlib import suppress

import rnnprim

with suppress(ImportError):  # also raised by versions before 3.2, which lack `register`
    from threadpoolctl import LibController, register

    class _Controller(LibController):  # type: ignore[misc]
        user_api = internal_api = "rnnprim"
        # threadpoolctl finds a library among those loaded, by its file name and a symbol.
        filename_prefixes = ("team.",)
        check_symbols = ("rnnprim_thread_limit",)

        def get_num_threads(self) -> int:
            return rnnprim.get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            rnnprim.set_num_threads(num_threads)

        def get_version(self) -> str:
            return rnnprim.__version__

    register(_Controller)
