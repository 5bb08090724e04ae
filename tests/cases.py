"""Seeded networks and inputs for the tests.

case = Case("lstm", hidden=17, layers=2, direction="concat", projection=5)
x, given = case.inputs(steps=4, batch=3, ragged=True)
assert error(case.net(x, **given), case.reference(x, **given)) < 5e-6
"""

import ctypes
import functools
import mmap
import os

import numpy as np

import rnnprim
from rnnprim.driver.reference import Reference

GATES = {"rnn": 1, "lstm": 4, "vanilla_gru": 3, "lbr_gru": 3, "vanilla_augru": 3, "lbr_augru": 3}
CELLS = tuple(GATES)
DIRECTIONS = ("left2right", "right2left", "concat", "sum")
# The relative L2 error from float64 that each precision keeps to, on well-scaled weights.
BOUNDS = {"f32": 5e-6, "f16": 2e-3, "bf16": 1e-2, "int8": 2.5e-2, "int16": 1e-3}
PRECISIONS = tuple(BOUNDS)
# Case's keywords for each path through a step: the six cells, and the LSTM's two additions.
KINDS = {cell: {"cell": cell} for cell in CELLS} | {
    "peephole": {"cell": "lstm", "peephole": True},
    "projection": {"cell": "lstm", "projection": 19},
}

LIBC = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)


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

    def in_precision(self, precision):
        """A new network for the active ISA. "u8" and "s8" are static int8, for data in [-1, 1]."""
        net = rnnprim.RNN(self.cell, **self.weights, **self.options)
        if precision in PRECISIONS:
            return net.astype(precision)
        return net.quantize(**self.quantization(precision))

    def quantization(self, data="u8", per_channel=True):
        """The keywords of `quantize`, with multipliers that about fill the weights' range."""

        def multipliers(*names):
            matrices = [matrix for name in names for matrix in self.weights.get(name, ())]
            if not matrices:
                return None
            largest = np.max([np.abs(matrix).max(axis=(0, 1)) for matrix in matrices], axis=0)
            return 127 / (largest if per_channel else largest.max())

        return {
            "data": data,
            "data_multiplier": 100.0,
            "data_shift": 120.25 if data == "u8" else 0.0,
            "weights_multipliers": multipliers("weights_layer", "weights_iter"),
            "projection_multipliers": multipliers("weights_projection"),
        }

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


def forbid(pages):
    """Any access to this array of whole pages will end the process."""
    span = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.nbytes)
    if os.name == "nt":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(*span, no_access, ctypes.byref(before))
    else:
        assert LIBC.mprotect(*span, 0) == 0


def guarded(value):
    """A copy of each array in nested tuples, lists and dicts, that ends at a forbidden page."""
    if isinstance(value, dict):
        return {name: guarded(part) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map(guarded, value))
    end = -(-value.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    forbid(memory[end:])
    copy = memory[end - value.nbytes : end].view(value.dtype).reshape(value.shape)
    copy[...] = value
    return copy


def scattered(rng, values, aligned=False):
    """`values` with its axes in any order in memory, and maybe gaps, reversals or an odd address.

    The memory between the elements holds 0xff, which is NaN in any floating-point type.
    """
    values = np.asarray(values)
    if values.ndim == 0 or rng.random() < 0.3:
        return values.copy()
    order = rng.permutation(values.ndim)
    steps = rng.choice([1, 1, 1, 1, 1, -1, 2], values.ndim)
    room = [values.shape[axis] * abs(steps[axis]) + rng.choice([0, 3]) for axis in order]
    offset = int(not aligned and rng.random() < 0.1)
    memory = np.full(offset + int(np.prod(room)) * values.itemsize, 0xFF, np.uint8)
    whole = memory[offset:].view(values.dtype).reshape(room).transpose(np.argsort(order))
    view = whole[tuple(slice(None, None, step) for step in steps)]
    view = view[tuple(slice(size) for size in values.shape)]
    view[...] = values
    return view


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
