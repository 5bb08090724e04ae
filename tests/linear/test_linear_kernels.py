"""The kernels of the linear recurrences beside float64 loops. None of this needs PyTorch."""

import itertools

import numpy as np
import pytest
from cases import error, guarded, same_bits, scattered

import rnnprim
from rnnprim._core.linear import recurrences as core


def scan_loop(u, delta, A, B, C, D, z, bias, h, softplus):
    def at(factor, t):
        if factor.ndim == 2:
            return factor
        groups = factor[:, None, :, t] if factor.ndim == 3 else factor[..., t]
        return groups.repeat(len(A) // groups.shape[1], 1)

    d = delta if bias is None else delta + bias[:, None]
    d, h, y = np.log1p(np.exp(d)) if softplus else d, 0 if h is None else h, []
    for t in range(u.shape[2]):
        h = np.exp(d[..., t, None] * A) * h + (d * u)[..., t, None] * at(B, t)
        y.append((h * at(C, t)).sum(2))
    y = np.stack(y, 2) + (0 if D is None else D[:, None] * u)
    return y if z is None else y * z / (1 + np.exp(-z)), h


def attention_loop(q, k, v, decay, beta, S, scale):
    q, k = (x.repeat(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))
    S, o = 0 * k[:, 0] * v[:, 0, :, None] if S is None else S, []
    for t in range(v.shape[1]):
        if decay is not None:
            S = np.exp(decay[:, t]).reshape(*S.shape[:2], -1, 1) * S
        w = v[:, t] if beta is None else beta[:, t, :, None] * (v[:, t] - (S * k[:, t]).sum(2))
        S = S + k[:, t] * w[:, :, None]
        o.append((S * q[:, t]).sum(2))
    return np.stack(o, 1) * (scale or q.shape[3] ** -0.5), S


def floats(arrays):
    return tuple(None if x is None else np.float32(x) for x in arrays)


def scan_case(rows, channels, states, steps, b=1, c=1, is_full=True):
    """b and c count the groups of B and C: 1 has no axis for them, and 0 is fixed."""
    normal = np.random.default_rng([rows, channels, states, steps]).standard_normal
    forms = {0: (channels, states), 1: (rows, states, steps)}
    B, C = (normal(forms.get(groups, (rows, groups, states, steps))) for groups in (b, c))
    (u, delta, z), A = normal((3, rows, channels, steps)), -np.exp(normal((channels, states)))
    if not is_full:
        return floats([u, np.abs(delta) / 4, A, B, C, None, None, None, None]), False
    D, bias, h = normal(channels), normal(channels) - 2, normal((rows, channels, states))
    return floats([u, delta, A, B, C, D, z, bias, h]), True


def attention_case(rows, heads, keys, columns, steps, decay, has_beta, q_heads=0, k_heads=0):
    rng, lead = np.random.default_rng([rows, heads, keys, columns, steps]), (rows, steps, heads)
    q, k = (rng.normal(size=(rows, steps, count or heads, keys)) for count in (q_heads, k_heads))
    k /= np.linalg.norm(k, axis=3, keepdims=True)
    decays = {"none": None, "head": -rng.random(lead) / 4, "key": -rng.random((*lead, keys)) / 4}
    S = rng.normal(size=(rows, heads, keys, columns)) if steps % 3 else None
    v, beta = rng.normal(size=(*lead, columns)), rng.random(lead) if has_beta else None
    return floats([q, k, v, decays[decay], beta, S]), 0.3 if steps % 2 else None


# The forward pass, the backward pass and the loop.
SCAN = core.scan, core.scan_backward, scan_loop
ATTENTION = core.attention, core.attention_backward, attention_loop
SCANS = [
    (2, 70, 16, 37),
    (1, 1, 1, 1),
    (1, 17, 5, 16, 1, 1, False),
    (2, 12, 3, 17, 2, 3),
    (2, 67, 6, 33, 0, 1),
    (1, 132, 2, 18, 2, 0),
    (3, 9, 9, 2, 0, 0),
]
RULES = list(itertools.product(["none", "head", "key"], [False, True]))
ATTENTIONS = [
    *[(2, 2, 19, 37, 35, *rule) for rule in RULES],
    (1, 1, 1, 1, 1, "key", True),
    (1, 2, 32, 64, 1, "head", True),
    (1, 1, 16, 32, 16, "key", False),
    (1, 12, 5, 3, 33, "head", False, 1, 1),
    (2, 6, 8, 6, 18, "key", True, 2, 3),
]
CASES = {
    **{f"scan{case}": (SCAN, *scan_case(*case)) for case in SCANS},
    **{f"attention{case}": (ATTENTION, *attention_case(*case)) for case in ATTENTIONS},
}
each_case = pytest.mark.parametrize(("kind", "arrays", "option"), CASES.values(), ids=list(CASES))


def slopes_for(results):
    return floats(np.random.default_rng(x.shape).normal(size=x.shape) for x in results[:2])


def train(kind, arrays, option, slopes=None):
    """The output, the last state and then the gradients."""
    output, last, *kept = kind[0](arrays, option, True)
    kept = [x if x.size else None for x in kept]
    return output, last, *kind[1](arrays, option, kept, *(slopes or slopes_for([output, last])))


def doubles(arrays):
    return [None if x is None else x.astype(np.float64) for x in arrays]


def assert_is_right(kind, arrays, option):
    """A tiny imaginary step gives the loop's derivative in one direction, to full precision."""
    output, last, *gradients = train(kind, arrays, option)
    assert error([output, last], kind[2](*doubles(arrays), option)) < 2e-6
    slopes, rng = slopes_for([output, last]), np.random.default_rng(0)
    for place, gradient in enumerate(gradients):
        assert (gradient is None) == (arrays[place] is None)
        if gradient is not None:
            moved, direction = doubles(arrays), rng.normal(size=gradient.shape)
            moved[place] = moved[place] + 1e-30j * direction
            results = kind[2](*moved, option)
            expected = sum((x.imag * slope).sum() for x, slope in zip(results, slopes, strict=True))
            found = (gradient * direction).sum()
            assert abs(found - 1e30 * expected) <= 2e-5 * np.linalg.norm(gradient), place


@each_case
def test_results_and_gradients_agree_with_a_float64_loop(isa, kind, arrays, option):
    assert_is_right(kind, tuple(x if x is None else guarded(x) for x in arrays), option)


@each_case
def test_strides_and_threads_change_no_bit(isa, kind, arrays, option):
    rnnprim.set_num_threads(1)
    expected, rng = train(kind, arrays, option), np.random.default_rng(1)
    rnnprim.set_num_threads(3)
    moved = tuple(x if x is None else scattered(rng, x) for x in arrays)
    slopes = [scattered(rng, x) for x in slopes_for(expected)]
    assert same_bits(train(kind, moved, option, slopes), expected)


@each_case
def test_cutting_a_sequence_changes_no_bit(isa, kind, arrays, option):
    def cut(place, x, steps):
        if kind is ATTENTION:
            return x if x is None else x[:, steps]
        return x[..., steps] if place in (0, 1, 3, 4, 6) and x is not None and x.ndim > 2 else x

    axis, state, outputs = 1 if kind is ATTENTION else 2, arrays[-1], []
    length = arrays[0].shape[axis]
    for start, end in itertools.pairwise(
        sorted({0, length} | {1, 2, 20}.intersection(range(length)))
    ):
        parts = [cut(place, x, slice(start, end)) for place, x in enumerate(arrays[:-1])]
        output, state = kind[0]((*parts, state), option, False)
        outputs.append(output)
    assert same_bits([np.concatenate(outputs, axis), state], train(kind, arrays, option)[:2])


@each_case
def test_half_precision_is_widened_exactly(isa, kind, arrays, option):
    tiny = np.finfo(np.float16).tiny  # QEMU loses f16 subnormals on x86, which no CPU does
    halves = tuple(x if x is None else np.float16(x * (abs(x) >= tiny)) for x in arrays)
    assert same_bits(train(kind, halves, option), train(kind, floats(halves), option))


@pytest.mark.parametrize(("kind", "case"), [(SCAN, SCANS[0]), (ATTENTION, ATTENTIONS[5])])
def test_a_row_keeps_its_bits_beside_a_row_of_nan(isa, kind, case):
    arrays, option = (scan_case if kind is SCAN else attention_case)(*case)
    by_row = [x.ndim > 2 for x in arrays]
    alone = tuple(x[1:] if is_row else x for x, is_row in zip(arrays, by_row, strict=True))
    for x in itertools.compress(arrays, by_row):
        x[0] = np.nan
    both = train(kind, arrays, option)
    expected = train(kind, alone, option, [x[1:] for x in slopes_for(both)])
    assert np.isnan(both[0][0]).all()
    for got, wanted, is_row in zip(both, expected, [True, True, *by_row], strict=True):
        assert not is_row or same_bits(got[1:], wanted)


@pytest.mark.parametrize("rule", RULES[2:])
def test_a_decay_of_minus_infinity_is_a_reset(isa, rule):
    arrays, scale = attention_case(1, 2, 9, 11, 25, *rule)
    arrays[3][:, 19] = -np.inf
    output, last, *gradients = train(ATTENTION, arrays, scale)
    rest = tuple(x if x is None else x[:, 19:] for x in arrays[:-1])
    assert same_bits([output[:, 19:], last], core.attention((*rest, None), scale, False))
    assert all(np.isfinite(x).all() for x in gradients if x is not None)
    assert not gradients[3][:, 19].any()


def test_a_scan_saturates_and_forgets(isa):
    arrays, _ = scan_case(1, 8, 4, 20)
    _, delta, A, *_, z, _, _ = arrays
    A[0], delta[0, 1, 5], delta[0, 2, 7], z[0, 3, 2] = -np.inf, 1e20, -np.inf, -1e30
    output, last, *gradients = train(SCAN, arrays, True)
    assert all(np.isfinite(x).all() for x in (output, last, *gradients))
    assert output[0, 3, 2] == 0 and not gradients[2][0].any() and not gradients[-1][0, 0].any()


def test_the_scans_functions_keep_their_error_bounds(isa):
    x = np.float32(np.linspace(-85, 85, 4001))
    ones, one = np.ones((1, len(x), 1), np.float32), np.ones((1, 1, 1), np.float32)
    absent, exact = [None] * 3, x.astype(np.float64)
    _, keep = core.scan((0 * ones, ones, x[:, None], one, one, *absent, ones), False, False)
    assert (np.abs(keep.ravel() / np.exp(exact) - 1) < 2e-7 + 1e-7 * np.abs(x)).all()
    d, _ = core.scan((ones, x[None, :, None], ones[0], one, one, *absent, None), True, False)
    bound = 4e-7 + 1e-7 * np.maximum(-x, 0)
    assert (np.abs(d.ravel() / np.logaddexp(0, exact) - 1) < bound).all()
