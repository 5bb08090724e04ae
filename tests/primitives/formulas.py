"""The 8-bit arithmetic in plain NumPy, and arrays with awkward strides."""

import numpy as np

BYTES = {"u8": np.uint8, "s8": np.int8}


def quantized(values, multiplier, shift=0, data="s8"):
    """The product is rounded to f32 before the sum."""
    limits = np.iinfo(BYTES[data])
    with np.errstate(all="ignore"):
        scaled = np.asarray(values).astype(np.float32) * np.float32(multiplier) + np.float32(shift)
    return np.rint(np.clip(np.nan_to_num(scaled), limits.min, limits.max)).astype(BYTES[data])


def scattered(rng, values):
    """The same values, with axes in any order, gaps, negative strides and no alignment."""
    order = rng.permutation(values.ndim)
    steps = rng.choice([1, 1, 1, -1, 2], values.ndim)
    sizes = [values.shape[axis] for axis in order]
    shape = [size * abs(step) + rng.integers(2) for size, step in zip(sizes, steps, strict=True)]
    room = np.zeros(int(np.prod(shape)) * values.itemsize + 1, np.uint8)
    start = rng.integers(2)
    room = room[start : start + len(room) - 1].view(values.dtype).reshape(shape)
    room = room[(*(slice(None, None, step) for step in steps), ...)]
    view = room[(*map(slice, sizes), ...)].transpose(np.argsort(order))
    view[...] = values
    return view
