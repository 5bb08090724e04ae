"""Finds an ISA's kernels by name, among those that the build has and the CPU runs."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from .._core.base import targets

PROBED = targets.probe()


def _runnable(flags: frozenset[str]) -> dict[str, targets.Target]:
    """The targets that these flags and the probe both allow, best first."""
    # Sources disagree on underscores: avx512_vnni is avx512vnni too.
    spellings = {flag.replace("_", "") for flag in flags}
    allowed = {flag for flag in PROBED if flag.replace("_", "") in spellings}
    return {target.name: target for target in targets.BUILT if target.flags <= allowed}


@functools.cache
def cpuinfo() -> dict[str, Any]:
    from cpuinfo import get_cpu_info

    return dict(get_cpu_info())


def target_named(name: str, argument: str = "name") -> targets.Target:
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be one of the ISAs {listed()}; got {name!r:.80}")
    if name == "cpuinfo":
        try:
            flags = frozenset(cpuinfo().get("flags", ()))
        except Exception as error:  # it raises plain Exception on a CPU that it does not know
            raise ValueError(
                f"{argument} is 'cpuinfo', but py-cpuinfo failed ({error}); available: {listed()}"
            ) from error
        return next(iter(_runnable(flags).values()))
    if target := _runnable(PROBED).get(name):
        return target
    built = any(target.name == name for target in targets.BUILT)
    cause = "this CPU cannot run" if built else "is not an ISA of this build"
    raise ValueError(f"{argument} is {name!r}, which {cause}; available: {listed()}")


@contextlib.contextmanager
def using(target: targets.Target) -> Iterator[None]:
    before = targets.choose_for_thread(target)
    try:
        yield
    finally:
        targets.choose_for_thread(before)


def listed() -> str:
    return ", ".join(available())


def available() -> list[str]:
    """The ISAs that this build has and this CPU runs, best first."""
    return list(_runnable(PROBED))
