"""The limit on threads, and its default."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator

from .._core.base import team
from .checks import integer

MAX_THREADS = 1024
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat


def set_num_threads(n: int) -> None:
    """Sets the most threads that a call may use. Small work stays on the caller's thread."""
    team.set_limit(integer("n, the number of threads,", n, 1, MAX_THREADS))


def get_num_threads() -> int:
    """The most threads that a call may use."""
    return team.get_limit()


def _words(path: str, separator: str | None = None) -> list[str]:
    try:
        with open(path, errors="replace") as file:
            return file.read().split(separator)
    except OSError:
        return []


def _cgroup_quotas(root: str) -> Iterator[int]:
    """The CPUs that this process's control group and each one above it may use, in v1 or v2."""
    folders = {""}
    for line in _words(f"{root}/proc/self/cgroup", "\n"):
        controllers, _, folder = line.partition(":")[2].partition(":")
        while len(folder) > 1 and (not controllers or "cpu" in controllers.split(",")):
            folders.add(folder)
            folder = folder.rpartition("/")[0]
    for folder in folders:
        old = f"{root}/sys/fs/cgroup/cpu{folder}/cpu.cfs_"
        words = _words(f"{root}/sys/fs/cgroup{folder}/cpu.max")
        with contextlib.suppress(ValueError):  # no such files, or "max"
            quota, period = map(int, words or _words(f"{old}quota_us") + _words(f"{old}period_us"))
            if quota > 0 and period > 0:
                yield math.ceil(quota / period)


def default_threads(root: str = "") -> int:
    """OMP_NUM_THREADS if it is set, else the CPUs that affinity and quotas leave."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return min(int(asked), MAX_THREADS)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Under OMP_PROC_BIND or OMP_PLACES, loading OpenMP has tied this thread to a single place.
    return min(
        max(team.confined_cpus() or cpus or 1, team.processors()),
        MAX_THREADS,
        *_cgroup_quotas(root),
    )


def _imported_after_fork() -> bool:
    """Then another library may have started OpenMP's threads in the parent, unseen."""
    fields = "".join(_words("/proc/self/stat", ")")[-1:]).split()
    return len(fields) > 6 and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


team.set_limit(default_threads())
if _imported_after_fork():
    team.mark_forked()
