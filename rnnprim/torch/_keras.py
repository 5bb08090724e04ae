"""Runs the time loop of a Keras 3 layer on the torch backend.

Keras saves a layer under the name of its class, so the class stays, and the instance gets an
`inner_loop` of its own. Keras goes on handling states, dropout masks and what the layer returns.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from .._core.pytorch.tensors import transform_in_force
from .._network.settings import Settings
from ._autograd import needs_gradients
from ._layers import packed
from ._layers.arguments import h_and_c, obstacle
from ._layers.options import CallOptions
from ._layers.runner import ModuleRunner

_ACTIVATIONS = {"tanh": "tanh", "relu": "relu", "sigmoid": "logistic"}
_GATE_ACTIVATIONS = {"sigmoid": "logistic", "hard_sigmoid": "hard_sigmoid_1/6"}


def _keras() -> Any:
    """None unless the program has imported it, and so may hold its layers."""
    return sys.modules.get("keras")


def is_recurrent(module: nn.Module) -> bool:
    return hasattr(_keras(), "layers") and isinstance(module, _keras().layers.RNN)


def sublayers(module: nn.Module) -> list[Any]:
    """Keras does not register with PyTorch the layers that it keeps in lists, as a model does."""
    is_layer = hasattr(_keras(), "Layer") and isinstance(module, _keras().Layer)
    return module._flatten_layers(include_self=False, recursive=False) if is_layer else []  # type: ignore[operator]


def _named(function: Any, names: dict[str, str]) -> str | None:
    return next((v for k, v in names.items() if function is getattr(_keras().activations, k)), None)


def settings_of(layer: Any) -> Settings | str:
    """The core's settings, or why it has none for this layer."""
    layers, cell = _keras().layers, layer.cell
    kind = {layers.SimpleRNNCell: "rnn", layers.LSTMCell: "lstm", layers.GRUCell: "gru"}.get(
        type(cell)
    )
    if kind is None:
        return f"its cell is a {type(cell).__name__}"
    if not type(layer).inner_loop.__module__.startswith("keras."):
        return "its class overrides inner_loop"
    activation = _named(cell.activation, _ACTIVATIONS)
    gate = "logistic" if kind == "rnn" else _named(cell.recurrent_activation, _GATE_ACTIVATIONS)
    if activation is None or gate is None:
        unknown = cell.recurrent_activation if activation else cell.activation
        return f"rnnprim has no activation {getattr(unknown, '__name__', unknown)}"
    if kind == "gru":
        kind = "lbr_gru" if cell.reset_after else "vanilla_gru"
    return Settings(kind, activation=activation, gate_activation=gate)


class InnerLoop:
    """Stands in for a layer's method."""

    def __init__(self, layer: Any, settings: Settings, runner: ModuleRunner) -> None:
        self.layer, self.settings, self.runner = layer, settings, runner

    def __call__(self, sequences: Any, initial_state: Any, mask: Any, training: Any = False) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            result = self._run(sequences, initial_state, mask, training)
            if not isinstance(result, str):
                self.runner.reason = None
                return result
            self.runner.reason = result
        return type(self.layer).inner_loop(self.layer, sequences, initial_state, mask, training)

    def _run(self, x: Any, state: Any, mask: Any, training: Any) -> Any:
        """Keras's (last output, outputs, state), or why the core cannot give them."""
        layer, cell, settings = self.layer, self.layer.cell, self.settings
        if tool := transform_in_force():
            return f"it ran under {tool}"
        if training and (
            cell.recurrent_dropout or (cell.dropout and getattr(cell, "implementation", 2) == 1)
        ):
            return "its dropout is inside the time loop"
        if torch.is_autocast_enabled("cpu"):
            return "it ran under torch.autocast"
        variables = [cell.kernel, cell.recurrent_kernel, *([cell.bias] if cell.use_bias else [])]
        sources = [_keras().ops.convert_to_tensor(variable) for variable in variables]
        state, mask = list(state), mask[0] if isinstance(mask, list | tuple) else mask
        for name, tensors in ("input", [x]), ("the state", state), ("a weight", sources):
            for tensor in tensors:
                if reason := obstacle(name, tensor, getattr(x, "dtype", None)):
                    return reason
        if (
            x.shape[2:] != sources[0].shape[:1]
            or [part.shape for part in state]
            != [(len(x), cell.units)] * (2 if settings.cell == "lstm" else 1)
            or (mask is not None and mask.shape != x.shape[:2])
        ):
            return "an argument has an unusual shape"

        x, lengths = x.transpose(0, 1), None
        if training and cell.dropout:
            x = x * cell.get_dropout_mask(x[0])
        if mask is not None:
            mask = mask.bool().T.flip(0) if layer.go_backwards else mask.bool().T
        x = x.flip(0) if layer.go_backwards else x
        if mask is not None:  # each row's steps move up, over those that the mask leaves out
            x, lengths = _steps_at(x, torch.argsort(~mask, dim=0, stable=True)), mask.sum(0)
        weights = [sources[0].T, sources[1].T]
        if cell.use_bias:
            weights += (
                sources[2].unbind()
                if sources[2].ndim == 2
                else [sources[2], torch.zeros_like(sources[2])]
            )
        # Keras overwrites a stateful layer's state before backward runs.
        first = [part.clone()[None] if layer.stateful else part[None] for part in state]
        order, dtypes = tuple(range(settings.gates)), [x.dtype] * 3
        call = CallOptions(settings, order, cell.use_bias, False, *dtypes)._replace(lengths=lengths)
        tensors, runner, kept = (x, None, *h_and_c(first), *weights), self.runner, None
        if runner.precision is not None or (runner.frozen and not needs_gradients(tensors)):
            kept = runner.kept_network(call, weights, sources)
        y, *final = packed.run(call, kept, *tensors)
        final = [part[0] for part in final]
        if mask is None and not layer.return_sequences:
            return final[0], final[0][:, None], final
        if mask is not None:  # a step that is left out repeats the last output, or gives 0
            count = mask.cumsum(0)
            shown = mask if layer.zero_output_for_mask else count > 0
            y = torch.where(shown[..., None], _steps_at(y, (count - 1).clamp(min=0)), 0)
        return y[-1], y.transpose(0, 1), final


def _steps_at(sequence: Tensor, steps: Tensor) -> Tensor:
    return sequence.gather(0, steps[..., None].expand(sequence.shape))
