"""Runs a program as the two processes of a group in `torch.distributed`."""

import os
import subprocess
import sys


def run_two_ranks(program, folder, **environment):
    """Each gets its rank and the folder as arguments, and must succeed."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | environment | {"GLOO_SOCKET_IFNAME": loopback}
    ranks = [
        subprocess.Popen([sys.executable, "-c", program, rank, folder], env=env) for rank in "01"
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
