"""Convolutions that take a way of their own: mirrored filters, tiles, and the depthwise step."""

import numpy as np
import pytest
from cases import same_bits
from onnx_models import assert_close, assert_matches, noise, one_node, parse

import rnnprim
from rnnprim._graph import products

each = pytest.mark.parametrize


def steps(model, feeds):
    return " ".join(row.step for row in rnnprim.Model(model).profile(feeds))


def run(x, *constants, **attributes):
    model, feeds = one_node("Conv", x, *constants, **attributes)
    return rnnprim.Model(model).run(None, feeds)[0]


def check(x, *constants, sign, **attributes):
    """`sign` is a part of a step's name. A row must keep its bits when it is alone."""
    model, feeds = one_node("Conv", x, *constants, **attributes)
    assert_matches(model, feeds)
    assert sign in steps(model, feeds)
    assert same_bits(run(x, *constants, **attributes)[-1:], run(x[-1:], *constants, **attributes))


def fourier(size):
    window = np.hanning(size + 1)[:-1]
    basis = np.fft.rfft(np.eye(size)).T * window
    return np.concatenate([basis.real, basis.imag])[:, None].astype(np.float32)


def linear_phase(taps, evens, odds):
    w = noise(evens + odds, 1, taps)
    return w + np.repeat(np.float32([1, -1]), [evens, odds])[:, None, None] * w[..., ::-1]


@each("rows, length", [(2, 200), (3, 9001), (1100, 100)])  # the last two go in chunks
@each(
    "w", [fourier(64), linear_phase(63, 20, 13), linear_phase(64, 33, 0), linear_phase(63, 0, 40)]
)
def test_mirrored_taps_share_a_multiplication(w, rows, length, isa):
    check(noise(rows, 1, length), w, noise(len(w)), sign="by (32, ", strides=[7], pads=[5, 9])


def test_mirrored_taps_may_be_dilated():
    check(noise(2, 1, 300), fourier(64), sign="by (32, ", dilations=[3])


@each("damage", ["tap", "first", "order", "infinity"])
def test_filters_that_are_not_quite_mirrored_keep_all_their_taps(damage):
    w = fourier(64)
    if damage == "order":
        w = w[::-1].copy()
    else:
        w[40, 0, 0 if damage == "first" else 9] += np.inf if damage == "infinity" else 1e-6
    assert "by (64, 66)" in steps(*one_node("Conv", noise(1, 1, 200), w))


@each("precision, bound", [("bf16", 1e-2), ("int16", 1e-3)])
def test_mirrored_filters_take_any_precision(precision, bound):
    model, feeds = one_node("Conv", noise(1, 1, 500), fourier(64), strides=[16])
    (exact,), (got,) = (rnnprim.Model(model).astype(p).run(None, feeds) for p in ("f32", precision))
    assert 1e-6 < np.linalg.norm(got - exact) / np.linalg.norm(exact) < bound


@each("sizes", [(6, 8), (7, 9), (2, 25), (13, 4), (24,), (31,)])
@each("has_bias", [False, True])
def test_three_taps_go_in_tiles_of_two_outputs(sizes, has_bias, isa):
    rank = len(sizes)
    channels = 17 if rank == 2 else 65
    w, bias = noise(channels + 2, channels, *[3] * rank), noise(channels + 2) if has_bias else None
    check(noise(3, channels, *sizes), w, bias, sign="tiles", pads=[1] * (2 * rank))


@each(
    "sizes, attributes",
    [
        ((21, 9), {"dilations": [2, 1], "pads": [1, 1, 1, 1]}),
        ((14, 17), {"dilations": [3, 2], "pads": [0, 4, 5, 1]}),
        ((9, 10), {"auto_pad": "SAME_LOWER"}),
        ((203, 30), {"dilations": [2, 1], "pads": [2, 1, 2, 1]}),  # in blocks
        ((77,), {"dilations": [4], "pads": [4, 4]}),
        ((3001,), {"pads": [0, 2]}),
    ],
)
def test_tiles_take_any_dilation_and_any_padding_of_the_ends(sizes, attributes):
    rank = len(sizes)
    channels = 16 if rank == 2 else 64
    x, w = noise(2, channels, *sizes), noise(24 * 3 ** (2 - rank), channels, *[3] * rank)
    check(x, w, noise(len(w)), sign="tiles", **attributes)


def test_tiles_in_blocks_need_few_plans_and_mend_an_infinity():
    w = noise(16, 16, 3, 3)
    proto, _ = one_node("Conv", noise(1, 16, 8, 8), w, pads=[1] * 4)
    model = rnnprim.Model(proto)
    for height in range(300, 340):
        x = noise(1, 16, height, 40)
        assert same_bits(model.run(None, {"x": x})[0], run(x, w, pads=[1] * 4))
    assert model._whole.plans_made <= 3
    x[0, 3, 200, 20] = np.inf
    (y,) = model.run(None, {"x": x})
    assert np.isinf(y[..., 199:202, 19:22]).all() and np.isfinite(y).sum() == y.size - 16 * 9


@each("row, column", [(3, 3), (4, 4), (0, 7)])
def test_a_nan_in_a_tile_reaches_only_the_windows_that_hold_it(row, column):
    x = noise(1, 16, 8, 8)
    x[0, 5, row, column] = np.nan
    rows, columns = np.indices((8, 8))
    expected = (abs(rows - row) < 2) & (abs(columns - column) < 2)
    assert (np.isnan(run(x, noise(16, 16, 3, 3), pads=[1] * 4)) == expected).all()


@each("channels, group", [(64, 1), (64, 64)])
def test_a_causal_convolution_has_the_same_bits_however_its_steps_are_cut(channels, group):
    x, w = noise(1, channels, 101), noise(channels, channels // group, 3)
    whole = run(x, w, group=group)
    assert same_bits(run(x[..., 1:], w, group=group), whole[..., 1:])
    assert same_bits(run(x[..., 40:43], w, group=group), whole[..., 40:41])


@each("channels", [16, 17, 40])
@each(
    "sizes, attributes",
    [
        ((131,), {"kernel_shape": [5], "pads": [2, 2]}),
        ((400,), {"kernel_shape": [41], "strides": [2], "dilations": [3]}),
        ((9, 40), {"kernel_shape": [3, 5], "pads": [1, 2, 0, 4], "strides": [2, 1]}),
        ((1, 140), {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ((150, 2), {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "dilations": [2, 1]}),
    ],
)
def test_depthwise_filters_have_a_step_of_their_own(channels, sizes, attributes, isa):
    w = noise(channels, 1, *attributes["kernel_shape"])
    bias = noise(channels) if channels % 2 else None
    check(noise(2, channels, *sizes), w, bias, sign="depthwise", group=channels, **attributes)


def test_depthwise_filters_do_not_depend_on_the_threads():
    x, w = noise(1, 48, 9, 700), noise(48, 1, 5, 5)
    results = []
    for threads in 1, 3:
        rnnprim.set_num_threads(threads)
        results.append(run(x, w, group=48))
    assert same_bits(*results)
    windows = np.lib.stride_tricks.sliding_window_view(x, (5, 5), (2, 3))
    assert_close(results[:1], [np.einsum("nchwij,cij->nchw", windows, w[:, 0])])


@each("length", [200, 9001])  # the longer one goes in chunks, and the last of those is shorter
def test_calibration_finds_mirrored_filters(length):
    model, feeds = one_node("Conv", noise(1, 1, length), fourier(64))
    _, report = rnnprim.calibrate(rnnprim.Model(model), [feeds], tolerance=0.1)
    assert (report.precisions, report.layer_nbytes) == (("int8",), (32 * 66,))


def test_calibration_knows_that_only_f32_has_the_larger_weights_of_tiles():
    model, feeds = one_node("Conv", noise(1, 16, 8, 8), noise(16, 16, 3, 3), pads=[1] * 4)
    _, report = rnnprim.calibrate(rnnprim.Model(model), [feeds], tolerance=0.1)
    assert (report.f32_nbytes, report.layer_nbytes) == (4 * 16 * 256, (9 * 256,))


@each("x, w", [(noise(1, 16, 300), noise(16, 1, 3)), (noise(1, 1, 9001), fourier(64))])
def test_a_convolution_of_constants_is_not_computed_by_each_call(x, w):
    text = f"""(float[1] gain) => (float[1, C, T] y) {{
        filtered = Conv<group = {x.shape[1]}>(x, w)
        y = Mul(filtered, gain)
    }}"""
    model, feeds = parse(text, x=x, w=w), {"gain": noise(1)}
    assert len(assert_matches(model, feeds).profile(feeds)) == 1


@each("shape, pads", [((1, 1, 200), [0, 0]), ((1, 64, 30), [1, 1])])
def test_all_sizes_share_one_packing_of_the_weights(shape, pads, monkeypatch):
    w, packed, pack = noise(64, 64, 3) if pads[0] else fourier(64), [], products.pack_parts
    model = rnnprim.Model(one_node("Conv", noise(*shape), w, pads=pads)[0])
    monkeypatch.setattr(products, "pack_parts", lambda *given: packed.append(1) or pack(*given))
    for rows, times in (1, 1), (2, 3), (3, 40):
        model.run(None, {"x": noise(rows, shape[1], shape[2] * times)})
        assert len(packed) == (4 if pads[0] else 2)


@each("activation", ["Relu", "LeakyRelu", "Sigmoid"])
@each("pool", ["MaxPool", "AveragePool"])
def test_an_activation_shares_the_pass_of_the_pool_after_it(activation, pool):
    text = f"""(float[N, 20, H, W] x) => (float[N, 20, A, B] y) {{
        active = {activation}(x)
        y = {pool}<kernel_shape = [2, 2], strides = [2, 3]>(active)
    }}"""
    feeds = {"x": noise(2, 20, 9, 13)}
    assert "(2, 20, 9, 13)" not in steps(parse(text), feeds)
    assert_matches(parse(text), feeds)


def test_a_nan_passes_the_tap_of_zero_that_a_mirror_skips():
    x = noise(1, 1, 128)
    x[..., 64] = np.nan
    y = run(x, fourier(64), strides=[64])
    assert np.isfinite(y[..., 0]).all() and np.isnan(y[..., 1]).all()


def test_a_tap_of_zero_passes_nothing_although_its_mirror_image_is_not_quite_zero():
    w, x = linear_phase(64, 33, 0), noise(1, 1, 64)
    w[..., 5], w[..., -6], x[..., -6] = 1e-9, 0, 1e30
    check(x, w, sign="by (32, ")


def test_a_masked_filter_takes_no_tiles_whose_rounding_would_let_its_input_through():
    w, x = noise(64, 64, 3), noise(1, 64, 40)
    assert "tiles" in steps(*one_node("Conv", x, w, pads=[1, 1]))
    w[..., 2], later = 0, x.copy()
    later[..., 21:] = 1e20
    assert same_bits(*(run(each, w, pads=[1, 1])[..., :21] for each in (x, later)))
