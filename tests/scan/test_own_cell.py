"""The example that trains a LayerNorm GRU."""

import numpy as np
import own_cell


def test_the_loss_falls_alike_in_the_loop_and_in_scan(capsys):
    own_cell.main(["--hidden", "16", "--updates", "15"])
    _, *rows, times = capsys.readouterr().out.splitlines()
    updates, loop, scan = np.loadtxt(rows).T
    assert updates[-1] == 15 and np.abs(scan - loop).max() < 3e-4 and scan[-1] < scan[0]
    assert times.split()[0] == "seconds"
