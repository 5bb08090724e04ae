"""The emulated CPU is recognized, and left as it was found."""

import os
import platform
import sys

import numpy as np
import pytest
from cases import BOUNDS, Case, error

import rnnprim

EXPECTED = os.environ["RNNPRIM_EXPECTED_ISAS"].split(",")
# Linux's /proc/cpuinfo for the best CPU of each architecture. QEMU shows the host's file.
PROC_CPUINFO = {
    "s390x": "vendor_id : IBM/S390\nfeatures\t: esan3 zarch stfle highgprs te vx vxd vxe gs \n",
    "aarch64": "processor\t: 0\nFeatures\t: fp asimd evtstrm atomics asimdhp lrcpc asimddp\n",
    "x86_64": "processor\t: 0\nflags\t\t: fma f16c avx2 avx512f avx512dq avx512bw avx512vl\n",
}


def test_the_best_isa_is_chosen():
    assert rnnprim.isa.available() == EXPECTED
    assert rnnprim.isa.active() == Case().net.isa == EXPECTED[0]


def test_the_core_needs_only_numpy():
    """It comes before every test that imports more."""
    case = Case()
    x, _ = case.inputs()
    y, _, tape = case.net.forward_train(x)
    tape.backward(y)
    case.net.astype("int8").stream(3).step(x[0])
    assert not {"cpuinfo", "safetensors", "ml_dtypes"} & sys.modules.keys()


def test_isas_that_the_cpu_lacks_are_refused():
    built = {target.name for target in rnnprim._core.base.targets.BUILT}
    for name in built - set(EXPECTED):
        with pytest.raises(ValueError, match="this CPU cannot run"):
            rnnprim.isa.use(name)
    assert built >= set(EXPECTED)


def test_py_cpuinfo_spells_the_flags_alike_and_the_probe_bounds_it(monkeypatch):
    from cpuinfo import cpuinfo

    text = PROC_CPUINFO[platform.machine()]
    monkeypatch.setattr(cpuinfo.DataSource, "cat_proc_cpuinfo", lambda: (0, text))
    monkeypatch.setattr(cpuinfo, "g_trace", cpuinfo.Trace(False, False))
    monkeypatch.setattr(rnnprim._runtime.isas, "cpuinfo", cpuinfo._get_cpu_info_from_proc_cpuinfo)
    with rnnprim.isa.use("cpuinfo"):
        assert rnnprim.isa.active() == EXPECTED[0]


@pytest.mark.parametrize("precision", BOUNDS)
def test_every_available_isa_runs(isa, precision):
    case = Case(hidden=9)
    x, given = case.inputs()
    net = case.net.astype(precision)
    assert net.isa == isa
    assert error(net(x, **given), case.reference(x, **given)) < BOUNDS[precision]


def test_subnormals_are_flushed_only_inside_a_call():
    tiny = np.full((1, 1, 1, 1, 1), 2.0**-70, np.float32)
    y, _ = rnnprim.RNN("rnn", tiny, 0 * tiny, activation="relu")(tiny[0, 0])
    assert y.item() == (2.0**-140 if platform.machine() == "s390x" else 0)  # it has no such mode
    assert (tiny * tiny).item() == 2.0**-140
