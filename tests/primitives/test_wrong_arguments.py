"""Whatever replaces an argument of a reorder or a stage, the call works or says what is wrong."""

import numpy as np
import pytest
from cases import arrays, scattered

from rnnprim import postgemm, reorder

ODD = [
    None, True, 0, -1, 3, 2**70, 0.5, -0.0, 1e300, np.nan, np.inf, 1j, "", "u8", "ldoi", "bf16",
    b"x", (), (1, 2), [[1], [1, 2]], [None], {}, object(), np.float16(2), np.float32,
]  # fmt: skip
TYPES = ["f2", "f4", "f8", ">f4", "<f2", "i1", "u1", "u2", "i4", ">i4", "i8", "?", "c8", "O", "U2"]


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def calls():
    """Functions, each with arguments that work."""
    weights, h, z = ones(1, 2, 5, 3, 4), ones(2, 3), ones(2, 9)
    fixed = {
        "data_multiplier": 8.0, "weights_multipliers": ones(3, 3), "data_shift": 2.0,
        "compensation": [ones(3, 3)] * 2, "data": "u8",
    }  # fmt: skip
    quantization = postgemm.Quantization(**fixed)
    built = {"units": 3, "activation": "relu", "alpha": 0.1, "gate_activation": "logistic"}
    data = {"multiplier": 2.0, "shift": 1.0}
    packing = {"weights": weights, "multipliers": ones(3, 4), "layout": "ldigo"}
    vanilla, lbr, lstm = postgemm.VanillaGRU(3), postgemm.LbrGRU(3), postgemm.LSTM(3, peephole=z[0])
    attending = {"h": h, "attention": ones(2, 1)}

    def packed(**given):
        return reorder.PackedWeights(**given).unpack()

    def quantized_cell(**given):
        stage = postgemm.LbrGRU(3, quantization=postgemm.Quantization(**given))
        return stage.forward(z.astype("i4"), z.astype("i4"), h)

    return [
        (reorder.quantize, {"x": h, **data, "dtype": "u8", "out": h.astype("u1")}),
        (reorder.dequantize, {"q": h.astype("i1"), **data, "out": h.copy()}),
        (reorder.convert, {"x": h, "dtype": "bf16", "out": h.astype("u2")}),
        (reorder.quantize_weights, packing),
        (reorder.block_weights, {**packing, "target": "ldgOI32o4i", "data": "u8"}),
        (packed, {**packing, "precision": "int8", "parts": (2, 1), "transposed": False}),
        (packed, {"weights": weights, "precision": "f16", "transposed": True}),
        (
            reorder.PackedWeights(weights).multiply,
            {"x": ones(2, 5), "layer": 0, "direction": 1, "part": 0, "out": ones(2, 12)},
        ),
        (postgemm.LSTM, {**built, "bias": ones(4, 3), "peephole": ones(3, 3)}),
        (postgemm.VanillaGRU, {**built, "bias": ones(3, 3), "quantization": quantization}),
        (postgemm.Projection, {"units": 3, "quantization": None}),
        (quantized_cell, fixed),
        (postgemm.RNN(3).forward, {"z": h, "saved": h.copy(), "out": h.copy()}),
        (postgemm.RNN(3).backward, {"saved": h, "dh": h}),
        (postgemm.Projection(3).forward, {"z": h, "out": h.copy()}),
        (lstm.forward, {"z": ones(2, 12), "c": h, "saved": ones(2, 15), "out": h.copy()}),
        (lstm.backward, {"saved": ones(2, 15), "dh": h, "dc": h}),
        (vanilla.forward_gates, {"z": ones(2, 6), "h": h, "saved": z.copy()}),
        (vanilla.forward_output, {"z": h, "update": h, **attending, "saved": z.copy()}),
        (vanilla.backward_output, {"saved": z, "dh": h, **attending}),
        (vanilla.backward_gates, {"saved": z, "h": h, "dh": h, "dreset_h": h}),
        (lbr.forward, {"z": z, "zh": z, **attending, "saved": ones(2, 12), "out": h.copy()}),
        (lbr.backward, {"saved": ones(2, 12), "dh": h, **attending}),
        (
            postgemm.LbrGRU(3, quantization=quantization).forward,
            {"z": z.astype("i4"), "zh": z.astype("i4"), "h": h.astype("u1"), "out": h.copy()},
        ),
    ]


def spoiled(rng, value):
    way = rng.integers(8) if isinstance(value, np.ndarray) else rng.choice([0, 0, 0, 1])
    if way == 0:
        return ODD[rng.integers(len(ODD))]
    if way == 1:
        return ones(*rng.integers(0, 4, rng.integers(7)), dtype=rng.choice(TYPES))
    if way == 2:
        return np.ones_like(value, rng.choice(TYPES))
    if way == 3:
        return ones(*np.maximum(0, value.shape + rng.integers(-1, 2, value.ndim)))
    if way == 4:
        return np.broadcast_to(value[..., :1], value.shape)
    if way == 5:
        return np.ma.masked_array(value, rng.random(value.shape) < 0.5)
    if way == 6:
        return np.full(value.shape, rng.choice([np.nan, np.inf, -1, 0, 1e38]), np.float32)
    return scattered(rng, value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("index", range(len(calls())))
def test_a_wrong_argument_is_named_and_nothing_is_written(index):
    rng, refused = np.random.default_rng(index), 0
    function, good = calls()[index]
    function(**good)
    for _ in range(300):
        name = str(rng.choice(list(good)))
        given = {**good, name: spoiled(rng, good[name])}
        outputs = [good[key] for key in ("out", "saved") if key in good]
        before = [each.tobytes() for each in outputs]
        try:
            result = function(**given)
        except (TypeError, ValueError) as error:
            refused += 1
            assert any(key in str(error).split() for key in good), (name, given[name], error)
            assert [each.tobytes() for each in outputs] == before
        else:
            assert isinstance(function, type) or arrays(result)
    assert refused > 50
