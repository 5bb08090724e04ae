"""What a module is, and what a call of it is, apart from their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..._core.pytorch import private
from ..._network.settings import Settings
from .._dynamo import is_exporting

RecurrentModule = nn.RNNBase | nn.RNNCellBase
Precision = str | Sequence[str | Sequence[str]]  # as for `RNN.astype`

PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
# The place in PyTorch's weights of each of the core's gates, and also the other way round.
GATE_ORDERS = {"rnn": (0,), "lstm": (0, 1, 2, 3), "lbr_gru": (1, 0, 2), "lbr_augru": (1, 0, 2)}
# `options_of` reads these.
ATTRIBUTES = (
    *("input_size", "hidden_size", "bias", "nonlinearity", "mode", "num_layers", "batch_first"),
    *("bidirectional", "proj_size", "dropout"),
)
_CELL_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


class Freezing(Protocol):
    """The options that `accelerate` was given."""

    frozen: bool
    precision: Precision | None


class ModuleOptions(NamedTuple):
    """A cell is a layer that takes one step, and gives only its state."""

    settings: Settings
    inputs: int
    hidden: int
    biased: bool
    is_cell: bool
    computes_weights: bool  # anew for each call, as pruning and parametrizations do
    projected: int = 0
    levels: int = 1
    batch_first: bool = False
    dropout: float = 0.0  # 0 wherever it would have no effect

    def weight_shapes(self) -> list[tuple[int, ...]]:
        rows, outputs = self.settings.gates * self.hidden, self.projected or self.hidden
        rest: list[tuple[int, ...]] = [(rows, outputs)]
        if self.biased:
            rest += [(rows,), (rows,)]
        if self.projected:
            rest += [(outputs, self.hidden)]
        directions = self.settings.directions
        widths = [self.inputs] + [outputs * directions] * (self.levels - 1)
        return [shape for width in widths for shape in [(rows, width), *rest] * directions]

    def weights_of(self, module: RecurrentModule) -> list[Tensor]:
        """Those that PyTorch would use, unchecked. Computing one may have effects: read it once."""
        if isinstance(module, nn.RNNBase):
            if is_exporting():  # which refuses a change to the module's list of weights
                return [
                    getattr(module, name) for name in getattr(module, private.FLAT_WEIGHT_NAMES)
                ]
            return private.flat_weights_of(module)
        weights = [module.weight_ih, module.weight_hh, module.bias_ih, module.bias_hh]
        return weights[:2] if weights[2] is None and weights[3] is None else weights


def computes_weights(module: RecurrentModule) -> bool:
    is_cell = isinstance(module, nn.RNNCellBase)
    names = _CELL_WEIGHTS if is_cell else getattr(module, private.FLAT_WEIGHT_NAMES)
    return not all(name in getattr(module, private.PARAMETERS) for name in names)


def options_of(module: RecurrentModule) -> ModuleOptions:
    cell, sizes = str(module._rnnprim_cell), (module.input_size, module.hidden_size)
    if isinstance(module, nn.RNNCellBase):
        settings = Settings(cell, activation=str(module.nonlinearity) if cell == "rnn" else "tanh")
        return ModuleOptions(settings, *sizes, bool(module.bias), True, computes_weights(module))
    direction = "concat" if module.bidirectional else "left2right"
    return ModuleOptions(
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


class CallOptions(NamedTuple):
    """Everything about a call but the tensors that have gradients.

    Those travel as x, attention, h, c, each but x possibly None, and then for each direction of
    each level weight_ih, weight_hh, the two biases if `biased`, and weight_hr if `projected`.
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

    def by_layer(self, weights: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        """The weights of each direction of each level."""
        count = 4 if self.biased else 2
        if self.projected:
            count += 1
        return [weights[first : first + count] for first in range(0, len(weights), count)]


def plain_call(module: ModuleOptions) -> CallOptions:
    """A call in f32 with no lengths or resets."""
    settings = module.settings
    return CallOptions(settings, GATE_ORDERS[settings.cell], module.biased, module.projected > 0)
