"""threadpoolctl sees and limits the library's threads, and is optional."""

import subprocess
import sys
import zipfile

import pytest
import threadpoolctl

import rnnprim
from rnnprim._runtime.threads import MAX_THREADS, default_threads

SCRIPT = """
rnnprim.set_num_threads(3)
(pool,) = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "rnnprim"]
print(pool["num_threads"], pool["version"] == rnnprim.__version__)
for api in (None, "rnnprim", "blas"):
    with threadpoolctl.threadpool_limits(1, api):
        print(rnnprim.get_num_threads())
print(rnnprim.get_num_threads())
"""


def output(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


@pytest.mark.parametrize(
    "imports",
    [
        "import rnnprim, sys; assert 'threadpoolctl' not in sys.modules; import threadpoolctl",
        "import rnnprim, importlib.util as u; u.find_spec('threadpoolctl'); import threadpoolctl",
        "import threadpoolctl; threadpoolctl.threadpool_info(); import rnnprim",
    ],
)
def test_limits_apply_and_are_put_back_in_either_import_order(imports):
    assert output(imports + SCRIPT) == ["3", "True", "1", "1", "3", "3"]


@pytest.mark.parametrize("limit", [-1, 0, 10**4])
def test_a_limit_that_blas_takes_is_no_error(limit):
    before = rnnprim.get_num_threads()
    with threadpoolctl.threadpool_limits(limit, "rnnprim"):
        assert rnnprim.get_num_threads() == (MAX_THREADS if limit > 0 else default_threads())
    assert rnnprim.get_num_threads() == before


def test_a_zipped_threadpoolctl_serves_too(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "bundle.zip", "w") as bundle:
        bundle.write(threadpoolctl.__file__, "threadpoolctl.py")
    imports = f"import sys; sys.path.insert(0, {str(path)!r}); import rnnprim, threadpoolctl"
    assert output(imports + SCRIPT) == ["3", "True", "1", "1", "3", "3"]


def test_the_package_imports_without_it():
    script = "import sys; sys.modules['threadpoolctl'] = None; import rnnprim; print('imported')"
    assert output(script) == ["imported"]
