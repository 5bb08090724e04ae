"""Which instruction set the kernels use.

The choice is one function of CPU flags. A compiled probe supplies them at import and always bounds
the choice. py-cpuinfo supplies them for `report` and under the name "cpuinfo": it starts a second
interpreter, which takes about a second, and under an emulator it describes the host.
"""

from __future__ import annotations

import contextlib as _contextlib
import functools as _functools
import os as _os
from collections.abc import Iterator as _Iterator
from typing import Any as _Any

from ._core.base import targets as _targets
from ._core.base import team as _team

__all__ = ["active", "available", "report", "use"]

_PROBED = _targets.probe()


def _runnable(flags: frozenset[str]) -> dict[str, _targets.Target]:
    """The targets that these flags and the probe both allow, best first."""
    # Sources disagree on underscores: avx512_vnni is avx512vnni too.
    spellings = {flag.replace("_", "") for flag in flags}
    allowed = {flag for flag in _PROBED if flag.replace("_", "") in spellings}
    return {target.name: target for target in _targets.BUILT if target.flags <= allowed}


@_functools.cache
def _cpuinfo() -> dict[str, _Any]:
    import cpuinfo

    return dict(cpuinfo.get_cpu_info())


def _target(name: str, argument: str = "name") -> _targets.Target:
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be one of the ISAs {_listed()}; got {name!r:.80}")
    if name == "cpuinfo":
        try:
            flags = frozenset(_cpuinfo().get("flags", ()))
        except Exception as error:  # it raises plain Exception on a CPU that it does not know
            raise ValueError(
                f"{argument} is 'cpuinfo', but py-cpuinfo failed ({error}); available: {_listed()}"
            ) from error
        return next(iter(_runnable(flags).values()))
    if target := _runnable(_PROBED).get(name):
        return target
    built = any(target.name == name for target in _targets.BUILT)
    cause = "this CPU cannot run" if built else "is not an ISA of this build"
    raise ValueError(f"{argument} is {name!r}, which {cause}; available: {_listed()}")


def _listed() -> str:
    return ", ".join(available())


def available() -> list[str]:
    """The ISAs that this build has and this CPU runs, best first."""
    return list(_runnable(_PROBED))


def active() -> str:
    """The ISA of networks built, and primitives called, on this thread now."""
    return _targets.active().name


def use(name: str) -> _contextlib.AbstractContextManager[None]:
    """Makes an ISA the active one inside a `with` block, on this thread alone."""
    return _using(_target(name))


@_contextlib.contextmanager
def _using(target: _targets.Target) -> _Iterator[None]:
    before = _targets.choose_for_thread(target)
    try:
        yield
    finally:
        _targets.choose_for_thread(before)


def report() -> str:
    """The CPU, the ISAs and the threads, as text."""
    from . import __version__

    try:
        cpu = f"{_cpuinfo().get('brand_raw', 'unknown')} ({_cpuinfo().get('arch_string_raw')})"
        second_opinion = _target("cpuinfo").name
    except Exception as error:
        cpu, second_opinion = "unknown", f"unavailable ({error})"
    lines = {
        "rnnprim": __version__,
        "CPU": cpu,
        "flags": " ".join(sorted(_PROBED)) or "none",
        "active ISA": active(),
        "available": _listed(),
        "built": ", ".join(target.name for target in _targets.BUILT),
        "py-cpuinfo": second_opinion,
        "threads": f"{_team.get_limit()}{'' if _team.HAS_OPENMP else ' (built without OpenMP)'}",
    }
    return "\n".join(f"{label + ':':12}{value}" for label, value in lines.items())


_targets.choose_for_process(
    _target(_os.environ.get("RNNPRIM_ISA", "").strip().lower() or available()[0], "RNNPRIM_ISA")
)
