"""Seeded networks and inputs for the tests.

case = Case("lstm", hidden=17, layers=2, direction="concat", projection=5)
x, given = case.inputs(steps=4, batch=3, ragged=True)
assert error(case.net(x, **given), case.reference(x, **given)) < 5e-6
"""

import functools

import numpy as np

import rnnprim
from rnnprim.driver.reference import Reference

GATES = {"rnn": 1, "lstm": 4, "vanilla_gru": 3, "lbr_gru": 3, "vanilla_augru": 3, "lbr_augru": 3}
CELLS = tuple(GATES)
DIRECTIONS = ("left2right", "right2left", "concat", "sum")
# The relative L2 error from float64 that each precision keeps to, on well-scaled weights.
BOUNDS = {"f32": 5e-6, "f16": 2e-3, "bf16": 1e-2, "int8": 2.5e-2}


class Case:
    """Well-scaled f32 `weights`, by argument name. `options` are RNN's other keywords."""

    def __init__(
        self, cell="lstm", inputs=5, hidden=7, layers=1, *,
        bias=True, peephole=False, projection=None, seed=0, **options,
    ):  # fmt: skip
        self.cell, self.options, self.rng = cell, options, np.random.default_rng(seed)
        direction, gates = options.get("direction"), GATES[cell]
        directions = 2 if direction in ("concat", "sum") else 1
        outputs = projection or hidden
        joined = direction == "concat" and options.get("stacking") != "separate"
        self.input_size, self.hidden_size, self.cells = inputs, hidden, layers * directions
        self.state_size = options.get("state_size", outputs)

        def draw(fan_in, *shape):
            return self.uniform(directions, *shape) * np.float32(fan_in**-0.5)

        def each_layer(*arguments):
            return [draw(*arguments) for _ in range(layers)]

        widths = [inputs] + [outputs * (1 + joined)] * (layers - 1)
        self.weights = {
            "weights_layer": [draw(width / 2, width, gates, hidden) for width in widths],
            "weights_iter": each_layer(self.state_size, self.state_size, gates, hidden),
        }
        if bias:
            self.weights["bias"] = each_layer(4, gates + cell.startswith("lbr"), hidden)
        if peephole:
            self.weights["weights_peephole"] = each_layer(4, 3, hidden)
        if projection:
            self.weights["weights_projection"] = each_layer(hidden / 3, hidden, projection)

    @functools.cached_property
    def net(self):
        """Packed on first use, for the ISA that is active then."""
        return rnnprim.RNN(self.cell, **self.weights, **self.options)

    @property
    def reference(self):
        return Reference(self.cell, **self.weights, **self.options)

    def uniform(self, *shape):
        """f32 values from -1 to 1."""
        return self.rng.random(shape, np.float32) * 2 - 1

    def inputs(self, steps=4, batch=3, *, state=True, ragged=False):
        """x, and the call's keywords: `state`, `lengths` (row 0 is whole) and `attention`."""
        shape = (batch, steps) if self.options.get("batch_first") else (steps, batch)
        given = {}
        if state:
            h = self.uniform(self.cells, batch, self.state_size)
            c = self.uniform(self.cells, batch, self.hidden_size)
            given["state"] = (h, c) if self.cell == "lstm" else h
        if ragged:
            given["lengths"] = self.rng.integers(0, steps + 1, batch)
            given["lengths"][:1] = steps
        if self.cell.endswith("augru"):
            given["attention"] = np.abs(self.uniform(*shape, 1))
        return self.uniform(*shape, self.input_size), given


def arrays(result):
    """The arrays in nested tuples and lists, such as (y, (h, c)), without any None."""
    if isinstance(result, tuple | list):
        return [array for part in result for array in arrays(part)]
    return [] if result is None else [np.asarray(result)]


def error(got, expected):
    """The largest relative L2 error among nested arrays of equal shapes; NaN if any is NaN."""
    errors = []
    for a, b in zip(arrays(got), arrays(expected), strict=True):
        assert a.shape == b.shape
        a, b = a.astype(np.float64), b.astype(np.float64)
        errors.append(np.sqrt(np.square(a - b).sum() / max(np.square(b).sum(), 1e-300)))
    return float(np.max(errors))


def same_bits(got, expected):
    """Whether nested arrays have the same types, shapes and bytes."""
    pairs = zip(arrays(got), arrays(expected), strict=True)
    return all((a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()) for a, b in pairs)
