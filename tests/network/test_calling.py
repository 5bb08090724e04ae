"""The forms that x, state, lengths, attention and out may take."""

import mmap
import os

import numpy as np
import pytest
from cases import BOUNDS, DIRECTIONS, KINDS, Case, arrays, error, guarded, same_bits

import rnnprim


def unaligned(array):
    memory = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


# Each gives a writable array with the same values, laid out another way.
LAYOUTS = {
    "fortran": lambda a: guarded(a.T).T,
    "reversed": lambda a: np.flip(guarded(np.flip(a))),
    "every other element": lambda a: guarded(np.stack([a, a], axis=-1))[..., 1],
    "rows with gaps": lambda a: guarded(np.concatenate([a, a], axis=-1))[..., a.shape[-1] :],
    "outer axes swapped": lambda a: guarded(a.swapaxes(0, 1)).swapaxes(0, 1),
    "unaligned": unaligned,
    "other byte order": lambda a: a.astype(a.dtype.newbyteorder()),
    "float64": lambda a: a.astype(np.float64),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("steps", "batch", "ragged"), [(20, 2, 0), (2, 20, 0), (18, 19, 1)])
def test_arrays_may_have_any_layout(isa, layout, steps, batch, ragged):
    relaid = LAYOUTS[layout]
    case = Case("lbr_augru", inputs=19, hidden=21, layers=2, direction="concat")
    x, given = case.inputs(steps, batch, ragged=ragged)
    expected = case.net(x, **given)
    given |= {name: relaid(given[name]) for name in ("state", "attention")}
    out = relaid(np.full_like(expected[0], np.nan))
    y, h = case.net(relaid(x), **given, out=out)
    assert y is out
    assert same_bits((y.astype(np.float32), h), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_may_have_any_layout(isa, layout):
    case = Case("lstm", inputs=19, hidden=37, peephole=True, projection=18, direction="sum")
    relaid = {name: list(map(LAYOUTS[layout], layers)) for name, layers in case.weights.items()}
    x, given = case.inputs()
    net = rnnprim.RNN("lstm", **relaid, direction="sum")
    assert same_bits(net(x, **given), case.net(x, **given))


def test_inputs_may_be_read_only_broadcast_or_lists_and_stay_untouched(isa):
    case = Case("lstm")
    x, h, c = (np.broadcast_to(case.uniform(n), (t, 3, n)) for t, n in [(4, 5), (1, 7), (1, 7)])
    copies = x.copy(), h.copy(), c.copy()
    expected = case.net(copies[0], copies[1:], lengths=np.array([2, 4, 1]))
    assert same_bits(copies, (x, h, c))
    assert same_bits(case.net(x, (h, c), lengths=(2, 4, 1)), expected)
    lists = x.tolist(), [h.tolist(), c.tolist()]
    assert same_bits(case.net(*lists, lengths=np.uint8([2, 4, 1])), expected)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.int16, np.int32, np.uint64])
def test_integers_mean_their_values(isa, dtype):
    case = Case("lbr_gru", inputs=19)
    x = (case.uniform(3, 2, 19) * 9).astype(np.int64).astype(dtype)
    assert same_bits(case.net(x), case.net(x.astype(np.float32)))


def test_strides_may_pass_four_gigabytes(isa):
    case = Case("rnn")
    stride = 2**32 + 64
    private = {"flags": mmap.MAP_PRIVATE} if os.name == "posix" else {}
    memory = mmap.mmap(-1, stride + 4096, **private)  # only two pages are ever touched
    for shape, strides in ((2, 1), (stride, 0, 4)), ((1, 2), (0, stride, 4)):
        x = np.ndarray((*shape, 5), np.float32, memory, 0, strides)
        out = np.ndarray((*shape, 7), np.float32, memory, 1024, strides)
        x[...] = case.uniform(*x.shape)
        assert same_bits(case.net(x, out=out), case.net(x.copy()))


@pytest.mark.parametrize("batch_first", [False, True])
def test_unbatched_input_is_a_batch_of_one(isa, batch_first):
    case = Case("lbr_augru", layers=2, direction="concat", batch_first=batch_first)
    x, given = case.inputs(5, 1)
    axis = 0 if batch_first else 1
    y, h = case.net(x, **given, lengths=[3])
    scores = given["attention"].squeeze(axis)
    for lengths in 3, [3]:
        got = case.net(x.squeeze(axis), given["state"][:, 0], attention=scores, lengths=lengths)
        assert same_bits(got, (y.squeeze(axis), h[:, 0]))


def test_batch_first_is_honoured_when_batch_and_steps_are_equal(isa):
    x, given = Case("lstm").inputs(4, 4)
    y, state = Case("lstm").net(x, **given)
    got = Case("lstm", batch_first=True).net(x.swapaxes(0, 1), **given)
    assert same_bits(got, (y.swapaxes(0, 1), state))


def test_the_state_defaults_to_zero_and_may_have_an_axis_of_directions(isa):
    case = Case("lstm", layers=3, direction="concat", projection=4)
    x, given = case.inputs()
    h, c = given["state"]
    assert same_bits(case.net(x), case.net(x, (0 * h, 0 * c)))
    assert same_bits(case.net(x, (h, None)), case.net(x, (h, 0 * c)))
    ldnc = h.reshape(3, 2, 3, 4), c.reshape(3, 2, 3, 7)
    assert same_bits(case.net(x, ldnc), case.net(x, (h, c)))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_empty_input_gives_empty_y_and_keeps_the_state(isa, precision, direction):
    case = Case("lstm", layers=2, direction=direction)
    net = case.in_precision(precision)
    for steps, batch in (0, 3), (4, 0), (0, 0):
        for ragged in False, True:
            x, given = case.inputs(steps, batch, ragged=ragged)
            y, state = net(x, **given)
            assert y.shape == (steps, batch, net.output_size)
            assert same_bits(state, given["state"])

    x, half = case.uniform(3, 2, 5), np.full((case.cells, 2, 7), 0.5, np.float32)
    for lengths in [3, 0], [0, 0]:
        y, (h, c) = net(x, (half, half), lengths=lengths)
        assert not y[:, 1].any()
        assert same_bits((h[:, 1], c[:, 1]), (half[:, 1], half[:, 1]))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("lengths", [[2, 1], [1, 2]])
def test_padding_is_never_read_and_is_exactly_zero_in_y(isa, precision, direction, lengths):
    case = Case("vanilla_augru", layers=2, direction=direction)
    net, (x, given) = case.in_precision(precision), case.inputs(4, 2)
    expected = net(x, **given, lengths=lengths)
    padding = np.arange(4)[:, None] >= lengths
    x[padding] = given["attention"][padding] = np.nan
    y, h = net(x, **given, lengths=lengths, out=np.full_like(expected[0], np.nan))
    assert same_bits((y, h), expected)
    assert not y[padding].view(np.uint32).any()


def test_padding_is_zeroed_in_very_wide_rows(isa):
    case = Case("lstm", hidden=2, projection=2100)
    y, _ = case.net(case.uniform(3, 2, 5), lengths=[1, 3], out=np.full((3, 2, 2100), np.nan, "f4"))
    assert not y[1:, 0].any()
    assert np.isfinite(y).all()


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("stacking", ["joined", "separate"])
@pytest.mark.parametrize("layers", [1, 2, 4])
def test_final_state_is_the_state_of_the_call(isa, direction, stacking, layers):
    case = Case("lstm", layers=layers, direction=direction, stacking=stacking)
    x, given = case.inputs(5, 4, ragged=True)
    assert same_bits(case.net.final_state(x, **given), case.net(x, **given)[1])


def test_results_are_fresh_arrays(isa):
    case = Case("lstm")
    x, given = case.inputs()
    results = arrays([case.net(x, **given), case.net(x[:0], **given), given["state"]])
    for index, result in enumerate(results):
        assert not any(np.shares_memory(result, other) for other in results[:index])


def test_out_may_interleave_with_x(isa):
    case = Case("rnn", inputs=7)
    both = case.uniform(4, 3, 14)
    x = both[..., :7].copy()
    assert same_bits(case.net(both[..., :7], out=both[..., 7:]), case.net(x))
    assert same_bits(both[..., :7], x)


@pytest.mark.parametrize("kind", ["lstm", "vanilla_augru"])
@pytest.mark.parametrize("direction", ["left2right", "concat", "sum"])
def test_f16_arrays_are_widened_on_the_way_in_and_rounded_once(isa, precision, kind, direction):
    case = Case(inputs=19, hidden=21, layers=2, direction=direction, **KINDS[kind])
    net, (x, given) = case.in_precision(precision), case.inputs(4, 3, ragged=True)
    lengths = given.pop("lengths")

    def cast(value, dtype):
        return tuple(map(dtype, value)) if isinstance(value, tuple) else dtype(value)

    x, given = np.float16(x), {name: cast(value, np.float16) for name, value in given.items()}
    wide = {name: cast(value, np.float32) for name, value in given.items()}
    y, state = net(np.float32(x), **wide, lengths=lengths)
    got = net(guarded(x), **guarded(given), lengths=lengths)
    assert same_bits(got, (np.float16(y), cast(state, np.float16)))
    assert same_bits(net(x, **wide, lengths=lengths, out=np.empty_like(y)), (y, state))
    out = guarded(np.empty(y.shape, np.float16))
    assert same_bits(net(np.float32(x), **wide, lengths=lengths, out=out), (np.float16(y), state))


def test_h_and_c_each_follow_their_own_type(isa):
    case = Case("lstm")
    x, given = case.inputs()
    h, c = given["state"]
    got = case.net(x, (np.float16(h), np.float64(c)))
    assert [array.dtype for array in arrays(got)] == [np.float32, np.float16, np.float32]
    assert error(got, case.reference(x, (h, c))) < BOUNDS["f16"]
