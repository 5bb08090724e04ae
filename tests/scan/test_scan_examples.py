"""The examples that train a LayerNorm GRU and a spiking network."""

import numpy as np
import own_cell
import spiking


def test_the_loss_falls_alike_in_the_loop_and_in_scan(capsys):
    own_cell.main(["--hidden", "16", "--updates", "15"])
    _, *rows, times = capsys.readouterr().out.splitlines()
    updates, loop, scan = np.loadtxt(rows).T
    assert updates[-1] == 15 and np.abs(scan - loop).max() < 3e-4 and scan[-1] < scan[0]
    assert times.split()[0] == "seconds"


def test_the_spiking_network_learns_alike_both_ways(capsys):
    spiking.main(["--hidden", "16", "--updates", "12"])
    _, *rows, _ = capsys.readouterr().out.splitlines()
    _, loop, scan = np.loadtxt(rows).T
    assert np.abs(scan - loop).max() < 0.02 and scan[-1] < scan[0]
