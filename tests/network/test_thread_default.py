"""The default thread limit, on a stand-in for a host of 64 CPUs."""

import os

import pytest

import rnnprim
from rnnprim._core.base import team
from rnnprim._runtime.threads import default_threads

V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/cpu"


@pytest.fixture
def threads_with(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(team, "processors", lambda: 1)

    def threads(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return default_threads(str(tmp_path))

    return threads


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({f"{V2}/cpu.max": "200000 100000"}, 2),
        ({f"{V2}/cpu.max": "250000 100000"}, 3),
        ({f"{V2}/cpu.max": "1000 100000"}, 1),
        ({f"{V2}/cpu.max": "9900000 100000"}, 64),
        ({f"{V2}/cpu.max": "max 100000"}, 64),
        ({f"{V2}/cpu.max": "5 0", "proc/self/cgroup": "nonsense"}, 64),
        ({f"{V1}/cpu.cfs_quota_us": "300000", f"{V1}/cpu.cfs_period_us": "100000"}, 3),
        ({f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_quota_bounds_the_default(threads_with, files, expected):
    assert threads_with(files) == expected


def test_the_tightest_of_the_groups_above_the_process_counts(threads_with):
    quotas = {"a": 4, "a/b": 8, "other": 1}
    files = {f"{V2}/{group}/cpu.max": f"{cpus}00 100" for group, cpus in quotas.items()}
    assert threads_with(files | {"proc/self/cgroup": "0::/a/b/c"}) == 4


def test_only_the_cpu_controller_counts_in_version_1(threads_with):
    files = {"proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/mine"}
    for group, cpus in ("mine", 5), ("other", 1):
        files[f"{V1}/{group}/cpu.cfs_quota_us"] = f"{cpus}00"
        files[f"{V1}/{group}/cpu.cfs_period_us"] = "100"
    assert threads_with(files) == 5


@pytest.mark.parametrize(
    ("value", "expected"),
    [("3", 3), (" 5,2 ", 5), ("100000", 1024), ("", 2), ("0", 2), ("-1", 2), ("many", 2)],
)
def test_omp_num_threads_decides_when_it_is_a_count(threads_with, monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert threads_with({f"{V2}/cpu.max": "200000 100000"}) == expected


def test_a_refused_limit_leaves_the_last_one():
    rnnprim.set_num_threads(5)
    for n, kind in (0, ValueError), (1025, ValueError), (2.0, TypeError), (None, TypeError):
        with pytest.raises(kind, match=f"number of threads.*got {n}"):
            rnnprim.set_num_threads(n)
    assert rnnprim.get_num_threads() == 5
