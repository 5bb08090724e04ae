"""`RNN.trace` against the cells' equations, in float64."""

import numpy as np
import pytest
from cases import KINDS, Case, error, same_bits

OPTIONS = {"activation": "relu", "alpha": -0.5, "gate_activation": "hard_sigmoid_0.2"}


def one_step(cell, weights, x, h, c, attention, usual):
    def gate(z):
        return 1 / (1 + np.exp(-z)) if usual else np.clip(0.2 * z + 0.5, 0, 1)

    def squash(z):
        return np.tanh(z) if usual else np.where(z > 0, z, -0.5 * z)

    bias, recurrent = weights["bias"], weights["weights_iter"]
    zx, zh = np.tensordot(x, weights["weights_layer"], 1), np.tensordot(h, recurrent, 1)
    z = zx + zh + bias[: len(zx)]
    if cell == "rnn":
        return {"h": squash(z[0])}
    if cell == "lstm":
        peep = weights.get("weights_peephole", np.zeros((3, 1)))
        i, f, g = gate(z[0] + peep[0] * c), gate(z[1] + peep[1] * c), squash(z[2])
        c = f * c + i * g
        o = gate(z[3] + peep[2] * c)
        h = o * squash(c) @ weights.get("weights_projection", np.eye(len(c)))
        return {"h": h, "input": i, "forget": f, "candidate": g, "output": o, "c": c}
    u, r = gate(z[0]), gate(z[1])
    late = r * (zh[2] + bias[3]) if cell.startswith("lbr") else (r * h) @ recurrent[:, 2]
    n, keep = squash(zx[2] + bias[2] + late), (1 - attention) * u
    return {"h": keep * h + (1 - keep) * n, "update": u, "reset": r, "candidate": n}


@pytest.mark.parametrize("usual", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_every_value_follows_the_equations(isa, kind, usual):
    options = (
        {} if usual else {k: v for k, v in OPTIONS.items() if kind != "rnn" or "gate" not in k}
    )
    case = Case(**KINDS[kind], layers=2, direction="concat", **options)
    x, given = case.inputs(5, 3, state=False)
    lengths, reset = [2, 5, 0], np.zeros((5, 3), bool)
    reset[3, 1] = True
    traces = case.net.trace(x, lengths=lengths, reset=reset, **given)
    attention = given.get("attention", np.zeros((5, 3, 1)))
    for layer, trace in enumerate(traces):
        expected = {name: np.zeros(array.shape) for name, array in trace.items()}
        for row, steps in (0, [0, 1]), (1, [0, 1, 2]), (1, [3, 4]):
            for d in 0, 1:
                weights = {name: np.float64(w[layer][d]) for name, w in case.weights.items()}
                h, c = np.zeros(case.state_size), np.zeros(case.hidden_size)
                for t in steps[:: 1 - 2 * d]:
                    values = one_step(case.cell, weights, x[t, row], h, c, attention[t, row], usual)
                    assert values.keys() == trace.keys()
                    for name, value in values.items():
                        expected[name][t, row, d] = value
                    h, c = values["h"], values.get("c")
        for name, array in trace.items():
            assert array.dtype == np.float32 and error(array, expected[name]) < 5e-6
            assert not array[2:, 0].any() and not array[:, 2].any()
        x = expected["h"].reshape(5, 3, -1)
    assert len(traces) == 2


def test_a_trace_has_the_bits_and_layout_of_the_call(precision):
    case = Case(layers=2, batch_first=True)
    net, (x, given) = case.in_precision(precision), case.inputs(4, 3)
    (y, (_, c)), traces = net(x, **given), net.trace(x, **given)
    assert same_bits(traces[1]["h"][:, :, 0], y)
    assert same_bits(np.stack([trace["c"][:, -1, 0] for trace in traces]), c)
    assert net.trace(x[0])[0]["forget"].shape == (4, 1, 7)
    assert net.trace(x[:, :0])[0]["c"].shape == (3, 0, 1, 7)
