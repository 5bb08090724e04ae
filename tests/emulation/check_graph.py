"""The graph engine's kernels, whose vectors and byte order differ between architectures."""

import sys
from pathlib import Path

import numpy as np
import pytest
from cases import error, same_bits

from rnnprim import _graph as graph

sys.path.append(str(Path(__file__).parents[1] / "graph"))

from random_graphs import check_seed, plain_loop


def run(function, *arrays):
    return graph.Function(function, {f"x{i}": a.dtype for i, a in enumerate(arrays)})(arrays)


def reals(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_random_functions_are_exact():
    assert all(check_seed(seed, 300) for seed in (2, 3, 4, 5, 14, 15))


def test_vector_functions_are_accurate():
    special = [0, 0.5, -1.5, 2.5, 2**23 + 1, 1e30, -np.inf, np.inf, np.nan, 88.7]
    x = np.float32([*special, *np.linspace(-80, 80, 40), *np.geomspace(1e-30, 9, 21)])
    names = "exp", "expm1", "log", "sqrt", "tanh", "floor", "rint", "abs", "isnan"
    names += "sin", "cos", "arctan"
    functions = [*(getattr(np, name) for name in names), graph.erf, graph.logistic]
    functions += [lambda x: np.maximum(x, x[::-1]), lambda x: np.minimum(x, x[::-1]) / x]
    functions += [lambda x: np.power(np.abs(x), np.float32(1.25))]
    for function, got in zip(functions, run(lambda x: [f(x) for f in functions], x), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(got, np.float32(function(np.float64(x))), 8e-6, 1e-37)


@pytest.mark.parametrize("length", [3, 8, 43])
def test_a_reduction_has_the_same_bits_in_both_layouts(length):
    x, folds = reals(9, length), (np.sum, np.max, np.min, np.prod)
    along = run(lambda x: [fold(x, 1) for fold in folds], x)
    assert error(along, [fold(np.float64(x), 1) for fold in folds]) < 2e-6
    assert same_bits(run(lambda x: [fold(x, 0) for fold in folds], x.T.copy()), along)


def test_depthwise_filters():
    x, weights, axes = reals(2, 1, 13, 19), reals(4, 19), [graph.Taps(), graph.Taps(3, 1, 2)]
    (got,) = run(lambda x: [graph.depthwise(x, weights, axes, (1, 9))], x)
    expected = weights[0] + sum(
        x[:, :, 2 * k : 2 * k + 9] * np.float64(weights[1 + k]) for k in range(3)
    )
    assert error(got, expected) < 1e-6


@pytest.mark.parametrize("way", ["windows", "tiles"])
@pytest.mark.parametrize("channels", [1, 19])
def test_a_convolution_with_its_activation_and_pool(way, channels):
    x, w, bias = reals(2, 6, 11, channels), reals(9 * channels, 21), reals(21)
    how = graph.Filtering(way, (graph.Taps(3, before=1),) * 2)

    def function(x):
        y = graph.convolution(x, w, bias, how, (6, 11))
        return [graph.pool(y * np.clip(y / 6 + 0.5, 0, 1), "maximum", (2, 3))]

    padded = np.pad(np.float64(x), [(0, 0), (1, 1), (1, 1), (0, 0)])
    taps = [padded[:, i : i + 6, j : j + 11] for i in range(3) for j in range(3)]
    y = np.concatenate(taps, -1) @ w + bias
    y = (y * np.clip(y / 6 + 0.5, 0, 1))[:, :, :9].reshape(2, 3, 2, 3, 3, 21).max((2, 4))
    assert error(run(function, x)[0], y) < 1e-6


def test_a_loop_with_fed_weights():
    def function(loop, x, h, weights):
        def body(states, items):
            new = np.tanh(np.concatenate([*items, *states], -1) @ weights)
            return [new], [new], [items[0].T @ new]

        return [value for part in loop(body, [h], [x], len(x), reverse=True) for value in part]

    given = reals(4, 3, 5), reals(3, 9), reals(14, 9) / 4
    got = run(lambda *given: function(graph.loop, *given), *given)
    assert error(got, function(plain_loop, *map(np.float64, given))) < 1e-5
