"""`calibrate` chooses a precision for each product of a model."""

import numpy as np
import pytest
from cases import error, same_bits
from onnx_models import detector, detector_feeds, noise, parse

import rnnprim

each = pytest.mark.parametrize
FEEDS = [detector_feeds(4, seed) for seed in range(3)]


def worst_error(narrow, exact, feeds):
    got, expected = (zip(*(m.run(None, f) for f in feeds), strict=True) for m in (narrow, exact))
    return error(list(map(np.stack, got)), list(map(np.stack, expected)))


@each("prefer", ["size", "speed"])
@each("tolerance", [0, 1e-3, 0.1])
def test_every_output_keeps_the_tolerance_and_the_report_tells_the_truth(prefer, tolerance):
    model = rnnprim.Model(detector())
    given = model.astype("bf16")
    narrow, report = rnnprim.calibrate(given, iter(FEEDS), tolerance=tolerance, prefer=prefer)
    assert worst_error(narrow, model, FEEDS) == pytest.approx(report.error)
    assert report.error <= tolerance
    assert dict(zip(report.names, report.precisions, strict=True)) == narrow.precisions
    assert report.f32_nbytes == 4 * (16 * 2 * 3 + 72 * (16 + 24) + 24 * 3)
    assert "sequence" in str(report)
    if prefer == "size" and tolerance == 0.1:
        assert report.precisions == ("int8",) * 3
        assert 4 * sum(report.layer_nbytes) == report.f32_nbytes


def test_a_product_stays_wide_if_it_must_or_if_the_feeds_do_not_reach_it():
    """The first product is a difference of nearly equal sums, of weights too large for f16."""
    text = """(float[N, 8] x, bool flag) => (float[N, 8] a, float[N, 8] b) {
        both = Concat<axis = 1>(x, x)
        a = MatMul(both, cancels)
        b = If(flag) <then_branch = yes () => (float[N, 8] taken) { taken = MatMul(x, w) },
                      else_branch = no () => (float[N, 8] unseen) { unseen = MatMul(x, w) }>
    }"""
    w = noise(8, 8)
    model = rnnprim.Model(parse(text, w=w, cancels=1e5 * np.vstack([w, 1e-3 - w])))
    feeds = [{"x": noise(5, 8), "flag": True}]
    narrow, report = rnnprim.calibrate(model, feeds, tolerance=0.03)
    assert narrow.precisions == {"a": "f32", "taken": "int8", "unseen": "f32"}
    assert report.names == ("a", "taken")
    assert report.rejected[0]["f16"] == np.inf


@each("prefer", ["size", "speed"])
def test_a_model_without_products_comes_back_as_it_is(prefer):
    model = rnnprim.Model(parse("(float[3] x) => (float[3] y) { y = Neg(x) }"))
    same, report = rnnprim.calibrate(model, [{"x": noise(3)}], tolerance=0.1, prefer=prefer)
    assert same_bits(same.run(None, {"x": noise(3)}), [-noise(3)])
    assert "error 0.0e+00" in str(report)


@each(
    "feeds, kind, message",
    [
        (FEEDS[0], TypeError, "feeds is a dict; expected an iterable of dicts"),
        ([], ValueError, "feeds is empty"),
        ([FEEDS[0], {"x": 0}], ValueError, r"feeds\[1\]: .*lack the input 'h'"),
        ([FEEDS[0] | {"gain": np.nan}], ValueError, r"feeds\[0\] .* not finite"),
    ],
)
def test_wrong_feeds_are_named(feeds, kind, message):
    with pytest.raises(kind, match=message):
        rnnprim.calibrate(rnnprim.Model(detector()), feeds, tolerance=0.1)
