"""One operator on given arrays, in each way that those can reach it."""

import numpy as np
from onnx import helper
from onnx_models import assemble, session

import rnnprim


def with_fed(count, operator, *arrays, opset=20, outputs=1, **attributes):
    """(model, feeds) in which the first `count` arrays are fed, and the others are constants."""
    names = ["" if array is None else f"a{index}" for index, array in enumerate(arrays)]
    given = {name: np.asarray(array) for name, array in zip(names, arrays, strict=True) if name}
    feeds = {name: given.pop(name) for name in names[:count] if name}
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(operator, names, results, **attributes)
    return assemble([node], feeds, given, results, opset), feeds


def theirs(operator, *arrays, **options):
    """ONNX Runtime's outputs."""
    proto, feeds = with_fed(1, operator, *arrays, **options)
    return session(proto).run(None, feeds)


def assert_equal(got, expected, rtol=0.0, atol=0.0):
    """Lists of arrays have the same types, shapes and NaNs, and each element is close by itself."""
    for mine, wanted in zip(got, map(np.asarray, expected), strict=True):
        assert (mine.dtype, mine.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(mine, wanted, rtol, atol)
        else:
            np.testing.assert_array_equal(mine, wanted)


def assert_gives(expected, operator, *arrays, rtol=0.0, atol=0.0, **options):
    """With all arrays fed, with only the first, and with none, so that it is folded."""
    for count in sorted({len(arrays), 1, 0}, reverse=True):
        proto, feeds = with_fed(count, operator, *arrays, **options)
        assert_equal(rnnprim.Model(proto).run(None, feeds), expected, rtol, atol)


def assert_as_theirs(operator, *arrays, rtol=1e-5, atol=1e-6, **options):
    expected = theirs(operator, *arrays, **options)
    assert_gives(expected, operator, *arrays, rtol=rtol, atol=atol, **options)
