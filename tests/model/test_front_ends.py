"""Fourier transforms, windows, resizing and the rarer functions."""

import itertools

import numpy as np
import pytest
from onnx_models import assert_close, assert_matches, noise, one_node, parse

import rnnprim

each = pytest.mark.parametrize


def complex_of(x):
    return x[..., 0] + 1j * (x[..., 1].astype(float) if x.shape[-1] == 2 else 0)


def parts_of(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


def dft(points, parts, attributes=""):
    return parse(f"(float[N, {points}, {parts}] x) => (float y) {{ y = DFT{attributes}(x) }}")


@each("points", [1, 2, 15, 400, 509, 521, 1024, 2 * 1031, 67 * 67, 48_000, 100_003])
@each("parts, inverse", [(1, 0), (2, 0), (2, 1)])
def test_a_transform_of_any_length(points, parts, inverse):
    x, function = noise(2, points, parts), np.fft.ifft if inverse else np.fft.fft
    got = rnnprim.Model(dft(points, parts, f"<inverse = {inverse}>")).run(None, {"x": x})
    assert_close(got, [parts_of(function(complex_of(x)))], 2e-6)


def test_one_plan_transforms_many_lengths():
    model = rnnprim.Model(dft("T", 1, "<onesided = 1>"))
    for points in range(600, 1000, 37):
        x = noise(3, points, 1)
        assert_close(model.run(None, {"x": x}), [parts_of(np.fft.rfft(x[..., 0]))], 2e-6)
    assert model._whole.plans_made == 1


@each("length", [5, 16, 23, 700])
def test_a_transform_pads_or_cuts_its_signal(length):
    x = noise(16, 3, 2)
    for attributes in {}, {"inverse": 1}:
        assert_matches(*one_node("DFT", x, np.int64(length), axis=0, **attributes), tolerance=3e-4)
    proto, feeds = one_node("DFT", x, np.int64(length), axis=0, inverse=1, onesided=1)
    want = np.fft.irfft(complex_of(x), length, 0)[..., None].astype(np.float32)
    assert_close(rnnprim.Model(proto).run(None, feeds), [want])


@each("points, hop", [(16, 16), (400, 160), (1024, 256)])
@each("parts, onesided", [(1, 1), (1, 0), (2, 0)])
def test_one_plan_makes_spectrograms_of_many_lengths(points, hop, parts, onesided):
    text = f"""(float[N, T, {parts}] x) => (float y) {{
        window = HannWindow(points)
        y = STFT<onesided = {onesided}>(x, hop, window)
    }}"""
    model = rnnprim.Model(parse(text, points=points, hop=hop))
    for samples in range(8 * points, 10 * points, points // 2 + 1):
        x = noise(3, samples, parts)
        frames = np.lib.stride_tricks.sliding_window_view(complex_of(x), points, 1)[:, ::hop]
        want = np.fft.fft(frames * np.hanning(points + 1)[:-1])
        want = parts_of(want[..., : points // 2 + 1] if onesided else want)
        assert_close(got := model.run(None, {"x": x}), [want], 2e-6)
    assert model._whole.plans_made == 1
    assert_close(model.run(None, {"x": x[1:2, :points]}), [got[0][1:2, :1]], 0)


def test_a_spectrogram_with_a_fed_window_or_with_none():
    text = """(float[2, T, 1] x, float[12] w) => (float y, float z) {
        y = STFT(x, hop, w, points)
        z = STFT(x, hop, "", points)
    }"""
    proto = parse(text, hop=5, points=12)
    ours = assert_matches(proto, {"x": noise(2, 40, 1), "w": noise(12)})
    with pytest.raises(ValueError, match="a frame of 12 does not fit a signal of 11"):
        ours.run(None, {"x": noise(2, 11, 1), "w": noise(12)})


@each("name", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@each("periodic", [0, 1])
def test_one_plan_makes_windows_of_many_sizes(name, periodic):
    proto, _ = one_node(name, np.array(2), periodic=periodic)
    calls = [{"x": np.array(size)} for size in (400, 511, 512)]
    assert assert_matches(proto, *calls)._whole.plans_made == 1


@each("sizes", [(80, 400, 16000, 0, 8000), (128, 512, 22050, 20, 7600), (8, 16, 8192, 0, 4096)])
def test_mel_filters(sizes):
    bands, *rest = *map(np.array, sizes[:3]), *np.float32(sizes[3:])
    assert_matches(*one_node("MelWeightMatrix", bands, *rest))


COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"]
COORDINATES += ["align_corners", "asymmetric"]
ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
FILTERS = [{"nearest_mode": rounding} for rounding in ROUNDINGS]
FILTERS += [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "linear", "antialias": 1}]
FILTERS += [{"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5}]
FILTERS += [{"mode": "cubic", "antialias": 1}]


@each("attributes", FILTERS, ids=str)
@each("coordinates", COORDINATES)
def test_resizing(coordinates, attributes):
    x, attributes = noise(2, 3, 9, 10), attributes | {"coordinate_transformation_mode": coordinates}
    targets = [(np.float32([1, 1, *scales]),) for scales in [(2, 3), (0.6, 1.7), (10 / 3, 0.7)]]
    targets += [(None, np.array([2, 3, *sizes])) for sizes in [(1, 20), (9, 4)]]
    for target in targets:
        assert_matches(*one_node("Resize", x, None, *target, opset=19, **attributes))


@each("mode", ["nearest", "linear", "cubic"])
def test_cropping_while_resizing(mode):
    region, sizes = np.float32([0, 0, 0.2, -0.3, 1, 1, 0.9, 1.2]), np.array([1, 2, 5, 13])
    attributes = {
        "coordinate_transformation_mode": "tf_crop_and_resize",
        "extrapolation_value": 7.0,
    }
    assert_matches(
        *one_node("Resize", noise(1, 2, 6, 7), region, None, sizes, mode=mode, **attributes)
    )


@each("mode", ["nearest", "linear"])
def test_resizing_in_old_opsets_and_of_bytes(mode):
    x, scales = noise(1, 2, 5, 6), np.float32([1, 1, 2, 1.5])
    assert_matches(*one_node("Upsample", x, opset=7, scales=scales.tolist(), mode=mode))
    assert_matches(*one_node("Upsample", x, scales, opset=9, mode=mode))
    assert_matches(*one_node("Resize", x, np.float32([1, 1, 0.6, 2]), opset=10, mode=mode))
    pixels = np.abs(60 * x).astype(np.uint8)
    assert_matches(*one_node("Resize", pixels, None, np.float32([1, 1, 2, 2]), mode=mode))


@each("mode", ["nearest", "linear"])
@each("target", ['"", fixed', '"", fed', '"", "", sizes'])
def test_one_plan_resizes_many_lengths(mode, target):
    text = f"""(float[1, 4, T] x, float[3] fed) => (float y) {{
        shape = Shape(x)
        sizes = Add(shape, more)
        y = Resize<mode = "{mode}">(x, {target})
    }}"""
    proto = parse(text, fixed=np.float32([1, 1, 2.5]), more=[0, 0, 11])
    calls = [
        {"x": noise(1, 4, n), "fed": np.float32([1, 1, 1.7 + n % 4])} for n in range(50, 90, 5)
    ]
    assert assert_matches(proto, *calls)._whole.plans_made == 1


@each("scales", [[1, 0], [1, np.nan], [1, -2], [2], [1, 1e30]])
def test_scales_that_make_no_sense_are_refused(scales):
    proto, feeds = one_node("Resize", noise(2, 3), None, np.float32(scales))
    with pytest.raises(ValueError, match="scale"):
        rnnprim.Model(proto).run(None, feeds)


@each(
    "operator, attributes",
    [
        ("DepthToSpace", {"blocksize": 2}),
        ("DepthToSpace", {"blocksize": 2, "mode": "CRD"}),
        ("SpaceToDepth", {"blocksize": 3}),
        ("Hardmax", {"axis": 2}),
        ("Hardmax", {"axis": 2, "opset": 11}),
        ("LRN", {"size": 3, "alpha": 0.5}),
        ("MeanVarianceNormalization", {"axes": [1, 3]}),
        ("GlobalLpPool", {"p": 3}),
        ("LpPool", {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [1, 0, 0, 1]}),
        ("Shrink", {"bias": 0.2}),
    ],
)
def test_one_plan_serves_pictures_of_many_widths(operator, attributes):
    proto, _ = one_node(operator, noise(2, 8, 6, 9), **attributes)
    for axis, size in zip(proto.graph.input[0].type.tensor_type.shape.dim, (2, 8, 6), strict=False):
        axis.dim_value = size
    calls = [{"x": noise(2, 8, 6, width)} for width in (30, 33, 39)]
    assert assert_matches(proto, *calls)._whole.plans_made == 1


@each("name", ["Tan", "Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"])
def test_composed_functions_are_accurate_everywhere(name):
    small = np.geomspace(1e-7, 1, 300)
    sizes = [0, 89.4, np.inf, np.nan, *np.geomspace(1e-30, 3e38, 3000), *(1 - small), *(1 + small)]
    x = np.float32([*sizes, *np.negative(sizes)])
    proto, feeds = one_node(name, x)
    with np.errstate(all="ignore"):
        want = getattr(np, name.replace("A", "arc").lower())(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(rnnprim.Model(proto).run(None, feeds)[0], want, 1e-6)


@each("dtype", [np.uint8, np.uint32, np.uint64])
def test_shifts_are_exact(dtype):
    x = np.array([[1], [77], [np.iinfo(dtype).max]], dtype)
    counts = np.arange(8 * x.itemsize, dtype=dtype)
    for direction, want in ("LEFT", x << counts), ("RIGHT", x >> counts):
        proto, feeds = one_node("BitShift", x, counts, direction=direction)
        assert_close(rnnprim.Model(proto).run(None, feeds), [want])


def test_erasing_from_a_sequence():
    text = """(float[T, 2] x, int64 place) => (float y) {
        rows = SplitToSequence(x)
        fewer = SequenceErase(rows, place)
        fewest = SequenceErase(fewer)
        y = ConcatFromSequence<axis = 0>(fewest)
    }"""
    cases = itertools.product([4, 7], [0, 2, -1])
    assert_matches(parse(text), *({"x": noise(n, 2), "place": np.array(k)} for n, k in cases))
