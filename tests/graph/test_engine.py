"""A function gives NumPy's results when the engine runs it, whatever it fuses or lays out."""

import threading

import numpy as np
import pytest
from cases import Case, error, guarded, same_bits
from numpy.lib.stride_tricks import sliding_window_view

import rnnprim
from rnnprim import _graph as graph

each = pytest.mark.parametrize


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def compiled(function, *arrays):
    return graph.Function(function, {f"x{i}": array.dtype for i, array in enumerate(arrays)})


def run(function, *arrays):
    return compiled(function, *arrays)(guarded(list(arrays)))


def steps(function, *arrays):
    return [name.split()[0] for name, _, _ in compiled(function, *arrays).profile(arrays)]


def check(function, *arrays, bound=2e-6):
    wide = [array.astype(np.float64) if array.dtype.kind == "f" else array for array in arrays]
    got, want = run(function, *arrays), [np.asarray(value) for value in function(*wide)]
    assert [a.dtype.kind for a in got] == [a.dtype.kind for a in want]
    assert error(got, want) <= bound


SPECIAL = [0, -0.0, 1, -1, 0.5, 1.5, -2.5, 2**23 + 1, 1e30, -1e30, np.inf, -np.inf, np.nan, 88.7]
VALUES = np.concatenate([SPECIAL, np.linspace(-80, 80, 2001), np.geomspace(1e-30, 9, 999)])
UNARY = "exp log sqrt tanh floor ceil trunc rint abs sign negative log1p expm1 isnan isinf"


@each("function", [*(getattr(np, name) for name in UNARY.split()), graph.erf, graph.logistic])
def test_functions_of_one_argument_are_accurate_everywhere(function, isa):
    x = VALUES.astype(np.float32)
    with np.errstate(all="ignore"):
        want = function(x.astype(np.float64)).astype(np.float32)
    rtol = 8e-6 if function is graph.logistic else 1e-6
    np.testing.assert_allclose(run(lambda x: [function(x)], x)[0], want, rtol, 1e-37)


@each("function, units", [(np.sin, 2), (np.cos, 2), (np.arctan, 3)])
def test_angles_of_any_size_keep_their_error_bound(function, units, isa):
    anything = np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32).view(np.float32)
    beside_zeros = np.pi / 2 * np.rint(np.geomspace(1, 2**30, 50_000))
    x = np.float32([*SPECIAL, *anything, *beside_zeros, *np.linspace(-7, 7, 50_000)])
    with np.errstate(all="ignore"):
        want = function(x.astype(np.float64))
        (got,) = run(lambda x: [function(x)], x)
        assert not (np.abs(got - want) > units * np.spacing(np.abs(want), dtype=np.float32)).any()
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert got[:2].tobytes() == want[:2].astype(np.float32).tobytes()


@each("function", [np.exp, np.expm1])
def test_exponentials_that_overflow_are_infinite(function, isa):
    x = np.linspace(88.73, 92, 1000, dtype=np.float32)
    assert (run(lambda x: [function(x)], x)[0] == np.inf).all()


@each("name", ["maximum", "minimum", "less", "greater_equal", "not_equal", "power", "logical_xor"])
def test_functions_of_two_arguments_treat_special_values_as_numpy_does(name, isa):
    x, function = np.float32([0, 1, -1, 0.5, 3, -2, np.inf, np.nan]), getattr(np, name)
    with np.errstate(all="ignore"):
        want = function(x[:, None], x)
    np.testing.assert_allclose(run(lambda x: [function(x[:, None], x)], x)[0], want, 2e-6)


def test_integer_arithmetic_is_exact(isa):
    x = np.array([-(2**63), -(2**24) + 1, -7, -6, -1, 0, 5, 6, 2**53 + 1, 2**63 - 1])[:, None]
    y = np.array([-3, -1, 2, 3, 7])

    def function(x, y):
        return [x // 2 // y, x % y, np.fmod(x, y), x ** np.abs(y), y.astype(bool), x * x - y]

    for got, want in zip(run(function, x, y), function(x, y), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_an_integer_is_never_divided_by_zero():
    with pytest.raises(ValueError, match="integer from input 'x1' is divided by zero"):
        run(lambda x, y: [x // y], np.array([1, 2]), np.array([1, 0]))


@each("length", [1, 3, 16, 17, 40, 300])
def test_a_reduction_has_the_same_bits_in_every_layout_and_batch(length, isa):
    x = noise(37, length)
    folds = np.sum, np.max, np.min, np.mean, np.argmax, lambda x, axis: np.prod(1 + x / 8, axis)
    check(along := lambda x: [fold(x, 1) for fold in folds], x)
    across = run(lambda x: [fold(x, 0) for fold in folds], x.T.copy())
    assert same_bits(across, run(along, x))
    assert same_bits([part[5:6] for part in across], run(along, x[5:6]))


def random_step(rng, x, others):
    """One operation that suits x, as a function, so that it can be applied twice."""
    axis, size = (axis := rng.integers(x.ndim)), x.shape[axis]
    order, indices = rng.permutation(x.ndim), rng.integers(-size, size, rng.integers(1, 12))
    weights = noise(x.shape[-1], rng.choice([1, 5, 16, 48])) / np.float32(x.shape[-1] ** 0.5)
    bias, window = noise(size, *[1] * (x.ndim - axis - 1)), rng.integers(1, min(size, 3) + 1)
    twin = rng.choice([index for index, other in enumerate(others) if other.shape == x.shape])
    span = (slice(None),) * axis + (slice(rng.integers(size), None, rng.choice([1, 1, 2, -1])),)
    widths = [(window, 1) if index == axis else (0, 0) for index in range(x.ndim)]
    operations = [
        lambda x, _: x.transpose(order),
        lambda x, _: x[span],
        lambda x, _: np.expand_dims(x, axis) if x.ndim < 5 else x.reshape(-1, x.shape[-1]),
        lambda x, _: x.reshape(size, -1),
        lambda x, _: np.take(x, indices, axis),
        lambda x, _: np.pad(x, widths, "reflect" if size % 2 else "constant"),
        lambda x, _: np.max(sliding_window_view(x, window, axis), -1),
        lambda x, _: x - np.mean(x, axis, keepdims=True) / 2,
        lambda x, _: x @ weights,
        lambda x, _: x @ weights * weights[0] + weights[-1],
        lambda x, _: x * bias,
        lambda x, _: x + bias,
        lambda x, _: np.tanh(x),
        lambda x, values: x * np.tanh(values[twin]) + x,
        lambda x, values: x + values[twin],
        lambda x, values: np.concatenate([x, values[twin][span], x], axis),
        lambda x, values: np.stack([values[twin], x], axis),
        lambda x, values: x @ values[twin].swapaxes(-1, -2) / x.shape[-1],
    ]
    return operations[rng.integers(len(operations))]


@each("seed", range(8))
def test_random_graphs(seed, isa):
    rng = np.random.default_rng(seed)
    for _ in range(8):
        values, recipe = [noise(*rng.choice([1, 2, 3, 16, 21], rng.integers(2, 4)))], []
        while len(recipe) < 14:
            source = max(len(values) - rng.geometric(0.7), 0)
            operation = random_step(rng, values[source], values)
            if (result := operation(values[source], values)).size < 20_000:
                values.append(result)
                recipe.append((operation, source))

        def function(x, recipe=recipe, wanted=(-1, -2, rng.integers(14))):  # noqa: B008
            values = [x]
            for operation, source in recipe:
                values.append(operation(values[source], values))
            return [values[index] for index in wanted]

        check(function, values[0], bound=3e-5)


@each("rows", [1, 2, 3, 4, 5, 7, 8, 9, 15, 33])
def test_small_transposes_and_strided_rows_are_exact(rows, isa):
    def moves(x):
        return [x.T, x.reshape(-1)[::-2][::-1], x[:, ::3], np.stack([x, -x], -1)]

    for columns in 1, 3, 4, 6, 8, 13, 66:
        x = noise(rows, columns)
        assert same_bits(run(moves, x), moves(x))


def test_a_long_chain_with_many_operands_fits_the_registers(isa):
    def function(x):
        terms = [np.tanh(x[i : i + 40] * (i + 1.0)) for i in range(150)]
        return [sum(terms) + sum(term * term for term in terms)]

    check(function, noise(200))


def test_layouts_follow_the_products_so_that_convolutions_need_no_copy():
    def convolve(x, weights):
        windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1)]), 3, 1).transpose(1, 2, 0)
        normalized = (windows.reshape(len(windows), -1) @ weights).T * noise(16, 1) + noise(16, 1)
        return np.maximum(normalized, 0)

    def function(x):
        return [convolve(convolve(np.tanh(x.T), noise(24, 16)), noise(48, 16)).T]

    check(function, x := noise(20, 8))
    zeros = ["copy"] * 2
    assert steps(function, x) == ["map", *zeros, "product", "map", *zeros, "product", "map"]


@each("rows", [1, 7, 200])
def test_narrow_products_equal_those_of_linear(rows, precision, isa):
    x, weights = noise(rows, 37), noise(37, 21)
    want = rnnprim.Linear(weights.T).astype(precision)(x)
    assert same_bits(run(lambda x: [graph.matmul(x, weights, precision)], x), want)


def test_results_do_not_depend_on_the_threads(precision):
    def function(x):
        y = np.tanh(graph.matmul(x, noise(600, 530), precision))
        return [y - np.mean(y, -1, keepdims=True), y[:2] @ x[:530]]

    results = []
    for threads in 1, 2, 3:
        rnnprim.set_num_threads(threads)
        results.append(run(function, noise(601, 600)))
    assert same_bits(results[1:], results[:1] * 2)


def test_indices_are_checked_and_name_their_input():
    table, indices = noise(5, 3), np.array([[4, -5], [0, 2]])
    check(function := lambda table, indices: [np.take(table, indices, 0)], table, indices)
    for wrong in 5, -6:
        with pytest.raises(ValueError, match=f"index from input 'x1' is {wrong}; expected -5 to 4"):
            run(function, table, np.array([0, wrong]))


@each("operation", ["add", "multiply", "maximum", "minimum"])
def test_scatter_applies_repeated_indices_in_order(operation):
    want, indices, updates = noise(4, 3), np.array([1, -1, 1]), noise(3, 3)
    (got,) = run(lambda *given: [graph.scatter(*given, operation)], want, indices, updates)
    getattr(np, operation).at(want, indices, updates)
    assert same_bits(got, want)


def test_argsort_is_stable_with_nan_last():
    x = np.round(noise(70, 3))
    x[::9] = np.nan
    check(lambda x: [np.argsort(x, 0, kind="stable")], x, bound=0)


def test_empty_arrays_pass_through():
    check(lambda x: [x + 1, np.sum(x, 0), x.T @ x, np.pad(x, [(1, 1), (0, 0)])], noise(0, 3))


@each("cell", ["lstm", "vanilla_gru"])
def test_a_recurrent_step_has_the_networks_bits(cell, isa):
    case = Case(cell, layers=2, direction="concat")
    x, given = case.inputs(5, 4, ragged=True)
    state = list(given["state"]) if cell == "lstm" else [given["state"]]

    def function(x, lengths, *state):
        return graph.recurrent(case.net, x.swapaxes(0, 1), state, lengths)

    got = run(function, x.swapaxes(0, 1).copy(), given["lengths"], *state)
    assert same_bits(got, case.net(x, **given))
    with pytest.raises(ValueError, match="length from input 'x1' is 6"):
        run(function, x.swapaxes(0, 1).copy(), np.array([1, 6, 0, 0]), *state)


def test_each_value_that_a_plan_relies_on_gets_a_plan_of_its_own():
    traced = []

    def function(x, index):
        count = int(graph.known(np.sum(x > 0)))
        traced.append(count)
        return [np.take(x[:count], index, 0) if graph.known(index < count) else -x[:count]]

    call = compiled(function, noise(3), np.array(0))
    for _ in range(2):
        assert call([[1, 2, -3], 1])[0].tolist() == 2
        assert call([[1, 2, 3], 2])[0].tolist() == 3
        assert call([[1, 2, -3], 2])[0].tolist() == [-1, -2]
    assert traced == [2, 3, 2]


def test_calls_that_grow_a_little_reuse_their_memory():
    call = compiled(lambda x: [x + 1], noise(1))
    addresses = {call([np.zeros(100_000 + more, "f")])[0].ctypes.data for more in range(30)}
    assert len(addresses) <= 2


def test_threads_may_share_a_function():
    call, results = compiled(lambda x: [np.tanh(x @ noise(300, 300))], noise(1)), {}

    def work(rows):
        results[rows] = [call([noise(rows, 300)]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=[rows]) for rows in (1, 40, 41, 90)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    assert all(same_bits(got, [call([noise(n, 300)])] * 20) for n, got in results.items())
    assert len(results) == 4


def test_a_product_of_rows_from_a_small_table_becomes_a_table_itself():
    def function(ids):
        table = noise(9, 20) if isinstance(ids, np.ndarray) else graph.constant(noise(9, 20))
        rows = (np.take(table, ids, 0) * np.float32(1)).transpose(1, 0, 2)[::-1]
        return [np.take(rows, ids[0] % 2, 0) @ noise(20, 6), rows[..., ::-1] @ noise(20, 6)]

    check(function, ids := np.array([[1, -2, 8], [0, 3, 3]]))
    assert steps(function, ids).count("product") == 1


@each("columns", [16, 19, 70, 200])
@each("taps", [1, 3])
def test_windows_of_embedded_symbols_become_sums_of_rows_from_tables(taps, columns, isa):
    def function(ids):
        table = noise(40, 16) if isinstance(ids, np.ndarray) else graph.constant(noise(40, 16))
        rows = (np.take(table, ids, 0) * noise(16)).transpose(0, 2, 1) + noise(16, 1)
        frames = sliding_window_view(np.pad(rows, [(0, 0), (0, 0), (2, 1)]), taps, 2)
        frames = frames.transpose(0, 2, 3, 1).reshape(len(ids), -1, 16 * taps)
        return [frames @ noise(16 * taps, columns)]

    check(function, ids := np.array([[1, -2, 39, 0], [0, -40, 3, 3]]))
    assert "lookup" in steps(function, ids) and "product" not in steps(function, ids)
    with pytest.raises(ValueError, match="is 40; expected -40 to 39"):
        run(function, ids + 1)


def test_steps_that_were_written_out_share_one_product_with_the_same_bits():
    w, u, bias = graph.constant(noise(12, 20)), noise(20, 20), graph.constant(noise(20))

    def apart(h, *frames):
        return [h := np.tanh(x @ w + bias + h @ u) for x in frames]

    def sliced(h, x):
        return apart(h, *(x[:, step] for step in range(1, 9)))

    h, x = noise(3, 20), noise(3, 10, 12)
    assert steps(sliced, h, x).count("product") <= 2 + 8
    assert same_bits(run(sliced, h, x), run(apart, h, *x.swapaxes(0, 1)[1:9]))


@each("batch, length", [(1, 70), (90, 9)])
def test_a_map_over_all_pairs_goes_row_by_row_with_the_same_bits(batch, length):
    def function(q, k):
        pairs, apart = np.tanh(q[:, :, None] + k[:, None]), q[:, :, None] - k[:, None]
        return [pairs @ noise(64, 1) + noise(1), np.sum(apart * apart, -1), pairs, apart]

    q, k = noise(batch, length, 64), noise(batch, 80, 64, seed=1)
    shrunk = compiled(lambda q, k: function(q, k)[:2], q, k)
    assert same_bits(shrunk([q, k]), run(function, q, k)[:2])
    assert not any(str((batch, length, 80, 64)) in name for name, _, _ in shrunk.profile([q, k]))


@each("rows", [1, 5, 70])
def test_a_single_column_has_the_bits_of_matmul(rows, isa):
    x, column = noise(rows, 300), noise(300, 1)
    want = rnnprim.matmul(x, column)
    assert same_bits(run(lambda x: [x @ column], x), want)
    assert same_bits(run(lambda x, y: [x @ y], x, column[:, 0]), want[:, 0])


def test_a_column_that_is_one_row_of_a_batch_keeps_its_bits(isa):
    weights, batch = noise(7, 300), noise(4, 300)
    whole, alone = (run(lambda w, x: [w @ x.T], weights, x)[0] for x in (batch, batch[:1]))
    assert same_bits(whole[:, :1], alone)


def test_a_constant_that_is_repeated_for_each_row_has_one_rows_bits(isa):
    def function(x):
        first = np.broadcast_to(graph.constant(noise(1, 40)), (x.shape[0], 40))
        return [x + np.tanh(np.exp(first) @ noise(40, 40))]

    assert same_bits(run(function, noise(6, 40))[0][:1], run(function, noise(6, 40)[:1]))


def test_subnormals_reach_a_logarithm_through_products_and_loops(isa):
    def function(x):
        def body(states, _):
            return [new := states[0] @ np.eye(4, dtype="f") * 0.5], [np.log(new)], []

        last = graph.loop(lambda s, _: ([s[0] * 0.5], [], []), [np.exp(x)], [], 3)[0][0]
        return [graph.loop(body, [np.exp(x)], [], 3)[1][0][-1], np.log(last), np.exp(x)]

    x = np.float32([[-86, -88, -90, -92]])
    *logs, plain = run(function, x)
    np.testing.assert_allclose(logs, [x - 3 * np.log(2)] * 2, 1e-5)
    np.testing.assert_allclose(plain, np.exp(np.float64(x)), 1e-4)
