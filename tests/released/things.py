"""One object of each kind that a release can pickle, and a use of it that reads all that it holds.

Run under a release, `python things.py FOLDER` adds its pickles and their results to the fixtures.
Tapes, packed weights and the stages of `postgemm` cannot be pickled.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import rnnprim
import rnnprim.torch
from rnnprim import postgemm


def noise(*shape):
    return np.array(np.random.default_rng([0, *shape]).uniform(-0.5, 0.5, shape), np.float32)


X, H = noise(5, 2, 3), noise(2, 3)
MODEL = Path(__file__).parents[1] / "model" / "version2.safetensors"


def network(cell="lstm", gates=4, directions=1, **options):
    weights = noise(2, 2, directions, 3, gates, 3)
    return rnnprim.RNN(cell, *weights, **options)


def full_lstm():
    extras = {"weights_peephole": noise(2, 2, 3, 3), "weights_projection": noise(2, 2, 3, 3)}
    return network(directions=2, direction="sum", bias=noise(2, 2, 4, 3), **extras)


def static_int8():
    return network().quantize(data_multiplier=127, data_shift=128, weights_multipliers=250)


def begun(stream, *args, **keywords):
    stream(*args, **keywords)
    return stream


def gradients():
    y, _, tape = full_lstm().forward_train(X)
    return tape.backward(y)


def read_gradients(g):
    weights = g.weights_layer, g.weights_iter, g.bias, g.weights_peephole, g.weights_projection
    return g.x, g.state, weights


def read_report(report):
    return report.error, report.tolerance, [ord(letter) for letter in str(report)]


def feeds(model):
    shapes = {p.name: [n if type(n) is int else 2 for n in p.shape] for p in model.get_inputs()}
    return {name: noise(*shape) for name, shape in shapes.items()} | {"flag": np.array(True)}


def model_report():
    model = rnnprim.Model(MODEL)
    return rnnprim.calibrate(model, [feeds(model)], tolerance=0.01)[1]


def fixed_point():
    return postgemm.Quantization(127, 150, 128, ([1.0, 2.0], [3.0, 4.0]))


def run(net):
    return net(X)


def run_module(module):
    return module(torch.from_numpy(X))


def run_cell(cell):
    return cell(torch.from_numpy(H))


def spelt(thing):
    return [ord(letter) for letter in repr(thing)]


def accelerated(*modules, **options):
    return rnnprim.torch.accelerate(nn.Sequential(*modules), **options)


# For each name, how to make the thing and how to use it.
FIRST = {
    "peepholes and a projection": (full_lstm, run),
    "static int8": (static_int8, run),
    "relu leftwards": (lambda: network("rnn", 1, activation="relu", direction="right2left"), run),
    "lbr_gru stream": (lambda: begun(network("lbr_gru", 3).stream(2), X), run),
    "augru stream": (
        lambda: begun(network("vanilla_augru", 3).stream(2), X, attention=X[..., :1]),
        lambda stream: stream(X, attention=X[..., 1:2]),
    ),
    "gradients": (gradients, read_gradients),
    "report": (lambda: rnnprim.calibrate(network(), [X], tolerance=0.01)[1], read_report),
    "layout": (lambda: rnnprim.matmul_layout(X, H.T), spelt),
    "int8 linear": (lambda: rnnprim.Linear(noise(3, 3), noise(3)).astype("int8"), run),
    "postgemm Quantization": (fixed_point, spelt),
    "torch RNN": (lambda: rnnprim.torch.RNN(3, 2, nonlinearity="relu"), run_module),
    "torch LSTM": (lambda: rnnprim.torch.LSTM(3, 3, bidirectional=True, proj_size=2), run_module),
    "torch GRU": (lambda: rnnprim.torch.GRU(3, 2, 2, batch_first=True), run_module),
    "torch AUGRU": (
        lambda: rnnprim.torch.AUGRU(3, 2),
        lambda module: module(torch.from_numpy(X), torch.from_numpy(X[..., :1]).abs()),
    ),
    "accelerated": (lambda: accelerated(nn.Linear(3, 3), nn.LSTM(3, 2)), run_module),
}
SECOND = {
    "pairs of precisions": (lambda: network().astype([("f32", "int16"), "f16"]), run),
    "int16 linear": (lambda: rnnprim.Linear(noise(3, 3)).astype("int16"), run),
    "f16 model": (lambda: rnnprim.Model(MODEL).astype("f16"), lambda m: m.run(None, feeds(m))),
    "model report": (model_report, read_report),
    "model inputs": (
        lambda: rnnprim.Model(MODEL).get_inputs(),
        lambda ports: spelt([(port.name, port.type, port.shape) for port in ports]),
    ),
    "profile": (
        lambda: (model := rnnprim.Model(MODEL)).profile(feeds(model)),
        lambda profile: [(spelt(row[:2]), row[2:]) for row in profile],
    ),
    "torch RNNCell": (lambda: rnnprim.torch.RNNCell(3, 2), run_cell),
    "torch LSTMCell": (lambda: rnnprim.torch.LSTMCell(3, 2), run_cell),
    "torch GRUCell": (lambda: rnnprim.torch.GRUCell(3, 2), run_cell),
    "accelerated cell": (lambda: accelerated(nn.GRUCell(3, 2)), run_cell),
    "frozen in f16": (
        lambda: accelerated(nn.GRU(3, 2), frozen=True, precision="f16").eval(),
        run_module,
    ),
    "Scan leftwards": (
        lambda: rnnprim.torch.Scan(nn.GRUCell(3, 3), reverse=True, strict=True),
        lambda layer: layer(torch.from_numpy(X), torch.from_numpy(H)),
    ),
    "torch report": (
        lambda: rnnprim.torch.report(accelerated(nn.GRU(3, 2))),
        lambda report: spelt([(row.name, row.in_rnnprim) for row in report]),
    ),
}


def numbers(result):
    """All those in a nest of arrays."""
    if isinstance(result, tuple | list):
        return [number for part in result for number in numbers(part)]
    return [] if result is None else np.ravel(result).astype(float).tolist()


def results(name, thing):
    with torch.no_grad():
        return numbers((FIRST | SECOND)[name][1](thing))


if __name__ == "__main__":
    torch.manual_seed(0)
    kinds, stored = (FIRST | SECOND if hasattr(rnnprim, "Model") else FIRST), {}
    for name, (make, _) in kinds.items():
        data = pickle.dumps(thing := make())
        stored[name] = data, results(name, thing)
    Path(sys.argv[1], "things.pickle").write_bytes(pickle.dumps(stored))
