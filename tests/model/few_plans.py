"""Checks a model in ONNX's text form over many calls. It may name any of the constants here."""

import numpy as np
from cases import same_bits
from onnx_models import assert_matches, noise, parse

import rnnprim

CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "most": 2**63 - 1,
    "at0": [0],
    "at1": [1],
    "yes": True,
    "nought": np.float32(0),
    "half": np.float32(0.5),
    "w": noise(4, 6, scale=0.5),
    "r": noise(6, 6, scale=0.3),
}
STEPS = 5, 1, 2, 17, 3, 64, 9, 33, 12, 130, 7, 21, 40, 6, 11, 50


def check(text, calls, plans=6, tolerance=1e-4, **constants):
    """It is right for each call, with few plans for them all and with a fresh model's bits."""
    calls = [{name: np.asarray(array) for name, array in call.items()} for call in calls]
    proto = parse(text, 18, **CONSTANTS, **constants)
    model = assert_matches(proto, *calls, tolerance=tolerance)
    assert model._whole.plans_made <= plans
    assert same_bits(model.run(None, calls[-1]), rnnprim.Model(proto).run(None, calls[-1]))
    return model
