"""Random shapes and memory layouts for the tests of the products."""

import numpy as np

# At, below and above the edges of vectors, panels and tiles.
SIZES = 1, 2, 3, 4, 5, 7, 8, 13, 15, 16, 17, 24, 25, 31, 32, 33, 48, 49, 63, 64, 65, 100, 130
# (M, K, N) that cross the edges of the cache blocks along each axis, or take a skinny route.
BLOCKED = [
    (1, 1300, 300),
    (3, 70, 4200),
    (300, 1300, 1),
    (4200, 33, 3),
    (7, 2100, 37),
    (55, 1100, 530),
    (1600, 20, 70),
    (20, 600, 200),
]


def sizes(rng, count):
    return [int(size) for size in rng.choice(SIZES, count)]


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


def eight_bit(rng, shape, dtype):
    """Random values, a third of them at the type's limits."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max + 1, shape)
    extremes = rng.choice([limits.min, limits.max], shape)
    return np.where(rng.random(shape) < 1 / 3, extremes, values).astype(dtype)
