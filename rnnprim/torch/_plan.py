"""What a module is, and what a call of it is, apart from their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.pytorch import private
from .._network.settings import Settings

PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
# The place in PyTorch's weights of each of the core's gates, and also the other way round.
GATE_ORDERS = {"rnn": (0,), "lstm": (0, 1, 2, 3), "lbr_gru": (1, 0, 2), "lbr_augru": (1, 0, 2)}
# `form_of` reads these.
ATTRIBUTES = (
    *("input_size", "hidden_size", "bias", "nonlinearity", "mode", "num_layers", "batch_first"),
    *("bidirectional", "proj_size", "dropout"),
)


class Form(NamedTuple):
    """A module's options. A cell is a layer that takes one step, and gives only its state."""

    settings: Settings
    inputs: int
    hidden: int
    biased: bool
    is_cell: bool
    computes: bool  # its weights anew for each call, as pruning and parametrizations do
    projected: int = 0
    levels: int = 1
    batch_first: bool = False
    dropout: float = 0.0  # 0 wherever it would have no effect

    def weight_shapes(self) -> list[tuple[int, ...]]:
        rows, outputs = self.settings.gates * self.hidden, self.projected or self.hidden
        rest: list[tuple[int, ...]] = [(rows, outputs)] + [(rows,)] * (2 if self.biased else 0)
        rest += [(outputs, self.hidden)] if self.projected else []
        directions = self.settings.directions
        widths = [self.inputs] + [outputs * directions] * (self.levels - 1)
        return [shape for width in widths for shape in [(rows, width), *rest] * directions]

    def weights_of(self, module: Any) -> list[Any]:
        """Those that PyTorch would use. Computing one may have effects, so read them only once."""
        if self.is_cell:
            weights = [module.weight_ih, module.weight_hh, module.bias_ih, module.bias_hh]
            return weights[:2] if weights[2] is None and weights[3] is None else weights
        return private.flat_weights_of(module)


def computes_weights(module: Any) -> bool:
    names = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
    names = (
        names if isinstance(module, nn.RNNCellBase) else getattr(module, private.FLAT_WEIGHT_NAMES)
    )
    return not all(name in getattr(module, private.PARAMETERS) for name in names)


def form_of(module: Any) -> Form:
    cell, sizes = module._rnnprim_cell, (module.input_size, module.hidden_size)
    if isinstance(module, nn.RNNCellBase):
        activation: Any = module.nonlinearity if cell == "rnn" else "tanh"
        settings = Settings(cell, activation=activation)
        return Form(settings, *sizes, bool(module.bias), True, computes_weights(module))
    direction = "concat" if module.bidirectional else "left2right"
    return Form(
        Settings(cell, direction, activation="relu" if module.mode == "RNN_RELU" else "tanh"),
        *sizes,
        bool(module.bias),
        False,
        computes_weights(module),
        module.proj_size,
        module.num_layers,
        bool(module.batch_first),
        module.dropout if module.training and module.num_layers > 1 else 0.0,
    )


class Plan(NamedTuple):
    """Everything about a call but the tensors that have gradients.

    Those travel as x, attention, h, c, each but x possibly None, and then for each direction of
    each layer weight_ih, weight_hh, the two biases if `biased`, and weight_hr if `projected`.
    x is (steps, rows, channels), or a PackedSequence's data if `packed`.
    """

    settings: Settings
    order: tuple[int, ...]  # of the gates in the weights
    biased: bool
    projected: bool = False
    dtype: torch.dtype = torch.float32  # of the products
    h_dtype: torch.dtype = torch.float32  # of y too
    c_dtype: torch.dtype = torch.float32
    packed: bool = False
    lengths: Tensor | None = None
    reset: Tensor | None = None

    def cells(self, weights: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        count = 2 + 2 * self.biased + self.projected
        return [weights[first : first + count] for first in range(0, len(weights), count)]
