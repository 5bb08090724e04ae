"""Keras files as they are published: weights alone, older layouts, wrappers and own classes."""

import io
import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers
from keras.src.legacy.saving.legacy_h5_format import save_weights_to_hdf5_group
from test_keras import FORMATS, X, assert_matches, convert, model_of

from rnnprim import from_keras, load
from rnnprim._cli import main

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
each = pytest.mark.parametrize
USUAL = {"activation": "tanh", "recurrent_activation": "sigmoid"}
ALL = {"return_sequences": True}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_weights(model, layout):
    if layout == "numbered":
        model.save_weights("m.weights.h5")
    else:
        with h5py.File("m.weights.h5", "w") as file:
            save_weights_to_hdf5_group(file, model)
    return "m.weights.h5"


@each("layout", ["numbered", "scoped"])
@each("nested", [False, True])
def test_weights_alone_load_with_the_layers_arguments(layout, nested):
    hard = {"activation": "relu", "recurrent_activation": "hard_sigmoid"}
    cases = [
        (layers.LSTM(5, name="a", **ALL), USUAL),
        (layers.LSTM(3, name="b", go_backwards=True, **hard, **ALL), hard | {"go_backwards": True}),
        (layers.GRU(5, name="c", **ALL), USUAL),
        (layers.GRU(5, name="d", reset_after=False, **ALL), USUAL),
        (layers.GRU(5, name="e", use_bias=False, **ALL), USUAL | {"reset_after": True}),
        (layers.SimpleRNN(5, "relu", name="f", **ALL), {"nonlinearity": "relu"}),
        (layers.Bidirectional(layers.LSTM(5, **ALL), name="g"), USUAL),
        (
            layers.Bidirectional(layers.GRU(5, **ALL), "sum", name="h"),
            USUAL | {"merge_mode": "sum"},
        ),
        (layers.RNN([layers.LSTMCell(3) for _ in range(3)], name="i", **ALL), USUAL),
    ]
    model = model_of(*(layer for layer, _ in cases))
    path = save_weights(model_of(model) if nested else model, layout)
    for layer, keywords in cases:
        assert_matches(load(path, layer.name, **keywords), layer)


def test_weights_alone_name_what_is_needed_and_refuse_what_is_not(capsys):
    layer = layers.GRU(2, use_bias=False, name="g", **ALL)
    model = model_of(layer)
    path = save_weights(model, "numbered")
    needs = "GRU of 2 units on 3 inputs.*activation= and recurrent_activation= and reset_after="
    with pytest.raises(ValueError, match=needs):
        load(path, **USUAL)
    with pytest.raises(ValueError, match="merge_mode='sum' does not apply"):
        load(path, **USUAL, reset_after=True, merge_mode="sum")
    with pytest.raises(TypeError, match="go_backwards"):
        load(path, go_backwards="no")
    model.save("m.keras")
    with pytest.raises(ValueError, match="activation= is for a Keras layer that was saved without"):
        load("m.keras", activation="relu")

    assert main(["inspect", path]) == 0
    assert "--activation and --recurrent-activation and --reset-after" in capsys.readouterr().out
    options = "--activation tanh --recurrent-activation sigmoid --reset-after"
    assert main(["convert", path, "-o", "net", *options.split()]) == 0
    assert_matches(load("net"), layer)


class Tagger(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.encoder = layers.LSTM(4, name="encoder", **ALL)

    def call(self, x):
        return self.encoder(x)


def test_a_layer_in_a_subclassed_model_loads_like_weights_alone():
    model = Tagger()
    model(X)
    model.save("m.keras")
    for path in ("m.keras", save_weights(model, "numbered")):
        assert_matches(load(path, "encoder", **USUAL), model.encoder)


@each("form", FORMATS)
def test_frozen_stateful_and_unusually_named_layers_match(form, tmp_path):
    def stack():
        return layers.RNN([layers.GRUCell(3, name="top_9"), layers.GRUCell(3, name="a")], **ALL)

    back = layers.LSTM(3, go_backwards=True, name="other", **ALL)
    parts = [
        layers.LSTM(3, use_bias=False, name="backward_lstm", **ALL),
        stack(),
        layers.Bidirectional(stack()),
        layers.Bidirectional(layers.LSTM(3, name="backward_x", **ALL), name="backward_y"),
        layers.Bidirectional(layers.LSTM(3, **ALL), backward_layer=back),
    ]
    model = model_of(model_of(*parts))
    parts[0].cell.kernel.trainable = False
    parts[1].cell.cells[0].trainable = False
    parts[3].forward_layer.cell.recurrent_kernel.trainable = False
    for layer in parts:
        assert_matches(convert(model, layer, form, tmp_path), layer)

    stateful = layers.LSTM(3, stateful=True, dropout=0.1, **ALL)
    model = keras.Sequential([keras.Input(batch_shape=X.shape), stateful])
    (tmp_path / "second").mkdir()
    assert_matches(convert(model, stateful, form, tmp_path / "second"), stateful)


class GRUCell(layers.GRUCell):
    """It has the name of Keras's class."""


class LSTM(layers.LSTM):
    """So has this."""


@each("form", FORMATS)
def test_an_own_class_is_refused_whatever_its_name(form, tmp_path):
    cases = [layers.RNN(GRUCell(2)), layers.RNN([layers.GRUCell(2), GRUCell(2)])]
    cases += [LSTM(2)] * (form != "h5")  # there, Keras records nothing but the name
    model = model_of(*cases)
    for layer in cases:
        with pytest.raises(ValueError, match=r"(GRUCell|LSTM) comes from .*not from Keras"):
            convert(model, layer, form, tmp_path)


def test_an_own_activation_of_a_live_layer_is_refused():
    def tanh(x):
        return x

    layer = layers.LSTM(2, activation=tanh)
    layer.build(X.shape)
    with pytest.raises(ValueError, match=r"tanh comes from|activation=.*tanh.* is not supported"):
        from_keras(layer)


@pytest.fixture(scope="module")
def lstm():
    layer = layers.LSTM(5, name="lstm", **ALL)
    model_of(layer)
    return layer


def described(layer, name="lstm"):
    return {"class_name": "LSTM", "config": layer.get_config() | {"name": name}}


def sequential(*parts, name="model"):
    return {"class_name": "Sequential", "config": {"name": name, "layers": list(parts)}}


def write_scoped(group, weights, model=None):
    """As Keras 2 does, with the names as byte strings, in reverse and cut into two lists."""
    with h5py.File("m.h5", "w") as file:
        file.attrs["keras_version"] = np.bytes_("2.2.4")
        if model:
            file.attrs["model_config"] = json.dumps(model)
        group = file.create_group(f"model_weights/{group}" if model else group)
        group.update(weights)
        names = np.array(list(weights)[::-1], "S")
        group.attrs.update(weight_names0=names[:1], weight_names1=names[1:])
    return "m.h5"


def named(scope, arrays):
    roles = "kernel", "recurrent_kernel", "bias"
    return {f"{scope}{role}:0": array for role, array in zip(roles, arrays, strict=True)}


@each("scope", ["", "lstm/", "lstm_3/", "lstm/lstm_cell_7/", "model/lstm/lstm_cell/"])
def test_keras_2_scopes(lstm, scope):
    weights = named(scope, lstm.get_weights())
    assert_matches(load(write_scoped("lstm", weights, sequential(described(lstm)))), lstm)
    assert_matches(load(write_scoped("lstm", weights), "lstm", **USUAL), lstm)
    weights[f"{scope}input_gate_peephole_weights:0"] = np.ones(5)
    for model, keywords in ((sequential(described(lstm)), {}), (None, USUAL)):
        with pytest.raises(ValueError, match="input_gate_peephole_weights"):
            load(write_scoped("lstm", weights, model), **keywords)


@each("scope", ["rows/", "rows/lstm_cell/", "rows_1/lstm_cell_4/"])
def test_keras_2_names_the_weights_in_time_distributed_after_the_wrapper(lstm, scope):
    rows = {"class_name": "TimeDistributed", "config": {"name": "rows", "layer": described(lstm)}}
    weights = named(scope, lstm.get_weights())
    assert_matches(load(write_scoped("rows", weights, sequential(rows))), lstm)
    weights |= named("next/", [-array for array in lstm.get_weights()])
    model = sequential(sequential(rows, described(lstm, "next"), name="inner"))
    assert_matches(load(write_scoped("inner", weights, model), "lstm"), lstm)


def test_cudnn_layers_load(lstm):
    kernel, recurrent, bias = lstm.get_weights()
    arrays = [
        np.hstack([gate.T.reshape(gate.shape) for gate in np.hsplit(matrix, 4)])
        for matrix in (kernel, recurrent)
    ]
    weights = named("fast/", [*arrays, np.concatenate([bias - 1, np.ones_like(bias)])])
    model = sequential({"class_name": "CuDNNLSTM", "config": {"name": "fast", "units": 5}})
    assert_matches(load(write_scoped("fast", weights, model)), lstm)
    assert_matches(load(write_scoped("fast", weights), **USUAL), lstm)


def numbered(group, arrays):
    with h5py.File(data := io.BytesIO(), "w") as file:
        file.update({f"{group}/vars/{index}": array for index, array in enumerate(arrays)})
    return data.getvalue()


@each("folder", ["", "model/", "model\\"])
@each("group", ["layers\\lstm\\cell", "_layer_checkpoint_dependencies/lstm/cell"])
def test_older_and_windows_archives(lstm, group, folder):
    with zipfile.ZipFile("m.keras", "w") as archive:
        archive.writestr(f"{folder}config.json", json.dumps(sequential(described(lstm))))
        archive.writestr(f"{folder}metadata.json", '{"keras_version": "2.13.1"}')
        archive.writestr(f"{folder}model.weights.h5", numbered(group, lstm.get_weights()))
    assert_matches(load("m.keras"), lstm)


@each("suffixes", [("", "_2", "_4"), ("", "_1", "_2")])
def test_keras_2_13_counts_each_layer_with_weights_twice(lstm, suffixes):
    old = "_layer_checkpoint_dependencies"
    with h5py.File(data := io.BytesIO(), "w") as file:
        file.create_group(f"{old}/sequential/vars")  # a model without weights counts once
        for suffix, gain in zip(suffixes, (2, 3, 1), strict=True):
            for index, array in enumerate(lstm.get_weights()):
                file[f"{old}/sequential_1/{old}/lstm{suffix}/cell/vars/{index}"] = gain * array
    inner = sequential(*(described(lstm, name) for name in "abc"), name="inner")
    with zipfile.ZipFile("m.keras", "w") as archive:
        archive.writestr("config.json", json.dumps(sequential(sequential(), inner)))
        archive.writestr("model.weights.h5", data.getvalue())
    assert_matches(load("m.keras", "c"), lstm)


def test_weights_alone_pair_a_backward_layer_of_another_name(lstm):
    weights = named("both/forward_lstm/lstm_cell/", lstm.get_weights())
    weights |= named("both/backward_lstm_1/lstm_cell/", [0 * w for w in lstm.get_weights()])
    assert_matches(load(write_scoped("both", weights), **USUAL, merge_mode="sum"), lstm)


def test_weights_of_an_unknown_keras_need_the_slope_of_hard_sigmoid(lstm, tmp_path):
    (tmp_path / "m.h5").write_bytes(numbered("layers\\lstm\\cell", lstm.get_weights()))
    with pytest.raises(ValueError, match=r"hard_sigmoid_0\.2"):
        load("m.h5", activation="tanh", recurrent_activation="hard_sigmoid")
    net = load("m.h5", "lstm", activation="tanh", recurrent_activation="hard_sigmoid_0.2")
    assert net.gate_activation == "hard_sigmoid_0.2"
    (tmp_path / "m.h5").write_bytes(numbered("layers/lstm/cell", [*lstm.get_weights(), X]))
    with pytest.raises(ValueError, match="cell/vars/3"):
        load("m.h5", **USUAL)


def test_a_weight_of_the_layer_beside_its_cell_is_refused(lstm, tmp_path):
    (tmp_path / "own.h5").write_bytes(numbered("layers/own/cell", lstm.get_weights()))
    with h5py.File("own.h5", "r+") as file:
        file["layers/own/vars/0"] = X
    write_scoped("own", named("own/lstm_cell/", lstm.get_weights()) | {"own/gain:0": X})
    for path in ("own.h5", "m.h5"):
        with pytest.raises(ValueError, match=r"also has the weights '.*own/(vars/0|gain)"):
            load(path, **USUAL)


def test_an_unzipped_model_loads(lstm):
    keras.Sequential([keras.Input((None, 3)), lstm]).save("folder", zipped=False)
    assert_matches(load("folder"), lstm)


@each("name", ["ckpt", "ckpt.index", "ckpt.data-00000-of-00001", ".", "saved_model.pb"])
def test_tensorflows_own_formats_are_named(name, tmp_path):
    for file in ("ckpt.index", "ckpt.data-00000-of-00001", "saved_model.pb"):
        (tmp_path / file).write_bytes(b"\x08\x01")
    with pytest.raises(ValueError, match=r"TensorFlow's own format.*\.keras"):
        load(name)
