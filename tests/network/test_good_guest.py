"""Import, the environment, forks, signals and other users of OpenMP, each in a fresh process."""

import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import cases
import pytest

import rnnprim

# `threaded()` runs a call that is split by rows, and one whose team meets at barriers.
THREADED = """
import os
import numpy as np
import rnnprim
from cases import Case, same_bits

by_rows, by_units = Case("lstm", hidden=64), Case("vanilla_gru", hidden=450, layers=2)
calls = [(by_rows.net, by_rows.uniform(8, 64, 5)), (by_units.net, by_units.uniform(4, 1, 5))]

def threaded():
    return [net(x) for net, x in calls]

rnnprim.set_num_threads(1)
serial = threaded()
rnnprim.set_num_threads(4)
rnnprim._core.base.team.insist_on_threads(True)
"""


def run(*parts, succeeds=True, **variables):
    """The output of a script. The time limit only ends a hang."""
    folders = Path(rnnprim.__file__).parents[1], Path(cases.__file__).parent
    ours = "OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "OMP_PROC_BIND", "OMP_PLACES", "RNNPRIM_ISA"
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, folders))} | variables
    command = [sys.executable, "-c", "\n".join(map(textwrap.dedent, parts))]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (result.returncode == 0) == succeeds, result.stderr
    return (result.stdout if succeeds else result.stderr).strip()


@pytest.mark.linux
def test_import_and_a_first_call_start_no_process_and_load_nothing_heavy():
    script = """
        import os, sys
        import numpy as np

        def forbid(event, arguments):
            assert not event.startswith(("subprocess.", "os.fork", "os.posix_spawn", "os.system"))

        sys.addaudithook(forbid)
        sys.executable = None
        sys.modules["cpuinfo"] = sys.modules["ml_dtypes"] = None  # so importing them fails
        before, threads = set(sys.modules), os.listdir("/proc/self/task")
        import rnnprim

        net = rnnprim.RNN("rnn", np.ones((1,) * 5), np.ones((1,) * 5), activation="relu")
        assert net.astype("bf16")([[1], [2]])[0].tolist() == [[1], [3]]
        assert os.listdir("/proc/self/task") == threads
        assert np.float32(1e-40) * np.float32(2) > 0
        added = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(rnnprim.isa.active(), *(added - sys.stdlib_module_names))
    """
    active, *added = run(script).split()
    assert active == rnnprim.isa.available()[0]
    assert {name for name in added if "cython" not in name} <= {"rnnprim", "numpy"}


def test_a_pickled_stream_goes_on_in_another_process():
    case = cases.Case("lstm")
    stream, x = case.net.stream(), case.uniform(2, 5)
    stream.step(x[0])
    script = f"""
        import pickle
        print(pickle.loads({pickle.dumps(stream)!r}).step({x[1].tolist()}).tolist())
    """
    assert run(script, RNNPRIM_ISA=case.net.isa) == str(stream.step(x[1]).tolist())


SHOW_ISA = """
    import threading, rnnprim
    threading.Thread(target=lambda: print(rnnprim.isa.active())).start()
"""


def test_rnnprim_isa_chooses_for_all_threads():
    assert run(SHOW_ISA, RNNPRIM_ISA="Generic") == "generic"


def test_an_unknown_rnnprim_isa_fails_the_import_and_lists_those_available():
    message = run(SHOW_ISA, RNNPRIM_ISA="mmx", succeeds=False).splitlines()[-1]
    assert message.startswith("ValueError: RNNPRIM_ISA is 'mmx'")
    assert message.endswith("available: " + ", ".join(rnnprim.isa.available()))


@pytest.mark.linux
def test_the_real_cpuinfo_agrees_with_the_probe():
    assert run(SHOW_ISA, RNNPRIM_ISA="cpuinfo") == rnnprim.isa.available()[0]


@pytest.mark.linux
def test_the_default_thread_limit_follows_the_environment():
    show = "import rnnprim; print(rnnprim.get_num_threads())"
    assert run(show, OMP_NUM_THREADS="3") == "3"
    assert run("import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", show) == "1"
    assert run(show, OMP_PROC_BIND="true") == run(show)


@pytest.mark.linux
def test_a_small_stream_starts_no_worker_and_large_calls_do():
    script = """
        import os, rnnprim
        from cases import Case

        case, before = Case("lstm", inputs=128, hidden=128), len(os.listdir("/proc/self/task"))
        rnnprim.set_num_threads(1)
        stream = case.net.stream()
        rnnprim.set_num_threads(3)
        for frame in case.uniform(20, 128):
            stream.step(frame)
        print(len(os.listdir("/proc/self/task")) - before)
        case.net(case.uniform(20, 64, 128))
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run(script).split() == ["0", "2"]


@pytest.mark.parametrize("granted", ["1", "3"])
def test_openmp_may_grant_fewer_threads_than_asked(granted):
    assert run(THREADED, "print(same_bits(threaded(), serial))", OMP_THREAD_LIMIT=granted) == "True"


FORK = """
    if child := os.fork():
        raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    import signal
    signal.alarm(290)
"""
# Runs a Python function on each thread of a region of GNU OpenMP, as another library might.
REGION = """
    import ctypes, os

    def in_region(function, threads):
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: function())
        ctypes.CDLL("libgomp.so.1").GOMP_parallel(callback, None, threads, 0)
"""


@pytest.mark.posix
def test_a_child_forked_after_threaded_calls_does_not_hang():
    assert run(THREADED, "threaded()", FORK, "print(same_bits(threaded(), serial))") == "True"


@pytest.mark.linux
def test_a_child_may_import_after_its_parent_used_openmp():
    check = "print(same_bits(threaded(), serial))"
    assert run(REGION, "in_region(int, 4)", FORK, THREADED, check) == "True"


@pytest.mark.linux
def test_calls_work_inside_another_region_and_leave_its_threads_their_subnormals():
    script = """
        threaded()
        results = []
        in_region(lambda: results.append(np.float32(1e-40) * np.float32(2) > 0), 4)
        in_region(lambda: results.append(same_bits(threaded(), serial)), 2)
        print(sum(results))
    """
    assert run(REGION, THREADED, script) == "6"


@pytest.mark.slow
@pytest.mark.parametrize("order", ["rnnprim, torch", "torch, rnnprim"])
def test_calls_alternate_with_those_of_pytorch(order):
    script = """
        torch.set_num_threads(2)
        ones = torch.ones(100_000)
        print(all((ones + 1).sum() == 2e5 and same_bits(threaded(), serial) for _ in range(100)))
    """
    assert run(f"import {order}", THREADED, script) == "True"


def test_ctrl_c_ends_endless_calls_whose_scratch_does_not_grow_with_their_length():
    """The signal comes from a Python thread, which runs only if the call lets go of the GIL."""
    script = """
        import signal, threading

        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt(function, *shape, **keywords):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            try:
                function(np.broadcast_to(np.float32(1), shape), **keywords)
            except KeyboardInterrupt:
                print(np.float32(1e-40) * np.float32(2) > 0)

        interrupt(by_rows.net.final_state, 2**40, 64, 5)
        interrupt(by_units.net.final_state, 2**40, 1, 5)
        interrupt(Case(direction="right2left").net.final_state, 2**40, 2, 5, lengths=[9, 2**40])
        stream = Case("lstm", hidden=2**12, projection=1).net.stream()
        stream.step(np.ones(5))
        state = stream.state
        interrupt(stream, 2**25, 5)
        print(same_bits(stream.state, state), same_bits(threaded(), serial))
    """
    assert run(THREADED, script).split() == ["True"] * 6
