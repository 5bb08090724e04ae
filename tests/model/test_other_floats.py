"""float16 at a model's edges and inside it, and doubles that follow from shapes."""

import pickle

import numpy as np
import pytest
from onnx_models import assert_close, assert_matches, detector, detector_feeds, noise, parse
from onnxruntime.transformers.float16 import convert_float_to_float16

import rnnprim

each = pytest.mark.parametrize


def test_conversions_are_exact(isa):
    text = """(float16[N] h, float[M] x) => (float[N] wide, float16[M] narrow, float16[N] same) {
        wide = Cast<to = 1>(h)
        narrow = Cast<to = 10>(x)
        same = Identity(h)
    }"""
    model, h = rnnprim.Model(parse(text)), np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        x = np.concatenate([h.astype(np.float32) * factor for factor in (1, 1 + 2**-11, 1.0007)])
        for part in slice(None), slice(15000, 15003), slice(None, None, -77):
            got = model.run(None, {"h": h[part], "x": x[part]})
            wanted = h[part].astype(np.float32), x[part].astype(np.float16), h[part]
            for mine, want in zip(got, wanted, strict=True):
                np.testing.assert_array_equal(mine, want, strict=True)


@each("middle", ["Identity(h)", "Transpose(h)", "Relu(h)", "Mul(h, h)"])
def test_a_cast_rounds_where_onnx_runtime_rounds(middle):
    text = (
        f"(float[4] x) => (float[4] y) {{ h = Cast<to = 10>(x) g = {middle} y = Cast<to = 1>(g) }}"
    )
    assert_matches(parse(text), {"x": np.float32([1.0004, 1e-9, 2049, 3])}, tolerance=1e-7)


@each("keeps_types", [False, True])
def test_a_converted_file(keeps_types):
    proto = convert_float_to_float16(detector(), keep_io_types=keeps_types)
    dtype = np.float32 if keeps_types else np.float16
    calls = [{k: x.astype(dtype) for k, x in detector_feeds(rows).items()} for rows in (5, 6, 7)]
    model = assert_matches(proto, *calls, tolerance=3e-3)
    assert model._whole.plans_made == 1
    assert_close(
        pickle.loads(pickle.dumps(model)).run(None, calls[0]), model.run(None, calls[0]), 0
    )


def test_a_stream_carries_float16():
    model, feeds = rnnprim.Model(convert_float_to_float16(detector(2))), detector_feeds()
    stream, feeds["h"] = model.stream({"h": "next"}, gain=0.5), np.zeros((1, 2, 24))
    for _ in range(3):
        y, feeds["h"] = model.run(None, feeds)
        assert_close([*stream.step(x=feeds["x"]), stream.state["h"]], [y, feeds["h"]], 0)
    assert y.dtype == np.float16


def test_small_constants_are_computed_in_f32_too():
    text = """(float16[2] x) => (float16[2] y, float16[2] fixed) {
        square = Mul(c, c)
        fixed = Div(square, c)
        y = Add(x, fixed)
    }"""
    model = rnnprim.Model(parse(text, c=np.float16([300, 2])))
    assert_close(model.run(None, {"x": [1, 1]}), np.float16([[301, 3], [300, 2]]), 0)


@each("rounding", ["Floor", "Ceil"])
def test_doubles_that_follow_from_a_shape_are_exact_and_pin_nothing(rounding):
    text = f"""(float[T] x) => (float[M] y, float[T] waves) {{
        shape = Shape(x)
        length = Cast<to = 11>(shape)
        part = Mul(length, share)
        whole = {rounding}(part)
        end = Cast<to = 7>(whole)
        y = Slice(x, start, end)
        steps = Size(x)
        places = Range(zero, steps, one)
        times = Cast<to = 11>(places)
        angles = Mul(times, rate)
        sines = Sin(angles)
        waves = Cast<to = 1>(sines)
    }}"""
    proto = parse(text, share=0.7, start=[0], zero=0, one=1, rate=12345.6789)
    assert (
        assert_matches(proto, *({"x": noise(n)} for n in range(80, 181, 10)))._whole.plans_made == 1
    )


def test_doubles_that_other_operators_read_are_right_too():
    text = """(float[N, T] x) => (float[2] y) {
        shape = Shape(x)
        sizes = Cast<to = 11>(shape)
        sums = CumSum(sizes, zero)
        y = Cast<to = 1>(sums)
    }"""
    assert_matches(parse(text, zero=0), {"x": noise(2, 3)}, {"x": noise(4, 9)})


def test_a_file_that_computes_in_double_is_refused():
    with pytest.raises(ValueError, match="Cast to type double"):
        rnnprim.Model(
            parse("(float[2] x) => (float[2] y) { d = Cast<to = 11>(x) y = Cast<to = 1>(d) }")
        )
