"""When the workers start, and that calls finish whatever becomes of them. Nothing here is timed."""

import sys
import threading

import pytest
from cases import Case, same_bits
from test_good_guest import FORK, THREADED, run

import rnnprim

pytestmark = pytest.mark.linux

COUNT = """
    def count():
        return len(os.listdir("/proc/self/task"))
"""
# Products that come so often that they go to OpenMP.
PRODUCTS = """
    a = np.ones((300, 300), np.float32)
    assert all((rnnprim.matmul(a, a) == 300).all() for _ in range(20))
"""


def test_a_forked_child_gets_workers_of_its_own():
    script = "before = count(); print(same_bits(threaded(), serial), count() - before)"
    assert run(THREADED, COUNT, "threaded()", PRODUCTS, FORK, script) == "True 3"


def test_another_library_can_use_openmp_in_a_child_forked_after_products():
    region = """
        import ctypes
        nothing = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
        ctypes.CDLL("libgomp.so.1").GOMP_parallel(nothing, None, 4, 0)
        print("finished")
    """
    assert run(THREADED, PRODUCTS, FORK, region, PRODUCTS) == "finished"


def test_calls_go_on_when_no_thread_can_be_started():
    refuse = """
        import ctypes
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(256)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
        assert libc.pthread_setattr_default_np(attributes) == 0
        before = count()
    """
    check = "print(same_bits(threaded(), serial), count() - before)"
    assert run(THREADED, COUNT, refuse, PRODUCTS, check) == "True 0"


def test_threads_that_share_one_cpu_give_the_same_bits():
    confine = """
        threaded()
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])
        print(all(same_bits(threaded(), serial) for _ in range(20)))
    """
    assert run(THREADED, confine) == "True"


def test_short_calls_that_come_seldom_start_no_worker():
    script = """
        import os, time, rnnprim
        from cases import Case

        case = Case("lstm", inputs=128, hidden=128)
        rnnprim.set_num_threads(1)
        net, x, before = case.net, case.uniform(2, 16, 128), count()
        rnnprim.set_num_threads(2)
        for _ in range(5):
            time.sleep(0.01)
            net(x)
        print(count() - before)
        rnnprim._core.base.team.insist_on_threads(True)
        net(x)
        print(count() - before)
    """
    assert run(COUNT, script).split() == ["0", "1"]


def test_callers_that_find_the_pool_in_use_get_the_same_bits():
    case, results = Case("lstm", hidden=300), []
    x = case.uniform(12, 2, 5)
    rnnprim.set_num_threads(1)
    serial = case.net(x)
    rnnprim.set_num_threads(3)
    callers = [
        threading.Thread(target=lambda: results.extend(case.net(x) for _ in range(10)))
        for _ in range(4)
    ]
    for action in threading.Thread.start, threading.Thread.join:
        for caller in callers:
            action(caller)
    assert same_bits(results, [serial] * 40)


@pytest.mark.skipif(not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="there is no GIL")
def test_brief_calls_keep_the_gil_and_long_ones_let_it_go():
    """With switching put off, another thread runs only while a call has let go of the GIL."""
    script = """
        import sys, threading, time
        from cases import Case

        case, ran, go = Case("lstm", inputs=128, hidden=128), [], threading.Event()
        net, stream, x = case.net, case.net.stream(), case.uniform(2000, 128)
        sys.setswitchinterval(1000)
        threading.Thread(target=lambda: ran.append(go.wait())).start()
        go.set()
        for frame in x:
            stream.step(frame), net(frame[None])
        print(ran)
        while not ran:
            net(x)
        print(ran)
    """
    assert run(script).split() == ["[]", "[True]"]
