"""rnnprim.api as compiled Cython code meets it."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cases import CELLS, Case, arrays, error, same_bits
from formulas import quantized

import rnnprim
import rnnprim.api

HERE = Path(__file__).parent
PACKAGE = Path(rnnprim.__file__).parent


@pytest.fixture(scope="module")
def api(consumer):
    """The consumer's functions, taking arrays, networks, streams and None for their pointers."""

    def pointer(value):
        if isinstance(value, rnnprim.RNN):
            return consumer.network_of(value)
        if isinstance(value, rnnprim.Stream):
            return consumer.stream_of(value)
        return value.ctypes.data if isinstance(value, np.ndarray) else value or 0

    def wrap(name):
        return lambda *arguments: getattr(consumer, name)(*map(pointer, arguments))

    functions = {name: wrap(name) for name in rnnprim.api.__pyx_capi__}
    return SimpleNamespace(**functions, **consumer.CONSTANTS)


def flat(state):
    return np.concatenate([part.ravel() for part in arrays(state)])


def test_the_exported_signatures_and_constants_are_the_committed_ones(consumer):
    """Cython names each function's capsule after its C type, and checks that name at import."""
    lines = [
        name + ": " + repr(capsule).split('"')[1]
        for name, capsule in rnnprim.api.__pyx_capi__.items()
    ]
    lines += [f"{name} = {value}" for name, value in consumer.CONSTANTS.items()]
    assert sorted(lines) == sorted((HERE / "api_signatures.txt").read_text().splitlines())
    declared = re.findall(r"^    ([A-Z][A-Z0-9_]*) = ", (PACKAGE / "api.pxd").read_text(), re.M)
    assert sorted(declared) == sorted(consumer.CONSTANTS)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    "options", [{}, {"direction": "concat", "batch_first": True}, {"direction": "sum"}]
)
def test_run_has_the_bits_of_the_python_call(api, isa, cell, options):
    case = Case(cell, layers=2, projection=4 if cell == "lstm" else None, **options)
    x, given = case.inputs(steps=4, batch=3)
    net, attention, (expected, final) = case.net, given.get("attention"), case.net(x, **given)
    y, state = np.empty_like(expected), flat(given["state"])
    sizes = [api.network_size(net, which) for which in range(4)]
    assert sizes == [5, y.shape[2], state.size // 3, attention is not None]
    assert api.network_isa(net) == api.active_isa() == isa
    assert api.run(net, 4, 3, x, x.size, y, y.size, state, state.size, attention) == api.OK
    assert same_bits((y, state), (expected, flat(final)))
    assert error(y, case.reference(x, **given)[0]) < 5e-6

    state = flat(given["state"])
    assert api.run(net, 4, 3, x, x.size, None, 0, state, state.size, attention) == api.OK
    assert api.run(net, 0, 3, None, 0, None, 0, state, state.size, None) == api.OK
    assert same_bits(state, flat(final))
    assert api.run(net, 4, 3, x, x.size, y, y.size, None, 0, attention) == api.OK
    assert same_bits(y, net(x, attention=attention)[0])


@pytest.mark.parametrize("batch", [1, 200])
def test_threads_update_the_state_in_place(api, batch):
    rnnprim.set_num_threads(2)
    case = Case("lstm", hidden=256 if batch == 1 else 32, layers=2)
    x, given = case.inputs(steps=3, batch=batch)
    expected, final = case.net(x, **given)
    y, state = np.empty_like(expected), flat(given["state"])
    assert api.run(case.net, 3, batch, x, x.size, y, y.size, state, state.size, None) == api.OK
    assert same_bits((y, state), (expected, flat(final)))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_steps_from_cython_and_python_continue_each_other(api, isa, cell, precision):
    case = Case(cell, layers=2, projection=4 if cell == "lstm" else None)
    x, given = case.inputs(steps=5, batch=3)
    net = case.net.astype(precision)
    expected, final = net(x, **given)
    stream, y, state = net.stream(3), np.empty_like(expected), flat(given["state"])
    assert api.stream_size(stream, api.STATE_SIZE) == state.size
    assert api.set_state(stream, state, state.size) == api.OK
    for t, score in enumerate(given.get("attention", [None] * 5)):
        if t == 2:
            stream.step(x[t], attention=score, out=y[t])
        else:
            assert api.step(stream, x[t], x[t].size, y[t], y[t].size, score) == api.OK
    assert api.get_state(stream, state, state.size) == api.OK
    assert same_bits((y, stream.state, state), (expected, final, flat(final)))

    assert api.reset(stream, 1) == api.OK
    for part in arrays(final):
        part[:, 1] = 0
    assert same_bits(stream.state, final)
    assert api.reset(stream, api.ALL_ROWS) == api.OK
    assert not flat(stream.state).any()


COUNTING = """
from cases import CELLS, PRECISIONS, Case
cases = [(Case(cell, hidden=20, layers=2), 3) for cell in CELLS]
cases += [(Case(hidden=300, projection=200), 1), (Case(hidden=64), 250)]
for case, batch in cases:
    for precision in PRECISIONS:
        net = case.net.astype(precision)
        print(*consumer.count_allocations(counter, net, net.stream(batch), room.ctypes.data))
"""


@pytest.mark.linux
def test_a_step_allocates_nothing(count_allocations):
    statuses, in_steps, in_run = np.loadtxt(count_allocations(COUNTING).splitlines(), int).T
    assert len(statuses) == 40
    assert not statuses.any()
    assert not in_steps.any()
    assert in_run[0] > 0  # the counter sees the library's allocations


@pytest.mark.parametrize("batch_first", [False, True])
def test_resets_have_the_bits_of_the_python_call(api, batch_first):
    case = Case(layers=2, direction="concat", batch_first=batch_first)
    x, given = case.inputs(steps=6, batch=3)
    reset = case.rng.random(x.shape[:2]) < 0.3
    expected, final = case.net(x, reset=reset, **given)
    y, state = np.empty_like(expected), flat(given["state"])
    arguments = case.net, 6, 3, x, x.size, y, y.size, state, state.size, None
    assert api.run_with_resets(*arguments, y) == api.OVERLAP
    assert api.run_with_resets(*arguments, reset) == api.OK
    assert same_bits((y, state), (expected, flat(final)))


def test_step_rows_moves_only_those_rows(api):
    case = Case(layers=2)
    stream, twin, x, y = (
        case.net.stream(5),
        case.net.stream(5),
        case.uniform(2, 5),
        case.uniform(2, 7),
    )

    def step(*rows):
        return api.step_rows(stream, np.array(rows, np.intp), len(rows), x, x.size, y, y.size, None)

    for rows in (4, 1), (1, 0):
        assert step(*rows) == api.OK
        assert same_bits(y, twin.step(x, rows=rows))
    assert step(1, 1) == step(0, 5) == step(-1, 0) == api.BAD_VALUE
    assert step(0, 1, 2) == api.BAD_SIZE
    assert api.step_rows(stream, None, 2, x, x.size, y, y.size, None) == api.NULL_POINTER
    assert same_bits(stream.state, twin.state)


def stored(values, transposed):
    """A matrix in memory with a gap after each row, and its leading dimension."""
    padded = np.ascontiguousarray(np.pad(values.T if transposed else values, [(0, 0), (0, 3)]))
    return padded, padded.shape[1]


@pytest.mark.parametrize("flags", range(8))
def test_gemm_f32_multiplies(api, isa, flags):
    rng = np.random.default_rng(flags)
    for m, n, k in (1, 1, 1), (13, 37, 21), (4, 5, 0), (0, 3, 2):
        a, b, c = (rng.integers(-9, 9, shape).astype("f4") for shape in [(m, k), (k, n), (m, n)])
        left, right = stored(a, flags & api.TRANSPOSE_A), stored(b, flags & api.TRANSPOSE_B)
        result, ldc = stored(c, False)
        assert api.gemm_f32(flags, m, n, k, *left, *right, result, ldc) == api.OK
        expected = a.astype(np.int64) @ b.astype(np.int64) + (c if flags & api.ACCUMULATE else 0)
        assert (result == stored(expected, False)[0]).all()


@pytest.mark.parametrize("offset_shape", [None, (1, 1), (13, 1), (1, 37)])
def test_gemm_int8_is_exact(api, isa, offset_shape):
    rng = np.random.default_rng(0)
    kind = {(13, 1): api.OFFSET_PER_ROW, (1, 37): api.OFFSET_PER_COLUMN}.get(offset_shape, 0)
    for flags in (flags for flags in range(32) if not flags & api.ACCUMULATE):
        a = rng.integers(256, size=(13, 21)).astype("i1" if flags & api.SIGNED_A else "u1")
        b = rng.integers(256, size=(21, 37)).astype("u1" if flags & api.UNSIGNED_B else "i1")
        c = rng.integers(-999, 999, (13, 37), np.int32)
        offset = offset_shape and rng.integers(-999, 999, offset_shape, np.int32)
        left, right = stored(a, flags & api.TRANSPOSE_A), stored(b, flags & api.TRANSPOSE_B)
        result, ldc = stored(c, False)
        arguments = 13, 37, 21, 0.5, *left, 3, *right, 100, -2.0, result, ldc, offset
        assert api.gemm_int8(flags | kind, *arguments) == api.OK
        exact = 0.5 * ((a.astype(int) - 3) @ (b.astype(int) - 100)) - 2 * c
        assert (result == stored(np.rint(exact + (offset if offset_shape else 0)), False)[0]).all()


def test_convert_follows_the_formulas(api, isa):
    x = np.random.default_rng(0).normal(size=(7, 45)).astype(np.float32)
    results = {
        api.U8: (quantized(x, 50, 128, "u8"), 50, 128),
        api.S8: (quantized(x, 50), 50, 0),
        api.F16: (x.astype(np.float16), 1, 0),
    }
    for kind, (expected, multiplier, shift) in results.items():
        got, back = np.zeros((7, 48), expected.dtype), np.empty_like(x)
        assert api.convert(7, 45, x, api.F32, 45, got, kind, 48, multiplier, shift) == api.OK
        assert same_bits(got, stored(expected, False)[0])
        assert api.convert(7, 45, got, kind, 48, back, api.F32, 45, multiplier, shift) == api.OK
        assert same_bits(back, (expected.astype("f4") - shift) / np.float32(multiplier))
    words, exact = np.empty((7, 45), np.uint16), np.rint(x * 8)
    assert api.convert(7, 45, exact, api.F32, 45, words, api.BF16, 45, 1, 0) == api.OK
    assert (words == exact.view(np.uint32) >> 16).all()


def test_each_bad_argument_returns_its_status_and_writes_nothing(api):
    net, huge = Case("lbr_augru").net, 2**62
    stream, room = net.stream(2), np.ones((5, 100), np.float32)
    a, b, c, d, e = room
    null, size, value, overlap = api.NULL_POINTER, api.BAD_SIZE, api.BAD_VALUE, api.OVERLAP
    pointer, extent = {None: null}, {-1: size, 1: size, huge: size}
    count = {-1: size, huge: size, -(2**63): size}
    factor = {np.nan: value, np.inf: value}

    def output(other):
        return [(None, null), (other[1:], overlap)]

    good_and_bad = {
        api.run: [
            (net, pointer), (3, extent), (2, extent), (a, pointer), (30, extent), (b, output(a)),
            (42, extent), (c, output(b)), (14, extent), (d, [(None, null), (b, overlap)]),
        ],
        api.step: [
            (stream, pointer), (a, pointer), (10, extent), (b, output(a)), (14, extent),
            (d, pointer),
        ],
        api.reset: [(stream, pointer), (0, {2: value, -2: value})],
        api.get_state: [(stream, pointer), (b, pointer), (14, extent)],
        api.set_state: [(stream, pointer), (b, pointer), (14, extent)],
        api.gemm_f32: [
            (0, {8: value, -1: value}), (2, count), (3, count), (4, count), (a, pointer),
            (4, extent), (b, pointer), (3, extent), (c, output(a)), (3, extent),
        ],
        api.gemm_int8: [
            (32, {4: value, 96: value, 128: value}), (2, count), (3, count), (8, count),
            (1.0, factor), (a, pointer), (8, extent), (0, {-1: value, 256: value}), (b, pointer),
            (3, extent), (0, {128: value}), (0.0, factor), (c, output(b)), (3, extent),
            (e, output(c)),
        ],
        api.convert: [
            (2, count), (3, count), (a, pointer), (api.F32, {5: value, -1: value}), (3, extent),
            (b, output(a)), (api.U8, {5: value, api.F16: value}), (3, extent),
            (2.0, {0.0: value, -1.0: value, **factor}), (0.0, factor),
        ],
    }  # fmt: skip
    for function, parameters in good_and_bad.items():
        good = [argument for argument, _ in parameters]
        assert function(*good) == api.OK
        before = room.tobytes(), stream.state.tobytes()
        for index, (_, faults) in enumerate(parameters):
            for wrong, status in faults.items() if isinstance(faults, dict) else faults:
                assert function(*good[:index], wrong, *good[index + 1 :]) == status, (good, index)
                assert (room.tobytes(), stream.state.tobytes()) == before

    assert api.network_size(None, 0) == api.stream_size(None, 0) == null
    assert api.network_size(net, 4) == api.stream_size(stream, -1) == value
    assert api.network_isa(None) is None
    assert api.run(Case("rnn").net, 3, 2, a, 30, b, 42, None, 0, d) == value
    assert api.run(net, 3, 2, a, 30, None, 0, None, 0, d) == null
    odd = Case("rnn", state_size=3).net
    assert api.run(odd, 1, 1, a, 5, b, 7, None, 0, None) == api.UNSUPPORTED


def test_a_stream_in_use_says_so(api):
    stream, statuses, room = Case("lbr_augru").net.stream(), [], np.ones((3, 7), np.float32)

    class Intruder:
        def __array__(self, dtype=None, copy=None):
            statuses.append(api.step(stream, room[0], 5, room[1], 7, room[2]))
            statuses.extend([api.reset(stream, 0), api.set_state(stream, room[0], 7)])
            return room[2, :1]

    stream.step(room[0, :5], attention=Intruder())
    assert statuses == [api.BUSY] * 3


def test_handles_come_only_from_their_own_objects(consumer):
    net = Case().net
    for wrong in None, net.stream(), rnnprim.RNN.__new__(rnnprim.RNN):
        with pytest.raises(TypeError, match="network"):
            consumer.network_of(wrong)
    with pytest.raises(TypeError, match=r"must be an rnnprim\.Stream; got RNN"):
        consumer.stream_of(net)


def test_each_status_has_its_own_message(api):
    messages = [api.status_message(status) for status in range(api.NOT_PLANNED - 1, 1)]
    assert len(set(messages)) == len(messages)
    assert messages[0] == "unknown status"
