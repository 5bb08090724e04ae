import gc
import os
import random
import sys
from pathlib import Path

import pytest
from cases import PRECISIONS
from cython_fixtures import consumer, count_allocations  # noqa: F401

import rnnprim
from rnnprim._core.base import team

sys.path.append(str(Path(__file__).resolve().parents[1]))  # for bench/; last, so it hides no build
team.insist_on_threads(True)  # or a busy machine would leave the threaded paths untested


@pytest.fixture(params=rnnprim.isa.available())
def isa(request):
    """Runs the test once under each ISA that this CPU has."""
    with rnnprim.isa.use(request.param):
        yield request.param


@pytest.fixture(params=PRECISIONS)
def precision(request):
    return request.param


@pytest.fixture(autouse=True)
def _restore_thread_limit():
    before = rnnprim.get_num_threads()
    yield
    rnnprim.set_num_threads(before)


def pytest_addoption(parser):
    parser.addoption(
        "--cases", type=int, default=0, metavar="N", help="run at most N cases of each test"
    )


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    """Draws the cases of each test by its name, so that every run has the same."""
    if not (most := config.getoption("cases")):
        return
    tests, dropped = {}, set()
    for item in items:
        tests.setdefault(item.nodeid.partition("[")[0], []).append(item)
    for name, cases in tests.items():
        random.Random(name).shuffle(cases)
        dropped.update(cases[most:])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    gc.freeze()  # or each of the tests' collections would walk through all of pytest and PyTorch


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("needs a POSIX system")
