"""One builder per engine: `build(problem, suite, threads)` gives the call to time.

A call returns (y, ...). Ours go on with the state and, in training, a function that gives dx and
the weight matrices' gradients. Weights are prepared outside the call, as each engine's users
would do, and peers keep their input and output buffers. A builder raises NotImplementedError for
work that its engine does not offer.
"""

from __future__ import annotations

import importlib
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from .timing import Call
from .workloads import TRAINING, Array, Problem


def version(engine: str) -> str:
    """The engine's version; ImportError if it, or something that it needs, is not installed."""
    if engine == "onednn":
        from . import onednn

        return onednn.version()
    if engine in ("onnxruntime", "openvino"):
        importlib.import_module("onnx")
    module = importlib.import_module({"pytorch": "torch", "own-f32": "rnnprim"}.get(engine, engine))
    if module.__name__ == "rnnprim":
        return f"on {module.isa.active()}"
    return str(module.__version__).split("-")[0]


def _require(offered: bool) -> None:
    if not offered:
        raise NotImplementedError


def _parameters(p: Problem, layer: int, order: list[int]) -> list[Array]:
    """Two (D, G*O, I) matrices and two (D, G*O) biases, with the gates in another order."""
    bias = p.bias[layer]
    recurrent_bias = np.zeros_like(bias[:, order])
    if bias.shape[1] > len(order):
        recurrent_bias[:, -1] = bias[:, -1]
    matrices = (w[layer][:, :, order] for w in (p.weights_layer, p.weights_iter))
    return [
        *(w.reshape(*w.shape[:2], -1).transpose(0, 2, 1).copy() for w in matrices),
        *(b.reshape(len(b), -1) for b in (bias[:, order], recurrent_bias)),
    ]


def build_rnnprim(p: Problem, suite: str, threads: int) -> Call:
    """Calls alternate between x and -x, so that a result kept from the last call would show."""
    import rnnprim

    rnnprim.set_num_threads(threads)
    if suite == "torch":
        return build_pytorch(p, suite, threads, "rnnprim.torch")
    net = p.network(rnnprim.RNN).astype("f32" if suite == "train" else suite)
    inputs, state = itertools.cycle([p.x, -p.x]), p.state
    lengths, attention = p.lengths, p.attention

    def train() -> Any:
        y, last, tape = net.forward_train(next(inputs), state, lengths=lengths, attention=attention)
        g = tape.backward(p.dy)
        return y, last, lambda: (g.x, [*g.weights_layer, *g.weights_iter])

    if suite == "train":
        return train
    return lambda: net(next(inputs), state, lengths=lengths, attention=attention)


def build_own_f32(p: Problem, suite: str, threads: int) -> Call:
    return build_rnnprim(p, "f32", threads)


def _torch_module(p: Problem, namespace: str) -> Any:
    import torch

    w = p.workload
    kinds = {"lstm": ("LSTM", [0, 1, 2, 3]), "lbr_gru": ("GRU", [1, 0, 2]), "rnn": ("RNN", [0])}
    _require(w.cell in kinds)
    kind, order = kinds[w.cell]
    make = getattr(importlib.import_module(namespace), kind)
    module = make(w.input, w.hidden, w.layers, bidirectional=w.directions == 2)
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    module.load_state_dict(
        {
            f"{name}_l{k}{'_reverse' * d}": torch.from_numpy(array[d])
            for k in range(w.layers)
            for name, array in zip(names, _parameters(p, k, order), strict=True)
            for d in range(w.directions)
        }
    )
    return module


def build_pytorch(p: Problem, suite: str, threads: int, namespace: str = "torch.nn") -> Call:
    import torch
    from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

    torch.set_num_threads(threads)
    torch.set_grad_enabled(suite in TRAINING)
    dtype = torch.bfloat16 if suite == "bf16" else torch.float32
    module = _torch_module(p, namespace).to(dtype)
    if suite == "int8":
        quantize: Any = torch.ao.quantization.quantize_dynamic
        module = quantize(torch.nn.Sequential(module))[0]
    x, h, dy = (torch.from_numpy(a).to(dtype) for a in (p.x, p.h, p.dy))
    state = h if p.c is None else (h, torch.from_numpy(p.c).to(dtype))
    parameters, factors = list(module.parameters()), itertools.cycle([0.5, 2.0])
    x.requires_grad_(suite in TRAINING)

    def forward() -> Any:
        if p.lengths is None:
            return module(x, state)
        packed = pack_padded_sequence(x, torch.from_numpy(p.lengths), enforce_sorted=False)
        y, last = module(packed, state)
        return pad_packed_sequence(y)[0], last

    def train() -> Any:
        module.zero_grad()
        x.grad = None
        y, last = forward()
        y.backward(dy)
        if suite == "torch":  # in place of an optimizer: halve the weights, then double them
            with torch.no_grad():
                torch._foreach_mul_(parameters, next(factors))
        return y, last, lambda: (x.grad, [w.grad for w in parameters if w.ndim == 2])

    return train if suite in TRAINING else forward


def _onnx_model(p: Problem) -> tuple[Any, dict[str, Array]]:
    """The graph that an exporter would write, one node a layer, and its inputs."""
    from onnx import TensorProto, helper, numpy_helper

    w, d = p.workload, p.workload.directions
    _require("augru" not in w.cell)
    kinds = {"lstm": ("LSTM", [0, 3, 1, 2]), "rnn": ("RNN", [0])}
    operator, order = kinds.get(w.cell, ("GRU", [0, 1, 2]))
    options: dict[str, Any] = {"linear_before_reset": 1} if w.cell == "lbr_gru" else {}
    options |= {"hidden_size": w.hidden, "direction": "bidirectional" if d == 2 else "forward"}
    feeds, nodes, outputs = {"x0": p.x}, [], [f"x{w.layers}"]
    constants = {"shape": np.array([w.steps, w.batch, d * w.hidden])}
    if p.lengths is not None:
        feeds["lengths"] = p.lengths.astype(np.int32)
    for k in range(w.layers):
        weights, recurrence, *biases = _parameters(p, k, order)
        constants |= {f"W{k}": weights, f"R{k}": recurrence, f"B{k}": np.hstack(biases)}
        states = {f"h{k}": p.h} | ({} if p.c is None else {f"c{k}": p.c})
        feeds |= {name: state[k * d : (k + 1) * d] for name, state in states.items()}
        y, last = f"y{k}", [f"{name}_out" for name in states]
        outputs += last
        inputs = [f"x{k}", f"W{k}", f"R{k}", f"B{k}", "lengths" if w.ragged else "", *states]
        nodes.append(helper.make_node(operator, inputs, [y, *last], name=y, **options))
        if d == 2:
            nodes.append(helper.make_node("Transpose", [y], [y := f"t{k}"], perm=[0, 2, 1, 3]))
        nodes.append(helper.make_node("Reshape", [y, "shape"], [f"x{k + 1}"]))
    info, code = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype
    graph = helper.make_graph(
        nodes,
        "workload",
        [info(name, code(array.dtype), array.shape) for name, array in feeds.items()],
        [info(name, TensorProto.FLOAT, [None] * 3) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opset = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opset, ir_version=9), feeds


def build_onnxruntime(p: Problem, suite: str, threads: int) -> Call:
    import onnxruntime as ort

    _require(suite == "f32" or (suite == "int8" and p.workload.cell == "lstm"))
    model, feeds = _onnx_model(p)
    data = model.SerializeToString()
    if suite == "int8":  # with 7-bit weights, or its sums would saturate without VNNI
        from onnxruntime.quantization import quantize_dynamic

        with tempfile.TemporaryDirectory() as folder:
            quantize_dynamic(model, path := Path(folder, "int8.onnx"), reduce_range=True)
            data = path.read_bytes()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    binding, outputs = session.io_binding(), session.run(None, feeds)
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for info, array in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(info.name, ort.OrtValue.ortvalue_from_numpy(array))
    return lambda: session.run_with_iobinding(binding) or (outputs[0], feeds)  # keeps feeds alive


def build_openvino(p: Problem, suite: str, threads: int) -> Call:
    import openvino as ov

    _require(suite in ("f32", "bf16"))
    model, feeds = _onnx_model(p)
    core = ov.Core()
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": suite}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", config)
    request = compiled.create_infer_request()
    for name, array in feeds.items():
        request.set_tensor(name, ov.Tensor(np.ascontiguousarray(array)))
    return lambda: (request.infer(share_outputs=True)[0],)


def build_onednn(p: Problem, suite: str, threads: int) -> Call:
    """One primitive a layer, on OMP_NUM_THREADS. Converting the input is not timed.

    oneDNN has no lengths, so it runs a ragged batch padded: its result is then wrong.
    """
    from . import onednn as dnnl

    _require(suite != "torch")
    dnnl.release()
    w, dtype = p.workload, {"bf16": "bf16", "int8": "u8"}.get(suite, "f32")
    y, layers = dnnl.Dense(p.x.shape, dtype, p.x), []
    for k in range(w.layers):
        own = np.s_[None, k * w.directions : (k + 1) * w.directions]
        inputs = {dnnl.SRC: y, dnnl.SRC_ITER: dnnl.Dense(p.h[own].shape, dtype, p.h[own])}
        if p.c is not None:
            inputs[dnnl.SRC_ITER_C] = dnnl.Dense(p.c[own].shape, "f32", p.c[own])
        if p.attention is not None:
            inputs[dnnl.ATTENTION] = dnnl.Dense(p.attention.shape, dtype, p.attention)
        arrays = {dnnl.WEIGHTS: p.weights_layer, dnnl.WEIGHTS_ITER: p.weights_iter}
        weights = {name: a[k][None] for name, a in (arrays | {dnnl.BIAS: p.bias}).items()}
        y_dtype = "f32" if suite == "int8" and k == w.layers - 1 else dtype
        layers.append(dnnl.Layer(w.cell, inputs, weights, dtype, y_dtype, suite == "train"))
        y = layers[-1].y
    passes, gradient = [layer.forward for layer in layers], dnnl.Dense(p.dy.shape, "f32", p.dy)
    for layer in reversed(layers) if suite == "train" else ():
        backward, gradient = layer.backward(gradient)
        passes.append(backward)

    def call() -> Any:
        for run in passes:
            run()
        return (y.array,)

    return call


BUILDERS = {
    "rnnprim": build_rnnprim,
    "own-f32": build_own_f32,
    "onednn": build_onednn,
    "onnxruntime": build_onnxruntime,
    "openvino": build_openvino,
    "pytorch": build_pytorch,
}
