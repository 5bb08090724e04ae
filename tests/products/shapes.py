"""Random shapes and values for the tests of the products."""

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


def eight_bit(rng, shape, dtype):
    """Random values, a third of them at the type's limits."""
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max + 1, shape)
    extremes = rng.choice([limits.min, limits.max], shape)
    return np.where(rng.random(shape) < 1 / 3, extremes, values).astype(dtype)
