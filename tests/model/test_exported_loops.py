"""Loops, branches and sequences as exporters write them."""

import itertools

import numpy as np
import pytest
from cases import same_bits
from few_plans import CONSTANTS, STEPS, check
from onnx_models import assert_close, noise, parse

import rnnprim

each = pytest.mark.parametrize
CELL = "a = MatMul(item, w) b = MatMul(h, r) z = Add(a, b) new = Tanh(z)"
LENGTH = "shape = Shape(x) length = Gather(shape, zero)"


def sequences(steps=STEPS):
    return [{"x": noise(count, 3, 4), "first": noise(3, 6)} for count in steps]


def counts(steps=STEPS):
    return [{"x": noise(4), "n": count} for count in steps]


# Counted loops

KERAS = f"""(float[T, N, 4] x, float[N, 6] first) => (float[N, 6] last, float[T, N, 6] y) {{
    {LENGTH}
    limit = Cast<to = 6>(length)
    begun = Less(time0, limit)
    magnitude = ReduceL1(x, at2)
    mask = Greater(magnitude, level)
    end, last, limit1, w1, r1, x1, y = Loop(%s, begun, time0, first, limit, w, r, x) <body = step (
        int64 i, bool go, int32 time, float[N, 6] h, int32 bound, float[4, 6] kernel,
        float[6, 6] recurrent, float[T, N, 4] all
    ) => (bool more, int32 later, float[N, 6] new, int32 bound2, float[4, 6] kernel2,
          float[6, 6] recurrent2, float[T, N, 4] all2, float[N, 6] out) {{
        item = Gather(all, time) live = Gather(mask, time)
        a = MatMul(item, kernel) b = MatMul(h, recurrent) z = Add(a, b) fresh = Tanh(z)
        new = Where(live, fresh, h) out = Identity(new)
        later = Add(time, tick)
        bound2 = Identity(bound) kernel2 = Identity(kernel)
        recurrent2 = Identity(recurrent) all2 = Identity(all)
        %s
    }}>
}}"""
KERAS_CONSTANTS = {"time0": np.int32(0), "tick": np.int32(1), "at2": [2], "level": np.float32(2)}


@each("count", ["most", "length", '""'])
@each(
    "condition",
    [
        "more = Less(later, bound2)",
        "more = Greater(bound, later)",
        "past = GreaterOrEqual(later, bound) more = Not(past)",
        "j = Add(i, one) p = Less(j, length) q = Less(later, bound) more = And(p, q)",
        "p = Cast<to = 1>(later) q = Cast<to = 1>(bound) more = Less(p, q)",
    ],
)
def test_a_while_loop_that_carries_its_weights_and_its_own_counter(count, condition):
    check(KERAS % (count, condition), sequences(), **KERAS_CONSTANTS)


def test_a_while_loop_has_the_bits_of_the_counted_one_and_keeps_rows_apart(isa):
    calls = sequences([40])
    counted = check(KERAS % ("length", "more = Identity(go)"), calls, **KERAS_CONSTANTS)
    model = check(KERAS % ("most", "more = Less(later, bound)"), calls, **KERAS_CONSTANTS)
    last, y = model.run(None, feeds := calls[0])
    assert same_bits([last, y], counted.run(None, feeds))
    row = {"x": feeds["x"][:, 1:2], "first": feeds["first"][1:2]}
    assert same_bits(model.run(None, row), [last[1:2], y[:, 1:2]])


@each(
    "stride, condition",
    [
        (1, "more = Less(later, n)"),
        (1, "more = Less(time, n)"),
        (1, "more = LessOrEqual(later, n)"),
        (1, "more = Less(i, n)"),
        (1, "same = Equal(later, n) more = Not(same)"),
        (1, "p = Less(later, n) more = And(p, go)"),
        (1, "p = Less(later, n) q = Less(i, two) more = Or(p, q)"),
        (1, "left = Sub(n, i) more = Less(later, left)"),
        (3, "more = Less(later, n)"),
        (0, "more = Less(later, n)"),
        (-2, "more = Greater(later, n)"),
        (-2, "more = Less(later, n)"),
        (2**62, "more = Greater(later, n)"),
    ],
)
def test_a_counter_ends_a_loop_at_the_very_step(stride, condition):
    text = f"""(int64 start, int64 n, int64 cap, bool begun) => (int64 end, int64[?] times) {{
        end, times = Loop(cap, begun, start) <body = step (int64 i, bool go, int64 time)
            => (bool more, int64 later, int64 out) {{
            later = Add(time, stride) out = Identity(time) {condition}
        }}>
    }}"""
    cases = [(0, 7, 50), (2, 9, 4), (5, 5, 50), (9, 2, 50), (-4, 1, 50), (0, 1, 1), (3, -8, 50)]
    calls = [{"start": start, "n": n, "cap": cap, "begun": True} for start, n, cap in cases]
    check(text, [*calls, calls[0] | {"begun": False}, calls[0] | {"cap": -1}], 8, stride=stride)


def test_states_that_change_places_are_not_constants():
    text = """(float[4] x, int64 n) => (float[4] p, float[4] q, float[4] s) {
        minus = Neg(x)
        p, q, s = Loop(n, yes, x, minus, x) <body = step (int64 i, bool go, float[4] a, float[4] b,
            float[4] c) => (bool more, float[4] a2, float[4] b2, float[4] c2) {
            more = Identity(go) a2 = Identity(b) b2 = Identity(a) c2 = Identity(minus)
        }>
    }"""
    check(text, counts([*STEPS, 0]))


@each("counter", ["int64", "int64[1]"])
@each("flag", ["bool", "bool[1]"])
def test_the_counter_and_the_condition_may_be_vectors_of_one(counter, flag):
    text = f"""(float[T, 4] x, {counter} n, {flag} begun) => (y, places, flags) {{
        y, places, flags = Loop(n, begun) <body = step ({counter} i, {flag} go)
            => ({flag} more, row, place, seen) {{
            more = Identity(go) row = Gather(x, i) place = Mul(i, two) seen = Not(go)
        }}>
    }}"""
    ones = [(1,) * ("[" in name) for name in (counter, flag)]
    calls = [
        {"x": noise(130, 4), "n": np.full(ones[0], n), "begun": np.full(ones[1], True)}
        for n in STEPS
    ]
    check(text, calls)


@each("state", ["new = Neg(h)", "new = Concat<axis = 0>(h, x)"])
@each("count, begun", [(0, True), (-3, True), (5, False)])
def test_a_loop_that_never_starts_gives_empty_outputs_of_the_declared_form(state, count, begun):
    text = f"""(float[4] x, int64 n, bool begun) => (last, rows, places) {{
        last, rows, places = Loop(n, begun, x) <body = step (int64 i, bool go, float[?] h)
            => (bool more, float[?] new, float[1, 4] row, int64 place) {{
            more = Identity(go) {state} row = Unsqueeze(x, at0) place = Identity(i)
        }}>
    }}"""
    empty, full = ({"x": noise(4), "n": n, "begun": go} for n, go in [(count, begun), (3, True)])
    check(text, [empty, full, empty])


def test_the_body_of_a_loop_that_never_starts_cannot_fail():
    text = f"""(float[T, 3, 4] x, float[3, 6] first) => (float[3, 6] last) {{
        {LENGTH}
        last = Loop(length, yes, first) <body = step (int64 i, bool go, float[3, 6] h)
            => (bool more, float[3, 6] new) {{ more = Identity(go) item = Gather(x, zero) {CELL} }}>
    }}"""
    check(text, sequences([0, 4, 0, 1]))


@each("inner", ["two", "i", "length"])
def test_nested_loops(inner):
    text = f"""(float[T, 3, 4] x, float[3, 6] first) => (float[3, 6] last, float[T, 3, 6] y) {{
        {LENGTH}
        last, y = Loop(length, yes, first) <body = outer (int64 i, bool go, float[3, 6] old)
            => (bool more, float[3, 6] pondered, float[3, 6] out) {{
            more = Identity(go)
            pondered = Loop({inner}, yes, old) <body = inner (int64 j, bool on, float[3, 6] h)
                => (bool again, float[3, 6] new) {{
                again = Identity(on) place = Sub(i, j) item = Gather(x, place) {CELL}
            }}>
            out = Neg(pondered)
        }}>
    }}"""
    check(text, sequences())


def test_a_loop_slices_windows_and_writes_them_into_a_buffer():
    text = f"""(float[T, 3, 4] x, float[3, 6] first) => (float[T, 3, 4] y, float[3, 6] last) {{
        {LENGTH}
        blank = ConstantOfShape(shape)
        y, last = Loop(length, yes, blank, first) <body = step (int64 i, bool go,
            float[T, 3, 4] old, float[3, 6] h)
            => (bool more, float[T, 3, 4] all, float[3, 6] new) {{
            more = Identity(go)
            start = Unsqueeze(i, at0) end = Add(start, two) window = Slice(x, start, end)
            mean = ReduceMean(window, at0) item = Squeeze(mean, at0) {CELL}
            place = Unsqueeze(start, at0) all = ScatterND(old, place, mean)
        }}>
    }}"""
    check(text, sequences())


# Values that grow


@each(
    "growth",
    [
        "new = Concat<axis = 0>(old, row)",
        "new = Concat<axis = 0>(row, old)",
        "new = Concat<axis = 0>(old, row, row)",
        "faded = Mul(old, half) new = Concat<axis = 0>(faded, row)",
        "all = Concat<axis = 0>(old, row) new = Slice(all, back, far)",
        "part = Slice(old, at0, at1) new = Concat<axis = 0>(old, part, row)",
    ],
)
@each("rows", [0, 2])
def test_a_carried_value_grows(growth, rows):
    text = f"""(float[4] x, int64 n) => (float[?, 4] y) {{
        y = Loop(n, yes, begun) <body = step (int64 i, bool go, float[?, 4] old)
            => (bool more, float[?, 4] new) {{
            more = Identity(go) time = Cast<to = 1>(i) item = Add(x, time)
            row = Unsqueeze(item, at0) {growth}
        }}>
    }}"""
    check(text, counts([*STEPS, 0]), 12, begun=noise(rows, 4), back=[-5], far=[2**63 - 1])


def test_a_decoder_attends_to_all_that_it_has_made():
    text = """(float[1, 4] x, int64 n) => (float[4, ?] keys, float[?, 1, 4] y) {
        begun = Transpose(x)
        last, keys, y = Loop(n, yes, x, begun) <body = step (int64 i, bool go, float[1, 4] query,
            float[4, ?] old) => (bool more, float[1, 4] next, float[4, ?] new, float[1, 4] out) {
            more = Identity(go) scores = MatMul(query, old) weights = Softmax(scores)
            read = Gemm<transB = 1>(weights, old) mixed = Gemm(read, u, x) next = Tanh(mixed)
            key = Transpose(next) new = Concat<axis = 1>(old, key) out = Neg(next)
        }>
    }"""
    check(text, [{"x": noise(1, 4), "n": n} for n in STEPS], 12, u=noise(4, 4, scale=0.4))


def test_a_carried_value_shrinks_until_it_is_empty():
    text = """(float[T] x) => (float[?] rest, float[?] sums) {
        rest, sums = Loop("", yes, x) <body = step (int64 i, bool go, float[?] old)
            => (bool more, float[?] new, float sum) {
            sum = ReduceSum<keepdims = 0>(old) new = Slice(old, three, far)
            left = Size(new) more = Greater(left, zero)
        }>
    }"""
    check(text, [{"x": noise(n)} for n in STEPS], 12, three=[3], far=[2**63 - 1])


def test_a_state_takes_its_shape_at_the_first_step():
    text = f"""(float[T, 3, 4] x) => (last) {{
        {LENGTH}
        last = Loop(length, yes, nought) <body = step (int64 i, bool go, old) => (bool more, new) {{
            more = Identity(go) item = Gather(x, i) new = Add(old, item)
        }}>
    }}"""
    check(text, [{"x": noise(n, 3, 4)} for n in [*STEPS, 0]])


def test_outputs_that_change_shape_cannot_be_stacked():
    text = """(float[4] x, int64 n) => (y) {
        y = Loop(n, yes) <body = step (int64 i, bool go) => (bool more, float[?] part) {
            more = Identity(go) end = Add(at1, i) part = Slice(x, at0, end)
        }>
    }"""
    model = check(text, counts([1]))
    with pytest.raises(ValueError, match="shape"):
        model.run(None, {"x": noise(4), "n": np.array(3)})


# Sequences

FILLING = """(float[4] x, float level, int64 n) => (float[?] y, int64 count, float[?] newest) {
    begun = SequenceConstruct(x)
    last, made = Loop(n, yes, nought, begun) <body = step (int64 i, bool go, float old,
        seq(float[?]) items) => (bool more, float new, seq(float[?]) longer) {
        new = Add(old, half) more = Less(new, level) %s
    }>
    y = ConcatFromSequence<axis = 0>(made)
    count = SequenceLength(made)
    newest = SequenceAt(made, back)
}"""
APPEND = " longer = SequenceInsert(items, item)"
FILLINGS = {
    "alike": "item = Mul(x, new)" + APPEND,
    "ragged": "rest = Mod(i, three) end = Add(at0, rest) item = Slice(x, at0, end)" + APPEND,
    "from the last": "before = SequenceAt(items, back) item = Tanh(before)" + APPEND,
    "from the middle": "j = Div(i, two) before = SequenceAt(items, j) item = Neg(before)" + APPEND,
    "by its length": "m = SequenceLength(items) f = Cast<to = 1>(m) item = Mul(x, f)" + APPEND,
    "from all": """all = ConcatFromSequence<axis = 0, new_axis = 1>(items)
        mean = ReduceMean<keepdims = 0>(all, at0) item = Add(mean, new)""" + APPEND,
    "in front": "item = Mul(x, new) longer = SequenceInsert(items, item, zero)",
    "twice": """item = Mul(x, new) some = SequenceInsert(items, x)
        longer = SequenceInsert(some, item)""",
    "now and then": """item = Mul(x, new) rest = Mod(i, three) keep = Equal(rest, one)
        longer = If(keep) <
            then_branch = a () => (seq(float[?]) p) { p = SequenceInsert(items, item) },
            else_branch = b () => (seq(float[?]) q) { q = Identity(items) }>""",
}  # fmt: skip


def stops(steps):
    return [{"x": noise(4), "level": np.float32(n / 2), "n": 2**31 - 1} for n in steps]


@each("filling", FILLINGS)
def test_a_sequence_fills_until_the_data_stops_it(filling):
    calls = [*stops(STEPS), *(stops([9])[0] | {"n": n} for n in (4, 0))]
    check(FILLING % FILLINGS[filling], calls, 12, back=-1, three=3)


@each("filling", ["alike", pytest.param("from the last", marks=pytest.mark.slow)])
def test_a_sequence_may_have_more_items_than_a_plan_could_have_steps(filling):
    """ONNX Runtime would copy the sequence at each step."""
    model = rnnprim.Model(parse(FILLING % FILLINGS[filling], 18, **CONSTANTS, back=-1))
    feeds = {name: np.asarray(x) for name, x in stops([110_000])[0].items()}
    y, count, newest = model.run(None, feeds)
    assert count == 110_001 and y.shape == (4 * count,)
    assert same_bits([y[:4], y[-4:]], [feeds["x"], newest])


@each("split", ["<keepdims = 0>(x)", "<keepdims = 0>(x, one)"])
def test_a_loop_over_unbound_steps_appends_its_states(split):
    text = f"""(float[T, 3, 4] x, float[3, 6] first) => (float[3, T, 6] y) {{
        steps = SplitToSequence{split} length = SequenceLength(steps) none = SequenceEmpty()
        last, made = Loop(length, yes, first, none) <body = step (int64 i, bool go, float[3, 6] h,
            seq(float[3, 6]) old) => (bool more, float[3, 6] new, seq(float[3, 6]) longer) {{
            more = Identity(go) item = SequenceAt(steps, i) {CELL} longer = SequenceInsert(old, new)
        }}>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(made)
    }}"""
    check(text, sequences())


@each("split, keepdims", [*itertools.product(["", ", one", ", parts"], [0, 1]), (", two", 1)])
def test_the_parts_of_a_split_have_onnx_runtimes_shapes(split, keepdims):
    text = f"""(float[3, T] x, int64 place) => (part, int64 count, whole) {{
        items = SplitToSequence<axis = -1, keepdims = {keepdims}>(x{split})
        part = SequenceAt(items, place) count = SequenceLength(items)
        whole = ConcatFromSequence<axis = -1>(items)
    }}"""
    check(text, [{"x": noise(3, 5), "place": place} for place in (0, -1, 1)], parts=[1, 0, 4])


@each("place", [3, -4])
def test_a_place_outside_a_sequence_raises(place):
    text = """(float[T, 4] x, int64 place) => (y) {
        items = SplitToSequence(x) y = SequenceAt(items, place)
    }"""
    model = check(text, [{"x": noise(3, 4), "place": 2}])
    with pytest.raises(ValueError, match=str(place)):
        model.run(None, {"x": noise(3, 4), "place": np.array(place)})


# Branches


@each(
    "risk",
    [
        "p = Gather(x, i)",
        "left = Sub(length, i) share = Div(i, left) j = Min(share, zero) p = Gather(x, j)",
        "start = Add(at0, i) end = Add(at1, i) part = Slice(x, start, end) p = Squeeze(part, at0)",
        "items = SplitToSequence<keepdims = 0>(x) p = SequenceAt(items, i)",
    ],
)
def test_a_branch_in_a_loop_runs_only_while_it_is_safe(risk):
    text = f"""(float[T, 3, 4] x, float[3, 6] first) => (float[3, 6] last) {{
        {LENGTH} count = Add(length, two)
        last = Loop(count, yes, first) <body = step (int64 i, bool go, float[3, 6] h)
            => (bool more, float[3, 6] new) {{
            more = Identity(go) inside = Less(i, length)
            item = If(inside) <then_branch = fed () => (float[3, 4] p) {{ {risk} }},
                else_branch = free () => (float[3, 4] q) {{ q = Gemm<transB = 1>(h, w) }}>
            {CELL}
        }}>
    }}"""
    check(text, sequences([*STEPS, 0]), 8)


def test_a_branch_that_can_never_run_fails_only_when_it_is_taken():
    text = """(float[4] x, int64 n) => (float[4] y) {
        y = Loop(n, yes, x) <body = step (int64 i, bool go, float[4] h) => (bool more, new) {
            more = Identity(go) early = Less(i, limit)
            new = If(early) <then_branch = a () => (p) { p = Tanh(h) },
                             else_branch = b () => (q) { q = Reshape(h, wrong) }>
        }>
    }"""
    model = check(text, counts([3, 9, 1]), limit=9, wrong=[3])
    with pytest.raises(ValueError, match="Reshape"):
        model.run(None, {"x": noise(4), "n": np.array(10)})
    assert_close(model.run(None, {"x": noise(4), "n": np.array(1)}), [np.tanh(noise(4))])


def test_an_endless_loop_in_a_branch_that_is_not_taken():
    text = """(float[4] x, int64 n) => (float[4] y) {
        y = Loop(n, yes, x) <body = step (int64 i, bool go, float[4] h) => (bool more, new) {
            more = Identity(go) size = ReduceL1<keepdims = 0>(h) never = Less(size, nought)
            new = If(never) <else_branch = a () => (p) { p = Tanh(h) }, then_branch = b () => (q) {
                q = Loop(most, yes, h) <body = spin (int64 j, bool on, float[4] g)
                    => (bool again, float[4] k) { again = Identity(on) k = Neg(g) }>
            }>
        }>
    }"""
    check(text, counts())


def test_the_branches_in_a_loop_give_different_shapes():
    text = """(float[T, 4] x) => (float[T] y) {
        y = Scan(x) <num_scan_inputs = 1, body = step (float[4] item) => (float out) {
            sum = ReduceSum<keepdims = 0>(item) high = Greater(sum, nought)
            part = If(high) <then_branch = a () => (float[?] p) { p = MatMul(item, w) },
                             else_branch = b () => (float[?] q) { q = Slice(item, at0, at1) }>
            out = ReduceMean<keepdims = 0>(part)
        }>
    }"""
    check(text, [{"x": noise(n, 4)} for n in STEPS], 10)


def test_a_branch_holds_a_recurrent_node_that_skips_silence():
    text = """(float[T, 1, 1, 4] x, float[1, 1, 6] first) => (float[1, 1, 6] last) {
        last = Scan(first, x) <num_scan_inputs = 1,
            body = step (float[1, 1, 6] h, float[1, 1, 4] item) => (float[1, 1, 6] new) {
            sum = ReduceSum<keepdims = 0>(item) loud = Greater(sum, nought)
            new = If(loud) <else_branch = b () => (float[1, 1, 6] q) { q = Identity(h) },
                then_branch = a () => (float[1, 1, 6] p) {
                    all, p = GRU<hidden_size = 6>(item, gw, gr, bias, lengths, h)
                }>
        }>
    }"""
    weights = {"gw": noise(1, 18, 4), "gr": noise(1, 18, 6, scale=0.3), "bias": noise(1, 36)}
    calls = [{"x": noise(n, 1, 1, 4), "first": noise(1, 1, 6)} for n in STEPS]
    check(text, calls, **weights, lengths=np.int32([1]))
