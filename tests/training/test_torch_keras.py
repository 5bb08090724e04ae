"""Keras layers on the torch backend give Keras's results and gradients after `accelerate`."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import pytest
import torch
from cases import error
from keras import layers
from modules import in_rnnprim, tensors

from rnnprim.torch import accelerate, report, restore

WHOLE = {"return_sequences": True, "return_state": True, "bias_initializer": "random_normal"}
LAYERS = {
    "lstm": lambda: layers.LSTM(7),
    "gru": lambda: layers.GRU(7, **WHOLE),
    "gru, reset before": lambda: layers.GRU(7, reset_after=False, go_backwards=True, **WHOLE),
    "rnn": lambda: layers.SimpleRNN(7, "relu", use_bias=False, go_backwards=True),
    "hard gates": lambda: layers.LSTM(7, "sigmoid", "hard_sigmoid", **WHOLE),
    "cell": lambda: layers.RNN(layers.GRUCell(7), return_sequences=True),
    "stateful": lambda: layers.LSTM(7, stateful=True),
    "dropout": lambda: layers.GRU(7, dropout=0.4, seed=1, **WHOLE),
    "both ways": lambda: layers.Bidirectional(layers.LSTM(7, **WHOLE)),
}


def twins(make):
    made = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        made.append(make())
        made[-1].build((4, 6, 5))
    return accelerate(made[0]), made[1]


def outcome(layer, second_order=False, **options):
    torch.manual_seed(1)
    x = torch.randn(4, 6, 5, requires_grad=True)
    results = tensors(layer(x, training=True, **options))
    loss = sum((result * torch.randn(result.shape)).sum() for result in results)
    if second_order:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    leaves = [x, *(weight.value for weight in layer.trainable_weights)]
    return [each.detach() for each in (*results, *torch.autograd.grad(loss, leaves))]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_kerass_results_and_gradients(name):
    ours, theirs = twins(LAYERS[name])
    mask = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 1, 0, 1, 1], [0] * 6, [1] * 6]).bool()
    calls = [{}, {"mask": mask}]
    if name != "hard gates":  # PyTorch has no second derivative of those
        calls.append({"second_order": True})
    for options in calls:
        assert error(outcome(ours, **options), outcome(theirs, **options)) < 2e-5, options
        assert in_rnnprim(ours)


def stack():
    return keras.Sequential([layers.GRU(7, return_sequences=True, name="low"), layers.LSTM(3)])


def test_a_model_fits_and_saves_as_before(tmp_path):
    models, x, y = twins(stack), torch.randn(4, 6, 5), torch.randn(4, 3)
    for model in models:
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(x, y, epochs=2, shuffle=False, verbose=0)
    assert in_rnnprim(models[0]) and report(models[0])[0].name == "low"
    models[0].save(tmp_path / "model.keras")
    torch.testing.assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), models[1](x))
    assert not any(row.in_rnnprim for row in report(restore(models[0])))


def test_a_frozen_model_follows_set_weights_in_its_precision():
    (ours, theirs), x = twins(stack), torch.randn(4, 6, 5)
    accelerate(ours, frozen=True, precision="bf16")
    for _ in range(2):
        assert 1e-4 < error(*(model.predict(x, verbose=0) for model in (ours, theirs))) < 2e-2
        for model in ours, theirs:
            model.set_weights([-weight for weight in model.get_weights()])


def test_what_the_core_lacks_stays_in_keras():
    with pytest.warns(UserWarning, match="rnnprim has no activation elu"):
        accelerate(layers.LSTM(7, "elu"))
    ours, theirs = twins(lambda: layers.LSTM(7, recurrent_dropout=0.5, seed=1))
    assert error(outcome(ours), outcome(theirs)) == 0
    assert report(ours)[0].reason == "its dropout is inside the time loop"
