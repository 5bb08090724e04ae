"""The fused loop of tiny layers, against the general steps, which training always takes."""

import numpy as np
import pytest
from cases import BOUNDS, CELLS, Case, error, same_bits

from rnnprim._core.rnn import scan


def both_ways(net, x, **given):
    """The call's result, which the general steps must give too, and whether it was fused."""
    scan.take_has_fused()
    expected = net.forward_train(x, **given)[:2]
    assert not scan.take_has_fused()
    got = net(x, **given)
    assert same_bits(got, expected)
    return got, scan.take_has_fused()


@pytest.mark.parametrize("cell", CELLS)
def test_every_shape_has_the_bits_of_the_general_steps(isa, cell):
    for hidden in 1, 4, 5, 8, 12, 16, 17, 24, 25, 32, 40, 41, 56, 64, 65:
        case = Case(cell, 1 + hidden % 3 * 10, hidden, direction="concat")
        for batch in range(1, 6):
            x, given = case.inputs(5, batch)
            got, fused = both_ways(case.net, x, **given)
            if batch == 1:
                assert error(got, case.reference(x, **given)) < BOUNDS["f32"]
                assert fused or hidden > (64 if isa.startswith("avx512") else 8)
            assert fused or batch > 2 or hidden > 4


@pytest.mark.parametrize("direction", ["left2right", "right2left", "sum"])
@pytest.mark.parametrize("cell", ["lstm", "vanilla_augru", "lbr_gru"])
def test_runs_end_with_rows_resets_and_chunks(isa, cell, direction):
    case = Case(cell, 2, 4, layers=2, direction=direction)
    x, given = case.inputs(900, 2)
    reset = case.rng.random((900, 2)) < 0.05
    assert both_ways(case.net, x, lengths=[333, 900], reset=reset, **given)[1]


@pytest.mark.parametrize("precision", ["f32", [("bf16", "f32")]])
@pytest.mark.parametrize("inputs", [3, 50])
def test_frames_have_the_bits_of_the_sequence(isa, inputs, precision):
    case = Case("lstm", inputs, 7)
    net, x = case.net.astype(precision), case.uniform(6, inputs)
    ((y, _), _), stream = both_ways(net, x), net.stream()
    assert same_bits(np.stack([stream.step(frame) for frame in x]), y)
    assert scan.take_has_fused()
