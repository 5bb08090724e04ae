"""Published models, against PyTorch or ONNX Runtime on the same layer."""

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from cases import error
from fetch import fetch

from rnnprim import load, read_tensors

SILERO = "silero-vad==6.3"


def noise(net, scale=1.0):
    return scale * np.random.default_rng(0).standard_normal((20, 2, net.input_size), np.float32)


def assert_matches_torch(net, module, state, scale=1.0):
    module.load_state_dict(state)
    x = noise(net, scale)
    expected = module.double()(torch.from_numpy(x).double())[0].detach().numpy()
    assert error(net(x)[0], expected) < 1e-5


def test_resemblyzer_speaker_encoder():
    path = fetch("Resemblyzer==0.1.4", "resemblyzer/pretrained.pt")
    state = torch.load(path, map_location="cpu")["model_state"]
    arrays = read_tensors(path)
    for key, tensor in state.items():
        np.testing.assert_array_equal(arrays[f"model_state.{key}"], tensor)
    lstm = {key[5:]: tensor for key, tensor in state.items() if key.startswith("lstm.")}
    assert_matches_torch(load(path), torch.nn.LSTM(40, 256, 3), lstm, scale=0.01)


@pytest.mark.parametrize("name", ["enc", "dec"])
def test_g2p_encoder_and_decoder(name):
    path = fetch("g2p-en==2.1.0", "g2p_en/checkpoint20.npz")
    with np.load(path) as arrays:
        state = {
            f"{kind}_{side}_l0": torch.from_numpy(arrays[f"{name}_{kind[0]}_{side}"])
            for kind in ("weight", "bias")
            for side in ("ih", "hh")
        }
    assert_matches_torch(load(path, name), torch.nn.GRU(256, 256), state)


def test_silero_cell():
    path = fetch(SILERO, "silero_vad/data/silero_vad_16k.safetensors")
    tensors = safetensors.torch.load_file(path)
    state = {f"{key.split('.')[-1]}_l0": tensors[key] for key in tensors if "lstm" in key}
    assert_matches_torch(load(path), torch.nn.LSTM(128, 128), state)


def test_sileros_streaming_model_has_no_recurrent_node():
    with pytest.raises(ValueError, match="holds no recurrent layer"):
        load(fetch(SILERO, "silero_vad/data/silero_vad.onnx"))


@pytest.mark.parametrize(
    ("package", "member", "tolerance"),
    [
        (SILERO, "silero_vad/data/silero_vad_16k_sequence.onnx", 1e-5),
        ("ddddocr==1.6.1", "ddddocr/common.onnx", 1e-5),
        ("ddddocr==1.6.1", "ddddocr/common_old.onnx", 3e-2),  # the runtime rounds x and h to 8 bits
    ],
)
def test_onnx_models(package, member, tolerance):
    path = fetch(package, member)
    net, model = load(path), onnx.load(path)
    (node,) = [node for node in model.graph.node if node.op_type.endswith("LSTM")]
    node.input[4:7] = [""] * len(node.input[4:7])  # whole rows, from a zero state
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in (node.input[0], node.output[0])
    )
    weights = [tensor for tensor in model.graph.initializer if tensor.name in node.input]
    model.graph.CopyFrom(onnx.helper.make_graph([node], "layer", [x], [y], weights))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (expected,) = session.run(None, {x.name: noise(net)})
    actual = net(noise(net))[0].reshape(20, 2, -1, net.hidden_size).swapaxes(1, 2)
    assert error(actual, expected) < tolerance
