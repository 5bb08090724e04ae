"""ONNX's RNN, GRU and LSTM nodes, and ONNX Runtime's DynamicQuantizeLSTM."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from .._network.rnn import RNN
from .._runtime.checks import Array
from .._storage.tensors import Tensors, Unreadable
from ._guards import within
from ._onnx_graph import LayerGraph, dequantize, operator_of
from ._onnx_parser import is_model_proto
from ._onnx_reader import StoredModel, StoredNode, read_file, read_proto
from ._onnx_tensors import NUMERIC_TYPES, StoredTensor, type_name
from ._recipe import Catalog, Recipe, Weights, add_layer, check_arguments, check_weight, pick, some

_QUANTIZED = "com.microsoft.DynamicQuantizeLSTM"
_LSTM = ("lstm", (0, 2, 3, 1), ["sigmoid", "tanh", "tanh"])
_OPERATORS = {  # cell, gate order, default activations
    "RNN": ("rnn", (0,), ["tanh"]),
    "GRU": ("vanilla_gru", (0, 1, 2), ["sigmoid", "tanh"]),
    "LSTM": _LSTM,
    _QUANTIZED: _LSTM,
}
_INPUTS = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"]
_INPUTS += ["W_scale", "W_zero_point", "R_scale", "R_zero_point"]
_DIRECTIONS = {"forward": "left2right", "reverse": "right2left", "bidirectional": "concat"}
_ACTIVATIONS = {"tanh": "tanh", "relu": "relu", "leakyrelu": "relu", "sigmoid": "logistic"}
_HARD_SIGMOIDS = {"hard_sigmoid_0.2": (0.2, 0.5), "hard_sigmoid_1/6": (1 / 6, 0.5)}
_FLOATS = "float", "float16", "bfloat16", "double"
_PROBE = {"T": 11, "N": 13}  # stand for extents that vary: any two distinct primes


def from_onnx(model: Any, name: str | None = None, *, batch_first: bool | None = None) -> RNN:
    """The network in an `onnx.ModelProto`. A chain of nodes is named after its first."""
    check_arguments(batch_first, name=name)
    if not is_model_proto(model):
        raise TypeError(
            f"model is a {type(model).__name__}; expected an onnx.ModelProto "
            "(rnnprim.load reads files)"
        )
    layers = _catalog(read_proto(model))
    return layers[pick(layers, name, "the model")]().build(batch_first, None)


def open_onnx(file: BinaryIO) -> tuple[Catalog, Tensors]:
    model = read_file(file)
    return _catalog(model), _initializers(model)


def _initializers(model: StoredModel) -> Tensors:
    """Those of every graph. Two branches may each have one of the same name."""

    def copy(tensor: StoredTensor) -> Array:
        return np.require(tensor.read(), requirements="W")

    tensors: Tensors = {}
    for graph in model.graph.with_subgraphs():
        for own, tensor in graph.initializers.items():
            name = f"{own}#{len(tensors) + 1}" if own in tensors else own
            is_numeric = tensor.type in NUMERIC_TYPES
            tensors[name] = partial(copy, tensor) if is_numeric else Unreadable(name, "not numeric")
    return tensors


def _catalog(model: StoredModel) -> Catalog:
    graphs = LayerGraph(model.graph, model.storage.budget).with_subgraphs()
    layers = Catalog(_why_none([node for graph in graphs for node in graph.nodes]))
    for graph in graphs:
        chained: set[str] = set()
        for node in graph.nodes:
            if node.operator in _OPERATORS and chained.isdisjoint(node.outputs):
                chain = _chain(graph, node)
                chained.update(name for link in chain for name in link.outputs if name)
                add_layer(layers, node.name, partial(_recipe, graph, chain))
    return layers


def _why_none(nodes: list[StoredNode]) -> str:
    counts = Counter(node.operator for node in nodes)
    if foreign := [name for name in counts if re.search("RNN|GRU|LSTM", name)]:
        return f"it has {some(foreign)}, but not ONNX's own RNN, GRU or LSTM; export it with those"
    return (
        f"it has no RNN, GRU or LSTM node, but {some([name for name, _ in counts.most_common()])}. "
        "If a cell is spelt out in these, rnnprim.Model runs the whole file. For the layer alone, "
        "load the checkpoint that it was exported from, or export it from PyTorch with dynamo=False"
    )


def _inputs(node: StoredNode) -> dict[str, str]:
    return {role: name for role, name in zip(_INPUTS, node.inputs, strict=False) if name}


def _chain(graph: LayerGraph, first: StoredNode) -> list[StoredNode]:
    """`first`, and the nodes of the same kind that are stacked on it with nothing in between."""

    def kind(node: StoredNode) -> tuple[Any, ...]:
        inputs = _inputs(node)
        optional = "B" in inputs, "P" in inputs, inputs.get("sequence_lens")
        return node.operator, node.attributes, optional

    chain, sizes, below = [first], dict(_PROBE), set(first.outputs)
    while (upper := _reader(graph, chain[-1], sizes)) and kind(upper) == kind(first):
        if below & set(upper.outputs) - {""}:
            raise ValueError(f"node {upper.name!r} is part of a cycle")
        states = [name for role, name in _inputs(upper).items() if role.startswith("initial")]
        if any(name in below for state in states for name, _ in graph.ancestors(state)):
            break  # a decoder that starts from its encoder's state is a network of its own
        chain.append(upper)
        below.update(upper.outputs)
    return chain


def _reader(graph: LayerGraph, node: StoredNode, sizes: dict[str, int]) -> StoredNode | None:
    """The recurrent node whose X is the Y of `node` with its directions side by side.

    Follows the axes by letter, and runs each Reshape on an array that takes no memory.
    """
    options = node.attributes
    if not (node.inputs and node.outputs and "hidden_size" in options):
        return None
    x_axes, axes = ("NTH", "NTDH") if options.get("layout") else ("TNH", "TDNH")
    name = node.outputs[0]
    for letters, value in ((x_axes, node.inputs[0]), (axes, name)):
        declared = zip(letters, graph.declared_shape(value), strict=False)
        sizes |= {letter: extent for letter, extent in declared if extent > 0}
    sizes |= {"D": _directions(options), "H": options["hidden_size"]}
    probes: dict[str, Array] = {}
    while user := graph.only_user(name):
        if user.inputs[0] != name or name in probes:
            break
        if user.operator in _OPERATORS:
            return user if axes == x_axes else None
        if not user.outputs:
            break
        probes[name] = np.broadcast_to(False, [sizes[axis] for axis in axes])
        name = user.outputs[0]
        operator = operator_of(user)
        if operator == "Transpose":
            order = user.attributes.get("perm", range(len(axes))[::-1])
            axes = "".join(axes[axis] for axis in order)
        elif operator in ("Reshape", "Squeeze") and (sizes["D"] == 1 or "DH" in axes):
            axes = axes.replace("D", "")
            sizes |= {"D": 1, "H": sizes["D"] * sizes["H"]}
            try:
                if graph.constant(name, probes).shape != tuple(sizes[axis] for axis in axes):
                    break
            except ValueError:
                break
        elif operator == "Cast":  # as around each layer of a file in mixed precision
            if type_name(user.attributes.get("to", 0)) not in _FLOATS:
                break
        elif operator not in ("Identity", "Dropout"):
            break
    return None


def _recipe(graph: LayerGraph, chain: list[StoredNode]) -> Recipe:
    operator, options = chain[0].operator, chain[0].attributes
    with within(f"node {chain[0].name!r}"):
        recipe = empty_recipe(operator, options)
    for node in chain:
        with within(f"node {node.name!r}"):
            _check_run_time_inputs(graph, node)
            inputs = {role: partial(graph.constant, name) for role, name in _inputs(node).items()}
            recipe.layers.append(node_weights(operator, options, inputs))
    return recipe


def empty_recipe(operator: str, given: Mapping[str, Any]) -> Recipe:
    """For nodes with these attributes, before any layer is added."""
    (cell, order, _), options = _OPERATORS[operator], dict(given)
    if operator == "GRU" and options.pop("linear_before_reset", 0):
        cell = "lbr_gru"
    options.pop("hidden_size", None)
    return Recipe(cell, order, [], _settings(operator, options))


def _settings(operator: str, options: dict[str, Any]) -> dict[str, Any]:
    """RNN's keywords. Each attribute is honoured and taken out of `options`, or refused."""
    direction = options.pop("direction", "forward")
    if direction not in _DIRECTIONS:
        raise ValueError(f"direction={direction!r} is not supported")
    settings = {"direction": _DIRECTIONS[direction], "batch_first": options.get("layout") == 1}
    settings |= _activations(operator, options, 2 if direction == "bidirectional" else 1)
    neutral = {"layout": (0, 1), "input_forget": (0,), "output_sequence": (0, 1)}
    for key, value in options.items():
        if value not in neutral.get(key, ()):
            raise ValueError(f"the attribute {key}={value!r} is not supported")
    return settings


def _activations(operator: str, options: dict[str, Any], directions: int) -> dict[str, Any]:
    default = _OPERATORS[operator][2]
    names = list(options.pop("activations", [])) or default * directions
    alphas, betas = (iter(options.pop(f"activation_{key}", [])) for key in ("alpha", "beta"))
    functions: list[tuple[str | None, float]] = []
    for name in map(str.lower, names):  # each takes the parameters that it has, in order
        if name == "hardsigmoid":
            line = next(alphas, 0.2), next(betas, 0.5)
            known = (key for key, value in _HARD_SIGMOIDS.items() if np.allclose(line, value))
            functions.append((next(known, None), 0.0))
        else:
            slope = next(alphas, 0.01) if name == "leakyrelu" else 0.0
            functions.append((_ACTIVATIONS.get(name), slope))
    if [*alphas, *betas]:
        raise ValueError(f"activation_alpha or activation_beta has more values than {names} take")
    gate = "logistic" if operator == "RNN" else functions[0][0]
    activation, alpha = functions[-1]
    pattern = [functions[-1]] * max(len(default) - 1, 1)
    if operator != "RNN":
        pattern.insert(0, (gate, 0.0))
    if (
        functions not in (pattern * directions, pattern * 2)
        or gate not in ("logistic", *_HARD_SIGMOIDS)
        or activation not in _ACTIVATIONS.values()
    ):
        raise ValueError(
            f"activations={names} is not supported: gates take Sigmoid or HardSigmoid (alpha 0.2 "
            "or 1/6), and the rest one of Tanh, Sigmoid, Relu and LeakyRelu, in both directions"
        )
    return {"activation": activation, "alpha": alpha, "gate_activation": gate}


def _check_run_time_inputs(graph: LayerGraph, node: StoredNode) -> None:
    """A network holds weights only, so the caller must be the one who supplies the rest."""
    most = {"RNN": 6, "GRU": 6, "LSTM": 8}.get(node.operator, len(_INPUTS))
    if extra := [name for name in node.inputs[most:] if name]:
        raise ValueError(f"{node.operator} takes {most} inputs, so {some(extra)} would be dropped")
    for role, name in _inputs(node).items():
        if role.startswith("initial") and graph.holds_nonzero_constant(name):
            raise ValueError(
                f"{role} is a constant that is not zero; make it an input and pass it as state="
            )
        if role == "sequence_lens" and not _are_callers_lengths(graph, node, name):
            raise ValueError(f"{role} is a constant; make it an input and pass it as lengths=")


def _are_callers_lengths(graph: LayerGraph, node: StoredNode, name: str) -> bool:
    """Exporters also spell "every row is full" with the shape of X, or with its fixed length."""
    operators = {operator_of(source) for _, source in graph.ancestors(name, True)}
    if "Shape" in operators or graph.varies(name):
        return True
    steps = graph.declared_shape(node.inputs[0])[node.attributes.get("layout", 0) :][:1]
    with within("sequence_lens"):
        return bool(np.unique(graph.constant(name)).tolist() == steps)


def node_weights(
    operator: str, options: Mapping[str, Any], inputs: Mapping[str, Callable[[], Array]]
) -> list[Weights]:
    """One layer of a recipe, from a node's attributes and its inputs under ONNX's names."""
    directions = _directions(options)

    def constant(role: str) -> Array:
        with within(role):
            if role not in inputs:
                raise ValueError("it is missing")
            return inputs[role]()

    def get(role: str, *shape: int | None) -> Array:
        array = constant(role)
        if operator == _QUANTIZED and role in ("W", "R"):  # (D, I, 4H); scales (D,) or (D, 4H)
            scale, zero = (
                constant(f"{role}_{part}").reshape(directions, 1, -1)
                for part in ("scale", "zero_point")
            )
            array = dequantize(array, scale, zero).swapaxes(1, 2)
        return check_weight(role, array, (directions, *shape))

    hidden = options.get("hidden_size") or get("R", None, None).shape[2]
    rows, absent = len(_OPERATORS[operator][1]) * hidden, [None] * directions
    layer, recurrent = get("W", rows, None), get("R", rows, hidden)
    bias = get("B", 2 * rows).reshape(-1, 2, rows) if "B" in inputs else absent
    peephole = (
        get("P", 3 * hidden).reshape(-1, 3, hidden)[:, [0, 2, 1]] if "P" in inputs else absent
    )
    return list(map(Weights, layer, recurrent, bias, peephole))


def _directions(options: Mapping[str, Any]) -> int:
    return 2 if options.get("direction") == "bidirectional" else 1
