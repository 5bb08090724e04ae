"""`reset=` against its definition: each piece run alone, from zero."""

import itertools

import numpy as np
import pytest
from cases import DIRECTIONS, KINDS, PRECISIONS, Case, arrays, error, same_bits

import rnnprim


def pieces(reset, lengths):
    """(row, steps, whether the piece is the row's first, whether it is the last)."""
    for row, length in enumerate(lengths):
        edges = sorted({0, length, *np.flatnonzero(reset[:length, row])})
        for begin, end in itertools.pairwise(edges):
            yield row, slice(begin, end), begin == 0, end == length


def leftward(net):
    """For each of the state's layers and directions, whether it runs from the right."""
    sides = {"left2right": [False], "right2left": [True]}.get(net.direction, [False, True])
    return np.array(sides * net.num_layers)[:, None]


def as_state(parts):
    return tuple(parts) if len(parts) == 2 else parts[0]


def calls(net, x, given, reset):
    """Each piece's place and arguments, and where it takes the given state and gives the last."""
    lengths, left = given.get("lengths", [len(x)] * x.shape[1]), leftward(net)
    for row, steps, is_first, is_last in pieces(reset, lengths):
        enters = np.where(left, is_last, is_first and not reset[0, row])
        own = {"state": as_state([np.where(enters, p[:, row], 0) for p in arrays(given["state"])])}
        if "attention" in given:
            own["attention"] = given["attention"][steps, row]
        yield row, steps, own, enters, np.where(left, is_first, is_last)


def piecewise(net, x, given, reset):
    y, final = (
        np.zeros((*x.shape[:2], net.output_size), "f4"),
        arrays(
            net(
                x[:0],
                given["state"],
                attention=given["attention"][:0] if "attention" in given else None,
            )[1]
        ),
    )
    for row, steps, own, _, leaves in calls(net, x, given, reset):
        y[steps, row], state = net(x[steps, row], **own)
        for whole, part in zip(final, arrays(state), strict=True):
            whole[:, row] = np.where(leaves, part, whole[:, row])
    return y, final


def draw(case, steps=9, batch=5, **options):
    x, given = case.inputs(steps, batch, **options)
    reset = case.rng.random((steps, batch)) < 0.25
    reset[0, :2] = [True, False][:batch]
    return x, given, reset


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_call_has_the_bits_of_its_pieces(isa, kind, direction):
    for hidden, ragged in (7, False), (70, True):
        case = Case(**KINDS[kind], hidden=hidden, layers=2, direction=direction)
        x, given, reset = draw(case, ragged=ragged)
        for precision in *PRECISIONS, "u8":
            net = case.in_precision(precision)
            y, final = net(x, reset=reset, **given)
            assert same_bits((y, final), piecewise(net, x, given, reset))
            assert same_bits(net.final_state(x, reset=reset, **given), final)


@pytest.mark.parametrize("direction", ["left2right", "right2left"])
@pytest.mark.parametrize(("hidden", "steps", "batch"), [(400, 14, 2), (20, 400, 1), (20, 9, 200)])
def test_resets_hold_across_leaps_chunks_groups_and_threads(direction, hidden, steps, batch):
    case = Case("lstm", hidden=hidden, direction=direction)
    x, given, reset = draw(case, steps, batch)
    expected = piecewise(case.net, x, given, reset)
    for threads in 1, 3:
        rnnprim.set_num_threads(threads)
        assert same_bits(case.net(x, reset=reset, **given), expected)


@pytest.mark.parametrize("direction", ["left2right", "right2left", "concat"])
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_those_of_the_pieces(kind, direction):
    case = Case(**KINDS[kind], layers=2, direction=direction)
    net, (x, given, reset) = case.net, draw(case, ragged=True)
    kept = reset.copy()
    y, final, tape = net.forward_train(x, reset=kept, **given)
    kept[:] = ~kept  # the tape has its own
    dy, dfinal = case.uniform(*y.shape), [case.uniform(*part.shape) for part in arrays(final)]
    got = tape.backward(dy, as_state(dfinal))

    dx, dfirst, total = np.zeros_like(x), [part.copy() for part in dfinal], None
    for part in dfirst:
        part[:, given["lengths"] > 0] = 0
    for row, steps, own, enters, leaves in calls(net, x, given, reset):
        dstate = as_state([part[:, row] * leaves for part in dfinal])
        total = net.forward_train(x[steps, row], **own)[2].backward(
            dy[steps, row], dstate, into=total
        )
        dx[steps, row] = total.x
        for whole, part in zip(dfirst, arrays(total.state), strict=True):
            whole[:, row] += part * enters
        if "attention" in given:
            assert same_bits(got.attention[steps, row], total.attention)
    assert np.array_equal(got.x, dx) and np.array_equal(
        *map(np.hstack, [[part.ravel() for part in parts] for parts in (arrays(got.state), dfirst)])
    )
    for name in case.weights:
        assert error(getattr(got, name), getattr(total, name)) < 5e-6


@pytest.mark.parametrize("cell", ["lstm", "lbr_gru"])
def test_a_nan_ends_at_a_reset_in_both_passes(cell):
    case = Case(cell, direction="concat")
    x, reset = case.uniform(6, 1, 5), np.isin(np.arange(6), (2, 4))[:, None]
    x[2] = np.nan
    y, final, tape = case.net.forward_train(x, reset=reset)
    for values in y, tape.backward(np.ones_like(y)).x:
        assert list(np.isnan(values).any(axis=(1, 2))) == [0, 0, 1, 1, 0, 0]
    assert all(np.isfinite(part).all() for part in arrays(final))


def test_reset_is_laid_out_like_x():
    case, turned = Case(), Case(batch_first=True)
    x, _, reset = draw(case)
    y = case.net(x, reset=reset)[0]
    assert same_bits(turned.net(x.swapaxes(0, 1), reset=reset.T)[0].swapaxes(0, 1), y)
    assert same_bits(case.net(x[:, 1], reset=reset[:, 1].tolist())[0], y[:, 1])
    assert not np.array_equal(y, case.net(x)[0])


def test_a_wrong_reset_is_refused_by_name():
    net, x = Case().net, np.zeros((4, 3, 5))
    with pytest.raises(ValueError, match=r"reset has shape \(3, 4\).*\(steps, batch\) = \(4, 3\)"):
        net(x, reset=np.zeros((3, 4), bool))
    with pytest.raises(ValueError, match=r"reset has shape \(\)"):
        net(x, reset=True)
    with pytest.raises(TypeError, match="reset must be booleans; got dtype float64"):
        net(x, reset=np.zeros((4, 3)))
