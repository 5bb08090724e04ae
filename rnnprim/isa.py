"""Which instruction set the kernels use.

The choice is one function of CPU flags. A compiled probe supplies them at import and always bounds
the choice. py-cpuinfo supplies them for `report` and under the name "cpuinfo": it starts a second
interpreter, which takes about a second, and under an emulator it describes the host.
"""

from __future__ import annotations

import contextlib as _contextlib
import os as _os

from ._core.base import targets as _targets
from ._core.base import team as _team
from ._runtime import isas as _isas
from ._runtime.isas import available

__all__ = ["active", "available", "report", "use"]


def active() -> str:
    """The ISA of networks built, and primitives called, on this thread now."""
    return _targets.active().name


def use(name: str) -> _contextlib.AbstractContextManager[None]:
    """Makes an ISA the active one inside a `with` block, on this thread alone."""
    return _isas.using(_isas.target_named(name))


def report() -> str:
    """The CPU, the ISAs and the threads, as text."""
    from . import __version__

    try:
        info = _isas.cpuinfo()
        cpu = f"{info.get('brand_raw', 'unknown')} ({info.get('arch_string_raw')})"
        second_opinion = _isas.target_named("cpuinfo").name
    except Exception as error:
        cpu, second_opinion = "unknown", f"unavailable ({error})"
    lines = {
        "rnnprim": __version__,
        "CPU": cpu,
        "flags": " ".join(sorted(_isas.PROBED)) or "none",
        "active ISA": active(),
        "available": _isas.listed(),
        "built": ", ".join(target.name for target in _targets.BUILT),
        "py-cpuinfo": second_opinion,
        "threads": f"{_team.get_limit()}{'' if _team.HAS_OPENMP else ' (built without OpenMP)'}",
    }
    return "\n".join(f"{label + ':':12}{value}" for label, value in lines.items())


_targets.choose_for_process(
    _isas.target_named(
        _os.environ.get("RNNPRIM_ISA", "").strip().lower() or available()[0], "RNNPRIM_ISA"
    )
)
