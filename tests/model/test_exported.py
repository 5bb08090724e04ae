"""Models as PyTorch and Keras export them, against the framework that made them."""

import io
import os

import pytest
import torch
from onnx_models import assert_close, noise
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnprim

each = pytest.mark.parametrize
pytestmark = [pytest.mark.recent, pytest.mark.filterwarnings("ignore")]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(30, 8, padding_idx=0), nn.LayerNorm(20)
        self.lstm = nn.LSTM(8, 10, 2, batch_first=True, bidirectional=True, dropout=0.1)
        self.score, self.tags = nn.Linear(20, 1), nn.Linear(20, 5)

    def forward(self, tokens):
        y, (h, _) = self.lstm(self.embed(tokens))
        weights = self.score(y).masked_fill((tokens == 0)[..., None], -1e9).softmax(1)
        tags = self.tags(nn.functional.gelu(self.norm(y))).log_softmax(-1)
        return tags, tags.argmax(-1), (weights * y).sum(1), h[-1]

    def inputs(self, rows, steps):
        return (torch.randint(30, (rows, steps)),)


class Reader(nn.Module):
    """A text-line reader: convolutions over a picture, and a GRU along its width."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Hardswish(), nn.MaxPool2d(2)),
            *(nn.Conv2d(4, 6, 3, padding=1, groups=2), nn.GroupNorm(2, 6), nn.SiLU()),
            nn.AvgPool2d((2, 1)),
        )
        self.gru, self.back = nn.GRU(12, 7, bidirectional=True), nn.ConvTranspose1d(7, 2, 4, 2, 1)

    def forward(self, picture):
        y = self.gru(self.features(picture).flatten(1, 2).permute(2, 0, 1))[0]
        y = nn.functional.normalize(nn.functional.glu(y), dim=-1)
        return self.back(y.permute(1, 2, 0)).clamp(-0.3, 0.3), y[-1], y.flip(0).cumsum(0)

    def inputs(self, rows, steps):
        return (torch.randn(rows, 1, 8, 2 * steps),)


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.rnn = nn.LSTMCell(4, 6), nn.GRUCell(6, 6), nn.RNNCell(6, 3)

    def forward(self, x, state):
        h, c = self.lstm(x, (state[0], state[1]))
        g = self.gru(h, state[2])
        new = state.clone()
        new[0], new[1], new[2] = h, c, g
        return self.rnn(g), new

    def inputs(self, rows, _):
        return torch.randn(rows, 4), torch.randn(3, rows, 6)


class Packed(nn.Module):
    def __init__(self, layer, is_sorted):
        super().__init__()
        self.layer, self.is_sorted = layer(4, 6, 2, bidirectional=True), is_sorted

    def forward(self, x, lengths):
        y, state = self.layer(pack_padded_sequence(x, lengths, True, self.is_sorted))
        y, lengths = pad_packed_sequence(y, batch_first=True)
        last = y.gather(1, (lengths - 1)[:, None, None].expand(-1, 1, 12))
        return y, last, state[0] if isinstance(state, tuple) else state

    def inputs(self, rows, steps):
        lengths = torch.cat([torch.randint(1, steps, (rows - 1,)), torch.tensor([steps])])
        return torch.randn(rows, steps, 4), lengths.sort(0, True)[0] if self.is_sorted else lengths


class Scripted(nn.Module):
    """Its loop stays a loop."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(10, 6)

    def forward(self, x):
        h, outputs = torch.zeros(x.size(0), 6), []
        for t in range(x.size(1)):
            h = torch.tanh(self.linear(torch.cat([x[:, t], h], 1)))
            outputs.append(h)
        return torch.stack(outputs, 1), h

    def inputs(self, rows, steps):
        return (torch.randn(rows, steps, 4),)


def assert_runs(module, shapes, script=False, **options):
    torch.manual_seed(0)
    for parameter in module.eval().parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    example = module.inputs(*shapes[0])
    names = [f"x{index}" for index in range(len(example))]
    if options["dynamo"]:
        source = torch.onnx.export(module, example, input_names=names, **options).model_proto
    else:
        free = {n: list(range(x.ndim)) for n, x in zip(names, example, strict=True)}
        options |= {"input_names": names, "dynamic_axes": free if shapes[1:] else None}
        file = io.BytesIO()
        torch.onnx.export(torch.jit.script(module) if script else module, example, file, **options)
        source = file.getvalue()
    model = rnnprim.Model(source)
    for shape in shapes:
        inputs = module.inputs(*shape)
        feeds = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        assert_close(model.run(None, feeds), [y.detach().numpy() for y in module(*inputs)])


@each("kind, opset", [(Tagger, 11), (Tagger, 20), (Reader, 14), (Cells, 11), (Cells, 17)])
def test_pytorchs_tracing_exporter(kind, opset):
    assert_runs(kind(), [(2, 5), (3, 9)], dynamo=False, opset_version=opset)


@pytest.mark.slow
@each("kind, optimize", [(Tagger, True), (Reader, False), (Cells, True), (Scripted, False)])
def test_pytorchs_default_exporter(kind, optimize):
    assert_runs(kind(), [(2, 5)], dynamo=True, optimize=optimize)


@each("layer, is_sorted", [(nn.LSTM, False), (nn.GRU, True), (nn.RNN, False)])
def test_packed_sequences(layer, is_sorted):
    assert_runs(Packed(layer, is_sorted), [(3, 5), (4, 9)], dynamo=False)


def test_a_scripted_loop():
    assert_runs(Scripted(), [(2, 5), (3, 9)], script=True, dynamo=False)


@pytest.mark.slow
@each("kind", ["LSTM", "GRU", "SimpleRNN"])
def test_keras(kind, tmp_path):
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    layer = getattr(layers, kind)
    model = keras.Sequential(
        [
            keras.Input((6, 3), batch_size=2),
            layers.Conv1D(4, 3, padding="causal", activation="relu"),
            layers.BatchNormalization(),
            layers.Bidirectional(layer(5, return_sequences=True)),
            layer(4),
            layers.Dense(3, "softmax"),
        ]
    )
    expected = model.predict(x := noise(2, 6, 3), verbose=0)
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    ours = rnnprim.Model(tmp_path / "model.onnx")
    assert_close(ours.run(None, {ours.get_inputs()[0].name: x}), [expected])
