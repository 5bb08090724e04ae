"""Which ISA is active, and py-cpuinfo's part in that."""

import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from cases import Case

import rnnprim
from rnnprim import isa
from rnnprim._core.base import targets
from rnnprim._runtime import isas

BEST_FIRST = [
    *("avx512_bf16", "avx512_vnni", "avx512", "avx2_vnni", "avx2"),
    *("neon_dot", "neon", "s390x_vxe", "s390x_vx", "generic"),
]


@pytest.fixture
def cpuinfo(monkeypatch):
    """A stand-in for py-cpuinfo."""
    module = types.ModuleType("cpuinfo")
    monkeypatch.setitem(sys.modules, "cpuinfo", module)
    isas.cpuinfo.cache_clear()
    yield module
    isas.cpuinfo.cache_clear()


def test_available_isas_come_best_first_and_end_with_generic():
    assert isa.available() == [name for name in BEST_FIRST if name in isa.available()]
    assert isa.available()[-1] == "generic"


def test_use_nests_and_ends_with_its_block_even_on_an_error():
    before, best = isa.active(), isa.available()[0]
    with pytest.raises(KeyError), isa.use("generic"):
        with isa.use(best):
            assert isa.active() == Case().net.isa == best
        net = Case().net
        raise KeyError
    assert (isa.active(), net.isa) == (before, "generic")


def test_use_is_local_to_its_thread():
    before = isa.active()
    with ThreadPoolExecutor(1) as pool, isa.use("generic"):
        assert pool.submit(isa.active).result() == before


@pytest.mark.parametrize("choose", [isa.use, lambda name: Case().net.to_isa(name)])
def test_an_isa_that_is_unknown_or_cannot_run_is_refused_with_those_available(choose):
    built = {target.name for target in targets.BUILT}
    for name in {"sse9", "", *BEST_FIRST} - set(isa.available()):
        cause = "this CPU cannot run" if name in built else "is not an ISA of this build"
        with pytest.raises(ValueError) as refusal:
            choose(name)
        listed = ", ".join(isa.available())
        assert str(refusal.value) == f"name is {name!r}, which {cause}; available: {listed}"


@pytest.mark.parametrize("name", isa.available())
def test_the_flags_of_cpuinfo_make_the_choice_in_either_spelling(cpuinfo, name):
    (flags,) = (target.flags for target in targets.BUILT if target.name == name)
    cpuinfo.get_cpu_info = lambda: {"flags": [flag.replace("_", "") for flag in flags]}
    with isa.use("cpuinfo"):
        assert isa.active() == name


def test_the_probe_bounds_what_cpuinfo_claims(cpuinfo):
    cpuinfo.get_cpu_info = lambda: {"flags": [f for each in targets.BUILT for f in each.flags]}
    assert Case().net.to_isa("cpuinfo").isa == isa.available()[0]


def test_the_report_gives_both_opinions(cpuinfo):
    cpuinfo.get_cpu_info = lambda: {"brand_raw": "Z80", "arch_string_raw": "z80"}
    lines = (line.split(":", 1) for line in isa.report().splitlines())
    report = {label: value.strip() for label, value in lines}
    assert (report["CPU"], report["py-cpuinfo"]) == ("Z80 (z80)", "generic")
    assert (report["active ISA"], report["rnnprim"]) == (isa.active(), rnnprim.__version__)
    assert report["available"] == ", ".join(isa.available())


def test_a_failing_cpuinfo_spoils_only_what_needs_it(cpuinfo):
    def fail():
        raise Exception("unknown architecture")

    cpuinfo.get_cpu_info = fail
    assert "unavailable (unknown architecture)" in isa.report()
    with pytest.raises(ValueError, match=r"py-cpuinfo failed \(unknown architecture\).*generic"):
        isa.use("cpuinfo")
