"""The planner's own arithmetic on shapes agrees with NumPy's, and plain guards need no program."""

import itertools

import numpy as np
import pytest

from rnnprim import _graph as graph
from rnnprim._graph import tracing, views
from rnnprim._graph.folding import value_of


def test_shapes_broadcast_as_in_numpy():
    shapes = [each for rank in range(3) for each in itertools.product([0, 1, 2], repeat=rank)]
    for given in itertools.product(shapes, repeat=3):
        try:
            expected = np.broadcast_shapes(*given)
        except ValueError:
            with pytest.raises(ValueError, match="cannot be broadcast"):
                views.broadcast(*given)
        else:
            assert views.broadcast(*given) == expected
    with pytest.raises(ValueError, match="cannot be broadcast"):
        np.broadcast_to(graph.placeholder("x", (1,)), (-2,))


def test_slices_and_reflections_are_numpys():
    x = np.arange(10, dtype=np.float32).reshape(2, 5)
    bounds = None, -(2**63), -2, 0, 3, 5, 2**70
    for span in itertools.starmap(slice, itertools.product(bounds, bounds, [None, -2, 3, 2**62])):
        assert np.array_equal(value_of(graph.constant(x)[:, span]), x[:, span])
    for widths in itertools.product([(0, 0), (1, 0)], itertools.product(range(7), repeat=2)):
        padded = np.pad(graph.constant(x), widths, "reflect")
        assert np.array_equal(value_of(padded), np.pad(x, widths, "reflect"))


@pytest.mark.parametrize(
    ("ask", "programs"),
    [(lambda n: n[1], 1), (lambda n: n[:1] == 16000, 1), (lambda n: np.argsort(n), 2)],
)
def test_a_guard_on_what_is_fed_needs_no_program_of_its_own(monkeypatch, ask, programs):
    built, build = [], tracing.build_program
    monkeypatch.setattr(tracing, "build_program", lambda *a: built.append(a) or build(*a))
    call = graph.Function(lambda n: [graph.known(ask(n))], {"n": np.int64})
    for fed, expected in ([16000, -3], programs), ([8000, 9000], programs + 1):
        assert np.array_equal(call([fed])[0], ask(np.array(fed)))
        assert len(built) == expected
