"""Calls fit the 128 KB of stack that musl gives a thread. An overflow would end the process."""

from pathlib import Path

import pytest
from test_good_guest import THREADED, run


@pytest.mark.posix
def test_layers_and_graphs_run_on_a_thread_with_a_small_stack():
    script = f"""
        import sys, threading
        sys.path.append({str(Path(__file__).parents[1] / "graph")!r})
        from random_graphs import check_seed

        def work():
            exact = sum(check_seed(seed, 300_000 if seed == 0 else 4000) for seed in range(12))
            print(exact > 6, same_bits(threaded(), serial))

        threading.stack_size(128 << 10)
        threading.Thread(target=work).start()
    """
    assert run(THREADED, script) == "True True"
