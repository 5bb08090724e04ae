"""Which sessions are left to ONNX Runtime. Each function gives the reason, or None.

rnnprim gains on time loops, and on small graphs, where the cost of each node counts. Large products
run at the CPU's peak in both engines, so there nothing repays the planning of the first call.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ._outline import LOOPS, Outline

CPU = "CPUExecutionProvider"
_AZURE = "AzureExecutionProvider"  # it runs only operators of its own, and leaves the rest

# The voice detectors, denoisers and taggers with their cells spelt out have under a million.
_MOST_WEIGHTS = 4_000_000
# With a recurrent node, those of the other products. Text readers have up to ten million.
_MOST_WEIGHTS_AROUND = 32_000_000
_RECURRENT = "LSTM", "GRU", "RNN", "DynamicQuantizeLSTM", "LinearAttention", *LOOPS
_PRODUCTS = "Conv", "Gemm", "MatMul"  # parts of names, for the fused and quantized forms too
# Settings that make ONNX Runtime read or write other files than the model's.
_SETTINGS = (
    "ep.context_enable",
    "session.load_model_format",
    "session.model_external_initializers_file_folder_path",
)


def against_providers(names: Iterable[str], available: list[str]) -> str | None:
    first = next((name for name in names if name in available and name != _AZURE), CPU)
    return None if first == CPU else f"{first} is asked for"


def against_options(options: Any) -> str | None:
    if options is None:
        return None
    for name in "enable_profiling", "optimized_model_filepath":
        if getattr(options, name):
            return f"the options have {name}"
    if hasattr(options, "has_providers") and options.has_providers():
        return "the options have providers of their own"
    for name in _SETTINGS:
        with suppress(RuntimeError):  # it is not set
            if options.get_session_config_entry(name) not in ("", "0", "ONNX"):
                return f"the options have {name}"
    return None


def against_graph(outline: Outline) -> str | None:
    if any(node.operator in _RECURRENT for node in outline.nodes):
        return _against_recurrent_graph(outline)
    if (weights := sum(map(outline.weights, outline.shapes))) > _MOST_WEIGHTS:
        return f"no gain expected: {weights:,} weights, and no recurrent node"
    if _has_picture_filters(outline):
        return "no gain expected: convolutions over pictures, and no recurrent node"
    if _attention_layers(outline) > 1:
        return "no gain expected: a transformer, with no recurrent node"
    return None


def _against_recurrent_graph(outline: Outline) -> str | None:
    products = [
        node
        for node in outline.nodes
        if not node.is_in_loop and any(part in node.operator for part in _PRODUCTS)
    ]
    sources = _dequantized(outline)
    names = {sources.get(name, name) for node in products for name in node.inputs}
    if (weights := sum(map(outline.weights, names))) > _MOST_WEIGHTS_AROUND:
        return f"no gain expected: {weights:,} weights in products outside the recurrent nodes"
    return None


def _dequantized(outline: Outline) -> dict[str, str]:
    """For each value that is another in a wider type, that other."""
    nodes = (node for node in outline.nodes if node.operator in ("Cast", "DequantizeLinear"))
    return {node.outputs[0]: node.inputs[0] for node in nodes}


def _has_picture_filters(outline: Outline) -> bool:
    """Whether a filter spans two axes. Keras writes those over time alone with a side of 1."""
    sources = _dequantized(outline)
    names = (name for node in outline.nodes if "Conv" in node.operator for name in node.inputs[1:])
    shapes = (outline.shapes.get(sources.get(name, name), []) for name in names)
    return any(sum(side > 1 for side in shape[2:]) > 1 for shape in shapes)


def _attention_layers(outline: Outline) -> int:
    """One may only pool a sequence, or be the step of a decoder."""
    scores = {node.outputs[0] for node in outline.nodes if node.operator == "Softmax"}
    products = (node for node in outline.nodes if node.operator.endswith(("MatMul", "Einsum")))
    spelt_out = sum(not scores.isdisjoint(node.inputs) for node in products)
    return spelt_out + sum(node.operator.endswith("Attention") for node in outline.nodes)
