"""The 8-bit arithmetic in plain NumPy."""

import numpy as np

BYTES = {"u8": np.uint8, "s8": np.int8}


def quantized(values, multiplier, shift=0, data="s8"):
    """The product is rounded to f32 before the sum."""
    limits = np.iinfo(BYTES[data])
    with np.errstate(all="ignore"):
        scaled = np.asarray(values).astype(np.float32) * np.float32(multiplier) + np.float32(shift)
    return np.rint(np.clip(np.nan_to_num(scaled), limits.min, limits.max)).astype(BYTES[data])
