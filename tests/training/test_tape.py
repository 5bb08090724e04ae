"""What a tape takes, holds and refuses."""

import gc
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import BOUNDS, CELLS, Case, arrays, error, same_bits
from gradients import VARIANTS, WEIGHTS, fields, like, train

F32 = 2 * BOUNDS["f32"]
every_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)


def recorded(case, *sizes, **options):
    """A tape, and gradients of y and of the state for it."""
    x, given = case.inputs(*sizes, **options)
    y, state, tape = case.net.forward_train(x, **given)
    return tape, *like((y, state))


@pytest.mark.parametrize("precision", ["f32", "bf16", "f16"])
@every_variant
def test_forward_train_gives_the_bits_of_a_call(variant, precision, isa):
    case = Case(**variant, hidden=19, layers=2, direction="sum", stacking="separate")
    net, (x, given) = case.net.astype(precision), case.inputs(ragged=True)
    assert same_bits(net.forward_train(x, **given)[:2], net(x, **given))


@every_variant
def test_backward_repeats_with_fresh_arrays(variant, isa):
    tape, *seeds = recorded(Case(**variant, layers=2, direction="concat"), ragged=True)
    first = arrays(fields(tape.backward(*seeds)))
    expected = [array.copy() for array in first]
    for array in first:
        array[...] = np.nan
    tape.backward(-seeds[0])
    assert same_bits(fields(tape.backward(*seeds)), expected)
    assert all(np.isnan(array).all() for array in first)


@pytest.mark.parametrize("cell", CELLS)
def test_a_tape_outlives_its_network_inputs_and_results(cell):
    case = Case(cell, layers=2)
    x, given = case.inputs(ragged=True)
    expected = train(case.net, x, given)[2:]
    y, state, tape = case.net.forward_train(x, **given)
    for array in arrays([x, y, state, *given.values()]):
        array[...] = 1
    del case
    gc.collect()
    assert same_bits(fields(tape.backward(*like((y, state)))), expected)


def test_threads_share_a_tape():
    tape, dy, _ = recorded(Case("lstm", 16, 48, 2), 20, 8)
    seeds = [dy * scale for scale in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(tape.backward, seeds))
    assert same_bits([*map(fields, got)], [fields(tape.backward(seed)) for seed in seeds])


@every_variant
def test_into_adds_weight_gradients_in_place_and_replaces_the_rest(variant, isa):
    case = Case(**variant, layers=2, direction="concat")
    (first, *first_seeds), (second, *seeds) = recorded(case, 4, 3), recorded(case, 2, 5)
    total, alone = first.backward(*first_seeds), second.backward(*seeds)
    held = arrays(fields(total, WEIGHTS))
    expected = [a + b for a, b in zip(held, arrays(fields(alone, WEIGHTS)), strict=True)]
    assert second.backward(*seeds, into=total) is total
    assert error(held, expected) < 1e-6 and same_bits(fields(total, WEIGHTS), held)
    assert same_bits(fields(total)[:3], fields(alone)[:3])


def test_into_takes_strided_arrays():
    tape, dy, _ = recorded(Case("lbr_gru"))
    total, alone = tape.backward(dy), tape.backward(dy)
    total.weights_iter[0] = np.zeros(alone.weights_iter[0].shape[::-1], np.float32).T[..., ::-1]
    assert same_bits(tape.backward(dy, into=total).weights_iter, alone.weights_iter)


def test_gradients_can_be_pickled():
    tape, dy, _ = recorded(Case("lstm"))
    gradients = tape.backward(dy)
    assert same_bits(fields(pickle.loads(pickle.dumps(gradients))), fields(gradients))


def test_a_missing_gradient_counts_as_zero():
    tape, dy, (dh, dc) = recorded(Case("lstm", layers=2, projection=3), ragged=True)
    for short, full in [
        ((dy,), (dy, (0 * dh, 0 * dc))),
        ((None, (dh, dc)), (0 * dy, (dh, dc))),
        ((dy, (None, dc)), (dy, (0 * dh, dc))),
        ((None, (dh, None)), (0 * dy, (dh, 0 * dc))),
    ]:
        assert error(fields(tape.backward(*short)), fields(tape.backward(*full))) == 0


@pytest.mark.parametrize("cell", CELLS)
def test_unbatched_input_gets_unbatched_gradients(cell):
    case = Case(cell, layers=2, direction="concat")
    x, given = case.inputs(4, 1)
    given = {
        k: tuple(p[:, 0] for p in v) if type(v) is tuple else v[:, 0] for k, v in given.items()
    }
    assert error(train(case.net, x[:, 0], given), train(case.reference, x[:, 0], given)) < F32


def test_a_state_with_an_axis_of_directions_gets_a_gradient_with_one():
    case = Case("lstm", layers=3, direction="concat")
    x, given = case.inputs()
    h, c = given["state"]
    dh, dc = train(case.net, x, given)[3]
    got = train(case.net, x, {"state": (h.reshape(3, 2, 3, 7), c)})[3]
    assert same_bits(got, (dh.reshape(3, 2, 3, 7), dc))


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ">f4"])
def test_any_float_type_and_strides_give_the_same_f32_gradients(dtype):
    case = Case("lbr_augru", layers=2)
    x, given = case.inputs()
    values = [x, given["state"], given["attention"], *like(case.net(x, **given))]
    values = [value.astype(np.float16).astype(np.float32) for value in values]

    def gradients(x, h, attention, dy, dh):
        return fields(case.net.forward_train(x, h, attention=attention)[2].backward(dy, dh))

    odd = [np.asfortranarray(value[::-1], dtype)[::-1] for value in values]
    assert same_bits(gradients(*odd), gradients(*values))


@pytest.mark.parametrize("cell, kept", list(zip(CELLS, [1, 5, 3, 4, 3, 4], strict=True)))
def test_the_tape_has_its_documented_size(cell, kept, isa):
    case = Case(cell, 10, 32, 3, direction="concat")
    x, given = case.inputs(50, 8, ragged=True)
    steps = given["lengths"].sum()
    floats = steps * (10 + cell.endswith("augru") + 6 * (kept + 1) * 32) + 6 * 8 * 32
    assert 0 <= case.net.forward_train(x, **given)[2].nbytes - 4 * floats < 1024


def test_int8_does_not_train():
    case = Case("lstm", layers=2)
    static = case.net.quantize(data_multiplier=64, weights_multipliers=64)
    for net in (case.net.astype("int8"), case.net.astype(["f32", "int8"]), static):
        with pytest.raises(ValueError, match="no int8 training"):
            net.forward_train(case.inputs()[0])


def test_errors_say_what_was_expected_and_what_came():
    tape, dy, (dh, dc) = recorded(Case("lstm"))
    for arguments, kind, message in [
        ((dy[1:],), ValueError, r"dy has shape \(3, 3, 7\); expected .* \(4, 3, 7\)"),
        ((dy, (dh, dc[..., 1:])), ValueError, r"dstate c has shape \(1, 3, 6\); .* \(1, 3, 7\)"),
        ((dy, dh), TypeError, r"dstate of an LSTM must be the tuple \(h, c\)"),
        ((None,), TypeError, "dy is None, and so is dstate"),
        ((None, (None, None)), TypeError, "dy is None, and so is dstate"),
    ]:
        with pytest.raises(kind, match=message):
            tape.backward(*arguments)


def spoilt(array, draw):
    """Something that cannot stand for the array."""
    axis = draw(range(array.ndim))
    return draw(
        [
            np.delete(array, 0, axis),
            np.insert(array, 0, 0, axis),
            array.ravel()[1:],
            array[None, None],
            array.astype(np.complex64),
            array.astype(str),
            np.ma.masked_less(array, np.inf),
            *(1.5, "text", object(), {}, [[1], [2, 3]]),
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_any_wrong_argument_is_named_and_changes_nothing(seed):
    draw = random.Random(seed).choice
    case = Case(CELLS[seed], layers=2, direction=draw(["concat", "sum"]), batch_first=seed % 2)
    x, given = case.inputs(ragged=True)
    y, state, tape = case.net.forward_train(x, **given)
    seeds = dict(zip(("dy", "dstate"), like((y, state)), strict=True))
    total, expected = tape.backward(**seeds), fields(tape.backward(**seeds))
    calls = [
        (case.net.forward_train, {"x": x, **given}, {}),
        (tape.backward, seeds, {"into": total}),
    ]
    for _ in range(150):
        function, arguments, others = draw(calls)
        name = draw(list(arguments))
        if isinstance(value := arguments[name], tuple):
            h, c = value
            wrong = draw([(spoilt(h, draw), c), (h, spoilt(c, draw)), h, (h,), (h, c, c)])
        else:
            wrong = spoilt(value, draw)
        # Another count of steps or rows is a good x, which the other arguments do not fit.
        culprit = "x|lengths|state|attention" if name == "x" else name
        if name == "x" and np.shape(wrong if type(wrong) is np.ndarray else 0)[2:] == (5,):
            wrong = wrong[..., 1:]
        with pytest.raises((ValueError, TypeError), match=rf"^({culprit})\b"):
            function(**arguments | {name: wrong}, **others)
    assert same_bits(fields(total), expected)


def test_a_wrong_into_is_named_and_left_as_it_was():
    tape, dy, _ = recorded(Case("lstm", 7, 7, 2))
    for bias, kind, message in [
        (lambda g: None, ValueError, "into.bias has 0 layers; expected 2"),
        (lambda g: g.bias[:1], ValueError, "into.bias has 1 layers; expected 2"),
        (lambda g: 3, TypeError, "into.bias is a int; expected a list"),
        (lambda g: [g.bias[0], g.bias[1][..., 1:]], ValueError, r"into.bias\[1\] has shape"),
        (lambda g: [g.bias[0], g.bias[1].tolist()], TypeError, "must be a NumPy array"),
        (lambda g: [g.bias[0], g.bias[1].astype(float)], TypeError, "expected float32"),
        (lambda g: [g.bias[0], np.broadcast_to(g.bias[1], (1, 4, 7))], ValueError, "read-only"),
        (lambda g: [g.bias[0], g.bias[0]], ValueError, r"into.bias\[1\] overlaps into.bias\[0\]"),
        (lambda g: [g.bias[0], g.weights_iter[0][:, 0]], ValueError, "overlaps into.weights_iter"),
    ]:
        total = tape.backward(dy)
        total.bias = bias(total)
        with pytest.raises(kind, match=message):
            tape.backward(dy, into=total)
        assert same_bits(fields(total)[:5], fields(tape.backward(dy))[:5])
    with pytest.raises(TypeError, match="into must be earlier Gradients; got dict"):
        tape.backward(dy, into={})
    other, dy, _ = recorded(Case("lstm", 7, 7, 2, peephole=True))
    with pytest.raises(ValueError, match=r"into\.weights_peephole has 2 layers; expected 0"):
        tape.backward(dy, into=other.backward(dy))
