"""If, Loop and Scan."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from onnx_models import assert_matches, noise, parse

import rnnprim

each = pytest.mark.parametrize
CELL = {"w": noise(4, 6, scale=0.5), "r": noise(6, 6, scale=0.5)}
STEP = "a = MatMul(item, w) b = MatMul(h, r) z = Add(a, b) new = Tanh(z) out = Neg(new)"


def test_if_follows_the_values_of_each_call():
    text = """(float[N] x) => (float[?] y) {
        total = ReduceSum<keepdims = 0>(x)
        positive = Greater(total, zero)
        y = If(positive) <then_branch = yes () => (float[?] a) { a = Concat<axis = 0>(x, x) },
                          else_branch = no () => (float[?] b) { b = Neg(x) }>
    }"""
    feeds = [{"x": np.float32([sign, 2 * sign])} for sign in (1, -1, 2, -3)]
    assert_matches(parse(text, zero=np.float32(0)), *feeds)


def test_a_branch_that_is_not_taken_may_be_wrong():
    text = """(float[N] x, bool flag) => (float[?] y) {
        y = If(flag) <then_branch = yes () => (float[?] a) { a = Neg(x) },
                      else_branch = no () => (float[?] b) { b = Reshape(table, shape) }>
    }"""
    model = rnnprim.Model(parse(text, table=noise(3), shape=[7]))
    assert model.run(None, {"x": np.float32([2]), "flag": np.array(True)})[0] == -2
    with pytest.raises(ValueError, match=r"node 'b' \(Reshape\)"):
        model.run(None, {"x": np.float32([2]), "flag": np.array(False)})


@each("options", ["", ", scan_input_directions = [1], scan_output_directions = [1]",
                  ", scan_output_axes = [-1], scan_input_directions = [1]"])  # fmt: skip
def test_scan_runs_a_cell(isa, options):
    text = f"""(float[N, T, 4] x, float[N, 6] first) => (float[N, 6] last, float[?, ?, ?] y) {{
        last, y = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1] {options},
            body = cell (float[N, 6] h, float[N, 4] item) => (float[N, 6] new, float[N, 6] out) {{
                {STEP}
            }}>
    }}"""
    feeds = [{"x": noise(3, steps, 4), "first": noise(3, 6)} for steps in (1, 7, 700)]
    assert_matches(parse(text, **CELL), *feeds)


def loop(body, count="count", going="true", state="float[N, 6]", **constants):
    text = f"""(float[T, N, 4] x, float[N, 6] first, int64 count)
        => ({state} last, float[?, ?, ?] y) {{
        last, y = Loop({count}, {going}, first) <body = cell (int64 i, bool go, {state} h)
            => (bool more, {state} new, float[?, ?] out) {{ {body} }}>
    }}"""
    return parse(text, **CELL, true=True, **constants)


def loop_feeds(*counts):
    return [{"x": noise(9, 2, 4), "first": noise(2, 6), "count": np.array(n)} for n in counts]


def test_a_counted_loop_is_native_and_checks_its_indices(isa):
    proto = loop(f"item = Gather(x, i) {STEP} more = Identity(go)")
    model = assert_matches(proto, *loop_feeds(9, 1, 4, 0))
    with pytest.raises(ValueError, match=r"index.* is 9; expected -9 to 8"):
        model.run(None, *loop_feeds(10))


@each("count", ["count", '""', "most"])
def test_a_loop_ends_when_its_state_says_so(count):
    body = """new = Add(h, h) turn = Cast<to = 1>(i) out = Sub(new, turn)
              size = ReduceL1<keepdims = 0>(new) more = Less(size, limit)"""
    proto = loop(body, count, limit=np.float32(900), most=2**31 - 1)
    feeds = loop_feeds(3, 50, 50)
    feeds[2]["first"] /= 64
    assert_matches(proto, *feeds)


def test_a_loop_whose_state_picks_a_branch():
    body = """item = Gather(x, i) a = MatMul(item, w) total = ReduceSum<keepdims = 0>(h)
        high = Greater(total, zero) more = Identity(go) out = Identity(a)
        new = If(high) <then_branch = yes () => (float[N, 6] p) { p = Sub(a, h) },
                        else_branch = no () => (float[N, 6] q) { q = Add(a, h) }>"""
    assert_matches(loop(body, zero=np.float32(0)), *loop_feeds(9))


@each(
    "body",
    [
        "out = Gather(x, i) row = MatMul(out, w) new = Concat<axis = 0>(h, row)",
        """start = Unsqueeze(i, zero) end = Add(start, one) part = Slice(x, start, end)
           item = Squeeze(part, zero) """
        + STEP,
    ],
)
def test_a_loop_whose_shapes_depend_on_the_step(body):
    proto = loop(f"{body} more = Identity(go)", state="float[?, 6]", zero=[0], one=[1])
    assert_matches(proto, *loop_feeds(5, 2))


def test_a_loop_fills_a_sequence():
    text = """(float[T, 4] x, int64 count) => (float[?, 4] y) {
        rows = SplitToSequence<keepdims = 0>(x)
        empty = SequenceEmpty()
        full = Loop(count, true, empty) <body = step (int64 i, bool go, seq(float[4]) old)
            => (bool more, seq(float[4]) new) {
            row = SequenceAt(rows, i) out = Tanh(row) new = SequenceInsert(old, out)
            more = Identity(go)
        }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(full)
    }"""
    assert_matches(parse(text, true=True), {"x": noise(5, 4), "count": np.array(4)})


def test_a_value_cannot_grow_past_the_limit():
    proto = loop("out = Neg(first) new = Concat<axis = 0>(h, first) more = Identity(go)")
    with pytest.raises(ValueError, match="past the limit"):
        rnnprim.Model(proto).run(None, *loop_feeds(10**10))


@pytest.mark.posix
def test_a_signal_stops_a_loop_that_never_ends(tmp_path):
    text = """(float[4] x) => (float[4] y) {
        y = Loop("", true, x) <body = step (int64 i, bool go, float[4] h)
            => (bool more, float[4] new) { new = Tanh(h) more = Identity(go) }>
    }"""
    rnnprim.Model(parse(text, true=True)).save(tmp_path / "endless")
    script = """if True:
        import signal, sys, numpy as np, rnnprim
        model = rnnprim.Model(sys.argv[1])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        model.run(None, {"x": np.ones(4)})
    """
    command = [sys.executable, "-c", script, tmp_path / "endless"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "KeyboardInterrupt" in result.stderr
    assert result.returncode == -signal.SIGINT
