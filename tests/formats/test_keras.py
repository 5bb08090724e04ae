"""Layers of the real Keras, live and in both of its file formats, against Keras itself."""

import json
import sys

import h5py
import keras
import numpy as np
import pytest
from keras import layers

from rnnprim.formats import from_keras, load

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

X = np.random.default_rng(0).standard_normal((4, 4, 3), np.float32)  # square, so any layout fits
FORMATS = ["live", "keras", "h5"]


def sweep():
    """Each layer maps three channels to five, or ten."""
    kinds = [(layers.SimpleRNN, {}), (layers.LSTM, {})]
    kinds += [(layers.GRU, {"reset_after": after}) for after in (True, False)]
    for kind, fixed in kinds:
        variants = [{}, {"use_bias": False}, {"go_backwards": True}, {"dropout": 0.5}]
        variants += [{"activation": name} for name in ("relu", "sigmoid", "leaky_relu", None)]
        variants += [{"recurrent_activation": "hard_sigmoid"}] * (kind is not layers.SimpleRNN)
        for options in variants:
            yield kind(5, return_sequences=True, **fixed, **options)
        for mode in ("concat", "sum"):
            yield layers.Bidirectional(kind(5, return_sequences=True, **fixed), merge_mode=mode)
    yield layers.RNN(layers.LSTMCell(5), return_sequences=True)
    yield layers.RNN([layers.GRUCell(5) for _ in range(3)], return_sequences=True)
    stack = layers.RNN([layers.LSTMCell(5), layers.LSTMCell(5)], return_sequences=True)
    yield layers.Bidirectional(stack)
    half_frozen = layers.Bidirectional(layers.GRU(5, return_sequences=True))
    half_frozen.forward_layer.trainable = False
    yield half_frozen


def model_of(*parts):
    """The layers side by side, with random weights: Keras starts most biases at zero."""
    x = keras.Input((None, 3))
    model = keras.Model(x, [part(x) for part in parts])
    rng = np.random.default_rng(1)
    model.set_weights([rng.uniform(-0.5, 0.5, weight.shape) for weight in model.weights])
    return model


def convert(model, layer, form, folder):
    if form == "live":
        return from_keras(layer)
    path = folder / f"m.{form}"
    if not path.exists():
        model.save(path)
    return load(path, layer.name)


def assert_matches(net, layer):
    y, _ = net(X)
    y = y[:, ::-1] if getattr(layer, "go_backwards", False) else y
    np.testing.assert_allclose(y, layer(X).detach(), atol=3e-6, rtol=1e-5, err_msg=layer.name)


@pytest.fixture(scope="module")
def swept():
    return model_of(*sweep())


@pytest.mark.parametrize("form", FORMATS)
def test_layers_match_keras_across_their_options(swept, form, tmp_path):
    for layer in swept.layers[1:]:
        assert_matches(convert(swept, layer, form, tmp_path), layer)


@pytest.mark.parametrize("form", ["keras", "h5"])
def test_layers_are_found_inside_nested_models(form, tmp_path):
    first, second = (layers.LSTM(3, return_sequences=True, name=name) for name in ("a", "b"))
    wrapped = layers.GRU(2, return_sequences=True, name="c")
    inner = keras.Sequential([first, layers.Dense(3), second], name="inner")
    rows = keras.Sequential([layers.Reshape((-1, 1, 3)), layers.TimeDistributed(wrapped, name="t")])
    model = model_of(inner, rows)
    for layer in (first, second, wrapped):
        assert_matches(convert(model, layer, form, tmp_path), layer)
    with pytest.raises(ValueError, match=r"3 recurrent layers; .*'inner\.a', 'inner\.b'"):
        load(tmp_path / f"m.{form}")


@pytest.mark.parametrize("form", ["live", "keras"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_weights_are_widened(form, dtype, tmp_path):
    layer = layers.LSTM(5, dtype=dtype, recurrent_initializer="zeros")
    net = convert(model_of(layer), layer, form, tmp_path)
    kernel = net.weights["weights_layer"][0].reshape(3, 20)
    np.testing.assert_array_equal(kernel, layer.get_weights()[0].astype(np.float32))


@pytest.mark.parametrize("form", FORMATS)
def test_unsupported_options_are_refused_by_name(form, tmp_path):
    other = layers.GRU(2, activation="relu", go_backwards=True)
    cases = {
        "activation='gelu'": layers.LSTM(2, activation="gelu"),
        "recurrent_activation='tanh'": layers.GRU(2, recurrent_activation="tanh"),
        "merge_mode='mul'": layers.Bidirectional(layers.GRU(2), merge_mode="mul"),
        "go_backwards": layers.Bidirectional(
            layers.GRU(2, go_backwards=True), backward_layer=layers.GRU(2)
        ),
        "differ in activation": layers.Bidirectional(layers.GRU(2), backward_layer=other),
        "differ in units": layers.RNN([layers.GRUCell(2), layers.GRUCell(3)]),
    }
    model = model_of(*cases.values())
    for cause, layer in cases.items():
        with pytest.raises(ValueError, match=f"layer '{layer.name}': .*{cause}"):
            convert(model, layer, form, tmp_path)


def test_what_is_no_built_recurrent_layer_is_refused():
    with pytest.raises(ValueError, match="is it built"):
        from_keras(layers.LSTM(2))
    with pytest.raises(ValueError, match="ConvLSTM1D is not supported"):
        from_keras(layers.ConvLSTM1D(2, 1))
    with pytest.raises(TypeError, match="get_layer"):
        from_keras(keras.Sequential([layers.LSTM(2)]))


@pytest.fixture
def h5(tmp_path):
    model_of(layers.LSTM(5, recurrent_activation="hard_sigmoid", name="a")).save(tmp_path / "m.h5")
    return tmp_path / "m.h5"


def test_keras_2_means_another_hard_sigmoid_and_may_be_time_major(h5):
    with h5py.File(h5, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][1]["config"]["time_major"] = True
        file.attrs["model_config"] = np.bytes_(json.dumps(config))
        file.attrs["keras_version"] = np.bytes_("2.2.4-tf")
    net = load(h5)
    expected = type(net)("lstm", **net.weights, gate_activation="hard_sigmoid_0.2")
    np.testing.assert_array_equal(net(X)[0], expected(X)[0])


@pytest.mark.parametrize("fault", ["missing", "link", "another file", "100 times its size"])
def test_a_weight_that_the_file_does_not_hold_is_refused(h5, tmp_path, fault):
    with h5py.File(h5, "r+") as file:
        group = file["model_weights/a"]
        name = group.attrs["weight_names"][0]
        del group[name]
        if fault == "link":
            group[name] = h5py.ExternalLink(tmp_path / "other.h5", "kernel")
        elif fault == "another file":
            group.create_dataset(name, (3, 20), "f4", external=[(tmp_path / "raw", 0, 240)])
        elif fault != "missing":
            group.create_dataset(name, (2**40, 20), "f4", chunks=(1, 20))
    with pytest.raises(ValueError, match=rf"m\.h5: layer 'a': .*kernel.*{fault}"):
        load(h5)


@pytest.mark.parametrize("form", ["keras", "h5"])
def test_a_truncated_file_is_refused(tmp_path, form):
    path = tmp_path / f"m.{form}"
    model_of(layers.LSTM(2)).save(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(ValueError, match=rf"m\.{form}: .*truncated"):
        load(path)


def test_without_h5py_the_error_names_the_extra(h5, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"rnnprim\[keras\]"):
        load(h5)
