"""Seeded training calls, on a network or on its float64 reference."""

import hashlib
import pickle

import numpy as np
from cases import CELLS

WEIGHTS = ("weights_layer", "weights_iter", "bias", "weights_peephole", "weights_projection")
FIELDS = ("x", "state", "attention", *WEIGHTS)
# Case's keywords for each kind of layer, by test id.
VARIANTS = {
    **{cell: {"cell": cell} for cell in CELLS},
    "peephole": {"cell": "lstm", "peephole": True},
    "projection": {"cell": "lstm", "projection": 6},
    "peephole+projection": {"cell": "lstm", "peephole": True, "projection": 19},
}


def fields(gradients, names=FIELDS):
    return [getattr(gradients, name) for name in names]


def like(result, seed=0):
    """Seeded f32 values in the shapes of nested arrays, such as (y, (h, c))."""
    if isinstance(result, tuple):
        return tuple(like(part, 2 * seed + 1 + index) for index, part in enumerate(result))
    return np.random.default_rng(seed).random(result.shape, np.float32) * 2 - 1


def train(net, x, given):
    """y, the final state and every gradient, for seeded gradients of y and of the state."""
    y, state, tape = net.forward_train(x, **given)
    return [y, state, *fields(tape.backward(*like((y, state))))]


_known = {}


def exact(reference, x, given):
    """`train` on the slow reference, once for all ISAs."""
    key = hashlib.sha1(pickle.dumps((reference, x, given))).digest()
    if key not in _known:
        _known[key] = train(reference, x, given)
    return _known[key]
