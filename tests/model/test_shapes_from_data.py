"""Shapes that depend on data need no plan for each value."""

import numpy as np
import pytest
from few_plans import STEPS, check
from onnx_models import noise

each = pytest.mark.parametrize
CHOICES = {
    "places": "found = NonZero(keep) places = Squeeze(found, at0) kept = Gather(x, places)",
    "compress": "kept = Compress<axis = 0>(x, keep)",
    "prefix": "ones = Cast<to = 7>(keep) end = ReduceSum(ones) kept = Slice(x, at0, end)",
    "range": """ones = Cast<to = 7>(keep) end = ReduceSum<keepdims = 0>(ones)
        places = Range(zero, end, one) kept = Gather(x, places)""",
    "best": "ones = Cast<to = 7>(keep) k = ReduceSum(ones) kept, at = TopK<axis = 0>(x, k)",
}


def masks(*lead):
    rng = np.random.default_rng(0)
    shares = [0.5, 0, 1, *rng.random(27)]
    return [
        {"x": noise(*lead, 20 + i, 4), "keep": rng.random((*lead, 20 + i)) < share}
        for i, share in enumerate(shares)
    ]


@each("choice", CHOICES)
def test_the_data_decides_how_many_rows_go_on(choice):
    text = f"""(float[T, 4] x, bool[T] keep) => (float[?, 6] y, float[6] sum, int64[2] size) {{
        {CHOICES[choice]}
        z = MatMul(kept, w) y = Tanh(z) sum = ReduceSum<keepdims = 0>(y, at0) size = Shape(y)
    }}"""
    check(text, masks(), 10)


@each("choice", CHOICES)
def test_the_data_decides_how_many_rows_each_step_has(choice):
    text = f"""(float[N, T, 4] x, bool[N, T] keep) => (float[N, 6] y) {{
        y = Scan(x, keep) <num_scan_inputs = 2,
            body = step (float[T, 4] rows, bool[T] wanted) => (float[6] sum) {{
            {CHOICES[choice].replace("(x", "(rows").replace("keep)", "wanted)")}
            z = MatMul(kept, w) t = Tanh(z) sum = ReduceSum<keepdims = 0>(t, at0)
        }}>
    }}"""
    check(text, masks(5), 14)


def test_durations_decide_the_length_that_a_recurrent_node_reads():
    text = """(float[T, 1, 4] x, int64[T] durations) => (y) {
        ends = CumSum(durations, zero) total = ReduceMax<keepdims = 0>(ends)
        times = Range(zero, total, one) column = Unsqueeze(times, at1)
        past = GreaterOrEqual(column, ends) ones = Cast<to = 7>(past)
        places = ReduceSum<keepdims = 0>(ones, at1) frames = Gather(x, places)
        y = RNN<hidden_size = 6>(frames, rw, rr)
    }"""
    rng = np.random.default_rng(0)
    calls = [{"x": noise(n, 1, 4), "durations": rng.integers(1, 5, n)} for n in STEPS]
    check(text, calls, 10, rw=noise(1, 6, 4), rr=noise(1, 6, 6, scale=0.3))


@each("dtype", ["float", "int64", "uint8", "bool"])
@each("shape", [(), (0,), (7,), (3, 0), (2, 3, 37)])
def test_the_places_of_what_is_not_zero(dtype, shape):
    pool = {"float": np.float32([0, -0.0, np.nan, 1e-45]), "int64": [0, 2**32], "uint8": [0, 128]}
    some = np.asarray(pool.get(dtype, [0, 1]), dtype.replace("float", "float32"))
    sizes = f"[{', '.join('?' * len(shape))}]" if shape else ""
    calls = [{"x": np.random.default_rng(seed).choice(some, shape)} for seed in range(4)]
    check(f"({dtype}{sizes} x) => (y) {{ y = NonZero(x) }}", calls)


@each("axis", ["", "<axis = 0>", "<axis = -1>"])
@each("length", [0, 2, 3])
def test_compress_takes_a_short_mask_and_flattens_without_an_axis(axis, length):
    text = f"(float[3, 5] x, bool[?] keep) => (y) {{ y = Compress{axis}(x, keep) }}"
    check(text, [{"x": noise(3, 5), "keep": noise(length, seed=seed) > 0} for seed in range(4)])
