"""On one ISA, a row's result depends on nothing but the row and the network."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import KINDS, PRECISIONS, Case, same_bits

import rnnprim
from rnnprim._core.rnn import schedule


@pytest.fixture(params=[*PRECISIONS, "u8"])
def precision(request):
    return request.param


def of_rows(state, rows):
    return tuple(part[:, rows] for part in state) if isinstance(state, tuple) else state[:, rows]


def run_rows(net, x, given, rows):
    picked = {name: v[rows] if name == "lengths" else of_rows(v, rows) for name, v in given.items()}
    return net(x[:, rows], **picked)


def attention_at(given, steps):
    return given["attention"][steps] if "attention" in given else None


@pytest.mark.parametrize("kind", KINDS)
def test_rows_do_not_depend_on_the_batch(isa, precision, kind):
    case = Case(inputs=22, hidden=37, layers=2, direction="concat", **KINDS[kind])
    net, (x, given) = case.in_precision(precision), case.inputs(5, 101, ragged=True)
    y, state = net(x, **given)
    edges = [0, 1, 3, 6, 10, 15, 21, 28, 41, 101]
    for rows in [*map(slice, edges, edges[1:]), case.rng.permutation(101)]:
        assert same_bits(run_rows(net, x, given, rows), (y[:, rows], of_rows(state, rows))), rows


@pytest.mark.parametrize("inputs", [600, 1100])
def test_long_sums_have_one_order_at_every_batch_size(isa, precision, inputs):
    case = Case("rnn", inputs=inputs, hidden=70)
    net, (x, given) = case.in_precision(precision), case.inputs(1, 110)
    y, _ = net(x, **given)
    for rows in slice(1), slice(1, 7), slice(7, 20):
        assert same_bits(run_rows(net, x, given, rows)[0], y[:, rows])


def test_whole_row_by_row_and_step_by_step(isa, precision):
    case = Case("lbr_gru", inputs=22, hidden=128)
    net, (x, _) = case.in_precision(precision), case.inputs(20, 33)
    y, _ = net(x)
    assert same_bits(np.stack([net(x[:, row])[0] for row in range(33)], axis=1), y)
    stream = net.stream(33)
    assert same_bits(np.stack([stream.step(frame) for frame in x]), y)


def test_rows_share_no_quantization_scale(isa, precision):
    case = Case("lstm", inputs=16, hidden=32)
    net, (x, _) = case.in_precision(precision), case.inputs(10, 2)
    y, louder = net(x)[0], net(x * np.float32([[1], [100]]))[0]
    assert same_bits(louder[:, 0], y[:, 0])
    assert not same_bits(louder[:, 1], y[:, 1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [1, 7])
def test_cuts_in_time_change_nothing(isa, precision, kind, batch):
    case = Case(inputs=13, hidden=35, layers=2, **KINDS[kind])
    net, (x, given) = case.in_precision(precision), case.inputs(30, batch)
    whole = net(x, **given)
    assert same_bits(net.final_state(x, **given), whole[1])

    edges = [0, 1, 1, 3, 10, 11, 30]
    cuts = list(map(slice, edges, edges[1:]))
    state, pieces = given["state"], []
    for cut in cuts:
        y, state = net(x[cut], state, attention=attention_at(given, cut))
        pieces.append(y)
    assert same_bits((np.concatenate(pieces), state), whole)

    stream = net.stream(batch)
    stream.state = given["state"]
    pieces = [stream(x[cut], attention=attention_at(given, cut)) for cut in cuts]
    assert same_bits((np.concatenate(pieces), stream.state), whole)

    stream.state = given["state"]
    frames = [stream.step(x[t], attention=attention_at(given, t)) for t in range(30)]
    assert same_bits((np.stack(frames), stream.state), whole)


@pytest.mark.parametrize("direction", ["right2left", "sum"])
def test_a_padded_row_equals_the_row_cut_to_its_length(isa, precision, direction):
    case = Case("vanilla_gru", hidden=20, layers=2, direction=direction)
    net, (x, given) = case.in_precision(precision), case.inputs(7, 9, ragged=True)
    y, h = net(x, **given)
    for row, length in enumerate(given["lengths"]):
        alone = net(x[:length, row], given["state"][:, row])
        assert same_bits(alone, (y[:length, row], h[:, row]))


THREADED = {
    "rows": (4, 37, {"cell": "lstm", "inputs": 257, "hidden": 257}),
    "directions": (9, 1, {"cell": "lbr_gru", "hidden": 130, "layers": 2, "direction": "sum"}),
    "both": (4, 23, {"cell": "vanilla_augru", "hidden": 100, "layers": 2, "direction": "concat"}),
    "units": (
        5,
        2,
        {"cell": "lstm", "hidden": 500, "layers": 2, "projection": 230, "peephole": True},
    ),
    "units of a late gate": (
        5,
        3,
        {"cell": "vanilla_gru", "hidden": 450, "direction": "right2left"},
    ),
    "units of one row": (5, 1, {"cell": "lbr_augru", "hidden": 470}),
}


def split_taken():
    """How the last threaded call was cut, as the first word of a name in THREADED."""
    if not (last := schedule.take_last_shared()):
        return None
    if last["members"] > 1:
        return "units"
    if last["directions"] == 1:
        return "rows"
    return "both" if last["groups"] > 1 else "directions"


@pytest.mark.parametrize("split", THREADED)
def test_the_thread_count_changes_nothing(isa, precision, split):
    steps, batch, keywords = THREADED[split]
    case = Case(**keywords)
    calls = [case.inputs(steps, batch, ragged=ragged) for ragged in (False, True)]
    rnnprim.set_num_threads(1)
    net = case.in_precision(precision)
    serial = [net(x, **given) for x, given in calls]
    for (x, given), expected in zip(calls, serial, strict=True):
        taken = set()
        for threads in 2, 3, 7:
            rnnprim.set_num_threads(threads)
            schedule.take_last_shared()
            assert same_bits(net(x, **given), expected), threads
            taken.add(split_taken())
        assert split.split()[0] in taken
    packed_by_seven = case.in_precision(precision)
    assert same_bits(packed_by_seven(calls[0][0], **calls[0][1]), serial[0])


def test_threads_share_a_network_but_not_their_streams(isa):
    case = Case("lstm", inputs=16, hidden=48, layers=2)
    net, x = case.net, case.uniform(8, 200, 16)

    def work(frames):
        stream = net.stream()
        return np.stack([stream.step(frame) for frame in frames]), net(frames)[0]

    with ThreadPoolExecutor(8) as pool:
        results = list(itertools.chain(*pool.map(work, x)))
    assert same_bits(results, [net(frames)[0] for frames in x for _ in range(2)])
