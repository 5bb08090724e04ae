"""Cells assembled from the products and the stages, beside the networks and float64."""

import numpy as np
import pytest
from cases import CELLS, Case, error, same_bits, scattered
from formulas import BYTES, quantized

import rnnprim
from rnnprim import matmul, postgemm, reorder

STAGES = {"rnn": postgemm.RNN, "lstm": postgemm.LSTM}
STAGES |= {"van": postgemm.VanillaGRU, "lbr": postgemm.LbrGRU}
VARIANTS = [
    *((cell, {}) for cell in CELLS),
    ("lstm", {"peephole": True, "projection": 6}),
    ("lstm", {"bias": False, "activation": "relu", "gate_activation": "hard_sigmoid_0.2"}),
    ("rnn", {"activation": "relu", "alpha": -0.3}),
    ("vanilla_gru", {"activation": "logistic", "gate_activation": "hard_sigmoid_1/6"}),
]


def stage_of(case, **more):
    weights = {name: layers[0][0] for name, layers in case.weights.items()}
    if "weights_peephole" in weights:
        more["peephole"] = weights["weights_peephole"]
    kind = STAGES.get(case.cell) or STAGES[case.cell[:3]]
    return kind(case.hidden_size, weights.get("bias"), **case.options, **more)


def matrix(weights):
    return None if weights is None else weights[0][0].reshape(len(weights[0][0]), -1)


class Assembled:
    """One layer in one direction, a step at a time."""

    def __init__(self, case, product=matmul, weights=None, projection=None, **more):
        self.stage, self.product, self.units = stage_of(case, **more), product, case.hidden_size
        names = "weights_layer", "weights_iter", "weights_projection"
        self.w, self.u, self.p = (matrix((weights or case.weights).get(name)) for name in names)
        if self.p is not None:
            self.projection = postgemm.Projection(self.p.shape[1], quantization=projection)

    def step(self, x, h, c, attention, saved):
        """Gives h', c' and the operand of the second product."""
        stage, product, late = self.stage, self.product, 2 * self.units
        z = product(x, self.w)
        if isinstance(stage, postgemm.LbrGRU):
            zh = product(h, self.u)
            return stage.forward(z, zh, h, attention=attention, saved=saved), None, None
        if isinstance(stage, postgemm.VanillaGRU):
            gates = z[:, :late] + product(h, self.u[:, :late])
            update, reset_h = stage.forward_gates(gates, h, saved=saved)
            z = z[:, late:] + product(reset_h, self.u[:, late:])
            h = stage.forward_output(z, update, h, attention=attention, saved=saved)
            return h, None, reset_h
        if isinstance(stage, postgemm.RNN):
            return stage.forward(z + product(h, self.u), saved=saved), None, None
        h, c = stage.forward(z + product(h, self.u), c, saved=saved)
        return (h if self.p is None else self.projection.forward(product(h, self.p))), c, h

    def forward(self, x, state, attention=None, trains=False):
        h, c = state if isinstance(state, tuple) else (state, [None])
        h, c, ys, self.tape = h[0], c[0], [], []
        for t, frame in enumerate(x):
            saved = np.full((len(h), self.stage.saved_size), np.nan, "f4") if trains else None
            score = None if attention is None else attention[t]
            new_h, c, middle = self.step(frame, h, c, score, saved)
            self.tape.append((frame, h, score, saved, middle))
            ys.append(h := new_h)
        return np.stack(ys), h[None] if c is None else (h[None], c[None])

    def step_back(self, record, dh, dc, add):
        """Gives the gradients of x, h, c and the attention; `add` takes those of the weights."""
        stage, late, dscore = self.stage, 2 * self.units, None
        x, h, score, saved, middle = record
        if isinstance(stage, postgemm.VanillaGRU):
            dupdate, dnew, dh, dscore = stage.backward_output(saved, h, dh, attention=score)
            dreset, dh = stage.backward_gates(saved, h, dh, matmul(dnew, self.u[:, late:].T))
            dz = np.hstack([dupdate, dreset, dnew])
            dh = dh + matmul(dz[:, :late], self.u[:, :late].T)
            add("weights_iter", np.hstack([matmul(h.T, dz[:, :late]), matmul(middle.T, dnew)]))
            add("bias", dz.sum(axis=0))
        elif isinstance(stage, postgemm.LbrGRU):
            dz, dzh, dh, dscore = stage.backward(saved, h, dh, attention=score)
            dh = dh + matmul(dzh, self.u.T)
            add("weights_iter", matmul(h.T, dzh))
            add("bias", np.hstack([dz, dzh[:, late:]]).sum(axis=0))
        else:
            if self.p is not None:
                add("weights_projection", matmul(middle.T, dh))
                dh = matmul(dh, self.p.T)
            if isinstance(stage, postgemm.RNN):
                dz = stage.backward(saved, dh)
            else:
                dz, dc, dpeephole = stage.backward(saved, dh, dc)
                add("weights_peephole", dpeephole)
            dh = matmul(dz, self.u.T)
            add("weights_iter", matmul(h.T, dz))
            add("bias", dz.sum(axis=0))
        add("weights_layer", matmul(x.T, dz))
        return matmul(dz, self.w.T), dh, dc, dscore

    def backward(self, dy, dstate):
        dh, dc = dstate if isinstance(dstate, tuple) else (dstate, [None])
        dh, dc, dxs, dscores, sums = dh[0], dc[0], [], [], {}

        def add(name, term):
            if term is not None:
                sums[name] = sums.get(name, 0) + term

        for record, above in zip(self.tape[::-1], dy[::-1], strict=True):
            dx, dh, dc, dscore = self.step_back(record, dh + above, dc, add)
            dxs.insert(0, dx)
            dscores.insert(0, dscore)
        dstate = dh[None] if dc is None else (dh[None], dc[None])
        return np.stack(dxs), dstate, None if dscore is None else np.stack(dscores), sums


@pytest.mark.parametrize(("cell", "options"), VARIANTS)
@pytest.mark.parametrize(("hidden", "batch"), [(1, 2), (21, 70), (32, 3)])
def test_an_assembled_cell_equals_the_network_in_both_passes(isa, cell, options, hidden, batch):
    case = Case(cell, hidden=hidden, **options)
    x, given = case.inputs(steps=3, batch=batch)
    assembled = Assembled(case)
    result = assembled.forward(x, **given)
    assert error(result, case.reference(x, **given)) < 5e-6
    assert same_bits(assembled.forward(x, **given, trains=True), result)
    y, state, tape = case.net.forward_train(x, **given)
    assert error(result, (y, state)) < 5e-6

    dy, dstate = case.uniform(*y.shape), case.inputs(batch=batch)[1]["state"]
    *data, sums = assembled.backward(dy, dstate)
    expected = tape.backward(dy, dstate)
    assert error(data, (expected.x, expected.state, expected.attention)) < 1e-5
    for name in case.weights:
        assert error(sums[name].ravel(), getattr(expected, name)[0].ravel()) < 1e-5, name


@pytest.mark.parametrize(("cell", "options"), VARIANTS[:7])
@pytest.mark.parametrize(("data", "shift"), [("u8", 120.5), ("s8", 0)])
def test_int8_accumulators_give_the_quantized_network(isa, cell, options, data, shift):
    case = Case(cell, hidden=21, **options)
    x, given = case.inputs(steps=1, batch=40)
    factors = case.rng.uniform(100, 150, case.weights["weights_layer"][0].shape[2:])
    multipliers = {"weights_layer": factors, "weights_iter": factors}
    if "projection" in options:
        multipliers["weights_projection"] = case.rng.uniform(100, 150, 6)
    weights, sums = {}, []
    for name, each in multipliers.items():
        weights[name], compensation = reorder.quantize_weights(case.weights[name], each)
        sums.append(compensation[0, 0])
    net = case.net.quantize(
        data_multiplier=90, data_shift=shift, data=data, weights_multipliers=factors,
        projection_multipliers=multipliers.get("weights_projection"),
    )  # fmt: skip
    assembled = Assembled(
        case,
        rnnprim.gemm_int8,
        weights,
        postgemm.Quantization(90, multipliers.get("weights_projection"), shift, sums[2:], data),
        quantization=postgemm.Quantization(90, factors, shift, sums[:2], data),
    )
    h, *c = given["state"] if cell == "lstm" else [given["state"]]
    x, h = quantized(x, 90, shift, data), quantized(h, 90, shift, data)
    given["state"] = (h, *c) if c else h
    (y, state), (expected, final) = assembled.forward(x, **given), net(x, **given)
    assert y.dtype == BYTES[data]
    assert np.abs(y.astype(int) - expected).max() <= 1
    assert np.mean(y != expected) < 0.01
    if c:
        assert error(state[1], final[1]) < 1e-5


def test_the_projection_requantizes_by_its_formula(isa):
    rng = np.random.default_rng(0)
    z, sums = rng.integers(-9000, 9000, (9, 37), np.int32), rng.integers(-300, 300, 37)
    factors = 2.0 ** rng.integers(4, 8, 37)
    stage = postgemm.Projection(37, quantization=postgemm.Quantization(64, factors, 28, [sums]))
    expected = quantized((z - 28 * sums) / (factors * 64), 64, 28, "u8")
    assert same_bits(stage.forward(z), expected)
    assert same_bits(stage.forward(z.astype(z.dtype.newbyteorder())), expected)
    floats = stage.forward(z, out=np.empty(z.shape, np.float32))
    assert (floats == (expected - 28.0) / 64).all()


def test_a_float_h_is_quantized_on_entry(isa):
    case = Case("lbr_gru", hidden=19)
    stage = stage_of(case, quantization=postgemm.Quantization(20, 50, data="s8"))
    z, zh = case.rng.integers(-999, 999, (2, 6, 57), np.int32)
    h = case.uniform(6, 19)
    assert same_bits(stage.forward(z, zh, h), stage.forward(z, zh, quantized(h, 20)))


@pytest.mark.parametrize("units", [5, 48, 2000])
def test_strides_types_threads_and_other_rows_change_no_bits(isa, units):
    rng = np.random.default_rng(units)
    stage, rows = postgemm.LSTM(units, rng.normal(size=(4, units))), 20000 // units
    z = rng.normal(size=(rows, 4 * units)).astype(np.float16)
    c = rng.normal(size=(rows, units)).astype(np.float32)
    z[1] = np.nan
    rnnprim.set_num_threads(1)
    h, new_c = stage.forward(z.astype(np.float32), c)
    assert np.isnan(h).any(axis=1).nonzero()[0].tolist() == [1]
    assert same_bits(stage.forward(z[-1:], c[-1:]), (h[-1:], new_c[-1:]))
    rnnprim.set_num_threads(3)
    out = scattered(rng, np.zeros_like(h, np.float16))
    got = stage.forward(scattered(rng, z), scattered(rng, c), out=out)
    assert got[0] is out
    np.testing.assert_array_equal(out, h.astype(np.float16))
    np.testing.assert_array_equal(got[1], new_c)


def test_a_nan_attention_stays_in_its_row(isa):
    stage, ones = postgemm.LbrGRU(3), np.ones((500, 3), np.float32)
    attention, saved = ones[:, :1] / 2, np.empty((500, stage.saved_size), np.float32)
    attention[0] = np.nan
    stage.forward(np.tile(ones, 3), np.tile(ones, 3), ones, attention=attention, saved=saved)
    assert np.isfinite(np.hstack(stage.backward(saved, ones, ones, attention=attention))[1:]).all()


def test_an_empty_batch_gives_empty_results():
    h, c = postgemm.LSTM(3).forward(np.ones((0, 12)), np.ones((0, 3)))
    assert h.shape == c.shape == (0, 3)


Z, C, Q = np.ones((2, 12), np.float32), np.ones((2, 3), np.float32), postgemm.Quantization(8, 8)
LSTM, INT8 = postgemm.LSTM(3), postgemm.LSTM(3, quantization=Q)
BAD = [
    (lambda: postgemm.RNN(0), ValueError, "units must be from 1"),
    (lambda: postgemm.LbrGRU(3, np.ones((3, 3))), ValueError, r"bias has shape .* \(4, 3\)"),
    (lambda: postgemm.LSTM(3, peephole=C), ValueError, "peephole has shape"),
    (lambda: postgemm.RNN(3, activation="gelu"), ValueError, "activation must be one of"),
    (lambda: postgemm.RNN(3, quantization=8), TypeError, "quantization must be"),
    (lambda: postgemm.RNN(3, quantization=Q._replace(data_shift=1)), ValueError, "is missing"),
    (lambda: postgemm.RNN(3, quantization=Q._replace(compensation=[C])), ValueError, "of 2 arrays"),
    (lambda: postgemm.Projection(3, quantization=Q._replace(data_multiplier=0)), ValueError, "pos"),
    (lambda: LSTM.forward(C, C), ValueError, r"z has shape \(2, 3\); expected \(batch, 12\)"),
    (lambda: LSTM.forward(Z, C[:1]), ValueError, r"c has shape \(1, 3\); expected \(2, 3\)"),
    (lambda: LSTM.forward(Z.astype("i4"), C), TypeError, "no quantization"),
    (lambda: LSTM.forward(Z, C, out=C), ValueError, "out overlaps c"),
    (lambda: LSTM.forward(Z, C, out=C.astype("u1")), TypeError, "out has dtype uint8"),
    (lambda: LSTM.forward(Z, C, saved=Z.copy()), ValueError, r"saved has shape .* \(2, 15\)"),
    (lambda: LSTM.forward(Z, C, saved=np.ones((2, 15), "f2")), TypeError, "expected float32"),
    (lambda: LSTM.backward(None, C, C), TypeError, "saved must be an array"),
    (lambda: INT8.forward(Z, C), TypeError, "expected int32"),
    (lambda: INT8.forward(Z.astype("i4"), C, out=C.astype("i1")), TypeError, "expected uint8"),
    (lambda: INT8.backward(Z, C, C), ValueError, "quantized cell"),
]


@pytest.mark.parametrize(("call", "kind", "words"), BAD, ids=[words for *_, words in BAD])
def test_bad_input_is_named(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
