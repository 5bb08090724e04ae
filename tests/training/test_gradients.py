"""`tape.backward` gives the true derivatives."""

import itertools
import random

import numpy as np
import pytest
from cases import BOUNDS, CELLS, DIRECTIONS, GATES, Case, arrays, error, same_bits
from gradients import FIELDS, VARIANTS, WEIGHTS, exact, fields, like, train

import rnnprim

F32 = 2 * BOUNDS["f32"]  # backward repeats forward's roundings
every_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)


def distance(case, *sizes, **options):
    call = case.inputs(*sizes, **options)
    return error(train(case.net, *call), exact(case.reference, *call))


@every_variant
def test_every_direction_and_stacking(variant, isa):
    for direction, stacking, ragged in itertools.product(
        DIRECTIONS, ("joined", "separate"), (False, True)
    ):
        case = Case(**variant, hidden=17, layers=2, direction=direction, stacking=stacking)
        assert distance(case, 4, 5, ragged=ragged) < F32, (direction, stacking, ragged)


@pytest.mark.parametrize("cell", CELLS)
def test_every_activation(cell, isa):
    mains = [("tanh", 0), ("logistic", 0), ("relu", 0), ("relu", 0.25), ("relu", -0.5)]
    gates = ["logistic", "hard_sigmoid_0.2", "hard_sigmoid_1/6"][: 1 if cell == "rnn" else 3]
    for (activation, alpha), gate in itertools.product(mains, gates):
        options = {"activation": activation, "alpha": alpha, "gate_activation": gate}
        case = Case(cell, hidden=19, peephole=cell == "lstm", **options)
        x, given = case.inputs()
        x *= 5  # so that hard sigmoids reach their flat parts
        assert error(train(case.net, x, given), exact(case.reference, x, given)) < F32, options


@every_variant
def test_test_mode_gives_the_derivative_of_its_lines(variant, isa):
    case = Case(**variant, layers=2, direction="sum")
    scales = [0.5, -0.25, 0.75, 1.25][: GATES[case.cell]], 0.625 if case.cell == "lstm" else 1
    call = case.inputs(ragged=True)
    got = train(case.net.linearized(*scales), *call)
    assert error(got, exact(case.reference.linearized(*scales), *call)) < F32


@pytest.mark.parametrize("precision", ["bf16", "f16"])
@every_variant
def test_16_bit_networks_give_f32_gradients(variant, precision, isa):
    case = Case(**variant, inputs=9, hidden=35, layers=2, direction="concat")
    call = case.inputs(5, 7, ragged=True)
    got = train(case.net.astype(precision), *call)
    assert {array.dtype for array in arrays(got)} == {np.dtype(np.float32)}
    assert error(got, exact(case.reference, *call)) < 2 * BOUNDS[precision]
    if precision == "f16":  # it rounds nothing but the weights
        assert error(got, exact(case.reference.astype("f16"), *call)) < F32


@pytest.mark.parametrize("cell", CELLS)
def test_each_layer_may_have_its_own_precision(cell, isa):
    case = Case(cell, hidden=19, layers=3)
    call = case.inputs(ragged=True)
    got = train(case.net.astype(["f16", "bf16", "f32"]), *call)
    assert error(got, exact(case.reference, *call)) < 2 * BOUNDS["bf16"]


@every_variant
def test_deep_stacks(variant, isa):
    for layers, direction, stacking in [(5, "concat", "joined"), (4, "sum", "separate")]:
        case = Case(**variant, layers=layers, direction=direction, stacking=stacking)
        assert distance(case, 3, 3, ragged=True) < F32


@every_variant
def test_seeded_sizes_around_the_tile_edges(variant, isa):
    draw = random.Random(str(variant)).choice
    widths = [1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65, 81]
    for seed in range(12):
        flags = {name: draw([False, True]) for name in ("bias", "batch_first")}
        sizes = {"inputs": draw(widths), "hidden": draw(widths[1:]), "direction": draw(DIRECTIONS)}
        if "projection" in variant:
            sizes["projection"] = draw(widths[1:])
        call = draw([1, 2, 3]), draw([1, 2, 3, 4, 5, 6, 7, 12, 13, 25])
        options = {name: draw([False, True]) for name in ("state", "ragged")}
        case = Case(**variant | sizes, **flags, seed=seed)
        assert distance(case, *call, **options) < F32, (sizes, flags, call, options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant, inputs, hidden, steps, batch",
    [
        ("lstm", 70, 130, 9, 41),  # several chunks of time
        ("peephole+projection", 3, 70, 2, 530),  # one step outgrows a chunk and a block's depth
        ("lbr_augru", 1600, 20, 2, 9),  # several blocks of rows of dW, and of columns of dx
        ("vanilla_augru", 5, 350, 3, 7),  # several blocks of columns of dW
        ("lbr_gru", 4, 90, 200, 1),
        ("rnn", 513, 520, 2, 3),
    ],
)
def test_sizes_past_the_cache_blocks(variant, inputs, hidden, steps, batch, isa):
    case = Case(**VARIANTS[variant], inputs=inputs, hidden=hidden, direction="sum")
    assert distance(case, steps, batch, ragged=True) < F32


@every_variant
def test_gradients_predict_finite_differences(variant):
    """This uses only the reference's forward pass."""
    case = Case(**variant, layers=2, direction="concat")
    x, given = case.inputs(ragged=True)
    y, final, tape = case.net.forward_train(x, **given)
    seeds = like((y, final))
    gradients = tape.backward(*seeds)
    point = {"x": x, **given, **case.weights}

    def moved(value, way, step):
        if isinstance(value, tuple | list):
            return type(value)(moved(*pair, step) for pair in zip(value, way, strict=True))
        return value + step * way.astype(np.float64)

    def inner(first, second):
        return sum(map(np.vdot, arrays(first), arrays(second)))

    def loss(name, step):
        at = point | {name: moved(point[name], getattr(gradients, name), step)}
        weights = {key: at.pop(key) for key in case.weights}
        return inner(type(case.reference)(case.cell, **weights, **case.options)(**at), seeds)

    for name in point.keys() & FIELDS:
        slope, gradient = (loss(name, 1e-6) - loss(name, -1e-6)) / 2e-6, getattr(gradients, name)
        assert slope == pytest.approx(inner(gradient, gradient), rel=2e-5), name


@every_variant
def test_empty_rows_pass_their_state_gradient_through(variant, isa):
    case = Case(**variant, layers=2, direction="concat")
    x, given = case.inputs(3, 4)
    for lengths in ([3, 0, 1, 0], [0, 0, 2, 0], [0, 0, 0, 0]):
        got = train(case.net, x, given | {"lengths": lengths})
        assert error(got, exact(case.reference, x, given | {"lengths": lengths})) < F32
        for first, last in zip(arrays(got[3]), arrays(like(tuple(got[:2]))[1]), strict=True):
            assert same_bits(first[:, 1::2], last[:, 1::2])


@pytest.mark.parametrize("steps, batch", [(0, 3), (4, 0), (0, 0)])
@every_variant
def test_no_steps_or_no_rows_give_zero_weight_gradients(variant, steps, batch, isa):
    for ragged in (False, True):
        case = Case(**variant, layers=2, direction="sum")
        x, given = case.inputs(steps, batch, ragged=ragged)
        y, final, tape = case.net.forward_train(x, **given)
        dy, dstate = like((y, final))
        gradients = tape.backward(dy, dstate)
        assert gradients.x.shape == x.shape and same_bits(gradients.state, dstate)
        for name, layers in case.weights.items():
            assert same_bits(getattr(gradients, name), [np.zeros_like(w) for w in layers])


@pytest.mark.parametrize("cell", CELLS)
def test_padding_is_never_read_and_gets_zero(cell, isa):
    case = Case(cell, layers=2, direction="concat")
    x, given = case.inputs(4, 3)
    given["lengths"] = [1, 4, 2]
    padding = np.arange(4)[:, None] >= given["lengths"]
    y, _, tape = case.net.forward_train(x, **given)
    dy = like(y)
    expected = fields(tape.backward(dy))
    for sequence in (x, dy, given.get("attention", x)):
        sequence[padding] = np.nan
    gradients = case.net.forward_train(x, **given)[2].backward(dy)
    assert same_bits(fields(gradients), expected)
    assert not any(array[padding].any() for array in arrays([gradients.x, gradients.attention]))


@pytest.mark.parametrize("precision", ["f32", "bf16"])
@every_variant
def test_old_memory_does_not_reach_the_gradients(variant, precision, isa):
    """A call on NaN leaves NaN in the scratch, the tape and the arrays that the next one gets."""
    case = Case(**variant, hidden=19, layers=3, direction="concat")
    net, (x, given) = case.net.astype(precision), case.inputs(5, 7, ragged=True)
    expected = train(net, x, given)
    for hidden in (19, 24, 32):  # wider ones also write what is padding at 19
        other = Case(**variant, hidden=hidden, layers=3, direction="concat")
        nans, others = other.inputs(5, 7 * 19 // hidden)
        y, _, tape = other.net.astype(precision).forward_train(nans * np.nan, **others)
        assert np.isnan(tape.backward(y).x).all()
        del y, tape
        assert same_bits(train(net, x, given), expected)


@pytest.mark.parametrize("cell", CELLS)
def test_a_rows_gradients_do_not_depend_on_the_other_rows(cell, isa):
    case = Case(cell, hidden=19, layers=2, direction="sum")
    x, given = case.inputs(4, 8)
    before = arrays(train(case.net, x, given)[:5])
    x[1, 0, 0] = np.nan
    after = arrays(train(case.net, x, given)[:5])
    assert all(np.isnan(array[:, 0]).any() for array in after)
    assert same_bits([array[:, 1:] for array in after], [array[:, 1:] for array in before])


@pytest.mark.parametrize(
    "variant, precision, hidden, steps, batch",
    [
        ("lstm", "f32", 257, 16, 37),
        ("lstm", "f32", 300, 12, 1),
        ("peephole+projection", "bf16", 130, 9, 19),
        ("vanilla_augru", "f32", 100, 9, 40),
        ("vanilla_gru", "bf16", 260, 5, 3),
        ("lbr_augru", "f16", 100, 9, 40),
        ("rnn", "f32", 200, 9, 30),
    ],
)
def test_the_bits_do_not_depend_on_the_threads(variant, precision, hidden, steps, batch, isa):
    options = {} if variant == "lstm" else {"layers": 2, "direction": "concat"}
    case = Case(**VARIANTS[variant], inputs=hidden, hidden=hidden, **options)
    net, call = case.net.astype(precision), case.inputs(steps, batch, ragged=variant != "lstm")
    rnnprim.set_num_threads(1)
    expected = train(net, *call)
    for threads in (2, 3, 7):
        rnnprim.set_num_threads(threads)
        assert same_bits(train(net, *call), expected), threads


@pytest.mark.parametrize("cell", ["rnn", "lstm"])
def test_one_step_from_a_state_of_another_width(cell, isa):
    for state_size in (3, 40):
        assert distance(Case(cell, layers=2, state_size=state_size), 1, 4) < F32


def test_a_network_without_a_bias_has_no_gradient_for_one():
    case = Case("lbr_gru", bias=False)
    got = dict(zip(FIELDS, train(case.net, *case.inputs())[2:], strict=True))
    assert [name for name in ("attention", *WEIGHTS) if got[name] is not None] == list(WEIGHTS[:2])
