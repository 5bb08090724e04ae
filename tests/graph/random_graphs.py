"""Random functions that NumPy and the engine must compute to the same bits.

All values are small whole numbers, so no order of summing rounds them. Each choice depends only on
the seed and on shapes, so running a seed on arrays and on tensors makes the same function.
"""

import math

import numpy as np
from cases import guarded
from numpy.lib.stride_tricks import sliding_window_view

import rnnprim
from rnnprim import _graph as graph

SIZES = 1, 1, 2, 2, 3, 3, 4, 5, 8, 16, 17, 32, 41


class InexactError(Exception):
    """A value grew so large that a sum of such may be rounded."""


def plain_loop(body, states, sequences, steps, reverse=False, conditional=False):
    _, outputs, terms = body(states, [np.zeros(each.shape[1:], each.dtype) for each in sequences])
    stacks = [np.zeros((steps, *each.shape), each.dtype) for each in outputs]
    totals = [np.zeros(term.shape, np.float32) for term in terms]
    for step in reversed(range(steps)) if reverse else range(steps):
        if conditional and not states[0]:
            return states, [stack[:step] for stack in stacks], totals
        states, outputs, terms = body(states, [each[step, ...] for each in sequences])
        totals = [total + term for total, term in zip(totals, terms, strict=True)]
        for stack, output in zip(stacks, outputs, strict=True):
            stack[step] = output
    return states, stacks, totals


def small(x):
    """From -2 to 2."""
    return x - 5 * np.rint(x / 5)


class Maker:
    """Adds values to a list. Each `make_` method gives new ones from x and any others."""

    def __init__(self, seed, values, on_tensors, limit, depth=0):
        self.rng, self.values = np.random.default_rng(seed), list(values)
        self.on_tensors, self.limit, self.depth = on_tensors, limit, depth

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def recent(self):
        return self.values[-min(self.rng.geometric(self.pick(0.8, 0.2)), len(self.values))]

    def constant(self, shape):
        array = np.array(self.rng.integers(-2, 3, shape), np.float32)
        return graph.constant(array) if self.pick(0, 1) and self.on_tensors else array

    def shaped(self, shape):
        """Floats of this shape: an earlier value, an odd view of one, or a constant."""
        size, shape = math.prod(shape), tuple(shape)
        twins = [value for value in self.values if value.shape == shape]
        if twins and self.pick(0, 1, 1, 1):
            return self.pick(*twins).astype(np.float32)
        larger = [value for value in self.values if value.size >= size]
        if not larger or self.pick(0, 0, 1):
            return self.constant(shape)
        order = self.rng.permutation(len(shape)) if self.pick(0, 1) else np.arange(len(shape))
        flat = self.pick(*larger).astype(np.float32).reshape(-1)[:: self.pick(1, 1, -1)]
        turned = flat[flat.size - size :].reshape([shape[axis] for axis in order])
        return turned.transpose(np.argsort(order).tolist())

    def beside(self, shape):
        """Floats that broadcast to this shape."""
        if self.pick(0, 1):
            shape = [self.pick(1, size) for size in shape[self.rng.integers(len(shape) + 1) :]]
        return self.shaped(shape)

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def grow(self, count):
        makers = [name for name in dir(self) if name.startswith("make_")]
        for _ in range(count):
            x, name = self.recent(), self.pick(*makers, "make_product", "make_map")
            made = getattr(self, name)(x if x.ndim or name == "make_map" else x[None])
            if not self.on_tensors and any(np.abs(v * 1.0).max(initial=0) > 2**15 for v in made):
                raise InexactError
            made = [v if isinstance(v, graph.Tensor) else np.asarray(v) for v in made]
            self.values += [v for v in made if v.size <= self.limit and v.ndim <= 6]
        return self

    def make_transpose(self, x):
        return [x.transpose(self.rng.permutation(x.ndim).tolist())]

    def make_reshape(self, x):
        sizes = self.rng.permutation([*x.shape, 1]).tolist() if self.pick(0, 1) else [*x.shape, 1]
        cut = self.rng.integers(len(sizes))
        return [x.reshape((*sizes[:cut], math.prod(sizes[cut : cut + 2]), *sizes[cut + 2 :]))]

    def make_slice(self, x):
        size = x.shape[axis := self.axis(x)]
        low, high = sorted(self.rng.integers(0, size + 1, 2).tolist())
        spans = slice(low, high + 1), slice(low // 2, None, 2), slice(high, None, -1), None
        return [x[(slice(None),) * axis + (self.pick(*spans, *[low - 1] * bool(size)), ...)]]

    def make_broadcast(self, x):
        shape = [self.pick(1, 3, 16) if size == 1 else size for size in (1, *x.shape)]
        return [np.broadcast_to(x, shape)] if math.prod(shape) <= self.limit else []

    def make_windows(self, x):
        size = x.shape[axis := self.axis(x)]
        return [sliding_window_view(x, min(size, self.pick(1, 2, 3)), axis)] if size else []

    def make_join(self, x):
        axis = self.axis(x)
        sizes = [self.pick(0, 1, 2, 16, x.shape[axis], x.shape[axis]) for _ in range(2)]
        parts = [x, *(self.shaped((*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in sizes)]
        return [np.concatenate([parts[i] for i in self.rng.integers(3, size=3)], axis)]

    def make_stack(self, x):
        return [np.stack([self.shaped(x.shape), x], self.axis(x))]

    def make_pad(self, x):
        widths = [(self.pick(0, 0, 0, 1), self.pick(0, 0, 0, 2)) for _ in x.shape]
        mode = self.pick("constant", "edge", "reflect", "wrap") if x.size else "constant"
        return [np.pad(x, widths, mode)]

    def make_map(self, x):
        a, b, c = x.astype(np.float32), self.beside(x.shape), self.beside(x.shape)
        functions = [
            *(lambda: a + b, lambda: b - a, lambda: a - b, lambda: a * b, lambda: small(a)),
            *(lambda: small(c - a * b), lambda: small((a + b) * c), lambda: np.maximum(a, b) + c),
            *(lambda: np.where(a < b, c, x), lambda: (a > b) | (a == c), lambda: (a > b) + (c > a)),
            *(lambda: a.astype(np.int64) // 2 - (b > 0), lambda: x.astype(np.int32) % 3),
        ]
        return [self.pick(*functions)()]

    def make_reduce(self, x):
        axes = tuple({self.axis(x), self.axis(x)})
        folds = [np.sum, np.sum, np.any, np.all, *[np.max, np.min] * bool(x.size)]
        return [self.pick(*folds)(x, axes, keepdims=self.pick(False, True))]

    def make_order(self, x):
        if x.size and self.pick(0, 1):
            return [self.pick(np.argmax, np.argmin)(x, self.axis(x))]
        return [np.argsort(x, self.axis(x), kind="stable")]

    def indices(self, shape, size):
        if self.pick(0, 1):
            return self.rng.integers(-size, size, shape)
        return self.shaped(shape).astype(np.int64) % (2 * size) - size

    def make_take(self, x):
        size, shape = x.shape[axis := self.axis(x)], self.pick((), (0,), (3,), (11,), (2, 2))
        if not size:
            return []
        indices = self.indices(shape, size)
        return [np.take(graph.constant(x) if self.on_tensors else x, indices, axis)]

    def make_scatter(self, x):
        if not len(x):
            return []
        indices, name = self.indices([self.pick(0, 1, 4)], len(x)), self.pick("add", "maximum")
        x, updates = x.astype(np.float32), self.shaped((len(indices), *x.shape[1:]))
        if self.on_tensors:
            return [graph.scatter(x, indices, updates, name)]
        getattr(np, name).at(x, indices, updates)
        return [x]

    def make_product(self, x):
        batch = [self.pick(1, size) for size in x.shape[:-2]] if self.pick(0, 0, 1) else []
        a, columns = x.astype(np.float32), self.pick(0, *SIZES, 48, 64)
        b = self.shaped((*batch, x.shape[-1], columns))
        if (precision := self.pick("f32", "f32", "f32", "f16", "bf16")) != "f32":
            a, b = self.pick(a > 0, small(a)).astype(np.float32), small(b)
        if x.ndim > 1 and self.pick(0, 0, 0, 1):
            a, b = b.swapaxes(-1, -2), a.swapaxes(-1, -2)
        if x.size * columns > 8 * self.limit * max(x.shape[-1], 1):
            return []
        y = graph.matmul(a, b, precision) if self.on_tensors else a @ b
        for _ in range(self.pick(0, 1, 2)):
            y = self.pick(y, y, y.T)
            y = self.pick(np.add, np.add, np.subtract, np.multiply)(y, self.beside(y.shape))
        return self.pick([y], [small(y)], [y, small(y)])

    def make_guard(self, x):
        return [] if self.depth else [x[: 1 + int(graph.known(np.sum(x > 0))) % 3]]

    def make_loop(self, x):
        if self.depth == 2:
            return []
        steps = self.pick(0, 1, 2, 3, len(x), len(x), *[self.pick(5, 67)] * (not self.depth))
        shapes = [self.recent().shape[-3:] for _ in range(self.pick(0, 1, 2))]
        sequences = [self.shaped((steps, *s)) for s in shapes if steps * math.prod(s) < self.limit]
        sequences += [x] * (steps == len(x))
        first = [self.recent().astype(np.float32) for _ in range(self.pick(0, 1, 1, 2))]
        seed, count = self.rng.integers(2**32), self.pick(1, 3, 6)
        conditional = self.pick(False, False, False, True)

        def body(states, items):
            own = states[2 * conditional :]
            inner = Maker(seed, self.values, self.on_tensors, self.limit // 4, self.depth + 1)
            inner.values += own + items
            inner.grow(count)
            new = [inner.shaped(state.shape) for state in own]
            new = [small(y + inner.beside(y.shape)) if inner.pick(0, 1, 1) else y for y in new]
            outputs = [inner.recent() for _ in range(inner.pick(0, 1, 3))]
            outputs = [] if conditional and self.depth else outputs  # their count would vary
            terms = [inner.recent().astype(np.float32) for _ in range(inner.pick(0, 1, 2))]
            return [*([states[1] > 0, states[1] - 1] if conditional else []), *new], outputs, terms

        if conditional:
            first = [self.shaped(()) > -2, self.shaped(()), *first]
        loop, reverse = (
            graph.loop if self.on_tensors else plain_loop,
            self.pick(False, not conditional),
        )
        results = loop(body, first, sequences, steps, reverse=reverse, conditional=conditional)
        stacks = [stack.reshape([*map(int, stack.shape)]) for stack in results[1]]
        return [*results[0], *stacks, *results[2]]


def function_of(seed, on_tensors, limit):
    def function(*inputs):
        maker = Maker(seed, inputs, on_tensors, limit).grow(4 + seed % 12)
        results = [maker.values[-1], *(maker.recent() for _ in range(3))]
        x, precision = maker.recent(), maker.pick(*["int8", "int16"], None, None)
        if precision and x.ndim and x.size and inputs[0].size:  # these round, but as `Linear` does
            weights = np.float32(maker.rng.standard_normal((x.shape[-1], maker.pick(*SIZES))))
            x = x.astype(np.float32) + np.sum(inputs[0]) * 0  # the engine folds a constant in f32
            if on_tensors:
                return [*results, graph.matmul(x, weights, precision)]
            results.append(rnnprim.Linear(weights.T).astype(precision)(x))
        return results

    return function


def check_seed(seed, limit=4000):
    """Two calls of one random function, whose values have at most `limit` elements."""
    rng = np.random.default_rng([seed, 1])
    shapes = [rng.choice([0, *SIZES * 4], rng.integers(7)) for _ in range(rng.integers(1, 4))]
    for shape in shapes:
        while shape.prod() > limit or shape.prod(where=shape > 0) > limit:
            shape[rng.integers(len(shape))] = 1
    dtypes = [np.float32, np.float32, np.int64][: len(shapes)]
    inputs = dict(zip("abc", dtypes, strict=False))
    call = graph.Function(function_of(seed, True, limit), inputs, is_open=lambda *_: False)
    for _ in range(2):
        inputs = [np.array(rng.integers(-2, 3, s), t) for s, t in zip(shapes, dtypes, strict=True)]
        try:
            expected = function_of(seed, False, limit)(*inputs)
        except InexactError:
            return False
        for got, want in zip(call(guarded(inputs)), expected, strict=True):
            assert (got.shape, got.dtype.kind) == (want.shape, want.dtype.kind), f"seed {seed}"
            np.testing.assert_array_equal(got, want, f"seed {seed}")
    return True
